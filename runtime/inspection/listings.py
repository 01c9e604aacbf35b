"""Counts of what the store holds, and pages of its dead letters."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from regrow.actors.mail.router import path_of
from regrow.runtime.inspection.pages import Cursor, Page, newest_first
from regrow.runtime.inspection.report import shown
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query, Table
from regrow.storage.tables.actors import DEAD_LETTERS
from regrow.workflows.store.wording import as_datetime


class DeadLetterEntry(Struct):
    """One without an `id` is kept only in the memory of a process."""

    id: str | None
    time: datetime
    path: str
    message: str | None
    reason: str
    arguments: Any = None


async def tally(store: Store, table: Table[Any], column: str, *where: Condition) -> dict[str, int]:
    counts = await store.count(Query(table, where), [column])
    return {value: count for (value,), count in sorted(counts.items())}


async def dead_letters(
    store: Store, cursor: Cursor, limit: int, largest: int | None
) -> Page[DeadLetterEntry]:
    """The stored ones, newest first."""
    page = await newest_first(store, DEAD_LETTERS, (), cursor, limit)
    rows = [
        DeadLetterEntry(
            *(row.id, as_datetime(row.created), path_of(row.kind, row.key), row.message),
            *(row.reason, shown(row.arguments, largest)),
        )
        for row in page.rows
    ]
    return Page(rows, page.more, page.previous, page.next)
