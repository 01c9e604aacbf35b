"""What a `Limit` lets start, and when, in one process."""

import asyncio
import pickle
from datetime import timedelta

import pytest

from regrow import (
    Actor,
    Deadlock,
    DefinitionError,
    EncodingError,
    Graph,
    Limit,
    Retry,
    RetryAfter,
    RunFailed,
    RunStuck,
    Runtime,
    Signal,
    context,
    step,
    workflow,
)
from tests.internals import engine_of, writer_of
from tests.limits.support import Record, finish, held_and_waiting, start_all, use_of
from tests.waiting import simulated

ONE = Limit("api", concurrency=1)
go = Signal[None]("go")
both_kinds = pytest.mark.parametrize("kind", ["step", "workflow"])


def serving(*workflows, **options):
    return Runtime(store="app.db", workflows=workflows, **options)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Limit(""), "1 to 128 bytes"),
        (lambda: Limit("a\nb"), "plain text"),
        (lambda: Limit("é" * 65), "1 to 128 bytes"),
        (lambda: Limit("api", concurrency=0), "concurrency is 0"),
        (lambda: Limit("api", concurrency=2**63), "counts past"),
        (lambda: Limit("api", rate=10), r"Give \(starts, period\)"),
        (lambda: Limit("api", rate=(1, float("inf"))), "under ten years"),
        (lambda: Limit("api", per_group="tenant"), "per_group"),
        (lambda: step(print, limits=ONE), "Give a list"),
        (lambda: step(print, limits=[ONE, Limit("api")]), "two limits named 'api'"),
        (lambda: step(print, limits=[Limit(str(n)) for n in range(9)]), "the most is 8"),
        (lambda: RetryAfter(1, limit="api"), "The limit of RetryAfter"),
    ],
)
def test_a_bad_declaration_is_refused_with_the_way_out(make, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        make()


def test_a_retry_after_keeps_its_limit_on_the_way_from_a_worker_process():
    limit = Limit("api", rate=(1, timedelta(minutes=1)))
    assert pickle.loads(pickle.dumps(RetryAfter(3, limit=limit))).limit == limit


@both_kinds
@simulated
async def test_no_more_hold_a_limit_than_its_concurrency(kind):
    record = Record()
    job = record.under(kind, Limit("api", concurrency=2))
    async with serving(job) as runtime:
        runs = await start_all(runtime, job, ["a1", "a2", "a3", "b1", "b2"])
        assert await held_and_waiting(runtime, "api") == (2, 3)
        assert "waits for the limit 'api'." in await runs[-1].explain()
        await finish(runs)
        await asyncio.sleep(1)
        assert await held_and_waiting(runtime, "api") == (0, 0)
    assert record.times == [0, 0, 1, 1, 2]


@both_kinds
@simulated
async def test_a_rate_counts_starts_however_long_they_run(kind):
    record = Record(seconds=100)
    job = record.under(kind, Limit("api", rate=(2, 10)))
    async with serving(job) as runtime:
        await finish(await start_all(runtime, job, [f"a{n}" for n in range(5)]))
    assert record.times == [0, 0, 10, 10, 20]


@simulated
async def test_starts_that_were_set_aside_and_not_made_go_to_those_who_wait():
    record = Record(seconds=100)
    job = record.under("step", Limit("api", rate=(60, 1)))
    async with serving(job) as runtime:
        await runtime.run(job).execute(70)
    assert record.times == [0] * 60 + [1] * 10


@both_kinds
@simulated
async def test_each_group_has_a_limit_per_group_to_itself(kind):
    record = Record()
    job = record.under(kind, Limit("tenant", concurrency=1, per_group=True))
    async with serving(job) as runtime:
        runs = await start_all(runtime, job, ["a1", "a2", "b1"])
        runs += [await runtime.run(job, id).start() for id in ("x", "y")]
        await asyncio.sleep(0.1)
        groups = (await use_of(runtime, "tenant")).groups
        assert [(g.group, g.held, g.waiting) for g in groups] == [
            (None, 1, 1),
            ("a", 1, 1),
            ("b", 1, 0),
        ]
        await finish(runs)
    assert record.times == [0, 0, 0, 1, 1]


@simulated
async def test_a_call_that_waits_for_one_of_its_limits_holds_none_of_the_others():
    record, tenant = Record(), Limit("tenant", concurrency=1, per_group=True)
    job = record.workflow({"limits": [tenant, Limit("api", concurrency=2)]})
    async with serving(job) as runtime:
        runs = await start_all(runtime, job, ["a1", "a2", "a3", "b1"])
        assert "waits for the limits 'api' and 'tenant'." in await runs[1].explain()
        await finish(runs)
    assert list(zip(record.order, record.times, strict=True))[:2] == [("a1", 0), ("b1", 0)]


@simulated
async def test_a_call_on_two_limits_is_not_starved_by_those_on_one():
    record, other = Record(seconds=0), Limit("other", concurrency=1)
    job = record.workflow({"limits": [ONE, other]})

    async def keep_busy(limit):
        while True:
            async with runtime.acquire(limit):
                await asyncio.sleep(1)

    async with serving(job) as runtime, asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_busy(ONE)) for _ in range(2)]
        await asyncio.sleep(0.5)
        tasks += [group.create_task(keep_busy(other)) for _ in range(2)]
        await asyncio.sleep(0.1)
        await asyncio.wait_for(runtime.run(job).execute(), 10)
        for task in tasks:
            task.cancel()


@simulated
async def test_each_attempt_takes_a_permit_and_holds_none_in_its_back_off():
    record = Record()
    record.failures["a1"] = [OSError()]
    job = record.under("step", Limit("api", concurrency=1, rate=(2, 60)))
    async with serving(job) as runtime:
        await finish(await start_all(runtime, job, ["a1", "a2"]))
    assert (record.order, record.times) == (["a1", "a2", "a1"], [0, 1, 60])


@simulated
async def test_a_step_takes_its_permit_before_its_local_needs_and_starts_its_rate_after():
    record = Record(seconds=5)
    job = record.workflow({"limits": [Limit("api", rate=(2, 10))], "concurrency": 1})
    async with serving(job) as runtime:
        await runtime.run(job).execute(4)
    assert record.times == [0, 5, 10, 15]


@simulated
async def test_a_cached_result_takes_no_permit():
    record = Record()
    call = record.step(limits=[Limit("api", rate=(1, 60))], cache=600)

    @workflow
    async def job(flow) -> None:
        await call("same")

    async with serving(job) as runtime, asyncio.timeout(2):
        await runtime.run(job).execute()
        await runtime.run(job).execute()
    assert record.order == ["same"]


@simulated
async def test_a_limit_that_is_not_reached_adds_no_commit_to_a_step():
    async def commits(**options):
        call = Record(seconds=0).step(**options)

        @workflow
        async def chain(flow) -> None:
            for _ in range(30):
                await call("")

        async with Runtime(store=":memory:", workflows=[chain]) as runtime:
            await runtime.run(chain).execute()
            return writer_of(runtime).confirmed

    assert await commits(limits=[Limit("api", concurrency=5, rate=(999, 1))]) == await commits()
    # A rate's starts are stored ahead, a sixteenth at a time: five or six here, for 30 steps.
    assert await commits(limits=[Limit("api", rate=(99, 1))]) <= await commits() + 6


# A workflow's permit


@simulated
async def test_a_runs_permit_outlasts_its_eviction_a_pause_and_a_restart():
    @workflow(limits=[ONE])
    async def job(flow) -> None:
        await flow.wait(go)

    async with serving(job) as runtime:
        first, _ = await start_all(runtime, job, ["a1", "a2"])
        await first.pause()
        await asyncio.sleep(60)
        assert not engine_of(runtime).loaded.runs
    async with serving(job) as runtime:
        first, second = runtime.run(job, "a1"), runtime.run(job, "a2")
        await second.signal(go, None)
        await asyncio.sleep(60)
        assert await second.status() == "pending"
        await first.cancel()
        await second.result()


@simulated
async def test_a_pending_run_that_is_paused_cancelled_or_overdue_gives_up_its_turn():
    record = Record(seconds=10)
    job = record.under("workflow", ONE)
    async with serving(job) as runtime:
        runs = await start_all(runtime, job, ["a1", "a2", "a3", "a4"])
        await runtime.run(job, "late", group="a", deadline=1).start()
        await runs[1].pause()
        await runs[2].cancel()
        await asyncio.sleep(2)
        assert await held_and_waiting(runtime, "api") == (1, 1)
        await runs[1].resume()
        await runs[1].result()
    assert record.order == ["a1", "a4", "a2"]


@pytest.mark.parametrize("bound", [{"limits": [ONE]}, {"concurrency": 1}])
@simulated
async def test_a_run_that_is_overdue_as_its_delay_ends_takes_nothing(bound):
    job = Record().workflow(**bound)
    async with serving(job) as runtime:
        await runtime.run(job, "late", delay=1, deadline=1).start()
    await asyncio.sleep(5)
    async with serving(job) as runtime, asyncio.timeout(5):
        with pytest.raises(RunFailed, match="deadline"):
            await runtime.run(job, "late").result()
        await runtime.run(job).execute()


@simulated
async def test_a_delayed_run_asks_only_once_it_is_due_and_a_retried_one_asks_again():
    record = Record()
    record.failures["a1"] = [OSError()]
    job = record.workflow({"retry": Retry(attempts=1)}, limits=[ONE])
    async with serving(job) as runtime:
        delayed = await runtime.run(job, "later", delay=5).start()
        with pytest.raises(RunFailed):
            await runtime.run(job, "a1").execute()
        await asyncio.sleep(4.5)
        await runtime.run(job, "a1").retry()
        assert await runtime.run(job, "a1").status() == "pending"
        await finish([delayed, runtime.run(job, "a1")])
    assert (record.order, record.times) == (["a1", "later", "a1"], [0, 5, 6])


@simulated
async def test_a_runs_permit_covers_its_children_which_take_only_their_other_limits():
    record = Record()
    child = record.workflow(limits=[ONE, Limit("children", concurrency=2)])

    @workflow(limits=[ONE])
    async def parent(flow) -> None:
        await asyncio.gather(child(), child(), child())

    async with serving(parent, child) as runtime:
        await runtime.run(parent).execute()
    assert record.times == [0, 0, 1]


@pytest.mark.parametrize("command", ["resume", "cancel"])
@simulated
async def test_the_pending_children_of_a_paused_run_take_no_permits(command):
    child = Record().workflow(limits=[ONE])

    @workflow
    async def parent(flow) -> None:
        await asyncio.gather(*(child() for _ in range(3)))

    async with Runtime(store="app.db", workflows=[parent, child]) as runtime, asyncio.timeout(60):
        async with runtime.acquire(ONE):
            run = await runtime.run(parent).start()
            await asyncio.sleep(1)
            await run.pause()
        await runtime.run(child).execute()
        await getattr(run, command)()
        await asyncio.sleep(5)
        assert await run.status() == ("completed" if command == "resume" else "cancelled")
        assert await held_and_waiting(runtime, "api") == (0, 0)


@simulated
async def test_a_step_may_not_have_a_limit_that_its_run_holds():
    record = Record()
    child = record.under("step", ONE)

    @workflow(limits=[ONE])
    async def parent(flow) -> None:
        await child()

    own = record.workflow({"limits": [ONE]}, limits=[ONE], name="own")
    async with serving(own, parent, child) as runtime:
        for body in (own, parent):
            with pytest.raises(RunStuck, match="which its run holds already"):
                await runtime.run(body, body.name).execute()
            await runtime.run(body, body.name).abandon()
    graph = Graph("graph", limits=[ONE])
    graph.add("node", record.step(limits=[ONE]), "name")
    with pytest.raises(DefinitionError, match="which its run holds already"):
        await serving(graph).__aenter__()


@pytest.mark.parametrize("other_holder", [False, True])
@simulated
async def test_a_run_that_awaits_another_which_needs_its_permit_hears_of_the_deadlock(other_holder):
    @workflow(limits=[Limit("api", concurrency=1 + other_holder)])
    async def job(flow, role: str) -> str:
        if role != "outer":
            await flow.sleep(5)
            return role
        try:
            return await flow.run(job).execute("inner")
        except Deadlock as error:
            return str(error)

    async with serving(job) as runtime:
        await start_all(runtime, job, ["bystander"] * other_holder, "bystander")
        result = await runtime.run(job, "outer").execute("outer")
    assert (
        "inner" if other_holder else "under the limit 'api', for the permit of 'outer'"
    ) in result


# RetryAfter


@pytest.mark.parametrize(("per_group", "b_starts"), [(False, 31), (True, 2)])
@simulated
async def test_retry_after_holds_back_all_who_share_the_limit_across_a_restart(per_group, b_starts):
    record, limit = Record(), Limit("api", per_group=per_group)
    record.failures["a1"] = [RetryAfter(30, limit=limit)]
    job = record.under("step", limit)
    async with serving(job) as runtime:
        await start_all(runtime, job, ["a1"])
        await asyncio.sleep(2)
    async with serving(job) as runtime:
        await finish(await start_all(runtime, job, ["a2", "b1", "a1"]))
    assert sorted(zip(record.order, record.times, strict=True)) == [
        ("a1", 0),
        ("a1", 31),
        ("a2", 31),
        ("b1", b_starts),
    ]


@simulated
async def test_retry_after_holds_others_back_even_though_it_fails_its_own_step():
    record = Record()
    record.failures["a1"] = [RetryAfter(30, limit=ONE)]
    job = record.workflow({"limits": [ONE], "retry": Retry(attempts=1, interruptions=1)})
    async with serving(job) as runtime:
        first, second = await start_all(runtime, job, ["a1", "a2"])
        with pytest.raises(RunFailed, match="try again in 30 s"):
            await first.result()
        await second.result()
    assert record.times == [0, 31]


@simulated
async def test_a_retry_after_that_leaves_an_acquire_block_holds_others_back():
    record = Record()
    async with serving() as runtime:
        with pytest.raises(RetryAfter):
            async with runtime.acquire(ONE):
                raise RetryAfter(30, limit=ONE)
        async with runtime.acquire(ONE):
            await record.work("next")
    assert record.times == [30]


# acquire


@simulated
async def test_a_host_an_actor_and_a_step_share_one_limit():
    record = Record()
    job = record.under("step", ONE)

    class Caller(Actor):
        async def call(self):
            async with self.ctx.acquire(ONE):
                await record.work("actor")

    async def host():
        async with runtime.acquire(ONE):
            await record.work("host")

    async with serving(job) as runtime:
        actor = await runtime.spawn(Caller)
        await asyncio.gather(host(), actor.ask(Caller.call), runtime.run(job).execute())
    assert record.times == [0, 1, 2]


@simulated
async def test_a_wait_for_a_permit_that_is_cancelled_leaves_nothing_behind():
    async with serving() as runtime:
        async with runtime.acquire(ONE):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(1), runtime.acquire(ONE):
                    pytest.fail("It has no room.")
            assert await held_and_waiting(runtime, "api") == (1, 0)
        assert await held_and_waiting(runtime, "api") == (0, 0)


@simulated
async def test_acquire_in_a_step_counts_for_the_group_of_its_run():
    record, tenant = Record(), Limit("tenant", concurrency=1, per_group=True)

    @step
    async def call() -> None:
        async with context().acquire(tenant):
            await record.work(context().run_id)

    @workflow
    async def job(flow) -> None:
        await call()

    async with serving(job) as runtime:
        async with runtime.acquire(tenant, "a"):
            runs = await start_all(runtime, job, ["a1", "b1"])
            await runs[1].result()
        await runs[0].result()
    assert record.order == ["b1", "a1"]


@simulated
async def test_acquire_is_refused_where_it_cannot_work():
    @step(limits=[ONE])
    async def twice() -> None:
        async with context().acquire(ONE):
            pass

    @workflow
    async def job(flow, in_body: bool) -> None:
        if not in_body:
            return await twice()
        async with runtime.acquire(ONE):
            pass

    async with serving(job) as runtime:
        with pytest.raises(RunStuck, match="body cannot acquire"):
            await runtime.run(job).execute(True)
        with pytest.raises(RunFailed, match="could wait for itself"):
            await runtime.run(job).execute(False)
        with pytest.raises(DefinitionError, match="The limit to acquire"):
            await runtime.acquire("api").__aenter__()
        with pytest.raises(EncodingError, match="A group"):
            await runtime.acquire(ONE, "x" * 1_000).__aenter__()
    async with Runtime() as runtime:
        with pytest.raises(DefinitionError, match="store="):
            await runtime.acquire(ONE).__aenter__()
