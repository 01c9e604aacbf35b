"""Which runs are in memory, and how the others get there."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from regrow.storage.codec import pack, unpack
from regrow.storage.errors import EncodingError
from regrow.storage.table import shard_of
from regrow.storage.tables.runs import CALLS, RUNS, RunRow
from regrow.workflows.engine import residency
from regrow.workflows.engine.loading import Loader
from regrow.workflows.execution import children, state
from regrow.workflows.execution.execution import Execution
from regrow.workflows.replay.endings import Ending
from regrow.workflows.store.journal import Call
from regrow.workflows.store.names import RUN
from regrow.workflows.store.records import FINAL, RunDetail, Start

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine

_NO_DETAIL = pack(RunDetail())


class _Visit(NamedTuple):
    action: Callable[[Execution | None], object]
    deep: bool
    first: Callable[[], Awaitable[object]] | None


class LoadedRuns:
    """All work on a run goes through `visit`, which loads the run first if it has to."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.loader = Loader(engine.writer, engine.system)
        self.runs: dict[str, Execution] = {}
        self.idle: OrderedDict[str, Execution] = OrderedDict()  # the longest idle first
        self.recovering: dict[str, None] = {}  # awake in the store, and not loaded yet
        self.visits: dict[str, deque[_Visit]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._settling: dict[str, list[asyncio.Future[None]]] = {}
        self.on_change: Callable[[], object] | None = None

    def visit(
        self,
        id: str,
        action: Callable[[Execution | None], object],
        *,
        deep: bool = False,
        first: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        """Call `action` with the run, or with None if there is none. Visits keep their order.

        A run that has ended comes without its journal, unless the visit is `deep` and the run
        did not complete.
        `first` is awaited when the visit's turn has come.
        """
        queue = self.visits.get(id)
        if queue is None and first is None and (run := self.runs.get(id)) is not None:
            action(run)
            run.guarded(residency.review, run)
            return
        if queue is None:
            queue = self.visits[id] = deque()
            self._tasks[id] = self._engine.system.task(self._serve(id, queue))
        queue.append(_Visit(action, deep, first))

    def holds(self, id: str) -> bool:
        return id in self.runs or id in self.visits

    async def _serve(self, id: str, queue: deque[_Visit]) -> None:
        while queue:
            visit = queue.popleft()
            try:
                if visit.first is not None:
                    await visit.first()
                visit.action(self.runs.get(id) or await self._load(id, visit.deep))
            except Exception as error:
                if (run := self.runs.get(id)) is not None:
                    run.break_down(error)
                else:
                    self._engine.log(run=id).exception("a run could not be visited")
        del self.visits[id], self._tasks[id]
        self.recovering.pop(id, None)
        if (run := self.runs.get(id)) is not None:
            run.guarded(residency.review, run)
        else:
            self._settle(id)
            self._changed()

    def create(
        self, id: str, start: Start, baggage: bytes | None, parent: Execution | None
    ) -> None:
        engine = self._engine
        now = engine.wall()
        free = engine.code_for(start.workflow, start.version) is not None and (
            parent is not None or start.workflow not in engine.gates
        )
        row = RunRow(
            id=id,
            shard=shard_of(RUN, id),
            workflow=start.workflow,
            version=start.version,
            status="running" if free else "pending",
            awake=1,
            generation=1,
            parent=None if parent is None else parent.id,
            created=now,
            started=now if free else None,
            updated=now,
            ended=None,
            deadline=now + start.deadline,
            input=start.input,
            outcome=None,
            detail=_NO_DETAIL,
            structure=start.structure,
            baggage=baggage,
            nonce=f"{engine.random.getrandbits(64):016x}",
        )
        if parent is not None:  # an earlier parent of this id may have been pruned before its child
            engine.writer.delete(CALLS, id)
        engine.writer.put(RUNS, row)
        run = Execution(engine, row, RunDetail())
        self._move_in(run, parent)
        if not free:
            state.seek_place(run)
        run.poke()
        if not free:
            state.publish(run)
        if engine.observers:
            run.observe("run_started")

    def _move_in(self, run: Execution, parent: Execution | None) -> None:
        self.runs[run.id] = run
        run.leaving = not self._engine.serves(run.shard)
        if parent is not None:
            children.adopt(parent, run)
        waits_for = None
        if run.workflow is None:
            waits_for = f"a process that registers the workflow {run.name!r}"
            if run.name in self._engine.workflows:
                waits_for += f" at version {run.version} or later"
            run.log().warning("a run waits for a process that registers its workflow")
        if waits_for != run.detail.waits_for and not run.final:
            run.detail.waits_for = waits_for
            run.save()

    async def _load(self, id: str, deep: bool) -> Execution | None:
        engine = self._engine
        row = await self.loader.row(id)
        if row is None:
            return None
        ended = row.status in FINAL and not (deep and row.status != "completed")
        calls, signals = ([], []) if ended else await self.loader.journal(id)
        try:
            detail = unpack(row.detail, f"The record of run {id!r}", RunDetail)
            run = Execution(engine, row, detail, map(Call.of, calls), signals)
        except EncodingError as error:
            run = Execution(engine, row, RunDetail())
            run.damage = error
        if ended:
            run.gone = True
            return run
        parent = None if row.parent is None else await self._pin(row.parent)
        run.has_timer = True
        self._move_in(run, parent)
        if parent is not None:
            parent.pins -= 1
            residency.review(parent)
        if run.damage is not None and not run.final:
            stuck = Ending("stuck", error=run.damage, reason=str(run.damage), stuck_on="store")
            run.get_stuck(stuck)
        elif not run.final:
            run.recover()
            if row.awake:
                run.poke()
        return run

    async def _pin(self, id: str) -> Execution | None:
        """The run, which stays in memory until its `pins` has been counted down."""
        pinned: asyncio.Future[Execution | None] = self._engine.system.loop.create_future()

        def pin(run: Execution | None) -> None:
            if run is not None and not run.gone:
                run.pins += 1
            pinned.set_result(None if run is None or run.gone else run)

        self.visit(id, pin)
        return await pinned

    def evict(self, run: Execution) -> None:
        if run.gone:
            return
        run.gone = True
        del self.runs[run.id]
        self.idle.pop(run.id, None)
        if run.timer is not None:
            run.timer.cancel()
            run.timer = None
        run.drop_body()
        run.drop_cell()
        if (parent := run.parent) is not None:
            parent.pins -= 1
            residency.review(parent)
        self._changed()

    def _changed(self) -> None:
        if self.on_change is not None:
            self.on_change()

    def abort(self) -> None:
        """Forget everything, and write nothing."""
        runs = list(self.runs.values())
        for run in runs:
            run.gone = True
        for task in self._tasks.values():
            task.cancel()
        self.loader.abort()
        attempts = [attempt for run in runs for attempt in run.attempts.values()]
        for attempt in attempts:
            attempt.silence()
        for attempt in attempts:
            attempt.drop()
        for run in runs:
            for task in run.operations.values():
                task.cancel()
            if run.timer is not None:
                run.timer.cancel()
            run.drop_body()
            run.drop_cell()
        for held in (self.runs, self.idle, self.recovering, self.visits, self._tasks):
            held.clear()
        for id in list(self._settling):
            self._settle(id)
        self._changed()

    # Waiting until a run's row is up to date

    def settled(self, run: Execution) -> None:
        self._changed()
        if self._settling and run.id not in self.visits:
            self._settle(run.id)

    def _settle(self, id: str) -> None:
        for future in self._settling.pop(id, ()):
            if not future.done():
                future.set_result(None)

    def catch_up(self, id: str) -> asyncio.Future[None] | None:
        """What to await, if anything, before the run's row says where it stands under this code."""
        if id in self.recovering:
            del self.recovering[id]
            self.visit(id, wake)
        run = self.runs.get(id)
        if id not in self.visits and (run is None or not run.busy):
            return None
        future = self._engine.system.loop.create_future()
        self._settling.setdefault(id, []).append(future)
        return future


def wake(run: Execution | None) -> None:
    if run is not None:
        run.poke()
