"""SQLite stores whose connections run on aiosqlite's threads."""

import sqlite3
import threading
import time
from contextlib import suppress
from functools import partial
from os.path import realpath
from pathlib import Path

from regrow.storage.errors import StoreError, StoreUnavailable
from regrow.storage.retry import TIMEOUT_SECONDS, log
from regrow.storage.sqlite import locks
from regrow.storage.sqlite.connecting import (
    open_backup,
    open_for_reading,
    open_for_writing,
    open_in_memory,
)
from regrow.storage.sqlite.database import Database
from regrow.storage.sqlite.errors import code_of
from regrow.storage.sqlite.files import network_file_system
from regrow.storage.sqlite.presence import FilePresence, SharedPresence
from regrow.storage.sqlite.store import Runner, SQLiteStore
from regrow.storage.sqlite.thread import ConnectionThread
from regrow.storage.store import Member, Sync


class FileStore(SQLiteStore):
    """Reads have a connection of their own, so they wait for neither a lock nor an fsync."""

    polled = True

    def __init__(
        self, path: str, *, sync: Sync = "full", create: bool = True, read_only: bool = False
    ) -> None:
        # Resolved, so that every spelling of the path finds the same locks.
        self.path = Path(realpath(path))
        super().__init__(path, FilePresence(self.path))
        self._sync = sync
        self._create = create
        self._read_only = read_only

    async def _connect(self) -> None:
        if self._read_only:
            connect = partial(open_for_reading, self.path, self.name, read_only=True)
            self._writing = self._reading = await ConnectionThread(connect).start()
        else:
            self._writing = await self._connect_writer()
            self._reading = await self._connect_reader()
        if self._create:
            self._warn_of_risks()

    def _warn_of_risks(self) -> None:
        if kind := network_file_system(self.path):
            log.warning(
                "The store %s is on a network file system (%s), where SQLite's locks and log do "
                "not work between hosts. Move it to a local disk, or use PostgreSQL.",
                self.name,
                kind,
            )
        if self.path.stat().st_nlink > 1:
            log.warning(
                "The store %s has another name, a hard link. Open it under one name only: SQLite "
                "keeps a log for each, and under the other it may miss commits or be damaged.",
                self.name,
            )

    async def _connect_writer(self) -> ConnectionThread:
        cancelled = threading.Event()
        connect = partial(
            open_for_writing,
            self.path,
            self.name,
            sync=self._sync,
            create=self._create,
            cancelled=cancelled.is_set,
        )
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                return await ConnectionThread(connect).start(cancelled.set)
            except sqlite3.OperationalError as error:  # another process may be upgrading it
                if code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise

    async def _connect_reader(self) -> Runner:
        connect = partial(open_for_reading, self.path, self.name, read_only=self._read_only)
        return await ConnectionThread(connect).start()

    async def members(self) -> list[Member]:
        # Members poll, so an idle one too finds that its files are gone, and saves what it can.
        try:
            await self._run(self._reading, Database.require_in_place)
        except StoreUnavailable:
            await self._write(Database.require_in_place)
        return await super().members()

    async def join(self, *, client: bool) -> int:
        epoch = await super().join(client=client)
        if not locks.HAS_WRITE_LOCK and _has_reset_bug(sqlite3.sqlite_version_info):
            with suppress(StoreError):
                if sum(member.liveness == "alive" for member in await self.members()) > 1:
                    log.warning(
                        "Several processes write to the store %s, and SQLite %s can then damage "
                        "it, though rarely. Use a Python with SQLite 3.51.3 or later.",
                        self.name,
                        sqlite3.sqlite_version,
                    )
        return epoch


def _has_reset_bug(version: tuple[int, int, int]) -> bool:
    return version < {44: (3, 44, 6), 50: (3, 50, 7)}.get(version[1], (3, 51, 3))


class BackupStore(SQLiteStore):
    """A new file of the given format, which is only loaded and closed."""

    def __init__(self, path: Path, name: str, number: int) -> None:
        super().__init__(name, SharedPresence({}))
        self._open = partial(open_backup, path.absolute(), name, number)

    async def _connect(self) -> None:
        self._writing = self._reading = await ConnectionThread(self._open).start()

    async def _connect_reader(self) -> Runner:
        raise StoreError(f"The backup {self.name} cannot be read while it is written.")


class MemoryStore(SQLiteStore):
    """Lasts until it is closed."""

    def __init__(self) -> None:
        super().__init__(":memory:", SharedPresence({}))

    async def _connect(self) -> None:
        connect = partial(open_in_memory, self.name)
        self._writing = self._reading = await ConnectionThread(connect).start()

    async def _connect_reader(self) -> Runner:
        copy = await self._run(self._writing, lambda original: open_in_memory(self.name, original))
        return await ConnectionThread(lambda: copy).start()
