"""Who goes next, under a `Limit` and under the local bounds alike, and where a backlog waits."""

import asyncio

import pytest

from regrow import Limit, Runtime, Signal, workflow
from regrow.workflows.admission import backlog
from regrow.workflows.execution import residency
from tests.internals import engine_of
from tests.limits.support import Record, finish, held_and_waiting, start_all
from tests.waiting import simulated

ONE = Limit("api", concurrency=1)
ON_STEPS = {
    "limit on a step": ({"limits": [ONE]}, {}),
    "concurrency of a step": ({"concurrency": 1}, {}),
    "capacity": ({"needs": {"gpu": 2}}, {}),
    "capacity of each run too": ({"needs": {"gpu": 2}}, {"capacity": {"gpu": 2}}),
}
BOUNDS = ON_STEPS | {
    "limit on a workflow": ({}, {"limits": [ONE]}),
    "concurrency of a workflow": ({}, {"concurrency": 1}),
}


def bounded(bound):
    record = Record()
    return record, record.workflow(BOUNDS[bound][0], **BOUNDS[bound][1])


def serving(*workflows):
    return Runtime(store="app.db", workflows=workflows, capacity={"gpu": 2})


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(residency, "MOST_WAITING", 0)
    monkeypatch.setattr(backlog, "LARGEST_WINDOW", 2)
    monkeypatch.setattr(backlog, "_PAGE", 6)


@pytest.mark.parametrize("bound", BOUNDS)
@simulated
async def test_groups_take_turns_and_priority_counts_only_within_a_group(bound):
    record, job = bounded(bound)
    async with serving(job) as runtime:
        runs = await start_all(runtime, job, ["a1", "a2", "a3", "b1", "b2", "c1"])
        runs += await start_all(runtime, job, ["a-urgent", "a-next"], priority=9)
        runs += await start_all(runtime, job, ["c-last"], priority=-1)
        await finish(runs)
    assert record.order == ["a1", "b1", "c1", "a-urgent", "b2", "c-last", "a-next", "a2", "a3"]


@pytest.mark.parametrize("bound", BOUNDS)
@simulated
async def test_a_new_group_goes_before_the_one_that_was_served_last(bound):
    record, job = bounded(bound)
    async with serving(job) as runtime:
        runs = await start_all(runtime, job, ["a1", "a2", "a3"])
        await asyncio.sleep(1.5)
        await finish(runs + await start_all(runtime, job, ["b1"]))
    assert record.order == ["a1", "a2", "b1", "a3"]


@pytest.mark.parametrize("bound", list(ON_STEPS)[:3])
@simulated
async def test_among_equals_runs_take_turns(bound):
    record, job = bounded(bound)
    async with serving(job) as runtime:
        await finish(await start_all(runtime, job, ["a1", "a2"], 3))
    assert record.order == ["a1", "a1", "a2", "a1", "a2", "a2"]


@simulated
async def test_a_child_waits_in_its_parents_group_with_its_priority():
    record, job = bounded("limit on a step")

    @workflow
    async def parent(flow) -> None:
        await job()

    async with serving(job, parent) as runtime:
        runs = await start_all(runtime, job, ["a1", "a2"])
        await finish(runs + await start_all(runtime, parent, ["a3"], priority=1))
    assert record.order == ["a1", "a3~1.1", "a2"]


@simulated
async def test_a_large_need_does_not_wait_out_another_groups_backlog_of_small_ones():
    record = Record()
    small = record.workflow({"needs": {"gpu": 1}}, name="small")
    large = record.workflow({"needs": {"gpu": 2}}, name="large")
    async with serving(small, large) as runtime:
        runs = await start_all(runtime, small, ["a"])
        await asyncio.sleep(0.5)
        runs += await start_all(runtime, small, [f"a{n}" for n in range(10)])
        await finish(runs + await start_all(runtime, large, ["b"]))
    assert record.order.index("b") <= 4


@pytest.mark.parametrize("bound", ["limit on a workflow", "concurrency of a workflow"])
@simulated
async def test_pending_runs_keep_their_order_across_a_restart(bound):
    record, job = bounded(bound)
    async with serving(job) as runtime:
        await start_all(runtime, job, ["a1", "a2", "a3", "b1"])
        await start_all(runtime, job, ["a4"], priority=1)
    async with serving(job) as runtime:
        await runtime.run(job, "a3").result()
    assert record.order.index("b1") <= 3
    assert [id for id in record.order if id != "b1"] == ["a1", "a4", "a2", "a3"]


@pytest.mark.parametrize("bound", ["limit on a step", "limit on a workflow"])
@simulated
async def test_a_backlog_waits_in_the_store_and_keeps_its_order(bound, little_memory):
    record, job = bounded(bound)
    usual, urgent = [f"a{n:02}" for n in range(12)], [f"a-urgent{n}" for n in range(6)]
    async with serving(job) as runtime:
        runs = await start_all(runtime, job, usual)
        await start_all(runtime, job, urgent, priority=1)
        await start_all(runtime, job, ["b"])
        await runs[7].cancel()
        await asyncio.sleep(0.5)
        assert list(engine_of(runtime).loaded.runs) == ["a00"]
        assert await held_and_waiting(runtime, "api") == (1, 17)
        assert "waits for the limit 'api'" in await runs[-1].explain()
    async with serving(job) as runtime:
        await asyncio.sleep(0.5)
        assert len(engine_of(runtime).loaded.runs) <= 2
        await runtime.run(job, usual[-1]).result()
    assert record.order.index("b") <= 3
    assert [id for id in record.order if id != "b"] == ["a00", *urgent, *usual[1:7], *usual[8:]]


@simulated
async def test_a_run_that_is_woken_in_a_backlog_keeps_its_place(little_memory):
    record, job = bounded("limit on a step")
    async with serving(job) as runtime:
        runs = await start_all(runtime, job, ids := [f"a{n}" for n in range(10)])
        await runs[6].signal(Signal[int]("unheard"), 1)
        await finish(runs)
        assert await held_and_waiting(runtime, "api") == (0, 0)
    assert record.order == ids


@simulated
async def test_a_step_in_a_backlog_takes_its_turn_after_a_look_in_the_cache(little_memory):
    record = Record()
    job = record.workflow({"limits": [ONE], "cache": 60})
    async with serving(job) as runtime, asyncio.timeout(10):
        await finish(await start_all(runtime, job, ["a1", "a2", "a3"]))
    assert record.times == [0, 1, 2]
