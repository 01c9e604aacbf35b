"""Runs that write from their bodies and their steps, and readers that resume in any process."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from functools import partial

from regrow import (
    Conflict,
    DurableActor,
    Flow,
    NotFound,
    Rejected,
    RunStuck,
    Runtime,
    Stream,
    context,
    step,
    workflow,
)
from tests.simulation.harness import (
    RETRY,
    UNSURE,
    a_while,
    audit,
    chance,
    dawdle,
    insist,
    no_internal_errors,
    serve,
    some_scheduling,
)

lines = Stream[str]("lines")
rounds = Stream[int]("rounds")

# A part is a name, how many words its step writes, and whether that step fails once.
Part = tuple[str, int, str]
Round = tuple[list[Part], bool, float]  # its parts, whether they run at once, and a pause


class Failed(set):
    """The parts whose step has had its one failure."""


class Nobody(DurableActor[dict[str, int]]):
    pass


@step(retry=RETRY)
async def speak(name: str, words: int, manner: str) -> str:
    ctx = context()
    for word in range(words):
        await ctx.write(lines, f"{name} word {word}")
        await dawdle()
    if manner != "well" and name not in (failed := ctx.resource(Failed)):
        failed.add(name)
        raise Rejected(name) if manner == "rejects" else OSError(name)
    return name


@workflow
async def speech(flow: Flow, plan: list[Round], number: int) -> None:
    async def give(part: Part) -> None:
        flow.write(lines, f"{await speak(*part)} done")

    parts, at_once, pause = plan[number]
    flow.write(rounds, number)
    await flow.map(give, parts, limit=len(parts) if at_once else 1)
    await flow.sleep(pause)
    flow.label(round=str(number))
    if number + 1 < len(plan):
        flow.continue_as_new(plan, number + 1)


def some_plan(id):
    def part(round, index):
        manner = random.choice(["well"] * 4 + ["flaky", "rejects"])
        return f"{id}.{round}.{index}", random.randint(0, 3), manner

    return [
        ([part(round, index) for index in range(random.randint(1, 3))], chance(0.5), a_while() * 9)
        for round in range(random.randint(1, 3))
    ]


class Reader:
    """Reads for a while at each turn, from where it was, in whatever process it then finds."""

    def __init__(self, id):
        self.id, self.items = id, []

    async def read_on(self, runtime):
        after = self.items[-1].position if self.items else 0
        async for item in runtime.run(speech, self.id).read(lines, after):
            self.items.append(item)

    async def __call__(self, runtime):
        with suppress(TimeoutError, NotFound, *UNSURE):
            async with asyncio.timeout(a_while() * 3):
                await self.read_on(runtime)


async def see_through(run, plan):
    await insist(partial(run.start, plan, 0))
    while True:
        with suppress(Conflict, *UNSURE):
            with suppress(Rejected, RunStuck):
                return await run.result()
            await run.retry()
        await asyncio.sleep(0.5)


def check_stored(plan, items):
    parts = [part for parts, _, _ in plan for part in parts]
    expected = [f"{name} done" for name, _, _ in parts]
    expected += [f"{name} word {word}" for name, words, _ in parts for word in range(words)]
    texts = [item.value for item in items]
    assert Counter(texts) == Counter(expected), f"stored {texts}"
    for name, words, _ in parts:
        own = [text for text in texts if text.startswith(f"{name} ")]
        assert own == [*(f"{name} word {word}" for word in range(words)), f"{name} done"], own


def check_reader(seen, stored):
    """What it saw, less what a later attempt of the same call voided, is what is stored."""
    positions = [item.position for item in seen]
    assert positions == sorted(set(positions)), f"repeated or out of order: {positions}"
    last = {item.call: item.attempt for item in seen}
    assert [item for item in seen if item.attempt == last[item.call]] == stored, (seen, stored)


async def streams():
    plans = {f"r{number}": some_plan(f"r{number}") for number in range(random.randint(1, 2))}
    readers = [Reader(random.choice(list(plans))) for _ in range(random.randint(1, 3))]
    followed = []

    def start(id):
        async def client(runtime):
            with suppress(*UNSURE):
                await runtime.run(speech, id).start(plans[id], 0)

        return client

    async def follow(runtime):
        """From the first item to the run's end, with no time limit to help it."""
        with suppress(NotFound, *UNSURE):
            await (reader := Reader(random.choice(list(plans)))).read_on(runtime)
            followed.append(reader)

    async def finish(runtime):
        following = asyncio.create_task(follow(runtime))
        try:
            for id, plan in plans.items():
                await see_through(runtime.run(speech, id), plan)
            await following
        finally:
            following.cancel()

    make_runtime = partial(
        Runtime,
        store="streams.db",
        workflows=[speech],
        entities=[Nobody],
        resources={Failed: Failed()},
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )
    clients = [[start(id) for id in plans], *([each] * random.randint(2, 6) for each in readers)]
    with no_internal_errors():
        await serve(make_runtime, clients, finish)
        async with audit(make_runtime, Nobody) as runtime:
            for id, plan in plans.items():
                its_readers = [each for each in (*readers, *followed) if each.id == id]
                for reader in (stored := Reader(id), *its_readers):
                    await insist(partial(reader.read_on, runtime))
                check_stored(plan, stored.items)
                for reader in its_readers:
                    check_reader(reader.items, stored.items)
                run = runtime.run(speech, id)
                assert [item.value async for item in run.read(rounds)] == list(range(len(plan)))
                assert await run.latest(lines) == stored.items[-1].value
                found = await runtime.runs(labels={"round": str(len(plan) - 1)})
                assert id in [each.id for each in found]
