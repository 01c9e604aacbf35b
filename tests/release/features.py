"""A program that leaves, in an encrypted store, a little of all that format 1 could not hold.

`python -m tests.release.features` adds its store to stores/. Change nothing here that an older file
relies on.
"""

import asyncio
import tempfile
from datetime import timedelta
from pathlib import Path

from regrow import (
    Encryption,
    Flow,
    Limit,
    Question,
    Runtime,
    Schedule,
    Signal,
    Stream,
    context,
    step,
    workflow,
)
from regrow.storage.migrations import current_format
from tests.release.program import AGES, STORES, World, run_as_imported

KEY = bytes(range(32))
LONGEST_PERIOD = timedelta(days=3_600)
PAGES = 50  # enough to move a journal's changes to `calls`

words = Stream[str]("words")
title = Question[str, str]("title")
go = Signal[None]("go")
one_each = Limit("one for each tenant", concurrency=1, per_group=True)
rarely = Limit("rarely", rate=(1, LONGEST_PERIOD))


@step(match=lambda world, text: text)
async def say(world: World, text: str) -> str:
    await context().write(words, text)
    await world.do(text)
    return text


@step
async def page(text: str) -> int:
    await context().resource(World).do("page")
    return len(text)


@step(limits=[rarely])
async def rare() -> None:
    await context().resource(World).do("rare")


def bodies(world):
    async def shout(text: str) -> str:
        return text.upper()

    @workflow(name="talk", deadline=AGES)
    async def talk(flow: Flow) -> list[str]:
        flow.write(words, "from the body")
        flow.label(stage="talking")
        said = [await say(world, "quick word")]
        try:
            async with asyncio.timeout(0.01):
                await flow.wait(go)
        except TimeoutError:
            said.append("timed out")
        async with asyncio.timeout(AGES.total_seconds() / 2):
            said.append(await flow.answer(title, shout))
            said.append(await say(world, "slow word"))
            said.append(await flow.answer(title, shout))
        return said

    @workflow(name="queued", deadline=AGES, limits=[one_each])
    async def queued(flow: Flow, name: str) -> str:
        await flow.wait(go)
        return name

    @workflow(name="book", deadline=AGES)
    async def book(flow: Flow) -> int:
        length = sum([await page("x" * 4_000) for _ in range(PAGES)])
        await rare()
        await flow.wait(go)
        return length

    @workflow(name="late", deadline=AGES)
    async def late(flow: Flow) -> None:
        await rare()

    return talk, queued, book, late


def runtime_on(store, world, workflows, **options):
    return Runtime(
        store=store,
        workflows=workflows,
        resources={World: world},
        encryption=Encryption(KEY),
        keep=None,
        **options,
    )


async def until(run, text):
    while text not in await run.explain():
        await asyncio.sleep(0.01)


async def fill(runtime, world, talk, queued, book, late):
    talking = await runtime.run(talk, "talk", labels={"customer": "née"}, group="a").start()
    assert await talking.ask(title, "first", key="once") == "FIRST"
    await world.held.get()
    asking = asyncio.create_task(talking.ask(title, "second", key="queued"))
    await until(await runtime.run(queued, "holder", group="a").start("holder"), "signal")
    await runtime.run(queued, "usual", group="a").start("usual")
    await runtime.run(queued, "urgent", group="a", priority=5).start("urgent")
    await until(await runtime.run(book, "book").start(), "signal")
    await until(await runtime.run(late, "over the rate").start(), "rarely")
    await runtime.run(late, "delayed", delay=AGES / 2).start()
    await runtime.schedule(Schedule("centenary", late, every=AGES))
    asking.cancel()


async def main():
    world = World(frozen=True)
    workflows = bodies(world)
    with tempfile.TemporaryDirectory() as folder:
        async with runtime_on(Path(folder) / "live.db", world, workflows, shutdown=0) as runtime:
            await fill(runtime, world, *workflows)
            await runtime.backup(STORES / f"format-{current_format()}-features.db")


if __name__ == "__main__":
    run_as_imported(__spec__.name, __file__)
