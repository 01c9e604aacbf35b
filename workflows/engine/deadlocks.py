"""Finds runs that wait for each other's results or slots, and fails one of those waits.

A run may be racing its calls, so it counts as blocked only if every one of them waits for a
blocked run. One that waits for a slot or a permit is blocked if all the runs that hold one are. A
step that waits is never blocked, since it may have a timeout, and its `time` budget ends it.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from regrow.actors.errors import Deadlock
from regrow.actors.mail.delivery import REPLY, Answer
from regrow.storage.codec import encode_error
from regrow.storage.errors import EncodingError, StoreError
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.execution.state import RunState
from regrow.workflows.store.journal import OPEN, Call
from regrow.workflows.store.kinds import CHILD, OPERATION
from regrow.workflows.store.names import ANSWER_TO, RESULT_OF, reply_token
from regrow.workflows.store.permit_holders import PermitHolders
from regrow.workflows.store.reading import read_calls

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine
    from regrow.workflows.execution.execution import Execution

_DELAY = 0.05  # most waits are over by then, and cost no read
_RETRY_DELAY = 1.0
_MOST_NAMED = 20
_MANY_WAITS = 64


class _Edge(NamedTuple):
    target: str
    words: str
    fail: Callable[[Deadlock], object] | None = None


class RunDeadlocks:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._candidates: dict[str, None] = {}
        self._task: asyncio.Task[None] | None = None
        self._permits = PermitHolders(engine.writer)

    def review(self, run: "Execution") -> None:
        """`run` has come to rest, which may have closed a cycle."""
        if run.state.limits is not None:  # a cycle is found from a run that holds them
            return
        if run.state.status in ("pending", "waiting", "undoing") and all(
            call.kind.launch in (OPERATION, CHILD) or call.loose
            for call in run.journal.astir.values()
        ):
            self.consider([run.id])

    def consider(self, ids: Iterable[str]) -> None:
        self._candidates.update(dict.fromkeys(ids))
        if self._candidates and self._task is None and not self._engine.system.closing:
            self._task = self._engine.system.task(self._search())

    def abort(self) -> None:
        self._candidates.clear()
        if self._task is not None:
            self._task.cancel()
            self._task = None

    async def _search(self) -> None:
        engine = self._engine
        try:
            while self._candidates:
                await engine.clock.sleep(_DELAY)
                ids, self._candidates = self._candidates, {}
                known: dict[str, list[_Edge] | None] = {}
                self._permits = PermitHolders(engine.writer)
                try:
                    await engine.writer.committed()
                    for id in ids:
                        await self._examine(id, known)
                except StoreError:  # the candidates are kept for the next round
                    self._candidates.update(ids)
                    await engine.clock.sleep(_RETRY_DELAY)
        finally:
            if self._task is asyncio.current_task():
                self._task = None

    async def _examine(self, start: str, known: dict[str, list[_Edge] | None]) -> None:
        """`known` has each run's waits, or None for a run that may yet go on."""
        run = self._engine.loaded.runs.get(start)
        if run is not None and len(run.journal.open) > _MANY_WAITS and await self._goes_on(start):
            known[start] = None
            return
        reached_by: dict[str, tuple[str, _Edge]] = {}
        frontier = [start]
        for id in frontier:
            if id not in known:
                known[id] = await self._waits_of(id)
            if (edges := known[id]) is None:
                while id != start:
                    id = reached_by[id][0]
                    known[id] = None
                return
            for edge in edges:
                if edge.target not in reached_by:
                    reached_by[edge.target] = id, edge
                    frontier.append(edge.target)
        if start not in reached_by:
            return  # it only waits for a cycle, whose own runs are candidates too
        cycle = [reached_by[start]]
        while cycle[-1][0] != start:
            cycle.append(reached_by[cycle[-1][0]])
        cycle.reverse()
        for id, edge in cycle:
            if edge.fail is not None:
                edge.fail(_deadlock(cycle))
                known[id] = None
                return

    async def _goes_on(self, id: str) -> bool:
        """Whether each run's first wait leads to one that may go on. If so, no other matters."""
        seen: set[str] = set()
        while id not in seen:
            seen.add(id)
            if not (edges := await self._waits_of(id, 1)):
                return edges is None
            id = edges[0].target
        return False

    async def _waits_of(self, id: str, most: int | None = None) -> list[_Edge] | None:
        engine = self._engine
        if (run := engine.loaded.runs.get(id)) is not None:
            if run.state.limits is not None:
                return await self._permit_holders(run.state)
            if run.state.status == "pending":
                return self._holders(id, run.name)
            if run.state.final or run.busy or run.has_pending_work or run.held:
                return None
            return self._edges(run.state, run.journal.open.values(), most)
        for name, gate in engine.gates.items():
            if id in gate.line:
                return self._holders(id, name)
        try:
            row = await engine.writer.get(RUNS, id)
            if row is not None and row.limits is not None:
                return await self._permit_holders(row)
            if row is None or row.status not in ("waiting", "undoing") or row.awake:
                return None
            calls = await read_calls(engine.writer, id, ("status", "in", [*OPEN]))
            return self._edges(row, calls, most)
        except EncodingError:
            return None

    def _holders(self, id: str, workflow: str) -> list[_Edge] | None:
        gate = self._engine.gates.get(workflow)
        if gate is None or id not in gate.line or len(gate.holders) < gate.slots:
            return None
        words = f"waits, under the concurrency of {workflow}, for the slot of"
        return [_Edge(holder, words) for holder in gate.holders]

    async def _permit_holders(self, run: RunState | RunRow) -> list[_Edge] | None:
        found = await self._permits.blocking(run.id, run.limits or "", run.group or "")
        if found is None:
            return None
        words = f"waits, under the limit {found[0]!r}, for the permit of"
        return [_Edge(holder, words) for holder in found[1]]

    def _edges(
        self, run: RunState | RunRow, calls: Iterable[Call], most: int | None
    ) -> list[_Edge] | None:
        edges: list[_Edge] = []
        for call in islice((call for call in calls if not call.loose), most):
            if call.status != "running" or (edge := self._edge(run, call)) is None:
                return None
            edges.append(edge)
        return edges or None

    def _edge(self, run: RunState | RunRow, call: Call) -> _Edge | None:
        if call.detail is not None and call.detail.child is not None:
            return _Edge(call.detail.child, "waits for its child")
        if call.kind.launch is OPERATION and call.name.startswith((RESULT_OF, ANSWER_TO)):
            what, _, target = call.name.partition(" run ")
            token = reply_token(run.nonce, run.generation, call.number, call.attempts)
            fail = partial(self._answer, run.id, token)
            return _Edge(target, f"waits for {what}", fail)
        return None

    def _answer(self, id: str, token: str, error: Deadlock) -> None:
        self._engine.send(id, REPLY, Answer(token, None, encode_error(error)))


def _deadlock(cycle: list[tuple[str, _Edge]]) -> Deadlock:
    links = [f"{edge.words} {edge.target!r}" for _, edge in cycle[:_MOST_NAMED]]
    more = ", and so on" if len(cycle) > _MOST_NAMED else ""
    return Deadlock(
        f"These runs wait for each other: {cycle[0][0]!r} {', which '.join(links)}{more}. "
        "Call the workflow as a child, which needs no slot of its own, or start it and do not "
        "wait for its result."
    )
