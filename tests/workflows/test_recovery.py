"""Deaths, shutdowns, outages and damage."""

import asyncio
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from regrow import Actor, Child, Flow, Retry, RunStuck, Signal, StoreError, workflow
from regrow.storage.tables.runs import CALLS
from tests.internals import committed_calls, writer_of
from tests.waiting import until
from tests.workflows.support import ONCE, QUICK, do

go = Signal[None]("go")


@workflow
async def job(flow: Flow, name: str) -> str:
    await do.using(retry=ONCE)(name)
    return await do("last")


def serve(scenario, store):
    ledger = store.with_name("ledger")
    command = [sys.executable, Path(__file__).with_name("service.py"), scenario, store, ledger]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    return ended.returncode, ended.stdout, ledger.read_text().splitlines()


@pytest.mark.slow
def test_a_step_that_keeps_killing_the_process_parks_its_run_alone(store):
    assert [serve("poison", store)[0] for _ in range(3)] == [-signal.SIGKILL] * 3
    code, output, ledger = serve("poison", store)
    assert (code, output, ledger.count("poison")) == (0, "poison RunStuck\n", 3)


def test_undo_that_a_kill_cuts_off_goes_on_from_there(store):
    assert serve("undo", store)[0] == -signal.SIGKILL
    assert serve("undo", store) == (0, "saga Rejected\n", ["undo c", "undo b", "undo b", "undo a"])


def test_a_step_that_ends_during_shutdown_does_not_run_again(store):
    assert serve("exit", store) == (0, "", ["slow"])
    assert [call.status for call in committed_calls(store)] == ["completed"]


async def test_shutdown_lets_a_running_step_finish_and_starts_no_other(host):
    host.world.hold("a")
    await host.start(job, "a")
    await host.world.begun("a")
    closing = asyncio.create_task(host.close())
    await asyncio.sleep(0.01)
    host.world.release()
    await closing
    assert host.world.events == ["+a", "-a"]
    await host.open()
    await host.world.begun("last")
    assert host.world.starts("a") == 1


async def test_being_cut_off_by_a_clean_shutdown_counts_as_nothing(host):
    host.world.hold("a")
    await host.start(job, "a", shutdown=0)
    for starts in range(1, 7):
        await until(lambda: host.world.starts("a") == starts)  # noqa: B023
        await host.restart()
    host.world.release()
    await host.run().result()
    assert (await host.run().history())[0].attempts == 1


@pytest.mark.parametrize("how", ["crash", "restart"])
async def test_one_attempt_and_one_interruption_mean_at_most_once(host, how):
    @workflow
    async def careful(flow: Flow) -> None:
        await do.using(retry=Retry(attempts=1, interruptions=1))("a")

    host.world.hold("a")
    await host.start(careful, shutdown=0)
    await host.world.begun("a")
    await getattr(host, how)()
    host.world.release()
    with pytest.raises(RunStuck, match="cut off 1 time"):
        await host.run().result()
    await host.restart()
    assert await host.run().status() == "stuck" and host.world.starts("a") == 1
    await host.run().retry()
    await host.run().result()


async def test_all_runs_recover_despite_a_store_error_part_way(host, monkeypatch):
    host.world.hold("a")
    await host.open(job)
    await asyncio.gather(*(host.run(f"r{n}").start("a") for n in range(250)))
    await until(lambda: host.world.starts("a") == 250)
    kind, reads = type(writer_of(host.runtime).store), []
    select = kind.select

    async def fails_once(store, query):
        if query.table is CALLS:
            reads.append(query)
            if len(reads) == 2:
                raise StoreError("disk I/O error")
        return await select(store, query)

    monkeypatch.setattr(kind, "select", fails_once)
    await host.crash()
    host.world.release()
    await until(lambda: host.world.starts("last") == 250)
    assert len(reads) > 2


async def test_runs_wait_while_the_store_is_locked_and_no_step_is_blamed(host):
    host.world.hold("a")
    run = await host.start(job, "a")
    await host.world.begun("a")
    with closing(sqlite3.connect(host.store, isolation_level=None)) as database:
        database.execute("begin immediate")
        host.world.release()
        await asyncio.sleep(0.15)
        assert not host.world.starts("last")
    assert await run.result() == "last"
    assert [record.errors for record in await run.history()] == [(), ()]


@pytest.mark.parametrize("at_most_once", [False, True])
async def test_a_store_error_in_an_outage_is_none_of_the_steps_errors(host, at_most_once):
    retry = Retry(attempts=1, interruptions=1 if at_most_once else 3, backoff=QUICK.backoff)

    @workflow
    async def careful(flow: Flow) -> None:
        await do.using(retry=retry)("a")

    host.world.hold("a")
    host.world.failures["a"] = [StoreError("Not confirmed.")]
    run = await host.start(careful)
    await host.world.begun("a")
    writer = writer_of(host.runtime)
    with closing(sqlite3.connect(host.store, isolation_level=None)) as database:
        database.execute("begin immediate")
        other = asyncio.create_task(host.run("other").start())
        await until(lambda: writer.failure)
        host.world.release()
        await until(lambda: not any(each.kind == "step" for each in host.runtime.actors()))
    await other
    if at_most_once:
        with pytest.raises(RunStuck, match="by an outage of the store"):
            await run.result()
        await run.retry()
    await run.result()
    [record] = await run.history()
    assert (record.errors, record.attempts) == ((), 2)


@pytest.mark.parametrize(
    "damage",
    [
        "update runs set detail = x'00' || detail where id = 'r1'",
        "update runs set input = x'00' || input where id = 'r1'",
        "update call_changes set changes = x'00' || changes where run = 'r1'",
    ],
)
async def test_a_damaged_run_says_why_and_stops_no_other(host, damage):
    @workflow
    async def waiter(flow: Flow, name: str) -> None:
        await do(name)
        await flow.wait(go)

    await host.open(waiter)
    for id in ("r1", "r2"):
        await host.run(id).start("a")
        await host.reaches("waiting", id)
    await host.close()
    with closing(sqlite3.connect(host.store)) as database, database:
        database.execute(damage)
    await host.open()
    await host.run("r1").resume()
    await host.run("r2").signal(go, None)
    await host.run("r2").result()
    with pytest.raises(RunStuck, match="damaged"):
        await host.run("r1").result()
    assert "damaged" in await host.run("r1").explain()
    await host.run("r1").abandon()
    assert await host.run("r1").status() == "cancelled"


async def test_runs_that_only_wait_are_not_read_at_start_up(host):
    replays = []

    @workflow
    async def waiter(flow: Flow) -> None:
        replays.append(flow.id)
        await flow.wait(go, timeout=3600)

    await host.open(waiter)
    await asyncio.gather(*(host.run(f"r{n}").start() for n in range(20)))
    await until(lambda: not host.runtime.actors())
    replays.clear()
    assert await host.run("r0").status() == "waiting"  # and all so far is committed
    await host.crash()
    await host.run("r3").signal(go, None)
    await host.run("r3").result()
    assert replays == ["r3"]
    await host.down_for(3600)
    await until(lambda: len(replays) == 20)
    await host.reaches("failed", "r4")


async def test_recovery_waits_for_the_actors_that_runs_need(host):
    class Slow(Actor):
        async def on_start(self):
            await asyncio.sleep(0.05)

    class Echo(Actor):
        async def echo(self) -> int:
            return 1

    @workflow
    async def asker(flow: Flow) -> int:
        await flow.sleep(60)
        return await flow.ref(Echo, "/echo").ask(Echo.echo)

    await host.start(asker, children=[Child("slow", Slow), Child("echo", Echo)])
    await host.reaches("waiting")
    await host.down_for(60)
    assert await host.run().result() == 1


@pytest.mark.parametrize("anyio_backend", [("asyncio", {"use_uvloop": True})])
async def test_no_timer_is_early_lost_or_doubled_when_the_clock_is_set_back(host, anyio_backend):
    @workflow
    async def sleeper(flow: Flow) -> None:
        await asyncio.gather(*(flow.sleep(3600 + 0.0003 * n) for n in range(50)))

    await host.open(sleeper)
    ids = [f"r{n}" for n in range(20)]
    await asyncio.gather(*(host.run(id).start() for id in ids))
    for id in ids:
        await host.reaches("waiting", id)
    infos = await host.runtime.runs()
    first = min(info.created for info in infos).timestamp() + 3600
    await host.close()
    host.time.ahead = first - 0.1 - time.time()
    await host.open()
    host.time.ahead -= 3600
    await asyncio.sleep(0.15)  # the timers that were armed have fired
    await host.down_for(3600 - 0.15)
    await asyncio.gather(*(host.run(id).result() for id in ids))
    sleeps = [call for call in committed_calls(host.store) if call.kind == "sleep"]
    assert (len(sleeps), sum(call.ended < call.due for call in sleeps)) == (1000, 0)


async def test_no_sleep_is_recorded_as_early_though_the_clock_steps_back_all_the_time(
    host, monkeypatch
):
    @workflow
    async def sleeper(flow: Flow) -> None:
        await asyncio.gather(*(flow.sleep(0.05 + 0.001 * n) for n in range(50)))

    draw = random.Random(0).random
    monkeypatch.setattr(type(host.time), "ahead", property(lambda _: -0.02 * draw()))
    await (await host.start(sleeper)).result()
    sleeps = committed_calls(host.store)
    assert (len(sleeps), [call.number for call in sleeps if call.ended < call.due]) == (50, [])
