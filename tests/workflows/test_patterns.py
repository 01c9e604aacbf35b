"""The 20 control-flow patterns of van der Aalst et al. (2003), each with a crash in the middle."""

import asyncio

import pytest

from regrow import Flow, RunCancelled, Signal, workflow
from tests.waiting import until
from tests.workflows.support import do

more = Signal[str | None]("more")
left, right = Signal[None]("left"), Signal[None]("right")


async def crashed_during(host, body, *held, args=()):
    """Crash while the `held` steps are running, and return the result and the effects."""
    host.world.hold(*held)
    await host.start(workflow(body), *args)
    await host.world.begun(*held)
    await host.crash()
    host.world.release()
    return await host.run().result(), host.world.done


async def test_1_sequence(host):
    async def body(flow: Flow) -> None:
        await do("a")
        await do("b")

    await crashed_during(host, body, "b")
    assert host.world.events == ["+a", "-a", "+b", "+b", "-b"]


async def test_2_parallel_split(host):
    async def body(flow: Flow) -> None:
        await do("a")
        await asyncio.gather(do("b"), do("c"))

    _, done = await crashed_during(host, body, "b", "c")
    assert host.world.events[:4] == ["+a", "-a", "+b", "+c"]
    assert sorted(done) == ["a", "b", "c"]


async def test_3_synchronization(host):
    async def body(flow: Flow) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(do("b"))
            group.create_task(do("c"))
        await do("d")

    _, done = await crashed_during(host, body, "c")
    assert done == ["b", "c", "d"] and host.world.starts("d") == 1


@pytest.mark.parametrize("choice", ["b", "c"])
async def test_4_exclusive_choice(host, choice):
    async def body(flow: Flow, choice: str) -> None:
        await (do("b") if await do(f"pick {choice}") == "pick b" else do("c"))

    await crashed_during(host, body, choice, args=[choice])
    assert {event[1:] for event in host.world.events} == {f"pick {choice}", choice}


async def test_5_simple_merge(host):
    async def body(flow: Flow, fast: bool) -> None:
        await do("b" if fast else "c")
        await do("d")

    _, done = await crashed_during(host, body, "c", args=[False])
    assert done == ["c", "d"] and host.world.starts("d") == 1


async def test_6_multi_choice(host):
    async def body(flow: Flow, wanted: set[str]) -> None:
        await asyncio.gather(*(do(name) for name in "abc" if name in wanted))

    _, done = await crashed_during(host, body, "a", args=[{"a", "c"}])
    assert sorted(done) == ["a", "c"] and not host.world.starts("b")


async def test_7_synchronizing_merge(host):
    async def body(flow: Flow, wanted: set[str]) -> None:
        await flow.map(do, wanted)
        await do("d")

    _, done = await crashed_during(host, body, "a", args=[{"a", "c"}])
    assert sorted(done[:2]) == ["a", "c"] and done[2:] == ["d"] and host.world.starts("d") == 1


async def test_8_multi_merge(host):
    async def body(flow: Flow) -> None:
        async def branch(name):
            await do(name)
            await do("d")

        await flow.map(branch, "abc")

    _, done = await crashed_during(host, body, "b")
    assert sorted(done) == ["a", "b", "c", "d", "d", "d"]


async def test_9_discriminator(host):
    async def body(flow: Flow) -> str:
        first = await flow.race(do("a"), do("b"), do("c"))
        await do("d")
        return first

    result, done = await crashed_during(host, body, "a", "c", "d")
    assert result == "b"
    assert sorted(done) == ["a", "b", "c", "d"]


async def test_10_arbitrary_cycles(host):
    async def body(flow: Flow, state: str) -> None:
        moves = {"a": iter("bb"), "b": iter("cac"), "c": iter(["b", "end"])}
        while state != "end":
            state = next(moves[await do(state)])

    _, done = await crashed_during(host, body, "a", args=["b"])
    assert done == list("bcbabc")


async def test_11_implicit_termination(host):
    async def body(flow: Flow) -> None:
        async def branch(name):
            await do(name)
            if len(name) < 2:
                group.create_task(branch(name * 2))

        async with asyncio.TaskGroup() as group:
            group.create_task(branch("a"))
            group.create_task(branch("b"))

    _, done = await crashed_during(host, body, "bb")
    assert sorted(done) == ["a", "aa", "b", "bb"]


async def test_12_instances_without_synchronization(host):
    @workflow
    async def copy(flow: Flow, name: str) -> str:
        return await do(name)

    @workflow
    async def body(flow: Flow) -> list[str]:
        ids = [(await flow.run(copy).start(name)).id for name in "abc"]
        await do("d")
        return ids

    host.world.hold(*"abcd")
    await host.start(body, also=[copy])
    await host.world.begun(*"abcd")
    await host.crash()
    host.world.release("d")
    ids = await host.run().result()
    assert host.world.done == ["d"]
    host.world.release()
    assert [await host.run(id, copy).result() for id in ids] == list("abc")
    assert len(await host.runtime.runs(workflow=copy)) == 3


async def test_13_instances_fixed_in_the_definition(host):
    async def body(flow: Flow) -> None:
        await asyncio.gather(do("copy"), do("copy"), do("copy"))
        await do("next")

    _, done = await crashed_during(host, body, "copy")
    assert done == ["copy", "copy", "copy", "next"]


async def test_14_instances_counted_at_run_time(host):
    async def body(flow: Flow) -> list[str]:
        results = await flow.map(do, await do("wxyz"), limit=2)
        await do("next")
        return results

    result, done = await crashed_during(host, body, "x")
    assert result == list("wxyz") and done[-1] == "next" and len(done) == 6


async def test_15_instances_not_known_ahead(host):
    @workflow
    async def body(flow: Flow) -> None:
        async with asyncio.TaskGroup() as group:
            while (name := await flow.wait(more)) is not None:
                group.create_task(do(name))
        await do("next")

    host.world.hold("a")
    await host.start(body)
    await host.run().signal(more, "a")
    await host.world.begun("a")
    await host.crash()
    await host.run().signal(more, "b")
    await host.run().signal(more, None)
    await until(lambda: host.world.done == ["b"])
    host.world.release()
    await host.run().result()
    assert host.world.done == ["b", "a", "next"]


async def test_16_deferred_choice(host):
    @workflow
    async def body(flow: Flow) -> str:
        async def on(signal):
            await flow.wait(signal)
            return signal.name

        chosen = await do(await flow.race(on(left), on(right)))
        await flow.wait(left, timeout=0)  # the branch that lost did not take it
        return chosen

    await host.start(body)
    await host.reaches("waiting")
    await host.run().pause()
    await host.run().signal(right, None)
    await host.run().signal(left, None)
    await host.crash()
    await host.run().resume()
    assert await host.run().result() == "right"
    assert host.world.done == ["right"]


async def test_17_interleaved_routing(host):
    async def body(flow: Flow) -> None:
        lock = asyncio.Lock()

        async def alone(name):
            async with lock:
                await do(name)

        await flow.map(alone, "abc")

    await crashed_during(host, body, "b")
    assert host.world.events == ["+a", "-a", "+b", "+b", "-b", "+c", "-c"]


async def test_18_milestone(host):
    @workflow
    async def body(flow: Flow) -> None:
        async def changes():
            while True:
                await do(await flow.wait(more))

        await do("order")
        await flow.race(changes(), flow.wait(left))
        await do("ship")

    host.world.hold("ship")
    await host.start(body)
    await host.run().signal(more, "early change")
    await until(lambda: "early change" in host.world.done)
    await host.run().signal(left, None)
    await host.world.begun("ship")
    await host.crash()
    await host.run().signal(more, "late change")
    host.world.release()
    await host.run().result()
    assert host.world.done == ["order", "early change", "ship"]


async def test_19_cancel_activity(host):
    @workflow
    async def body(flow: Flow) -> None:
        await flow.race(do.using(interruptible=True)("slow"), flow.wait(left))
        await do("next")

    host.world.hold("slow")
    await host.start(body)
    await host.world.begun("slow")
    await host.crash()
    await host.run().signal(left, None)
    await host.run().result()
    assert host.world.done == ["next"]
    assert await host.outline() == [("do", "cancelled"), ("do", "completed")]


async def test_20_cancel_case(host):
    @workflow
    async def body(flow: Flow) -> None:
        await do("a")
        await do("b")

    host.world.hold("a")
    await host.start(body)
    await host.world.begun("a")
    await host.run().cancel()
    await host.crash()
    host.world.release()
    with pytest.raises(RunCancelled):
        await host.run().result()
    assert await host.run().status() == "cancelled"
    assert host.world.done == ["a"] and not host.world.starts("b")
