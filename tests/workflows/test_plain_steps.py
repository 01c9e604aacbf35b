"""The shortest way of a step, which is taken when nobody listens, means the same as any other."""

import asyncio
import gc
import math
import time
from typing import Any

import msgspec
import pytest

from regrow import (
    Actor,
    ActorStopped,
    Flow,
    Rejected,
    Retry,
    RunFailed,
    Runtime,
    Scheduling,
    StepFailed,
    context,
    step,
    workflow,
)
from regrow.actors.cell import Cell
from regrow.workflows.execution.cells import PlainStepCell, StepActor
from regrow.workflows.replay.body import Body
from tests.waiting import now, simulated


class Child(Actor):
    async def double(self, n: int) -> int:
        return 2 * n


@step(retry=Retry(attempts=1))
async def act(how: str) -> int:
    if how == "waits":
        await asyncio.sleep(0)
    elif how == "spends":
        context().spend("tokens", 3)
    elif how == "spawns":
        return await (await context().spawn(Child)).ask(Child.double, 4)
    elif how == "leaves a task":
        context().task(asyncio.Event().wait)
    elif how == "rejects":
        raise Rejected("no")
    elif how == "raises":
        raise ValueError("no")
    elif how == "misfits":
        return "one"
    return 1


WAYS = ["returns", "waits", "spends", "spawns", "leaves a task", "rejects", "raises", "misfits"]


@workflow
async def in_every_way(flow: Flow) -> list[str]:
    seen = []
    for how in WAYS * 2:
        try:
            seen.append(str(await act(how)))
        except (Rejected, StepFailed) as error:
            seen.append(str(error))
    return seen


async def test_a_run_has_the_same_record_whether_or_not_anybody_listens(store, monkeypatch):
    made, make = [], PlainStepCell.__init__
    monkeypatch.setattr(PlainStepCell, "__init__", lambda *args: made.append(make(*args)))

    async def record(runtime, id):
        run = runtime.run(in_every_way, id)
        result, history = await run.execute(), await run.history()
        assert all(each.usage.cpu > 0 and each.usage.wall > 0 for each in history)
        return result, [
            (each.status, each.attempts, each.errors, each.usage.spent, each.usage.storage > 0)
            for each in history
        ]

    async with Runtime(store=store, workflows=[in_every_way]) as runtime:
        unheard = await record(runtime, "a")
        assert len(made) == 2 * len(WAYS)
        runtime.subscribe(lambda event: None)
        assert await record(runtime, "b") == unheard
        assert len(made) == 2 * len(WAYS)


async def test_a_plain_steps_cell_has_every_field_of_a_cell():
    fields = {name for kind in Cell.__mro__ for name in vars(kind).get("__slots__", ())}

    @step
    async def looks() -> list[str]:
        cell = context()._cell
        assert type(cell) is PlainStepCell
        return [name for name in fields if not hasattr(cell, name)]

    @workflow
    async def body(flow: Flow) -> list[str]:
        return await looks()

    async with Runtime(store=":memory:", workflows=[body]) as runtime:
        assert len(fields) > 20 and await runtime.run(body).execute() == []


@pytest.mark.parametrize("eager", [False, True])
async def test_the_actor_of_a_step_that_has_ended_takes_no_message(eager):
    kept = []

    @step
    async def keeps() -> None:
        kept.append(context().me)

    @workflow
    async def body(flow: Flow) -> None:
        await keeps()

    scheduling = Scheduling(eager=eager)
    async with Runtime(store=":memory:", workflows=[body], scheduling=scheduling) as runtime:
        await runtime.run(body).execute()
        [ref], run = kept, StepActor.run
        with pytest.raises(ActorStopped):
            await ref.ask(run, print, (), {})
        with pytest.raises(ActorStopped):
            ref.tell(run, print, (), {})
        ref.kill()
        await ref.stop()


class Basket(msgspec.Struct):
    items: list[int]


async def test_a_step_and_its_body_share_no_value_that_can_change():
    returned = []

    @step
    async def fills(basket: Basket, loose: Any, maybe: list[int] | None) -> Basket:
        for items in basket.items, loose, maybe:
            items.append(1)
        returned.append(basket)
        return basket

    @step
    async def fills_anything(loose: Any) -> Any:
        loose.append(1)
        returned.append(loose)
        return loose

    @workflow
    async def body(flow: Flow) -> list[list[int]]:
        basket, loose, maybe = Basket([]), [], []
        (await fills(basket, loose, maybe)).items.append(2)
        (await fills_anything(loose)).append(2)
        return [basket.items, loose, maybe]

    async with Runtime(store=":memory:", workflows=[body]) as runtime:
        assert await runtime.run(body).execute() == [[], [], []]
    assert returned == [Basket([1]), [1]]


@pytest.mark.parametrize("kind", [float, float | None, Any])
async def test_a_result_of_nan_compares_as_it_will_on_replay(host, kind):
    found = []

    @step
    async def measures() -> kind:
        return math.nan

    @workflow
    async def body(flow: Flow) -> None:
        found.append(await measures() in [math.nan])  # true of that very object alone
        await flow.sleep(3600)

    await host.start(body)
    await host.reaches("waiting")
    await host.down_for(3600)
    await host.run().result()
    assert found == [False, False]


async def test_a_step_is_charged_the_time_that_it_computes_and_not_the_time_that_it_blocks():
    @step
    async def computes() -> None:
        for _ in range(100):
            until = time.thread_time() + 0.0003
            while time.thread_time() < until:
                pass
            await asyncio.sleep(0)

    @step
    async def blocks() -> None:
        time.sleep(0.05)

    @workflow
    async def body(flow: Flow) -> None:
        await computes()
        await blocks()

    async with Runtime(store=":memory:", workflows=[body]) as runtime:
        await (run := runtime.run(body)).execute()
        computed, blocked = await run.history()
    assert computed.usage.cpu >= 0.03
    assert blocked.usage.cpu < 0.025 < blocked.usage.wall


async def test_the_body_of_a_run_that_has_ended_is_freed_without_the_collector():
    def bodies():
        return sum(type(each) is Body for each in gc.get_objects())

    @workflow
    async def body(flow: Flow) -> int:
        return await act("returns") + await act("waits")

    async with Runtime(store=":memory:", workflows=[body]) as runtime:
        gc.collect()
        gc.disable()
        try:
            before = bodies()
            for _ in range(20):
                await runtime.run(body).execute()
            assert bodies() <= before + 1
        finally:
            gc.enable()


# A run that only goes from step to step must still notice all else.


@step
async def second() -> None:
    await asyncio.sleep(1)


async def step_for_ever():
    while True:
        await second()


@workflow(deadline=10.5)
async def until_its_deadline(flow: Flow) -> None:
    await step_for_ever()


@workflow
async def beside_a_sleep(flow: Flow) -> None:
    stepping = asyncio.create_task(step_for_ever())
    await flow.sleep(5.5)
    await flow.sleep(5)
    stepping.cancel()


@simulated
async def test_a_chain_of_steps_ends_at_its_deadline():
    async with Runtime(store="app.db", workflows=[until_its_deadline]) as runtime:
        run = runtime.run(until_its_deadline)
        with pytest.raises(RunFailed, match="deadline"):
            await run.execute()
        assert (await run.progress()).completed == 11


@simulated
async def test_sleeps_end_on_time_beside_a_chain_of_steps():
    async with Runtime(store="app.db", workflows=[beside_a_sleep]) as runtime:
        began, run = now(), runtime.run(beside_a_sleep)
        await run.execute()
        assert (await run.progress()).completed == 11 and now() - began < 12


async def test_a_sleep_beside_a_chain_of_steps_ends_when_the_clock_jumps_past_it(host):
    @step
    async def ticks(number: int) -> None:
        if number == 3:
            host.time.ahead = 3600  # as when a machine wakes from its own sleep

    @workflow
    async def body(flow: Flow) -> int:
        sleep, number = asyncio.create_task(flow.sleep(3600)), 0
        while not sleep.done() and number < 20:
            await ticks(number := number + 1)
        return number

    await host.start(body)
    assert await host.run().result() == 4


@simulated
async def test_a_chain_of_steps_can_be_looked_at_paused_and_resumed():
    async with Runtime(store="app.db", workflows=[until_its_deadline]) as runtime:
        run = await runtime.run(until_its_deadline).start()
        await asyncio.sleep(2.5)
        assert await run.status() == "running"
        await run.pause()
        await asyncio.sleep(3)
        assert (await run.status(), len(await run.history())) == ("paused", 3)
        await run.resume()
        await asyncio.sleep(2.5)
        assert len(await run.history()) == 6
