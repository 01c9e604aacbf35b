"""Paging in both directions, and searching, as every list that an operator reads does them."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Generic, TypeVar

from msgspec import Struct

from regrow.actors.errors import NotFound
from regrow.storage.errors import DefinitionError
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query, Row, Table

LONGEST_SEARCH = 1_024  # no id or key is longer
_INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"  # come along with text that is copied from a page
_T = TypeVar("_T")


class Cursor(Struct, frozen=True, omit_defaults=True):
    """The page `after` the row with this id, or `before` it. With neither, the first page.

    `at` is when that row was created, which finds its position even once it has been pruned.
    """

    after: str | None = None
    before: str | None = None
    at: float | None = None

    def __post_init__(self) -> None:
        if self.at is not None and not math.isfinite(self.at):
            raise DefinitionError("The parameter 'at' must be a number.")


class Page(Struct, Generic[_T], omit_defaults=True):
    rows: list[_T]
    more: bool
    previous: Cursor | None = None
    next: Cursor | None = None
    notice: str | None = None


class PositionLost(NotFound):
    """A cursor names a row that is gone, and does not say where it was."""


def search_text(typed: str | None) -> str:
    return (typed or "").strip().strip(_INVISIBLE).strip()


def created_in(since: datetime | None, until: datetime | None) -> list[Condition]:
    where: list[Condition] = [] if since is None else [("created", ">=", since.timestamp())]
    return where if until is None else [*where, ("created", "<", until.timestamp())]


def searching(column: str, typed: str | None) -> list[Condition]:
    """Matches what holds `typed`, in any letter case and without the blanks around it."""
    text = search_text(typed)
    return [(column, "search", text[: LONGEST_SEARCH + 1])] if text else []


async def newest_first(
    store: Store,
    table: Table[Row],
    where: Sequence[Condition],
    cursor: Cursor,
    limit: int,
    without: Sequence[str],
    select: Callable[[Query[Any]], Awaitable[list[Any]]],
) -> Page[Row]:
    """A page of a table that has the columns `created` and `id`. `select` may narrow it further."""
    query: Query[Any] = Query(table, where, ("created", "id"), True, None, limit + 1, without)
    id = cursor.after if cursor.before is None else cursor.before
    position = None if id is None else (await _created(store, table, id, cursor.at), id)
    if cursor.before is not None:
        newer = await select(replace(query, descending=False, after=position))
        position = (newer[limit].created, newer[limit].id) if len(newer) > limit else None
    rows = await select(replace(query, after=position))
    page = Page(rows[:limit], len(rows) > limit)
    if position is not None:
        first = (rows[0].created, rows[0].id) if rows else position
        page.previous = Cursor(before=first[1], at=first[0])
    if page.more:
        page.next = Cursor(after=page.rows[-1].id, at=page.rows[-1].created)
    return page


async def _created(store: Store, table: Table[Any], id: str, known: float | None) -> float:
    if known is not None:
        return known
    others = [name for name in table.names if name != "created"]
    for row in await store.select(Query(table, [("id", "=", id)], without=others)):
        return float(row.created)
    raise PositionLost(
        f"The list has no {id[:LONGEST_SEARCH]!r} to go on from. It may have been pruned. Give the"
        " --at that was printed with it, or begin at the first page."
    )
