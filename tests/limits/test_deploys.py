"""Deploys that add, move, raise and remove limits while runs hold them or wait for them."""

import asyncio

import pytest

from regrow import Limit, Runtime, step, workflow
from regrow.workflows.admission.tallies import Tally
from regrow.workflows.execution import residency
from tests.limits.support import Record, finish, held_and_waiting, start_all
from tests.waiting import now, simulated

ONE = Limit("api", concurrency=1)
THREE = Limit("three", concurrency=3)


def serving(*workflows):
    return Runtime(store="app.db", workflows=workflows)


@pytest.mark.parametrize("local", [None, 1], ids=["in the backlog", "waiting for a local slot"])
@simulated
async def test_pending_runs_take_a_limit_that_a_deploy_has_added(local):
    record = Record()
    before = record.workflow(limits=[THREE], concurrency=local)
    after = record.workflow(limits=[THREE, ONE])
    ids = [f"a{n}" for n in range(9)]
    async with serving(before) as runtime:
        await start_all(runtime, before, ids)
    record.most = 0
    async with serving(after) as runtime:
        await finish([runtime.run(after, id) for id in ids])
        assert await held_and_waiting(runtime, "three") == (0, 0)
    assert (record.most, sorted(record.order)) == (1, ids)


@pytest.mark.parametrize("kept", [[], [THREE]], ids=["its only limit", "one of two"])
@simulated
async def test_a_run_lets_go_of_a_limit_that_a_deploy_has_moved_to_its_step(kept):
    def deployed(on_workflow, on_step):
        call = Record().step(limits=on_step)

        async def job(flow) -> None:
            await flow.sleep(10)
            await call("")
            await flow.sleep(10)

        return workflow(job, limits=on_workflow)

    before, after = deployed([ONE, *kept], []), deployed(kept, [ONE])
    async with serving(before) as runtime:
        await start_all(runtime, before, ["a"])
    async with serving(after) as runtime, asyncio.timeout(30):
        await asyncio.sleep(15)
        assert await held_and_waiting(runtime, "api") == (0, 0)
        for limit in kept:
            assert await held_and_waiting(runtime, limit.name) == (1, 0)
        await runtime.run(after, "a").result()
        for limit in kept:
            assert await held_and_waiting(runtime, limit.name) == (0, 0)


@simulated
async def test_a_run_that_started_before_it_had_a_limit_does_not_cover_its_children():
    record = Record()
    child = record.workflow(limits=[ONE])

    async def parent(flow) -> None:
        await flow.sleep(10)
        await child()

    before, after = workflow(parent), workflow(parent, limits=[ONE])
    async with serving(before, child) as runtime:
        await start_all(runtime, before, "abc")
    async with serving(after, child) as runtime:
        await finish([runtime.run(after, id) for id in "abc"])
    assert record.most == 1


@simulated
async def test_a_deploy_that_raises_the_limit_of_a_step_starts_its_backlog(monkeypatch):
    monkeypatch.setattr(residency, "MOST_WAITING", 0)

    def deployed(starts):
        @step(limits=[Limit("api", rate=(starts, 86_400))])
        async def call() -> None:
            pass

        @workflow
        async def job(flow) -> None:
            await call()

        return job

    async with serving(before := deployed(1)) as runtime:
        await start_all(runtime, before, "abc")
        await asyncio.sleep(1)
    async with serving(after := deployed(3)) as runtime:
        began = now()
        await finish([runtime.run(after, id) for id in "abc"])
        assert now() - began < 1


@simulated
async def test_raising_a_limit_for_many_groups_takes_work_in_proportion_to_them(monkeypatch):
    looks, admits, groups = [], Tally.admits, [f"g{n}" for n in range(60)]
    record, narrow = Record(seconds=10), Limit("tenant", concurrency=1, per_group=True)

    async def hold(limit, group):
        async with runtime.acquire(limit, group):
            await record.work(group)

    async with serving() as runtime, asyncio.TaskGroup() as tasks:
        for group in groups * 2:
            tasks.create_task(hold(narrow, group))
        await asyncio.sleep(1)
        monkeypatch.setattr(Tally, "admits", lambda *args: looks.append(1) or admits(*args))
        await hold(Limit("tenant", concurrency=2, per_group=True), "other")
    assert record.most == 2 * len(groups) + 1
    assert len(looks) < 10 * len(groups)
