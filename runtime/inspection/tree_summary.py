"""The live tree as a bounded list of lines. Of a large family, the busiest are shown."""

import asyncio
import heapq
from collections import defaultdict
from collections.abc import Iterable

from regrow.actors.cell import Cell
from regrow.actors.node import ENDED, RUNNING, Node
from regrow.runtime.inspection.cpu_profile import CpuProfile, account_of
from regrow.runtime.inspection.snapshot import TreeLine
from regrow.storage.codec.attributes import text_of

MOST_LINES = 500
MOST_SIBLINGS = 40
MOST_MEMBERS = 8  # of one entity class, or of one workflow
MOST_COMPARED = 100_000  # siblings; any beyond are only counted
MOST_TEXT = 500
_A_TURN = 1_000  # nodes between two passes of the event loop


def error_line(error: BaseException) -> str:
    text = text_of(error, str, MOST_TEXT)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _restarts(node: Node) -> int:
    return max(node.attempt - 1, 0)


class TreeSummary:
    def __init__(self, profile: CpuProfile, seconds: float) -> None:
        self.lines: list[TreeLine] = []
        self._ledger = profile
        self._seconds = seconds

    async def tree(self, root: Node) -> None:
        await self._family("", list(root.children()), 0, MOST_SIBLINGS)

    async def entities(self, cells: Iterable[Cell]) -> None:
        kinds: defaultdict[str, list[Node]] = defaultdict(list)
        for cell in cells:
            if cell.durability is not None:
                kinds[cell.durability.kind].append(cell)
        for kind, members in sorted(kinds.items()):
            await self._heading(kind, "entities", members)

    async def runs(self, cells: Iterable[Cell]) -> None:
        # A workflow whose runs are all short has used CPU, though none may be here now.
        workflows: dict[str, list[Node]] = {name: [] for name in self._ledger.workflows}
        for cell in cells:
            workflows.setdefault(str(cell.labels["workflow"]), []).append(cell)
        for name, members in sorted(workflows.items()):
            heading = await self._heading(name, "workflow", members)
            heading.cpu = self._ledger.workflows.get(name, 0.0) / self._seconds

    async def _heading(self, name: str, kind: str, members: list[Node]) -> TreeLine:
        heading = TreeLine(f"/{name}", name, kind, 0, count=len(members))
        self.lines.append(heading)
        below = await self._family(heading.path, members, 1, MOST_MEMBERS)
        heading.cpu = sum(line.cpu for line in below)
        heading.queued = sum(line.queued for line in below)
        heading.restarts = sum(line.restarts for line in below)
        return heading

    def _cpu(self, node: Node) -> float:
        return self._ledger.actors.get(account_of(node), 0.0) / self._seconds

    async def _family(self, path: str, nodes: list[Node], depth: int, most: int) -> list[TreeLine]:
        room = max(min(most, MOST_LINES - len(self.lines)), 0)
        more = TreeLine(f"{path}/...", "", "more", depth, count=len(nodes) - room)
        shown = nodes if len(nodes) <= room else await self._busiest(nodes, room, more)
        lines = []
        for node in shown:
            if len(self.lines) < MOST_LINES:
                lines.append(await self._visit(node, depth))
        if len(lines) < len(nodes):
            more.count = len(nodes) - len(lines)
            self.lines.append(more)
            lines.append(more)
        return lines

    async def _busiest(self, nodes: list[Node], room: int, more: TreeLine) -> list[Node]:
        """`room` of `nodes`, in their order. The figures of the others are added to `more`."""
        best: list[tuple[int, float, int, int]] = []
        for start in range(0, min(len(nodes), MOST_COMPARED), _A_TURN):
            part = [
                (node.queued, self._cpu(node), _restarts(node), -position)
                for position, node in enumerate(nodes[start : start + _A_TURN], start)
            ]
            _add(more, part, 1)
            best = heapq.nlargest(room, [*best, *part])
            await asyncio.sleep(0)
        _add(more, best, -1)
        return [nodes[position] for position in sorted(-figures[3] for figures in best)]

    async def _visit(self, node: Node, depth: int) -> TreeLine:
        line = TreeLine(node.path[:MOST_TEXT], node.name[:MOST_TEXT], node.role, depth)
        line.state, line.restarts, line.queued = node.phase.value, _restarts(node), node.queued
        line.cpu = self._cpu(node)
        if isinstance(node, Cell) and node.message is not None and node.phase is RUNNING:
            line.message = node.message[0] if node.role in ("actor", "entity") else None
        if node.error is not None:
            line.error = error_line(node.error)
        self.lines.append(line)
        if children := [child for child in node.children() if child.phase is not ENDED]:
            below = await self._family(line.path, children, depth + 1, MOST_SIBLINGS)
            line.cpu += sum(each.cpu for each in below)
        return line


def _add(line: TreeLine, figures: list[tuple[int, float, int, int]], sign: int) -> None:
    line.queued += sign * sum(each[0] for each in figures)
    line.cpu = max(line.cpu + sign * sum(each[1] for each in figures), 0.0)
    line.restarts += sign * sum(each[2] for each in figures)
