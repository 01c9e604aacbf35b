import asyncio
import itertools

import pytest

from regrow import (
    ActorStopped,
    Budget,
    DefinitionError,
    Flow,
    Pipeline,
    Rejected,
    Retry,
    Runtime,
    StepFailed,
    context,
    step,
    workflow,
)
from tests.waiting import simulated


async def run(pipeline):
    out = []
    pipeline = pipeline.map(out.append, name="out")
    async with Runtime() as runtime:
        await pipeline.run(runtime)
        assert runtime.actors() == []
        return out, pipeline.stats(), runtime.dead_letters()


async def dawdle(n):
    await asyncio.sleep(10 - n % 10)
    return n


async def test_items_are_mapped_filtered_and_batched():
    numbers = Pipeline("p", range(10)).filter(lambda n: n % 3).map(str).batch(4)
    out, stats, _ = await run(numbers)
    assert out == [["1", "2", "4", "5"], ["7", "8"]]
    counts = {name: (each.received, each.passed, each.dropped) for name, each in stats.items()}
    assert counts == {"filter": (10, 6, 4), "str": (6, 6, 0), "batch": (6, 2, 0), "out": (2, 2, 0)}


@pytest.mark.parametrize("ordered", [True, False])
@simulated
async def test_workers_overlap_up_to_their_number_and_order_is_kept_on_request(ordered):
    active, most = set(), []

    async def work(n):
        active.add(n)
        most.append(len(active))
        await dawdle(n)
        active.remove(n)
        return n

    pipeline = Pipeline("p", range(30), ordered=ordered, queue=2).map(work, concurrency=5)
    out, stats, _ = await run(pipeline.filter(lambda n: n != 4, concurrency=2))
    assert sorted(out) == [n for n in range(30) if n != 4]
    assert (out == sorted(out)) is ordered
    assert max(most) == 5
    assert (stats["work"].busy, stats["work"].slowest) == pytest.approx((165, 10), abs=0.1)


@pytest.mark.parametrize("ordered", [True, False])
@simulated
async def test_an_endless_source_is_read_no_faster_than_the_slowest_stage(ordered):
    read, closed = [], []

    async def endless():
        try:
            for n in itertools.count():
                read.append(n)
                yield n
        finally:
            closed.append(True)

    pipeline = Pipeline("p", endless(), ordered=ordered, queue=4).map(abs, concurrency=3)
    pipeline = pipeline.map(dawdle)
    async with Runtime() as runtime:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pipeline.run(runtime), 1_000)
        assert closed and runtime.actors() == []
    stats = pipeline.stats()
    assert stats["dawdle"].passed > 150 and len(read) - stats["dawdle"].passed < 20
    assert stats["abs"].blocked > 900


@simulated
async def test_a_short_batch_goes_on_when_its_time_is_up():
    async def trickle():
        for n in range(5):
            await asyncio.sleep(10 if n == 2 else 0.1)
            yield n

    out, _, _ = await run(Pipeline("p", trickle()).batch(100, within=1))
    assert out == [[0, 1], [2, 3, 4]]


def troubled(tries):
    async def work(n):
        tries.append(n)
        if n == 1 or (n == 2 and tries.count(n) == 1):
            raise OSError("down")
        if n == 3:
            raise Rejected("bad")
        await asyncio.sleep(99 if n == 4 else 0)
        return n

    return work


@simulated
async def test_failures_are_retried_and_then_set_aside():
    tries = []
    pipeline = Pipeline("p", range(6)).map(troubled(tries), retry=Retry(2), budget=Budget(time=1))
    out, stats, dead = await run(pipeline)
    assert (out, tries) == ([0, 2, 5], [0, 1, 1, 2, 2, 3, 4, 4, 5])
    assert (stats["work"].failed, stats["work"].retries) == (3, 3)
    assert "BudgetExceeded" in stats["work"].last_error
    assert [each.args for each in dead] == [(1,), (3,), (4,)]


@pytest.mark.parametrize(("bad", "error"), [(1, StepFailed), (3, Rejected)])
@simulated
async def test_on_request_the_first_failure_ends_it(bad, error):
    tries = []
    with pytest.raises(error):
        await run(Pipeline("p", [0, bad, 5], errors="raise").map(troubled(tries)))
    assert 5 not in tries


@simulated
async def test_an_error_of_the_source_is_raised_once_its_items_are_through():
    def source():
        yield from (1, 2)
        raise OSError("gone")

    out = []
    with pytest.raises(OSError, match="gone"):
        await run(Pipeline("p", source()).map(dawdle).map(out.append))
    assert out == [1, 2]


@simulated
async def test_a_killed_worker_costs_no_item_and_a_shutdown_ends_the_run():
    out = []
    pipeline = Pipeline("p", itertools.count()).map(dawdle, retry=Retry(1)).map(out.append)
    async with Runtime() as runtime:
        running = asyncio.create_task(pipeline.run(runtime))
        await asyncio.sleep(5)
        next(each.ref for each in runtime.actors() if each.path == "/p/dawdle-0").kill()
        await asyncio.sleep(20)
        assert out == [0, 1]
    with pytest.raises(ActorStopped, match="before its source had ended"):
        await running


@simulated
async def test_it_runs_inside_a_step():
    @step
    async def total(count: int) -> int:
        out = []
        await Pipeline("p", range(count)).map(out.append).run(context())
        return sum(out)

    @workflow
    async def job(flow: Flow) -> int:
        return await total(5)

    async with Runtime(store="a.db", workflows=[job]) as runtime:
        assert await runtime.run(job).execute() == 10


def test_mistakes_in_a_declaration_are_named():
    pipeline = Pipeline("p", [])
    for mistake, text in [
        (lambda: Pipeline("p", range), "Give an iterable"),
        (lambda: pipeline.map(abs, concurency=2), "Did you mean 'concurrency'"),
        (lambda: pipeline.map(abs, concurrency=0), "from 1 up"),
        (lambda: pipeline.map(abs).map(str, name="abs"), "two stages named"),
        (lambda: pipeline.batch(0), "from 1 up"),
    ]:
        with pytest.raises(DefinitionError, match=text):
            mistake()
