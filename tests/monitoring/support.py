"""Actors and workflows that go right or wrong on request, and virtual time for a test."""

import asyncio
import functools

import msgspec

from regrow import (
    Actor,
    Backoff,
    DurableActor,
    Flow,
    Rejected,
    Retry,
    Signal,
    context,
    step,
    workflow,
)
from regrow.testing import simulate

go = Signal[bool]("go")


def simulated(test):
    """Run an `async def` test once, in virtual time."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        simulate(functools.partial(test, *args, **kwargs))

    return run


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


class Worker(Actor):
    async def work(self, seconds: float = 0) -> None:
        await asyncio.sleep(seconds)

    async def refuse(self) -> None:
        raise Rejected("no")

    async def fail(self) -> None:
        raise ValueError("broken")

    async def wait_for(self, event: asyncio.Event) -> None:
        await event.wait()


class Count(msgspec.Struct):
    value: int = 0


class Tally(DurableActor[Count]):
    async def add(self) -> None:
        self.state.value += 1

    async def fail(self) -> None:
        raise ValueError("broken")


@step(retry=Retry(attempts=3, backoff=Backoff(first=1, jitter=0)))
async def attempt(seconds: float = 0, failures: int = 0) -> None:
    await asyncio.sleep(seconds)
    if context().attempt <= failures:
        raise ValueError("broken")


@workflow
async def job(flow: Flow, seconds: float = 0, failures: int = 0) -> None:
    await attempt(seconds, failures)


@workflow
async def gated(flow: Flow) -> None:
    await attempt()
    if not await flow.wait(go):
        raise Rejected("refused")
    await attempt(1)


@workflow
async def buggy(flow: Flow) -> None:
    raise KeyError("typo")
