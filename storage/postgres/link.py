"""A connection to PostgreSQL that is made on demand, and made again after it breaks."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from regrow.storage.errors import StoreError
from regrow.storage.postgres.errors import DRIVER_ERRORS, ConnectionLost, explain, spares_connection
from regrow.storage.postgres.server import Server
from regrow.storage.postgres.session import Purpose, Session

START_SECONDS = 10.0
CLOSE_SECONDS = 1.0

T = TypeVar("T")


class Link:
    def __init__(
        self,
        server: Server,
        purpose: Purpose,
        prepare: Callable[[Session], Awaitable[None]] | None = None,
    ) -> None:
        self._server = server
        self._name = server.address.name
        self._purpose = purpose
        self._prepare = prepare
        self._session: Session | None = None
        self._lock = asyncio.Lock()
        self._closed = False
        self._pid = os.getpid()
        self._stretch = 1
        self.users = 0

    @property
    def connected(self) -> bool:
        return self._session is not None and not self._session.connection.is_closed()

    async def read(
        self, seconds: float, sql: str, *values: Any, replicated: bool = False
    ) -> list[Any]:
        return await self.run(seconds, lambda on: on.read(sql, *values, replicated=replicated))

    async def write(self, seconds: float, sql: str, *values: Any) -> int:
        return await self.run(seconds, lambda on: on.write(sql, *values))

    async def run(self, seconds: float, work: Callable[[Session], Awaitable[T]]) -> T:
        """Do `work`, which must be safe to repeat."""
        may_be_stale = self.connected
        while True:
            try:
                async with self.use(seconds * self._stretch) as session:
                    result = await work(session)
            except ConnectionLost:
                if not may_be_stale:
                    raise
                may_be_stale = False  # a new connection works, or shows what is wrong
            except StoreError as error:
                # Or work that is only slow would be cut off at the same point for ever.
                if isinstance(error.__cause__, TimeoutError):
                    self._stretch *= 2
                raise
            else:
                self._stretch = 1
                return result

    @asynccontextmanager
    async def use(self, seconds: float | None) -> AsyncIterator[Session]:
        """The connection, for one user at a time. One that takes over `seconds` counts as dead."""
        if self._pid != os.getpid():
            raise StoreError("This store was opened before a fork. Open it in each process.")
        self.users += 1
        try:
            async with self._lock:
                started = False
                try:
                    session = await self._connect()
                    started = True
                    async with asyncio.timeout(seconds):
                        yield session
                except BaseException as error:
                    self._recover(error, started)
                    if isinstance(error, DRIVER_ERRORS):
                        raise explain(self._name, error) from error
                    raise
        finally:
            self.users -= 1

    def _recover(self, error: BaseException, started: bool) -> None:
        if isinstance(error, TimeoutError):
            self._server.note_silence()
        if self._session is not None:
            connection = self._session.connection
            usable = started and not connection.is_closed() and not connection.is_in_transaction()
            if not (usable and spares_connection(error)):
                self._session = None
                connection.terminate()

    async def _connect(self) -> Session:
        if not self._closed and not self.connected:
            self._session = session = Session(
                self._server, self._purpose, *await self._server.connect()
            )
            async with asyncio.timeout(START_SECONDS):
                await session.start()
                if self._prepare is not None:
                    await self._prepare(session)
        if self._closed or self._session is None:
            raise StoreError(f"The store {self._name} is not open.")
        return self._session

    async def close(self) -> None:
        self._closed = True
        session, self._session = self._session, None
        if session is None or self._pid != os.getpid():
            return
        try:
            if not self.users:
                with suppress(*DRIVER_ERRORS):
                    await session.connection.close(timeout=CLOSE_SECONDS)
        finally:
            session.connection.terminate()
