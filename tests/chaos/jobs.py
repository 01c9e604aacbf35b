"""What the shop's clients do, and what must come of it.

A job is a list of actions. One that was cut off is repeated, and one that was confirmed never is,
so a confirmed write that gets lost stays lost.
"""

import asyncio
import random
import uuid
from contextlib import suppress

from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession

from regrow import (
    ActorCrashed,
    ActorStopped,
    NotFound,
    Rejected,
    RunCancelled,
    RunStuck,
    Schedule,
    StoreError,
)
from tests.chaos import advice, isolated, shop
from tests.chaos.ledger import note
from tests.chaos.shop import Account, News, Phase, Ticket, Till, account

# The caller cannot tell from these whether its request took effect.
UNSURE = (ActorCrashed, ActorStopped, StoreError)


class Job:
    """Each name in `actions` is a method. It asserts what it sees, and the ledger has the rest."""

    actions = ()
    entries = ()  # each is in the accounts once, after the job's id
    steps = ()  # each runs at least once, and never after the next one has

    def __init__(self, number, dice, app):
        self.id = f"{type(self).__name__.lower()}-{number}"
        self.dice, self.app = dice, app

    @property
    def runtime(self):
        return self.app.runtime

    async def carry_out(self, done=0):
        for action in self.actions[done:]:
            while True:
                try:
                    note("confirmed", self.id, (action, await getattr(self, action)()))
                    break
                except UNSURE:
                    await asyncio.sleep(0.1)


def expect(found, wanted):
    assert found == wanted, f"found {found!r} in place of {wanted!r}"


class Order(Job):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.fate = self.dice.choice(("completed", "completed", "failed", "cancelled"))
        self.group = self.dice.choice(("north", "south"))
        self.delay = self.dice.choice((0, shop.DELAY))
        self.actions = ["intend", "start", "signal", "signal_again", "ask", "watch", "end", "find"]
        self.entries = ["paid", "part 0", "part 1", "heard", "asked"]
        self.steps = ["charge", "pack 0", "lie down", "get up"]
        if self.fate == "cancelled":
            self.actions.insert(self.actions.index("watch"), "cancel")
        if self.fate != "completed":
            self.entries.append("repaid")
            self.steps += ["unpack", "refund"]
        if self.dice.random() < 0.3:
            self.actions.append("delete")

    @property
    def run(self):
        options = {"labels": {"job": self.id}, "group": self.group, "delay": self.delay}
        return self.runtime.run(shop.order, self.id, **options)

    async def intend(self):
        """Its note is a time before the start, from which the delay counts at the earliest."""

    async def start(self):
        await self.run.start(self.id, self.fate)

    async def signal(self):
        await self.run.signal(shop.go, "first", key="first")

    async def signal_again(self):
        await self.signal()
        await self.run.signal(shop.go, "second", key="second")

    async def ask(self):
        """It follows the stream meanwhile, so that readers meet attempts that are voided."""
        last = 0
        async for item in self.run.read(shop.words):
            assert item.position > last, "a stream's positions did not rise"
            last = item.position
            if item.value.endswith(" 2"):
                break
        await self.run.ask(shop.approve, "yes", key="approval")

    async def cancel(self):
        await self.run.cancel()

    async def watch(self):
        expect([item.value async for item in self.run.read(shop.stage)], ["begun", "packed"])
        answer, receipt = (await self.run.ask(shop.approve, "no", key="approval")).split()
        expect(answer, "yes")
        written = [item.value async for item in self.run.read(shop.words)]
        expect(written, [f"{receipt} {number}" for number in range(3)])

    async def end(self):
        try:
            expect(await self.run.result(), [[0, 1], ["first", "second"]])
            expect("completed", self.fate)
        except RunCancelled:
            expect("cancelled", self.fate)
        except Rejected:
            expect("failed", self.fate)

    async def find(self):
        found = await self.runtime.runs(labels={"job": self.id, "stage": "packed"})
        expect([(r.id, r.group, r.status) for r in found], [(self.id, self.group, self.fate)])

    async def delete(self):
        with suppress(NotFound):
            await self.run.delete()
        expect(await self.runtime.runs(labels={"job": self.id}), [])


class Transfer(Job):
    actions = ("send", "ask", "refuse")
    entries = tuple(
        f"{how}{echo}" for how in ("sent", "asked") for echo in ("", " told", " later", " heard")
    )

    def _once(self, how):
        return account(self.runtime, self.id).once(f"{self.id} {how}")

    async def send(self):
        await self._once("sent").send(Account.pass_on, f"{self.id} sent", False)

    async def ask(self):
        await self._once("asked").ask(Account.pass_on, f"{self.id} asked", False)

    async def refuse(self):
        with suppress(Rejected):
            await account(self.runtime, self.id).ask(Account.pass_on, f"{self.id} refused", True)
            raise AssertionError("a refusal did not reach its asker")


class Support(Job):
    actions = ("take", "see_closed", "delete")
    entries = ("taken",)

    async def take(self):
        ticket = self.runtime.entity(Ticket, self.id).once("take")
        expect(await ticket.ask(Ticket.fire, News(f"{self.id} taken")), Phase.TAKEN)

    async def see_closed(self):
        ticket = self.runtime.entity(Ticket, self.id)
        while await ticket.ask(Ticket.current) is not Phase.CLOSED:
            await asyncio.sleep(shop.DELAY)
        expect(len(await ticket.ask(Ticket.history)), 2)

    async def delete(self):
        await self.runtime.delete(Ticket, self.id)


class Sale(Job):
    actions = ("ring", "read", "delete")
    entries = ("0 heard", "1 heard", "2 heard")

    async def ring(self):
        for number in range(3):
            till = self.runtime.entity(Till, self.id).once(str(number))
            expect(await till.ask(Till.ring, f"{self.id} {number}"), number + 1)

    async def read(self):
        events = await self.runtime.entity(Till, self.id).ask(Till.history)
        expect([each.payload.entry for each in events], [f"{self.id} {n}" for n in range(3)])

    async def delete(self):
        await self.runtime.delete(Till, self.id)


class Invoice(Job):
    actions = ("place", "end")

    async def place(self):
        run, database = self.runtime.run(self.app.invoice, self.id), self.app.database
        try:
            async with AsyncSession(self.app.engine) as session, session.begin():
                await session.execute(shop.placed.insert().values(job=self.id))
                database.start(session, run, self.id)
                database.signal(session, run, shop.go, "paid")
        except IntegrityError:
            pass  # an earlier try has committed
        except Exception as error:  # asyncpg's own errors pass through SQLAlchemy as it connects
            if isinstance(error, DBAPIError | OSError) or "asyncpg" in type(error).__module__:
                raise StoreError("the shop's own database is down") from error
            raise

    async def end(self):
        expect(await self.runtime.run(self.app.invoice, self.id).result(), "paid")


class Digest(Job):
    actions = ("schedule", "wait", "unschedule", "list_ticks")

    async def schedule(self):
        times = {"every": 0.5, "overlap": "allow"}
        await self.runtime.schedule(Schedule(self.id, shop.tick, self.id, Schedule.TICK, **times))

    async def wait(self):
        while not await self.runtime.ticks(self.id):
            await asyncio.sleep(0.3)

    async def unschedule(self):
        await self.runtime.unschedule(self.id)

    async def list_ticks(self):
        ticks = await self.runtime.ticks(self.id)
        return [f"tick {each.due.timestamp():.1f}" for each in ticks if each.run]


class Batch(Job):
    actions = ("start", "use_the_gateway", "end")
    entries = ("generation 1", "generation 2", "part 0")
    steps = ("crunch", "pack 0")

    async def start(self):
        await self.runtime.run(shop.batch, self.id).start(self.id)

    async def use_the_gateway(self):
        async with self.runtime.acquire(shop.gateway):
            note("gateway entered", self.id, visit := uuid.uuid4().hex)
            try:
                await asyncio.sleep(0.02)
            finally:
                note("gateway left", self.id, visit)

    async def end(self):
        expect(await self.runtime.run(shop.batch, self.id).result(), list(range(0, 16, 2)))


class Shot(Job):
    actions = ("start", "end")

    async def start(self):
        await self.runtime.run(shop.shot, self.id).start(self.id)

    async def end(self):
        run = self.runtime.run(shop.shot, self.id)
        try:
            await run.result()
        except RunStuck:
            await run.abandon()
        except RunCancelled:
            pass  # an earlier try has abandoned it
        else:
            return "completed"


class Advice(Job):
    actions = ("start", "end")
    steps = ("think", "look up", "answer")

    async def start(self):
        await self.runtime.run(advice.advise, self.id).start()

    async def end(self):
        """Each stream holds what the attempt that counted wrote, and nothing of the others."""
        run = self.runtime.run(advice.advise, self.id)
        answer, receipt, square = await run.result()
        expect(square, 144)
        pages = [item.value async for item in run.read(isolated.pages)]
        expect(pages, [f"{receipt} {number}" for number in range(3)])
        expect("".join([_text(item.value) async for item in run.read(advice.events)]), answer)
        expect(answer.count(";"), 3)


def _text(event):
    match event:
        case PartStartEvent(part=TextPart(content=text)):
            return text
        case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return text
    return ""


KINDS = (Order, Transfer, Support, Order, Sale, Invoice, Order, Digest, Batch, Shot, Advice)


def job(seed, number, app=None):
    return KINDS[number % len(KINDS)](number, random.Random(f"{seed} {number}"), app)
