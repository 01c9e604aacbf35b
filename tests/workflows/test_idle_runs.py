"""A run that only waits stays in memory for as long as its replay is worth, within a total."""

import asyncio
from collections import Counter

import pytest

from regrow import Deadlock, Flow, RunFailed, Runtime, Signal, step, workflow
from regrow.testing import simulate
from regrow.workflows.execution import idle

go = Signal[int]("go")
passes = Counter()  # through a body, by the run's id


@step
async def produce(size: int) -> bytes:
    return bytes(size)


@workflow
async def listener(flow: Flow, calls: int, size: int = 0) -> None:
    passes[flow.id] += 1
    for _ in range(calls):
        await produce(size)
    while True:
        await flow.wait(go)


@workflow
async def child(flow: Flow) -> int:
    return await flow.wait(go)


@workflow
async def parent(flow: Flow, children: int) -> int:
    passes[flow.id] += 1
    return sum(await asyncio.gather(*(child() for _ in range(children))))


def run(scenario, *more):
    async def main():
        async with Runtime(store="runs.db", workflows=[listener, child, parent, *more]) as runtime:
            await scenario(runtime)

    passes.clear()
    simulate(main)


async def signal_after(seconds, *runs):
    await asyncio.sleep(seconds)
    for each in runs:
        await each.signal(go, 1)
    await asyncio.sleep(0.1)


def test_a_long_run_stays_between_signals_and_a_short_one_does_not():
    async def scenario(runtime):
        long = await runtime.run(listener, "long").start(100)
        short = await runtime.run(listener, "short").start(3)
        for _ in range(3):
            await signal_after(60, long, short)
        assert passes == {"long": 1, "short": 4}
        await signal_after(120, long)
        assert passes["long"] == 2

    run(scenario)


def test_a_parent_of_many_stays_while_its_children_come_and_go(monkeypatch):
    monkeypatch.setattr(idle, "MOST_IDLE", 5)

    async def scenario(runtime):
        top = await runtime.run(parent, "top").start(100)
        await asyncio.sleep(5)
        others = [await runtime.run(listener).start(0) for _ in range(10)]
        await signal_after(1, *others)
        first, *rest = [runtime.run(child, each.id) for each in await runtime.runs(workflow=child)]
        await signal_after(30, first)
        assert await top.status() == "waiting"
        await signal_after(30, *rest)
        assert await top.result() == 100
        assert passes["top"] == 1

    run(scenario)


def test_past_the_total_the_longest_idle_leaves_and_one_too_large_pushes_out_nobody(monkeypatch):
    monkeypatch.setattr(idle, "MOST_COSTLY_BYTES", 400_000)

    async def scenario(runtime):
        runs = []
        for id, size in (("a", 1_000), ("b", 1_000), ("c", 1_000), ("huge", 5_000)):
            runs.append(await runtime.run(listener, id).start(100, size))
            await asyncio.sleep(5)
        await signal_after(1, *reversed(runs))
        assert passes == {"a": 2, "b": 1, "c": 1, "huge": 2}

    run(scenario)


def test_a_run_that_stays_still_wakes_for_its_timer_and_its_deadline():
    woken = []

    @workflow(deadline=50)
    async def sleeper(flow: Flow) -> None:
        await asyncio.gather(*(produce(0) for _ in range(100)))
        await flow.sleep(20)
        woken.append(flow.id)
        await flow.wait(go)

    async def scenario(runtime):
        started = await runtime.run(sleeper).start()
        await asyncio.sleep(25)
        assert len(woken) == 1
        await asyncio.sleep(30)
        assert await started.status() == "failed"

    run(scenario, sleeper)


def test_a_cycle_through_a_parent_of_many_is_found():
    runtimes = []

    @workflow
    async def needy(flow: Flow) -> None:
        await runtimes[0].run(top, "top").result()

    @workflow
    async def top(flow: Flow) -> None:
        await asyncio.gather(*(needy() for _ in range(70)))

    async def scenario(runtime):
        runtimes.append(runtime)
        with pytest.raises(RunFailed, match=Deadlock.__name__):
            await runtime.run(top, "top").execute()

    run(scenario, needy, top)


def test_a_run_with_few_calls_and_many_tasks_stays_as_a_long_one_does():
    @workflow
    async def busy(flow: Flow) -> None:
        passes[flow.id] += 1
        await asyncio.gather(*(asyncio.sleep(0) for _ in range(100)))
        while True:
            await flow.wait(go)

    async def scenario(runtime):
        await signal_after(30, await runtime.run(busy, "busy").start())
        assert passes == {"busy": 1}

    run(scenario, busy)
