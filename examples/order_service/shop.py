"""What happens to an order. Nothing here knows about HTTP."""

import asyncio
from datetime import timedelta

from pydantic import BaseModel, Field

from regrow import (
    Budget,
    DurableActor,
    Flow,
    Limit,
    Question,
    Rejected,
    Retry,
    Stream,
    context,
    step,
    workflow,
)

APPROVAL_ABOVE_CENTS = 100_000

# Over all workers, and for each tenant on its own, so that one's rush holds up no other.
payments = Limit("payments", concurrency=5, per_group=True)
progress = Stream[str]("progress")


class Order(BaseModel, frozen=True):
    sku: str = Field(pattern=r"^[\w-]{1,64}$")
    quantity: int = Field(gt=0, le=1_000)
    cents: int = Field(gt=0, le=100_000_000)


class Receipt(BaseModel):
    payment: str
    parcel: str


class Decision(BaseModel):
    approved: bool
    up_to_cents: int | None = Field(None, gt=0, le=100_000_000)  # the most that this approver may


class Outcome(BaseModel):
    receipt: Receipt | None  # None if it was refused


class Stock(BaseModel):
    on_hand: int = 0


class Inventory(DurableActor[Stock]):
    """One for each product. It takes one message at a time, so it cannot oversell."""

    async def add(self, quantity: int) -> int:
        self.state.on_hand += quantity
        return self.state.on_hand

    async def take(self, quantity: int) -> None:
        if quantity > self.state.on_hand:
            raise Rejected(f"only {self.state.on_hand} of {self.ctx.key} in stock")
        self.state.on_hand -= quantity

    async def count(self) -> int:
        return self.state.on_hand


# These three only log. A step can run twice, so a real one gives its provider `ctx.key` as the
# idempotency key.


@step(retry=Retry(attempts=5), budget=Budget(time=10), limits=[payments])
async def charge(order_id: str, cents: int) -> str:
    ctx = context()
    ctx.log.info("charging", key=ctx.key)
    await ctx.write(progress, "charging")
    await asyncio.sleep(0.1)
    ctx.log.info("charged", cents=cents, key=ctx.key)
    return f"payment-{order_id}"


@step(retry=Retry(attempts=5), budget=Budget(time=10))
async def refund(order_id: str) -> None:
    ctx = context()
    ctx.log.info("refunded", key=ctx.key)


@step(budget=Budget(time=10), needs={"packers": 1})
async def ship(order_id: str) -> str:
    ctx = context()
    await asyncio.sleep(0.1)
    ctx.log.info("shipped", key=ctx.key)
    return f"parcel-{order_id}"


approval = Question[Decision, Outcome]("approval")


@workflow(deadline=timedelta(days=2))
async def checkout(flow: Flow, order: Order) -> Receipt:
    stock = flow.entity(Inventory, order.sku)
    await stock.ask(Inventory.take, order.quantity)
    flow.undo(lambda: stock.ask(Inventory.add, order.quantity))
    flow.write(progress, "reserved")

    flow.undo(lambda: refund(flow.id))  # first, since a charge that timed out may have landed
    payment = await charge(flow.id, order.cents)
    flow.write(progress, "charged")

    async def deliver() -> Receipt:
        receipt = Receipt(payment=payment, parcel=await ship(flow.id))
        flow.write(progress, "shipped")
        return receipt

    async def decide(decision: Decision) -> Outcome:
        if decision.approved and order.cents > (decision.up_to_cents or order.cents):
            # Only the approver hears this. The order waits on for another.
            raise Rejected(f"the order is for {order.cents:,} cents")
        return Outcome(receipt=await deliver() if decision.approved else None)

    if order.cents <= APPROVAL_ABOVE_CENTS:
        return await deliver()
    flow.write(progress, "awaiting approval")
    outcome = await flow.answer(approval, decide, timeout=timedelta(days=1))
    if outcome.receipt is None:
        raise Rejected("not approved")
    return outcome.receipt
