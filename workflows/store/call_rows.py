"""Reads a run's calls from the two tables that hold them.

To write a row of `calls` as each step starts and ends would cost more than all else that it does.
So a commit adds one row to `call_changes` for each run, with all that changed in its journal. When
a run's changes grow large, its `Journal` moves them to `calls`, where queries can pass over them.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from regrow.storage.codec import unpack
from regrow.storage.paging import read_all
from regrow.storage.table import Condition, Key, Query, Row, meets, storable
from regrow.storage.tables.runs import CALL_CHANGES, CALLS, CallChangesRow, CallRow

_NAME, _ARGUMENTS, _SITE = map(CALLS.names.index, ("name", "arguments", "site"))


class Reader(Protocol):
    """A `Store` or a `Writer`."""

    async def select(self, query: Query[Row]) -> list[Row]: ...

    async def count(self, query: Query[Any], by: Sequence[str] = ()) -> dict[Key, int]: ...


class RecentCalls(NamedTuple):
    """What one run's rows of `call_changes` come to."""

    rows: dict[int, CallRow]  # by number
    changes: int  # the number of the last
    size: int  # in bytes

    @classmethod
    def of(cls, stored: Iterable[CallChangesRow]) -> "RecentCalls":
        rows: dict[int, CallRow] = {}
        last = size = 0
        for run, first, blob in stored:
            changes = unpack(blob, f"The journal of run {run!r}")
            last, size = first + len(changes) - 1, size + len(blob)
            for columns in changes:
                columns.insert(0, run)
                if (earlier := rows.get(columns[1])) is not None:
                    columns[_ARGUMENTS] = earlier.arguments
                for at in _NAME, _SITE:
                    if columns[at] and not columns[at].isascii():
                        columns[at] = storable(columns[at])  # as a column of text would be
                rows[columns[1]] = CallRow(*columns)
        return cls(rows, last, size)

    def over(self, older: Iterable[CallRow], where: Sequence[Condition] = ()) -> list[CallRow]:
        """The calls that meet `where`, in order, given the rows of `calls` that do."""
        rows = [row for row in older if row.number not in self.rows]
        rows += self.meeting(where)
        return sorted(rows, key=lambda row: row.number)

    def others(self, id: str, where: Sequence[Condition]) -> Query[CallRow]:
        """The rest of the run's calls. One query leaves these out, as they may move at any time."""
        excluded: list[Condition] = [("number", "not in", list(self.rows))] if self.rows else []
        return Query(CALLS, [("run", "=", id), *where, *excluded])

    def meeting(self, where: Sequence[Condition]) -> list[CallRow]:
        rows = list(self.rows.values())
        for name, test, given in where:
            rows = [row for row in rows if meets(getattr(row, name), test, given)]
        return rows


async def _recent(reader: Reader, id: str) -> RecentCalls:
    """Read these before `calls`, or those that are moved in between would be in neither."""
    return RecentCalls.of(await reader.select(Query(CALL_CHANGES, [("run", "=", id)], ("number",))))


async def select_calls(
    reader: Reader,
    id: str,
    *where: Condition,
    limit: int | None = None,
    descending: bool = False,
    without: Sequence[str] = (),
) -> list[CallRow]:
    """In the order in which they were made. The columns `without` may come back as None."""
    recent = await _recent(reader, id)
    query = replace(
        recent.others(id, where), order=("number",), descending=descending, without=without
    )
    if limit is None:
        older = await read_all(reader.select, query)
    else:
        older = await reader.select(replace(query, limit=limit))
    return recent.over(older, where)[:: -1 if descending else 1][:limit]


async def count_calls(
    reader: Reader, id: str, *where: Condition, by: Sequence[str] = ()
) -> Counter[Key]:
    recent = await _recent(reader, id)
    counts = Counter(tuple(getattr(row, name) for name in by) for row in recent.meeting(where))
    counts.update(await reader.count(recent.others(id, where), by))
    return +counts
