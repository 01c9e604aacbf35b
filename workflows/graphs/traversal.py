"""One run's way through a graph. It is a body like any other, and is replayed like one."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Any, Literal

from regrow.workflows.flow import Flow
from regrow.workflows.graphs.layout import FALLBACK, UNDO, Node, Vertex, substitute
from regrow.workflows.replay.request import Request
from regrow.workflows.specs import StepSpec, WorkflowSpec


def decide(
    join: Literal["all", "any"] | int, parents: int, completed: int, skipped: int
) -> Literal["run", "skip", "wait"]:
    """What a node does, once its `when` has turned out true."""
    if not parents:
        return "run"
    if join == "all":
        return "wait" if completed + skipped < parents else "run" if completed else "skip"
    needed = 1 if join == "any" else join
    return "run" if completed >= needed else "wait" if parents - skipped >= needed else "skip"


async def _outcome(call: Awaitable[Any]) -> tuple[Any, Exception | None]:
    try:
        return await call, None
    except Exception as error:
        return None, error


class Traversal:
    def __init__(
        self,
        flow: Flow,
        ordered: Sequence[Vertex],
        priorities: Mapping[Vertex, float],
        input_node: Node[Any],
        input: object,
    ) -> None:
        self._flow = flow
        self._body = flow._body
        self._ordered = ordered
        self._priorities = priorities
        self._input_node = input_node
        self._input = input
        self._values: dict[str, Any] = {}  # of the nodes that completed
        self._skipped: set[Vertex] = set()
        self._undecided = {vertex: [0, 0] for vertex in ordered}  # parents completed and skipped
        self._parents = {vertex: frozenset(vertex.parents) for vertex in ordered}
        self._running: dict[Vertex, asyncio.Task[None]] = {}
        self._notes: list[Awaitable[object]] = []
        self._failures: list[tuple[Vertex, Exception]] = []
        self._bug: Exception | None = None
        self._over = asyncio.Event()

    async def run(self) -> dict[str, Any]:
        try:
            self._consider(self._ordered)
            await self._over.wait()
        finally:
            self._over.set()
            # A cancel would be recorded, and the mended code could not go on from there.
            if self._running and self._bug is None:
                for task in self._running.values():
                    task.cancel()
                # Each that has begun finishes its attempt, and registers its undo.
                await asyncio.wait(self._running.values())
        if self._bug is not None:
            raise self._bug
        for vertex, _ in self._failures:
            self._skip_descendants(vertex)
        for note in self._notes:
            await note
        if self._failures:
            raise self._failures[0][1]
        names = (vertex.name for vertex in self._ordered)
        return {name: self._values[name] for name in names if name in self._values}

    def _value_of(self, node: Node[Any]) -> object:
        return self._input if node is self._input_node else self._values.get(node.name)

    def _consider(self, vertices: Iterable[Vertex]) -> None:
        ready, waiting = [], deque(vertices)
        while waiting:
            vertex = waiting.popleft()
            counts, gate = self._undecided.get(vertex), vertex.gate
            gated = gate is not None and gate.name not in self._values and gate not in self._skipped
            if counts is None or gated:
                continue
            if vertex.when is not None and not self._value_of(vertex.when):
                verdict, reason = "skip", f"{vertex.when.name} was not true"
            else:
                verdict = decide(vertex.join, len(vertex.parents), *counts)
                reason = "its parents were skipped"
            if verdict == "run":
                del self._undecided[vertex]
                ready.append(vertex)
            elif verdict == "skip":
                self._skip(vertex, reason)
                waiting += self._settled(vertex, skipped=True)
        for vertex in sorted(ready, key=self._priorities.__getitem__, reverse=True):
            args = substitute(vertex.args, self._value_of)
            self._running[vertex] = asyncio.create_task(self._perform(vertex, args))
        if not self._running:
            self._over.set()

    def _settled(self, vertex: Vertex, *, skipped: bool) -> list[Vertex]:
        for child in vertex.children:
            if child in self._undecided and vertex in self._parents[child]:
                self._undecided[child][skipped] += 1
        return vertex.children

    def _skip(self, vertex: Vertex, reason: str) -> None:
        del self._undecided[vertex]
        self._skipped.add(vertex)
        self._notes.append(
            self._body.submit(Request(self._body, "skip", vertex.name, None, reason))
        )

    def _skip_descendants(self, failed: Vertex) -> None:
        waiting = deque(failed.children)
        while waiting:
            if (vertex := waiting.popleft()) in self._undecided:
                self._skip(vertex, f"{failed.name} failed")
                waiting += vertex.children

    def _call(self, vertex: Vertex, work: StepSpec | WorkflowSpec, args: Any, part: str) -> Any:
        name = vertex.name + part
        if isinstance(work, WorkflowSpec):
            return self._body.call_child(work, args, {}, vertex.site, name)
        return self._body.call_step(work, args, {}, vertex.site, name, self._priorities[vertex])

    async def _perform(self, vertex: Vertex, args: Any) -> None:
        """What is raised here is no node's failure: an argument does not fit, or `when` raised."""
        try:
            await self._run_node(vertex, args)
        except Exception as error:
            self._bug = self._bug or error
            self._over.set()

    async def _run_node(self, vertex: Vertex, args: Any) -> None:
        try:
            value, error = await _outcome(self._call(vertex, vertex.work, args, ""))
            if error is not None and vertex.fallback is not None and not self._over.is_set():
                value, error = await _outcome(self._call(vertex, vertex.fallback, args, FALLBACK))
        finally:
            del self._running[vertex]
        if error is not None:
            self._failures.append((vertex, error))
            self._over.set()
            return
        self._values[vertex.name] = value
        if (undo := vertex.undo) is not None:
            self._flow.undo(lambda: self._call(vertex, undo, (value,), UNDO))
        if not self._over.is_set():
            self._consider(self._settled(vertex, skipped=False))
