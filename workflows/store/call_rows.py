"""Reads a run's calls from the two tables that hold them.

To write a row of `calls` as each step starts and ends would cost more than all else that it does.
So a commit adds one row to `call_changes` for each run, with all that changed in its journal. When
a run's changes grow large, its `Journal` moves them to `calls`, where queries can pass over them.

A change is a list, and its length says which of three forms it has. The full one is a `CallRow`
less its `run`, with `arguments` only in a call's first change. The other two are for a step's first
start and for its result, and have only the columns of `_STARTED` and `_COMPLETED`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from regrow.storage.codec import unpack
from regrow.storage.errors import EncodingError
from regrow.storage.paging import read_all
from regrow.storage.table import Condition, Key, Query, Row, meets, new_row, storable
from regrow.storage.tables.runs import CALL_CHANGES, CALLS, CallChangesRow, CallRow

_STARTED = ("number", "name", "arguments", "made_after", "started", "site", "detail")
_COMPLETED = ("number", "position", "ended", "wall", "cpu", "outcome")
_NUMBER = attrgetter("number")


class Reader(Protocol):
    """A `Store` or a `Writer`."""

    async def select(self, query: Query[Row]) -> list[Row]: ...

    async def count(self, query: Query[Any], by: Sequence[str] = ()) -> dict[Key, int]: ...


def _changed(run: str, earlier: CallRow | None, change: list[Any]) -> CallRow:
    if len(change) == len(_COMPLETED) and earlier is not None:
        number, position, ended, wall, cpu, outcome = change
        return new_row(CallRow, (
            run, number, earlier.kind, earlier.name, earlier.arguments, "completed",
            earlier.made_after, position, earlier.attempts, earlier.started, ended, None, wall, cpu,
            None, outcome, earlier.detail,
        ))  # fmt: skip
    if len(change) == len(_STARTED):
        number, name, arguments, made_after, started, site, detail = change
        row = new_row(CallRow, (
            run, number, "step", name, arguments, "running", made_after, None, 1, started, None,
            None, 0.0, None, site, None, detail,
        ))  # fmt: skip
    elif len(change) == len(CallRow._fields) - 1:
        row = CallRow(run, *change)
        if earlier is not None:
            row = row._replace(arguments=earlier.arguments)
    else:
        raise EncodingError(f"The journal of run {run!r} has lost the start of call {change[0]}.")
    if not (row.name.isascii() and (row.site or "").isascii()):
        row = row._replace(name=storable(row.name), site=storable(row.site))  # as a column would be
    return row


class RecentCalls(NamedTuple):
    """What one run's rows of `call_changes` come to."""

    rows: dict[int, CallRow]  # by number
    changes: int  # the number of the last row
    size: int  # in bytes

    @classmethod
    def of(cls, stored: Iterable[CallChangesRow]) -> "RecentCalls":
        rows: dict[int, CallRow] = {}
        last = size = 0
        for run, number, blob in stored:
            last, size = number, size + len(blob)
            for change in unpack(blob, f"The journal of run {run!r}"):
                rows[change[0]] = _changed(run, rows.get(change[0]), change)
        return cls(rows, last, size)

    def over(self, older: Iterable[CallRow], where: Sequence[Condition] = ()) -> list[CallRow]:
        """The calls that meet `where`, in order, given the rows of `calls` that do."""
        rows = [row for row in older if row.number not in self.rows]
        return sorted(rows + self.meeting(where), key=_NUMBER)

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
