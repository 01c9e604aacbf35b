import asyncio

import msgspec

from regrow import Actor, DurableActor, Flow, Runtime, context, step, workflow


class Effects(list):
    """What has reached the outside world."""


class Echo(Actor):
    async def say(self, word: str) -> str:
        return word

    async def nap(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Count(msgspec.Struct):
    total: int = 0


class Counter(DurableActor[Count]):
    async def add(self, amount: int = 1) -> int:
        self.state.total += amount
        return self.state.total


@step
async def pay(amount: int, currency: str = "EUR") -> str:
    context().resource(Effects).append("pay")
    return "paid"


@step
async def ship() -> str:
    context().resource(Effects).append("ship")
    return "shipped"


@workflow
async def order(flow: Flow) -> list[str]:
    return [await pay(5), await ship()]


def shop(effects):
    return Runtime(
        store="shop.db", workflows=[order], entities=[Counter], resources={Effects: effects}
    )


async def place_order(effects):
    async with shop(effects) as runtime:
        return await runtime.run(order, "1").execute()


def notes(error):
    return "\n".join(error.__notes__)
