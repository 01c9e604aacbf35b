"""Fires the declared schedules of this process's shards, and hands the stored ones to a scanner."""

import asyncio
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import partial

from regrow.actors.durable.archive import check_page
from regrow.actors.mail.delivery import Delivery
from regrow.actors.node import Node
from regrow.storage.errors import DefinitionError, EncodingError
from regrow.storage.retry import FOREVER
from regrow.storage.table import Condition, Query, shard_of
from regrow.storage.tables.schedules import SCHEDULES, STORED_SCHEDULES, TICKS, ScheduleRow
from regrow.storage.writer import Writer
from regrow.workflows.engine.engine import Engine
from regrow.workflows.schedules.firing import TickState, fire, still_going, take_up
from regrow.workflows.schedules.scanner import ScheduleScanner
from regrow.workflows.schedules.schedule import LATE, Schedule, Tick
from regrow.workflows.store.names import SCHEDULE
from regrow.workflows.store.reading import Reader
from regrow.workflows.store.wording import as_datetime


def _row(schedule: Schedule, state: TickState) -> ScheduleRow:
    return ScheduleRow(schedule.name, *state, schedule._spec.name)


class ScheduleRunner:
    def __init__(self, engine: Engine, schedules: Mapping[str, Schedule]) -> None:
        self._engine = engine
        self._schedules = schedules
        self._scanner = ScheduleScanner(engine, schedules)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._reached: dict[str, float] = {}  # of each schedule that runs here
        for schedule in schedules.values():
            try:
                self._input(schedule, engine.wall())
            except EncodingError as error:
                raise DefinitionError(str(error)) from None
        engine.router.recipients[SCHEDULE] = self
        engine.system.health_checks.append(self._problems)

    def deliver(self, delivery: Delivery) -> None:
        self._scanner.take(delivery)

    async def acquire(self, shards: frozenset[int]) -> None:
        engine = self._engine
        listed = await engine.loaded.loader.all(Query(SCHEDULES, order=("name",)))
        rows = {row.name: row for row in listed if shard_of(SCHEDULE, row.name) in shards}
        for name, row in rows.items():
            # It keeps its place, since the process that declares it may only be restarting.
            if name not in self._schedules and not row.dropped:
                engine.writer.update(SCHEDULES, (name,), dropped=1)
        for name, schedule in self._schedules.items():
            if shard_of(SCHEDULE, name) in shards and not engine.system.closing:
                state = await self._take_up(schedule, rows.get(name))
                self._tasks[name] = engine.system.task(self._keep(schedule, state))
        self._scanner.acquire(shards)

    async def _take_up(self, schedule: Schedule, row: ScheduleRow | None) -> TickState:
        """It goes on from where it was, or from where a stored schedule of its name was."""
        engine, name = self._engine, schedule.name
        if (stored := await engine.writer.get(STORED_SCHEDULES, name, retry=FOREVER)) is not None:
            engine.writer.delete(STORED_SCHEDULES, name)
            engine.log(schedule=name).warning("a declared schedule has replaced a stored one")
        earlier = stored or row
        before = TickState(engine.wall()) if earlier is None else TickState.of(earlier)
        state = take_up(engine, schedule._rules, before)
        if _row(schedule, state) != row:
            engine.writer.put(SCHEDULES, _row(schedule, state))
        return state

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
        for name in [name for name in self._tasks if shard_of(SCHEDULE, name) in shards]:
            self._tasks.pop(name).cancel()
        self._scanner.release(shards)

    def abort(self) -> None:
        self.kill_overdue()
        self._scanner.abort()

    def kill_overdue(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()

    async def stop(self) -> None:
        """The scanner fires nothing more either, but takes the commands of actors that stop."""
        self.kill_overdue()

    def nodes(self) -> list[Node]:
        return []

    async def _keep(self, schedule: Schedule, state: TickState) -> None:
        engine, rules, input_at = self._engine, schedule._rules, partial(self._input, schedule)
        while (following := state.due) is not None:
            self._reached[rules.name] = state.reached
            while following > engine.wall():
                for problem in self._ahead_of_clock(rules.name):
                    engine.router.warn_once(problem)
                await engine.clock.sleep(engine.clock.nap_until(following, engine.system.simulated))
            look = partial(still_going, engine, [(rules, state)])
            going = await engine.writer.retry.repeating(look)
            state = fire(engine, rules, state, going, schedule._spec, input_at)
            engine.writer.put(SCHEDULES, _row(schedule, state))

    def _input(self, schedule: Schedule, tick: float) -> bytes:
        return schedule._input(self._engine.codecs, datetime.fromtimestamp(tick, schedule._zone))


async def read_ticks(reader: Reader, schedule: str, limit: int) -> list[Tick]:
    its_own: list[Condition] = [("schedule", "=", schedule)]
    query = Query(TICKS, its_own, ("due",), descending=True, limit=check_page(limit))
    rows = reversed(await reader.select(query))
    return [Tick(datetime.fromtimestamp(row.due, UTC), row.run, row.skipped) for row in rows]


async def prune_ticks(writer: Writer, before: float, shards: list[int] | None = None) -> int:
    old: list[Condition] = [("due", "<", before)]
    if shards is not None:
        old.append(("shard", "in", shards))
    rows = await writer.select(Query(TICKS, old, limit=500))
    for row in rows:
        writer.delete(TICKS, row.schedule, row.due)
    return len(rows)
