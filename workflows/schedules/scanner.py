"""Takes the commands for the stored schedules of this process's shards, and fires them.

They stay in the store, and are read a page at a time as they fall due. One Task does both jobs in
turn, so a row cannot change between being read and being written.
"""

import asyncio
import math
from collections import deque
from collections.abc import Container
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from regrow.actors.clock import Cancellable
from regrow.actors.mail.delivery import Delivery
from regrow.storage.codec import pack, unpack
from regrow.storage.errors import DefinitionError, EncodingError, RegrowError
from regrow.storage.retry import FOREVER
from regrow.storage.table import SHARDS, Condition, Query
from regrow.storage.tables.schedules import STORED_SCHEDULES, StoredScheduleRow
from regrow.workflows.engine.engine import Engine
from regrow.workflows.schedules.firing import TickState, fire, still_going, take_up
from regrow.workflows.schedules.schedule import TickRules
from regrow.workflows.schedules.stored import REMOVE, AddSchedule, ScheduleDefinition, declared
from regrow.workflows.specs import WorkflowSpec

_PAGE = 200
_TAKE_UP_POLL = 0.005
_START = (0.0, "")


class _Due(NamedTuple):
    rules: TickRules
    state: TickState
    workflow: WorkflowSpec
    definition: ScheduleDefinition


class ScheduleScanner:
    def __init__(self, engine: Engine, declared: Container[str]) -> None:
        self._engine = engine
        self._declared = declared
        self._shards: frozenset[int] = frozenset()
        self._commands: deque[Delivery] = deque()
        self._next = math.inf  # no schedule is due before this
        self._passed = _START  # up to this `due` and name, those that are left cannot fire here
        self._task: asyncio.Task[None] | None = None
        self._alarm: Cancellable | None = None

    def take(self, command: Delivery) -> None:
        self._commands.append(command)
        self._wake()

    def acquire(self, shards: frozenset[int]) -> None:
        self._serve(self._shards | shards)

    def release(self, shards: frozenset[int]) -> None:
        commands = self._commands
        self._commands = deque(each for each in commands if each.row.shard not in shards)
        for command in commands:
            if command.row.shard in shards:
                self._engine.router.hand_back(command)
        self._serve(self._shards - shards)

    def abort(self) -> None:
        self._commands.clear()
        self._serve(frozenset())

    def _serve(self, shards: frozenset[int]) -> None:
        """Start over. The Task leaves nothing half done across an `await`."""
        for pending in (self._task, self._alarm):
            if pending is not None:
                pending.cancel()
        self._task = self._alarm = None
        self._shards, self._next, self._passed = shards, 0.0, _START
        self._wake()

    def _wake(self) -> None:
        if self._task is None and self._shards and not self._engine.system.closed:
            self._task = self._engine.system.task(self._work())

    def _is_due(self) -> bool:
        return self._next <= self._engine.wall() and not self._engine.system.closing

    async def _work(self) -> None:
        engine, clock = self._engine, self._engine.clock
        # An `unschedule` that was stored while no process ran comes before the ticks since.
        while not self._shards <= engine.router.local:
            await clock.sleep(_TAKE_UP_POLL)
        while self._commands or self._is_due():
            for _ in range(0, len(self._commands), _PAGE):
                await self._take_commands()
            if self._is_due():
                await self._fire_page()
        if self._alarm is not None:
            self._alarm.cancel()
        self._task = self._alarm = None
        if self._next < math.inf and not engine.system.closing:
            nap = clock.nap_until(self._next, engine.system.simulated)
            self._alarm = clock.call_later(nap, self._wake)

    def _expect(self, name: str, due: float | None) -> None:
        if due is not None:
            self._next = min(self._next, due)
            self._passed = _START if (due, name) <= self._passed else self._passed

    # Commands

    async def _take_commands(self) -> None:
        engine, commands = self._engine, list(islice(self._commands, _PAGE))
        names = list(dict.fromkeys(command.row.key for command in commands))

        async def read() -> list[StoredScheduleRow | None]:
            return await asyncio.gather(*(engine.writer.fetch(STORED_SCHEDULES, n) for n in names))

        rows = dict(zip(names, await engine.writer.retry.repeating(read), strict=True))
        for command in commands:
            self._commands.popleft()
            try:
                rows[command.row.key] = self._carry_out(command, rows[command.row.key])
            except RegrowError as error:
                command.set_exception(error)
            else:
                engine.router.settle(command)

    def _carry_out(
        self, command: Delivery, before: StoredScheduleRow | None
    ) -> StoredScheduleRow | None:
        engine, name = self._engine, command.row.key
        if name in self._declared:
            raise declared(name)
        if command.row.message == REMOVE:
            engine.writer.delete(STORED_SCHEDULES, name)
            self._next = 0.0 if before and before.due == self._next else self._next
            return None
        added: AddSchedule = unpack(command.row.arguments, f"Schedule {name!r}", AddSchedule)
        state = TickState(added.since) if before is None else TickState.of(before)
        reached, run, _, due = take_up(engine, added.definition.rules(name), state)
        row = StoredScheduleRow(
            *(name, command.row.shard, added.workflow, reached, run, added.times, due),
            pack(added.definition),
        )
        engine.writer.put(STORED_SCHEDULES, row)
        self._expect(name, due)
        return row

    # Ticks

    async def _fire_page(self) -> None:
        engine, writer = self._engine, self._engine.writer
        where: list[Condition] = [("due", "!=", None)]
        if len(self._shards) < SHARDS:
            where.append(("shard", "in", sorted(self._shards)))
        query = Query(STORED_SCHEDULES, where, ("due", "name"), after=self._passed, limit=1)
        first = await writer.select(replace(query, without=("definition",)), retry=FOREVER)
        self._next = (first[0].due or 0.0) if first else math.inf
        if not self._is_due():
            return
        query = replace(query, where=[*where, ("due", "<=", engine.wall())], limit=_PAGE)
        rows = await writer.select(query, retry=FOREVER)
        page = list(map(self._readied, rows))
        last = [(each.rules, each.state) for each in page if each is not None]
        going = await writer.retry.repeating(partial(still_going, engine, last))
        newest = None
        for row, each in zip(rows, page, strict=True):
            if writer.crowded or engine.system.closing:
                break
            self._passed = (row.due or 0.0, row.name)
            if each is not None:
                newest = self._fire(each, going).run or newest
        # Or runs would be started faster than they can begin, and fill the memory.
        if newest is not None and (behind := engine.loaded.catch_up(newest)) is not None:
            await behind

    def _readied(self, row: StoredScheduleRow) -> _Due | None:
        """None if it must wait for another process, where its ticks count as missed."""
        engine = self._engine
        try:
            definition = unpack(row.definition, f"Schedule {row.name!r}", ScheduleDefinition)
            rules = definition.rules(row.name)
        except (DefinitionError, EncodingError) as error:
            engine.router.warn_once(f"A stored schedule does not tick. {error}")
            return None
        if (workflow := engine.code_for(row.workflow, definition.version)) is None:
            engine.router.warn_once(
                f"Stored schedules wait for a process that registers the workflow {row.workflow!r}"
                f" at version {definition.version} or later."
            )
            return None
        return _Due(rules, TickState.of(row), workflow, definition)

    def _fire(self, due: _Due, going: set[str]) -> TickState:
        engine, name = self._engine, due.rules.name
        input_at = partial(due.definition.input_at, name, due.workflow, engine.codecs)
        state = fire(engine, due.rules, due.state, going, due.workflow, input_at)
        engine.writer.update(STORED_SCHEDULES, (name,), **state._asdict())
        self._expect(name, state.due)
        return state
