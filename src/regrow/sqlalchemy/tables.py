"""The two tables, and every statement on them."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.orm import registry

from regrow import DefinitionError
from regrow.transactional import Command, StepReceipt

_T = TypeVar("_T")

_BLOB = sa.LargeBinary().with_variant(sa.LargeBinary(2**25), "mysql", "mariadb")

METADATA = sa.MetaData()
OUTBOX = sa.Table(
    "regrow_outbox",
    METADATA,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
    # Rows are deleted by this, since SQLite gives a deleted row's number to the next.
    sa.Column("id", sa.String(32), nullable=False, index=True),
    sa.Column("name", sa.String(255), nullable=False),
    sa.Column("run", sa.Unicode(1024), nullable=False),
    sa.Column("data", _BLOB, nullable=False),
    sa.Index("ix_regrow_outbox_run", "run", mysql_length=255),
)
RECEIPTS = sa.Table(
    "regrow_receipts",
    METADATA,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("name", sa.String(255), nullable=False),
    sa.Column("root", sa.Unicode(512), nullable=False, index=True),
    sa.Column("call", sa.Unicode(1100), nullable=False),
    sa.Column("result", _BLOB),
)


class OutboxRow:
    """Only an object can be added to an `AsyncSession` without an `await`."""

    def __init__(self, name: str, command: Command) -> None:
        self.name, self.id, self.run, self.data = name, command.id, command.run, command.data


def mapped_outbox_row() -> type[OutboxRow]:
    """A class for one `Database`, since a session chooses a row's database by its class."""
    mapped = type("OutboxRow", (OutboxRow,), {})
    registry(metadata=METADATA).map_imperatively(mapped, OUTBOX)
    return mapped


class SqlTables:
    """The rows of one `Database`, which are those with its name."""

    def __init__(self, engine: AsyncEngine | sa.Engine, name: str) -> None:
        self._engine = engine
        self._name = name

    async def create(self) -> None:
        try:
            await self._run(_check_transactions)
        except DefinitionError:
            raise
        except Exception as error:  # each driver has errors of its own for a failed connection
            if self._engine.dialect.name == "sqlite":  # which has no server to wait for
                raise
            raise ConnectionError(f"connecting raised {type(error).__name__}") from error
        for _ in METADATA.tables:  # it may lose the race for each to another process
            with suppress(DBAPIError):
                return await self._run(METADATA.create_all)
        await self._run(METADATA.create_all)

    async def commands(self, run: str | None, limit: int) -> Sequence[Command]:
        query = sa.select(OUTBOX.c.id, OUTBOX.c.run, OUTBOX.c.data).order_by(OUTBOX.c.number)
        query = query.where(OUTBOX.c.name == self._name).limit(limit)
        rows = await self._read(query if run is None else query.where(OUTBOX.c.run == run))
        return [Command(*row) for row in rows]

    async def delete_commands(self, ids: Collection[str]) -> None:
        await self._delete(OUTBOX, ids)

    async def receipts(self, after: str, limit: int) -> Mapping[str, str]:
        query = self._keys().where(RECEIPTS.c.id > after).order_by(RECEIPTS.c.id).limit(limit)
        return dict(await self._read(query))

    async def receipts_of(self, roots: Collection[str]) -> Mapping[str, str]:
        return dict(await self._read(self._keys().where(RECEIPTS.c.root.in_(roots))))

    async def delete_receipts(self, ids: Collection[str]) -> None:
        await self._delete(RECEIPTS, ids)

    def begin(self, connection: sa.Connection) -> None:
        """SQLite's drivers begin only at a write, and without that a savepoint's end commits."""
        connection.begin()
        driver: Any = connection.connection.driver_connection
        if connection.dialect.name == "sqlite" and not driver.in_transaction:
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    def claim(self, connection: sa.Connection, receipt: StepReceipt) -> bytes | None:
        """The result that an earlier attempt committed. Otherwise the transaction has the row.

        It comes before the step's own work, so an attempt that overlaps waits here for the first.
        """
        row = {"id": receipt.id, "name": self._name, "root": receipt.root, "call": receipt.key}
        try:
            connection.execute(RECEIPTS.insert(), row)
        except IntegrityError:
            connection.rollback()
            query = sa.select(RECEIPTS.c.result).where(RECEIPTS.c.id == receipt.id)
            result: bytes = connection.execute(query).scalar_one()
            return result
        return None

    def complete(self, connection: sa.Connection, receipt: StepReceipt, result: bytes) -> None:
        connection.execute(RECEIPTS.update().where(RECEIPTS.c.id == receipt.id), {"result": result})

    def _keys(self) -> Any:
        return sa.select(RECEIPTS.c.id, RECEIPTS.c.call).where(RECEIPTS.c.name == self._name)

    async def _read(self, query: Any) -> list[Any]:
        return await self._run(lambda connection: [*map(tuple, connection.execute(query))])

    async def _delete(self, table: sa.Table, ids: Collection[str]) -> None:
        statement = table.delete().where(table.c.id.in_(ids))
        await self._run(lambda connection: connection.execute(statement).close())

    async def _run(self, work: Callable[[sa.Connection], _T]) -> _T:
        try:
            return await self._transaction(work)
        except DBAPIError as error:
            if not error.connection_invalidated:  # as the pool's are once the server has restarted
                raise
        return await self._transaction(work)

    async def _transaction(self, work: Callable[[sa.Connection], _T]) -> _T:
        engine = self._engine
        if isinstance(engine, AsyncEngine):
            async with engine.begin() as connection:
                return await connection.run_sync(work)

        def blocking() -> _T:
            with engine.begin() as connection:
                return work(connection)

        # Not the loop's own threads, which may all be taken by callers that wait for this.
        thread = ThreadPoolExecutor(1, "regrow-database")
        done = asyncio.get_running_loop().run_in_executor(thread, blocking)
        thread.shutdown(wait=False)
        return await done


def _check_transactions(connection: sa.Connection) -> None:
    driver = connection.connection.dbapi_connection
    # A SQLite driver in that mode is SQLAlchemy's recipe for sending BEGIN by hand.
    by_hand = connection.dialect.name == "sqlite" and bool(connection.dispatch.begin)
    with suppress(NotImplementedError):
        if driver and connection.dialect.detect_autocommit_setting(driver) and not by_hand:
            raise DefinitionError(
                "A Database needs transactions, and its engine is in AUTOCOMMIT mode."
                " Give it an engine with another isolation_level."
            )
