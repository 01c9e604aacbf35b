import asyncio

import msgspec

from regrow import DurableActor, Event, Topic, context


class Placed(msgspec.Struct, frozen=True):
    n: int


class Paid(msgspec.Struct, frozen=True):
    n: int


orders = Topic[Placed | Paid]("orders")


class Tally(DurableActor[list[int]]):
    async def add(self, n: int) -> None:
        self.state.append(n)

    async def seen(self) -> list[int]:
        return self.state


async def count(event: Event[Placed]) -> None:
    context().entity(Tally, "all").tell(Tally.add, event.payload.n)


async def caught_up(runtime, topic=orders):
    async with asyncio.timeout(100):
        await runtime.topic(topic).drain()


async def publish(runtime, *payloads, topic=orders):
    await asyncio.gather(*map(runtime.topic(topic).publish, payloads))


def noting(seen):
    async def note(event):
        seen.append(event.payload.n)

    return note
