"""What a body can do, and what it cannot."""

import asyncio
import gc
import logging
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from uuid import UUID

import msgspec
import pytest

from regrow import (
    Actor,
    Child,
    Conflict,
    DefinitionError,
    DurableActor,
    EncodingError,
    Flow,
    NotFound,
    Rejected,
    RunFailed,
    RunStuck,
    Signal,
    workflow,
)
from tests.waiting import until
from tests.workflows.support import Declined, do

go = Signal[int]("go")


class Stock(msgspec.Struct):
    count: int = 0


class Shelf(DurableActor[Stock]):
    async def add(self, count: int) -> int:
        if self.state.count + count < 0:
            raise Declined("empty")
        self.state.count += count
        return self.state.count

    async def order(self, wait: bool) -> str:
        run = await self.ctx.run(waiter).start()
        await run.signal(go, 7)
        if wait:
            await run.result()
        return run.id

    async def order_and_refuse(self) -> None:
        await self.ctx.run(waiter, "refused").start()
        raise Declined


class Tally(Actor):
    count = 0

    async def add(self, count: int) -> int:
        self.count += count
        return self.count


@workflow
async def waiter(flow: Flow) -> int:
    return await flow.wait(go)


async def test_outcomes_come_back_on_replay_in_the_order_they_first_did(host):
    @workflow
    async def job(flow: Flow) -> list[str]:
        order = []

        async def note(name):
            order.append(await do(name))

        await asyncio.gather(note("a"), note("b"), note("c"))
        await flow.wait(go)
        return order

    host.world.hold("a", "b", "c")
    await host.start(job)
    for count, name in enumerate("cab", 1):
        host.world.release(name)
        await until(lambda: len(host.world.done) == count)  # noqa: B023
    await host.reaches("waiting")
    await host.restart()
    await host.run().signal(go, 1)
    assert await host.run().result() == list("cab")


async def test_now_and_uuid_are_the_same_on_replay_and_the_log_is_silent(host, caplog):
    seen = []

    @workflow
    async def job(flow: Flow) -> None:
        log = flow.log
        log.info("before")
        seen.append((await flow.now(), await flow.uuid(), await flow.uuid()))
        await flow.wait(go)
        log.info("after")

    caplog.set_level(logging.INFO, "regrow.workflows")
    await host.start(job)
    await host.reaches("waiting")
    await host.restart()
    await host.run().signal(go, 1)
    await host.run().result()
    (now, first, second), replayed = seen
    assert replayed == (now, first, second) and first != second and isinstance(first, UUID)
    assert abs(datetime.now(UTC) - now) < timedelta(minutes=5)
    logged = [(r.message.split()[0], r.run) for r in caplog.records if r.name == "regrow.workflows"]
    assert logged == [("before", "r"), ("after", "r")]


async def test_a_sleep_outlives_a_restart_and_never_ends_early(host):
    @workflow
    async def job(flow: Flow) -> float:
        began = await flow.now()
        await flow.sleep(0.1)
        await flow.sleep(began + timedelta(seconds=0.15))
        await flow.sleep(timedelta(seconds=-1))
        return (await flow.now() - began).total_seconds()

    await host.start(job)
    await host.restart()
    assert await host.run().result() >= 0.15


async def connects():
    await asyncio.open_connection("localhost", 9)


async def uses_a_thread():
    await asyncio.to_thread(print)


async def waits_for_nothing():
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (connects, "into a step"),
        (uses_a_thread, "into a step"),
        (waits_for_nothing, "flow.wait"),
    ],
)
async def test_what_a_replay_could_not_repeat_is_named_by_its_line(host, misuse, advice):
    @workflow
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        try:
            await misuse()
        except Exception:
            await do("went on")

    run = await host.start(job)
    with pytest.raises(RunStuck, match=advice) as raised:
        await run.result()
    assert f"test_bodies.py:{misuse.__code__.co_firstlineno + 1}" in str(raised.value)
    assert not host.world.events


async def test_awaiting_a_future_of_the_host_is_explained(host):
    future = asyncio.get_running_loop().create_future()

    @workflow
    async def job(flow: Flow) -> None:
        await future

    with pytest.raises(RunStuck, match=r"host's event loop at test_bodies\.py"):
        await (await host.start(job)).result()


@pytest.mark.parametrize(
    ("errors", "raised"),
    [
        ([Declined("a"), Declined("b")], Declined),
        ([Declined("a"), NotFound("b")], RunFailed),
        ([Declined("a"), KeyError("b")], RunStuck),
        ([TimeoutError("not a wait's")], RunStuck),
    ],
)
async def test_a_group_is_judged_by_its_leaves(host, errors, raised):
    @workflow
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        raise ExceptionGroup("all", errors)

    with pytest.raises(raised):
        await (await host.start(job)).result()
    assert host.world.done == ([] if raised is RunStuck else ["undo"])


async def test_map_keeps_to_its_limit_and_begins_no_more_after_an_error(host):
    @workflow
    async def job(flow: Flow) -> None:
        await flow.map(do, "abcdef", limit=2)

    host.world.hold("a", "b")
    host.world.failures["b"] = [Declined()]
    run = await host.start(job)
    await host.world.begun("a", "b")
    host.world.release("b")
    await host.says("failed")
    host.world.release("a")
    with pytest.raises(Declined):
        await run.result()
    assert host.world.events == ["+a", "+b", "-a"]


async def test_continuing_as_new_keeps_signals_and_changes_keys(host):
    @workflow(max_steps=1)
    async def job(flow: Flow, total: int) -> int:
        await do("a")
        if (count := await flow.wait(go)) == 0:
            return total
        flow.continue_as_new(total + count)

    host.world.hold("a")
    await host.start(job, 0)
    for count in (1, 2, 3):
        await host.run().signal(go, count)
    host.world.release()
    await until(lambda: len(host.world.done) == 4)
    await host.crash()
    await host.run().start(0)
    await host.run().signal(go, 0)
    assert await host.run().result() == 6
    assert len(await host.run().history()) == 1
    assert (await host.run().usage()).steps == 4


async def test_asks_and_tells_to_an_entity_take_effect_once_whatever_crashes(host):
    @workflow
    async def job(flow: Flow) -> list[int]:
        shelf = flow.entity(Shelf, "tea")
        counts = []
        for _ in range(20):
            shelf.tell(Shelf.add, 1)
            await shelf.send(Shelf.add, count=1)
            counts.append(await shelf.ask(Shelf.add, 1))
        try:
            await shelf.ask(Shelf.add, -100)
        except Declined:
            return counts

    await host.start(job, entities=[Shelf])
    for count in (1, 20, 40):
        await until(lambda: at_least(host.runtime.entity(Shelf, "tea"), count))  # noqa: B023
        await host.crash()
    assert await host.run().result() == list(range(3, 61, 3))


async def at_least(shelf, count):
    return await shelf.ask(Shelf.add, 0) >= count


async def test_operations_on_actors_in_the_tree_are_recorded(host):
    @workflow
    async def job(flow: Flow) -> list[int]:
        tally, shelf = flow.ref(Tally, "/tally"), flow.ref(Shelf, "/shelf")
        tally.tell(Tally.add, 1)
        await tally.send(Tally.add, 1)
        counts = [await tally.ask(Tally.add, 1), await shelf.ask(Shelf.add, 5)]
        await tally.stop()
        assert (await tally.wait()).error is None
        with pytest.raises(NotFound):
            await flow.ref(Tally, "/nobody").ask(Tally.add, 1)
        return [*counts, await flow.wait(go)]

    children = [Child("tally", Tally, restart="transient"), Child("shelf", Shelf)]
    await host.start(job, children=children)
    await host.says("signal 'go'")
    await host.restart()
    await host.run().signal(go, 9)
    assert await host.run().result() == [3, 5, 9]
    assert await host.runtime.ref(Tally, "/tally").ask(Tally.add, 0) == 0


async def test_a_body_starts_signals_and_awaits_another_run(host):
    @workflow
    async def job(flow: Flow) -> list[int]:
        first, second = await flow.run(waiter).start(), await flow.run(waiter, "second").start()
        await first.signal(go, 1)
        results = [await first.result()]
        assert await first.status() == "completed" and await first.history() == []
        with pytest.raises(Conflict):
            await first.signal(go, 2)
        with pytest.raises(NotFound):
            await flow.run(waiter, "nobody").result()
        return [*results, await second.result()]

    await host.start(job, also=[waiter])
    await host.says("the result of run second")
    await host.reaches("waiting")
    await host.restart()
    await host.run("second", waiter).signal(go, 3)
    assert await host.run().result() == [1, 3]


async def test_a_durable_handler_starts_and_signals_a_run_with_its_own_commit(host):
    runtime = await host.open(waiter, entities=[Shelf])
    shelf = runtime.entity(Shelf, "tea")
    assert await host.run(await shelf.ask(Shelf.order, False)).result() == 7
    with pytest.raises(Rejected):
        await shelf.ask(Shelf.order_and_refuse)
    with pytest.raises(Exception, match="cannot wait for run") as raised:
        await shelf.ask(Shelf.order, True)
    assert isinstance(raised.value.__cause__, DefinitionError)
    assert len(await runtime.runs()) == 1


async def test_a_body_that_is_dropped_from_memory_starts_nothing(host):
    unwound = []

    @workflow
    async def job(flow: Flow) -> None:
        try:
            await flow.wait(go)
        finally:
            unwound.append(True)
            await do("cleanup")

    await host.start(job)
    await until(lambda: unwound and not host.runtime.actors())
    gc.collect()
    assert await host.run().status() == "waiting" and not host.world.events
    await host.run().signal(go, 1)
    await host.run().result()
    assert host.world.done == ["cleanup"]


async def test_a_result_of_the_wrong_type_is_a_bug_and_undoes_nothing(host):
    @workflow
    async def job(flow: Flow) -> int:
        flow.undo(lambda: do("undo"))
        return "one"

    with pytest.raises(RunStuck) as raised:
        await (await host.start(job)).result()
    assert isinstance(raised.value.__cause__, EncodingError) and not host.world.events


async def test_the_rest_of_asyncio_that_needs_no_clock_works_across_a_crash(host):
    @asynccontextmanager
    async def session():
        await do("open")
        try:
            yield
        finally:
            await do("close")

    async def pages():
        for name in "xy":
            yield await do(name)

    @workflow
    async def job(flow: Flow) -> list[str]:
        queue, two = asyncio.Queue(), asyncio.Semaphore(2)

        async def produce(name):
            async with two:
                await queue.put(await do(name))

        async with session():
            await asyncio.wait([asyncio.create_task(produce(name)) for name in "abc"])
            seen = sorted([await queue.get() for _ in range(3)])
            seen += [page async for page in pages()]
            seen += sorted([await next for next in asyncio.as_completed([do("p"), do("q")])])
            return [*seen, await asyncio.shield(do("z"))]

    host.world.hold("z")
    await host.start(job)
    await host.world.begun("z")
    await host.crash()
    host.world.release()
    assert await host.run().result() == list("abcxypqz")
    assert sorted(host.world.done) == sorted([*"abcxypqz", "open", "close"])


@pytest.mark.parametrize(
    ("order", "status", "done"),
    [("cancel", "cancelled", ["undo"]), ("abandon", "cancelled", []), ("pause", "paused", [])],
)
async def test_a_body_can_give_an_order_to_its_own_run(host, order, status, done):
    @workflow
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        await getattr(flow.run(job, flow.id), order)()
        await do("next")

    await host.start(job)
    await host.reaches(status)
    await host.restart()
    assert await host.run().status() == status and host.world.done == done
