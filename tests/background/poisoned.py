"""A program with a message, a step and an event under way, of which one kills the process.

Run as a script with a store and the culprit's kind, it dies of SIGKILL until the culprit is given
up, and then prints what became of each.
"""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from regrow import (
    DurableActor,
    Event,
    Flow,
    Retry,
    Runtime,
    Subscription,
    Topic,
    context,
    step,
    workflow,
)

KINDS = ("message", "step", "event")
news = Topic[str]("news")


@dataclass
class Script:
    """What each piece of work does, by its name. A name begins with the kind of the work."""

    does: dict[str, Callable[[], Awaitable[object]]]
    finished: list[str] = field(default_factory=list)
    interruptions: int = 5  # of the steps and events


async def perform(name: str) -> None:
    script = context().resource(Script)
    await script.does[name]()
    script.finished.append(name)


class Box(DurableActor[int]):
    async def work(self, name: str) -> None:
        await perform(name)

    async def ping(self) -> None:
        pass


@workflow
async def job(flow: Flow, name: str, interruptions: int) -> None:
    await step(perform, retry=Retry(interruptions=interruptions))(name)


async def hear(event: Event[str]) -> None:
    await perform(event.payload)


def opened(store, script, **options):
    retry = Retry(interruptions=script.interruptions)
    readers = [
        Subscription(name, news, hear, where=name.__eq__, retry=retry)
        for name in script.does
        if name.startswith("event")
    ]
    options |= {"entities": [Box], "workflows": [job], "resources": {Script: script}}
    return Runtime(*readers, store=store, **options)


async def leave_work(store, script):
    async with Runtime(store=store) as client:
        for name in script.does:
            if name.startswith("message"):
                await client.entity(Box, name).send(Box.work, name)
            elif name.startswith("step"):
                await client.run(job, name).start(name, script.interruptions)
            else:
                await client.topic(news).publish(name)


async def given_up(runtime):
    letters = [each.path.rpartition("/")[2] for each in await runtime.stored_dead_letters()]
    return sorted(letters + [run.id for run in await runtime.runs() if run.status != "completed"])


async def main(store, culprit):
    async def die():
        await asyncio.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    script = Script(
        {kind: die if kind == culprit else lambda: asyncio.sleep(0.5) for kind in KINDS}
    )
    if not os.path.exists(store):
        await leave_work(store, script)
    async with opened(store, script) as runtime:
        await runtime.topic(news).drain()
        await runtime.entity(Box, "message").ask(Box.ping)
        while (await runtime.runs())[0].status not in ("completed", "stuck"):
            await asyncio.sleep(0.01)
        print(json.dumps(await given_up(runtime)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
