"""The one wrapper that encrypts what enters a store, and decrypts what leaves it."""

import asyncio
from collections.abc import Sequence
from itertools import islice
from typing import Any, TypeVar

from regrow.storage.batch import Batch, Changes
from regrow.storage.encryption.cipher import Cipher, Encrypt
from regrow.storage.encryption.keys import short
from regrow.storage.encryption.rows import RowCipher
from regrow.storage.errors import StoreUnavailable
from regrow.storage.store import Store
from regrow.storage.table import Key, Query, Row, Table
from regrow.storage.tables.keys import KEYS

ROWS_AT_ONCE = 1024  # a few milliseconds, after which the event loop gets a pass

_Slotted = TypeVar("_Slotted", Batch, Changes)


class EncryptedStore:
    """A `Store`. Snapshots and loads carry rows as they are stored, so a backup stays encrypted."""

    def __init__(self, store: Store, cipher: Cipher) -> None:
        self._store = store
        self._cipher = cipher
        self._tables: dict[Table[Any], RowCipher] = {}
        self.valid = store.valid  # asked before each step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def _rows(self, table: Table[Any]) -> RowCipher:
        if (found := self._tables.get(table)) is None:
            found = self._tables[table] = RowCipher(table, self._cipher)
        return found

    async def commit(self, batch: Batch) -> None:
        # A copy, since the writer answers reads from the batch until it is confirmed.
        stored = _copy(batch)
        widest = max((len(table.names) for table in batch.changes), default=0)
        encrypt = self._cipher.encrypter(batch.rows * widest, batch.size)
        stored.changes = {
            table: await self._encrypted(changes, encrypt)
            for table, changes in batch.changes.items()
        }
        try:
            await self._store.commit(stored)
        finally:
            batch.receipt = stored.receipt

    async def _encrypted(self, changes: Changes, encrypt: Encrypt) -> Changes:
        rows = self._rows(changes.table)
        if not rows.needed:
            return changes
        stored, waiting = _copy(changes), iter(changes.rows.items())
        stored.rows = rows.encrypt_all(islice(waiting, ROWS_AT_ONCE), encrypt)
        for _ in range(ROWS_AT_ONCE, len(changes.rows), ROWS_AT_ONCE):
            await asyncio.sleep(0)
            stored.rows |= rows.encrypt_all(islice(waiting, ROWS_AT_ONCE), encrypt)
        if changes.appended:
            stored.appended = await _encrypt_list(rows, changes.appended, encrypt)
        if changes.patches:
            stored.patches = {
                rows.stored_key(key): rows.encrypt_patch(key, columns, encrypt)
                for key, columns in changes.patches.items()
            }
        if changes.ranges:
            stored.ranges = {
                length: dict.fromkeys(map(rows.stored_key, prefixes))
                for length, prefixes in changes.ranges.items()
            }
        return stored

    async def get(self, table: Table[Row], keys: Sequence[Key]) -> list[Row | None]:
        stored = [*map(self._rows(table).stored_key, keys)]
        return await self.decrypted(table, await self._store.get(table, stored))

    async def select(self, query: Query[Row]) -> list[Row]:
        stored = self._rows(query.table).stored_query(query)
        return await self.decrypted(query.table, await self._store.select(stored))

    async def count(self, query: Query[Any], by: Sequence[str] = ()) -> dict[Key, int]:
        return await self._store.count(self._rows(query.table).stored_query(query, by), by)

    async def encrypted(self, table: Table[Row], plain: list[Row]) -> list[Row]:
        """Rows for a load."""
        size = sum(len(row[index] or b"") for row in plain for index in table.blobs)
        encrypt = self._cipher.encrypter(len(plain) * len(table.names), size)
        return await _encrypt_list(self._rows(table), plain, encrypt)

    async def decrypted(self, table: Table[Any], stored: list[Any]) -> list[Any]:
        """Rows as the layers above know them. What cannot be decrypted comes back as damaged."""
        rows = self._rows(table)
        if not rows.needed:
            return stored
        plain: list[Any] = []
        unknown: set[str] = set()
        for start in range(0, len(stored), ROWS_AT_ONCE):
            if start:
                await asyncio.sleep(0)
            plain += [r and rows.decrypt(r, unknown) for r in stored[start : start + ROWS_AT_ONCE]]
        if unknown:
            await self._refuse_added_keys(unknown)
        return plain

    async def _refuse_added_keys(self, unknown: set[str]) -> None:
        """Such a row is sound, and must wait for a process that can read it."""
        for row in await self._store.select(Query(KEYS)):
            if short(row.fingerprint) in unknown:
                raise StoreUnavailable(
                    f"Another process writes to the store {self._store.name} with a new key "
                    f"(fingerprint {short(row.fingerprint)}), which this one lacks. Restart this "
                    "process with that key too. Nothing is lost meanwhile."
                )


async def _encrypt_list(rows: RowCipher, plain: list[Any], encrypt: Encrypt) -> list[Any]:
    stored: list[Any] = []
    for start in range(0, len(plain), ROWS_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        stored += [rows.encrypt(row, encrypt) for row in plain[start : start + ROWS_AT_ONCE]]
    return stored


def _copy(original: _Slotted) -> _Slotted:
    """`copy.copy` takes several times as long, at every commit."""
    copy = object.__new__(type(original))
    for name in original.__slots__:
        setattr(copy, name, getattr(original, name))
    return copy
