"""Running statements under regrow's settings, on a session of our own or on borrowed ones.

Behind a transaction pooler, the session passes to another client after each transaction. So there
the settings are local to each transaction, and no statement has a name.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import asyncpg

from regrow.storage.errors import StoreUnavailable
from regrow.storage.postgres.literals import inline
from regrow.storage.postgres.server import Server
from regrow.storage.postgres.sockets import Connection
from regrow.storage.sql import quoted
from regrow.storage.store import Sync

# Shorter than a caller waits for an answer. A backend that waits for a lock does not notice that
# its client has given up, so without this each retry would take one more connection.
LOCK_SECONDS = 10
# For a process that is paused inside a transaction, and so holds a pooler's connection.
IDLE_SECONDS = 20

# The least that writes to the log. Its commit waits until the standbys have all that came before.
_FRESH_WRITE = "SELECT FROM regrow_format FOR KEY SHARE"


class Purpose(NamedTuple):
    """What a connection is for."""

    planner: Sequence[str] = ()
    sync: Sync = "full"
    lengthy: bool = False  # it may wait for locks, and for its client, without limit


class Session:
    def __init__(self, server: Server, purpose: Purpose, connection: Connection, pooled: bool):
        self.connection = connection
        self.pooled = pooled
        self._server = server
        self._unreplicated = False
        self._settings = self._render(purpose)
        connection.add_log_listener(self._heard)

    def _render(self, purpose: Purpose) -> str:
        # A server's time limits suit its applications' queries. A batch cannot be made smaller.
        settings = [
            "statement_timeout = 0",
            f"lock_timeout = '{0 if purpose.lengthy else LOCK_SECONDS}s'",
            f"idle_in_transaction_session_timeout = '{0 if purpose.lengthy else IDLE_SECONDS}s'",
            # Unless listed, temporary tables come first, and a borrowed session may have some.
            f"search_path = {quoted(self._server.address.schema)}, pg_temp",
            "array_nulls = on",
            "jit = off",
            "client_min_messages = warning",
            *purpose.planner,
        ]
        version = self.connection.get_server_version().major
        if version >= 17:
            settings.append("transaction_timeout = 0")
        if version >= 14 and not self.pooled:
            settings.append("idle_session_timeout = 0")
        if purpose.sync == "normal":
            settings.append("synchronous_commit = off")
        sql = "".join(f"SET {'LOCAL ' * self.pooled}{setting};" for setting in settings)
        if purpose.sync == "full":  # leaves alone any other choice, such as remote_apply
            sql += (
                f"SELECT set_config('synchronous_commit', 'on', {self.pooled}) "
                "WHERE current_setting('synchronous_commit') = 'off';"
            )
        return sql

    def _mode(self, isolation: str = "READ COMMITTED") -> str:
        return f"ISOLATION LEVEL {isolation}{' READ ONLY' * self._server.read_only}"

    async def start(self) -> None:
        if not self.pooled:
            await self.connection.execute(
                f"{self._settings} SET SESSION CHARACTERISTICS AS TRANSACTION {self._mode()}"
            )
            await self.connection.execute(
                "SELECT set_config('application_name', $1, false) "
                "WHERE current_setting('application_name') = ''",
                self._server.address.options.application,
            )

    async def write(self, sql: str, *values: Any) -> int:
        """Run `sql` in one round trip, and return how many rows its last statement dealt with.

        Outside `transaction()` it commits, so no lock is held while the server waits for us.
        """
        if not self.pooled:
            return await self._execute(sql, *values)
        sql = inline(sql, values) if values else sql
        if self.connection.is_in_transaction():
            return await self._execute(sql)
        try:
            return await self._execute(f"SET TRANSACTION {self._mode()}; {self._settings} {sql}")
        except asyncpg.QueryCanceledError:
            # The server reads all of the text under its own time limit, before it runs our SET.
            async with self.transaction():
                return await self._execute(sql)

    async def _execute(self, sql: str, *values: Any) -> int:
        self._unreplicated = False
        count = (await self.connection.execute(sql, *values)).rpartition(" ")[2]
        if self._unreplicated:
            raise StoreUnavailable(
                f"The store {self._server.address.name} was told to stop waiting for its "
                "synchronous standby, which may lack the last commit."
            )
        return int(count) if count.isdigit() else 0

    async def read(self, sql: str, *values: Any, replicated: bool = False) -> list[Any]:
        """The rows that `sql` gives. If `replicated`, only once the standbys have them too."""
        if self.pooled and not self.connection.is_in_transaction():
            async with self.transaction():
                return await self.read(sql, *values, replicated=replicated)
        rows = await self.connection.fetch(sql, *values)
        if replicated and rows:
            await self.write(_FRESH_WRITE)
        return rows

    async def value(self, sql: str, *values: Any) -> Any:
        rows = await self.read(sql, *values)
        return rows[0][0] if rows else None

    @asynccontextmanager
    async def transaction(self, isolation: str = "READ COMMITTED") -> AsyncIterator[None]:
        """After an error it is still open, and the link rolls it back by closing the connection."""
        settings = self._settings if self.pooled else ""
        await self.connection.execute(f"BEGIN {self._mode(isolation)}; {settings} SELECT")
        yield
        # When asyncpg looks up an array's type, it turns jit off for the whole session.
        await self.write("RESET jit; COMMIT" if self.pooled else "COMMIT")

    def _heard(self, connection: Any, message: Any) -> None:
        # If the wait for a standby is cancelled, the server warns, and then reports success.
        if message.server_source_function == "SyncRepWaitForLSN":
            self._unreplicated = True
