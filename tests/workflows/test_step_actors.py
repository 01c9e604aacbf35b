"""However briefly an attempt lives, it is an actor of its own, and leaves nothing behind."""

import asyncio

import pytest

from regrow import Actor, ActorStopped, Flow, Runtime, context, step, workflow


async def execute(work, times=1):
    @workflow
    async def body(flow: Flow) -> None:
        for _ in range(times):
            await work()

    async with Runtime(store=":memory:", workflows=[body]) as runtime:
        await runtime.run(body, "r").execute()
        assert not [each for each in runtime.actors() if each.kind == "step"]


@pytest.mark.parametrize("waits", [False, True])
async def test_each_attempt_has_its_own_actor_which_has_ended_before_the_next_starts(waits):
    seen = []

    @step
    async def work() -> None:
        for earlier in seen:
            with pytest.raises(ActorStopped):
                earlier.task(asyncio.Event().wait)
        seen.append(context())
        if waits:
            await asyncio.sleep(0)

    await execute(work, 3)
    assert [each.me.path for each in seen] == [f"/$runs/r/work#{n}" for n in (1, 2, 3)]
    assert [each.attempt for each in seen] == [1, 1, 1]


async def test_what_a_step_that_never_waits_has_entered_is_left_before_the_next():
    events = []

    class Held:
        async def __aenter__(self):
            events.append("entered")

        async def __aexit__(self, *_):
            events.append("left")

    @step
    async def work() -> None:
        await context().enter(Held())

    await execute(work, 2)
    assert events == ["entered", "left"] * 2


@step
async def plain() -> None:
    pass


async def test_a_listener_hears_each_attempt_start_and_stop():
    @workflow
    async def body(flow: Flow) -> None:
        await plain()

    events = []
    async with Runtime(store=":memory:", workflows=[body]) as runtime:
        runtime.subscribe(events.append, ["started", "stopped"])
        await runtime.run(body, "r").execute()
    assert [each.kind for each in events if "plain#1" in each.path] == ["started", "stopped"]


async def test_an_actor_that_watches_an_attempt_hears_of_its_end():
    ended = asyncio.Event()

    class Watcher(Actor):
        async def follow(self, other) -> None:
            self.ctx.watch(other)

        async def on_exit(self, *_) -> None:
            ended.set()

    @step
    async def work() -> None:
        await watcher.ask(Watcher.follow, context().me)

    @workflow
    async def body(flow: Flow) -> None:
        await work()

    async with Runtime(store=":memory:", workflows=[body]) as runtime, asyncio.timeout(10):
        watcher = await runtime.spawn(Watcher)
        await runtime.run(body, "r").execute()
        await ended.wait()
