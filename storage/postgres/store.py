"""The Store protocol on PostgreSQL."""

import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from regrow.storage import tables
from regrow.storage.batch import Batch, Changes, escape
from regrow.storage.errors import BatchRefused, Fenced, StoreError
from regrow.storage.postgres import schema, statements
from regrow.storage.postgres.address import parse
from regrow.storage.postgres.link import CLOSE_SECONDS, Connection, Link
from regrow.storage.postgres.membership import Membership
from regrow.storage.sql import POSTGRES, quoted
from regrow.storage.store import Loader, Member, Notice, Snapshot, Sync
from regrow.storage.table import Key, Query, Row, Table
from regrow.storage.tables.members import MEMBERS

# How long a silent connection is trusted before another is tried.
ANSWER_SECONDS = 20.0
QUERY_SECONDS = 120.0
SLOWEST_BYTES_A_SECOND = 1 << 20
QUERY_CONNECTIONS = 2  # so that one slow listing does not hold up the inbox

# "full" leaves alone a stricter choice of the server's, such as remote_apply.
_SYNC = {
    "full": "SELECT set_config('synchronous_commit', 'on', false) "
    "WHERE current_setting('synchronous_commit') = 'off';",
    "normal": "SET synchronous_commit = off;",
}


class PostgresStore:
    polled = True

    def __init__(
        self, url: str, *, sync: Sync = "full", create: bool = True, read_only: bool = False
    ) -> None:
        self._address = parse(url)
        self.name = self._address.name
        self._sync = sync
        self._create = create
        self._read_only = read_only
        self._settings = "SET default_transaction_read_only = on;" if read_only else ""
        self._open = False
        self._make_links()

    def _make_links(self) -> None:
        address, settings = self._address, self._settings
        self._writing = Link(address, settings + statements.BY_KEY + _SYNC[self._sync])
        self._getting = Link(address, settings + statements.BY_KEY + _SYNC["full"])
        self._querying = [
            Link(address, settings + "SET plan_cache_mode = force_custom_plan")
            for _ in range(QUERY_CONNECTIONS)
        ]
        self._membership = Membership(address, settings + _SYNC["full"], self._getting)
        self._guest = uuid.uuid4().hex
        self._was_guest = False
        self._receipts = 0
        self._confirmed = 0

    async def open(self) -> None:
        if self._open:
            return
        self._make_links()
        async with self._aside() as connection:
            await schema.prepare(connection, self._address, self._create, self._read_only)
        self._open = True

    async def close(self) -> None:
        self._open = False
        async with AsyncExitStack() as stack:  # so that a cancellation skips none of them
            stack.push_async_callback(self._membership.close)
            for link in (self._writing, self._getting, *self._querying):
                stack.push_async_callback(link.close)
            if self._was_guest and self._writing.connected and not self._writing.users:
                with suppress(StoreError):
                    async with self._writing.use(CLOSE_SECONDS) as connection:
                        sql = "DELETE FROM receipts WHERE writer = $1"
                        await connection.execute(sql, self._guest)

    async def commit(self, batch: Batch) -> None:
        if self._read_only:
            raise StoreError(f"The store {self.name} was opened read-only.")
        if not batch.receipt:
            batch.receipt = self._receipts = self._receipts + 1
        try:
            await self._commit(batch, batch.changes.values())
        except BatchRefused:
            await self._commit(batch, batch.escaped())
        self._confirmed = batch.receipt

    async def _commit(self, batch: Batch, changed: Iterable[Changes]) -> None:
        epoch = self._membership.epoch
        self._was_guest |= not epoch
        fence = statements.MEMBER_FENCE if epoch else statements.GUEST_FENCE
        values = [epoch or self._guest, batch.receipt, self._confirmed]
        sql = statements.commit(self._address, fence, changed, values)
        seconds = ANSWER_SECONDS + batch.size / SLOWEST_BYTES_A_SECOND
        async with self._writing.use(seconds) as connection:
            if await connection.fetchval(sql, *values):
                return
            source = "members WHERE epoch" if epoch else "receipts WHERE writer"
            reached = await connection.fetchval(f"SELECT batch FROM {source} = $1", values[0])
        if reached is None:
            raise self._membership.fenced()
        if reached < batch.receipt:
            raise Fenced(f"The server of {self.name} has lost commits that it had confirmed.")

    async def get(self, table: Table[Row], keys: Sequence[Key]) -> list[Row | None]:
        if not keys:
            return []
        try:
            return await self._get(table, keys)
        except BatchRefused:
            return await self._get(table, [escape(key) for key in keys])

    async def _get(self, table: Table[Row], keys: Sequence[Key]) -> list[Row | None]:
        sql, values = statements.get(table, keys)
        async with self._getting.use(ANSWER_SECONDS) as connection:
            records = await connection.fetch(sql, *values)
        found = {record[: table.key]: table.make(tuple(record)) for record in records}
        return [found.get(key) for key in keys]

    async def _query(self, sql: str, values: list[Any]) -> list[Any]:
        link = min(self._querying, key=lambda link: link.users)
        async with link.use(QUERY_SECONDS) as connection:
            return await connection.fetch(sql, *values)

    async def select(self, query: Query[Row]) -> list[Row]:
        return list(map(query.table.make, await self._query(*POSTGRES.select(query))))

    async def count(self, query: Query[Any], by: Sequence[str] = ()) -> dict[Key, int]:
        return {row[:-1]: row[-1] for row in await self._query(*POSTGRES.count(query, by))}

    async def join(self, *, client: bool) -> int:
        if self._read_only:
            raise StoreError(f"The store {self.name} was opened read-only.")
        epoch = await self._membership.join(client)
        self._confirmed = 0
        return epoch

    async def enlist(self, *, if_needed: bool) -> None:
        await self._membership.enlist(if_needed)

    async def resign(self) -> None:
        await self._membership.resign()

    async def leave(self) -> None:
        await self._membership.leave()

    def valid(self) -> bool:
        return self._membership.valid()

    def listen(self, callback: Callable[[Notice], None] | None) -> None:
        self._membership.callback = callback

    async def members(self) -> list[Member]:
        return await self._membership.members()

    async def evict(self, epochs: Collection[int]) -> None:
        await self._membership.evict(epochs)

    async def claim(self, shards: Collection[int]) -> None:
        await self._membership.claim(shards)

    async def free(self, shards: Collection[int]) -> None:
        await self._membership.free(shards)

    @asynccontextmanager
    async def _aside(self) -> AsyncIterator[Connection]:
        """One more connection, for work that may take long. Closing it rolls back."""
        link = Link(self._address, self._settings + _SYNC["full"])
        try:
            async with link.use(None) as connection:
                yield connection
        finally:
            await link.close()

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Snapshot]:
        async with self._aside() as connection:
            await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1")
            yield _Transaction(connection)

    @asynccontextmanager
    async def load(self) -> AsyncIterator[Loader]:
        async with self._aside() as connection:
            await connection.execute("BEGIN")
            yield _Transaction(connection)
            await connection.execute("COMMIT")

    async def check(self) -> list[str]:
        async with self._aside() as connection:
            return await schema.check(connection, self._address)

    async def compact(self) -> bool:
        """The server's autovacuum does this."""
        return False


class _Transaction:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def select(self, query: Query[Row]) -> list[Row]:
        sql, values = POSTGRES.select(query)
        records: list[Any] = await self._connection.fetch(sql, *values)
        return list(map(query.table.make, records))

    async def serials(self) -> dict[str, int]:
        sql = "SELECT pg_sequence_last_value(pg_get_serial_sequence($1, $2))"
        return {
            name: number
            for name, column in _serial_columns().items()
            if (number := await self._connection.fetchval(sql, quoted(name), column))
        }

    async def add(self, table: Table[Row], rows: Sequence[Row]) -> None:
        records = [escape(row) for row in rows]  # SQLite's text can hold a NUL
        await self._connection.copy_records_to_table(
            table.name, records=records, columns=table.names
        )

    async def advance(self, serials: Mapping[str, int]) -> None:
        reached, sql = await self.serials(), "SELECT setval(pg_get_serial_sequence($1, $2), $3)"
        for name, column in _serial_columns().items():
            if serials.get(name, 0) > reached.get(name, 0):
                await self._connection.execute(sql, quoted(name), column, serials[name])


def _serial_columns() -> dict[str, str]:
    return {table.name: table.names[0] for table in (MEMBERS, *tables.TABLES) if table.serial}
