"""Encrypts and decrypts the rows of one table, as its declaration says."""

from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from regrow.storage.encryption.cipher import Cipher, Encrypt, UnknownKey, damaged
from regrow.storage.errors import DefinitionError
from regrow.storage.table import Condition, Key, Query, Table, storable
from regrow.storage.tables.private import BOUND_TO, DAMAGED_TEXT, PRIVATE_TEXT

_pack = msgspec.msgpack.Encoder().encode
_EXACT: dict[type, Any] = {str: lambda text: storable(str.__str__(text)), int: int, float: float}


class RowCipher:
    """A value's place is its table, its column and its row's key. A serial table's rows have no
    key when they are written, so `BOUND_TO` stands in for it.
    """

    def __init__(self, table: Table[Any], cipher: Cipher) -> None:
        self._table, self._cipher = table, cipher
        names = table.names
        self._private = PRIVATE_TEXT.get(table.name, ())
        self._identity = BOUND_TO.get(table.name, ()) if table.serial else names[: table.key]
        self._positions = [names.index(name) for name in self._identity]
        kinds = [table.columns[name].type for name in self._identity]
        self._exact = [_EXACT[kind] for kind in kinds]
        self._simple = float not in kinds
        self._columns = {name: f"{table.name}.{name} ".encode() for name in names}
        private = [(names.index(name), self._columns[name]) for name in self._private]
        self._blobs = [(index, self._columns[names[index]]) for index in table.blobs]
        self._texts = [each for each in private if each[0] >= table.key]
        self._keys = [each for each in private if each[0] < table.key]
        self._values = {names[index] for index, _ in (*self._blobs, *self._texts)}
        self.needed = bool(self._blobs or private)

    def _place(self, key: Key) -> bytes:
        """The same for a key as it is given and as the database gives it back."""
        try:
            if self._simple and 0 not in (place := _pack(key)):
                return place
        except (TypeError, ValueError):
            pass
        try:
            return _pack([exact(part) for exact, part in zip(self._exact, key, strict=True)])
        except (TypeError, ValueError):  # a damaged row, or one that the store will refuse
            return b""

    def _place_of(self, row: Sequence[Any]) -> bytes:
        if self._table.serial:
            return self._place(tuple(row[index] for index in self._positions))
        return self._place(tuple(row[: self._table.key]))

    def stored_key(self, key: Key) -> Key:
        """A key, or the start of one, as the store has it."""
        if not self._keys:
            return key
        parts = list(key)
        for index, column in self._keys:
            if index < len(parts):
                parts[index] = self._cipher.hide_key(parts[index], column)
        return tuple(parts)

    def encrypt(self, row: Any, encrypt: Encrypt) -> Any:
        values, place = list(row), self._place_of(row)
        for index, column in self._blobs:
            if (value := values[index]) is not None:
                values[index] = encrypt(value, column + place)
        for index, column in self._texts:
            if (value := values[index]) is not None:
                values[index] = _encrypt_text(value, column + place, encrypt)
        for index, column in self._keys:
            values[index] = self._cipher.hide_key(values[index], column)
        return self._table.make(values)

    def encrypt_all(self, rows: Iterable[tuple[Key, Any]], encrypt: Encrypt) -> dict[Key, Any]:
        """Rows by their keys, where None deletes."""
        if self._texts or self._keys or self._table.serial:
            return {self.stored_key(key): row and self.encrypt(row, encrypt) for key, row in rows}
        # Every step comes this way, so it spells out the usual case of `encrypt`.
        stored, blobs, kind, new = {}, self._blobs, self._table.row, tuple.__new__
        for key, row in rows:
            if row is not None:
                values, place = list(row), self._place(key)
                for index, column in blobs:
                    if (value := values[index]) is not None:
                        values[index] = encrypt(value, column + place)
                row = new(kind, values)
            stored[key] = row
        return stored

    def encrypt_patch(self, key: Key, columns: dict[str, Any], encrypt: Encrypt) -> dict[str, Any]:
        table = self._table
        if table.name in BOUND_TO and not columns.keys().isdisjoint(
            (*self._values, *self._identity)
        ):
            raise DefinitionError(f"Put the whole row to change {list(columns)} of {table.name}.")
        if self._values.isdisjoint(columns):
            return columns
        stored, place = dict(columns), self._place(() if table.serial else key)
        for name, value in columns.items():
            if value is not None and name in self._values:
                at = self._columns[name] + place
                is_text = name in self._private
                stored[name] = _encrypt_text(value, at, encrypt) if is_text else encrypt(value, at)
        return stored

    def decrypt(self, row: Any, unknown: set[str]) -> Any:
        """The keys that it names and that were not given are added to `unknown`."""
        values = list(row)
        for index, column in self._keys:
            values[index] = self._cipher.show_key(values[index], column)
        place = self._place_of(values)
        for index, column in self._blobs:
            if (stored := values[index]) is not None:
                plain = self._decrypt(stored, column + place, unknown)
                values[index] = damaged(stored) if plain is None else plain
        for index, column in self._texts:
            if (stored := values[index]) is not None:
                plain = self._decrypt(_from_base64(stored), column + place, unknown)
                values[index] = DAMAGED_TEXT if plain is None else plain.decode()
        return self._table.make(values)

    def _decrypt(self, blob: bytes, place: bytes, unknown: set[str]) -> bytes | None:
        try:
            return self._cipher.decrypt(blob, place)
        except UnknownKey as error:
            unknown.update(error.args)
            return None

    def stored_query(self, query: Query[Any], by: Collection[str] = ()) -> Query[Any]:
        """The same question, as the store can answer it."""
        if self._private:
            if hidden := {*self._private} & {*query.order, *by}:
                raise self._unsearchable(hidden.pop())
            query = replace(query, where=[*map(self._stored_condition, query.where)])
        if any(name in query.without for name in self._identity):
            query = replace(query, without=[n for n in query.without if n not in self._identity])
        return query

    def _stored_condition(self, condition: Condition) -> Condition:
        name, operator, value = condition
        if name not in self._private or value is None:
            return condition
        if name in self._values or operator not in ("=", "!=", "in"):
            raise self._unsearchable(name)
        hide, column = self._cipher.hide_key, self._columns[name]
        stored = [hide(each, column) for each in value] if operator == "in" else hide(value, column)
        return name, operator, stored

    def _unsearchable(self, name: str) -> DefinitionError:
        return DefinitionError(
            f"The column {self._table.name}.{name} is encrypted, so the store cannot search, sort"
            " or count by it. Use an id, a name or a time."
        )


def _encrypt_text(text: str, place: bytes, encrypt: Encrypt) -> str:
    return b64encode(encrypt(storable(text).encode(), place)).decode()


def _from_base64(text: str) -> bytes:
    try:
        return b64decode(text, validate=True)
    except (TypeError, ValueError):
        return b""
