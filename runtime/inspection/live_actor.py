"""Finds an actor of this process by its path, and reports on it in a form that can be stored."""

from collections.abc import Iterator

from msgspec import Struct

from regrow.actors.node import Node
from regrow.runtime.components import Components

MOST_CHILDREN = 200
_LONGEST_PATH = 4_096


class InspectRequest(Struct):
    path: str
    attributes: bool  # they may hold secrets, so they leave the process only when asked for


class LiveActor(Struct):
    """An `ActorReport`, with paths in place of references."""

    path: str
    class_name: str | None
    phase: str
    error: str | None
    message: str | None
    stack: list[str]
    queued: dict[str, int]
    held: dict[str, int]
    open_replies: dict[str, int]
    total_children: int
    children: list[str]
    timers: list[tuple[str, float]]
    attributes: dict[str, str] | None


def describe(components: Components, request: InspectRequest) -> LiveActor | None:
    """None if this process has no such actor in memory."""
    from regrow.runtime.actor_report import report_on_node

    if (node := _find(components, request.path[:_LONGEST_PATH])) is None:
        return None
    report = report_on_node(components, node)
    return LiveActor(
        *(report.path, report.class_name, report.phase, report.error, report.message),
        stack=list(report.stack),
        queued=dict(report.queued),
        held=dict(report.held),
        open_replies=dict(report.open_replies),
        total_children=len(report.children),
        children=[child.path for child in report.children[:MOST_CHILDREN]],
        timers=list(report.timers),
        attributes=dict(report.attributes) if request.attributes else None,
    )


def _find(components: Components, path: str) -> Node | None:
    path = path if path.startswith("/") else f"/{path}"
    for top, rest in _tops(components, path):
        node: Node | None = top
        for name in filter(None, rest.split("/")):
            node = None if node is None else node.child(name)
        if node is not None:
            return node
    return None


def _tops(components: Components, path: str) -> Iterator[tuple[Node, str]]:
    """The nodes that `path` may begin with, each with the rest of it. A key may hold slashes."""
    yield components.system.root, path
    if (services := components.services) is None:
        return
    if (subscription := services.in_memory("/", path)) is not None:
        yield subscription.cell, ""
    kind, *parts = path[1:].split("/")
    for length in range(len(parts), 0, -1):
        key, rest = "/".join(parts[:length]), "/".join(parts[length:])
        if (entity := services.entities.cells.get((kind, key))) is not None:
            yield entity, rest
    for run in components.engine.loaded.runs.values() if components.engine else ():
        if run.cell is not None and f"{path}/".startswith(f"{run.cell.path}/"):
            yield run.cell, path.removeprefix(run.cell.path)
