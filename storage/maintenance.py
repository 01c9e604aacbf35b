"""Backing up, checking and moving a store. Each takes stores that are already open."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from regrow.storage import tables
from regrow.storage.batch import Batch
from regrow.storage.codec.seal import unseal
from regrow.storage.encryption.keys import Encryption
from regrow.storage.encryption.unlocking import as_plain, wrapped
from regrow.storage.errors import EncodingError, StoreError, StoreUnavailable
from regrow.storage.formats import tables_of
from regrow.storage.migrations import current_format
from regrow.storage.sqlite.threaded import BackupStore, FileStore
from regrow.storage.store import Store, StoreLoader, StoreSnapshot
from regrow.storage.table import Condition, Key, Query, Row, Table
from regrow.storage.tables.keys import KEYS, PLAIN, KeyRow
from regrow.storage.tables.members import MEMBERS
from regrow.storage.tables.private import DAMAGED_TEXT, PRIVATE_TEXT

PAGE_BYTES = 8 << 20
PAGE_ROWS = 1024


class Problem(NamedTuple):
    """Something wrong in a store. Damage to the database itself may have no table or key."""

    table: str | None
    key: Key | None
    text: str


async def _pages(snapshot: StoreSnapshot, table: Table[Row]) -> AsyncIterator[list[Row]]:
    """Every row in the order of its key, in pages that shrink where rows are large."""
    order, after, limit = table.names[: table.key], None, 8
    while rows := await snapshot.select(Query(table, order=order, after=after, limit=limit)):
        yield rows
        size = sum(len(row[position] or b"") for row in rows for position in table.blobs)
        limit = max(1, min(PAGE_ROWS, limit * 4, len(rows) * PAGE_BYTES // (size + 1)))
        after = rows[-1][: table.key]


async def _transfer(snapshot: StoreSnapshot, loader: StoreLoader, number: int) -> dict[str, int]:
    counts = dict.fromkeys((table.name for table in tables_of(number)), 0)
    for table in tables_of(number):
        async for rows in _pages(snapshot, table):
            await loader.add(table, rows)
            counts[table.name] += len(rows)
    await loader.advance(await snapshot.serials())
    return counts


async def backup(store: Store, path: str | os.PathLike[str]) -> dict[str, int]:
    """Write the store, as it is at one instant, to a new SQLite file. Returns the rows by table.

    The store may be in use. The file has the store's format, and appears only once it is complete.
    """
    target = Path(path).expanduser()
    if os.path.lexists(target):
        raise StoreError(
            f"{target} already exists, and a backup replaces nothing. Name a new file."
        )
    if os.path.exists(f"{target}-wal"):
        raise StoreError(
            f"{target}-wal is left from an earlier database, and would damage the backup. Remove "
            "it, or name another file."
        )
    try:
        folder = tempfile.mkdtemp(prefix=".regrow-backup-", dir=target.parent)
    except OSError as error:
        raise StoreError(
            f"The backup cannot be written in the folder {target.parent}: {error.strerror}."
        ) from error
    try:
        number, unfinished = await store.format(), Path(folder, "backup")
        file = BackupStore(unfinished, str(target), number)
        await file.open()
        try:
            async with file.load() as loader, store.snapshot() as snapshot:
                await _require_format(store, number)
                counts = await _transfer(snapshot, loader, number)
        finally:
            await file.close()
        os.replace(unfinished, target)
        _sync_folder(target.parent)
    except OSError as error:
        raise StoreError(f"The backup {target} cannot be written: {error.strerror}.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return counts


async def _require_format(store: Store, number: int) -> None:
    if await store.format() != number:
        raise StoreError(f"The store {store.name} was upgraded at this very moment. Try again.")


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


async def verify(store: Store) -> list[Problem]:
    """Check the database's structure and every stored value's checksum. The store may be in use."""
    problems: list[Problem] = []
    try:
        problems += [Problem(None, None, text) for text in await store.check()]
    except StoreUnavailable:
        raise
    except StoreError as error:
        problems.append(Problem(None, None, str(error)))
    for table in tables_of(await store.format()):
        try:
            async with store.snapshot() as snapshot:
                async for rows in _pages(snapshot, table):
                    for row in await as_plain(store, table, rows):
                        problems += _inspect(table, row)
        except StoreUnavailable:
            raise
        except StoreError as error:
            problems.append(Problem(table.name, None, str(error)))
    return problems


def _inspect(table: Table[Any], row: Key) -> list[Problem]:
    texts = []
    for value, (name, kind, nullable) in zip(row, table.columns.values(), strict=True):
        if value is None and nullable:
            continue
        if type(value) is not kind:
            texts.append(f"Column {name} holds {type(value).__name__}, not {kind.__name__}.")
        elif value is DAMAGED_TEXT and name in PRIVATE_TEXT.get(table.name, ()):
            texts.append(f"Column {name} is damaged: it cannot be decrypted.")
        elif isinstance(value, bytes):
            try:
                unseal(value, f"Column {name}")
            except EncodingError as error:
                texts.append(str(error))
    return [Problem(table.name, row[: table.key], text) for text in texts]


class _Rekeying:
    """A `StoreLoader` that encrypts the rows of `source` anew, with one key alone."""

    def __init__(self, source: Store, target: Store, loader: StoreLoader, new: Encryption) -> None:
        self._source, self._loader = source, loader
        self._key = KeyRow(1, next(iter(new._secrets)))
        self._target = wrapped(target, new, self._key.fingerprint, self._key.fingerprint)

    async def add(self, table: Table[Row], rows: Sequence[Row]) -> None:
        if table.name != KEYS.name:
            plain = await as_plain(self._source, table, list(rows))
            await self._loader.add(table, await self._target.encrypted(table, plain))

    async def advance(self, serials: Mapping[str, int]) -> None:
        await self._loader.add(KEYS, [self._key])
        await self._loader.advance({**serials, KEYS.name: self._key.number})


async def copy(source: Store, target: Store, new_key: Encryption | None = None) -> dict[str, int]:
    """Copy a stopped store into an empty one, wholly or not at all. Returns the rows by table.

    The copy needs `new_key` alone. Without one, its rows are as the source stores them.
    """
    last_epoch = await _last_epoch(source)
    for store in (source, target):
        await require_stopped(store)
    await require_empty(target)
    await _unmark(target)
    async with _in_current_format(source) as current, target.load() as loader:
        into = loader if new_key is None else _Rekeying(source, target, loader, new_key)
        async with current.snapshot() as snapshot:
            counts = await _transfer(snapshot, into, current_format())
        if await _last_epoch(source) != last_epoch:
            raise StoreError(
                f"A process started on {source.name} during the copy, so nothing was copied. "
                "Stop it, and copy again."
            )
    return counts


@asynccontextmanager
async def _in_current_format(store: Store) -> AsyncIterator[Store]:
    """The store itself, or an upgraded backup of it in a temporary folder."""
    if await store.format() == current_format():
        yield store
        return
    with tempfile.TemporaryDirectory(prefix="regrow-copy-") as folder:
        upgraded = FileStore(os.path.join(folder, "upgraded.db"))
        await backup(store, upgraded.path)
        await upgraded.open()
        try:
            yield upgraded
        finally:
            await upgraded.close()


async def require_empty(store: Store) -> None:
    for table in tables.TABLES:
        where: list[Condition] = [("fingerprint", "!=", PLAIN)] if table is KEYS else []
        if await store.select(Query(table, where, limit=1)):
            raise StoreError(
                f"The store {store.name} is not empty: its table {table.name} has rows. Copy to "
                "a new file or schema."
            )


async def _unmark(empty: Store) -> None:
    """A runtime that only opened it has marked it as plain, which is for the copy to say."""
    if marks := await empty.select(Query(KEYS)):
        batch = Batch(1)
        for mark in marks:
            batch.delete(KEYS, (mark.number,))
        await empty.commit(batch)


async def _last_epoch(store: Store) -> int:
    async with store.snapshot() as snapshot:
        return (await snapshot.serials()).get(MEMBERS.name, 0)


async def require_stopped(store: Store) -> None:
    while members := [member for member in await store.members() if member.liveness != "dead"]:
        for member in members:
            if member.liveness == "alive":
                raise StoreError(
                    f"The store {store.name} is in use by process {member.pid} on {member.host}. "
                    "Stop every process on it, and copy again."
                )
        await asyncio.sleep(0.1)
