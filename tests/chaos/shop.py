"""A program that uses every feature. What must happen exactly once is entered in an `Account`."""

import asyncio
import random
import uuid
import zlib
from contextlib import suppress
from datetime import datetime, timedelta
from enum import Enum

import msgspec
from sqlalchemy import Column, MetaData, Table, Text
from sqlalchemy.ext.asyncio import AsyncSession

from regrow import (
    DurableActor,
    Event,
    EventSourcedActor,
    Flow,
    Limit,
    Machine,
    Pipeline,
    Question,
    Rejected,
    Retry,
    RetryAfter,
    Runtime,
    Schedule,
    Signal,
    Stream,
    Subscription,
    Topic,
    Transition,
    context,
    step,
    workflow,
)
from regrow.sqlalchemy import Database
from tests.chaos.advice import advise
from tests.chaos.isolated import RETRY
from tests.chaos.ledger import note

ACCOUNTS = [f"account-{number}" for number in range(16)]
AT_THE_GATEWAY, ORDERS_OF_A_TENANT = 2, 3
DELAY, NAP = 0.2, 0.05
RELAYED = "once, of the outbox"

gateway = Limit("gateway", concurrency=AT_THE_GATEWAY, rate=(200, 1))
tenant = Limit("tenant", concurrency=ORDERS_OF_A_TENANT, per_group=True)
go, never = Signal[str]("go"), Signal[None]("never")
approve = Question[str, str]("approve")
words, stage = Stream[str]("words"), Stream[str]("stage")

tables = MetaData()
placed = Table("placed", tables, Column("job", Text, primary_key=True))
booked = Table("booked", tables, Column("job", Text))  # with no key, so that a repeat shows


class News(msgspec.Struct):
    entry: str


news = Topic[News]("news")


def count_rows(db):
    """By table of a SQLite database. The records of the outbox's rows outlast `keep` by a week."""
    names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    rows = {name: db.execute(f'SELECT count(*) FROM "{name}"').fetchone()[0] for [name] in names}
    if "once" in rows:
        [rows[RELAYED]] = db.execute("SELECT count(*) FROM once WHERE kind = '@relayed'").fetchone()
        rows["once"] -= rows[RELAYED]
    return rows


def account(directory, entry):
    return directory.entity(Account, ACCOUNTS[zlib.crc32(entry.encode()) % len(ACCOUNTS)])


def enter(directory, entry):
    account(directory, entry).tell(Account.enter, entry)


class Book(msgspec.Struct):
    entries: list[str] = []


class Account(DurableActor[Book], idle=1):
    async def enter(self, entry: str) -> None:
        self.state.entries.append(entry)

    async def pass_on(self, entry: str, refuse: bool) -> None:
        self.state.entries.append(entry)
        enter(self.ctx, f"{entry} told")
        self.ctx.after(NAP, Account.enter, f"{entry} later")
        await self.ctx.topic(news).publish(News(entry))
        await asyncio.sleep(0.005)
        if refuse:
            raise Rejected(entry)

    async def read(self) -> list[str]:
        return self.state.entries

    async def clear(self) -> None:
        self.state.entries.clear()


async def hear(event: Event[News]) -> None:
    enter(context(), f"{event.payload.entry} heard")


class Till(EventSourcedActor[int, News], topic=news, snapshot_every=2, idle=1):
    @staticmethod
    def apply(state: int, event: News) -> int:
        return state + 1

    async def ring(self, entry: str) -> int:
        self.emit(News(entry))
        return self.state


class Phase(Enum):
    OPEN = "open"
    TAKEN = "taken"
    CLOSED = "closed"


async def take(state: Phase, event: News) -> None:
    enter(context(), event.entry)


class Ticket(Machine[Phase, News], idle=1):
    initial = Phase.OPEN
    final = (Phase.CLOSED,)
    transitions = (
        Transition(Phase.OPEN, News, Phase.TAKEN, action=take),
        Transition(Phase.TAKEN, timedelta(seconds=DELAY), Phase.CLOSED),
    )


@step(retry=RETRY, limits=[gateway])
async def charge(job: str) -> str:
    ctx, receipt = context(), uuid.uuid4().hex
    note("charge", job, ctx.key)
    note("gateway entered", job, receipt)
    try:
        for number in range(3):
            await ctx.write(words, f"{receipt} {number}")
            await asyncio.sleep(0.01)
    finally:
        note("gateway left", job, receipt)
    if random.random() < 0.3:
        raise random.choice((ConnectionError("no answer"), RetryAfter(0.02, limit=gateway)))
    return receipt


@step(retry=RETRY)
def pack(job: str, part: int) -> None:
    note(f"pack {part}", job, context().key)


@step(retry=RETRY)
async def act(deed: str, job: str) -> None:
    note(deed, job, context().key)
    await asyncio.sleep(0.01)


@step(retry=Retry(attempts=1, interruptions=1))
async def fire(job: str) -> None:
    note("fire", job, context().key)
    await asyncio.sleep(0.05)


@step(retry=RETRY)
async def crunch(job: str) -> list[int]:
    async def double(number: int) -> int:
        await asyncio.sleep(random.random() / 200)
        return 2 * number

    note("crunch", job, context().key)
    out = []
    pipeline = Pipeline("crunch", range(8), queue=2, ordered=True, errors="raise")
    await pipeline.map(double, concurrency=3).map(out.append).run(context())
    return out


@workflow
async def parcel(flow: Flow, job: str, part: int) -> int:
    await pack(job, part)
    enter(flow, f"{job} part {part}")
    return part


@workflow(limits=[tenant])
async def order(flow: Flow, job: str, fate: str) -> list:
    async def decide(value: str) -> str:
        await account(flow, job).ask(Account.enter, f"{job} asked")
        return f"{value} {receipt}"

    flow.write(stage, "begun")
    flow.undo(lambda: act("refund", job))
    receipt = await charge(job)
    await account(flow, job).ask(Account.enter, f"{job} paid")
    flow.undo(lambda: account(flow, job).ask(Account.enter, f"{job} repaid"))
    flow.undo(lambda: act("unpack", job))
    parts = await asyncio.gather(parcel(job, 0), parcel(job, 1))
    flow.label(stage="packed")
    flow.write(stage, "packed")
    await act("lie down", job)
    await asyncio.sleep(NAP)
    with suppress(TimeoutError):
        async with asyncio.timeout(NAP):
            await flow.wait(never)
    await act("get up", job)
    signals = [await flow.wait(go), await flow.wait(go)]
    await flow.topic(news).publish(News(job))
    await flow.answer(approve, decide)
    if fate == "cancelled":
        await flow.wait(never)
    if fate == "failed":
        raise Rejected(job)
    return [parts, signals]


@workflow
async def batch(flow: Flow, job: str, numbers: list[int] | None = None) -> list[int]:
    enter(flow, f"{job} generation {flow.generation}")
    if numbers is None:
        flow.continue_as_new(job, await crunch(job))
    await flow.run(parcel, f"{job}-parcel").execute(job, 0)
    return numbers


@workflow
async def shot(flow: Flow, job: str) -> None:
    await fire(job)


@workflow
async def tick(flow: Flow, name: str, due: datetime) -> None:
    enter(flow, f"{name} tick {due.timestamp():.1f}")


class Shop:
    """The parts that need the application's own database."""

    def __init__(self, engine):
        self.engine = engine
        self.database = Database(engine)

        @self.database.step(retry=RETRY)
        async def book(session: AsyncSession, job: str) -> None:
            await session.execute(booked.insert().values(job=job))
            await asyncio.sleep(0.005)

        @workflow
        async def invoice(flow: Flow, job: str) -> str:
            await book(job)
            return await flow.wait(go)

        self.invoice = invoice

    async def create_tables(self):
        async with self.engine.begin() as connection:
            await connection.run_sync(tables.create_all)

    def open(self, store, *, ticking=True, **options):
        clock = Schedule(
            "clock", tick, "clock", Schedule.TICK, every=1, missed="all", overlap="allow"
        )
        self.runtime = Runtime(
            self.database,
            Subscription("hear", news, hear, retry=RETRY),
            store=store,
            workflows=[order, parcel, batch, shot, tick, advise, self.invoice],
            entities=[Account, Till, Ticket],
            schedules=[clock] if ticking else [],
            **options,
        )
        return self.runtime
