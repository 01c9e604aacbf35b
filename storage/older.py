"""Reading a store of an earlier format as if it had today's tables, without changing it.

A table that it lacks is empty, and a column that it lacks holds its declared default.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from regrow.storage.formats import all_tables_of
from regrow.storage.migrations import current_format
from regrow.storage.store import Store
from regrow.storage.table import Key, Query, Row, Table, meets


class AnyFormat:
    """A `Store` for those who must not upgrade it. A snapshot shows the tables as they are."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._format = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def _stored(self, table: Table[Any]) -> Table[Any] | None:
        """The table as the store has it. A runtime may upgrade the store at any moment."""
        if self._format != current_format():
            self._format = await self._store.format()
        if self._format == current_format():
            return table
        return next((old for old in all_tables_of(self._format) if old.name == table.name), None)

    async def get(self, table: Table[Row], keys: Sequence[Key]) -> list[Row | None]:
        if (old := await self._stored(table)) is None:
            return [None] * len(keys)
        rows = await self._store.get(old, keys)
        return rows if old is table else [row and _widened(row, table) for row in rows]

    async def select(self, query: Query[Row]) -> list[Row]:
        if (old := await self._stored(query.table)) is query.table:
            return await self._store.select(query)
        if old is None or (narrow := _narrowed(query, old)) is None:
            return []
        return [_widened(row, query.table) for row in await self._store.select(narrow)]

    async def count(self, query: Query[Any], by: Sequence[str] = ()) -> dict[Key, int]:
        if (old := await self._stored(query.table)) is query.table:
            return await self._store.count(query, by)
        if old is None or (narrow := _narrowed(query, old)) is None:
            return {} if by else {(): 0}
        kept = [name for name in by if name in old.columns]
        return {
            _filled(query.table, by, dict(zip(kept, key, strict=True))): count
            for key, count in (await self._store.count(narrow, kept)).items()
            if count or not by
        }


def _filled(table: Table[Any], names: Sequence[str], known: dict[str, Any]) -> Key:
    return tuple(known.get(name, table.row._field_defaults.get(name)) for name in names)


def _widened(row: Any, table: Table[Row]) -> Row:
    return table.make(_filled(table, table.names, row._asdict()))


def _narrowed(query: Query[Any], old: Table[Any]) -> Query[Any] | None:
    """The same question without the columns that `old` lacks, or None if no row can match."""
    for name, test, given in query.where:
        if name not in old.columns:
            (value,) = _filled(query.table, [name], {})
            if not meets(value, test, given):
                return None
    kept = [index for index, name in enumerate(query.order) if name in old.columns]
    return replace(
        query,
        table=old,
        where=[condition for condition in query.where if condition[0] in old.columns],
        order=[query.order[index] for index in kept],
        after=query.after and tuple(query.after[index] for index in kept),
        without=[name for name in query.without if name in old.columns],
    )
