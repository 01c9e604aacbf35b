"""What is older than `keep` goes, unless a run that can still move needs it."""

import asyncio
import sqlite3
from contextlib import closing, suppress

from regrow import Flow, NotFound, RunFailed, Runtime, Signal, Topic, workflow
from tests.waiting import simulated, until
from tests.workflows.support import ONCE, World, do

KEEP = 60
LONG = 10 * KEEP
go = Signal[int]("go")


@workflow
async def short(flow: Flow, name: str = "short") -> str:
    return await do(name)


def runtime_with(*workflows, world=None, keep=KEEP, store=":memory:"):
    resources = {World: world or World()}
    return Runtime(store=store, workflows=[short, *workflows], resources=resources, keep=keep)


async def ids(runtime):
    return sorted(run.id for run in await runtime.runs(limit=1_000))


@simulated
async def test_keep_holds_in_a_simulation():
    async with runtime_with() as runtime:
        await runtime.run(short, "r").execute()
        await asyncio.sleep(KEEP - 1)
        assert await ids(runtime) == ["r"]
        await asyncio.sleep(KEEP)
        assert await ids(runtime) == []


@simulated
async def test_a_run_lasts_while_a_body_that_started_or_asked_for_it_can_ask_again():
    @workflow
    async def patient(flow: Flow) -> list[str]:
        started, found = await flow.run(short, "started").start(), flow.run(short, "found")
        await found.status()
        await flow.sleep(LONG)
        return [await started.result(), await found.result()]

    async with runtime_with(patient) as runtime:
        for id in ("found", "unrelated"):
            await runtime.run(short, id).execute()
        assert await runtime.run(patient, "r").execute() == ["short", "short"]
        assert "unrelated" not in await ids(runtime)
        await asyncio.sleep(LONG)
        assert await ids(runtime) == []


@simulated
async def test_runs_that_are_needed_hold_up_the_pruning_of_no_later_ones():
    @workflow
    async def parent(flow: Flow) -> None:
        await flow.map(short, ["child"] * 250)
        await flow.wait(go)

    async with runtime_with(parent) as runtime:
        await runtime.run(parent, "r").start()
        await asyncio.sleep(1)
        await runtime.run(short, "later").execute()
        await asyncio.sleep(LONG)
        assert len(kept := await ids(runtime)) == 251 and "later" not in kept


@simulated
async def test_a_retry_long_after_a_child_failed_repeats_none_of_the_childs_work():
    @workflow
    async def child(flow: Flow) -> None:
        await do("paid")
        await do.using(retry=ONCE)("fragile")

    @workflow
    async def parent(flow: Flow) -> None:
        try:
            await child()
        finally:
            await flow.sleep(LONG)

    world = World()
    world.failures["fragile"] = [OSError()]
    async with runtime_with(parent, child, world=world) as runtime:
        with suppress(RunFailed):
            await runtime.run(parent, "r").execute()
        await runtime.run(parent, "r").retry()
        await runtime.run(parent, "r").result()
    assert world.starts("paid") == 1


@simulated
async def test_continuing_as_new_lets_go_of_all_but_the_runs_whose_ids_it_passes_on():
    @workflow
    async def looping(flow: Flow, id: str | None) -> str:
        if id is None:
            await short()
            await flow.run(short, "dropped").execute()
            await flow.run(short, "passed on").execute()
            flow.continue_as_new("passed on")
        await flow.wait(go)
        return await flow.run(short, id).result()

    async with runtime_with(looping) as runtime:
        run = await runtime.run(looping, "r").start(None)
        await asyncio.sleep(LONG)
        assert await ids(runtime) == ["passed on", "r"]
        await run.signal(go, 1)
        assert await run.result() == "short"


@simulated
async def test_failed_runs_that_have_dealt_with_each_other_are_pruned():
    @workflow
    async def nosy(flow: Flow, other: str) -> None:
        await flow.sleep(1)
        await flow.run(nosy, other).status()
        await flow.run(short, "missing").status()

    async with runtime_with(nosy) as runtime:
        runs = [await runtime.run(nosy, a).start(b) for a, b in ("ab", "ba")]
        failures = await asyncio.gather(*(run.result() for run in runs), return_exceptions=True)
        assert [type(failure.__cause__) for failure in failures] == [NotFound] * 2
        await asyncio.sleep(LONG)
        assert await ids(runtime) == []


@simulated
async def test_a_live_run_remembers_a_signals_key_for_longer_than_keep():
    @workflow
    async def twice(flow: Flow) -> list[int]:
        return [await flow.wait(go), await flow.wait(go)]

    async with runtime_with(twice) as runtime:
        run = await runtime.run(twice, "r").start()
        await run.signal(go, 1, key="k")
        await asyncio.sleep(LONG)
        await run.signal(go, 1, key="k")
        await run.signal(go, 2)
        assert await run.result() == [1, 2]


def rows(store, *tables):
    with closing(sqlite3.connect(store)) as database:
        return [database.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in tables]


async def test_an_expired_result_leaves_the_cache_even_if_all_else_is_kept(host):
    @workflow
    async def cached(flow: Flow) -> None:
        await do.using(cache=KEEP)("a")

    await (await host.start(cached, keep=None)).result()
    assert rows(host.store, "runs", "step_cache") == [1, 1]
    await host.down_for(LONG)
    await until(lambda: rows(host.store, "runs", "step_cache") == [1, 0])


async def test_an_emptied_topic_and_pruned_runs_leave_no_row(host):
    news = Topic[int]("news")

    @workflow
    async def busy(flow: Flow) -> None:
        await flow.topic(news).publish(1)
        await flow.run(short).execute()
        with suppress(NotFound):
            await flow.run(short, "missing").status()

    tables = ("topics", "events", "run_holds")
    for _ in range(2):
        await (await host.start(busy, also=[short], keep=KEEP)).result()
        assert rows(host.store, *tables) == [1, 1, 2]
        await host.down_for(LONG)
        await until(lambda: rows(host.store, *tables) == [0, 0, 0])
        await host.close()
