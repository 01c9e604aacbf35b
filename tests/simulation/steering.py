"""Runs with options, failures, deletes, and declared and stored schedules. Promises 1, 2 and 5."""

import asyncio
import itertools
import math
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

import pytest

from regrow import (
    Conflict,
    Flow,
    NotFound,
    RunFailed,
    Runtime,
    Schedule,
    Signal,
    context,
    step,
    workflow,
)
from regrow.storage.table import Query
from regrow.storage.tables import TABLES
from regrow.storage.tables.actors import DEAD_LETTERS
from tests.internals import writer_of
from tests.simulation.harness import (
    RETRY,
    UNSURE,
    audit,
    chance,
    dawdle,
    insist,
    legal_transitions,
    no_internal_errors,
    serve,
    some_scheduling,
    wall,
)
from tests.simulation.runs import sometimes_unobserved
from tests.simulation.topics import Desk

PERIOD = 4


class Effects(defaultdict):
    """For each thing done outside: when it was first done under each `ctx.key`."""


@step(retry=RETRY)
async def effect(name: str) -> None:
    context().resource(Effects)[name].setdefault(context().key, wall())
    await dawdle()


@workflow
async def errand(flow: Flow, name: str, depth: int, takes: float) -> None:
    await effect(f"{name} {depth}")
    await (errand(name, depth - 1, takes) if depth else flow.sleep(takes))


@workflow
async def ticked(flow: Flow, name: str, tick: datetime, takes: float) -> None:
    await effect(f"{name} {tick.timestamp():.0f}")
    await flow.sleep(takes)


class Errand:
    """One run, and the requests that a client makes about it."""

    def __init__(self, id):
        self.id, self.arguments = id, (id, random.randrange(3), random.choice((0, 1, 10)))
        self.options = {
            "labels": {"id": id, "colour": random.choice(("red", "blue"))},
            "group": random.choice(("acme", "other", None)),
            "priority": random.randint(-1, 1),
            "delay": random.choice((0, 0.01, 3)),
        }
        self.earliest = math.inf
        self.started = self.abandoned = self.doomed = self.deleted = False

    def requests(self):
        later = [self.join] * chance(0.3) + [self.abandon] * chance(0.3)
        return [self.start, *later, *[self.delete] * random.choice((0, 1, 3))]

    async def start(self, runtime):
        self.earliest = wall() + self.options["delay"]
        with suppress(*UNSURE):
            await runtime.run(errand, self.id, **self.options).start(*self.arguments)
            self.started = True

    async def join(self, runtime):
        if self.started:
            with suppress(*UNSURE):
                again = runtime.run(errand, self.id, labels={"colour": "green"}, group="third")
                await again.start(*self.arguments)

    async def abandon(self, runtime):
        self.abandoned = True
        with suppress(Conflict, NotFound, *UNSURE):
            await runtime.run(errand, self.id).abandon()

    async def delete(self, runtime):
        if not self.abandoned:
            await asyncio.sleep(random.choice((0, 2, 5)))
        before, self.doomed = self.doomed, True
        try:
            await runtime.run(errand, self.id).delete()
            self.deleted = True
        except (Conflict, NotFound):
            self.doomed = before
        except UNSURE:
            pass

    def check(self, runs, rows, effects):
        id, depth = self.id, self.arguments[1]
        family = [info for info in runs if info.id.partition("~")[0] == id]
        first = min(effects.get(f"{id} {depth}", {}).values(), default=math.inf)
        assert first >= self.earliest, f"{id} began before its delay was over"
        if not any(info.id == id for info in family):
            assert self.doomed or not self.started, f"{id} was confirmed, and is lost"
            assert id not in rows, f"{id} is gone, and has left rows: {rows}"
            return
        assert not self.deleted, f"{id} was deleted, and is back"
        for info in family:
            assert info.group == self.options["group"]
            assert info.labels == (self.options["labels"] if info.id == id else {})
        if not self.abandoned:
            assert [info.status for info in family] == ["completed"] * (depth + 1), family


class Declined(Exception):
    """As a library's error, which is no `Rejected`."""


VENTURES = {}  # by id, since a body has no resources


@step(retry=replace(RETRY, when=lambda error: error.args != ("for good",)))
async def risk(id: str) -> int:
    venture = VENTURES[id]
    token = venture.tokens = venture.tokens + 1
    await dawdle()
    if venture.fate in ("for good", "each time") or (venture.fate == "at first" and token == 1):
        raise OSError(venture.fate)
    return token


async def undertake(flow: Flow) -> None:
    venture = VENTURES[flow.id]
    venture.bodies += 1
    earlier, first = venture.tokens, venture.bodies == 1
    if first and flow.replaying:
        venture.wrongs.append("its first body was replaying")
    await effect(f"{flow.id} done")
    flow.undo(partial(effect, f"{flow.id} undone"))
    for _ in range(2):
        token = await risk(flow.id)
        if flow.replaying and token > earlier:
            venture.wrongs.append(f"result {token} is newer than the body, which was replaying")
        if not flow.replaying and token in venture.seen:
            venture.wrongs.append(f"result {token} was seen again, and not in a replay")
        venture.seen.add(token)
        await flow.sleep(1)
    if venture.fate == "declined":
        raise Declined
    if venture.fate == "overdue":
        await flow.wait(Signal[None]("silence"))


# Either deadline would end a run at the wrong time, but for the run's own.
rushed = workflow(undertake, name="rushed", deadline=0.5, fail_on=(Declined,))
patient = workflow(undertake, name="patient", deadline=10**6, fail_on=(Declined,))


class Venture:
    """One run with a deadline of its own, and the way in which it is to end."""

    def __init__(self, id):
        self.id, VENTURES[id] = id, self
        self.fate = random.choice(("at first", "for good", "each time", "declined", "overdue"))
        self.workflow, self.delay = random.choice((rushed, patient)), random.choice((0, 3))
        self.deadline = random.choice((1.5, 20)) if self.fate == "overdue" else 10**5
        self.tokens = self.bodies = 0
        self.seen, self.wrongs = set(), []
        self.earliest, self.started = math.inf, False

    def requests(self):
        return [self.start]

    async def start(self, runtime):
        self.earliest = wall() + self.delay
        with suppress(*UNSURE):
            run = runtime.run(self.workflow, self.id, delay=self.delay, deadline=self.deadline)
            await run.start()
            self.started = True

    async def check(self, runtime, runs, effects):
        id, fate, run = self.id, self.fate, runtime.run(self.workflow, self.id)
        assert not self.wrongs, f"{id}: {self.wrongs}"
        if (info := next((info for info in runs if info.id == id), None)) is None:
            assert not self.started, f"{id} was confirmed, and is lost"
            return
        assert info.status == ("completed" if fate == "at first" else "failed"), (fate, info)
        undone = f"{id} done" in effects and fate != "at first"
        assert (f"{id} undone" in effects) == undone, f"{id}, {fate}: {effects}"
        errors = [error for record in await run.history() for error in record.errors]
        failures = sum("OSError" in error for error in errors)
        expected = {"at first": (0, 1), "for good": (1,), "each time": (RETRY.attempts,)}
        assert failures in expected.get(fate, (0,)), f"{id}, {fate}: {errors}"
        if fate != "at first":
            cause = {"declined": "Declined", "overdue": "passed its deadline"}.get(fate, fate)
            with pytest.raises(RunFailed, match=cause):
                await run.result()
        if fate == "overdue":
            early = self.earliest + self.deadline - info.ended.timestamp()
            assert early < 1e-5, f"{id} ended {early} s before its deadline"


class Series:
    """One schedule, and the span of time in which it is sure to have ticked."""

    def __init__(self, name):
        self.name, self.overlap = name, random.choice(("skip", "allow", "cancel"))
        self.schedule = Schedule(
            *(name, ticked, name, Schedule.TICK, random.choice((0, 6))),
            every=PERIOD,
            overlap=self.overlap,
            missed=random.choice(("all", "all", "latest")),
        )
        self.added = self.removing = self.removed = math.inf

    def requests(self):
        return [self.add] * random.randint(1, 2) + [self.remove] * chance(0.5)

    async def add(self, runtime):
        with suppress(*UNSURE):
            await runtime.schedule(self.schedule)
            self.added = min(self.added, wall())

    async def remove(self, runtime):
        await asyncio.sleep(random.choice((0, 5, 10)))
        self.removing = wall()
        with suppress(*UNSURE):
            await runtime.unschedule(self.name)
            self.removed = wall()

    def is_due_by(self, until):
        return self.removing == math.inf and self.added + PERIOD < until

    async def catch_up(self, runtime, until):
        for _ in range(3 * PERIOD if self.is_due_by(until) else 0):
            ticks = await insist(partial(runtime.ticks, self.name, limit=10_000))
            if ticks and ticks[-1].due.timestamp() > until - PERIOD:
                return
            await asyncio.sleep(1)

    def check(self, ticks, runs, effects, until):
        name, times = self.name, [tick.due.timestamp() for tick in ticks]
        assert all(b - a == PERIOD for a, b in itertools.pairwise(times)), f"{name} has a gap"
        assert all(time <= self.removed for time in times), f"{name} ticked after its removal"
        if self.is_due_by(until):
            assert times and times[0] <= self.added + PERIOD, f"{name} began late"
            assert times[-1] > until - PERIOD, f"{name} has stopped"
        started = {info.id: info for info in runs if info.id.startswith(f"{name}@")}
        assert set(started) == {tick.run for tick in ticks} - {None}, f"{name}: {ticks}"
        for tick, time in zip(ticks, times, strict=True):
            done = effects.get(f"{name} {time:.0f}", {})
            if tick.run is None or self.overlap != "cancel":
                assert len(done) == (tick.run is not None), f"{tick} was done as {done}"
            assert all(at >= time for at in done.values()), f"{tick} was early"


def interleaved(subjects):
    """Their requests in one list, in which those of each keep their order."""
    queues = [subject.requests() for subject in subjects]
    turns = [queue for queue in queues for _ in queue]
    random.shuffle(turns)
    return [queue.pop(0) for queue in turns]


async def steering():
    effects, declared = Effects(dict), Series("declared")
    errands = [Errand(f"errand-{letter}") for letter in "abcd"[: random.randint(2, 4)]]
    stored = [Series(f"stored-{letter}") for letter in "ab"[: random.randint(1, 2)]]
    ventures = [Venture(f"venture-{letter}") for letter in "ab"[: random.randint(1, 2)]]
    subjects, count = [*errands, *stored, *ventures], random.randint(1, 2)
    make_runtime = partial(
        Runtime,
        store="steering.db",
        entities=[Desk],
        workflows=[errand, ticked, rushed, patient],
        resources={Effects: effects},
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )
    with_schedule = partial(make_runtime, schedules=[declared.schedule])
    with no_internal_errors(), legal_transitions(), sometimes_unobserved():
        clients = [interleaved(subjects[index::count]) for index in range(count)]
        await serve(with_schedule, clients, lambda _: asyncio.sleep(random.choice((0, 5))))
        async with audit(with_schedule, Desk) as runtime:
            declared.added = wall()
            await asyncio.sleep(3 * PERIOD)
            until = wall() - PERIOD
            # Slow commits in a row can hold a tick up for several periods.
            for each in (declared, *stored):
                await each.catch_up(runtime, until)
            for each in stored:
                await insist(partial(runtime.unschedule, each.name))
        async with audit(make_runtime, Desk) as runtime:
            await asyncio.sleep(1_000)
            runs, select = await runtime.runs(limit=10_000), writer_of(runtime).select
            rows = repr([await select(Query(each)) for each in TABLES if each is not DEAD_LETTERS])
            # A refusal becomes a dead letter if an outage has made its caller give up.
            letters = {each.message for each in await runtime.stored_dead_letters()}
            assert letters <= {"delete", "abandon"}, letters
            assert await runtime.schedules() == []
            red = [info for info in runs if info.labels.get("colour") == "red"]
            assert await runtime.runs(labels={"colour": "red"}) == red
            for each in (declared, *stored):
                each.check(await runtime.ticks(each.name, limit=10_000), runs, effects, until)
            for each in ventures:
                await each.check(runtime, runs, effects)
    for each in errands:
        each.check(runs, rows, effects)
    assert all(len(keys) == 1 for keys in effects.values()), f"done twice: {effects}"
