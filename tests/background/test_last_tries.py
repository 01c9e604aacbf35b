"""The poison guard ends each crash loop, and holds up only work with deaths on record."""

import asyncio

import pytest

from regrow import (
    Budget,
    DurableActor,
    Event,
    Flow,
    Retry,
    Runtime,
    Subscription,
    Topic,
    step,
    workflow,
)
from regrow.testing import Process, simulate
from tests.waiting import now

news = Topic[int]("news")


class Box(DurableActor[int]):
    async def add(self) -> None:
        self.state += 1

    async def arm(self) -> None:
        self.ctx.every(1, Box.add)

    async def get(self) -> int:
        return self.state


@pytest.mark.parametrize("work", ["an ask", "a new event"])
@pytest.mark.parametrize(
    ("options", "deaths", "steps", "lasts"),
    [
        ({}, 4, 3, 100),
        ({"retry": Retry(interruptions=2), "budget": Budget(time=14400)}, 1, 1, 3600),
    ],
    ids=["defaults", "one death"],
)
def test_the_last_tries_of_steps_do_not_stop_actors_and_topics(work, options, deaths, steps, lasts):
    heard, processes, starts = asyncio.Event(), [], []

    @step(**options)
    async def export() -> None:
        await asyncio.sleep(lasts)

    @workflow
    async def job(flow: Flow) -> None:
        await export()

    async def hear(event: Event[int]) -> None:
        heard.set()

    async def serve():
        starts.append(None)
        reader = Subscription("s", news, hear)
        async with Runtime(reader, store="a.db", workflows=[job], entities=[Box]) as rt:
            if len(starts) == 1:
                await rt.entity(Box, "a").ask(Box.arm)
                for n in range(steps):
                    await rt.run(job, str(n)).start()
            if len(starts) <= deaths:  # of something else, such as a failed liveness probe
                await asyncio.sleep(5.5)
                await processes[0].crash()
            await asyncio.sleep(60)
            began, health = now(), rt.health()
            if work == "an ask":
                await rt.entity(Box, "a").ask(Box.get)
            else:
                await rt.topic(news).publish(1)
                await heard.wait()
            return now() - began, health

    async def main():
        processes.append(Process(serve))
        return await processes[0]

    waited, health = simulate(main)
    assert waited < 5 and health.ready
    assert ["waits for its turn" in each for each in health.problems] == [True] * (steps > 1)


@pytest.mark.parametrize("kills_at", [40, 53])
def test_a_step_that_kills_late_in_its_budget_spares_the_bystanders(kills_at):
    processes = []

    @step(budget=Budget(time=60))
    async def leak() -> None:
        await asyncio.sleep(kills_at)  # as a step does that runs out of memory
        await processes[-1].crash()

    @step
    async def healthy() -> None:
        await asyncio.sleep(45)

    @workflow
    async def bad(flow: Flow) -> None:
        await leak()

    @workflow
    async def good(flow: Flow) -> None:
        await healthy()

    async def serve():
        async with Runtime(store="a.db", workflows=[bad, good]) as rt:
            await rt.run(bad, "a").start()
            for n in range(3):
                await rt.run(good, f"g{n}").start()
            await asyncio.sleep(300)
            return [run.id for run in await rt.runs() if run.status != "completed"]

    async def main():
        processes.append(Process(serve))
        return await processes[-1]

    assert simulate(main) == ["a"]


@pytest.mark.parametrize(("kills_at", "lasts"), [(40, 15), (58, 15), (10, 45)])
@pytest.mark.parametrize("bystander", ["a repeating timer", "a backlog of events"])
def test_a_step_that_kills_late_in_its_budget_is_given_up_in_the_end(bystander, kills_at, lasts):
    processes, starts = [], []

    @step(budget=Budget(time=60))
    async def leak() -> None:
        await asyncio.sleep(kills_at)
        await processes[0].crash()

    @workflow
    async def bad(flow: Flow) -> None:
        await leak()

    class Poller(DurableActor[int]):
        async def arm(self) -> None:
            self.ctx.every(1, Poller.poll)

        async def poll(self) -> None:
            await asyncio.sleep(lasts)

    async def hear(event: Event[int]) -> None:
        await asyncio.sleep(lasts)

    async def serve():
        starts.append(None)
        reader = Subscription("s", news, hear)
        async with Runtime(reader, store="a.db", workflows=[bad], entities=[Poller]) as rt:
            if len(starts) == 1:
                await rt.run(bad, "a").start()
                if bystander == "a repeating timer":
                    await rt.entity(Poller, "p").ask(Poller.arm)
                else:
                    for n in range(100):
                        await rt.topic(news).publish(n)
            if len(starts) < 10:
                await asyncio.sleep(200)
            return [run.status for run in await rt.runs()], await rt.stored_dead_letters()

    async def main():
        processes.append(Process(serve))
        return await processes[0]

    assert simulate(main) == (["stuck"], [])
