import asyncio

import pytest

from regrow import Deadlock, Flow, Rejected, RunFailed, Runtime, Signal, context, step, workflow
from regrow.testing import simulate
from tests.workflows.support import ONCE

go = Signal[None]("go")


@workflow(concurrency=1)
async def solo(flow: Flow, how: str) -> str:
    if how == "direct":
        return await flow.run(solo, "inner").execute("")
    if how == "child":
        return await relay()
    if how == "another":
        return await flow.run(relay, "between").execute()
    if how == "step":
        return await wait_in_a_step(None)
    if how == "impatient step":
        return await wait_in_a_step(1)
    if how == "race":
        await flow.race(flow.run(solo, "inner").execute(""), flow.wait(go))
    return "done"


@workflow(concurrency=1)
async def relay(flow: Flow) -> str:
    return await flow.run(solo, "inner").execute("")


@step(retry=ONCE)
async def wait_in_a_step(timeout: float | None) -> str:
    try:
        return await asyncio.wait_for(context().run(solo, "inner").execute(""), timeout)
    except TimeoutError:
        return "queued"


def root_of(error):
    while error.__cause__ is not None:
        error = error.__cause__
    return error


@pytest.mark.parametrize("how", ["direct", "child", "another"])
async def test_a_run_that_waits_for_one_that_needs_its_place_gets_a_deadlock(host, how):
    run = await host.start(solo, how, also=[relay])
    with pytest.raises(RunFailed, match="concurrency of solo") as failed:
        await run.result()
    cause = root_of(failed.value)
    assert isinstance(cause, Deadlock) and "'r'" in str(cause) and "'inner'" in str(cause)
    assert await host.run("inner").result() == "done"


@workflow(concurrency=2)
async def pair(flow: Flow, other: str) -> str:
    if not other:
        return "done"
    await flow.wait(go)
    try:
        return await flow.run(pair, other).result()
    except Deadlock:
        return "deadlock"


async def test_of_the_runs_that_block_every_place_one_gets_a_deadlock_after_a_restart_too(host):
    await host.open(pair)
    first, second = await host.run("a").start("c"), await host.run("b").start("c")
    await host.run("c").start("")
    await first.signal(go, None)
    await host.says("the result of run c", "a")
    await host.restart()
    await host.run("b").signal(go, None)
    assert {await host.run(run.id).result() for run in (first, second)} == {"done", "deadlock"}


async def test_runs_that_wait_for_each_others_results_get_one_deadlock(host):
    await host.open(pair)
    runs = [await host.run("a").start("b"), await host.run("b").start("a")]
    for run in runs:
        await run.signal(go, None)
    assert [await run.result() for run in runs] == ["deadlock", "deadlock"]


async def test_a_run_that_waits_for_its_own_result_gets_a_deadlock(host):
    run = await host.start(pair, "r")
    await run.signal(go, None)
    assert await run.result() == "deadlock"


def test_a_wait_that_something_else_can_end_is_no_deadlock():
    async def scenario():
        async with Runtime(store=":memory:", workflows=[solo, relay]) as runtime:
            run = await runtime.run(solo, "r").start("race")
            await asyncio.sleep(3600)
            await run.signal(go, None)
            assert await run.result() == "done"

    simulate(scenario)


def test_a_steps_wait_ends_by_its_own_timeout_or_its_time_budget():
    async def scenario():
        async with Runtime(store=":memory:", workflows=[solo]) as runtime:
            with pytest.raises(RunFailed, match=r"StepFailed.*time budget"):
                await runtime.run(solo).execute("step")
            assert await runtime.run(solo, "inner").result() == "done"
        async with Runtime(store=":memory:", workflows=[solo]) as runtime:
            assert await runtime.run(solo).execute("impatient step") == "queued"

    simulate(scenario)


def test_an_undo_action_that_waits_for_its_own_runs_place_gets_a_deadlock():
    @workflow(concurrency=1)
    async def transfer(flow: Flow, amount: int) -> None:
        if amount > 0:
            flow.undo(lambda: flow.run(transfer, "back").execute(-amount))
            raise Rejected("declined")

    async def main():
        async with Runtime(store=":memory:", workflows=[transfer]) as runtime:
            run = await runtime.run(transfer, "r").start(5)
            await asyncio.sleep(3600)
            return await run.explain()

    assert "wait for each other" in simulate(main)


def test_a_cycle_that_a_resume_closes_gets_a_deadlock():
    @workflow(concurrency=1)
    async def job(flow: Flow, first: bool) -> None:
        if first:
            await flow.wait(go)
            await flow.run(job, "second").result()

    async def main():
        async with Runtime(store=":memory:", workflows=[job]) as runtime:
            first = await runtime.run(job, "first").start(True)
            second = await runtime.run(job, "second").start(False)
            await second.pause()
            await first.signal(go, None)
            await asyncio.sleep(10)
            await second.resume()
            await asyncio.sleep(3600)
            return await first.status(), await second.status()

    assert simulate(main) == ("failed", "completed")
