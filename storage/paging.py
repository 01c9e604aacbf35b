"""Reads a query page by page, so that no read holds the store or the event loop for long."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

from regrow.storage.table import Query, Row

PAGE_ROWS = 2_000


async def pages(
    select: Callable[[Query[Row]], Awaitable[list[Row]]], query: Query[Row]
) -> AsyncIterator[list[Row]]:
    """The rows of `query`, in pages of its `limit`. No page is empty.

    Each page starts after the last row of the one before, so no two rows may be equal in the
    query's `order`. Rows that have been read may be changed or deleted meanwhile.
    """
    if not query.order:
        raise ValueError(f"A query of table {query.table.name} needs an order to be read in pages.")
    query = replace(query, limit=query.limit or PAGE_ROWS)
    while rows := await select(query):
        full = len(rows) == query.limit
        query = replace(query, after=tuple(getattr(rows[-1], name) for name in query.order))
        yield rows
        if not full:
            return


async def read_all(
    select: Callable[[Query[Row]], Awaitable[list[Row]]], query: Query[Row]
) -> list[Row]:
    return [row async for page in pages(select, query) for row in page]
