"""SQLite stores whose connections run on aiosqlite's threads."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import aiosqlite

from regrow.storage.errors import StoreError
from regrow.storage.patience import PATIENCE_SECONDS
from regrow.storage.sqlite.connecting import open_for_reading, open_for_writing, open_in_memory
from regrow.storage.sqlite.database import Database
from regrow.storage.sqlite.errors import code_of
from regrow.storage.sqlite.presence import FilePresence, SharedPresence
from regrow.storage.sqlite.store import Runner, SQLiteStore
from regrow.storage.store import Sync

T = TypeVar("T")


class _Thread(aiosqlite.Connection):
    """Runs a whole transaction in one hop, so that a cancellation cannot cut it in half."""

    _pid: int

    @classmethod
    async def start(cls, connect: Callable[[], Database]) -> Self:
        made: list[Database] = []

        def connect_and_keep() -> Any:
            made.append(connect())
            return made[0]

        self = cls(connect_and_keep, iter_chunk_size=64)
        self._pid = os.getpid()
        self._thread.name = "regrow-store"
        self._thread.daemon = True  # a store that is never closed must not hold up the exit
        try:
            await self
        except (Exception, asyncio.CancelledError):
            self._thread.join()  # after one try at connecting, at the most
            for database in made:  # aiosqlite forgets one that arrives after a cancel
                database.close()
            raise
        return self

    def run(self, job: Callable[[Database], T]) -> Awaitable[T]:
        if self._pid != os.getpid():
            raise StoreError("This store was opened before a fork. Open it in each process.")
        return cast(Awaitable[T], cast(Any, self)._execute(job, self._conn))

    async def end(self) -> None:
        if self._pid == os.getpid():
            await self.close()
            self._thread.join()


class FileStore(SQLiteStore):
    """Reads have a connection of their own, so they wait for neither a lock nor an fsync."""

    polled = True

    def __init__(
        self, path: str, *, sync: Sync = "full", create: bool = True, read_only: bool = False
    ) -> None:
        # Resolved, so that every spelling of the path finds the same locks.
        self.path = Path(os.path.realpath(path))
        super().__init__(path, FilePresence(self.path))
        self._sync = sync
        self._create = create
        self._read_only = read_only

    async def _connect(self) -> None:
        if self._read_only:
            self._writing = self._reading = await self._connect_aside()
            return
        connect = partial(
            open_for_writing, self.path, self.name, sync=self._sync, create=self._create
        )
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._writing is None:
            try:
                self._writing = await _Thread.start(connect)
            except sqlite3.OperationalError as error:  # another process may be migrating it
                if code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
        self._reading = await self._connect_aside()

    async def _connect_aside(self) -> Runner:
        return await _Thread.start(lambda: open_for_reading(self.path, self.name))


class MemoryStore(SQLiteStore):
    """Lasts until it is closed."""

    def __init__(self) -> None:
        super().__init__(":memory:", SharedPresence({}))

    async def _connect(self) -> None:
        self._writing = self._reading = await _Thread.start(lambda: open_in_memory(self.name))

    async def _connect_aside(self) -> Runner:
        copy = await self._run(self._writing, lambda original: open_in_memory(self.name, original))
        return await _Thread.start(lambda: copy)
