"""Runs whose shards move between two runtimes on one store."""

import asyncio
from itertools import count

from regrow import Flow, Runtime, Signal, workflow
from regrow.storage.table import SHARDS, shard_of
from regrow.workflows.execution.durations import Durations
from regrow.workflows.store.names import RUN
from tests.internals import engine_of
from tests.waiting import until
from tests.workflows.support import do

go = Signal[None]("go")


@workflow(concurrency=1)
async def single(flow: Flow) -> None:
    await flow.wait(go)


def run_id(*, moves):
    """An id whose shard goes to a second runtime, or else stays with the first."""
    ids = (f"r{n}" for n in count())
    return next(id for id in ids if (shard_of(RUN, id) >= SHARDS // 2) == moves)


async def test_the_place_of_a_run_that_moves_away_goes_to_the_next_in_line(host):
    moving, staying = run_id(moves=True), run_id(moves=False)
    await host.open(single)
    await host.run(moving).start()
    await host.reaches("waiting", moving)
    await host.run(staying).start()
    assert await host.run(staying).status() == "pending"
    async with Runtime(store=host.store, workflows=[single]):
        await host.reaches("waiting", staying)


async def test_a_run_that_is_looked_at_while_its_shard_arrives_is_taken_up(host, monkeypatch):
    @workflow
    async def job(flow: Flow) -> str:
        return await do("a")

    host.world.hold("a")
    await host.start(job, shutdown=0.001)
    await host.world.begun("a")
    await host.close()
    host.world.release()
    load = Durations.load

    async def look_then_load(durations):  # the last read before the shards are served
        await second.run(job, "r").status()
        await load(durations)

    monkeypatch.setattr(Durations, "load", look_then_load)
    second = Runtime(store=host.store, workflows=[job], resources={type(host.world): host.world})
    async with second:
        await until(lambda: host.world.done == ["a"])


async def test_a_write_that_comes_as_a_runtime_leaves_does_not_fail_its_close(host, monkeypatch):
    await host.open(single)
    engine = engine_of(host.runtime)
    leave = engine.writer.store.leave

    async def leave_with_a_straggler():
        await leave()
        engine.send("r", "wake", None)  # as a look at the inbox that was under way would

    monkeypatch.setattr(engine.writer.store, "leave", leave_with_a_straggler)
    await host.close()


async def test_a_shard_is_not_given_up_while_a_run_of_it_is_being_loaded(host):
    await host.open(single)
    engine, loading = engine_of(host.runtime), asyncio.Event()
    engine.loaded.visit("r", lambda run: None, first=loading.wait)
    engine.kill_overdue()  # the shutdown time ends in the middle of a hand-over
    releasing = asyncio.create_task(engine.release(frozenset([shard_of(RUN, "r")])))
    await asyncio.sleep(0)
    assert not releasing.done()
    loading.set()
    await releasing
