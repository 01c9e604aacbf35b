"""What a body writes and labels is stored once, though it is no recorded call."""

import asyncio
from contextlib import suppress

import pytest

from regrow import (
    DefinitionError,
    EncodingError,
    Flow,
    ResourceExhausted,
    RunCancelled,
    RunFailed,
    RunStuck,
    StepFailed,
    Stream,
    StreamItem,
    step,
    workflow,
)
from regrow.workflows.streams import body_writes
from tests.streams.support import go, items, lines, numbers, runtime_with, say, values
from tests.waiting import simulated
from tests.workflows.support import ONCE, World, do

once = do.using(retry=ONCE)


@workflow
async def stages(flow: Flow) -> None:
    flow.write(lines, "begun")
    await do("a")
    flow.write(lines, "waiting")
    flow.write(numbers, 1)
    flow.write(lines, await flow.wait(go))


@pytest.mark.parametrize("how", ["restart", "crash"])
async def test_a_replay_writes_nothing_twice_and_each_stream_counts_on(host, how):
    await host.start(stages)
    await host.reaches("waiting")
    await getattr(host, how)()
    await host.run().signal(go, "done")
    assert await items(host.run()) == [
        StreamItem(position, text, None, 1)
        for position, text in enumerate(["begun", "waiting", "done"], 1)
    ]
    assert await items(host.run(), numbers) == [StreamItem(1, 1, None, 1)]


async def test_what_follows_the_last_stored_outcome_is_written_though_the_body_replays(host):
    replaying = []

    @workflow
    async def job(flow: Flow) -> None:
        await do("a")
        replaying.append(flow.replaying)
        flow.write(lines, "after a")

    host.world.hold("a")
    run = await host.start(job)
    await host.world.begun("a")
    await run.pause()
    host.world.release()
    await host.restart()
    await host.run().resume()
    assert await values(host.run()) == ["after a"]
    assert replaying == [True]


async def test_a_deploy_may_add_and_remove_writes_and_labels(host):
    @workflow(name="stages")
    async def changed(flow: Flow) -> None:
        flow.write(lines, "new, and in the past")
        flow.label(past="yes")
        await do("a")
        await flow.wait(go)
        flow.write(lines, "new")

    await host.start(stages)
    await host.reaches("waiting")
    await host.close()
    assert await runtime_with(changed, store=host.store).dry_run() == []
    await host.open(changed)
    await host.run().signal(go, "done")
    assert await values(host.run()) == ["begun", "waiting", "new"]
    assert await host.runtime.runs(labels={"past": "yes"}) == []


@simulated
async def test_a_finally_block_writes_when_the_run_is_cancelled_and_not_when_it_is_evicted():
    @workflow
    async def job(flow: Flow) -> None:
        async def undo():
            flow.write(lines, "undone")

        flow.undo(undo)
        try:
            await flow.wait(go)
        finally:
            flow.write(lines, "left")

    async with runtime_with(job) as runtime:
        run = await runtime.run(job).start()
        await asyncio.sleep(3_600)
        assert await run.latest(lines) is None
        await run.cancel()
        assert await values(run) == ["left", "undone"]
        with pytest.raises(RunCancelled):
            await run.result()


@pytest.mark.parametrize("restart", [False, True])
async def test_after_a_retry_the_body_writes_what_follows_the_step_that_failed(host, restart):
    @workflow
    async def job(flow: Flow) -> None:
        flow.write(lines, "begun")
        try:
            await once("a")
        except StepFailed:
            flow.write(lines, "failed")
            raise
        flow.write(lines, "done")

    host.world.failures["a"] = [OSError()]
    run = await host.start(job)
    assert await values(run) == ["begun", "failed"]
    host.world.hold("a")
    await run.retry()
    if restart:
        await host.crash()
    host.world.release()
    assert await values(host.run()) == ["begun", "failed", "done"]


@pytest.mark.parametrize("by", ["the branch", "the body"])
@simulated
async def test_a_retry_neither_repeats_nor_loses_what_follows_a_step_that_outlived_the_failure(by):
    @workflow
    async def job(flow: Flow) -> None:
        async def branch(name: str) -> None:
            flow.write(lines, await once(name))

        if by == "the branch":
            await flow.map(branch, ["fails", "slow"])
            return
        try:
            for next_one in asyncio.as_completed([once("fails"), once("slow")]):
                flow.write(lines, await next_one)
        finally:
            flow.label(left="yes")

    world = World()
    world.failures["fails"] = [OSError()]
    world.hold("slow")
    async with runtime_with(job, world=world) as runtime:
        run = await runtime.run(job).start()
        await asyncio.sleep(1)
        world.release()
        with pytest.raises(RunFailed):
            await run.result()
        await run.retry()
        assert await values(run) == ["slow", "fails"]


async def test_what_a_body_wrote_just_before_a_bug_is_stored_once_the_bug_is_fixed(host):
    bugs = [KeyError()]

    @workflow
    async def job(flow: Flow) -> None:
        flow.write(lines, "begun")
        await do("a")
        flow.write(lines, "before the bug")
        if bugs:
            raise bugs.pop()

    run = await host.start(job)
    await host.reaches("stuck")
    assert await run.latest(lines) == "begun"
    await run.retry()
    assert await values(run) == ["begun", "before the bug"]


async def test_a_write_is_not_lost_to_the_place_of_an_outcome_that_a_retry_gave_up(host):
    @workflow(name="job")
    async def before(flow: Flow) -> None:
        await do("a")
        flow.write(lines, "a")
        await flow.wait(go)

    @workflow(name="job")
    async def after(flow: Flow) -> None:
        await flow.wait(go)
        flow.write(lines, "went")

    await host.start(before)
    await host.reaches("waiting")
    await host.restart(after)
    await host.run().resume()
    await host.run().pause()
    await host.run().resume()
    await host.reaches("stuck")
    await host.run().retry(accept_changes=True)
    await host.reaches("waiting")
    await host.restart()
    await host.run().signal(go, "")
    assert await values(host.run()) == ["a", "went"]


@simulated
async def test_a_stream_outlasts_continue_as_new_and_no_two_calls_in_it_have_one_number():
    @workflow
    async def job(flow: Flow, round: int) -> None:
        flow.write(lines, f"round {round}")
        await say(f"step {round}", f"said {round}")
        await flow.sleep(3_600)
        if round < 2:
            flow.write(lines, "again")
            flow.continue_as_new(round + 1)

    world = World()
    world.failures["step 2"] = [OSError()]
    async with runtime_with(job, world=world) as runtime:
        run = await runtime.run(job).start(1)
        await run.result()
        assert [(each.value, each.call, each.attempt) for each in await items(run)] == [
            *[("round 1", None, 1), ("said 1", 1, 1), ("again", None, 1)],
            *[("round 2", None, 1), ("said 2", 3, 2)],
        ]


async def test_a_body_labels_its_run_and_a_replay_does_not_bring_an_old_label_back(host):
    @workflow
    async def job(flow: Flow) -> None:
        flow.label(stage="new", self="mine")
        await do("a")
        flow.label(stage="paid")
        await flow.wait(go)
        await flow.wait(go)

    runtime = await host.open(job)
    await runtime.run(job, "r", labels={"customer": "7"}).start()
    await host.reaches("waiting")
    runtime = await host.crash()
    await host.run().signal(go, "")
    await host.reaches("waiting")
    [found] = await runtime.runs(labels={"stage": "paid"})
    assert found.labels == {"customer": "7", "stage": "paid", "self": "mine"}
    assert await runtime.runs(labels={"stage": "new"}) == []


@pytest.mark.parametrize(
    ("act", "error", "text"),
    [
        (lambda flow: flow.write(numbers, "1"), EncodingError, "stream 'numbers' cannot be stored"),
        (lambda flow: flow.write(lines, "x" * 2**20), EncodingError, "limit is 1,048,576"),
        (lambda flow: flow.write("lines", "x"), TypeError, r"Give a Stream"),
        (lambda flow: flow.label(count=3), EncodingError, "'count' must be a str"),
        (lambda flow: [flow.write(numbers, n) for n in range(9)], ResourceExhausted, "from a step"),
    ],
)
@simulated
async def test_a_refusal_is_raised_in_the_body_on_replay_too(monkeypatch, act, error, text):
    monkeypatch.setattr(body_writes, "MOST_UNSTORED", 8 << 10)
    refusals = []

    @workflow
    async def job(flow: Flow) -> None:
        with pytest.raises(error, match=text) as refusal:
            act(flow)
        refusals.append(refusal)
        flow.label(went="on")
        await flow.sleep(3_600)

    async with runtime_with(job) as runtime:
        await runtime.run(job).execute()
    assert len(refusals) == 2


@pytest.mark.parametrize("of", ["streams", "labels"])
@simulated
async def test_a_run_with_too_many_streams_or_labels_is_stuck_and_stores_no_part_of_it(of):
    @workflow
    async def job(flow: Flow) -> None:
        flow.write(lines, "first")
        await do("a")
        flow.write(lines, "second")
        for number in range(1_000 if of == "streams" else 33):
            flow.write(Stream[int](f"s{number}"), 1)
            flow.label(**{f"l{number}" if of == "labels" else "l": "x"})

    async with runtime_with(job) as runtime:
        run = runtime.run(job)
        with pytest.raises(RunStuck, match="may have 1,000" if of == "streams" else "32 labels"):
            await run.execute()
        assert await run.latest(lines) == "first"
        assert (await runtime.runs())[0].labels == {}


@simulated
async def test_a_step_cannot_write_through_its_bodys_flow():
    flows = []

    @step(retry=ONCE)
    async def sneak() -> bool:
        with suppress(DefinitionError):
            flows[0].write(lines, "x")
            return True
        return False

    @workflow
    async def job(flow: Flow) -> bool:
        flows.append(flow)
        return await sneak()

    async with runtime_with(job) as runtime:
        assert not await runtime.run(job).execute()


@pytest.mark.parametrize("name", ["", None, "a\0", "x" * 1_025])
def test_a_streams_name_is_checked_where_it_is_declared(name):
    with pytest.raises((DefinitionError, EncodingError), match="name"):
        Stream[str](name)
