"""The Store protocol on SQLite, wherever its connections run."""

import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeVar

from regrow.storage.batch import Batch
from regrow.storage.errors import StoreError
from regrow.storage.sqlite.database import Database
from regrow.storage.sqlite.errors import FAILURES, explain
from regrow.storage.sqlite.presence import Presence
from regrow.storage.store import Member, StoreLoader, StoreNotice, StoreSnapshot
from regrow.storage.table import Key, Query, Row, Table, storable
from regrow.storage.tables.actors import INBOX
from regrow.storage.tables.streams import STREAM_NEWS
from regrow.storage.tables.topics import EVENTS

T = TypeVar("T")


class Runner(Protocol):
    """A connection, and the place where calls on it run, one at a time."""

    def run(self, job: Callable[[Database], T]) -> Awaitable[T]: ...
    async def end(self) -> None: ...


class SQLiteStore(ABC):
    polled = False

    def __init__(self, name: str, presence: Presence) -> None:
        self.name = name
        self._presence = presence
        self._writing: Runner | None = None
        self._reading: Runner | None = None
        self._epoch = 0  # kept after leaving, so that a late commit is fenced
        self._callback: Callable[[StoreNotice], None] | None = None

    @abstractmethod
    async def _connect(self) -> None:
        """Set `_writing` and `_reading`, which may be the same."""

    @abstractmethod
    async def _connect_reader(self) -> Runner:
        """One more connection, for a long read."""

    async def open(self) -> None:
        if self._reading is not None:
            return
        self._epoch = 0
        try:
            await self._connect()
        except BaseException as error:
            await self.close()
            if isinstance(error, FAILURES):
                raise explain(self.name, error) from error
            raise

    async def close(self) -> None:
        reading, writing = self._reading, self._writing
        self._reading = self._writing = None
        try:
            try:
                if reading is not None and reading is not writing:
                    await reading.end()
            finally:
                if writing is not None:
                    await writing.end()
        finally:
            self._presence.unregister()
            if self._epoch:
                self._presence.notify("members")

    async def _run(self, runner: Runner | None, job: Callable[[Database], T]) -> T:
        if runner is None:
            raise StoreError(f"The store {self.name} is not open.")
        try:
            return await runner.run(job)
        except FAILURES as error:
            raise explain(self.name, error) from error

    def _write(self, job: Callable[[Database], T]) -> Awaitable[T]:
        return self._run(self._writing, lambda database: database.exclusively(job))

    async def format(self) -> int:
        return await self._run(self._reading, Database.format)

    async def commit(self, batch: Batch) -> None:
        epoch = self._epoch
        await self._run(self._writing, lambda each: each.exclusively(Database.commit, batch, epoch))
        if batch.appends_to(INBOX) or batch.appends_to(EVENTS):
            self._presence.notify("mail")
        if batch.appends_to(STREAM_NEWS):
            self._presence.notify("streams")

    async def get(self, table: Table[Row], keys: Sequence[Key]) -> list[Row | None]:
        return await self._run(self._reading, lambda database: database.get(table, keys))

    async def select(self, query: Query[Row]) -> list[Row]:
        return await self._run(self._reading, lambda database: database.select(query))

    async def count(self, query: Query[Any], by: Sequence[str] = ()) -> dict[Key, int]:
        return await self._run(self._reading, lambda database: database.count(query, by))

    async def join(self, *, client: bool) -> int:
        host, former, presence = storable(socket.gethostname()), self._epoch, self._presence
        presence.unregister()
        try:
            self._epoch = await self._write(
                lambda database: database.join(host, client, former, presence.register)
            )
        except StoreError:
            presence.unregister()
            raise
        presence.notify("members")
        presence.listen(self._heard)
        return self._epoch

    async def enlist(self, *, if_needed: bool) -> None:
        epoch = self._epoch
        await self._write(lambda database: database.enlist(epoch, if_needed))
        self._presence.notify("members")

    async def resign(self) -> None:
        epoch = self._epoch
        await self._write(lambda database: database.resign(epoch))

    async def leave(self) -> None:
        epoch = self._epoch
        try:
            await self._write(lambda database: database.remove([epoch]))
        finally:
            self._presence.unregister()
            self._presence.notify("members")

    def valid(self) -> bool:
        return True

    def listen(self, callback: Callable[[StoreNotice], None] | None) -> None:
        self._callback = callback

    def _heard(self, notice: StoreNotice) -> None:
        if self._callback is not None:
            self._callback(notice)

    async def members(self) -> list[Member]:
        return await self._run(
            self._reading, lambda database: database.members(self._presence.alive)
        )

    async def evict(self, epochs: Collection[int]) -> None:
        await self._write(lambda database: database.remove(epochs))
        self._presence.notify("members")
        for epoch in epochs:
            self._presence.forget(epoch)

    async def claim(self, shards: Collection[int]) -> None:
        epoch = self._epoch
        await self._write(lambda database: database.claim(shards, epoch))

    async def free(self, shards: Collection[int]) -> None:
        epoch = self._epoch
        await self._write(lambda database: database.free(shards, epoch))
        self._presence.notify("members")

    @asynccontextmanager
    async def _long_read(self) -> AsyncIterator[Runner]:
        try:
            runner = await self._connect_reader()
        except FAILURES as error:
            raise explain(self.name, error) from error
        try:
            yield runner
        finally:
            await runner.end()

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[StoreSnapshot]:
        async with self._long_read() as runner:
            await self._run(runner, Database.begin_reading)
            yield _SQLiteTransaction(self, runner)

    @asynccontextmanager
    async def load(self) -> AsyncIterator[StoreLoader]:
        try:
            await self._write(Database.begin)
            yield _SQLiteTransaction(self, self._writing)
            await self._write(Database.finish)
        finally:
            await self._run(self._writing, Database.abandon)

    async def check(self) -> list[str]:
        async with self._long_read() as runner:
            return await self._run(runner, Database.check)

    async def compact(self) -> bool:
        return await self._write(Database.compact)


class _SQLiteTransaction:
    def __init__(self, store: SQLiteStore, runner: Runner | None) -> None:
        self._run = store._run
        self._runner = runner

    async def select(self, query: Query[Row]) -> list[Row]:
        return await self._run(self._runner, lambda database: database.select(query))

    async def serials(self) -> dict[str, int]:
        return await self._run(self._runner, Database.serials)

    async def add(self, table: Table[Row], rows: Sequence[Row]) -> None:
        await self._run(self._runner, lambda database: database.add(table, rows))

    async def advance(self, serials: Mapping[str, int]) -> None:
        await self._run(self._runner, lambda database: database.advance(serials))
