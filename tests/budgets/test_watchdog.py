import asyncio
import io
import logging
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import replace

import pytest

from regrow import Actor, ActorCrashed, Budget, Child, Runtime, Service, cooperate
from regrow.actors.policies import Limits
from regrow.supervision.service import ServiceActor
from tests.budgets import work
from tests.budgets.support import ENVIRONMENT, overrun
from tests.waiting import until

BLOCK = Budget(block=0.02)
both_loops = pytest.mark.parametrize(
    "anyio_backend", [("asyncio", {}), ("asyncio", {"use_uvloop": True})], ids=["stock", "uvloop"]
)


class Worker(Actor):
    async def call(self, function, *args):
        return function(*args)

    async def call_later(self, function, *args):
        await asyncio.sleep(0)
        return function(*args)

    async def wait_for(self, function, *args):
        return await function(*args)

    async def attempt(self):
        return self.ctx.attempt


@pytest.fixture
async def runtime():
    async with Runtime() as opened:
        yield opened


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


async def spin():
    work.spin()


@both_loops
@pytest.mark.parametrize("message", [Worker.call, Worker.call_later])
@pytest.mark.parametrize(
    "limit", [{"block": 0.02}, {"time": 0.02}, {"cpu": 0.02}, {"fuel": 1000}], ids=str
)
async def test_a_handler_that_never_yields_crashes_with_its_limit(runtime, message, limit):
    worker = await runtime.spawn(Worker, budget=Budget(**limit))
    assert await overrun(worker.ask(message, work.spin)) in limit
    await until(lambda: runtime.actors()[-1].restarts)


@pytest.mark.parametrize("budget", [BLOCK, Budget(fuel=1000)], ids=["block", "fuel"])
@pytest.mark.parametrize(
    "function", [work.spin_on_one_line, work.recurse, work.swallow_three_interrupts]
)
async def test_every_shape_of_runaway_is_stopped(runtime, function, budget):
    worker = await runtime.spawn(Worker, budget=budget)
    assert await overrun(worker.ask(Worker.call, function))


@pytest.mark.parametrize("blocker", [lambda: time.sleep(100), threading.Event().wait])
async def test_a_blocking_call_on_the_main_thread_is_broken_into(runtime, blocker):
    worker = await runtime.spawn(Worker, budget=BLOCK)
    assert await overrun(worker.ask(Worker.call, blocker)) == "block"


async def test_swallowing_the_interrupt_and_returning_is_still_a_crash(runtime):
    def shrug():
        try:
            work.spin()
        except BaseException:
            return "fine"

    worker = await runtime.spawn(Worker, budget=BLOCK)
    assert await overrun(worker.ask(Worker.call, shrug)) == "block"


@pytest.mark.parametrize("limit", [{"cpu": 0.02}, {"fuel": 1000}], ids=str)
async def test_cpu_and_fuel_add_up_across_awaits(runtime, limit):
    async def polite():
        while True:
            await asyncio.sleep(0)

    worker = await runtime.spawn(Worker, budget=Budget(**limit))
    assert await overrun(worker.ask(Worker.wait_for, polite)) in limit


async def test_cpu_and_fuel_leave_out_other_actors_and_earlier_messages(runtime):
    frugal = await runtime.spawn(Worker, budget=Budget(cpu=0.03, fuel=300))
    busy, done = await runtime.spawn(Worker), asyncio.Event()
    waiting = asyncio.ensure_future(frugal.ask(Worker.wait_for, done.wait))
    await busy.ask(Worker.call_later, burn, 0.05)
    done.set()
    await waiting
    assert [await frugal.ask(Worker.call, work.count, 100) for _ in range(3)] == [4950] * 3


async def test_a_handler_with_no_fuel_is_not_traced(runtime):
    tracer = sys.gettrace()
    metered = await runtime.spawn(Worker, budget=Budget(fuel=100))
    await overrun(metered.ask(Worker.call, work.spin))
    assert await (await runtime.spawn(Worker)).ask(Worker.call, sys.gettrace) is tracer


@both_loops
async def test_code_that_yields_is_not_blamed_however_long_it_goes_on(runtime):
    async def busy(pause):
        for _ in range(100):
            burn(0.001)
            await pause()

    async def with_a_task():
        await asyncio.gather(busy(lambda: asyncio.sleep(0)), asyncio.sleep(0))
        await busy(cooperate)

    worker = await runtime.spawn(Worker, budget=Budget(block=0.05))
    await worker.ask(Worker.wait_for, with_a_task)


async def test_the_hosts_own_code_is_never_interrupted(runtime, caplog):
    worker = await runtime.spawn(Worker, budget=BLOCK)
    waiting = asyncio.ensure_future(worker.ask(Worker.wait_for, asyncio.sleep, 0.05))
    await asyncio.sleep(0.01)
    burn(0.2)
    await waiting
    assert not caplog.records


@both_loops
async def test_a_task_that_a_handler_starts_is_held_to_block(runtime):
    worker = await runtime.spawn(Worker, budget=BLOCK)
    assert await overrun(worker.ask(Worker.wait_for, lambda: asyncio.gather(spin()))) == "block"


async def test_a_spinning_background_task_crashes_its_actor(runtime):
    class Careless(Actor, budget=BLOCK):
        async def on_start(self):
            self.ctx.task(spin)

    exit = await (await runtime.spawn(Careless, restart="temporary")).wait()
    assert exit.error.limit == "block"


async def test_a_spinning_service_is_stopped_and_restarted(monkeypatch):
    # A Service always has the default budget, and ten seconds are too long to wait.
    hurried = replace(ServiceActor._regrow_settings, limits=Limits.of(BLOCK))
    monkeypatch.setattr(ServiceActor, "_regrow_settings", hurried)
    starts = []

    async def poll():
        starts.append(None)
        if len(starts) == 1:
            work.spin()
        await asyncio.Event().wait()

    async with Runtime(Service("poller", poll)):
        await until(lambda: len(starts) == 2)


async def test_hooks_are_held_to_the_budget(runtime):
    class NeverStarts(Actor, budget=BLOCK):
        async def on_start(self):
            work.spin()

    class NeverStops(Actor, budget=Budget(fuel=100)):
        async def on_stop(self, error):
            work.spin()

    with pytest.raises(ActorCrashed, match="block budget"):
        await runtime.spawn(NeverStarts)
    await (await runtime.spawn(NeverStops)).stop()


async def test_an_init_that_spins_on_a_restart_is_stopped(runtime):
    class Relapsing(Worker, budget=BLOCK):
        def __init__(self):
            starts.append(None)
            if len(starts) == 2:
                work.spin()

    starts = []
    worker = await runtime.spawn(Relapsing)
    worker.tell(Worker.call, work.fail)
    assert await worker.ask(Worker.attempt) == 3


async def test_a_long_hold_is_logged_once_with_its_stack(runtime, caplog):
    def dawdle():
        while not caplog.records:
            pass
        burn(0.1)

    worker = await runtime.spawn(Worker, "slow")
    await worker.ask(Worker.call, dawdle)
    (record,) = caplog.records
    assert "/slow (call) has held" in record.getMessage() and "in dawdle" in record.getMessage()


async def test_a_loop_that_logs_and_sends_under_a_lock_is_stopped_cleanly(runtime):
    lock, logger = threading.Lock(), logging.Logger("chatty")
    logger.addHandler(handler := logging.StreamHandler(io.StringIO()))
    bystander = await runtime.spawn(Worker)

    def chatter():
        for count in range(10**9):
            with lock:
                logger.warning("again")
                if count < 1000:
                    bystander.tell(Worker.attempt)

    worker = await runtime.spawn(Worker, budget=Budget(block=0.001))
    for _ in range(5):
        assert await overrun(worker.ask(Worker.call, chatter)) == "block"
        assert not lock.locked()
    assert await asyncio.to_thread(lambda: handler.lock.acquire(False) and not handler.release())
    assert await bystander.ask(Worker.attempt) == 1


def test_a_loop_off_the_main_thread_is_guarded_too():
    async def main():
        async with Runtime() as runtime:
            worker = await runtime.spawn(Worker, budget=BLOCK)
            limits.append(await overrun(worker.ask(Worker.call, work.spin)))
            limits.append(await overrun(worker.ask(Worker.call, time.sleep, 0.3)))

    limits = []
    thread = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
    thread.start()
    thread.join(60)
    assert limits == ["block", "block"]


@pytest.mark.parametrize("set_first", [True, False])
async def test_a_hosts_sigurg_handler_gets_its_own_signals_and_outlasts_two_runtimes(set_first):
    heard, threads = [], set(threading.enumerate())

    def handler(number, frame):
        heard.append(number)

    original = signal.signal(signal.SIGURG, handler if set_first else signal.SIG_DFL)
    try:
        async with Runtime(Child("one", Worker, budget=BLOCK)) as first:
            async with Runtime(Child("two", Worker, budget=BLOCK)) as second:
                if not set_first:
                    signal.signal(signal.SIGURG, handler)
                    await until(lambda: signal.getsignal(signal.SIGURG) is not handler)
                assert await overrun(second.ref(Worker, "/two").ask(Worker.call, time.sleep, 100))
            assert await overrun(first.ref(Worker, "/one").ask(Worker.call, time.sleep, 100))
            signal.raise_signal(signal.SIGURG)
        assert heard == [signal.SIGURG]
        assert signal.getsignal(signal.SIGURG) is handler
        assert set(threading.enumerate()) <= threads
    finally:
        signal.signal(signal.SIGURG, original)


PROGRAM = """
import asyncio, os, signal, sys, time
from regrow import Actor, Budget, BudgetExceeded, Runtime

class Worker(Actor):
    async def run(self, work):
        await work()

async def outcome(work, **budget):
    async with Runtime() as runtime:
        worker = await runtime.spawn(Worker, budget=Budget(**budget))
        try:
            await worker.ask(Worker.run, work)
        except BudgetExceeded as error:
            return error.limit
        return "finished"

def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
"""


def launch(tmp_path, ending, *options):
    (tmp_path / "program.py").write_text(PROGRAM + textwrap.dedent(ending))
    return subprocess.Popen(
        [sys.executable, *options, "program.py"],
        cwd=tmp_path,
        env=ENVIRONMENT,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


@pytest.mark.slow
def test_time_for_which_the_process_was_suspended_is_charged_to_nobody(tmp_path):
    program = launch(
        tmp_path,
        """
        async def work():
            burn(0.06)
            os.kill(os.getpid(), signal.SIGSTOP)
            burn(0.03)
            await asyncio.sleep(0.01)
        print(asyncio.run(outcome(work, block=0.5, time=1.4)))
        """,
    )
    os.waitpid(program.pid, os.WUNTRACED)
    time.sleep(1.5)
    program.send_signal(signal.SIGCONT)
    assert program.communicate()[0] == "finished\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the wait for a processor")
@pytest.mark.slow
def test_a_handler_on_a_starved_processor_is_not_blamed(tmp_path):
    program = launch(
        tmp_path,
        """
        import subprocess
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        hog = ["sh", "-c", f"while kill -0 {os.getpid()}; do :; done"]

        async def work():
            began = time.monotonic()
            os.nice(19)  # this thread only
            while time.monotonic() - began < 0.6:
                pass
            rival.kill()

        with subprocess.Popen(hog) as rival:
            try:
                print(asyncio.run(outcome(work, block=0.2)))
            finally:
                rival.kill()
        """,
    )
    assert program.communicate()[0] == "finished\n"


@pytest.mark.slow
def test_budgets_hold_under_coverage_which_goes_on_measuring(tmp_path):
    coverage = pytest.importorskip("coverage")
    program = launch(
        tmp_path,
        """
        async def work():
            burn(100)
        def afterwards():
            return 0
        print(asyncio.run(outcome(work, block=0.02)), asyncio.run(outcome(work, fuel=100)))
        afterwards()
        """,
        *["-m", "coverage", "run", "--include=program.py", "--data-file=measured"],
    )
    assert program.communicate()[0] == "block fuel\n"
    data = coverage.CoverageData(tmp_path / "measured")
    data.read()
    source = (tmp_path / "program.py").read_text().splitlines()
    assert source.index("    return 0") + 1 in data.lines(*data.measured_files())


def test_nothing_is_interrupted_under_a_debugger(tmp_path):
    program = launch(
        tmp_path,
        """
        async def work():
            breakpoint()
            burn(0.001)
        print(asyncio.run(outcome(work, block=0.3)))
        """,
    )
    assert program.communicate("import time; time.sleep(0.8)\ncontinue\n")[0].endswith("finished\n")
