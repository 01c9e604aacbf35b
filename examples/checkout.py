"""A checkout as a saga: stock is taken and a card charged, and both are undone if it goes wrong.

The service is restarted while a large order waits for approval, and carries on from there.
"""

import asyncio
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import msgspec

from regrow import (
    Actor,
    Budget,
    Child,
    DurableActor,
    Flow,
    Graph,
    Rejected,
    Retry,
    Runtime,
    Service,
    Signal,
    Supervisor,
    context,
    step,
    workflow,
)


class Order(msgspec.Struct, frozen=True):
    id: str
    sku: str
    quantity: int
    cents: int


class Stock(msgspec.Struct):
    on_hand: int = 0


class OutOfStock(Rejected):
    pass


class Inventory(DurableActor[Stock]):
    async def add(self, quantity: int) -> None:
        self.state.on_hand += quantity

    async def take(self, quantity: int) -> int:
        if quantity > self.state.on_hand:
            raise OutOfStock(self.ctx.key)
        self.state.on_hand -= quantity
        return self.state.on_hand

    async def count(self) -> int:
        return self.state.on_hand


class Bank(Protocol):
    async def charge(self, order: str, cents: int, key: str) -> None: ...
    async def refund(self, order: str) -> None: ...  # does nothing if nothing was charged


@step(retry=Retry(attempts=5), budget=Budget(time=10))
async def charge(order: Order) -> str:
    ctx = context()
    await ctx.resource(Bank).charge(order.id, order.cents, key=ctx.key)
    return order.id


@step
async def refund(order_id: str) -> None:
    await context().resource(Bank).refund(order_id)


@step(isolation="process", budget=Budget(cpu=2, memory="200MB"))
def render_invoice(order: Order) -> bytes:
    return f"{order.quantity} x {order.sku}".encode()


class Packed(msgspec.Struct):
    boxes: int = 0


class Packer(DurableActor[Packed]):
    """A step written as an actor: after a crash it carries on from the last box saved."""

    async def run(self, order: Order) -> int:
        while self.state.boxes < order.quantity:
            self.state.boxes += 1
            await self.ctx.save()
        return self.state.boxes


pack = step(Packer, retry=Retry(attempts=3))
approval = Signal[bool]("approval")


@workflow(deadline=timedelta(days=2))
async def checkout(flow: Flow, order: Order) -> int:
    stock = flow.entity(Inventory, order.sku)
    await stock.ask(Inventory.take, order.quantity)  # exactly once, whatever crashes
    flow.undo(lambda: stock.ask(Inventory.add, order.quantity))

    flow.undo(lambda: refund(order.id))  # first, since a charge that timed out may have landed
    await charge(order)

    if order.cents > 100_000 and not await flow.wait(approval, timeout=timedelta(hours=24)):
        raise Rejected("not approved")

    boxes, _ = await asyncio.gather(pack(order), render_invoice(order))
    return boxes


# A shorter checkout, declared as a graph.
express = Graph[Order]("express")
paid = express.add("charge", charge, express.input, undo=refund)
express.add("invoice", render_invoice, express.input, after=[paid])
express.add("pack", pack, express.input, after=[paid])


class Rates(Actor, budget=Budget(time=2)):
    def __init__(self) -> None:
        self.rates = {"EUR": 1.0}

    async def get(self, currency: str) -> float:
        return self.rates[currency]

    async def set(self, currency: str, rate: float) -> None:
        self.rates[currency] = rate


async def poll_rates() -> None:
    rates = context().ref(Rates, "/pricing/rates")
    while True:
        await rates.send(Rates.set, "USD", 1.1)
        await asyncio.sleep(60)


class PretendBank:
    """Like a real one, it ignores a charge whose key it has seen."""

    def __init__(self) -> None:
        self.keys: set[str] = set()
        self.charged: dict[str, int] = {}

    async def charge(self, order: str, cents: int, key: str) -> None:
        if key not in self.keys:
            self.keys.add(key)
            self.charged[order] = cents
            print(f"  bank: charged {cents / 100:.2f} for order {order}")

    async def refund(self, order: str) -> None:
        if cents := self.charged.pop(order, 0):
            print(f"  bank: refunded {cents / 100:.2f} for order {order}")


def shop(store: Path, bank: Bank) -> Runtime:
    pricing = Supervisor(
        "pricing", Child("rates", Rates), Service("poller", poll_rates), strategy="rest_for_one"
    )
    return Runtime(
        pricing,
        store=store,
        workflows=[checkout, express],
        entities=[Inventory],
        resources={Bank: bank},
    )


async def report(runtime: Runtime, id: str) -> None:
    try:
        print(f"{id}: packed {await runtime.run(checkout, id).result()} boxes")
    except Rejected as refusal:
        print(f"{id}: {refusal!r}")


async def main(store: Path) -> None:
    bank = PretendBank()
    async with shop(store, bank) as runtime:
        print("A euro is worth", await runtime.ref(Rates, "/pricing/rates").ask(Rates.get, "EUR"))
        await runtime.entity(Inventory, "tea").ask(Inventory.add, 10)
        run = await runtime.run(checkout, "order-17").start(Order("17", "tea", 2, 250_000))
        while await run.status() != "waiting":
            await asyncio.sleep(0.01)
        print(await run.explain())

    print("The service restarts.")
    async with shop(store, bank) as runtime:
        await runtime.run(checkout, "order-17").signal(approval, True)
        await report(runtime, "order-17")

        run = await runtime.run(checkout, "order-18").start(Order("18", "tea", 3, 400_000))
        await run.signal(approval, False)  # a signal that is early waits for the run
        await report(runtime, "order-18")

        await runtime.run(checkout, "order-19").start(Order("19", "tea", 50, 9_000))
        await report(runtime, "order-19")

        print("express:", await runtime.run(express).execute(Order("20", "mug", 1, 900)))
        left = await runtime.entity(Inventory, "tea").ask(Inventory.count)
        print(f"{left} tea in stock, and orders {' and '.join(bank.charged)} are paid")


if __name__ == "__main__":  # a worker process imports this file to find `render_invoice`
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "shop.db")))
