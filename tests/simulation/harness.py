"""What the random scenarios share. They draw on `random`, which the simulation seeds."""

import asyncio
import logging
import random
import signal
import threading
from collections import deque
from contextlib import asynccontextmanager, contextmanager
from unittest import mock

from regrow import ActorCrashed, ActorStopped, Backoff, Encryption, Retry, Scheduling, StoreError
from regrow.testing import Process, inject
from regrow.testing.standstill import explain
from regrow.testing.world import START, World
from regrow.workflows.execution.state import TRANSITIONS, RunState

# The caller cannot tell from these whether its request took effect.
UNSURE = (ActorCrashed, ActorStopped, StoreError)
# What regrow logs as an error on account of users' code. Any other error is a bug of its own.
USERS_ERRORS = ("a run failed", "crashed", "gave up", "abandoned")
# Beside the four crashes, a shutdown that cannot commit its last writes counts as a death too.
RETRY = Retry(3, Backoff(0.1, 1), interruptions=8)


def chance(share):
    return random.random() < share


def a_while():
    return random.choice((0, 0, 0.001, 0.05, 0.3, 2)) * random.random()


async def dawdle():
    if chance(0.5):
        await asyncio.sleep(a_while())


def some_scheduling():
    return Scheduling(fuel=random.choice((1, 2, 64)), slice=random.choice((2e-5, 0.001)))


def some_encryption():
    return Encryption(random.randbytes(32)) if chance(0.3) else None


def wall():
    return START + asyncio.get_running_loop().time()


async def insist(call):
    """Repeat a request that is safe to repeat, until it is answered."""
    for _ in range(50):
        try:
            return await call()
        except UNSURE as error:
            last = error
            await asyncio.sleep(0.5)
    raise last


@asynccontextmanager
async def within(seconds):
    """A timeout that says who was waiting for whom."""
    waits = []
    world = World.current("within")
    timer = world.loop.call_later(seconds - 1, lambda: waits.append(explain(world)))
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        if not waits:
            raise
        raise AssertionError(f"It never ended. {waits[0]}") from None
    finally:
        timer.cancel()


class _Complaints(logging.Handler):
    def __init__(self, found):
        super().__init__(logging.ERROR)
        self.found = found

    def emit(self, record):
        if not record.getMessage().startswith(USERS_ERRORS):
            self.found.append(self.format(record))


@contextmanager
def no_internal_errors():
    """Fails on an error that escaped into the event loop, or that regrow logged about itself."""
    found, log = [], logging.getLogger("regrow")

    def escaped(_, context):
        if "never retrieved" not in context["message"] or "task" in repr(context).lower():
            error = context.get("exception")
            record = {
                "msg": context["message"],
                "exc_info": error and (0, error, error.__traceback__),
            }
            found.append(logging.Formatter().format(logging.makeLogRecord(record)))

    asyncio.get_running_loop().set_exception_handler(escaped)
    handler, before = _Complaints(found), (log.level, log.propagate)
    log.addHandler(handler)
    log.setLevel(logging.ERROR)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]
        assert not found, found[0]


@contextmanager
def legal_transitions():
    """Fails on a change of a run's status that the table lacks, whoever catches its refusal."""
    illegal, move = [], RunState._move

    def watched(state, status, outcome):
        if status not in (state.status, *TRANSITIONS[state.status]):
            illegal.append(f"run {state.id} went from {state.status} to {status}")
        return move(state, status, outcome)

    with mock.patch.object(RunState, "_move", watched):
        try:
            yield
        finally:
            assert not illegal, illegal[0]


def _footprint():
    return {
        "tasks": {task for task in asyncio.all_tasks() if not task.done()},
        "threads": set(threading.enumerate()),
        "log handlers": set(logging.getLogger().handlers),
        "signal handlers": {signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)},
    }


@asynccontextmanager
async def as_a_guest(runtime):
    """Promise 5, for a runtime that is the only one alive."""
    before = _footprint()
    async with runtime:
        yield runtime
    for what, now in _footprint().items():
        assert not now - before[what], f"it left {what} behind: {now - before[what]}"


@asynccontextmanager
async def audit(make_runtime, entity):
    """One last runtime, which does not crash. A first write sees out what is left of an outage."""
    async with within(20_000), as_a_guest(make_runtime(shutdown=60)) as runtime:
        await insist(lambda: runtime.delete(entity, "nobody"))
        yield runtime


async def begin_an_outage(runtime):
    """For long enough that callers are told "not confirmed"."""
    inject("failed_commit", times=80)


async def serve(make_runtime, clients, finish):
    """Have up to three processes, which crash and are redeployed, work through `clients`.

    A client is a list of async functions of a runtime. Each is called once, in order: one that a
    crash cuts off is not tried again. `finish` is then called in each process, until it returns.
    """
    queues = [deque(client) for client in clients]
    if chance(0.05):
        queues[0].insert(random.randrange(len(queues[0])), begin_an_outage)

    async def work(runtime, queue, most):
        while queue and (most := most - 1) >= 0:
            await dawdle()
            await queue.popleft()(runtime)

    def program(mine):
        async def main():
            await dawdle()
            while True:
                most = random.choice((2, 5, 100, 100))
                try:
                    async with make_runtime() as runtime:
                        await asyncio.gather(*(work(runtime, queue, most) for queue in mine))
                        if not any(mine):
                            return await finish(runtime)
                except StoreError:  # it opened or closed during an outage
                    await asyncio.sleep(1)

        return Process(main, downtime=random.choice((0, 0.1, 1, 10)))

    count = random.choice((1, 1, 1, 1, 2, 2, 3))
    processes = [program(queues[index::count]) for index in range(count)]
    async with within(20_000):
        for process in processes:
            await process
