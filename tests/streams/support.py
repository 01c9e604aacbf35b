"""Streams, steps that write to them, and readers that run beside a test."""

import asyncio

from regrow import Flow, Runtime, Signal, Stream, context, step, workflow
from tests.workflows.support import QUICK, World

lines = Stream[str]("lines")
numbers = Stream[int]("numbers")
go = Signal[str]("go")


@step(retry=QUICK)
async def say(name: str, *texts: str) -> str:
    """Writes, and then does as `do` does."""
    for text in texts:
        await context().write(lines, text)
    return await context().resource(World).do(name)


@workflow
async def echo(flow: Flow) -> None:
    while (text := await flow.wait(go)) != "end":
        flow.write(lines, text)


def runtime_with(*workflows, world=None, store=":memory:", **options):
    resources = {World: world or World()}
    return Runtime(store=store, workflows=[echo, *workflows], resources=resources, **options)


async def items(run, stream=lines, after=0):
    return [item async for item in run.read(stream, after)]


async def values(run, stream=lines, after=0):
    return [item.value for item in await items(run, stream, after)]


class Follower:
    """Reads in a task. Awaiting it gives the values, once the run has ended."""

    def __init__(self, run, stream=lines, after=0):
        self.items = []
        self._more = asyncio.Event()
        self.task = asyncio.create_task(self._read(run.read(stream, after)))
        self.task.add_done_callback(lambda _: self._more.set())

    async def _read(self, reading):
        async for item in reading:
            self.items.append(item)
            self._more.set()
        return self.values

    @property
    def values(self):
        return [item.value for item in self.items]

    async def has(self, count):
        while len(self.items) < count:
            assert not self.task.done(), self.task.result()
            self._more.clear()
            await self._more.wait()
        return self.values

    def __await__(self):
        return self.task.__await__()
