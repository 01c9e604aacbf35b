"""A graph's nodes and edges, checked and put in order."""

import graphlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import msgspec

from regrow.actors.units import suggestion
from regrow.storage.codec import signature_of
from regrow.storage.errors import DefinitionError
from regrow.workflows.specs import StepSpec, WorkflowSpec

_R_co = TypeVar("_R_co", covariant=True)

FALLBACK, UNDO = ":fallback", ":undo"  # after a node's name, in the history


class Node(Generic[_R_co]):
    """Stands for a value that a graph's run will have: its input, or what a node returns."""

    __slots__ = ("_name", "_graph")

    def __init__(self, name: str, graph: object) -> None:
        self._name = name
        self._graph = graph

    @property
    def name(self) -> str:
        """What the history and the graph's result call it."""
        return self._name

    def __repr__(self) -> str:
        return f"<node {self._name}>"


def substitute(value: object, value_of: Callable[[Node[Any]], object]) -> object:
    """`value` with each Node replaced, in lists, tuples and dicts too."""
    if isinstance(value, Node):
        return value_of(value)
    if type(value) is list or type(value) is tuple:
        return type(value)(substitute(item, value_of) for item in value)
    if type(value) is dict:
        return {key: substitute(item, value_of) for key, item in value.items()}
    return value


@dataclass(eq=False, slots=True)
class Vertex:
    name: str
    work: StepSpec | WorkflowSpec
    args: tuple[object, ...]
    after: tuple[Node[object] | str, ...]
    when: Node[bool] | None
    join: Literal["all", "any"] | int
    fallback: StepSpec | None
    undo: StepSpec | None
    site: str | None
    parents: list["Vertex"] = field(default_factory=list)
    gate: "Vertex | None" = None  # the node of `when`, unless that is the input
    children: list["Vertex"] = field(default_factory=list)  # those that it gates too

    def steps(self) -> Iterator[StepSpec]:
        return (each for each in (self.work, self.fallback, self.undo) if type(each) is StepSpec)


class StoredNode(msgspec.Struct, omit_defaults=True):
    """A list of these, parents first, is stored with each run for tools that lack the code."""

    name: str
    work: str
    parents: list[str] = []
    when: str | None = None
    join: str | int = "all"
    workflow: bool = False
    fallback: str | None = None
    undo: str | None = None

    @classmethod
    def of(cls, vertex: Vertex) -> "StoredNode":
        return cls(
            vertex.name,
            vertex.work.name,
            [parent.name for parent in vertex.parents],
            vertex.gate.name if vertex.gate else None,
            vertex.join,
            isinstance(vertex.work, WorkflowSpec),
            vertex.fallback.name if vertex.fallback else None,
            vertex.undo.name if vertex.undo else None,
        )


def arrange(graph: str, vertices: Sequence[Vertex], input: Node[Any]) -> list[Vertex]:
    """Link `vertices`, and return them parents first. Raises `DefinitionError`."""
    named: dict[str, Vertex] = {}
    for vertex in vertices:
        if named.setdefault(vertex.name, vertex) is not vertex:
            raise DefinitionError(f"Graph {graph!r} has two nodes named {vertex.name!r}.")
        vertex.children = []
    for vertex in vertices:
        owner = f"Node {vertex.name!r} of graph {graph!r}"
        _link(owner, vertex, named, input)
        _check_calls(owner, vertex)
    before = {each: [*each.parents, *filter(None, [each.gate])] for each in vertices}
    try:
        return list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(vertex.name for vertex in error.args[1])
        raise DefinitionError(
            f"Graph {graph!r} has a cycle: {cycle}. To repeat work, write a loop in a @workflow."
        ) from None


def _link(owner: str, vertex: Vertex, named: dict[str, Vertex], input: Node[Any]) -> None:
    def find(wanted: Node[Any] | str) -> Vertex | None:
        if isinstance(wanted, Node) and wanted._graph is not input._graph:
            raise DefinitionError(f"{owner} uses {wanted.name!r}, a node of another graph.")
        name = wanted if isinstance(wanted, str) else wanted.name
        if wanted is not input and name not in named:
            near = suggestion(name, named)
            raise DefinitionError(f"{owner} comes after {name!r}, which is no node of it.{near}")
        return None if wanted is input else named[name]

    used: list[Node[Any] | str] = []
    substitute(vertex.args, used.append)
    vertex.parents = list(dict.fromkeys(filter(None, map(find, (*used, *vertex.after)))))
    vertex.gate = None if vertex.when is None else find(vertex.when)
    for earlier in dict.fromkeys(filter(None, (*vertex.parents, vertex.gate))):
        earlier.children.append(vertex)
    if isinstance(vertex.join, int) and vertex.join > len(vertex.parents):
        raise DefinitionError(
            f"{owner} waits for {vertex.join} of its parents, and has {len(vertex.parents)}."
        )


def _check_calls(owner: str, vertex: Vertex) -> None:
    count = len(vertex.args)
    for work, given in ((vertex.work, count), (vertex.fallback, count), (vertex.undo, 1)):
        if work is None or work.is_decorated:  # its wrapper may supply arguments
            continue
        function, hidden = (
            (work.function, work.is_class) if isinstance(work, StepSpec) else (work.body, True)
        )
        try:
            signature_of(function).bind(*[None] * (given + hidden))
        except TypeError as error:
            raise DefinitionError(
                f"{owner} calls {work.name} with {given} argument{'s' * (given != 1)}: {error}."
            ) from None


def lengths_ahead(
    ordered: Sequence[Vertex], seconds: Callable[[str], float | None]
) -> dict[Vertex, float]:
    """The longest path from each node on. A step that has never run counts as an average one."""
    known = {vertex: seconds(vertex.work.name) for vertex in ordered}
    measured = [each for each in known.values() if each is not None]
    usual = sum(measured) / len(measured) if measured else 1.0
    ahead: dict[Vertex, float] = {}
    for vertex in reversed(ordered):
        own = usual if (past := known[vertex]) is None else past
        ahead[vertex] = max(own, 1e-9) + max((ahead[each] for each in vertex.children), default=0.0)
    return ahead
