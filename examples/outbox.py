"""An outbox: a change and its event commit together, and a relay tells an outside system.

The relay delivers at least once, so the outside system drops repeats by the event's id.
Give it a file name to keep its store there. Killed and run again, it goes on where it was.
"""

import asyncio
import sys

import msgspec

from regrow import Backoff, DurableActor, Event, Retry, Runtime, Subscription, Topic, context


class Invoiced(msgspec.Struct, frozen=True):
    number: int
    cents: int


outbox = Topic[Invoiced]("outbox")


class Billing(DurableActor[int]):
    async def invoice(self, cents: int) -> None:
        self.state += 1
        await self.ctx.topic(outbox).publish(Invoiced(self.state, cents))


class Bookkeeper:
    """Stands for an HTTP API that takes an idempotency key, and loses its second answer."""

    def __init__(self) -> None:
        self.entries: dict[str, Invoiced] = {}
        self.calls = 0

    async def post(self, key: str, invoice: Invoiced) -> None:
        self.entries.setdefault(key, invoice)
        self.calls += 1
        if self.calls == 2:
            raise ConnectionError("the answer was lost")


async def relay(event: Event[Invoiced]) -> None:
    await context().resource(Bookkeeper).post(event.id, event.payload)


async def main(store: str, bookkeeper: Bookkeeper | None = None) -> None:
    bookkeeper = bookkeeper or Bookkeeper()
    patient = Retry(attempts=1_000, backoff=Backoff(first=0.05, limit=60))
    async with Runtime(
        Subscription("relay", outbox, relay, retry=patient),
        store=store,
        entities=[Billing],
        resources={Bookkeeper: bookkeeper},
    ) as runtime:
        billing = runtime.entity(Billing, "shop")
        for order, cents in {"order-1": 1200, "order-2": 450, "order-3": 80}.items():
            await billing.once(order).ask(Billing.invoice, cents)  # harmless if repeated
        await runtime.topic(outbox).drain()
    for invoice in bookkeeper.entries.values():
        print(f"booked invoice {invoice.number} for {invoice.cents}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else ":memory:"))
