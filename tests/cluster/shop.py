"""The service that every worker runs: a bank, and orders that take stock and charge a card.

What a worker does to the outside world, or is told by an actor, it notes in a shared ledger.
"""

import asyncio
import itertools
import os
import random
import time
from contextlib import suppress

import msgspec

from regrow import (
    Actor,
    Budget,
    Child,
    DurableActor,
    Flow,
    Rejected,
    Retry,
    Runtime,
    Schedule,
    Signal,
    StoreError,
    context,
    step,
    workflow,
)
from tests.cluster.ledger import Ledger

ACCOUNTS = [f"account {number}" for number in range(8)]
SKUS = ["tea", "coffee", "cocoa"]
approval = Signal[str]("approval")


def ledger() -> Ledger:
    return context().resource(Ledger)


class Book(msgspec.Struct):
    balance: int = 0
    entries: list[str] = []


class Account(DurableActor[Book]):
    """Each reply is the number of entries so far, which places it in the account's order."""

    async def add(self, entry: str, amount: int) -> int:
        self.state.balance += amount
        self.state.entries.append(entry)
        return len(self.state.entries)

    async def pay(self, entry: str, amount: int, to: str) -> int:
        self.ctx.entity(Account, to).tell(Account.add, f"from {entry}", amount)
        return await self.add(entry, -amount)

    async def count(self) -> int:
        return len(self.state.entries)

    async def book(self) -> Book:
        return self.state

    async def pid(self) -> int:
        return os.getpid()

    async def add_later(self, delay: float, entry: str) -> None:
        self.ctx.after(delay, Account.add, entry, 0)

    async def add_at(self, gate: str, entry: str) -> int:
        await ledger().stand_at(gate, self.ctx.key)
        return await self.add(entry, 0)

    async def consult(self, gate: str, other: str) -> int:
        await ledger().stand_at(gate, self.ctx.key)
        return await self.ctx.entity(Account, other).ask(Account.count)


class Clerk(Account):
    """A durable child."""

    async def on_start(self) -> None:
        ledger().note("clerk started")

    async def on_stop(self, error: BaseException | None) -> None:
        ledger().note("clerk stopped")


class Declined(Rejected):
    pass


@step
async def charge(order: str) -> None:
    ledger().note("charge", order, context().key)
    await asyncio.sleep(0.02)


@step
async def ship(order: str) -> str:
    ledger().note("ship", order, context().key)
    if order.endswith("3"):
        raise Declined(order)
    return f"parcel for {order}"


@step
async def refund(order: str) -> None:
    ledger().note("refund", order, context().key)


@workflow
async def checkout(flow: Flow, order: str, sku: str) -> str:
    stock = flow.entity(Account, sku)
    await stock.ask(Account.add, order, -1)
    flow.undo(lambda: stock.ask(Account.add, f"back {order}", 1))
    flow.undo(lambda: refund(order))
    await charge(order)
    return await ship(order)


@step(retry=Retry(attempts=1), budget=Budget(time=100))
async def stand(gate: str, run: str, account: str | None) -> int:
    await ledger().stand_at(gate, run)
    if account is not None:
        await context().entity(Account, account).ask(Account.add, run, 0)
    return os.getpid()


@step
async def mark(name: str, run: str) -> None:
    ledger().note(name, run)


@workflow
async def gated(flow: Flow, gate: str, account: str | None = None) -> int:
    """Its result is the process whose execution of the first step counted."""
    pid = await stand(gate, flow.id, account)
    await mark("after", flow.id)
    return pid


@workflow
async def repeated(flow: Flow, gate: str) -> None:
    """It has a step running nearly all the time, until `gate` opens."""
    while not await linger(gate):
        pass


@step
async def linger(gate: str) -> bool:
    await asyncio.sleep(0.3)
    return ledger().is_open(gate)


@workflow
async def approved(flow: Flow) -> str:
    await mark("asked", flow.id)
    by = await flow.wait(approval)
    await mark("approved", flow.id)
    return by


@workflow
async def tick(flow: Flow) -> None:
    await mark("tick", flow.id)


class Preparer(Actor):
    """Makes its process slow to start."""

    async def on_start(self) -> None:
        await ledger().stand_at("start", "preparer")


# The next release adds a message, a step behind `flow.version`, and a workflow.


class NewAccount(Account, name="Account"):
    async def close(self) -> int:
        return await self.add("closed", 0)


@workflow(name="approved", version=2)
async def new_approved(flow: Flow) -> str:
    if flow.version >= 2:
        await mark("screened", flow.id)
    await mark("asked", flow.id)
    by = await flow.wait(approval)
    await mark("approved", flow.id)
    return by


@workflow
async def closing(flow: Flow, account: str) -> int:
    return await flow.entity(NewAccount, account).ask(NewAccount.close)


class Shop:
    """One process's runtime. A test calls the `async` methods, through its `Worker`."""

    def __init__(self, store, folder, *, new=False, client=False, extras=()):
        workflows = [checkout, gated, repeated, *([new_approved, closing] if new else [approved])]
        self.workflows = {each.name: each for each in workflows}
        self.account = NewAccount if new else Account
        self.ledger = Ledger(folder)
        children = {"clerk": Clerk, "preparer": Preparer}
        schedule = Schedule("often", tick, every=0.1, overlap="allow", missed="all")
        self.runtime = Runtime(
            *(Child(name, kind) for name, kind in children.items() if name in extras),
            store=store,
            workflows=[] if client else workflows,
            entities=[] if client else [self.account],
            schedules=[schedule] if "schedule" in extras else [],
            resources={Ledger: self.ledger},
        )

    def _ref(self, key):
        if key == "/clerk":
            return self.runtime.ref(Clerk, key)
        return self.runtime.entity(self.account, key)

    async def open(self):
        await self.runtime.__aenter__()

    async def close(self):
        await self.runtime.__aexit__(None, None, None)

    async def ask(self, key, message, *args):
        return await self._ref(key).ask(getattr(self.account, message), *args)

    async def send(self, key, message, *args):
        await self._ref(key).send(getattr(self.account, message), *args)

    async def tell_all(self, key, entries):
        for entry in entries:
            self._ref(key).tell(Account.add, entry, 0)
        await self.send(key, "count")

    async def run(self, name, id, method, *args):
        run = self.runtime.run(self.workflows[name], id)
        result = await getattr(run, method)(*([approval] if method == "signal" else []), *args)
        return None if result is run else result

    async def start_all(self, name, ids, *args):
        await asyncio.gather(*(self.run(name, id, "start", *args) for id in ids))

    async def finish_all(self, name, ids):
        """Wait for the runs to complete, and return their histories."""
        await asyncio.gather(*(self.run(name, id, "result") for id in ids))
        return [await self.run(name, id, "history") for id in ids]

    async def call(self, method, *args):
        """Any method of the runtime."""
        result = getattr(self.runtime, method)(*args)
        return await result if asyncio.iscoroutine(result) else result

    async def orders(self):
        runs = await self.runtime.runs(workflow=checkout, limit=10_000)
        return {run.id: run.status for run in runs}

    async def count_up(self, key, gate):
        """Send numbered entries without waiting for any, until `gate` opens. Returns how many."""
        for number in itertools.count():
            if self.ledger.is_open(gate):
                await self.ask(key, "count")
                return number
            self._ref(key).tell(Account.add, f"{os.getpid()}:{number}", 0)
            await asyncio.sleep(0.01)

    async def fork_and_ask(self, key):
        """What a forked child is told when it uses the runtime that it inherited."""
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                self._ref(key).tell(Account.add, "from the child", 0)
            except Exception as error:
                os.write(writing, f"{type(error).__name__}: {error}".encode())
            finally:
                os._exit(0)
        os.close(writing)
        os.waitpid(child, 0)
        with open(reading) as pipe:
            return pipe.read()

    async def trade(self):
        """Place orders and move money, until the gate "closing time" opens."""
        numbers, chance = itertools.count(), random.Random(os.getpid())

        async def customer(visit):
            while not self.ledger.is_open("closing time"):
                with suppress(StoreError):  # not confirmed, so the audit allows either outcome
                    await visit(f"{os.getpid()}-{next(numbers)}")
                await asyncio.sleep(0.05)

        async def order(id):
            run = await self.runtime.run(checkout, id).start(id, chance.choice(SKUS))
            self.ledger.note("ordered", id)
            with suppress(Declined):
                assert await run.result() == f"parcel for {id}"
            self.ledger.note("served", id)

        async def bank(entry):
            key, to = chance.sample(ACCOUNTS, 2)
            began = time.monotonic()
            if chance.random() < 0.3:
                entry, place = None, await self.ask(key, "count")
            else:
                place = await self.ask(key, "pay", f"{entry} to {to}", 5, to)
                entry = f"{entry} to {to}"
            self.ledger.note("reply", key, entry, place, began, time.monotonic())

        await asyncio.gather(*map(customer, (order, order, bank, bank)))
