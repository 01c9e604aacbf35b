"""Starts, signals and steps that commit with the application's own database. Promises 1 and 3."""

import asyncio
import itertools
import random
import tempfile
from contextlib import contextmanager, suppress
from functools import partial

from sqlalchemy import create_engine, event, text
from sqlalchemy.orm import Session

from regrow import Flow, Rejected, Runtime, Signal, workflow
from regrow.sqlalchemy import Database
from tests.simulation.harness import (
    RETRY,
    audit,
    chance,
    dawdle,
    insist,
    legal_transitions,
    no_internal_errors,
    serve,
    some_scheduling,
    within,
)
from tests.simulation.topics import Desk

part = Signal[int]("part")


def write(session, entry):
    session.execute(text("INSERT INTO entries VALUES (:entry)"), {"entry": entry})


class Shop:
    def __init__(self, engine):
        self.engine, self.database, tried = engine, Database(engine), set()
        with engine.begin() as connection:
            connection.execute(text("CREATE TABLE entries (entry TEXT)"))

        @self.database.step(retry=RETRY)
        def book(session: Session, entry: str, manner: str) -> int:
            write(session, entry)
            if manner == "reject":
                raise Rejected(entry)
            if manner == "flaky" and entry not in tried:
                tried.add(entry)
                raise OSError(entry)
            return session.scalar(text("SELECT max(rowid) FROM entries"))

        @workflow
        async def order(flow: Flow, id: str, manners: list[str]) -> list[int]:
            rows = []
            for manner in manners:
                entry = f"{id} booked {await flow.wait(part)}"
                with suppress(Rejected):
                    rows.append(await book(entry, manner))
            return rows

        self.order = order

    def select(self, query):
        with self.engine.connect() as connection:
            return connection.execute(text(query)).all()


class Order:
    """Its start and each of its signals is a transaction, which may first be rolled back."""

    def __init__(self, id, shop):
        self.id, self.shop, self.done = id, shop, 0
        self.manners = random.choices(("well", "well", "flaky", "reject"), k=random.randint(1, 3))

    async def go_on(self, runtime):
        run, database = runtime.run(self.shop.order, self.id), self.shop.database
        if self.done <= len(self.manners):
            for commits in [False] * chance(0.2) + [True]:
                with Session(self.shop.engine) as session:
                    if self.done:
                        database.signal(session, run, part, self.done if commits else -1)
                    else:
                        database.start(session, run, self.id, self.manners if commits else [])
                    session.commit() if commits else session.flush()
            self.done += 1

    async def check(self, runtime):
        rows = await insist(runtime.run(self.shop.order, self.id).result)
        kept = [n for n, manner in enumerate(self.manners, 1) if manner != "reject"]
        found = self.shop.select(f"SELECT rowid, * FROM entries WHERE entry LIKE '{self.id} %'")
        assert [entry for _, entry in found] == [f"{self.id} booked {n}" for n in kept], found
        assert rows == [row for row, _ in found], f"{self.id} was given {rows} for {found}"


@contextmanager
def own_database():
    with tempfile.TemporaryDirectory(prefix="regrow-outboxes-") as folder:
        engine = create_engine(f"sqlite:///{folder}/shop.db")
        event.listen(engine, "connect", lambda db, _: db.execute("PRAGMA synchronous = OFF"))
        try:
            yield engine
        finally:
            engine.dispose()


async def outboxes():
    with own_database() as engine, legal_transitions(), no_internal_errors():
        shop = Shop(engine)
        orders = [Order(f"o{number}", shop) for number in range(random.randint(1, 3))]
        make_runtime = partial(
            Runtime,
            shop.database,
            store="shop.db",
            workflows=[shop.order],
            entities=[Desk],
            scheduling=some_scheduling(),
            shutdown=random.choice((0.01, 20)),
        )
        await serve(make_runtime, [[each.go_on] * 4 for each in orders], lambda _: dawdle())
        async with audit(make_runtime, Desk) as runtime, within(1_000):
            for each, _ in itertools.product(orders, range(4)):
                await each.go_on(runtime)
            for each in orders:
                await each.check(runtime)
            await asyncio.sleep(30)
            assert not shop.select("SELECT * FROM regrow_outbox")
            assert not await runtime.stored_dead_letters()
        async with audit(partial(make_runtime, keep=1), Desk) as runtime:
            await asyncio.sleep(130)
            assert not await runtime.runs(), "runs were not pruned"
            assert not shop.select("SELECT * FROM regrow_receipts"), "receipts outlast their runs"
