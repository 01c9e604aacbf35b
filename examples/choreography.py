"""A saga with no coordinator: stock and payments each react to the events of the other.

Give it a file name to keep its store there. Killed and run again, it goes on where it was.
"""

import asyncio
import sys
from typing import Literal

import msgspec

from regrow import DurableActor, Event, Runtime, Subscription, Topic, context


class News(msgspec.Struct, frozen=True):
    what: Literal["placed", "reserved", "charged", "declined", "released"]
    order: str
    cents: int


orders = Topic[News]("orders")


class Shop(DurableActor[int]):
    async def place(self, order: str, cents: int) -> None:
        await self.ctx.topic(orders).publish(News("placed", order, cents))


class Stock(DurableActor[list[str]]):
    async def hear(self, news: News) -> None:
        if news.what == "placed":
            self.state.append(news.order)
            await self.ctx.topic(orders).publish(News("reserved", news.order, news.cents))
        elif news.what == "declined":  # the compensation
            self.state.remove(news.order)
            await self.ctx.topic(orders).publish(News("released", news.order, news.cents))

    async def reserved(self) -> list[str]:
        return self.state


async def keep_stock(event: Event[News]) -> None:
    context().entity(Stock, "tea").tell(Stock.hear, event.payload)


async def take_payment(event: Event[News]) -> None:
    order, cents = event.payload.order, event.payload.cents
    answer = News("charged" if cents <= 1000 else "declined", order, cents)
    await context().topic(orders).publish(answer)


async def main(store: str = ":memory:") -> None:
    async with Runtime(
        Subscription("stock", orders, keep_stock),
        Subscription("payments", orders, take_payment, where=lambda news: news.what == "reserved"),
        store=store,
        entities=[Shop, Stock],
    ) as runtime:
        prices = {"order-1": 400, "order-2": 2500}
        for order, cents in prices.items():  # `once` makes a repeat after a restart harmless
            await runtime.entity(Shop, "web").once(order).ask(Shop.place, order, cents)
        story: list[News] = []
        while sum(news.what in ("charged", "released") for news in story) < len(prices):
            await asyncio.sleep(0.01)
            story = [event.payload for event in await runtime.topic(orders).read()]
        for order in prices:
            print(f"{order}:", " > ".join(news.what for news in story if news.order == order))
        print("still reserved:", await runtime.entity(Stock, "tea").ask(Stock.reserved))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
