"""The stored dead letters that match a filter: a page of them, or all in order."""

from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from msgspec import Struct

from regrow.actors.mail.delivery import path_of
from regrow.runtime.inspection.pages import Cursor, Page, created_in, newest_first, search_text
from regrow.runtime.inspection.report import shown
from regrow.storage.paging import PAGE_ROWS, pages
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import DEAD_LETTERS, DeadLetterRow
from regrow.workflows.store.wording import as_datetime

BLOBS = ("arguments", "baggage")


class DeadLetterEntry(Struct):
    """One without an `id` is kept only in the memory of a process."""

    id: str | None
    time: datetime
    path: str
    message: str | None
    reason: str
    arguments: Any = None


class LetterFilter(Struct, frozen=True):
    to: str | None = None  # a path, which takes in all below it
    message: str | None = None
    search: str | None = None  # in the path, the message's name or the reason
    since: datetime | None = None
    until: datetime | None = None

    def conditions(self) -> list[Condition]:
        where = created_in(self.since, self.until)
        return where if self.message is None else [*where, ("message", "=", self.message)]

    def takes(self, row: DeadLetterRow) -> bool:
        """What no condition can test: a path is two columns, and a reason may be encrypted."""
        path, text = path_of(row.kind, row.key), search_text(self.search).lower()
        above = "/" + (self.to or "").strip("/")
        return f"{path}/".startswith(above.rstrip("/") + "/") and any(
            text in each.lower() for each in (path, row.message, row.reason)
        )


async def select_letters(
    store: Store, filter: LetterFilter, query: Query[DeadLetterRow]
) -> list[DeadLetterRow]:
    """The rows of `query` that `filter` takes, without their blobs.

    The query is ordered by `created` and `id`, in either direction.
    """
    found: list[DeadLetterRow] = []
    after, size = query.after, query.limit or PAGE_ROWS
    while query.limit is None or len(found) < query.limit:
        rows = await store.select(replace(query, after=after, limit=size, without=BLOBS))
        found += (row for row in rows if filter.takes(row))
        if len(rows) < size:
            break
        # Few are read where most match, and there are few reads where most do not.
        after, size = (rows[-1].created, rows[-1].id), min(size * 2, PAGE_ROWS)
    return found[: query.limit]


async def letter_page(
    store: Store, filter: LetterFilter, cursor: Cursor, limit: int, largest: int | None
) -> Page[DeadLetterEntry]:
    """The newest first."""
    select = partial(select_letters, store, filter)
    page = await newest_first(store, DEAD_LETTERS, filter.conditions(), cursor, limit, (), select)
    rows = [
        DeadLetterEntry(
            *(row.id, as_datetime(row.created), path_of(row.kind, row.key), row.message),
            *(row.reason, shown(row.arguments, largest)),
        )
        for row in await store.get(DEAD_LETTERS, [(row.id,) for row in page.rows])
        if row is not None
    ]
    return Page(rows, page.more, page.previous, page.next)


async def count_letters(store: Store, filter: LetterFilter, *more: Condition) -> int:
    where = [*filter.conditions(), *more]
    if not (filter.to or filter.search):
        return (await store.count(Query(DEAD_LETTERS, where)))[()]
    query = Query(DEAD_LETTERS, where, ("created", "id"), without=BLOBS)
    return sum([sum(map(filter.takes, rows)) async for rows in pages(store.select, query)])
