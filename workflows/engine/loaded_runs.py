"""Which runs are in memory, and how the others get there."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from regrow.storage.errors import EncodingError
from regrow.storage.retry import FOREVER
from regrow.storage.table import Query
from regrow.storage.tables.questions import QUESTIONS
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.engine.loading import RunLoader
from regrow.workflows.execution.execution import Execution
from regrow.workflows.execution.state import RunState
from regrow.workflows.replay.endings import Ending
from regrow.workflows.store.journal import Journal
from regrow.workflows.store.reading import detail_of
from regrow.workflows.store.records import FINAL, RunDetail, StartCommand
from regrow.workflows.store.removal import remove_contents
from regrow.workflows.streams.reading import streams_of

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine

MANY_LOADED = 1_000  # with more runs in memory, a command waits for its run to act


class _Visit(Struct):
    action: Callable[[Execution | None], object]
    deep: bool
    first: Callable[[], Awaitable[object]] | None


class LoadedRuns:
    """All work on a run goes through `visit`, which loads the run first if it has to."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.loader = RunLoader(engine.writer, engine.system)
        self.runs: dict[str, Execution] = {}
        self.recovering: dict[str, None] = {}  # awake in the store, and not loaded yet
        self.visits: dict[str, deque[_Visit]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._settling: dict[str, list[asyncio.Future[None]]] = {}
        self._pinning: dict[str, list[asyncio.Future[Execution | None]]] = {}
        self._unpinned: set[str] = set()
        self._change: asyncio.Event | None = None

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
            run.guarded(run.residency.review)
            return
        if queue is None:
            queue = self.visits[id] = deque()
            self._tasks[id] = self._engine.system.task(self._serve(id, queue))
        queue.append(_Visit(action, deep, first))

    def visit_new(self, id: str, action: Callable[[Execution | None], object]) -> None:
        """As `visit`, where there is likely to be no such run. Then it takes no Task."""
        if id in self.visits or id in self.runs:
            return self.visit(id, action)
        queue = self.visits[id] = deque([_Visit(action, False, None)])
        looked_up, context = partial(self._looked_up, id, queue), self._engine.clock.context
        self._engine.writer.fetch(RUNS, id).add_done_callback(looked_up, context=context)

    def _looked_up(self, id: str, queue: deque[_Visit], row: asyncio.Future[RunRow | None]) -> None:
        if self.visits.get(id) is not queue:  # it was aborted
            return
        if row.exception() is None and row.result() is None:
            try:
                queue.popleft().action(self.runs.get(id))
            except Exception as error:
                self._visit_failed(id, error)
        if queue:
            self._tasks[id] = self._engine.system.task(self._serve(id, queue))
        else:
            self._end_visits(id)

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
                self._visit_failed(id, error)
        del self._tasks[id]
        self._end_visits(id)

    def _visit_failed(self, id: str, error: Exception) -> None:
        if (run := self.runs.get(id)) is not None:
            run.break_down(error)
        else:
            self._engine.log(run=id).error("a run could not be visited", exc_info=error)

    def _end_visits(self, id: str) -> None:
        del self.visits[id]
        self.recovering.pop(id, None)
        if (run := self.runs.get(id)) is not None:
            run.guarded(run.residency.review)
        else:
            self._settle(id)

    def create(
        self, id: str, start: StartCommand, baggage: bytes | None, parent: Execution | None
    ) -> None:
        engine = self._engine
        gated = parent is None and start.workflow in engine.gates
        workflow = engine.code_for(start.workflow, start.version)
        pending = gated or workflow is None or bool(workflow.shared_limits)
        if parent is not None:  # an earlier parent of this id may have been pruned before its child
            remove_contents(engine.writer, id)
        state = RunState.create(
            engine.writer,
            engine.wall,
            id,
            start,
            nonce=f"{engine.random.getrandbits(64):016x}",
            parent=None if parent is None else parent.id,
            baggage=baggage,
            pending=pending,
        )
        run = Execution(engine, state)
        self._move_in(run, parent, from_store=False)
        pending = state.started is None  # it may be delayed, too
        if pending:
            run.lifecycle.seek_slot()
        run.poke()
        if pending:
            run.lifecycle.publish()
        if engine.observers:
            run.observe("run_started")

    def _move_in(self, run: Execution, parent: Execution | None, *, from_store: bool) -> None:
        self.runs[run.id] = run
        evicting = not self._engine.serves(run.state.shard)
        run.residency.move_in(evicting=evicting, from_store=from_store)
        if parent is not None:
            parent.children.adopt(run)
        waits_for = None
        if run.workflow is None:
            waits_for = f"a process that registers the workflow {run.name!r}"
            if run.name in self._engine.workflows:
                waits_for += f" at version {run.state.version} or later"
            run.log().warning("a run waits for a process that registers its workflow")
        run.state.set_waits_for(waits_for)

    async def _load(self, id: str, deep: bool) -> Execution | None:
        engine = self._engine
        row = await engine.writer.get(RUNS, id, retry=FOREVER)
        if row is None:
            return None
        ended = row.status in FINAL and not (deep and row.status != "completed")
        calls, changes, signals = ([], [], []) if ended else await self.loader.journal(id)
        try:
            state = RunState(engine.writer, engine.wall, row, detail_of(row))
            journal = Journal(id, engine.writer)
            journal.load(calls, changes)
            run = Execution(engine, state, journal, signals)
        except EncodingError as error:
            state = RunState(engine.writer, engine.wall, row, RunDetail(), error)
            run = Execution(engine, state)
        if ended:
            return run
        if state.detail.mark is not None:
            run.open_output(await self.loader.all(streams_of(id)))
        if state.detail.asked or state.damage is not None:
            query = Query(QUESTIONS, [("run", "=", id)], ("number",))
            run.waits.load_questions(await self.loader.all(query))
        parent = None if row.parent is None else await self._pin(row.parent)
        self._move_in(run, parent, from_store=True)
        if parent is not None:
            parent.residency.unpin()
            parent.residency.review()
        if state.final:
            return run
        if (damage := state.damage) is not None:
            run.lifecycle.get_stuck(Ending("stuck", None, damage, str(damage), "store"))
        else:
            run.journal.recover(engine.wall())
            state.recover()
            if (
                run.workflow is not None
                and (structure := run.workflow.structure()) != row.structure
            ):
                state.set_structure(structure)  # a deploy has changed its graph
            permits = run.limits.run_permits
            if permits is not None and run.workflow is not None and state.started is not None:
                permits.keep_only(run.workflow.shared_limits)
            if row.awake:
                run.poke()
        return run

    async def _pin(self, id: str) -> Execution | None:
        """The run, which stays in memory until it is unpinned."""
        if id in self._unpinned:
            return None
        pinned: asyncio.Future[Execution | None] = self._engine.system.loop.create_future()
        self._pinning.setdefault(id, []).append(pinned)
        self.visit(id, partial(self._give_pins, id))
        return await pinned

    def _give_pins(self, id: str, run: Execution | None) -> None:
        if run is not None and run.residency.evicted:
            run = None
        for pinned in self._pinning.pop(id, ()):
            if run is not None:
                run.residency.pin()
            pinned.set_result(run)

    @contextmanager
    def unpinned(self, id: str) -> Iterator[None]:
        """Let the children of a run that has ended load without it, so that its visit can wait."""
        self._give_pins(id, None)
        self._unpinned.add(id)
        try:
            yield
        finally:
            self._unpinned.discard(id)

    def remove(self, id: str) -> None:
        """The run is being evicted."""
        del self.runs[id]
        self._settle(id)

    def abort(self) -> None:
        """Forget everything, and write nothing."""
        runs = list(self.runs.values())
        for run in runs:
            run.residency.abort()
            for attempt in run.attempts.values():
                attempt.prepare_abort()
        for task in self._tasks.values():
            task.cancel()
        self.loader.abort()
        self._pinning.clear()
        for run in runs:
            run.launcher.abort()
            run.drop_body()
            run.drop_cell()
        for held in (self.runs, self._engine.idle, self.recovering, self.visits, self._tasks):
            held.clear()
        for id in list(self._settling):
            self._settle(id)
        self.changed()

    # Waiting for runs

    def announce(self, state: RunState) -> None:
        """The run has ended or is stuck."""
        self._engine.results.announce(state)

    def came_to_rest(self, run: Execution) -> None:
        """Its row is up to date."""
        if self._settling or self._change is not None:
            self._settle(run.id)
        self._engine.deadlocks.review(run)

    def _settle(self, id: str) -> None:
        self.changed()
        for future in () if id in self.visits else self._settling.pop(id, ()):
            if not future.done():
                future.set_result(None)

    async def next_change(self) -> None:
        """Wait until some run comes to rest, or is evicted."""
        self._change = self._change or asyncio.Event()
        await self._change.wait()

    def changed(self) -> None:
        if self._change is not None:
            self._change.set()
            self._change = None

    def catch_up(self, id: str) -> asyncio.Future[None] | None:
        """What to await, if anything, before the run's row says where it stands under this code."""
        if id in self.recovering:
            del self.recovering[id]
            self.visit(id, _wake)
        run = self.runs.get(id)
        if id not in self.visits and (run is None or not run.busy):
            return None
        return self._next_rest(id)

    def back_pressure(self, id: str) -> asyncio.Future[None] | None:
        """What the sender of a command is to await, if anything, once the run has taken it.

        A commit confirms any number of commands at once, but their runs act one by one, and
        cannot leave memory until they have.
        """
        if len(self.runs) <= MANY_LOADED or id in self.visits:
            return None
        run = self.runs.get(id)
        return self._next_rest(id) if run is not None and run.busy else None

    def _next_rest(self, id: str) -> asyncio.Future[None]:
        future = self._engine.system.loop.create_future()
        self._settling.setdefault(id, []).append(future)
        return future


def _wake(run: Execution | None) -> None:
    if run is not None:
        run.poke()
