"""A service with more than fits on a page, much of it going wrong."""

import asyncio
from contextlib import suppress

from regrow import (
    Backoff,
    Child,
    DurableActor,
    Flow,
    Graph,
    RegrowError,
    Rejected,
    Retry,
    Runtime,
    Supervisor,
    step,
    workflow,
)
from tests.cli import shop


class Reminder(DurableActor[shop.Stock]):
    async def arm(self, text: str) -> None:
        self.ctx.every(3_600, Reminder.ring, text)

    async def ring(self, text: str) -> None:
        pass


@step
async def work(number: int) -> int:
    if number < 0:
        raise Rejected("out of paper")
    return number


@step
async def refund() -> None:
    pass


@step(retry=Retry(attempts=5, backoff=Backoff(first=3_000, limit=3_000)))
async def flaky() -> None:
    raise ConnectionError("no line")


@workflow
async def backing_off(flow: Flow) -> None:
    await flaky()


@workflow
async def undone(flow: Flow) -> None:
    flow.undo(lambda: refund())
    await work(-1)


@workflow
async def long(flow: Flow) -> bool:
    await asyncio.gather(*(work(number) for number in range(205)))
    return (await flow.wait(shop.decision)).approved


def chain(name, length, last):
    graph = Graph[None](name)
    for n in range(length):
        graph.add(f"node-{n}", work, last if n == length - 1 else n, after=[f"node-{n - 1}"][:n])
    return graph


wide = chain("wide", 500, -1)


def make(store, *workflows):
    """Each of the sixty teams supervises one actor, so that a crash is a level further down."""
    teams = [
        Supervisor(f"team-{n:02}", Child("rates", shop.Rates), max_restarts=1_000)
        for n in range(60)
    ]
    return Runtime(
        Supervisor("floor", *teams),
        store=store,
        workflows=[*shop.WORKFLOWS, backing_off, undone, long, wide, *workflows],
        entities=[shop.Inventory, Reminder],
        sync="normal",
        shutdown=0.01,
    )


async def crash(runtime, team, why):
    with suppress(RegrowError):
        await runtime.ref(shop.Rates, f"/floor/team-{team:02}/rates").ask(shop.Rates.crash, why)


async def fail(run, *args):
    with suppress(RegrowError, Rejected):
        await run.execute(*args)
