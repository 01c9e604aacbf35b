"""The permits that runs wait for. They are all in the store, and only the next few in memory."""

import asyncio
from collections.abc import Callable
from operator import attrgetter

from regrow.actors.system import System
from regrow.storage.retry import FOREVER
from regrow.storage.table import Condition, Query
from regrow.storage.tables.limits import PERMITS, PermitRow
from regrow.storage.writer import Writer

# The windows share this many places, so that many groups cost little more than one.
IN_MEMORY = 5_000
SMALLEST_WINDOW, LARGEST_WINDOW = 2, 256
_PAGE = 1_000
_LAST = 2**63 - 1

_ORDER = ("rank", "position", "id")
_place_of = attrgetter(*_ORDER)
_IN_BACKLOG: Condition = ("status", "=", "backlog")


class _Window:
    """The front of the backlog of one group, for one set of limits."""

    __slots__ = ("rows", "end")

    def __init__(self) -> None:
        self.rows: dict[str, PermitRow] = {}
        self.end: tuple[int, int, str] | None = None  # what lies beyond is only in the store


class RunBacklog:
    """It calls `enter` for each row that comes into memory, and `leave` for one that goes back."""

    def __init__(
        self,
        writer: Writer,
        system: System,
        enter: Callable[[PermitRow], None],
        leave: Callable[[str], None],
        on_read: Callable[[], None],
    ) -> None:
        self._writer, self._system = writer, system
        self._enter, self._leave, self._on_read = enter, leave, on_read
        self._windows: dict[tuple[str, str], _Window] = {}
        self._low: dict[tuple[str, str], None] = {}
        self._task: asyncio.Task[None] | None = None
        # While a page is being read: its window, and the changes that it may not show.
        self._reading: _Window | None = None
        self._added: dict[str, PermitRow] = {}
        self._removed: set[str] = set()

    def _size(self) -> int:
        return min(max(IN_MEMORY // len(self._windows), SMALLEST_WINDOW), LARGEST_WINDOW)

    async def load(self) -> None:
        order, after = ("limits", "group", *_ORDER), None
        while True:
            query = Query(PERMITS, [_IN_BACKLOG], order, after=after, limit=_PAGE)
            rows = await self._writer.select(query, retry=FOREVER)
            for row in rows:
                self.add(row)
            if len(rows) < _PAGE:
                return
            key = rows[-1].limits, rows[-1].group
            full = self._windows[key].end is not None
            after = (*key, *((_LAST, _LAST, "") if full else _place_of(rows[-1])))

    def add(self, row: PermitRow) -> None:
        """`row` has been written."""
        if (window := self._windows.get(key := (row.limits, row.group))) is None:
            window = self._windows[key] = _Window()
        if window.end is not None and _place_of(row) > window.end:
            if window is self._reading:
                self._added[row.id] = row
            return
        window.rows[row.id] = row
        self._enter(row)
        if len(window.rows) > 2 * (size := self._size()) and window is not self._reading:
            rows = sorted(window.rows.values(), key=_place_of)
            window.end = _place_of(rows[size - 1])
            for excess in rows[size:]:
                del window.rows[excess.id]
                self._leave(excess.id)

    def remove(self, id: str, row: PermitRow | None) -> None:
        """The permit has been granted or withdrawn. `row` is given if it was in memory."""
        if self._reading is not None:
            self._removed.add(id)
        if row is not None:
            del self._windows[row.limits, row.group].rows[id]
            self._review((row.limits, row.group))

    def samples(self) -> list[str]:
        """For each set of limits, the last run of a window, which loses least by lining up anew."""
        windows = {key[0]: each for key, each in self._windows.items() if each.rows}
        return [max(each.rows.values(), key=_place_of).run or "" for each in windows.values()]

    def _review(self, key: tuple[str, str]) -> None:
        window = self._windows[key]
        if window.end is None:
            if not window.rows:
                del self._windows[key]
        elif len(window.rows) <= self._size() // 2 and window is not self._reading:
            self._low[key] = None
            if self._task is None:
                self._task = self._system.task(self._refill())

    async def _refill(self) -> None:
        while self._low:
            del self._low[key := next(iter(self._low))]
            window = self._reading = self._windows[key]
            size = self._size()
            where: list[Condition] = [_IN_BACKLOG, ("limits", "=", key[0]), ("group", "=", key[1])]
            query = Query(PERMITS, where, _ORDER, after=window.end, limit=size)
            rows = await self._writer.select(query, retry=FOREVER)
            window.end = _place_of(rows[-1]) if len(rows) == size else None
            found = self._added | {row.id: row for row in rows}
            removed, self._reading, self._added, self._removed = self._removed, None, {}, set()
            for row in sorted(found.values(), key=_place_of):
                if row.id not in removed:
                    self.add(row)
            self._review(key)
            self._on_read()
        self._task = None

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
