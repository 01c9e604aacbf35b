"""Random workflow bodies, with an operator who interferes. Promises 3, 4 and 5."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import pytest

from regrow import Conflict, NotFound, Rejected, RunCancelled, RunFailed, Runtime
from regrow.workflows.execution.host import RunHost
from tests.simulation import programs
from tests.simulation.harness import (
    UNSURE,
    a_while,
    audit,
    chance,
    dawdle,
    insist,
    legal_transitions,
    no_internal_errors,
    serve,
    some_scheduling,
    within,
)
from tests.simulation.programs import (
    DEADLINE,
    Outside,
    Stock,
    diamond,
    hasty,
    in_line,
    interpret,
    news,
)


@contextmanager
def sometimes_unobserved():
    """A step's result takes its shortest way only if it needs nothing and nobody observes runs.

    A simulation does observe them, for its timeline and to aim some faults, so these go without.
    """
    initialise = RunHost.__init__

    def unobserved(host, *args, **options):
        initialise(host, *args, **options)
        host.observers = []

    if chance(0.6):
        yield
        return
    plain = programs.act.using(needs={})
    with (
        mock.patch.object(RunHost, "__init__", unobserved),
        mock.patch.object(programs, "act", plain),
    ):
        yield


class Case:
    """One run: its random program, what an operator does to it, and what must come of both."""

    def __init__(self, id, workflow, outside):
        self.id, self.workflow, self.outside = id, workflow, outside
        self.numbers = itertools.count()
        self.doomed = False
        self.signals = 0
        self.expected = {}  # how many calls a run that completes has made, by label
        self.undoable, self.takes, self.tells = [], [], []
        self.program = [self.grow(2, own=False)] if chance(0.1) else []
        self.program.append(["in turn", *(self.grow(2) for _ in range(random.randint(1, 3)))])
        if chance(0.25):
            self.doomed = True
            # One that waits for ever would keep the next in line waiting past its own deadline.
            endings = [self.failure(), self.failure() if workflow is in_line else ["for ever"]]
            self.program[-1].append(random.choice(endings))
        self.needs_mending = workflow is interpret and chance(0.15)
        if self.needs_mending:
            self.program[0] = ["in turn", ["act", self.id, "unmended"], self.program[0]]
        self.started = self.cancelled = self.paused = False
        self.sent = []
        self.seen = set()

    def label(self):
        return f"{self.id}.{next(self.numbers)}"

    def failure(self):
        return ["act", self.label(), random.choice(("reject", "break", "hang"))]

    def grow(self, depth, own=True):
        """`own` is whether its undo actions and signals are those of the run's last generation."""
        label, roll = self.label(), random.random()
        if depth and roll < 0.3:
            parts = [self.grow(depth - 1, own) for _ in range(2)]
            if own and chance(0.1):
                self.doomed = True
                parts.insert(random.randrange(3), self.failure())
            return [random.choice(("in turn", "gather", "map", "group")), *parts]
        if depth and roll < 0.38:
            return ["child", self.grow(depth - 1, own=False)]
        if depth and roll < 0.43:
            self.expected[label] = 1
            return ["tidy", label, self.grow(depth - 1, own)]
        match random.choice(
            ["act"] * 4 + ["twins", "take", "tell", "sleep", "hear", *["rare"] * 2]
        ):
            case "twins":
                self.expected[label] = 2
                return ["twins", label]
            case "take" if own:
                self.takes.append(label)
                return ["take", label]
            case "tell":
                self.tells.append(label)
                return ["tell", label]
            case "sleep":
                return ["sleep", a_while() * 10]
            case "hear" if own:
                self.signals += 1
                return random.choice((["hear"], ["poll", "race"], ["poll", "timeout"]))
            case "rare":
                return self.rarity(label, own)
        self.expected[label] = 1
        manner = random.choice(("well", "well", "flaky"))
        if own and manner == "well":
            self.undoable.append(label)
        return ["act", label, manner]

    def rarity(self, label, own):
        match random.choice(("values", "graph", "catch", "race", "pack", "glance")):
            case "pack":
                self.tells += [f"{label} box 0", f"{label} box 1"]
                return ["pack", label]
            case "glance":
                self.expected[label] = 1
                return ["glance", label]
            case "graph":
                self.expected[label] = 4
                return ["graph", label]
            case "catch":
                return ["catch", self.failure()]
            case "race":
                self.undoable += [label] if own else []
                return ["race", ["act", label, "well"], ["sleep", a_while()]]
        return ["values", label]

    def script(self):
        orders = [partial(self.signal, number) for number in range(self.signals)]
        if chance(0.2):
            orders.insert(random.randint(0, len(orders)), self.pause)
        if chance(0.2):
            orders.insert(random.randint(0, len(orders)), self.cancel)
        return [self.start, *orders]

    async def start(self, runtime):
        """Each request is repeated until it is confirmed, and then never again."""
        if not self.started:
            await insist(partial(runtime.run(self.workflow, self.id).start, self.program))
            self.started = True
        if self.needs_mending:
            run = runtime.run(self.workflow, self.id)
            if self.id not in self.outside.mended:
                with pytest.raises(Rejected):
                    await insist(run.result)
                self.outside.mended.add(self.id)
            with suppress(Conflict):
                await insist(run.retry)
            self.needs_mending = False

    async def signal(self, number, runtime):
        await self.start(runtime)
        run = runtime.run(self.workflow, self.id)
        with suppress(Conflict):
            for each in range(len(self.sent), number + 1):
                await insist(partial(run.signal, news, each, key=str(each)))
                self.sent.append(each)

    async def pause(self, runtime):
        await self.start(runtime)
        self.paused = True
        with suppress(Conflict, *UNSURE):
            await runtime.run(self.workflow, self.id).pause()
            await dawdle()
            await self.resume(runtime)

    async def resume(self, runtime):
        if self.paused:
            with suppress(Conflict):
                await insist(runtime.run(self.workflow, self.id).resume)
            self.paused = False

    async def cancel(self, runtime):
        await self.start(runtime)
        self.cancelled = True
        with suppress(*UNSURE):
            await runtime.run(self.workflow, self.id).cancel()

    async def catch_up(self, runtime):
        """Make the requests that a crash cut off."""
        await self.signal(self.signals - 1, runtime)
        await self.resume(runtime)

    async def outcome(self, runtime):
        if self.needs_mending:
            return None
        try:
            result = await insist(runtime.run(self.workflow, self.id).result)
        except (Rejected, RunFailed, RunCancelled) as error:
            self.seen.add(type(error).__name__)
            return None
        self.seen.add(repr(result))
        return result

    def check(self, status, result, stock, told):
        outside = self.outside
        allowed = {"failed" if self.doomed else "completed", *["cancelled"] * self.cancelled}
        allowed |= {"failed"} if self.workflow is hasty else set()
        assert status in allowed, f"run {self.id} is {status}: {self.seen} {self.program}"
        assert len(self.seen) == 1, f"run {self.id} had several outcomes: {self.seen}"
        undone = outside.undone[self.id]
        taken = [label for label in self.takes if label in stock.taken]
        returned = [label for label in self.takes if label in stock.returned]
        if status != "completed":
            acted = {label for label in self.undoable if outside.keys[label]}
            assert acted <= set(undone.values()), f"undid only {undone} of {self.program}"
            assert taken == returned, f"took {taken}, and gave back {returned}"
            return
        tokens, heard = result
        assert not undone and not returned and taken == self.takes
        assert set(self.tells) <= set(told.taken), "a body's tell is lost"
        assert sorted(heard) == list(range(self.signals)), f"heard {heard}"
        assert heard == sorted(heard) or "poll" in repr(self.program), f"heard {heard}"
        assert len(set(tokens)) == len(tokens), "two calls share a result"
        assert all(outside.latest[outside.key_of[token]] == token for token in tokens)
        for label, calls in self.expected.items():
            assert len(outside.keys[label]) == calls, f"{label} ran under {outside.keys[label]}"


async def runs():
    outside = Outside()
    workflow = random.choice((interpret, interpret, interpret, in_line, hasty))
    cases = [Case(f"r{number}", workflow, outside) for number in range(random.randint(1, 2))]
    make_runtime = partial(
        Runtime,
        store="runs.db",
        workflows=[interpret, in_line, hasty, diamond],
        entities=[Stock],
        resources={Outside: outside},
        capacity={"slot": random.choice((1, 2, 100))},
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )

    async def finish(runtime):
        with suppress(TimeoutError, NotFound):
            async with asyncio.timeout(random.choice((0, 1, 10))):
                await random.choice(cases).outcome(runtime)

    with legal_transitions(), no_internal_errors(), sometimes_unobserved():
        await serve(make_runtime, [case.script() for case in cases], finish)
        async with audit(make_runtime, Stock) as runtime, within(DEADLINE + 1_000):
            for case in cases:
                await case.catch_up(runtime)
            results = [await case.outcome(runtime) for case in cases]
            await asyncio.sleep(100)
            statuses = {run.id: run.status for run in await runtime.runs()}
            stock, told = [
                await insist(partial(runtime.entity(Stock, key).ask, Stock.read))
                for key in ("stock", "told")
            ]

    assert not outside.wrongs, outside.wrongs
    assert set(statuses.values()) <= {"completed", "failed", "cancelled"}, statuses
    for labels in (stock.taken, stock.returned, told.taken):
        assert max(Counter(labels).values(), default=1) == 1, f"twice: {labels}"
    for run, undone in outside.undone.items():
        assert list(undone) == list(range(len(undone)))[::-1], f"{run} was undone as {undone}"
    for case, result in zip(cases, results, strict=True):
        case.check(statuses[case.id], result, stock, told)
