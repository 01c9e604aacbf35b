"""Graphs as users declare them."""

import copy
import sys
from collections.abc import Iterable
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, TypeVar, Unpack, get_args

from regrow.actors.policies import longest_delay
from regrow.actors.units import check_choice, whole
from regrow.storage.codec import Codec, Codecs, Signature, pack
from regrow.storage.errors import DefinitionError
from regrow.workflows.definition import Workflow
from regrow.workflows.flow import Flow
from regrow.workflows.graphs.layout import (
    FALLBACK,
    UNDO,
    Node,
    StoredNode,
    Vertex,
    arrange,
    lengths_ahead,
    substitute,
)
from regrow.workflows.graphs.mermaid import flowchart
from regrow.workflows.graphs.traversal import Traversal
from regrow.workflows.replay.body import BodyHost
from regrow.workflows.replay.sites import user_site
from regrow.workflows.specs import StepSpec, WorkflowOptions, WorkflowSpec
from regrow.workflows.steps import Step
from regrow.workflows.store.names import call_of_child, check_name

_R = TypeVar("_R")
_T = TypeVar("_T")


def _longest(step: StepSpec) -> float:
    retry = step.retry
    pauses = sum(longest_delay(retry.backoff, failures) for failures in range(1, retry.attempts))
    return retry.attempts * (step.limits.time or 0.0) + pauses


class GraphSpec(WorkflowSpec):
    def __init__(self, options: WorkflowOptions) -> None:
        async def graph(flow: Flow, input: Any = None) -> dict[str, Any]:
            return await self._traverse(flow, input)

        super().__init__(graph, options)
        self.input: Node[Any] = Node("input", self)
        self._vertices: list[Vertex] = []

    def takes(self, annotation: object) -> None:
        self.body.__annotations__ = {"input": annotation}
        if annotation is not type(None):
            self.body.__defaults__ = None

    def add(self, vertex: Vertex) -> None:
        self._vertices.append(vertex)
        for cached in ("ordered", "_structure"):
            vars(self).pop(cached, None)

    @cached_property
    def ordered(self) -> list[Vertex]:
        if self in self._graphs_within():
            raise DefinitionError(f"Graph {self.name!r} is one of its own nodes, so it cannot end.")
        return arrange(self.name, self._vertices, self.input)

    def _graphs_within(self) -> "list[GraphSpec]":
        found = [each for each in self.nested() if isinstance(each, GraphSpec)]
        for graph in found:
            inner = (each for each in graph.nested() if isinstance(each, GraphSpec))
            found += [each for each in inner if each not in found]
        return found

    def nested(self) -> list[WorkflowSpec]:
        works = (vertex.work for vertex in self._vertices)
        return list(dict.fromkeys(work for work in works if isinstance(work, WorkflowSpec)))

    def identity(self) -> object:
        def named(node: Node[Any] | str | None) -> object:
            return ("node", node.name) if isinstance(node, Node) else node

        return [
            (
                *(each.name, each.work, each.join, each.fallback, each.undo),
                *(substitute(each.args, named), [*map(named, (each.when, *each.after))]),
            )
            for each in self._vertices
        ]

    def origin(self) -> str:
        site = self._vertices[0].site if self._vertices else None
        return "a graph" if site is None else f"the graph whose first node is added at {site}"

    def steps(self) -> list[StepSpec]:
        return list(dict.fromkeys(step for vertex in self._vertices for step in vertex.steps()))

    def check(self) -> None:
        self.ordered  # noqa: B018

    def structure(self) -> bytes:
        return self._structure

    @cached_property
    def _structure(self) -> bytes:
        return pack([StoredNode.of(vertex) for vertex in self.ordered])

    def signature(self, codecs: Codecs) -> Signature:
        """Each value in the result is stored as the type that its node returns."""
        plain = super().signature

        def make() -> Signature:
            results = {each.name: each.work.signature(codecs).result for each in self.ordered}
            signature = copy.copy(plain(codecs))
            signature.result = Codec.by_key(results)
            return signature

        return codecs.derived((self, len(self._vertices)), make)

    def longest(self) -> float:
        total = sum(_longest(step) for vertex in self.ordered for step in vertex.steps())
        for vertex in self.ordered:
            if isinstance(work := vertex.work, WorkflowSpec):
                total += work.longest() if isinstance(work, GraphSpec) else work.deadline
        return total

    def _check_needs(self, host: BodyHost, within: tuple[WorkflowSpec, ...]) -> None:
        for step in self.steps():
            if step.demand.needs:
                host.check_fit(step, within)
        for inner in self.nested():
            if isinstance(inner, GraphSpec):
                inner._check_needs(host, (*within, inner))

    async def _traverse(self, flow: Flow, input: object) -> dict[str, Any]:
        body = flow._body
        if not body.replaying and call_of_child(flow.id) is None:  # a child also has its parent's
            self._check_needs(body.host, (self,))
        priorities = lengths_ahead(self.ordered, body.host.usual_seconds)
        return await Traversal(flow, self.ordered, priorities, self.input, input).run()


class Graph(Workflow[[_T], dict[str, Any]]):
    """A workflow declared as a DAG. Its result maps each completed node's name to its value.

    `Graph[Order]("express")` takes an `Order`. The graph is checked when the runtime starts.
    """

    _spec: GraphSpec

    def __init__(self, name: str, /, **options: Unpack[WorkflowOptions]) -> None:
        super().__init__(GraphSpec({**options, "name": name}))

    def __setattr__(self, name: str, value: object) -> None:
        if name == "__orig_class__":  # how `typing` passes on the Order of `Graph[Order](...)`
            self._spec.takes(get_args(value)[0])
        super().__setattr__(name, value)

    @property
    def input(self) -> Node[_T]:
        """Stands for the argument that a run is started with."""
        return self._spec.input

    def add(
        self,
        name: str,
        work: Step[..., _R] | Workflow[..., _R],
        *args: object,
        after: Iterable[Node[object] | str] = (),
        when: Node[bool] | None = None,
        join: Literal["all", "any"] | int = "all",
        fallback: Step[..., _R] | None = None,
        undo: Step[[_R], object] | None = None,
    ) -> Node[_R]:
        """Add a node that calls `work(*args)`. A Node among `args` stands for its value.

        Its parents are those Nodes and `after`, where a name may be added later. It is skipped if
        `when` is false or all its parents were. `join` is how many parents must complete first;
        the value of one that has not is `None`. `fallback` gets the same arguments once `work` has
        failed. `undo` gets the node's value if the run fails or is cancelled.
        """
        owner = f"Node {check_name(name, 'node')!r} of graph {self.name!r}"
        if name.endswith((FALLBACK, UNDO)):
            raise DefinitionError(f"{owner}: names that end like that are kept for the history.")
        if not isinstance(work, Step | Workflow):
            raise DefinitionError(f"{owner} was given {work!r}. Give a @step, or a workflow.")
        for option, step in (("fallback", fallback), ("undo", undo)):
            if step is not None and not isinstance(step, Step):
                raise DefinitionError(f"{owner}: {option} is {step!r}. Give a @step.")
        if when is not None and not isinstance(when, Node):
            raise DefinitionError(f"{owner}: when is {when!r}. Give a node that returns a bool.")
        if isinstance(join, str):
            check_choice(join, f"{owner}: join", ("all", "any"))
        else:
            whole(join, f"{owner}: join")
        earlier = (after,) if isinstance(after, Node | str) else tuple(after)
        if strange := [each for each in earlier if not isinstance(each, Node | str)]:
            raise DefinitionError(f"{owner} comes after {strange[0]!r}. Give a Node or its name.")
        self._spec.add(
            Vertex(
                *(name, work._spec, args, earlier, when, join),
                fallback._spec if fallback else None,
                undo._spec if undo else None,
                user_site(sys._getframe(1)),
            )
        )
        return Node(name, self._spec)

    def bound(self) -> timedelta:
        """The longest a run can take, even one node at a time, apart from waits for other runs.

        It is the sum of every attempt's `time`, back-off, fallback and undo.
        """
        return timedelta(seconds=self._spec.longest())

    def mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return flowchart([StoredNode.of(vertex) for vertex in self._spec.ordered])
