"""A shop with a table of its own, on any engine. Run as a program, it can kill itself."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager
from contextvars import ContextVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from regrow import Backoff, Retry, Runtime, Signal, workflow
from regrow.sqlalchemy import Database

QUICK = Retry(attempts=20, backoff=Backoff(first=0.005, limit=0.05))
note = Signal[int]("note")
request_id = ContextVar("request_id", default="-")
metadata = sa.MetaData()
# No key, so that a second write shows as a second row.
ledger = sa.Table("ledger", metadata, sa.Column("entry", sa.String(600)))


def make_engine(url, **options):
    driver, _, rest = url.partition("://")
    if driver.startswith("postgresql"):
        rest, _, schema = rest.rpartition("schema=")
        path = {"options": f"-csearch_path={schema}"}
        settings = {"server_settings": {"search_path": schema}}
        options["connect_args"] = settings if "asyncpg" in driver else path
        rest = rest[:-1]
    is_async = driver.endswith(("aiosqlite", "asyncpg", "_async"))
    return (create_async_engine if is_async else sa.create_engine)(f"{driver}://{rest}", **options)


def write(session, entry):
    session.execute(ledger.insert().values(entry=entry))


class Shop:
    def __init__(self, url, name="database", **options):
        self.engine = make_engine(url, **options)
        self.is_async = isinstance(self.engine, AsyncEngine)
        self.sync_engine = self.engine.sync_engine if self.is_async else self.engine
        self.database = Database(self.engine, name)
        self.on_booking = lambda session: None

        def book(session, entry: str) -> str:
            write(session, entry)
            self.on_booking(session)
            return entry.upper()

        self.book = booking = self.step(book, retry=QUICK)

        @workflow
        async def order(flow, id: str, notes: int = 0) -> tuple[str, list[int], str]:
            booked = await booking(f"booked {id}")
            return booked, [await flow.wait(note) for _ in range(notes)], request_id.get()

        self.order = order

    def step(self, function, **options):
        """A step of a function that is written for a sync session."""
        if not self.is_async:
            return self.database.step(function, **options)

        async def awaited(session, entry: str) -> str:
            return await session.run_sync(function, entry)

        return self.database.step(awaited, name=function.__name__, **options)

    def runtime(self, store, *workflows, **options):
        workflows = [self.order, *workflows]
        return Runtime(
            self.database, store=store, workflows=workflows, carry=[request_id], **options
        )

    async def transaction(self, work):
        """Commit `work(session)`, which is given a sync session."""
        if self.is_async:
            async with AsyncSession(self.engine) as session, session.begin():
                return await session.run_sync(work)

        def blocking():
            with Session(self.engine) as session, session.begin():
                return work(session)

        return await asyncio.to_thread(blocking)

    async def place(self, run, notes=()):
        def work(session):
            write(session, f"placed {run.id}")
            self.database.start(session, run, run.id, len(notes))
            for value in notes:
                self.database.signal(session, run, note, value)

        await self.transaction(work)

    async def column(self, sql):
        return await self.transaction(lambda session: list(session.scalars(sa.text(sql))))

    async def entries(self):
        return sorted(await self.column("SELECT entry FROM ledger"))

    async def receipts(self):
        return await self.column("SELECT root FROM regrow_receipts ORDER BY root")

    async def outbox_is_empty(self):
        return not await self.column("SELECT id FROM regrow_outbox")

    @asynccontextmanager
    async def opened(self):
        await self.transaction(lambda session: metadata.create_all(session.connection()))
        try:
            yield self
        finally:
            await self.engine.dispose() if self.is_async else self.engine.dispose()


def die_at(point, shop):
    """`point` is "before" or "after", and then which commit of the application's database."""
    side, which = point.split()
    statement = {
        "order": "INSERT INTO regrow_outbox",
        "outbox": "DELETE FROM regrow_outbox",
        "step": "UPDATE regrow_receipts",
        "read": "SELECT regrow_outbox",  # the store's commit of the commands comes next
    }[which]
    dialect, marked = shop.sync_engine.dialect, set()
    commit = dialect.do_commit

    @sa.event.listens_for(shop.sync_engine, "before_cursor_execute")
    def mark(connection, cursor, sql, *_):
        shop.placing = shop.placing or sql.startswith("INSERT INTO regrow_outbox")
        if sql.startswith(statement) and shop.placing:
            marked.add(id(connection.connection))

    def do_commit(connection):
        if id(connection) not in marked:
            return commit(connection)
        if side == "after":
            commit(connection)
        os.kill(os.getpid(), signal.SIGKILL)

    shop.placing, dialect.do_commit = False, do_commit


async def main(url, store, point):
    async with Shop(url).opened() as shop, shop.runtime(store) as runtime:
        die_at(point, shop)
        await shop.place(runtime.run(shop.order, "o-1"), [1, 2, 3])
        await asyncio.sleep(60)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
