"""Declared and stored cron schedules, over long downtimes and changes of their times. Promise 3."""

import asyncio
import math
import random
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

from regrow import Flow, Runtime, Schedule, StoreError, context, step, workflow
from regrow.testing import Process
from regrow.testing.loop import life
from tests.simulation.harness import (
    RETRY,
    audit,
    chance,
    insist,
    legal_transitions,
    no_internal_errors,
    some_encryption,
    some_scheduling,
    wall,
    within,
)
from tests.simulation.topics import Desk

OFFSET = 45  # minutes, of the zone
ZONE = timezone(timedelta(hours=5, minutes=OFFSET))
GRACE = 50  # seconds, in which an open process fires a tick in spite of all faults


class Marks(defaultdict):
    """By schedule, tick and the edge of its run: when that was first marked, under each key."""


@step(retry=RETRY)
async def mark(name: str, due: datetime, edge: str) -> None:
    context().resource(Marks)[name, due.timestamp(), edge].setdefault(context().key, wall())


@workflow
async def job(flow: Flow, name: str, due: datetime, nap: int) -> None:
    await mark(name, due, "begin")
    await flow.sleep(nap)
    await mark(name, due, "end")


class Uptime(list):
    """For each runtime: when it began to open, was open, began to close, and was gone."""

    async def keep_open(self, runtime, work):
        self.append(times := [wall()])

        def gone():
            times.extend([wall()] * (4 - len(times)))

        if life.get() is not None:
            life.get().on_crash.append(gone)
        try:
            async with runtime as opened:
                times.append(wall())
                await work(opened)
                times.append(wall())
        finally:
            gone()

    def surely_up(self, start, end):
        return any(opened <= start and end <= closing for _, opened, closing, _ in self)

    def surely_down(self, start, end):
        return all(gone < start or end < opening for opening, _, _, gone in self)


class Series:
    """One schedule. It has the first of its `periods`, in minutes, until it is changed."""

    def __init__(self, name):
        self.name, self.periods = name, random.sample((2, 3, 4, 5), 2)
        self.overlap = random.choice(("skip", "allow", "cancel"))
        self.missed, self.nap = random.choice(("latest", "all", "skip")), random.choice((0, 330))
        self.set_at = [[math.inf, math.inf], [math.inf, math.inf]]  # first tried, and confirmed

    def schedule(self, changed):
        return Schedule(
            *(self.name, job, self.name, Schedule.TICK, self.nap),
            cron=f"*/{self.periods[changed]} * * * *",
            zone=ZONE,
            overlap=self.overlap,
            missed=self.missed,
        )

    def note(self, changed, confirmed):
        self.set_at[changed][confirmed] = min(self.set_at[changed][confirmed], wall())

    def times(self, changed, start, end):
        minutes = range(math.floor(start / 60) + 1, math.floor(end / 60) + 1)
        return {60 * each for each in minutes if (each + OFFSET) % self.periods[changed] == 0}

    def check_times(self, ticks, uptime, until):
        (tried, stored), (changing, changed) = [[min(t, until) for t in e] for e in self.set_at]
        first = min(tried, changing)  # a crash may have kept the old times from being tried
        # A tick that is due as the times change may be lost with them, if no process had fired it.
        old = self.times(False, stored, changing - GRACE)
        fired = [time for time in old if uptime.surely_up(time, time + GRACE)]
        old = {time for time in old if changing == until or time <= max(fired, default=0)}
        needed = old | self.times(True, changed, until - GRACE)
        allowed = self.times(False, tried - 1, changed) | self.times(True, first - 1, until)
        early = self.times(True, tried - 1, changing) - self.times(False, tried - 1, changing)
        found = {tick.due.timestamp() for tick in ticks}
        assert needed <= found, f"{self.name} has no tick at {needed - found}"
        assert found <= allowed, f"{self.name} ticked at {found - allowed}"
        # New times that share a due tick with the old ones count from it.
        for time in found & early:
            assert any(other < time for other in found - early), f"{self.name} ticked at {time}"

    def check_runs(self, ticks, runs, marks, uptime):
        runs = {run.id: run for run in runs if run.id.startswith(f"{self.name}@")}
        assert sorted(runs) == [tick.run for tick in ticks if tick.run], f"{ticks} and {runs}"
        dues, last = [tick.due.timestamp() for tick in ticks], None
        for tick, due, following in zip(ticks, dues, [*dues[1:], math.inf], strict=False):
            begun, ended = (marks.get((self.name, due, edge), {}) for edge in ("begin", "end"))
            assert len(begun) <= 1 and len(ended) <= 1, f"{tick} ran twice"
            if tick.run is None:
                assert not begun, f"{tick} ran"
                if "missed" not in tick.skipped:
                    assert self.overlap == "skip" and last.id in tick.skipped, tick
                    assert last.ended.timestamp() + GRACE >= due, f"{tick}, after {last}"
                elif "changed" not in tick.skipped:
                    assert self.missed != "all" and not uptime.surely_up(due, due + GRACE), tick
                    assert self.missed == "skip" or following < math.inf, tick
                continue
            run = runs[tick.run]
            assert tick.run == f"{self.name}@{datetime.fromtimestamp(due, UTC):%Y-%m-%dT%H:%M:%SZ}"
            assert all(time >= due for time in begun.values()), f"{tick} was early"
            if self.missed != "all" and following < self.set_at[True][False]:
                too_late = min(following, due + 60) if self.missed == "skip" else following
                assert not uptime.surely_down(due, too_late), f"{tick} was missed, and ran"
            if run.status != "completed":
                assert (run.status, self.overlap) == ("cancelled", "cancel"), run
                assert run.ended.timestamp() >= following, f"{run} was cancelled too soon"
            else:
                assert begun and ended, run
            # Missed ticks that start together do not wait for each other.
            if last and self.missed != "all" and self.overlap == "skip":
                assert last.ended <= run.created, f"{run} overlaps {last}"
            if last and self.missed != "all" and self.overlap == "cancel" and self.nap:
                stopped = last.status == "cancelled"
                assert stopped or last.ended <= run.created + timedelta(seconds=GRACE), last
            last = run


async def schedules():
    marks, uptime = Marks(dict), Uptime()
    declared, stored = Series("declared"), Series("stored")
    make_runtime = partial(
        Runtime,
        store="schedules.db",
        workflows=[job],
        entities=[Desk],
        resources={Marks: marks},
        encryption=some_encryption(),
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )

    async def work(changed, stay, runtime):
        stored.note(changed, confirmed=False)
        await insist(partial(runtime.schedule, stored.schedule(changed)))
        stored.note(changed, confirmed=True)
        await asyncio.sleep(stay)
        if stay >= GRACE:
            declared.note(changed, confirmed=True)

    async def deploy(changed, stays):
        while stays:
            with suppress(StoreError):  # it opened or closed during an outage
                declared.note(changed, confirmed=False)
                runtime = make_runtime(schedules=[declared.schedule(changed)])
                await uptime.keep_open(runtime, partial(work, changed, stays.pop()))
            await asyncio.sleep(random.choice((0, 30, 400)))

    with legal_transitions(), no_internal_errors():
        for changed in (False, True)[: 1 + chance(0.4)]:
            processes = [
                Process(
                    partial(deploy, changed, random.choices((0, 60, 200), k=random.randint(1, 2))),
                    downtime=random.choice((0, 10, 300)),
                )
                for _ in range(random.choice((1, 1, 2)))
            ]
            async with within(20_000):
                for process in processes:
                    await process

        async def finish(runtime):
            await work(changed, 2 * GRACE, runtime)
            ends.append(wall())
            await insist(partial(runtime.unschedule, stored.name))

        ends, last = [], partial(make_runtime, schedules=[declared.schedule(changed)])
        await uptime.keep_open(audit(last, Desk), finish)
        async with audit(make_runtime, Desk) as runtime:
            await asyncio.sleep(1_000)
            runs = await runtime.runs(limit=10_000)
            for each in (declared, stored):
                ticks = await runtime.ticks(each.name, limit=10_000)
                each.check_runs(ticks, runs, marks, uptime)
                each.check_times([e for e in ticks if e.due.timestamp() <= ends[0]], uptime, *ends)
