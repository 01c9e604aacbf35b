"""The Store protocol on PostgreSQL."""

import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from regrow.storage import tables
from regrow.storage.batch import Batch, Changes, escape
from regrow.storage.errors import BatchRefused, Fenced, StoreError, StoreUnavailable
from regrow.storage.postgres import schema, statements
from regrow.storage.postgres.address import parse
from regrow.storage.postgres.errors import ConnectionLost
from regrow.storage.postgres.link import CLOSE_SECONDS, Link
from regrow.storage.postgres.membership import Membership
from regrow.storage.postgres.server import Server
from regrow.storage.postgres.session import Purpose, Session
from regrow.storage.sql import POSTGRES, quoted
from regrow.storage.store import Member, StoreLoader, StoreNotice, StoreSnapshot, Sync
from regrow.storage.table import Key, Query, Row, Table
from regrow.storage.tables.actors import INBOX
from regrow.storage.tables.members import MEMBERS
from regrow.storage.tables.runs import RUNS
from regrow.storage.tables.streams import STREAM_ITEMS
from regrow.storage.tables.topics import EVENTS

# How long a silent connection is trusted before another is tried.
ANSWER_SECONDS = 20.0
QUERY_SECONDS = 120.0
SLOWEST_BYTES_A_SECOND = 1 << 20
QUERY_CONNECTIONS = 2  # so that one slow listing does not hold up the inbox

# Replies, results and events reach a member from other processes through these. A commit whose wait
# for the standbys was cut short can be read at once, and must not be passed on until they have it.
_SHARED = (INBOX.name, RUNS.name, EVENTS.name, STREAM_ITEMS.name)
_LISTED = f"SELECT FROM members WHERE {statements.OWN_ROW}"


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
        self._open = False
        self._make_links()

    def _make_links(self) -> None:
        self._server = server = Server(self._address, read_only=self._read_only)
        self._writing = Link(server, Purpose(statements.BY_KEY, self._sync))
        self._getting = Link(server, Purpose(statements.BY_KEY))
        self._querying = [
            Link(server, Purpose(["plan_cache_mode = force_custom_plan"]))
            for _ in range(QUERY_CONNECTIONS)
        ]
        self._membership = Membership(server, self._getting)
        self._guest = uuid.uuid4().hex
        self._was_guest = False
        self._receipts = 0
        self._confirmed = 0

    async def open(self) -> None:
        if self._open:
            return
        self._make_links()
        try:
            async with self._aside() as session:
                await schema.prepare(session, self._address, self._create, self._read_only)
        except ConnectionLost as error:
            if not self._server.pooled:
                raise
            # asyncpg 0.30 does not pass on the reason that the pooler gives.
            raise StoreUnavailable(
                f"{error} A pooler in statement mode closes it too. Use transaction mode."
            ) from error
        self._open = True

    async def format(self) -> int:
        return await self._getting.run(
            ANSWER_SECONDS, lambda on: schema.read_format(on, self._address)
        )

    async def close(self) -> None:
        self._open = False
        async with AsyncExitStack() as stack:  # so that a cancellation skips none of them
            stack.push_async_callback(self._membership.close)
            for link in (self._writing, self._getting, *self._querying):
                stack.push_async_callback(link.close)
            if self._was_guest and self._writing.connected and not self._writing.users:
                with suppress(StoreError):
                    async with self._writing.use(CLOSE_SECONDS) as session:
                        await session.write("DELETE FROM receipts WHERE writer = $1", self._guest)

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
        if self._server.pooled and (batch.appends_to(INBOX) or batch.appends_to(EVENTS)):
            self._membership.notices.expect_mail()

    async def _commit(self, batch: Batch, changed: Iterable[Changes]) -> None:
        epoch = self._membership.epoch
        self._was_guest |= not epoch
        fence = statements.MEMBER_FENCE if epoch else statements.GUEST_FENCE
        writer = self._membership.identity if epoch else (self._guest,)
        receipt = (*writer, batch.receipt)
        values = [*receipt, self._confirmed]
        sql = statements.commit(self._address, fence, changed, values)
        repeat = statements.MEMBER_REPEAT if epoch else statements.GUEST_REPEAT

        async def apply(session: Session) -> None:
            if await session.write(sql, *values) or await session.write(repeat, *receipt):
                return
            if epoch and not await session.read(_LISTED, *writer):
                raise self._membership.fenced()
            raise Fenced(f"The server of {self.name} has lost commits that it had confirmed.")

        await self._writing.run(ANSWER_SECONDS + batch.size / SLOWEST_BYTES_A_SECOND, apply)

    async def get(self, table: Table[Row], keys: Sequence[Key]) -> list[Row | None]:
        if not keys:
            return []
        try:
            return await self._get(table, keys)
        except BatchRefused:
            return await self._get(table, [escape(key) for key in keys])

    async def _get(self, table: Table[Row], keys: Sequence[Key]) -> list[Row | None]:
        sql, values = statements.get(table, keys)
        records = await self._read(self._getting, ANSWER_SECONDS, table, sql, values)
        found = {record[: table.key]: table.make(tuple(record)) for record in records}
        return [found.get(key) for key in keys]

    async def _read(
        self, link: Link, seconds: float, table: Table[Any], sql: str, values: list[Any]
    ) -> list[Any]:
        member = self._membership
        replicated = member.standbys and member.epoch > 0 and self._sync == "full"
        return await link.read(
            seconds, sql, *values, replicated=replicated and table.name in _SHARED
        )

    def _least_busy(self) -> Link:
        return min(self._querying, key=lambda link: link.users)

    async def select(self, query: Query[Row]) -> list[Row]:
        table = query.table
        records = await self._read(
            self._least_busy(), QUERY_SECONDS, table, *POSTGRES.select(query)
        )
        return list(map(table.make, records))

    async def count(self, query: Query[Any], by: Sequence[str] = ()) -> dict[Key, int]:
        sql, values = POSTGRES.count(query, by)
        rows = await self._least_busy().read(QUERY_SECONDS, sql, *values)
        return {row[:-1]: row[-1] for row in rows}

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

    def listen(self, callback: Callable[[StoreNotice], None] | None) -> None:
        self._membership.notices.callback = callback

    async def members(self) -> list[Member]:
        return await self._membership.members()

    async def evict(self, epochs: Collection[int]) -> None:
        await self._membership.evict(epochs)

    async def claim(self, shards: Collection[int]) -> None:
        await self._membership.claim(shards)

    async def free(self, shards: Collection[int]) -> None:
        await self._membership.free(shards)

    @asynccontextmanager
    async def _aside(self) -> AsyncIterator[Session]:
        """One more connection, for work that may take long. Closing it rolls back."""
        link = Link(self._server, Purpose(lengthy=True))
        try:
            async with link.use(None) as session:
                yield session
        finally:
            await link.close()

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[StoreSnapshot]:
        async with self._aside() as session, session.transaction("REPEATABLE READ"):
            yield _Transaction(session)

    @asynccontextmanager
    async def load(self) -> AsyncIterator[StoreLoader]:
        async with self._aside() as session, session.transaction():
            yield _Transaction(session)

    async def check(self) -> list[str]:
        async with self._aside() as session:
            return await schema.check(session, self._address)

    async def compact(self) -> bool:
        """The server's autovacuum does this."""
        return False


class _Transaction:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def select(self, query: Query[Row]) -> list[Row]:
        sql, values = POSTGRES.select(query)
        return list(map(query.table.make, await self._session.read(sql, *values)))

    async def serials(self) -> dict[str, int]:
        # A store of an earlier format may lack a table.
        sql = "SELECT pg_sequence_last_value(pg_get_serial_sequence(to_regclass($1)::text, $2))"
        return {
            name: number
            for name, column in _serial_columns().items()
            if (number := await self._session.value(sql, quoted(name), column))
        }

    async def add(self, table: Table[Row], rows: Sequence[Row]) -> None:
        records = [escape(row) for row in rows]  # SQLite's text can hold a NUL
        if records:
            sql, values = statements.insert(table, records)
            await self._session.write(sql, *values)

    async def advance(self, serials: Mapping[str, int]) -> None:
        reached, sql = await self.serials(), "SELECT setval(pg_get_serial_sequence($1, $2), $3)"
        for name, column in _serial_columns().items():
            if serials.get(name, 0) > reached.get(name, 0):
                await self._session.write(sql, quoted(name), column, serials[name])


def _serial_columns() -> dict[str, str]:
    return {table.name: table.names[0] for table in (MEMBERS, *tables.TABLES) if table.serial}
