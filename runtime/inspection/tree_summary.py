"""The live tree as a bounded list of lines. Of many siblings, those in trouble come first."""

import asyncio
import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from regrow.actors.cell import Cell
from regrow.actors.messages.message import name_of
from regrow.actors.node import ENDED, RUNNING, Node
from regrow.runtime.inspection.cpu_profile import CpuProfile, account_of
from regrow.runtime.inspection.snapshot import TreeLine
from regrow.storage.codec.attributes import text_of

MOST_LINES = 500
MOST_SIBLINGS = 40
MOST_MEMBERS = 8  # of one entity class, or of one workflow
MOST_OPENED = 5_000  # lines beyond those, for the siblings that were asked for
BACKLOG = 100  # queued messages that count as trouble
MOST_COMPARED = 100_000  # siblings; any beyond are only counted
MOST_TEXT = 500
_A_TURN = 1_000  # nodes between two passes of the event loop


def error_line(error: BaseException) -> str:
    text = text_of(error, str, MOST_TEXT)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _restarts(node: Node) -> int:
    return max(node.attempt - 1, 0)


class _Rank(NamedTuple):
    """The greatest are shown. What changes from moment to moment counts last."""

    troubled: bool
    recent_crashes: int
    has_crashed: bool
    queued: int
    cpu: float
    restarts: int
    earliness: int  # its position among its siblings, negated


class TreeSummary:
    """`crashes` are the recent ones at or below a path. `opened` says how many children to show."""

    def __init__(
        self,
        profile: CpuProfile,
        seconds: float,
        crashes: Mapping[str, int],
        opened: Mapping[str, int],
    ) -> None:
        self.lines: list[TreeLine] = []
        self._ledger = profile
        self._seconds = seconds
        self._crashes = crashes
        self._opened = opened
        self._granted = 0  # lines beyond MOST_LINES, to opened siblings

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
        heading.troubled = any(line.troubled for line in below)
        return heading

    def _cpu(self, node: Node) -> float:
        return self._ledger.actors.get(account_of(node), 0.0) / self._seconds

    def _rank(self, node: Node, position: int = 0) -> _Rank:
        crashes = self._crashes.get(node.path[:MOST_TEXT], 0) if self._crashes else 0
        crashed, queued = node.error is not None, node.queued
        troubled = crashes > 0 or (crashed and node.phase is not RUNNING) or queued >= BACKLOG
        cpu, restarts = self._cpu(node), _restarts(node)
        return _Rank(troubled, crashes, crashed, queued, cpu, restarts, -position)

    async def _family(self, path: str, nodes: list[Node], depth: int, most: int) -> list[TreeLine]:
        asked = min(self._opened.get(path or "/", 0), len(nodes), MOST_OPENED - self._granted)
        self._granted += asked
        more = TreeLine(f"{path}/...", "", "more", depth, count=0)
        ranks = await self._highest(nodes, max(most, asked), more)
        cut = len(nodes) > most
        ranks.sort(key=lambda rank: (cut and rank.troubled, rank.earliness), reverse=True)
        lines: list[TreeLine] = []
        for rank in ranks:
            # Trouble has lines in reserve, so that a large tree before it cannot crowd it out.
            room = MOST_LINES * (2 if rank.troubled else 1) + self._granted
            if len(lines) < asked or len(self.lines) < room:
                lines.append(await self._visit(nodes[-rank.earliness], depth))
                _add(more, [rank], -1)
        if len(lines) < len(nodes):
            more.count = len(nodes) - len(lines)
            self.lines.append(more)
            lines.append(more)
        return lines

    async def _highest(self, nodes: list[Node], room: int, total: TreeLine) -> list[_Rank]:
        """The `room` highest ranks. The figures of all the nodes are added to `total`."""
        best: list[_Rank] = []
        for start in range(0, min(len(nodes), MOST_COMPARED), _A_TURN):
            numbered = enumerate(nodes[start : start + _A_TURN], start)
            part = [self._rank(node, position) for position, node in numbered]
            _add(total, part, 1)
            best = heapq.nlargest(room, [*best, *part])
            if len(nodes) > MOST_SIBLINGS:
                await asyncio.sleep(0)
        return best

    async def _visit(self, node: Node, depth: int) -> TreeLine:
        line = TreeLine(node.path[:MOST_TEXT], node.name[:MOST_TEXT], node.role, depth)
        line.state, line.restarts, line.queued = node.phase.value, _restarts(node), node.queued
        line.cpu, line.troubled = self._cpu(node), self._rank(node).troubled
        if isinstance(node, Cell) and node.message is not None and node.phase is RUNNING:
            line.message = name_of(node.message) if node.role in ("actor", "entity") else None
        if node.error is not None:
            line.error = error_line(node.error)
        self.lines.append(line)
        if children := [child for child in node.children() if child.phase is not ENDED]:
            below = await self._family(line.path, children, depth + 1, MOST_SIBLINGS)
            line.cpu += sum(each.cpu for each in below)
            line.troubled |= any(each.troubled for each in below)
        return line


def _add(line: TreeLine, ranks: list[_Rank], sign: int) -> None:
    line.queued += sign * sum(each.queued for each in ranks)
    line.cpu = max(line.cpu + sign * sum(each.cpu for each in ranks), 0.0)
    line.restarts += sign * sum(each.restarts for each in ranks)
