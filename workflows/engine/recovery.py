"""Takes up the runs of newly owned shards, a few at a time. Those that only wait are not read."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from regrow.storage.retry import FOREVER
from regrow.storage.table import SHARDS, Condition, Query
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.execution.execution import Execution
from regrow.workflows.store.reading import LARGE

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine

AT_ONCE = 128
_WAITS = ("workflow", "limits")
_UNDER_WAY = ["running", "waiting", "paused", "undoing", "stuck"]


class Recovery:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._task: asyncio.Task[None] | None = None

    async def find_runs(self, shards: frozenset[int]) -> None:
        """Find the runs that have work to do, and those that hold or await a slot at a gate."""
        engine = self._engine
        loaded = engine.loaded
        mine: list[Condition] = [] if len(shards) == SHARDS else [("shard", "in", sorted(shards))]

        async def find(*where: Condition, order: tuple[str, ...]) -> list[RunRow]:
            return await loaded.loader.all(Query(RUNS, [*where, *mine], order, without=LARGE))

        by_age = ("created", "id")
        awake = await find(("awake", "=", 1), order=("id",))
        under_way: list[RunRow] = []
        for name in engine.gates:
            under_way += await find(
                ("workflow", "=", name), ("status", "in", _UNDER_WAY), order=by_age
            )
        # One that is delayed is woken by its stored timer, and one in a backlog by its permit.
        is_pending: Condition = ("status", "=", "pending")
        pending = await find(is_pending, ("due", "=", None), ("limits", "=", None), order=by_age)
        backlog = Query(RUNS, [is_pending, ("limits", "!=", None), *mine])
        for name, limits in await engine.writer.count(backlog, _WAITS, retry=FOREVER):
            if (workflow := engine.workflows.get(name)) is not None and not {
                limit.name for limit in workflow.shared_limits
            }.issuperset(limits.split("\n")):  # it has lost one of them
                same: tuple[Condition, ...] = ("workflow", "=", name), ("limits", "=", limits)
                awake += await find(is_pending, *same, order=by_age)
        if engine.workflows:
            await engine.durations.load()
        # No await from here until the shards are served. A run that was woken before that would
        # be evicted again at once, and nothing would come back for it.
        for row in sorted(awake, key=lambda row: row.created):
            loaded.recovering[row.id] = None
        for row in under_way:
            if row.started is not None and row.parent is None:
                engine.gates[row.workflow].holders[row.id] = None
        for row in pending:
            if row.workflow in engine.gates and row.parent is None:
                engine.gates[row.workflow].line_up(row.id, row.group, row.priority or 0)
            else:  # its workflow has lost its `concurrency`
                loaded.recovering[row.id] = None

    def resume(self) -> None:
        for gate in self._engine.gates.values():
            gate.fill()
        if self._task is None and self._engine.loaded.recovering:
            self._task = self._engine.system.task(self._recover())

    async def _recover(self) -> None:
        loaded = self._engine.loaded
        while loaded.recovering:
            batch = [loaded.catch_up(id) for id in list(islice(loaded.recovering, AT_ONCE))]
            await asyncio.gather(*filter(None, batch))
        self._task = None

    def give_slot(self, id: str) -> None:
        self._engine.loaded.visit(id, partial(self._has_slot, id))

    def _has_slot(self, id: str, run: Execution | None) -> None:
        if run is not None and not run.state.final and run.workflow is not None:
            run.poke()
            return
        for gate in self._engine.gates.values():
            gate.leave(id)

    def forget(self, evicted: Callable[[str], bool]) -> None:
        recovering = self._engine.loaded.recovering
        for id in [id for id in recovering if evicted(id)]:
            del recovering[id]

    def abort(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None
