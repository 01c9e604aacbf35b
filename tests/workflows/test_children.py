"""Child runs, and all that they share with their parent."""

import asyncio

import pytest

from regrow import Conflict, Flow, RunCancelled, RunFailed, RunStuck, Signal, workflow
from tests.waiting import until
from tests.workflows.support import Declined, do

go = Signal[None]("go")


@workflow
async def child(flow: Flow, name: str, waits: bool = False) -> str:
    await do(name)
    flow.undo(lambda: do(f"undo {name}"))
    if waits:
        await flow.wait(go)
    return await do(f"{name}2")


@workflow(deadline=3600, concurrency=1)
async def parent(flow: Flow) -> list[str]:
    flow.undo(lambda: do("undo parent"))
    return [await child("a"), await child("b", waits=True)]


async def waiting_child(host):
    await host.start(parent, also=[child])
    await host.reaches("waiting")
    [info] = await host.runtime.runs(workflow=child, status="waiting")
    assert info.parent == "r"
    return info.id


async def test_a_parent_waits_for_its_child_across_restarts(host):
    id = await waiting_child(host)
    await host.restart()
    assert id in await host.run().explain()
    await host.run(id, child).signal(go, None)
    assert await host.run().result() == ["a2", "b2"]
    assert await host.outline() == [("child", "completed")] * 2
    assert (await host.run().usage()).steps == 6


@pytest.mark.parametrize("how", ["cancel", "deadline"])
async def test_a_child_is_stopped_with_its_parent_and_a_completed_one_is_not_undone(host, how):
    id = await waiting_child(host)
    await host.down_for(3600 if how == "deadline" else 0)
    if how == "cancel":
        await host.run().cancel()
    with pytest.raises(RunCancelled if how == "cancel" else RunFailed, match=how):
        await host.run().result()
    assert host.world.done == ["a", "a2", "b", "undo b", "undo parent"]
    assert await host.run(id, child).status() == await host.run().status()


async def test_a_child_is_paused_and_abandoned_with_its_parent(host):
    id = await waiting_child(host)
    await host.run().pause()
    await host.restart()
    await host.run(id, child).signal(go, None)
    await host.reaches("paused", id)
    host.world.hold("b2")
    await host.run().resume()
    await host.world.begun("b2")
    await host.run().abandon()
    await host.reaches("cancelled", id)
    assert host.world.done == ["a", "a2", "b"]


@pytest.mark.parametrize(("failing", "starts"), [("a", 2), ("a2", 2)])
async def test_a_childs_rejection_reaches_its_parent_whose_retry_tries_it_again(
    host, failing, starts
):
    @workflow
    async def job(flow: Flow) -> str:
        return await child("a")

    host.world.failures[failing] = [Declined()]
    run = await host.start(job, also=[child])
    with pytest.raises(Declined):
        await run.result()
    [info] = await host.runtime.runs(workflow=child)
    with pytest.raises(Conflict):
        await host.run(info.id, child).retry()
    await run.retry()
    assert await run.result() == "a2"
    assert host.world.starts("a") == starts


async def test_a_stuck_child_shows_in_its_parent_and_both_heal(host):
    broken = True

    @workflow
    async def fragile(flow: Flow) -> int:
        return 1 // (not broken)

    @workflow
    async def job(flow: Flow) -> int:
        return await fragile()

    run = await host.start(job, also=[fragile])
    with pytest.raises(RunStuck, match=r"child is stuck.*ZeroDivisionError"):
        await run.result()
    broken = False
    await host.restart()
    assert await host.run().result() == 1


async def test_a_child_that_is_not_registered_leaves_its_parent_stuck(host):
    with pytest.raises(RunStuck, match="'child', which is not registered"):
        await (await host.start(parent)).result()
    await host.restart(parent, child)
    await host.reaches("waiting")


async def test_children_share_their_parents_max_steps(host):
    @workflow(max_steps=8)
    async def job(flow: Flow) -> None:
        for name in "abcd":
            await child(name)
            await flow.wait(go)

    await host.start(job, also=[child])
    await host.reaches("waiting")
    await host.restart()
    for _ in range(2):
        await host.run().signal(go, None)
    with pytest.raises(RunFailed, match="max_steps of 8"):
        await host.run().result()
    assert host.world.done == ["a", "a2", "b", "b2", "c", "undo c"]


async def test_children_nest_to_a_limit(host):
    @workflow
    async def deeper(flow: Flow) -> None:
        await deeper()

    with pytest.raises(RunFailed, match="50 deep"):
        await (await host.start(deeper)).result()
    await until(lambda: not host.runtime.actors())


async def test_many_children_run_side_by_side_through_a_crash(host):
    @workflow
    async def job(flow: Flow) -> list[str]:
        return list(await asyncio.gather(*(child(str(n)) for n in range(30))))

    host.world.hold("7")
    await host.start(job, also=[child])
    await host.world.begun("7")
    await host.crash()
    host.world.release()
    assert await host.run().result() == [f"{n}2" for n in range(30)]
    assert len(host.world.done) == 60


async def test_a_child_that_is_undoing_when_its_parent_is_cancelled_finishes_that(host):
    host.world.failures["a2"] = [Declined()]
    host.world.hold("undo a")
    run = await host.start(parent, also=[child])
    await host.world.begun("undo a")
    await run.cancel()
    await host.crash()
    host.world.release()
    with pytest.raises(RunCancelled):
        await host.run().result()
    assert host.world.done == ["a", "undo a", "undo parent"]


async def test_a_child_whose_undo_fails_keeps_its_cancelled_parent_stuck_until_a_retry(host):
    await waiting_child(host)
    host.world.failures["undo b"] = [OSError("bank down")] * 3
    await host.run().cancel()
    with pytest.raises(RunStuck, match="bank down"):
        await host.run().result()
    await host.restart()
    await host.run().retry()
    with pytest.raises(RunCancelled):
        await host.run().result()
    assert host.world.done == ["a", "a2", "b", "undo b", "undo parent"]


async def test_a_child_that_continues_as_new_still_answers_its_parent(host):
    @workflow
    async def countdown(flow: Flow, left: int) -> str:
        await do(str(left))
        if left:
            flow.continue_as_new(left - 1)
        return "lift-off"

    @workflow
    async def job(flow: Flow) -> str:
        return await countdown(2)

    host.world.hold("1")
    await host.start(job, also=[countdown])
    await host.world.begun("1")
    await host.crash()
    host.world.release()
    assert await host.run().result() == "lift-off"
    assert host.world.done == list("210") and (await host.run().usage()).steps == 4


async def test_a_retry_keeps_the_steps_of_a_child_that_the_failure_cancelled(host):
    @workflow
    async def slow(flow: Flow) -> None:
        await do("charge")
        await flow.wait(go)

    @workflow
    async def job(flow: Flow) -> None:
        await asyncio.gather(slow(), do("bad"))

    host.world.hold("bad")
    host.world.failures["bad"] = [Declined()]
    run = await host.start(job, also=[slow])
    await host.world.begun("charge")
    host.world.release()
    with pytest.raises(Declined):
        await run.result()
    await host.restart()
    await host.run().retry()
    [info] = await host.runtime.runs(workflow=slow)
    await host.reaches("waiting", info.id)
    await host.run(info.id, slow).signal(go, None)
    await host.run().result()
    assert host.world.starts("charge") == 1
