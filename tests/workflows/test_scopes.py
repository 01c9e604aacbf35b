"""anyio's task groups and cancel scopes in a body."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from regrow import Flow, RunCancelled, Signal, workflow
from tests.internals import engine_of
from tests.waiting import until
from tests.workflows.support import Declined, do

go, late = Signal[None]("go"), Signal[None]("late")


async def finishes_after_a_replay(host, result=None):
    await host.says("'late'")
    events = list(host.world.events)
    await host.restart()
    assert await host.runtime.dry_run() == []
    await host.run().signal(late, None)
    assert await host.run().result() == result
    assert host.world.events == events


async def test_a_task_group_waits_for_the_running_step_of_a_failed_tasks_sibling(host):
    woken = []

    @workflow
    async def job(flow: Flow) -> None:
        async def fails():
            await flow.wait(go)
            raise Declined

        async def sleeps():
            try:
                await flow.sleep(3600)
            finally:
                woken.append(True)

        async def works():
            try:
                await do("slow")
                await do("never")
            finally:
                with anyio.CancelScope(shield=True):
                    await do("tidy")

        try:
            async with anyio.create_task_group() as group:
                group.start_soon(works)
                group.start_soon(sleeps)
                group.start_soon(fails)
        except* Declined:
            await do("caught")
        await flow.wait(late)

    host.world.hold("slow")
    run = await host.start(job)
    await host.world.begun("slow")
    await run.signal(go, None)
    await until(lambda: woken)
    host.world.release()
    await finishes_after_a_replay(host)
    assert host.world.done == ["slow", "tidy", "caught"]


async def in_asyncio_group(flow):
    async with asyncio.TaskGroup() as group:
        group.create_task(do("slow"))
        group.create_task(flow.sleep(3600))


async def in_anyio_group(flow):
    async with anyio.create_task_group() as group:
        group.start_soon(do, "slow")
        group.start_soon(in_asyncio_group, flow)


async def outlasting_cancels(flow):
    task = asyncio.ensure_future(do("slow"))
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)


INSIDE = {
    "a step": lambda flow: do("slow"),
    "asyncio.TaskGroup": in_asyncio_group,
    "nested groups": in_anyio_group,
    "gather": lambda flow: asyncio.gather(do("slow"), do("slow")),
    "map": lambda flow: flow.map(do, ["slow", "slow", "never"], limit=2),
    "race": lambda flow: flow.race(do("slow"), flow.sleep(3600)),
    "shield": outlasting_cancels,
}


@pytest.mark.parametrize("inside", INSIDE)
async def test_a_cancelled_scope_catches_its_own_cancel_whatever_waits_in_it(host, inside):
    cancelled = asyncio.Event()

    @workflow
    async def job(flow: Flow) -> bool:
        async def cancel():
            await flow.wait(go)
            scope.cancel()
            cancelled.set()

        task = asyncio.create_task(cancel())
        with anyio.CancelScope() as scope:
            await INSIDE[inside](flow)
            await do("never")
        await task
        await flow.wait(late)
        return scope.cancelled_caught and not asyncio.current_task().cancelling()

    host.world.hold("slow")
    run = await host.start(job)
    await host.world.begun("slow")
    await run.signal(go, None)
    await until(cancelled.is_set)
    host.world.release()
    await finishes_after_a_replay(host, True)
    assert set(host.world.done) == {"slow"}


@workflow
async def grouped(flow: Flow) -> None:
    async def branch(name):
        try:
            async with asyncio.TaskGroup() as inner:
                inner.create_task(flow.wait(go))
        finally:
            with anyio.CancelScope(shield=True):
                await do(f"tidy {name}")

    flow.undo(lambda: do("undo"))
    async with anyio.create_task_group() as group:
        for name in "ab":
            group.start_soon(branch, name)


@pytest.mark.parametrize("first", ["nothing", "pause", "eviction", "restart"])
async def test_a_run_in_a_task_group_leaves_memory_quietly_and_is_cancelled(host, first, caplog):
    run = await host.start(grouped)
    await host.reaches("waiting")
    if first == "pause":
        await run.pause()
    elif first == "eviction":
        await until(lambda: not engine_of(host.runtime).loaded.runs)
    elif first == "restart":
        await host.restart()
    assert host.world.events == []
    await host.run().cancel()
    with pytest.raises(RunCancelled):
        await host.run().result()
    assert sorted(host.world.done) == ["tidy a", "tidy b", "undo"]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_the_cancel_of_a_run_waits_until_a_shielded_scope_is_left(host):
    @workflow
    async def job(flow: Flow) -> None:
        with anyio.CancelScope(shield=True):
            await do("debit")
            await do("credit")
        await do("never")

    host.world.hold("debit")
    run = await host.start(job)
    await host.world.begun("debit")
    await run.cancel()
    host.world.release()
    with pytest.raises(RunCancelled):
        await run.result()
    assert host.world.done == ["debit", "credit"]


async def test_a_cancelled_scope_wakes_its_tasks_in_the_order_of_their_start(host):
    @workflow
    async def job(flow: Flow) -> list[int]:
        woken = []

        async def idle(number):
            try:
                await anyio.Event().wait()
            finally:
                woken.append(number)

        async with anyio.create_task_group() as group:
            for number in range(30):
                group.start_soon(idle, number)
            await do("a")
            group.cancel_scope.cancel()
        return woken

    assert await (await host.start(job)).result() == list(range(30))
