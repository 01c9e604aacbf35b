"""Capacity, quotas and `max_steps`, from a body's call to its run's end."""

import asyncio
import time
from contextlib import suppress

import pytest

from regrow import (
    Backoff,
    Budget,
    Flow,
    ResourceExhausted,
    Retry,
    RunFailed,
    Signal,
    context,
    step,
    workflow,
)
from tests.internals import engine_of
from tests.workflows.support import do

go = Signal[None]("go")


def most_at_once(events):
    running = most = 0
    for event in events:
        running += 1 if event[0] == "+" else -1
        most = max(most, running)
    return most


@pytest.mark.parametrize(
    ("options", "run_capacity", "capacity"),
    [
        ({"needs": {"gpu": 1}}, {"gpu": 2}, {"gpu": 8}),
        ({"needs": {"memory": "1GB"}}, {}, {"memory": "2.5 GB"}),
        ({"concurrency": 2}, {}, {}),
    ],
)
async def test_steps_wait_for_what_they_need_and_say_so(host, options, run_capacity, capacity):
    @workflow(capacity=run_capacity)
    async def job(flow: Flow) -> None:
        await flow.map(do.using(**options), "abcde")

    host.world.hold(*"abcde")
    run = await host.start(job, capacity=capacity)
    await host.world.begun("a", "b")
    assert (await run.explain()).count("waits for") == 3
    host.world.release()
    await run.result()
    assert most_at_once(host.world.events) == 2


async def test_a_need_that_can_never_fit_fails_before_it_runs(host):
    @workflow
    async def job(flow: Flow) -> None:
        await do.using(needs={"gpu": 3})("a")

    with pytest.raises(RunFailed, match="gpu") as raised:
        await (await host.start(job, capacity={"gpu": 2})).result()
    assert isinstance(raised.value.__cause__, ResourceExhausted) and not host.world.events


async def test_one_runs_many_steps_do_not_hold_up_anothers_one(host):
    @workflow
    async def job(flow: Flow, names: list[str]) -> None:
        await asyncio.gather(*map(do.using(concurrency=1), names))

    host.world.hold("0")
    big = await host.start(job, [str(n) for n in range(100)])
    await host.world.begun("0")
    await host.run("small").start(["one"])
    await host.says("waits for", "small")
    host.world.release()
    await big.result()
    assert host.world.done.index("one") <= 2


async def test_a_rate_spaces_out_starts(host):
    @workflow
    async def job(flow: Flow) -> None:
        await flow.map(do.using(rate=(2, 0.05)), "abcde")

    run = await host.start(job)
    await run.result()
    starts = sorted(record.started for record in await run.history())
    assert (starts[4] - starts[0]).total_seconds() >= 0.09


@step
async def download(size: int) -> None:
    context().spend("network", size)


@step
async def burn(size: int) -> None:
    until = time.thread_time() + 0.004
    while time.thread_time() < until:
        pass


@step
async def count(size: int) -> None:
    for _ in range(size // 2):
        pass


@step
async def produce(size: int) -> bytes:
    return bytes(size)


@pytest.mark.parametrize(
    ("work", "quota"),
    [
        (download, {"network": "1kB"}),
        (burn, {"cpu": 0.01}),
        (count, {"fuel": 1000}),
        (produce, {"storage": "1kB"}),
    ],
)
async def test_past_a_quota_no_step_starts_and_the_run_fails_naming_it(host, work, quota):
    @workflow(quota=quota)
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        await work(400)
        await flow.wait(go)
        for _ in range(10):
            with suppress(Exception):
                await work(400)

    await host.start(job)
    await host.reaches("waiting")
    await host.restart()
    await host.run().signal(go, None)
    with pytest.raises(RunFailed, match=repr(next(iter(quota)))) as raised:
        await host.run().result()
    assert isinstance(raised.value.__cause__, ResourceExhausted)
    ran = [r for r in await host.run().history() if r.attempts and r.name == work.name]
    assert 2 <= len(ran) <= 3 and host.world.done == ["undo"]


async def test_a_run_stops_at_max_steps_whatever_its_body_catches(host):
    @workflow(max_steps=5)
    async def job(flow: Flow) -> None:
        while True:
            with suppress(Exception, asyncio.CancelledError):
                await do("a")

    with pytest.raises(RunFailed, match="max_steps of 5"):
        await (await host.start(job)).result()
    assert host.world.starts("a") == 5


async def test_calls_that_are_not_steps_have_a_limit_too(host):
    @workflow(max_steps=5)
    async def job(flow: Flow) -> None:
        while True:
            await flow.now()

    with pytest.raises(RunFailed, match="1,000 calls"):
        await (await host.start(job)).result()


async def test_a_retry_goes_on_under_a_raised_limit(host):
    async def job(flow: Flow) -> None:
        for name in "abc":
            await do(name)

    await host.start(workflow(job, max_steps=2))
    await host.reaches("failed")
    await host.restart(workflow(job))
    await host.run().retry()
    await host.run().result()
    assert host.world.events == ["+a", "-a", "+b", "-b", "+c", "-c"]


async def test_usage_is_kept_for_each_step_in_all_and_over_time(host):
    @workflow
    async def job(flow: Flow) -> None:
        for size in (1, 2, 3, 4):
            await download(size)
        await burn(0)

    await (await host.start(job)).result()
    await host.restart()
    run = host.run()
    *downloads, burnt = await run.history()
    assert [record.usage.spent for record in downloads] == [{"network": n} for n in (1, 2, 3, 4)]
    assert burnt.usage.cpu >= 0.004 and burnt.usage.wall >= 0.003
    total = await run.usage()
    assert (total.steps, total.spent) == (5, {"network": 10})
    assert [u.spent["network"] for _, u in await run.usage_over_time()] == [1, 3, 6, 10, 10]
    assert [u.steps for _, u in await run.usage_over_time(points=2)] == [3, 5]
    assert engine_of(host.runtime).durations.get("burn") >= 0.003


async def test_past_a_quota_a_step_that_waits_for_its_place_never_starts(host):
    @workflow(quota={"network": 500})
    async def job(flow: Flow) -> None:
        await flow.map(download.using(concurrency=1), [400] * 5)

    with pytest.raises(RunFailed, match="'network'"):
        await (await host.start(job)).result()
    assert (await host.run().usage()).spent == {"network": 800}


async def test_child_runs_share_their_parents_quota_and_capacity(host):
    @workflow
    async def part(flow: Flow, name: str) -> None:
        await do.using(needs={"db": 1})(name)
        await download(400)

    @workflow(quota={"network": "1kB"}, capacity={"db": 1})
    async def job(flow: Flow) -> None:
        await asyncio.gather(part("a"), part("b"))
        await part("c")
        await do("never")

    with pytest.raises(RunFailed, match=r"'r' has used 1,200 of 'network'"):
        await (await host.start(job, also=[part])).result()
    assert sorted(host.world.done) == list("abc") and most_at_once(host.world.events) == 1


async def test_small_steps_fill_gaps_and_do_not_starve_a_large_one(host):
    @workflow
    async def job(flow: Flow, names: list[str], gpus: int) -> None:
        await flow.map(do.using(needs={"gpu": gpus}), names)

    small = [f"small {n}" for n in range(40)]
    host.world.hold("first")
    await host.start(job, ["first"], 2, capacity={"gpu": 3})
    await host.world.begun("first")
    large = await host.run("large").start(["large"], 3)
    await host.says("3 of 'gpu'", "large")
    await host.run("gap").execute(["gap"], 1)
    stream = await host.run("stream").start(small, 1)
    host.world.release()
    await asyncio.gather(large.result(), stream.result())
    assert host.world.done[0] == "gap" and host.world.done.index("large") < 10


async def test_a_memory_budget_counts_as_a_need(host):
    @workflow
    async def job(flow: Flow) -> None:
        await download.using(isolation="process", budget=Budget(memory="2GB"))(1)

    with pytest.raises(RunFailed, match=r"'memory'.*can never start"):
        await (await host.start(job, capacity={"memory": "1GB"})).result()


async def test_a_step_holds_nothing_while_it_backs_off(host):
    @workflow
    async def job(flow: Flow, name: str) -> None:
        await do.using(needs={"db": 1}, retry=Retry(backoff=Backoff(3600, 3600)))(name)

    host.world.failures["a"] = [OSError()]
    await host.start(job, "a", capacity={"db": 1})
    await host.says("backs off")
    await host.run("other").execute("b")
    assert host.world.done == ["b"]
