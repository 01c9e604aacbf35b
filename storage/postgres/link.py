"""A connection to PostgreSQL that is made on demand, and made again after it breaks."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias, cast

import asyncpg

from regrow.storage.errors import BatchRefused, StoreError, StoreUnavailable
from regrow.storage.postgres.address import Address
from regrow.storage.sql import quoted

Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

CONNECT_SECONDS = 10.0
CLOSE_SECONDS = 1.0

# SQLSTATE classes.
_PASSING = ("08", "25", "40", "53", "55", "57", "58")
_BAD_VALUE = ("21", "22", "23", "54")
_HARMLESS = (*_BAD_VALUE, "40", "42")  # to the connection

_ERRORS = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
    OverflowError,
    ValueError,
)


_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


def _drop_inherited_sockets() -> None:
    """Or a forked child would keep its dead parent's sessions, and their locks, alive."""
    for link in _links:
        if link.connected:
            with suppress(OSError, AttributeError), open(os.devnull, "rb") as nothing:
                # The number stays taken, since the inherited transport still refers to it.
                os.dup2(nothing.fileno(), link.descriptor, inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_sockets)


def _class_of(error: BaseException) -> str:
    return (getattr(error, "sqlstate", None) or "")[:2]


def _explain(name: str, error: Exception, *, connected: bool) -> StoreError:
    # The lines after the first may quote a whole row.
    cause = str(error).partition("\n")[0].rstrip(".")
    if isinstance(error, TimeoutError):
        return StoreUnavailable(f"The store {name} does not answer.")
    if _class_of(error) in _PASSING:
        return StoreUnavailable(f"The store {name} is unavailable: {cause}.")
    bad_value = isinstance(error, ValueError | OverflowError) and not isinstance(error, OSError)
    if bad_value or _class_of(error) in _BAD_VALUE:
        if connected:
            return BatchRefused(f"The store {name} refused a value: {cause}.")
    elif not isinstance(error, asyncpg.PostgresError):
        return StoreUnavailable(
            f"The store {name} cannot be reached: {cause}. Check its address, and that the "
            "server is running."
        )
    if connected:
        return StoreError(f"The store {name} failed: {cause}.")
    return StoreError(f"The store {name} cannot be opened: {cause}. Check its URL.")


class Link:
    def __init__(
        self,
        address: Address,
        settings: str,
        prepare: Callable[[Connection], Awaitable[None]] | None = None,
    ) -> None:
        self._address = address
        self._settings = settings
        self._prepare = prepare
        self._connection: Connection | None = None
        self._lock = asyncio.Lock()
        self._closed = False
        self._pid = os.getpid()
        self.users = 0
        _links.add(self)

    @property
    def descriptor(self) -> int:
        return int(cast(Any, self._connection)._transport.get_extra_info("socket").fileno())

    @property
    def connected(self) -> bool:
        return self._connection is not None and not self._connection.is_closed()

    @asynccontextmanager
    async def use(self, seconds: float | None) -> AsyncIterator[Connection]:
        """The connection, for one user at a time. One that takes over `seconds` counts as dead."""
        if self._pid != os.getpid():
            raise StoreError("This store was opened before a fork. Open it in each process.")
        self.users += 1
        try:
            async with self._lock:
                connected = False
                try:
                    connection = await self._connect()
                    connected = True
                    async with asyncio.timeout(seconds):
                        yield connection
                except BaseException as error:
                    self._recover(error, connected)
                    if isinstance(error, _ERRORS):
                        raise _explain(self._address.name, error, connected=connected) from error
                    raise
        finally:
            self.users -= 1

    def _recover(self, error: BaseException, connected: bool) -> None:
        connection = self._connection
        if connection is not None and (
            not connected
            or connection.is_closed()
            or connection.is_in_transaction()
            or not (_class_of(error) in _HARMLESS or isinstance(error, StoreError))
        ):
            self._connection = None
            connection.terminate()

    async def _connect(self) -> Connection:
        if self._closed:
            raise StoreError(f"The store {self._address.name} is not open.")
        if self._connection is None or self._connection.is_closed():
            async with asyncio.timeout(CONNECT_SECONDS):
                self._connection = await asyncpg.connect(
                    self._address.dsn,
                    password=self._address.password,
                    statement_cache_size=256,
                    max_cached_statement_lifetime=0,
                )
                await self._connection.execute(
                    f"SET search_path = {quoted(self._address.schema)}; SET jit = off;"
                    "SET default_transaction_isolation = 'read committed';"
                    "SELECT set_config('application_name', 'regrow', false) "
                    f"WHERE current_setting('application_name') = ''; {self._settings}"
                )
                if self._prepare is not None:
                    await self._prepare(self._connection)
            if self._closed:
                raise StoreError(f"The store {self._address.name} is not open.")
        return self._connection

    async def close(self) -> None:
        self._closed = True
        connection, self._connection = self._connection, None
        if connection is None or self._pid != os.getpid():
            return
        try:
            if not self.users:
                with suppress(*_ERRORS):
                    await connection.close(timeout=CLOSE_SECONDS)
        finally:
            connection.terminate()
