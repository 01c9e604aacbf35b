"""The writes of one transaction, reduced to their net effect on each key."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from regrow.storage.codec import pack
from regrow.storage.table import Key, Row, Table, new_row, storable


class Changes:
    """What a batch does to one table. Ranges are deleted first; the rest touch distinct keys."""

    __slots__ = ("table", "ranges", "rows", "patches", "appended", "deletes", "_by_prefix")

    def __init__(self, table: Table[Any]) -> None:
        self.table = table
        self.ranges: dict[int, dict[Key, None]] = {}  # deleted prefixes in order, by their length
        self.rows: dict[Key, Any] = {}  # None deletes
        self.patches: dict[Key, dict[str, Any]] = {}
        self.appended: list[Any] = []
        self.deletes = False  # whether `rows` may hold a None
        # Made by the first range delete, so that many of them do not each scan the batch.
        self._by_prefix: dict[int, dict[Key, list[Key]]] = {}

    def set(self, key: Key, row: Any) -> None:
        self.rows[key] = row
        if row is None:
            self.deletes = True
        if self.patches:
            self.patches.pop(key, None)
        if self._by_prefix:
            self._index(key)

    def patch(self, key: Key, columns: dict[str, Any]) -> None:
        if key in self.rows:
            if (row := self.rows[key]) is not None:
                self.rows[key] = row._replace(**columns)
        elif key in self.patches:
            self.patches[key].update(columns)
        elif not (self.ranges and self.clears(key)):
            self.patches[key] = columns
            if self._by_prefix:
                self._index(key)

    def clear(self, prefix: Key) -> None:
        length = len(prefix)
        if length not in self._by_prefix:
            groups = self._by_prefix[length] = {}
            for key in (*self.rows, *self.patches):
                groups.setdefault(key[:length], []).append(key)
        for key in self._by_prefix[length].pop(prefix, ()):
            self.rows.pop(key, None)
            self.patches.pop(key, None)
        self.ranges.setdefault(length, {})[prefix] = None

    def clears(self, key: Key) -> bool:
        """Whether `key` lies in a deleted range."""
        return any(key[:length] in prefixes for length, prefixes in self.ranges.items())

    def decides(self, key: Key) -> bool:
        """Whether the row at `key` no longer depends on what was there before."""
        return key in self.rows or (bool(self.ranges) and self.clears(key))

    def applied_to(self, key: Key, row: Any) -> Any:
        """What these changes make of `row`, which is at `key`."""
        if self.decides(key):
            return self.rows.get(key)
        if row is not None and key in self.patches:
            return row._replace(**self.patches[key])
        return row

    def deletions(self) -> Iterator[list[Key]]:
        """The keys and prefixes to delete, in groups of one length."""
        for prefixes in self.ranges.values():
            yield list(prefixes)
        if self.deletes and (keys := [key for key, row in self.rows.items() if row is None]):
            yield keys

    def puts(self) -> list[Any]:
        return [*filter(None, self.rows.values())]

    def updates(self) -> dict[tuple[str, ...], list[Key]]:
        """For each set of columns, rows made of the key and then the new values."""
        groups: dict[tuple[str, ...], list[Key]] = {}
        for key, columns in self.patches.items():
            groups.setdefault(tuple(columns), []).append((*key, *columns.values()))
        return groups

    def escaped(self) -> "Changes":
        """A copy in which all text can be stored."""
        copy, make = Changes(self.table), self.table.make
        for prefixes in self.ranges.values():
            for prefix in prefixes:
                copy.clear(escape(prefix))
        for key, row in self.rows.items():
            copy.set(escape(key), row and make(escape(row)))
        for key, columns in self.patches.items():
            copy.patch(escape(key), {name: storable(value) for name, value in columns.items()})
        copy.appended = [escape(row) for row in self.appended]
        return copy

    def _index(self, key: Key) -> None:
        for length, groups in self._by_prefix.items():
            groups.setdefault(key[:length], []).append(key)


def escape(values: Key) -> Key:
    return tuple(map(storable, values))


class Batch:
    """Writes that commit together. Once it has been given to a store it must not change."""

    __slots__ = ("number", "changes", "rows", "size", "receipt", "next", "gathered")

    def __init__(self, number: int = 0) -> None:
        self.number = number
        self.changes: dict[Table[Any], Changes] = {}
        self.rows = 0  # writes handed over, before coalescing
        self.size = 0  # bytes in their blobs
        self.receipt = 0  # the store's own mark, by which it knows a repeat
        self.next: Batch | None = None
        # By table and owner, the number of a row and its parts.
        self.gathered: defaultdict[Table[Any], dict[str, tuple[int, list[object]]]]
        self.gathered = defaultdict(dict)

    def put(self, table: Table[Row], row: Row) -> None:
        # Every durable message comes this way, so it spells out the usual `_count` and `set`.
        changes = self.changes.get(table)
        if changes is None or changes.patches or changes.ranges:
            return self._count(table, row).set(row[: table.key], row)
        self.rows += 1
        changes.rows[row[: table.key]] = row
        for position in table.blobs:
            if blob := row[position]:
                self.size += len(blob)

    def close(self) -> None:
        """Make rows of what it has gathered."""
        for table, owners in self.gathered.items():
            if (changes := self.changes.get(table)) is None:
                changes = self.changes[table] = Changes(table)
            rows, kind = changes.rows, table.row
            for owner, (number, parts) in owners.items():
                rows[owner, number] = new_row(kind, (owner, number, pack(parts)))
                parts.clear()
        self.gathered.clear()

    def append(self, table: Table[Row], row: Row) -> None:
        if not table.serial:
            raise ValueError(f"Table {table.name} is not serial: use put().")
        self._count(table, row).appended.append(row)

    def update(self, table: Table[Any], key: Key, columns: dict[str, Any]) -> None:
        if len(key) != table.key or not columns or not columns.keys() <= table.columns.keys():
            raise ValueError(f"Table {table.name} cannot update {list(columns)} at {key!r}.")
        for value in columns.values():
            if type(value) is bytes:
                self.size += len(value)
        self._count(table).patch(key, columns)

    def delete(self, table: Table[Any], key: Key) -> None:
        if len(key) == table.key:
            self._count(table).set(key, None)
        elif 0 < len(key) < table.key:
            self._count(table).clear(key)
            if table in self.gathered and (gathered := self.gathered[table].pop(key[0], None)):
                gathered[1].clear()
        else:
            raise ValueError(f"{key!r} is not a key of table {table.name}, nor a prefix of one.")

    def appends_to(self, table: Table[Any]) -> bool:
        return table in self.changes and bool(self.changes[table].appended)

    def escaped(self) -> list[Changes]:
        return [changes.escaped() for changes in self.changes.values()]

    def _count(self, table: Table[Any], row: Any = None) -> Changes:
        if row is not None:
            for position in table.blobs:
                if blob := row[position]:
                    self.size += len(blob)
        self.rows += 1
        changes = self.changes.get(table)
        if changes is None:
            changes = self.changes[table] = Changes(table)
        return changes
