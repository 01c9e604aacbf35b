"""Undo, across failures, cancels, deadlines and crashes."""

import asyncio
from contextlib import suppress

import pytest

from regrow import Conflict, Flow, RunCancelled, RunFailed, RunStuck, Signal, workflow
from tests.waiting import until
from tests.workflows.support import ONCE, Declined, do

go = Signal[None]("go")


async def booked(flow, name):
    await do(name)
    flow.undo(lambda: do(f"undo {name}"))


@workflow
async def saga(flow: Flow) -> None:
    for name in "abc":
        await booked(flow, name)


async def test_undo_actions_run_last_first_and_go_on_after_a_crash(host):
    host.world.failures["c"] = [Declined()]
    host.world.hold("undo a")
    await host.start(saga)
    await host.world.begun("undo a")
    assert await host.run().status() == "undoing"
    await host.crash()
    host.world.release()
    with pytest.raises(Declined):
        await host.run().result()
    assert host.world.done == ["a", "b", "undo b", "undo a"] and host.world.starts("undo b") == 1
    with pytest.raises(Conflict, match="undone"):
        await host.run().retry()


async def test_running_steps_finish_before_undo_begins_and_no_new_one_starts(host):
    @workflow
    async def job(flow: Flow) -> None:
        async def branch():
            await booked(flow, "slow")
            await do("never")

        await asyncio.gather(branch(), do("bad"))

    host.world.hold("slow")
    host.world.failures["bad"] = [Declined()]
    run = await host.start(job)
    await host.says("failed")
    host.world.release()
    with pytest.raises(Declined):
        await run.result()
    assert host.world.done == ["slow", "undo slow"] and not host.world.starts("never")


async def test_a_failed_undo_leaves_the_run_stuck_until_it_is_retried(host):
    host.world.failures = {"c": [Declined("c")], "undo b": [OSError("bank down")] * 3}
    run = await host.start(saga)
    with pytest.raises(RunStuck, match=r"undo action failed.*bank down"):
        await run.result()
    await host.restart()
    assert await host.run().status() == "stuck"
    await host.run().retry()
    with pytest.raises(Declined):
        await host.run().result()
    assert host.world.done == ["a", "b", "undo b", "undo a"] and host.world.starts("c") == 1


@pytest.mark.parametrize("crash", [False, True])
async def test_a_cancelled_attempt_finishes_first_so_that_its_undo_is_not_lost(host, crash):
    host.world.hold("b")
    await host.start(saga)
    await host.world.begun("b")
    await host.run().cancel()
    if crash:
        await host.crash()
    host.world.release()
    with pytest.raises(RunCancelled):
        await host.run().result()
    assert host.world.done == ["a", "b", "undo b", "undo a"]


async def test_a_body_that_returns_before_the_cancel_reaches_it_is_completed(host):
    host.world.hold("c")
    run = await host.start(saga)
    await host.world.begun("c")
    await run.cancel()
    host.world.release()
    await run.result()
    assert host.world.done == ["a", "b", "c"]


async def test_a_cancel_is_not_lost_in_a_task_that_the_body_awaits(host):
    @workflow
    async def job(flow: Flow) -> None:
        await asyncio.create_task(do("a"))
        await do("never")

    host.world.hold("a")
    run = await host.start(job)
    await host.world.begun("a")
    await run.cancel()
    host.world.release()
    with pytest.raises(RunCancelled):
        await run.result()
    assert host.world.done == ["a"]


async def test_a_cancel_that_a_task_group_took_back_hits_no_later_call(host):
    @workflow
    async def job(flow: Flow) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(do("bad"))
                await do("slow")
        except* Declined:
            pass
        await do("after")

    host.world.hold("slow")
    host.world.failures["bad"] = [Declined()]
    run = await host.start(job)
    await host.says("failed")
    host.world.release()
    await run.result()
    assert host.world.done == ["slow", "after"]


@pytest.mark.parametrize("how", ["cancel", "deadline"])
async def test_finally_blocks_may_call_steps_and_undo_follows(host, how):
    @workflow(deadline=3600)
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        try:
            await flow.wait(go)
        finally:
            await do("finally")

    await host.start(job)
    await host.reaches("waiting")
    await host.down_for(3600 if how == "deadline" else 0)
    if how == "cancel":
        await host.run().cancel()
    with pytest.raises(RunCancelled if how == "cancel" else RunFailed, match=how):
        await host.run().result()
    assert host.world.done == ["finally", "undo"]


@pytest.mark.parametrize("state", ["paused", "stuck"])
async def test_a_run_past_its_deadline_fails_even_if_it_is_paused_or_stuck_on_a_bug(host, state):
    @workflow(deadline=3600)
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        await do("a")
        await (flow.wait(go) if state == "paused" else flow.typo())

    run = await host.start(job)
    if state == "paused":
        await host.reaches("waiting")
        await run.pause()
    await host.reaches(state)
    await host.down_for(3600)
    await host.reaches("failed")
    assert host.world.done == ["a", "undo"]
    assert "deadline" in await host.run().explain()


@pytest.mark.parametrize("call", ["wait", "step"])
async def test_a_body_that_swallows_every_cancel_still_ends(host, call):
    @workflow(deadline=3600)
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        with suppress(asyncio.CancelledError):
            await flow.wait(go)
        while True:
            with suppress(asyncio.CancelledError):
                await (flow.wait(go) if call == "wait" else do("again"))

    await host.start(job)
    await host.reaches("waiting")
    await host.down_for(3600)
    with pytest.raises(RunFailed, match="deadline"):
        await host.run().result()
    assert host.world.done[-1] == "undo"


async def test_a_bug_undoes_nothing_until_the_run_is_cancelled(host):
    @workflow
    async def job(flow: Flow) -> None:
        await booked(flow, "a")
        {}["typo"]

    run = await host.start(job)
    with pytest.raises(RunStuck, match=r"KeyError: 'typo' at test_undo\.py") as raised:
        await run.result()
    assert isinstance(raised.value.__cause__, KeyError) and host.world.done == ["a"]
    assert '{}["typo"]' in await run.explain()
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    assert host.world.done == ["a", "undo a"]


async def test_abandoning_runs_no_code_and_no_undo(host):
    host.world.hold("b")
    run = await host.start(saga)
    await host.world.begun("b")
    await run.abandon()
    with pytest.raises(RunCancelled, match="abandoned"):
        await run.result()
    await host.restart()
    assert host.world.done == ["a"]
    assert await host.outline() == [("do", "completed"), ("do", "cancelled")]


async def test_a_retry_repeats_the_failed_step_and_not_one_that_was_worked_around(host):
    once = do.using(retry=ONCE)

    @workflow
    async def job(flow: Flow) -> str:
        try:
            await do("card")
        except Declined:
            await do("invoice")
        try:
            return await once("ship")
        finally:
            await do("tidy")

    host.world.failures = {"card": [Declined()], "ship": [OSError(), OSError()]}
    await host.start(job)
    for _ in range(2):
        with pytest.raises(RunFailed):
            await host.run().result()
        await host.restart()
        await host.run().retry()
    assert await host.run().result() == "ship"
    assert [host.world.starts(name) for name in ("card", "invoice", "ship", "tidy")] == [1, 1, 3, 1]
    with pytest.raises(Conflict, match="completed"):
        await host.run().retry()


async def test_a_retry_takes_up_the_branches_that_the_failure_cancelled(host):
    @workflow
    async def job(flow: Flow) -> None:
        async def branch():
            await flow.wait(go)
            await do("late")

        async with asyncio.TaskGroup() as group:
            group.create_task(branch())
            group.create_task(do("bad"))

    host.world.failures["bad"] = [Declined()]
    run = await host.start(job)
    with pytest.raises(Declined):
        await run.result()
    await run.retry()
    await run.signal(go, None)
    await run.result()
    assert sorted(host.world.done) == ["bad", "late"]


async def test_a_retry_after_the_deadline_gets_a_new_one(host):
    async def job(flow: Flow) -> None:
        await flow.wait(go)

    await host.start(workflow(job, deadline=0.02))
    await host.reaches("failed")
    await host.restart(workflow(job))
    await host.run().retry()
    await host.run().signal(go, None)
    await host.run().result()


async def test_a_cancel_that_comes_as_a_generation_ends_reaches_the_next(host):
    @workflow
    async def job(flow: Flow, first: bool) -> None:
        if first:
            await flow.race(do("loser"), do("winner"))
            flow.continue_as_new(False)
        await do("never")

    host.world.hold("loser")
    run = await host.start(job, True)
    await until(lambda: host.world.done)
    await run.status()
    await run.cancel()
    host.world.release()
    with pytest.raises(RunCancelled):
        await run.result()
    assert not host.world.starts("never")


async def test_a_step_that_waits_for_the_place_of_one_that_fails_the_run_never_starts(host):
    @workflow
    async def job(flow: Flow) -> None:
        await asyncio.gather(*map(do.using(concurrency=1), "abc"))

    host.world.failures["a"] = [Declined()]
    with pytest.raises(Declined):
        await (await host.start(job)).result()
    assert host.world.events == ["+a"]


async def test_a_race_does_not_wait_for_its_loser_whose_effect_can_still_be_undone(host):
    @workflow
    async def job(flow: Flow) -> None:
        await flow.race(booked(flow, "slow"), flow.wait(go))
        await do("next")
        raise Declined

    host.world.hold("slow")
    run = await host.start(job)
    await host.world.begun("slow")
    await run.signal(go, None)
    await until(lambda: host.world.done == ["next"])
    await host.crash()
    host.world.release()
    with pytest.raises(Declined):
        await host.run().result()
    assert host.world.done == ["next", "slow", "undo slow"]


@pytest.mark.parametrize("how", ["shutdown", "kill"])
async def test_a_cancelled_attempt_that_is_cut_off_still_finishes_and_is_undone(host, how):
    host.world.hold("b")
    run = await host.start(saga, shutdown=0)
    await host.world.begun("b")
    await run.cancel()
    await run.status()
    if how == "shutdown":
        await host.restart()
    else:
        next(info for info in host.runtime.actors() if info.kind == "step").ref.kill()
    await until(lambda: host.world.starts("b") == 2)
    host.world.release()
    with pytest.raises(RunCancelled):
        await host.run().result()
    assert host.world.done == ["a", "b", "undo b", "undo a"]


async def test_a_pending_run_fails_at_its_deadline_without_starting(host):
    @workflow(concurrency=1, deadline=3600)
    async def job(flow: Flow, name: str) -> None:
        await do(name)
        await flow.wait(go)

    await host.start(job, "first")
    await host.reaches("waiting")
    await host.run("second").start("second")
    await host.down_for(3600)
    with pytest.raises(RunFailed, match="deadline"):
        await host.run("second").result()
    assert host.world.done == ["first"]


async def test_undo_after_the_deadline_may_sleep_and_run_a_child(host):
    @workflow
    async def refund(flow: Flow) -> None:
        await flow.sleep(0.001)
        await do("refund")

    @workflow(deadline=3600)
    async def job(flow: Flow) -> None:
        flow.undo(refund)
        flow.undo(lambda: flow.sleep(0.001))
        await flow.wait(go)

    await host.start(job, also=[refund])
    await host.reaches("waiting")
    await host.down_for(3600)
    with pytest.raises(RunFailed, match="deadline"):
        await host.run().result()
    assert host.world.done == ["refund"]


async def test_a_signal_that_was_queued_when_a_run_failed_is_there_for_its_retry(host):
    @workflow
    async def job(flow: Flow) -> None:
        await do("a")
        await flow.wait(go, timeout=0)

    host.world.hold("a")
    host.world.failures["a"] = [Declined()]
    await (await host.start(job)).signal(go, None)
    host.world.release()
    await host.reaches("failed")
    await host.restart()
    await host.run().retry()
    await host.run().result()
