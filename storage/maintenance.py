"""Backing up, checking and moving a store. Each takes stores that are already open."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

from regrow.storage import tables
from regrow.storage.codec.seal import unseal
from regrow.storage.errors import EncodingError, StoreError, StoreUnavailable
from regrow.storage.sqlite.threaded import FileStore
from regrow.storage.store import Loader, Snapshot, Store
from regrow.storage.table import Key, Query, Row, Table
from regrow.storage.tables.members import MEMBERS

PAGE_BYTES = 8 << 20
PAGE_ROWS = 1024


class Problem(NamedTuple):
    """Something wrong in a store. Damage to the database itself may have no table or key."""

    table: str | None
    key: Key | None
    text: str


async def _pages(snapshot: Snapshot, table: Table[Row]) -> AsyncIterator[list[Row]]:
    """Every row in the order of its key, in pages that shrink where rows are large."""
    order, after, limit = table.names[: table.key], None, 8
    while rows := await snapshot.select(Query(table, order=order, after=after, limit=limit)):
        yield rows
        size = sum(len(row[position] or b"") for row in rows for position in table.blobs)
        limit = max(1, min(PAGE_ROWS, limit * 4, len(rows) * PAGE_BYTES // (size + 1)))
        after = rows[-1][: table.key]


async def _transfer(snapshot: Snapshot, loader: Loader) -> dict[str, int]:
    counts = dict.fromkeys((table.name for table in tables.TABLES), 0)
    for table in tables.TABLES:
        async for rows in _pages(snapshot, table):
            await loader.add(table, rows)
            counts[table.name] += len(rows)
    await loader.advance(await snapshot.serials())
    return counts


async def backup(store: Store, path: str | os.PathLike[str]) -> dict[str, int]:
    """Write the store, as it is at one instant, to a new SQLite file. Returns the rows by table.

    The store may be in use. The file appears only once it is complete.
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
        partial = FileStore(os.path.join(folder, target.name))
        await partial.open()
        try:
            async with partial.load() as loader, store.snapshot() as snapshot:
                counts = await _transfer(snapshot, loader)
        finally:
            await partial.close()
        if os.path.exists(f"{partial.path}-wal"):  # closing could not move it into the file
            raise StoreError(f"The backup {target} could not be finished. Is the disk full?")
        os.replace(partial.path, target)
        _sync_folder(target.parent)
    except OSError as error:
        raise StoreError(f"The backup {target} cannot be written: {error.strerror}.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return counts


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
    for table in tables.TABLES:
        try:
            async with store.snapshot() as snapshot:
                async for rows in _pages(snapshot, table):
                    problems += [problem for row in rows for problem in _inspect(table, row)]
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
        elif isinstance(value, bytes):
            try:
                unseal(value, f"Column {name}")
            except EncodingError as error:
                texts.append(str(error))
    return [Problem(table.name, row[: table.key], text) for text in texts]


async def copy(source: Store, target: Store) -> dict[str, int]:
    """Copy a stopped store into an empty one, wholly or not at all. Returns the rows by table."""
    last_epoch = await _last_epoch(source)
    for store in (source, target):
        await require_stopped(store)
    for table in tables.TABLES:
        if await target.select(Query(table, limit=1)):
            raise StoreError(
                f"The store {target.name} is not empty: its table {table.name} has rows. Copy to "
                "a new file or schema."
            )
    async with target.load() as loader:
        async with source.snapshot() as snapshot:
            counts = await _transfer(snapshot, loader)
        if await _last_epoch(source) != last_epoch:
            raise StoreError(
                f"A process started on {source.name} during the copy, so nothing was copied. "
                "Stop it, and copy again."
            )
    return counts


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
