"""What a step writes is stored before its result, and is void once the step starts again."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from regrow import (
    Actor,
    ActorStopped,
    DefinitionError,
    EncodingError,
    Encryption,
    Flow,
    RunFailed,
    Stream,
    context,
    step,
    workflow,
)
from regrow.testing import Fake, inject, simulate
from regrow.workflows.store.removal import remove_run
from regrow.workflows.streams import output, step_output
from tests.internals import writer_of
from tests.streams.support import Follower, items, lines, numbers, runtime_with, say, values
from tests.streams.work import Token, count, count_async, fail_once, tokens, write_to_each
from tests.waiting import simulated
from tests.workflows.support import ONCE, QUICK, World


def calling(one, *args):
    @workflow
    async def job(flow: Flow) -> None:
        await one(*args)
        flow.write(numbers, -1)

    return job


@pytest.fixture
def executors():
    spawning = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(1) as threads, ProcessPoolExecutor(1, spawning) as processes:
        yield {"threads": threads, "processes": processes}


@pytest.mark.parametrize(
    ("function", "isolation"),
    [
        (count_async, "loop"),
        (count, "loop"),
        (count, "thread"),
        (count_async, "thread"),
        (count, "process"),
        (count, "threads"),
        pytest.param(count_async, "process", marks=pytest.mark.slow),
        pytest.param(count, "processes", marks=pytest.mark.slow),
    ],
)
async def test_a_step_writes_more_than_its_buffer_holds_and_all_comes_before_its_result(
    monkeypatch, executors, function, isolation
):
    monkeypatch.setattr(step_output, "ROOM", 50 << 10)
    job = calling(step(function, isolation=isolation, retry=ONCE), 300)
    async with runtime_with(job, executors=executors) as runtime:
        run = await runtime.run(job).start()
        assert await values(run, numbers) == [*range(300), -1]
        assert await run.latest(tokens) == Token("last", 300)


@pytest.mark.parametrize("isolation", ["thread", "threads"])
async def test_a_reader_sees_an_item_while_the_def_step_that_wrote_it_runs(executors, isolation):
    seen = threading.Event()

    @step(isolation=isolation)
    def talk() -> None:
        context().write(lines, "early")
        assert seen.wait(60)

    async with runtime_with(job := calling(talk), executors=executors) as runtime:
        reader = Follower(await runtime.run(job).start())
        assert await reader.has(1) == ["early"]
        seen.set()
        await reader


@simulated
async def test_a_step_that_is_a_class_writes_and_so_does_a_def_step_in_a_simulation():
    class Talker(Actor):
        async def run(self) -> None:
            await asyncio.gather(self.ctx.write(numbers, 7), self.ctx.write(numbers, 8))

    talk, counting = step(Talker), step(count, isolation="process")

    @workflow
    async def job(flow: Flow) -> None:
        await talk()
        await counting(2)

    async with runtime_with(job) as runtime:
        assert await values(await runtime.run(job).start(), numbers) == [7, 8, 0, 1]


@simulated
async def test_a_fake_can_write_in_its_steps_place():
    job = calling(say, "a")
    async with runtime_with(job) as runtime:

        def fake(name):
            context().write(lines, f"fake {name}")
            return name

        with Fake(runtime, say, fake):
            assert await values(await runtime.run(job).start()) == ["fake a"]


async def test_the_threads_of_a_step_each_keep_their_order():
    @step
    async def talk() -> None:
        def write(first):
            for number in range(first, first + 100):
                context().write(numbers, number)

        await asyncio.gather(*(asyncio.to_thread(write, first) for first in (0, 100, 200)))

    async with runtime_with(job := calling(talk)) as runtime:
        written = await values(await runtime.run(job).start(), numbers)
    assert written.pop() == -1
    assert sorted(written, key=lambda number: number // 100) == list(range(300))


@simulated
async def test_a_new_attempt_voids_its_own_calls_items_and_a_live_reader_sees_attempt_rise():
    @workflow
    async def job(flow: Flow) -> None:
        await say("other", "kept")
        await say("flaky", "x", "y")

    world = World()
    world.failures["flaky"] = [OSError()]
    world.hold("flaky")
    async with runtime_with(job, world=world) as runtime:
        run = await runtime.run(job).start()
        live = Follower(run)
        await live.has(3)
        world.release()
        await live
        outline = [(each.position, each.value, each.call, each.attempt) for each in live.items]
        assert outline == [
            *[(1, "kept", 1, 1), (2, "x", 2, 1), (3, "y", 2, 1)],
            *[(4, "x", 2, 2), (5, "y", 2, 2)],
        ]
        assert await items(run) == [live.items[0], *live.items[3:]]
        assert await items(run, after=2) == live.items[3:]


async def test_attempt_rises_after_each_crash_and_no_position_is_given_out_twice(host):
    host.world.hold("a")
    await host.start(calling(say, "a", "x"))
    for attempt in (1, 2, 3):
        item = await anext(host.run().read(lines, after=attempt - 1))
        assert (item.position, item.attempt) == (attempt, attempt)
        if attempt < 3:
            await host.crash()
    host.world.release()
    assert await items(host.run()) == [item]


@simulated
async def test_an_attempt_that_writes_nothing_voids_too_and_latest_goes_back():
    @step(retry=QUICK)
    async def flaky() -> None:
        if context().attempt == 1:
            await context().write(lines, "void")
            raise OSError

    @workflow
    async def job(flow: Flow) -> None:
        flow.write(lines, "before")
        await flaky()

    async with runtime_with(job) as runtime:
        await (run := runtime.run(job)).execute()
        assert (await values(run), await run.latest(lines)) == (["before"], "before")


@simulated
async def test_the_items_of_a_step_that_failed_for_good_stay_until_a_retry_starts_it_again():
    world = World()
    world.failures["a"] = [OSError()]
    job = calling(say.using(retry=ONCE), "a", "x")
    async with runtime_with(job, world=world) as runtime:
        run = await runtime.run(job).start()
        assert [(each.position, each.attempt) for each in await items(run)] == [(1, 1)]
        await run.retry()
        assert [(each.position, each.attempt) for each in await items(run)] == [(2, 2)]


@pytest.mark.slow
async def test_a_worker_process_that_dies_leaves_only_its_next_attempts_items(location):
    job = calling(step(fail_once, isolation="process", retry=QUICK))
    async with runtime_with(job, store=location) as runtime:
        await (run := runtime.run(job)).execute()
        assert await values(run, numbers) == [2, -1]


@simulated
async def test_a_child_run_has_streams_of_its_own():
    child = calling(say, "a", "the child's")

    @workflow
    async def parent(flow: Flow) -> None:
        await child()

    async with runtime_with(parent, child) as runtime:
        assert await values(await runtime.run(parent, "p").start()) == []
        assert await values(runtime.run(child, "p~1.1")) == ["the child's"]


def test_a_step_waits_for_room_while_the_store_is_down_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(step_output, "ROOM", 10 << 10)
    written = []

    @step
    async def talk() -> None:
        inject("failed_commit", times=20)
        for number in range(30):
            await context().write(numbers, number)
            written.append(number)

    async def main():
        async with runtime_with(job := calling(talk)) as runtime:
            run = await runtime.run(job).start()
            await asyncio.sleep(0.5)
            assert len(written) == 9
            assert await values(run, numbers) == [*range(30), -1]

    simulate(main)


@simulated
async def test_a_step_that_never_waits_for_room_is_refused_in_the_end(monkeypatch):
    monkeypatch.setattr(step_output, "MOST_UNSTORED", 20 << 10)
    job = calling(step(count, isolation="loop", retry=ONCE), 30)
    async with runtime_with(job) as runtime:
        with pytest.raises(RunFailed, match=r"await each ctx\.write"):
            await (run := runtime.run(job)).execute()
        assert await values(run, numbers) == list(range(20))


@pytest.mark.parametrize(
    "isolation", ["loop", "thread", pytest.param("process", marks=pytest.mark.slow)]
)
async def test_one_stream_too_many_fails_the_attempt(monkeypatch, isolation):
    monkeypatch.setattr(output, "MOST_STREAMS", 3)
    job = calling(step(write_to_each, isolation=isolation, retry=ONCE), 5)
    async with runtime_with(job) as runtime:
        with pytest.raises(RunFailed, match="ResourceExhausted: Stream 's3' is one too many"):
            await (run := runtime.run(job)).execute()
        assert await values(run, Stream[int]("s2")) == [2]


@simulated
async def test_an_item_is_checked_and_copied_as_it_is_written():
    @dataclass
    class Progress:
        done: int

    progress = Stream[Progress]("progress")

    @step(retry=ONCE)
    async def talk() -> None:
        with pytest.raises(EncodingError, match="An item of stream 'progress'"):
            await context().write(progress, 1)
        with pytest.raises(TypeError, match=r"ctx\.write was given"):
            await context().write("progress", Progress(0))
        await context().write(progress, state := Progress(1))
        state.done = 2

    async with runtime_with(job := calling(talk)) as runtime:
        await (run := runtime.run(job)).execute()
        assert await values(run, progress) == [Progress(1)]


@pytest.mark.parametrize("has_written", [False, True])
@simulated
async def test_an_attempt_that_has_ended_cannot_write(has_written):
    contexts = []

    @step
    async def talk() -> None:
        contexts.append(context())
        if has_written:
            await context().write(lines, "in time")

    async with runtime_with(job := calling(talk)) as runtime:
        await runtime.run(job).execute()
        with pytest.raises(ActorStopped, match="attempt of step talk has ended"):
            contexts[0].write(lines, "late")


@simulated
async def test_an_actor_that_is_no_step_cannot_write():
    class Plain(Actor):
        async def talk(self) -> None:
            with pytest.raises(DefinitionError, match="is no step"):
                await self.ctx.write(lines, "x")

    async with runtime_with() as runtime:
        await (await runtime.spawn(Plain)).ask(Plain.talk)


@simulated
async def test_a_child_does_not_write_among_the_items_that_an_earlier_one_of_its_id_left():
    @workflow
    async def child(flow: Flow, *texts: str) -> None:
        await say("a", *texts)

    @workflow
    async def parent(flow: Flow, *texts: str) -> None:
        await child(*texts)

    async with runtime_with(parent, child) as runtime:
        await runtime.run(parent, "p").execute("old", "older")
        remove_run(writer_of(runtime), "p")  # as pruning does, a batch before the child's turn
        await runtime.run(parent, "p").execute("new")
        assert await values(runtime.run(child, "p~1.1")) == ["new"]


async def test_items_are_encrypted_with_the_store(store):
    pytest.importorskip("cryptography")
    job = calling(say, "a", "a secret")
    async with runtime_with(job, store=store, encryption=Encryption(bytes(range(32)))) as runtime:
        assert await values(await runtime.run(job).start()) == ["a secret"]
    assert b"a secret" not in store.read_bytes()
