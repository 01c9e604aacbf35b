"""An order as a state machine: a table with a guard, an action and a timeout.

Give it a file name to keep its store there. Killed and run again, it goes on where it was.
"""

import asyncio
import sys
from datetime import timedelta
from enum import Enum

import msgspec

from regrow import InvalidTransition, Machine, Runtime, Topic, Transition, context


class Status(Enum):
    CREATED = "created"
    PAYMENT_PENDING = "payment pending"
    PAID = "paid"
    SHIPPED = "shipped"
    DELIVERED = "delivered"
    CANCELLED = "cancelled"


class Act(Enum):
    CHECK_OUT = "check out"
    SHIP = "ship"
    DELIVER = "deliver"
    CANCEL = "cancel"


class Pay(msgspec.Struct, frozen=True):
    cents: int


receipts = Topic[str]("receipts")


def is_enough(status: Status, pay: Pay) -> bool:
    return pay.cents >= 1200


async def send_receipt(status: Status, pay: Pay) -> None:
    await context().topic(receipts).publish(f"{context().key} paid {pay.cents}")


class Order(Machine[Status, Act | Pay]):
    initial = Status.CREATED
    final = (Status.DELIVERED, Status.CANCELLED)
    transitions = (
        Transition(Status.CREATED, Act.CHECK_OUT, Status.PAYMENT_PENDING),
        Transition(Status.CREATED, Act.CANCEL, Status.CANCELLED),
        Transition(Status.PAYMENT_PENDING, Pay, Status.PAID, guard=is_enough, action=send_receipt),
        Transition(Status.PAYMENT_PENDING, Act.CANCEL, Status.CANCELLED),
        Transition(Status.PAYMENT_PENDING, timedelta(minutes=15), Status.CANCELLED),
        Transition(Status.PAID, Act.SHIP, Status.SHIPPED),
        Transition(Status.SHIPPED, Act.DELIVER, Status.DELIVERED),
    )


async def main(store: str = ":memory:") -> None:
    events: list[Act | Pay] = [Act.CHECK_OUT, Pay(5), Pay(1200), Act.SHIP, Act.CANCEL, Act.DELIVER]
    async with Runtime(store=store, entities=[Order]) as runtime:
        order = runtime.entity(Order, "order-1")
        for number, event in enumerate(events):
            try:  # `once` makes a repeat after a restart harmless
                await order.once(f"click-{number}").ask(Order.fire, event)
            except InvalidTransition as refusal:
                print(refusal)
        for move in await order.ask(Order.history):
            print(f"{move.number}. {move.source} --{move.event}--> {move.target}")
        print("receipts:", [each.payload for each in await runtime.topic(receipts).read()])
    print(Order.mermaid())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
