"""How much a run may write in all, and what that counts for."""

import pytest

from regrow import (
    Flow,
    ResourceExhausted,
    RunCancelled,
    RunFailed,
    RunStuck,
    StepFailed,
    Stream,
    context,
    step,
    workflow,
)
from regrow.testing import simulate
from regrow.workflows.streams import output
from tests.streams.support import go, lines, runtime_with, say, values
from tests.workflows.support import ONCE, World, do


@pytest.fixture
def ten_items(monkeypatch):
    monkeypatch.setattr(output, "MOST_WRITTEN", 10 << 10)


@step(retry=ONCE)
async def babble(text: str) -> None:
    for _ in range(1_000):
        await context().write(lines, text)


@step(retry=ONCE, isolation="thread")
def babble_in_a_thread(text: str) -> None:
    for _ in range(1_000):
        context().write(lines, text)


@pytest.mark.parametrize("writer", [babble, babble_in_a_thread])
@pytest.mark.parametrize(("text", "kept"), [("x", 10), ("x" * 3_000, 3)], ids=["items", "bytes"])
async def test_a_step_is_refused_at_the_limit_and_its_body_can_still_write(
    ten_items, writer, text, kept
):
    @workflow
    async def job(flow: Flow) -> str:
        with pytest.raises(StepFailed) as failure:
            await writer(text)
        flow.write(lines, "cut short")
        return str(failure.value)

    async with runtime_with(job) as runtime:
        run = runtime.run(job)
        assert f"ResourceExhausted: The steps of run {run.id!r} may write" in await run.execute()
        assert await values(run) == [text] * kept + ["cut short"]


async def test_the_limit_outlasts_a_restart_and_continue_as_new(ten_items, host):
    @workflow
    async def job(flow: Flow) -> None:
        await say("a", *"abcd")
        await flow.wait(go)
        await say("b", *"efg")
        flow.continue_as_new()

    await host.start(job)
    await host.says("signal")
    await host.restart()
    await host.run().signal(go, "on")
    with pytest.raises(RunFailed, match="may write 10 items"):
        await host.run().result()
    assert "".join(await values(host.run())) == "abcdefgabc"


async def test_voided_items_do_not_count_towards_the_limit(ten_items, host):
    @step(retry=ONCE)
    async def flaky() -> None:
        for text in "abcdefgh":
            await context().write(lines, text)
        await context().resource(World).do("wait")
        if context().attempt == 1:
            raise OSError

    @workflow
    async def job(flow: Flow) -> None:
        await flaky()

    with pytest.raises(RunFailed, match="OSError"):
        await (await host.start(job)).result()
    host.world.hold("wait")
    await host.restart()
    await host.run().retry()
    async for item in host.run().read(lines, after=15):
        assert item.value == "h"
        break
    host.world.release()
    await host.crash()
    await host.run().result()
    assert "".join(await values(host.run())) == "abcdefgh"


def test_a_body_is_stuck_at_the_limit_however_often_it_was_evicted_or_continued(ten_items):
    @workflow
    async def job(flow: Flow) -> None:
        for text in "abc":
            flow.write(lines, text)
            await flow.sleep(3_600)
        flow.continue_as_new()

    async def main():
        async with runtime_with(job) as runtime:
            run = runtime.run(job)
            with pytest.raises(RunStuck, match=r"The body of run .* may write 10 items"):
                await run.execute()
            await run.abandon()
            return "".join(await values(run))

    assert simulate(main) == "abcabcabca"


@pytest.mark.parametrize("of", ["items", "streams", "labels"])
async def test_a_run_that_is_stuck_at_a_limit_can_be_cancelled_and_undoes(monkeypatch, of):
    if of == "items":
        monkeypatch.setattr(output, "MOST_WRITTEN", 10 << 10)

    @workflow
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        await do("a")
        for number in range(1_001):
            flow.write(Stream[int](f"s{number}" if of == "streams" else "s"), 1)
            flow.label(**{f"l{number}" if of == "labels" else "l": "x"})
        await flow.wait(go)

    world = World()
    async with runtime_with(job, world=world) as runtime:
        run = runtime.run(job)
        with pytest.raises(RunStuck):
            await run.execute()
        await run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()
        assert world.done == ["a", "undo"]


@pytest.mark.parametrize("by", ["step", "body", "child's step", "child's body"])
async def test_items_count_against_the_storage_quota_and_the_writer_is_stopped_at_once(by):
    async def write(flow):
        if by.endswith("step"):
            await babble("x" * 1_000)
        for _ in range(1_000):
            flow.write(lines, "x" * 1_000)
            await flow.now()

    @workflow
    async def child(flow: Flow) -> None:
        await write(flow)

    @workflow(quota={"storage": 5_500})
    async def job(flow: Flow) -> None:
        await (child() if by.startswith("child") else write(flow))

    async with runtime_with(job, child) as runtime:
        run = runtime.run(job, "r")
        with pytest.raises(RunFailed, match="of 'storage', which is past its quota") as failure:
            await run.execute()
        assert isinstance(failure.value.__cause__, ResourceExhausted)
        written = await values(runtime.run(child, "r~1.1") if "child" in by else run)
        assert len(written) == (5 if by.endswith("step") else 6)  # a step's argument counts too
        assert (await run.usage()).storage > 6_000


async def test_a_replay_does_not_count_what_a_body_wrote_again(host):
    @workflow
    async def job(flow: Flow) -> None:
        flow.write(lines, "x" * 10_000)
        await flow.wait(go)

    await host.start(job)
    await host.says("signal")
    await host.restart()
    await host.run().signal(go, "on")
    await host.run().result()
    assert 10_000 < (await host.run().usage()).storage < 10_100
