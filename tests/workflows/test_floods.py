"""Commands that come faster than their runs can act on them do not pile those up in memory."""

import asyncio

import pytest

from regrow import Actor, Flow, Runtime, Scheduling, Signal, workflow
from regrow.workflows.engine import loaded_runs

MOST, PAGE, RUNS = 10, 20, 200
ONE_TURN_A_PASS = Scheduling(slice=1e-9)

go = Signal[int]("go")


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr(loaded_runs, "MANY_LOADED", MOST)


@pytest.mark.parametrize("command", ["start", "signal"])
@pytest.mark.slow
async def test_a_flood_goes_no_faster_than_the_runs_take_their_turns(command):
    acted = {"start": set(), "signal": set()}

    @workflow
    async def waiter(flow: Flow) -> None:
        acted["start"].add(flow.id)
        await flow.wait(go)
        acted["signal"].add(flow.id)

    async with Runtime(store=":memory:", workflows=[waiter], scheduling=ONE_TURN_A_PASS) as runtime:
        runs = [runtime.run(waiter, str(n)) for n in range(RUNS)]
        if command == "signal":
            for run in runs:
                await run.start()
                assert await run.status() == "waiting"
        for sent in range(PAGE, RUNS + 1, PAGE):
            page = runs[sent - PAGE : sent]
            await asyncio.gather(
                *(run.start() if command == "start" else run.signal(go, 1) for run in page)
            )
            assert sent - len(acted[command]) <= MOST


async def test_actors_that_are_always_busy_do_not_keep_a_start_from_returning():
    class Busy(Actor):
        async def again(self) -> None:
            if not started:
                self.ctx.me.tell(Busy.again)

    @workflow
    async def waiter(flow: Flow) -> None:
        await flow.wait(go)

    started = None
    async with Runtime(store=":memory:", workflows=[waiter], scheduling=ONE_TURN_A_PASS) as runtime:
        for each in [await runtime.spawn(Busy) for _ in range(MOST)]:
            each.tell(Busy.again)
        started = await asyncio.gather(*(runtime.run(waiter).start() for _ in range(PAGE)))
        assert {await run.status() for run in started} == {"waiting"}
