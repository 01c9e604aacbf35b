"""Runs, steps and `acquire` under shared limits: none is ever passed, and no permit leaks."""

import asyncio
import random
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from unittest import mock

from regrow import (
    Conflict,
    DurableActor,
    Limit,
    NotFound,
    RetryAfter,
    RunCancelled,
    Runtime,
    context,
    step,
    workflow,
)
from regrow.runtime.inspection.limits import read_limits
from regrow.testing.loop import life
from regrow.workflows.admission import backlog
from regrow.workflows.execution import residency
from tests.internals import writer_of
from tests.simulation.harness import (
    RETRY,
    UNSURE,
    a_while,
    audit,
    chance,
    insist,
    legal_transitions,
    no_internal_errors,
    serve,
    some_scheduling,
    within,
)

GROUPS = ("a", "b", "c")


class Nobody(DurableActor[int]):
    pass


class Outside:
    """Counts what is really under way. What a crash cuts off is over."""

    def __init__(self):
        self.wrongs = []
        self.cancelled = set()
        self._holders = defaultdict(dict)
        self._starts = defaultdict(list)

    def enter(self, limit, group, who, alive=lambda: True):
        key = limit.name, group if limit.per_group else None
        holders, now = self._holders[key], asyncio.get_running_loop().time()
        if who in holders:
            return
        holders[who] = alive
        if limit.concurrency and sum(each() for each in holders.values()) > limit.concurrency:
            self.wrongs.append(f"{limit} has the holders {list(holders)} at {now}")
        if limit.rate:
            (starts := self._starts[key]).append(now)
            if sum(now - start < limit.rate[1] - 1e-4 for start in starts) > limit.rate[0]:
                self.wrongs.append(f"{limit} has the starts {starts[-limit.rate[0] - 1 :]}")

    def leave(self, who):
        for holders in self._holders.values():
            holders.pop(who, None)

    @contextmanager
    def holding(self, limits, group, runtime):
        who, crashed, system = object(), [], runtime._open_system()
        if (process := life.get()) is not None:
            process.on_crash.append(lambda: crashed.append(True))
        for limit in limits:
            self.enter(limit, group, who, lambda: not (crashed or system.closed))
        try:
            yield
        finally:
            self.leave(who)


def some_limit(name):
    concurrency = random.choice((None, 1, 2, 3, 50))
    rate = random.choice((None, None, (1, 0.5), (3, 2), (40, 1)))
    return Limit(name, concurrency=concurrency, rate=rate, per_group=chance(0.4))


def declare(outside, shared):
    async def work(group: str, limits: list[int], seconds: float, refused: bool) -> None:
        held = [shared[index] for index in limits]
        with outside.holding(held, group, context()):
            await asyncio.sleep(seconds)
        if refused and context().attempt == 1:
            raise RetryAfter(seconds * 3, limit=held[0])

    steps = {
        used: step(work, retry=RETRY, limits=[shared[index] for index in used], **local)
        for used, local in {(0,): {}, (1,): {"concurrency": 2}, (0, 1): {}}.items()
    }
    of_runs = Limit("runs", concurrency=random.choice((1, 2, 4)), per_group=chance(0.5))

    @step(retry=RETRY)
    async def enter(id: str, group: str) -> None:
        outside.enter(of_runs, group, id, lambda: id not in outside.cancelled)

    @step(retry=RETRY)
    async def leave(id: str) -> None:
        outside.leave(id)

    @workflow
    async def free(flow, group: str, rounds: list[list[tuple[list[int], float, bool]]]) -> None:
        for calls in rounds:
            await asyncio.gather(*(steps[tuple(call[0])](group, *call) for call in calls))
            await flow.sleep(calls[0][1])

    @workflow(limits=[of_runs], **({"concurrency": 2} if chance(0.3) else {}))
    async def limited(flow, group: str, rounds: list[list[tuple[list[int], float, bool]]]) -> None:
        await enter(flow.id, group)
        await free(group, rounds)
        await leave(flow.id)

    @workflow
    async def parent(flow, group: str, rounds: list[list[tuple[list[int], float, bool]]]) -> None:
        await limited(group, rounds)

    return [free, limited, parent]


def some_rounds():
    def call():
        return random.choice(([0], [1], [0, 1])), a_while(), chance(0.1)

    return [[call() for _ in range(random.randint(1, 3))] for _ in range(random.randint(1, 2))]


def script(id, body, outside, shared):
    group, rounds = random.choice(GROUPS), some_rounds()
    options = {"group": group, "priority": random.randint(0, 1)}

    async def start(runtime):
        await insist(partial(runtime.run(body, id, **options).start, group, rounds))

    async def command(name, runtime):
        if name == "cancel":
            outside.cancelled |= {id, f"{id}~1.1"}
        with suppress(NotFound, Conflict, *UNSURE):
            await getattr(runtime.run(body, id), name)()

    async def acquire(runtime):
        limit = random.choice(shared)
        with suppress(TimeoutError, *UNSURE):
            async with asyncio.timeout(random.choice((0.01, 1, 30))), runtime.acquire(limit, group):
                with outside.holding([limit], group, runtime):
                    await asyncio.sleep(a_while())

    commands = random.choice(((), (), (), ("cancel",), ("pause", "resume")))
    return [start, *(partial(command, name) for name in commands), *[acquire] * chance(0.5)]


async def limits():
    outside, shared = Outside(), [some_limit("first"), some_limit("second")]
    bodies = declare(outside, shared)
    cases = {f"r{number}": random.choice(bodies) for number in range(random.randint(2, 7))}
    make_runtime = partial(
        Runtime,
        store="limits.db",
        workflows=bodies,
        entities=[Nobody],
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )

    async def finish(runtime):
        await asyncio.sleep(random.choice((0, 1, 10)))

    with legal_transitions(), no_internal_errors(), ExitStack() as patches:
        if chance(0.5):  # so that a few runs are a backlog which is too long for memory
            patches.enter_context(mock.patch.object(residency, "MOST_WAITING", 0))
            patches.enter_context(mock.patch.multiple(backlog, SMALLEST_WINDOW=1, LARGEST_WINDOW=1))
        await serve(
            make_runtime, [script(*case, outside, shared) for case in cases.items()], finish
        )
        async with audit(make_runtime, Nobody) as runtime, within(2_000):
            for id, body in cases.items():
                with suppress(NotFound, Conflict):
                    await insist(runtime.run(body, id).resume)
            for id, body in cases.items():
                try:
                    await insist(runtime.run(body, id).result)
                except NotFound:  # a crash cut off its start
                    pass
                except RunCancelled:
                    assert id in outside.cancelled
            await asyncio.sleep(100)
            found = await read_limits(writer_of(runtime), 0)

    assert not outside.wrongs, outside.wrongs
    assert not [limit for limit in found if limit.groups or limit.paused_until], found
