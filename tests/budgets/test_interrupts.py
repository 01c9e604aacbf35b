import asyncio
import contextlib
import heapq
import itertools
import queue
import random
import signal
import socket
import sys
import threading
import time

import pytest

from regrow import Budget, Runtime
from regrow.actors.interrupt import Interrupt, disassemble, enter
from regrow.runtime.fuel import Fuel
from regrow.runtime.watchdog import safety, signals, trap
from regrow.runtime.watchdog.debuggers import frames
from tests.budgets import nestings, work
from tests.budgets.support import job, overrun
from tests.budgets.test_watchdog import Worker

LIMITS = [{"time": 0.02}, {"cpu": 0.02}, {"fuel": 100}]


def sample(count, depth):
    chance = random.Random(depth)
    names = [name for name in nestings.BLOCKS if name != "return"]
    return [tuple(chance.choices(names, k=depth)) for _ in range(count)]


def assert_sound(programs, interrupter, whole=True):
    count, points, faults = nestings.check(programs, interrupter, whole)
    assert not faults, nestings.source_of(faults[0][0])
    assert points >= count


@pytest.mark.parametrize("interrupter", [nestings.trap_at, Fuel])
def test_every_exit_runs_whole_wherever_an_interrupt_lands(interrupter):
    known = [("lock", "except"), ("finally", "lock"), ("two locks", "retry")]
    assert_sound([*nestings.every_nesting(1), *known, *sample(5, 3)], interrupter)


@pytest.mark.slow
@pytest.mark.parametrize("interrupter", [nestings.trap_at, Fuel])
def test_every_exit_runs_whole_in_every_pair_of_blocks_and_in_deep_ones(interrupter):
    assert_sound([*nestings.every_nesting(2), *sample(40, 4)], interrupter)


@pytest.mark.parametrize("interrupter", [nestings.trap_at, Fuel])
def test_the_enumeration_finds_a_place_that_is_not_safe(monkeypatch, interrupter):
    monkeypatch.setitem(safety.WAITS, "cleanup", 0.0)
    assert nestings.check([("ExitStack",)], interrupter)[2]


def test_an_interrupt_that_lands_in_clean_up_still_runs_the_exits_around_it(monkeypatch):
    monkeypatch.setitem(safety.WAITS, "cleanup", 0.0)
    monkeypatch.setattr(safety, "_SWALLOWED", 0)
    outer = ["lock", "finally", "for"]
    inner = ["two locks", "finally", "suppress", "in except", "except*", "retry", "try in loop"]
    assert_sound(itertools.product(outer, inner), nestings.trap_at, whole=False)


async def stop(where, isolation, function, limit):
    if where == "thread":
        return await overrun(isolation.run(job("thread", function, **limit)))
    async with Runtime() as runtime:
        worker = await runtime.spawn(Worker, budget=Budget(**limit))
        return await overrun(worker.ask(Worker.call, function))


@pytest.mark.parametrize("where", ["loop", "thread"])
@pytest.mark.parametrize("limit", LIMITS, ids=str)
async def test_clean_up_that_the_budget_runs_out_in_is_finished(isolation, where, limit):
    closed = []

    def close(number):
        for _ in range(20):
            sum(range(20_000 if "cpu" in limit else 1))
        time.sleep(0.02 if "time" in limit else 0)
        closed.append(number)

    stack = contextlib.ExitStack()
    for number in range(8):
        stack.callback(close, number)

    def tidy():
        with stack:
            pass
        work.spin()

    assert await stop(where, isolation, tidy, limit) in limit
    assert len(closed) == 8


class Endless:
    def __enter__(self):
        pass

    def __exit__(self, *error):
        work.spin()


def spin_in_exit():
    with Endless():
        pass


def spin_in_each_finally():
    try:
        work.spin()
    finally:
        try:
            work.spin_on_one_line()
        finally:
            work.recurse(100)


def sleep_in_finally():
    try:
        pass
    finally:
        for _ in itertools.count():
            time.sleep(0.001)


def swallow_in_a_loop():
    while True:
        try:
            work.add(1)
        except BaseException:
            work.add(2)


@pytest.mark.parametrize("where", ["loop", "thread"])
@pytest.mark.parametrize("limit", [{"time": 0.02}, {"fuel": 100}], ids=str)
@pytest.mark.parametrize(
    "runaway", [spin_in_exit, spin_in_each_finally, sleep_in_finally, swallow_in_a_loop]
)
async def test_clean_up_that_never_ends_is_stopped(isolation, monkeypatch, where, limit, runaway):
    monkeypatch.setitem(safety.WAITS, "cleanup", 0.002)
    lock, ended = threading.Lock(), queue.SimpleQueue()

    def guarded():
        try:
            with lock:
                runaway()
        finally:
            ended.put(lock.locked())

    assert await stop(where, isolation, guarded, limit) in limit
    assert await asyncio.to_thread(ended.get, timeout=30) is False


@pytest.mark.parametrize(
    ("limit", "in_a_task"),
    [({"block": 0.02}, True), ({"block": 0.02}, False), *((limit, False) for limit in LIMITS)],
    ids=str,
)
async def test_clean_up_may_await_and_the_handler_is_cancelled_after_it(limit, in_a_task):
    log = []

    @contextlib.asynccontextmanager
    async def connection():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            await asyncio.sleep(0.01)
            log.append("closed")

    async def handle():
        with contextlib.suppress(BaseException):
            async with connection():
                work.spin()
        await asyncio.sleep(0)
        log.append("went on")

    async with Runtime() as runtime:
        worker = await runtime.spawn(Worker, budget=Budget(**limit))
        start = (lambda: asyncio.gather(handle())) if in_a_task else handle
        assert await overrun(worker.ask(Worker.wait_for, start)) in limit
    assert log == ["closed"]


async def test_clean_up_that_awaits_for_ever_is_cancelled(monkeypatch):
    monkeypatch.setattr("regrow.actors.interrupt.GRACE", 0.01)

    async def handle():
        try:
            work.spin()
        finally:
            await asyncio.Event().wait()

    async with Runtime() as runtime:
        worker = await runtime.spawn(Worker, budget=Budget(fuel=100))
        assert await overrun(worker.ask(Worker.wait_for, handle)) == "fuel"


async def test_a_thread_back_from_a_slow_call_leaves_its_blocks_and_goes_no_further(isolation):
    lock, gate, ended, charges = threading.Lock(), queue.SimpleQueue(), queue.SimpleQueue(), []

    def charge(first):
        if not first:
            return charges.append(None)
        with lock:
            try:
                gate.get()
            except OSError:
                pass
        charge(False)

    def pay():
        try:
            charge(True)
        finally:
            ended.put(lock.locked())

    assert await stop("thread", isolation, pay, {"time": 0.05}) == "time"
    gate.put(None)
    assert await asyncio.to_thread(ended.get, timeout=30) is False
    assert not charges


def swallow_until_told(told):
    while not told:
        try:
            work.add(1)
        except BaseException:
            pass


def swallow_while_true(told):
    while True:
        try:
            if told:
                return
        except BaseException:
            pass


@pytest.mark.parametrize("where", ["loop", "thread"])
@pytest.mark.parametrize("runaway", [swallow_until_told, swallow_while_true])
async def test_a_loop_around_a_bare_except_is_stopped(isolation, where, runaway):
    told, ended = [], queue.SimpleQueue()
    rescue = threading.Timer(5, told.append, [True])

    def guarded():
        try:
            runaway(told)
        finally:
            ended.put(bool(told))

    rescue.start()
    assert await stop(where, isolation, guarded, {"time": 0.02}) == "time"
    assert await asyncio.to_thread(ended.get, timeout=30) is False
    rescue.cancel()


@pytest.mark.parametrize("where", ["loop", "thread"])
@pytest.mark.parametrize("limit", LIMITS, ids=str)
async def test_a_finally_does_not_release_what_its_try_has_yet_to_take(isolation, where, limit):
    slots = threading.Semaphore(1)

    def poll():
        while True:
            try:
                slots.acquire()
            finally:
                slots.release()

    assert await stop(where, isolation, poll, limit) in limit
    assert [slots.acquire(blocking=False) for _ in "12"] == [True, False]


def test_a_library_in_a_namespace_package_is_let_finish():
    library = {"__name__": "cloud.storage", "__file__": "/site-packages/cloud/storage.py"}
    exec("def upload(parts):\n    for part in range(50): parts.append(part)", library)
    parts = []

    def publish():
        while True:
            library["upload"](parts)

    with pytest.raises(Interrupt), nestings.no_collection(), Fuel(20):
        enter(publish, (), {})
    assert len(parts) == 50


async def test_a_call_that_blocks_just_after_the_signal_is_signalled_again(monkeypatch):
    senders, woken = iter([lambda *_: None]), []
    send = signal.pthread_kill
    monkeypatch.setattr(signal, "pthread_kill", lambda *to: next(senders, send)(*to))

    def block():
        woken.append(time.sleep(5))

    assert await stop("loop", None, block, {"block": 0.02}) == "block"
    assert not woken


async def test_a_request_that_blocks_the_loop_is_broken_into_and_frees_its_connection(monkeypatch):
    import httpx

    def read_bytecode(code):
        readers.update(frame.f_globals["__name__"] for frame in frames(sys._getframe()))
        return disassemble(code)

    readers = set()
    monkeypatch.setattr("regrow.actors.interrupt.disassemble", read_bytecode)

    with socket.create_server(("127.0.0.1", 0)) as mute, httpx.Client(trust_env=False) as client:
        url, errors = f"http://127.0.0.1:{mute.getsockname()[1]}", []

        def fetch():
            try:
                client.get(url, timeout=30)
            except BaseException as error:
                errors.append(type(error))
                raise

        assert await stop("loop", None, fetch, {"block": 0.02}) == "block"
        assert errors == [Interrupt] and not client._transport._pool.connections
    assert readers and signals.__name__ not in readers  # traced there, it would be slow


@pytest.mark.skipif(sys.version_info < (3, 12), reason="3.11 traces one thread at a time")
def test_other_threads_are_called_back_only_where_an_interrupt_could_land(monkeypatch):
    offsets, event = [], trap._hooks._event
    monkeypatch.setattr(trap._hooks, "_event", lambda *at: offsets.append(at[1]) or event(*at))

    def total(arm):
        arm(sys._getframe())
        for number in range(1000):
            number * number + number * number

    abandoned = trap.Trap(0, lambda: None)
    total(abandoned.arm)
    abandoned.disarm()
    assert 1000 <= len(offsets) < 1500


async def test_a_library_that_spins_is_stopped(isolation):
    def compare():
        heapq.nsmallest(2, itertools.count())

    assert await stop("loop", isolation, compare, {"block": 0.02}) == "block"


@pytest.fixture(params=["begin", "connect", "session"])
def database(request, tmp_path):
    """A pooled engine, and a function that makes two transactions on it."""
    import sqlalchemy
    from sqlalchemy.orm import Session

    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/shop.db", pool_timeout=1)
    sqlalchemy.event.listen(engine, "connect", lambda raw, _: raw.execute("pragma synchronous=0"))
    with engine.begin() as connection:
        connection.exec_driver_sql("create table sales (n)")
    opening = {"begin": engine.begin, "connect": engine.connect, "session": lambda: Session(engine)}

    insert = sqlalchemy.text("insert into sales values (:n)")

    def sell():
        for number in range(2):
            with opening[request.param]() as connection:
                for _ in range(2):
                    connection.execute(insert, {"n": number})

    sell()
    yield engine, sell
    engine.dispose()


def assert_nothing_leaks(engine, sell, interrupters):
    """The errors are kept, as a crash's are, so that no finalizer returns a connection."""
    errors = []
    for interrupter in interrupters:
        try:
            with nestings.no_collection(), interrupter:
                enter(sell, (), {})
        except Interrupt as error:
            errors.append(error)
        else:
            break
        assert engine.pool.checkedout() == 0
    with engine.connect() as connection:
        assert connection.exec_driver_sql("select count(*) from sales").scalar() % 2 == 0
    assert errors


def test_no_pooled_connection_leaks_wherever_an_interrupt_lands(database):
    assert_nothing_leaks(*database, map(nestings.trap_at, itertools.count()))
    assert_nothing_leaks(*database, map(Fuel, itertools.count(0, 397)))


@pytest.mark.slow
def test_no_pooled_connection_leaks_wherever_the_fuel_runs_out(database):
    assert_nothing_leaks(*database, map(Fuel, itertools.count(0, 37)))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["loop", "thread"])
async def test_no_pooled_connection_leaks_when_time_runs_out(isolation, database, where):
    engine, sell = database

    def sell_for_ever():
        while True:
            sell()

    for round in range(10):
        assert await stop(where, isolation, sell_for_ever, {"time": 0.01 + round / 3000}) == "time"
        assert engine.pool.checkedout() == 0


@pytest.mark.slow
@pytest.mark.parametrize("database", ["begin"], indirect=True)
def test_no_pooled_connection_leaks_when_an_interrupt_lands_in_a_statement(database, monkeypatch):
    monkeypatch.setitem(safety.WAITS, "library", 0.0)
    assert_nothing_leaks(*database, map(nestings.trap_at, itertools.count()))


@pytest.mark.parametrize("in_a_greenlet", [False, True])
async def test_an_async_engine_gets_its_connection_back(tmp_path, monkeypatch, in_a_greenlet):
    from sqlalchemy.ext.asyncio import create_async_engine

    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/shop.db")

    async def sell():
        async with engine.begin() as connection:
            await connection.exec_driver_sql("select 1")
            if in_a_greenlet:
                monkeypatch.setitem(safety.WAITS, "cleanup", 0.2)
                await connection.run_sync(lambda _: work.spin())
            work.spin()

    try:
        async with engine.connect(), Runtime() as runtime:
            worker = await runtime.spawn(Worker, budget=Budget(block=0.1))
            assert await overrun(worker.ask(Worker.wait_for, sell)) == "block"
            assert engine.pool.checkedout() == 1
    finally:
        await engine.dispose()
