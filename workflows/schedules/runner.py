"""Fires the schedules whose shards this process owns.

A tick's record and the command that starts its run are one commit, fenced like any other, so each
tick starts its run once, whatever restarts and however many processes there are.
"""

import asyncio
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import partial

from regrow.actors.durable.archive import check_page
from regrow.actors.errors import NotFound
from regrow.actors.mail.delivery import Delivery
from regrow.actors.node import Node
from regrow.storage.codec.attributes import text_of
from regrow.storage.errors import DefinitionError, EncodingError
from regrow.storage.retry import FOREVER
from regrow.storage.table import Condition, Query, shard_of
from regrow.storage.tables.schedules import SCHEDULES, TICKS, ScheduleRow, TickRow
from regrow.storage.writer import Writer
from regrow.workflows.engine.engine import Engine
from regrow.workflows.schedules.calendar import due
from regrow.workflows.schedules.schedule import LATE, Schedule, Tick
from regrow.workflows.store.records import FINAL, CommandOptions
from regrow.workflows.store.wording import as_datetime

KIND = "@schedule"
MOST_AT_ONCE = 1_000  # of missed ticks; any before those share one record
_MOMENT = 0.001  # less than any period


def _reaching(schedule: Schedule, time: float, run: str | None) -> ScheduleRow:
    calendar = schedule._calendar
    return ScheduleRow(schedule.name, time, run, calendar.times, next(calendar.after(time), None))


class ScheduleRunner:
    def __init__(self, engine: Engine, schedules: Mapping[str, Schedule]) -> None:
        self._engine = engine
        self._schedules = schedules
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._reached: dict[str, float] = {}  # of each schedule that runs here
        for schedule in schedules.values():
            try:
                self._input(schedule, engine.wall())
            except EncodingError as error:
                raise DefinitionError(str(error)) from None
        engine.router.recipients[KIND] = self
        engine.system.health_checks.append(self._problems)

    def deliver(self, delivery: Delivery) -> None:
        self._engine.router.dead_letter(delivery, "A schedule takes no mail.")

    async def acquire(self, shards: frozenset[int]) -> None:
        for name, schedule in self._schedules.items():
            if shard_of(KIND, name) in shards and not self._engine.system.closing:
                stored = await self._engine.writer.get(SCHEDULES, name, retry=FOREVER)
                if (row := self._taken_up(schedule, stored)) != stored:
                    self._engine.writer.put(SCHEDULES, row)
                self._tasks[name] = self._engine.system.task(self._keep(schedule, row))

    def _taken_up(self, schedule: Schedule, row: ScheduleRow | None) -> ScheduleRow:
        """New times have missed nothing, unless the old ones had the same tick due."""
        engine, calendar, name = self._engine, schedule._calendar, schedule.name
        now = engine.wall()
        row = row or ScheduleRow(name, now, None)
        if row.times in (None, calendar.times):  # format 1 did not store them
            return _reaching(schedule, row.reached, row.run)
        engine.log(schedule=name).info("new times", before=row.times, now=calendar.times)
        # Another host's clock may be a little ahead of ours. One that was far ahead was wrong.
        reached = row.reached if now < row.reached <= now + LATE else now
        if row.due is not None and row.due <= now:
            if (before := _reaching(schedule, row.due - _MOMENT, row.run)).due == row.due:
                return before
            text = "it was missed, and the schedule's times have changed since"
            engine.writer.put(TICKS, TickRow(name, row.due, shard_of(KIND, name), None, text))
        return _reaching(schedule, reached, row.run)

    def _problems(self) -> list[str]:
        return [problem for name in self._tasks.copy() for problem in self._ahead_of_clock(name)]

    def _ahead_of_clock(self, name: str) -> Iterator[str]:
        if (reached := self._reached.get(name, 0.0)) > self._engine.wall() + LATE:
            yield (
                f"Schedule {name!r} does not tick until after {as_datetime(reached):%Y-%m-%d %H:%M}"
                " UTC, which the clock had reached before it was set back. If the clock is right,"
                " change the schedule's times or its name, and it goes on from the present."
            )

    async def release(self, shards: frozenset[int]) -> None:
        for name in [name for name in self._tasks if shard_of(KIND, name) in shards]:
            self._tasks.pop(name).cancel()

    def abort(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()

    kill_overdue = abort

    async def stop(self) -> None:
        self.abort()

    def nodes(self) -> list[Node]:
        return []

    async def _keep(self, schedule: Schedule, row: ScheduleRow) -> None:
        engine = self._engine
        while (following := row.due) is not None:
            self._reached[row.name] = row.reached
            while following > engine.wall():
                for problem in self._ahead_of_clock(row.name):
                    engine.router.warn_once(problem)
                await engine.clock.sleep(engine.clock.nap_until(following, engine.system.simulated))
            going = await engine.writer.retry.repeating(partial(self._still_going, schedule, row))
            row = self._fire(schedule, row, following, going)

    async def _still_going(self, schedule: Schedule, state: ScheduleRow) -> str | None:
        await self._engine.writer.committed()  # in an outage, ticks are missed and not piled up
        id = None if schedule._overlap == "allow" else state.run
        try:
            row = None if id is None else await self._engine.results.row(id)
        except NotFound:  # pruned
            return None
        return None if row is not None and row.status in FINAL else id

    def _fire(
        self, schedule: Schedule, row: ScheduleRow, first: float, going: str | None
    ) -> ScheduleRow:
        engine, name, last = self._engine, schedule.name, row.run
        now, shard, workflow = max(engine.wall(), first), shard_of(KIND, name), schedule._spec
        ticks = due(schedule._calendar, row.reached, now, MOST_AT_ONCE)
        if ticks[0] > first:
            text = "it was missed, as was each tick up to the next on record"
            engine.writer.put(TICKS, TickRow(name, first, shard, None, text))
        reasons = schedule._skips(ticks, now, going)
        inputs: dict[float, bytes] = {}
        for index, tick in enumerate(ticks):
            try:
                if reasons[index] is None:
                    inputs[tick] = self._input(schedule, tick)
            except Exception as error:  # its arguments were fit at the start, but can change
                reasons[index] = f"its input cannot be stored: {text_of(error)}"
        if going is not None and inputs:
            engine.send(going, "cancel", CommandOptions(by=f"schedule {name}"))
        for tick, reason in zip(ticks, reasons, strict=True):
            id = None if reason else schedule._run_id(tick)
            engine.writer.put(TICKS, TickRow(name, tick, shard, id, reason))
            if id is not None:
                engine.send(last := id, "start", workflow.start_command(inputs[tick]))
        if skipped := [reason for reason in reasons if reason]:
            engine.log(schedule=name).warning("ticks skipped", count=len(skipped), why=skipped[-1])
        engine.writer.put(SCHEDULES, row := _reaching(schedule, ticks[-1], last))
        return row

    def _input(self, schedule: Schedule, tick: float) -> bytes:
        signature = schedule._spec.signature(self._engine.codecs)
        what = f"The input that schedule {schedule.name!r} gives {schedule._spec.name}"
        return signature.encode(schedule._arguments(tick), {}, what)


async def read_ticks(writer: Writer, schedule: str, limit: int) -> list[Tick]:
    its_own: list[Condition] = [("schedule", "=", schedule)]
    query = Query(TICKS, its_own, ("due",), descending=True, limit=check_page(limit))
    rows = reversed(await writer.select(query))
    return [Tick(datetime.fromtimestamp(row.due, UTC), row.run, row.skipped) for row in rows]


async def prune_ticks(writer: Writer, before: float, shards: list[int] | None = None) -> int:
    old: list[Condition] = [("due", "<", before)]
    if shards is not None:
        old.append(("shard", "in", shards))
    rows = await writer.select(Query(TICKS, old, limit=500))
    for row in rows:
        writer.delete(TICKS, row.schedule, row.due)
    return len(rows)
