"""Where each node of a graph's run stands, and the path that decided how long the run took."""

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from regrow.workflows.graphs.layout import FALLBACK, UNDO, StoredNode
from regrow.workflows.store.journal import Call
from regrow.workflows.store.kinds import STOP


class DrawnNode(Struct):
    name: str
    parents: list[str]
    when: str | None
    status: str = "unreached"
    call: int | None = None  # the number of the call that stands for it
    attempts: int = 0
    seconds: float | None = None  # once it has ended
    fell_back: bool = False
    critical: bool = False


def draw(structure: Sequence[StoredNode], calls: Iterable[tuple[Call, str]]) -> list[DrawnNode]:
    """The nodes, parents first. Each call comes with its status."""
    named = {call.name: (call, status) for call, status in calls if call.kind.launch is not STOP}
    nodes = {each.name: DrawnNode(each.name, each.parents, each.when) for each in structure}
    # The stored structure may be older or newer than the code that made a call.
    for name, (call, _) in named.items():
        if call.kind.in_history and name not in nodes and not name.endswith((FALLBACK, UNDO)):
            nodes[name] = DrawnNode(name, [], None)
    spans: dict[str, tuple[float, float]] = {}
    for name, node in nodes.items():
        if name not in named:
            continue
        first = named[name][0]
        last, node.status = named.get(name + FALLBACK, named[name])
        node.call, node.attempts, node.fell_back = last.number, first.attempts, last is not first
        if name + UNDO in named:
            undo, status = named[name + UNDO]
            node.status = {"completed": "undone", "failed": "failed"}.get(status, "undoing")
            node.call = undo.number if status == "failed" else node.call
        began = first.started or first.ended  # a cached result has no start
        if began is not None and first.status != "skipped":
            spans[name] = began, last.ended or math.inf
            node.seconds = None if last.ended is None else last.ended - began
    for name in critical_path(nodes, spans):
        nodes[name].critical = True
    return list(nodes.values())


def critical_path(
    nodes: Mapping[str, DrawnNode], spans: Mapping[str, tuple[float, float]]
) -> list[str]:
    """From the node that ended last, back through whichever node each was the last to wait for.

    One that is still running ends at infinity, and of several, the one that began first counts.
    """
    path: list[str] = []
    candidates = list(spans)
    while candidates:
        name = max(candidates, key=lambda each: (spans[each][1], -spans[each][0]))
        path.append(name)
        earlier = [*nodes[name].parents, *filter(None, [nodes[name].when])]
        candidates = [e for e in earlier if e in spans and spans[e][1] <= spans[name][0]]
    return path[::-1]
