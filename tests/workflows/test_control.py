"""Starting, signalling, pausing and listing runs, from this process and from another."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from regrow import (
    ActorStopped,
    Conflict,
    DefinitionError,
    EncodingError,
    Flow,
    MailboxFull,
    NotFound,
    Progress,
    Runtime,
    Signal,
    workflow,
)
from regrow.storage.opening import make_store
from regrow.testing import simulate
from regrow.workflows.execution import waits
from regrow.workflows.store import reading, sending
from regrow.workflows.store.explain import explain
from tests.waiting import until
from tests.workflows.support import do


class Approve(msgspec.Struct, tag=True):
    by: str


class Deny(msgspec.Struct, tag=True):
    pass


decision = Signal[Approve | Deny]("decision")
go = Signal[int]("go")


@workflow
async def collect(flow: Flow, count: int = 1, tags: frozenset[str] = frozenset()) -> list[int]:
    return [await flow.wait(go) for _ in range(count)]


@workflow
async def approval(flow: Flow) -> str:
    await do("ask")
    answer = await flow.wait(decision, timeout=timedelta(days=1))
    return answer.by if isinstance(answer, Approve) else "denied"


async def test_the_same_start_joins_the_run_and_another_is_a_conflict(host):
    await host.open(collect, approval)
    await asyncio.gather(*(host.run().start(1, frozenset("ab")) for _ in range(3)))
    await host.restart()
    await host.run().start(tags=frozenset("ba"))
    with pytest.raises(Conflict, match="other arguments"):
        await host.run().start(2)
    with pytest.raises(Conflict, match="taken by a run of collect"):
        await host.run("r", approval).start()
    assert len(await host.runtime.runs()) == 1


async def test_bad_ids_and_arguments_are_refused_and_store_nothing(host):
    await host.open(collect)
    for id in ("", "a~1.2", "a\0b", "x" * 600):
        with pytest.raises((DefinitionError, EncodingError)):
            await host.run(id).start()
    with pytest.raises(EncodingError, match="count"):
        await host.run().start("three")
    for read in ("result", "status", "history", "explain", "cancel"):
        with pytest.raises(NotFound, match="no run 'r'"):
            await getattr(host.run(), read)()
    odd = host.run("ünï cøde/~'; --")
    await odd.start(0)
    assert await odd.result() == []


async def test_a_waiter_that_is_cancelled_or_shut_out_does_not_touch_the_run(host):
    run = await host.start(collect)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run.result(), 0.001)
    waiting = asyncio.create_task(run.result())
    await host.reaches("waiting")
    await host.restart()
    with pytest.raises(ActorStopped):
        await waiting
    await host.run().signal(go, 1)
    assert await host.run().result() == [1]


async def test_signals_queue_in_order_and_a_key_counts_once(host):
    run = await host.start(collect, 3)
    await run.pause()
    await asyncio.gather(run.signal(go, 1, key="k"), run.signal(go, 2), run.signal(go, 9, key="k"))
    await host.crash()
    run = host.run()
    await run.signal(go, 9, key="k")
    assert "'go' is queued (2)" in await run.explain()
    await run.signal(go, 3)
    await run.resume()
    assert await run.result() == [1, 2, 3]
    await run.signal(go, 9, key="k")
    with pytest.raises(Conflict):
        await run.signal(go, 4)
    with pytest.raises(NotFound):
        await host.run("nobody").signal(go, 4)
    with pytest.raises(EncodingError):
        await run.signal(go, "four")


async def test_a_full_queue_of_signals_refuses_the_next(host, monkeypatch):
    monkeypatch.setattr(waits, "MOST_SIGNALS", 2)
    run = await host.start(approval)
    await run.signal(go, 1)
    await run.signal(go, 2)
    with pytest.raises(MailboxFull):
        await run.signal(go, 3)


async def test_two_branches_each_get_one_answer_across_a_restart(host):
    @workflow
    async def job(flow: Flow) -> list[int]:
        return list(await asyncio.gather(flow.wait(go), flow.wait(go)))

    await (await host.start(job)).signal(go, 1)
    await host.crash()
    await host.run().signal(go, 2)
    assert await host.run().result() == [1, 2]


async def test_a_signal_that_meets_its_timeout_is_received_or_stays_queued(host):
    @workflow
    async def job(flow: Flow, timeout: float) -> list[int]:
        seen = []
        try:
            seen.append(await flow.wait(go, timeout))
        except TimeoutError:
            pass
        while (value := await flow.wait(go)) != 0:
            seen.append(value)
        return seen

    async def one(n):
        run = await host.run(f"r{n}").start(n * 0.0005)
        await asyncio.sleep(0.005)
        await run.signal(go, 1)
        await run.signal(go, 0)
        return await run.result()

    await host.open(job)
    assert await asyncio.gather(*map(one, range(100))) == [[1]] * 100


async def test_pause_lets_a_running_step_finish_and_starts_no_more(host):
    @workflow
    async def job(flow: Flow) -> None:
        await flow.map(do.using(concurrency=1), "ab")
        await do("c")

    host.world.hold("a")
    run = await host.start(job)
    await host.world.begun("a")
    await run.pause()
    assert await run.status() == "paused"
    host.world.release()
    await until(lambda: not host.runtime.actors())
    await host.restart()
    assert host.world.events == ["+a", "-a"]
    assert await host.run().progress() == Progress(running=1, completed=1)
    await host.run().resume()
    await host.run().result()
    assert host.world.done == ["a", "b", "c"]


async def test_runs_past_a_workflows_concurrency_are_pending_and_start_in_order(host):
    @workflow(concurrency=2)
    async def job(flow: Flow, name: str) -> None:
        await do(name)
        await flow.wait(go)

    await host.open(job)
    for name in "abcde":
        await host.run(name).start(name)
    await host.reaches("waiting", "a")
    await host.reaches("waiting", "b")
    await host.crash()
    assert "concurrency" in await host.run("c").explain()
    await host.run("c").cancel()
    await host.run("b").signal(go, 0)
    await host.reaches("waiting", "d")
    statuses = [await host.run(name).status() for name in "abcde"]
    assert statuses == ["waiting", "completed", "cancelled", "waiting", "pending"]
    await host.restart(workflow(job.__wrapped__))
    await host.reaches("waiting", "e")
    assert host.world.done == list("abde")


async def test_a_run_is_explained_from_the_store_alone(host):
    await host.start(approval)
    await host.reaches("waiting")
    await host.close()
    store = make_store(host.store, read_only=True)
    await store.open()
    try:
        text = await explain(store, "r")
        assert [record.name for record in await reading.history(store, "r")] == ["do"]
    finally:
        await store.close()
    line = approval.__wrapped__.__code__.co_firstlineno + 3
    assert f"signal 'decision' at {__file__}:{line}, until 20" in text


async def test_a_client_leaves_letters_while_the_service_is_down(host):
    async with Runtime(store=host.store) as client:
        run = await client.run(approval, "r").start()
        assert await run.status() == "pending"
        post = client._engine().router
        for data in ({"type": "Maybe"}, {"type": "Approve", "by": "ops"}):
            assert not await sending.send(
                post, "r", "signal", sending.json_signal("decision", data)
            )
        with pytest.raises(NotFound):
            await client.run(approval, "nobody").cancel()
        result = asyncio.create_task(run.result())
        await host.open(approval)
        assert await result == "ops"
        assert "signal refused" in await run.explain()


async def test_a_run_whose_workflow_is_not_registered_waits_and_says_so(host):
    await host.start(approval)
    await host.reaches("waiting")
    await host.restart(collect)
    async with Runtime(store=host.store) as client:
        run = client.run(approval, "r")
        await run.signal(decision, Deny())
        await until(lambda: mentions(run, "registers the workflow 'approval'"))
    await host.restart(approval)
    assert await host.run().result() == "denied"


async def mentions(run, text):
    return text in await run.explain()


async def test_runs_move_between_two_runtimes_and_each_step_runs_once(host):
    @workflow
    async def job(flow: Flow, name: str) -> int:
        await do(name)
        return await flow.wait(go)

    names = [f"r{n}" for n in range(20)]
    host.world.hold(*names)
    await host.open(job)
    for name in names:
        await host.run(name).start(name)
    results = asyncio.gather(*(host.run(name).result() for name in names))
    resources = {type(host.world): host.world}
    async with Runtime(store=host.store, workflows=[job], resources=resources) as other:
        host.world.release()
        await until(lambda: other._engine().router.local)
        await asyncio.gather(*(other.run(job, name).signal(go, 1) for name in names))
        assert await results == [1] * 20
    assert all(host.world.starts(name) == 1 for name in names)


async def test_runs_are_listed_by_status_workflow_and_time_in_pages(host):
    runtime = await host.open(collect, approval)
    for n in range(5):
        await host.run(f"c{n}").execute(0)
    host.time.ahead = 3600
    await host.run("late", approval).start()
    first = await runtime.runs(status="completed", limit=3)
    second = await runtime.runs(status="completed", limit=3, after=first[-1])
    assert [info.id for info in first + second] == ["c4", "c3", "c2", "c1", "c0"]
    between = datetime.now(UTC) + timedelta(minutes=30)
    assert [info.id for info in await runtime.runs(since=between)] == ["late"]
    assert len(await runtime.runs(until=between, workflow=collect)) == 5
    assert not await runtime.runs(workflow="approval", status=["failed", "completed"])
    with pytest.raises(DefinitionError, match="Did you mean 'waiting'"):
        await runtime.runs(status="wating")


async def test_finished_runs_and_expired_results_are_pruned_and_live_runs_are_not(host):
    @workflow
    async def job(flow: Flow) -> None:
        await do.using(cache=60)("a")
        await flow.wait(go)

    def counts():
        with closing(sqlite3.connect(host.store)) as database:
            tables = ("runs", "(select distinct run from call_changes)", "step_cache", "once")
            return [database.execute(f"select count(*) from {t}").fetchone()[0] for t in tables]

    await (await host.start(job, keep=3600)).signal(go, 1, key="k")
    await host.run().result()
    await host.run("live").start()
    await host.reaches("waiting", "live")
    assert counts() == [2, 2, 1, 1]
    await host.down_for(7200)
    await until(lambda: counts() == [1, 1, 0, 0])


@pytest.mark.parametrize("seed", range(4))
def test_a_signal_in_the_very_tick_of_its_timeout_is_received_or_stays_queued(seed):
    @workflow
    async def job(flow: Flow, due: datetime) -> int:
        try:
            await flow.wait(go, due - await flow.now())
        except TimeoutError:
            await flow.wait(go)
        return await flow.wait(go)

    @workflow
    async def sender(flow: Flow, due: datetime) -> None:
        await flow.sleep(due)
        for value in (1, 2):
            await flow.run(job, "r").signal(go, value)

    @workflow
    async def both(flow: Flow) -> int:
        due = await flow.now() + timedelta(seconds=60)
        results = await asyncio.gather(flow.run(job, "r").execute(due), sender(due))
        return results[0]

    async def main():
        async with Runtime(store=":memory:", workflows=[job, sender, both]) as runtime:
            return await runtime.run(both).execute()

    assert simulate(main, seed=seed) == 2
