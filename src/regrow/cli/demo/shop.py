"""The shop that the demo runs, and kills: `python -m regrow.cli.demo.shop FOLDER ORDERS`.

It prints a line for each order that has ended, and has no code for recovery.
"""

import asyncio
import logging
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from regrow import (
    Backoff,
    Budget,
    DurableActor,
    Flow,
    Rejected,
    Retry,
    Runtime,
    context,
    serve,
    step,
    workflow,
)
from regrow.cli.demo.ledger import Entry, Ledger

SKUS = ("tea", "coffee", "cocoa", "mate")
AT_ONCE = 100  # orders in progress


class Order(msgspec.Struct, frozen=True):
    number: int
    sku: str
    quantity: int
    cents: int


def order_book(orders: int) -> list[Order]:
    return [Order(n, SKUS[n % len(SKUS)], 1 + n % 3, 500 + 7 * n) for n in range(orders)]


def opening_stock(orders: int) -> int:
    return 3 * orders


class Declined(Rejected):
    pass


class Bank:
    """It declines every 20th card, and fails once on every 10th charge, after taking the money."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    async def charge(self, order: Order, key: str) -> None:
        await asyncio.sleep(0.01)
        if order.number % 20 == 13:
            raise Declined(order.number)
        if key not in self.ledger.keys:
            self.ledger.add(Entry("charge", order.number, order.cents, key))
            if order.number % 10 == 7:
                self.ledger.add(Entry("outage", order.number))
                raise ConnectionError("the bank's answer was lost")

    async def refund(self, order: Order) -> None:
        if paid := self.ledger.paid[order.number]:
            self.ledger.add(Entry("refund", order.number, paid))


class Stock(msgspec.Struct):
    on_hand: int = 0


class Inventory(DurableActor[Stock]):
    async def add(self, quantity: int) -> int:
        self.state.on_hand += quantity
        return self.state.on_hand


@step(retry=Retry(attempts=5, backoff=Backoff(first=0.02)))
async def charge(order: Order) -> None:
    ctx = context()
    await ctx.resource(Bank).charge(order, key=ctx.key)


@step
async def refund(order: Order) -> None:
    await context().resource(Bank).refund(order)


@step(budget=Budget(time=1), retry=Retry(attempts=10))
async def pack(order: Order) -> None:
    ctx = context()
    if order.number == 0 and ctx.attempt == 1:
        try:
            await asyncio.Event().wait()  # the packing robot has jammed
        except asyncio.CancelledError:
            ctx.resource(Bank).ledger.add(Entry("hang", order.number))
            raise
    await asyncio.sleep(0.01)


@step
async def ship(order: Order) -> str:
    if order.number % 100 == 42:
        raise Declined("no carrier goes there")
    await asyncio.sleep(0.01)
    return f"parcel-{order.number}"


@workflow
async def checkout(flow: Flow, order: Order) -> str:
    stock = flow.entity(Inventory, order.sku)
    await stock.ask(Inventory.add, -order.quantity)
    flow.undo(lambda: stock.ask(Inventory.add, order.quantity))
    flow.undo(lambda: refund(order))
    await charge(order)
    await pack(order)
    return await ship(order)


def store_in(folder: Path) -> Path:
    return folder / "shop.db"


def ledger_in(folder: Path) -> Path:
    return folder / "bank.jsonl"


async def main(folder: Path, orders: int) -> None:
    waiting = iter(order_book(orders))

    async def clerk() -> None:
        for order in waiting:
            with suppress(Declined):
                await runtime.run(checkout, f"order-{order.number}").execute(order)
            print(order.number, flush=True)

    async with Runtime(
        store=store_in(folder),
        workflows=[checkout],
        entities=[Inventory],
        resources={Bank: Bank(Ledger(ledger_in(folder)))},
    ) as runtime:
        for sku in SKUS:
            delivery = runtime.entity(Inventory, sku).once("opening stock")
            await delivery.ask(Inventory.add, opening_stock(orders))
        await asyncio.gather(*(clerk() for _ in range(AT_ONCE)))


if __name__ == "__main__":
    logging.getLogger("regrow").addHandler(logging.NullHandler())  # the crashes are on purpose
    serve(lambda: main(Path(sys.argv[1]), int(sys.argv[2])))
