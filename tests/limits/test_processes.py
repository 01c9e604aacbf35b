"""Limits over several processes, clients, crashes and deploys."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from regrow import ActorStopped, Limit, Runtime, StoreError, workflow
from regrow.testing import Process
from regrow.workflows.admission import backlog
from tests.internals import writer_of
from tests.limits.support import (
    Record,
    finish,
    has_allocator,
    held_and_waiting,
    id_on,
    start_all,
    use_of,
)
from tests.waiting import now, simulated, until

ONE = Limit("api", concurrency=1)
both_kinds = pytest.mark.parametrize("kind", ["step", "workflow"])


def serving(*workflows, store="app.db"):
    return Runtime(store=store, workflows=workflows)


@asynccontextmanager
async def two_workers(*workflows):
    """The one that has the allocator, and the other."""
    async with serving(*workflows) as one, serving(*workflows) as other:
        await asyncio.sleep(1)
        yield (one, other) if has_allocator(one) else (other, one)


async def hold(runtime, record, name, limit=ONE):
    async with runtime.acquire(limit):
        await record.work(name)


@pytest.mark.slow
@both_kinds
async def test_two_workers_and_a_client_share_a_limit_on_each_store(kind, location, monkeypatch):
    monkeypatch.setattr(backlog, "LARGEST_WINDOW", 2)
    record, limit = Record(seconds=0.003), Limit("api", concurrency=2, rate=(10, 0.05))
    job = record.under(kind, limit)
    async with (
        serving(job, store=location) as first,
        serving(job, store=location),
        serving(store=location) as client,
    ):
        runs = [client.run(job, group="ab"[n % 2]).execute() for n in range(14)]
        await asyncio.gather(*runs, *(hold(client, record, "", limit) for _ in range(3)))

        async def all_are_back():
            return await held_and_waiting(first, "api") == (0, 0)

        await until(all_are_back, every=0.05)
    assert (record.most <= 2, len(record.order)) == (True, 17)


@simulated
async def test_a_permit_that_a_process_passes_from_step_to_step_is_recalled_for_another():
    record = Record()
    call = record.step(limits=[ONE])

    @workflow
    async def chain(flow) -> None:
        for _ in range(4):
            await call("chain")

    async with two_workers(chain) as (near, far):
        run = await far.run(chain, id_on(far, "r")).start()
        await asyncio.sleep(1.5)
        await hold(near, record, "other")
        await run.result()
    assert record.order == ["chain", "chain", "other", "chain", "chain"]


@simulated
async def test_permits_and_turns_move_with_the_allocator():
    record = Record(seconds=10)
    job = record.under("workflow", ONE)
    async with serving() as client, asyncio.TaskGroup() as group:
        for name in "abc":
            group.create_task(hold(client, record, name))
            await asyncio.sleep(0.1)
        assert has_allocator(client)
        for _ in range(2):
            async with serving(job) as worker:
                await asyncio.sleep(3)
                assert has_allocator(worker)
            await asyncio.sleep(3)
    assert (record.order, record.times) == (["a", "b", "c"], [0, 10, 20])


@pytest.mark.parametrize("has_code", [False, True])
@simulated
async def test_a_permit_returns_when_its_process_dies_and_never_by_a_timer(has_code):
    record = Record(seconds=10**6)
    job = record.workflow()

    async def main():
        if not process.crashes:
            async with serving(*[job] * has_code) as runtime:
                await hold(runtime, record, "doomed")

    process = Process(main)
    await asyncio.sleep(1)
    async with serving() as runtime:
        waiting = asyncio.create_task(hold(runtime, record, "next"))
        await asyncio.sleep(86_400)
        assert record.order == ["doomed"]
        record.seconds = 0
        await process.crash()
        await asyncio.wait_for(waiting, 1)


@simulated
async def test_an_attempt_after_a_crash_takes_a_permit_of_its_own():
    record = Record(seconds=5)
    job = record.under("step", Limit("api", rate=(1, 60)))

    async def main():
        async with serving(job) as runtime:
            await runtime.run(job, "r").execute()

    process = Process(main)
    await asyncio.sleep(2)
    await process.crash()
    await process
    assert record.times == [0, 60]


@simulated
async def test_a_crash_uses_up_no_more_of_a_slow_rate_than_was_started():
    record = Record(seconds=5)
    job = record.under("step", Limit("api", rate=(60, 86_400)))

    async def main():
        async with serving(job) as runtime:
            await runtime.run(job, "r").execute(30)

    process = Process(main)
    await asyncio.sleep(0.1)
    await process.crash()
    await asyncio.wait_for(process, 10)


@simulated
async def test_a_wait_for_a_permit_outlasts_a_fence_and_ends_when_the_runtime_closes():
    record = Record(seconds=5)
    async with serving() as holder:
        async with holder.acquire(ONE), serving() as closing:
            waiting = asyncio.create_task(hold(closing, record, "never"))
            await asyncio.sleep(1)
        with pytest.raises(ActorStopped, match="before the limit 'api' had room"):
            await waiting
        async with serving() as fenced:
            async with holder.acquire(ONE):
                waiting = asyncio.create_task(hold(fenced, record, "after the fence"))
                await asyncio.sleep(1)
                writer_of(fenced).fence(StoreError("It was taken for dead."))
                await asyncio.sleep(5)
                assert await held_and_waiting(holder, "api") == (1, 1)
            await waiting


@simulated
async def test_the_declaration_of_the_process_that_started_last_wins():
    record = Record()
    async with serving() as old, serving() as new:
        await hold(new, record, "", Limit("api", concurrency=3))
        await asyncio.gather(*(hold(old, record, "", Limit("api", concurrency=1)) for _ in "abcd"))
        assert (record.most, (await use_of(old, "api")).concurrency) == (3, 3)
        await hold(new, record, "", Limit("api", concurrency=2))
        assert (await use_of(old, "api")).concurrency == 2


@pytest.mark.parametrize(
    "limits",
    [
        [],
        [Limit("api", concurrency=3)],
        [Limit("api", concurrency=1, per_group=True)],
        [Limit("renamed", concurrency=2)],
    ],
)
@simulated
async def test_a_deploy_that_makes_room_starts_the_backlog(limits):
    async def job(flow, seconds: float) -> None:
        await flow.sleep(seconds)

    before, after = workflow(job, limits=[ONE]), workflow(job, limits=limits)
    async with serving(before) as runtime:
        await start_all(runtime, before, ["a"], 1_000)
        await start_all(runtime, before, ["b", "c"], 1)
    async with serving(after) as runtime:
        began = now()
        await finish([runtime.run(after, "b"), runtime.run(after, "c")])
        assert now() - began < 1.1
        await runtime.run(after, "a").result()
        assert await held_and_waiting(runtime, "api") == (0, 0)


async def test_a_backup_has_the_backlog_and_none_of_the_permits_of_live_processes(store, tmp_path):
    record = Record(seconds=0)
    job = record.under("workflow", ONE)
    async with serving(job, store=store) as runtime, runtime.acquire(ONE):
        await start_all(runtime, job, ["a"])
        await runtime.backup(tmp_path / "backup.db")
    async with serving(job, store=tmp_path / "backup.db") as runtime:
        await asyncio.wait_for(runtime.run(job, "a").result(), 20)
