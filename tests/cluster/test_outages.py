"""Workers that lose PostgreSQL, or that it loses."""

import asyncio
import signal

import pytest

from regrow import StoreError
from tests.cluster.audit import audit, goes_on
from tests.cluster.fleet import until
from tests.postgres import execute
from tests.storage.helpers import Proxy


@pytest.fixture
def location(postgres_url):
    return postgres_url


@pytest.mark.slow
async def test_a_worker_paused_past_its_lease_commits_nothing_and_joins_again(fleet):
    paused = await fleet.start(f"{fleet.store}&lease=2")
    others = await fleet.start_together(2)
    run, key = await fleet.run_on(paused), await fleet.key_on(paused)
    await paused.run("gated", run, "start", "step")
    result = paused.run("gated", run, "result")
    handled = paused.ask(key, "add_at", "handler", "stale")
    trades = [worker.trade() for worker in fleet.workers]
    await until(lambda: len(fleet.ledger.notes("at step", "at handler")) == 2)
    await goes_on(fleet, *fleet.workers, orders=2)

    paused.signal(signal.SIGSTOP)
    await fleet.balanced(*others)
    assert await others[0].ask(key, "add", "fresh", 1) == 1
    await until(lambda: len(fleet.ledger.notes("at step")) == 2)
    fleet.ledger.open(f"step {paused.pid}")
    fleet.ledger.open("handler")
    read = paused.ask(key, "count")
    paused.signal(signal.SIGCONT)

    with pytest.raises(StoreError):
        await handled
    [count] = await asyncio.gather(read, return_exceptions=True)
    assert count == 1 or isinstance(count, StoreError)
    await fleet.balanced(*fleet.workers)
    await goes_on(fleet, *fleet.workers, orders=2)
    assert fleet.ledger.notes("after") == []
    fleet.ledger.open("step")
    assert await result != paused.pid
    assert (await paused.ask(key, "book")).entries == ["fresh"]
    await audit(fleet, paused, trades, cut_off=[paused])


@pytest.mark.slow
async def test_a_worker_that_cannot_renew_its_lease_starts_no_step_and_no_message(fleet):
    async with Proxy(fleet.store) as proxy:
        cut_off = await fleet.start(f"{proxy.url}&lease=2")
        other = await fleet.start()
        run, key = await fleet.run_on(cut_off), await fleet.key_on(cut_off)
        assert await cut_off.ask(key, "count") == 0

        # The step's start is committed, but the worker hears so only once its lease is over.
        proxy.stall_after = b"stand"
        result = other.run("gated", run, "execute", "gate")
        await fleet.balanced(other)
        proxy.answering.set()
        assert not (await cut_off.call("health")).ready
        await other.ask(key, "add", "fresh", 1)
        stale = cut_off.ask(key, "count")
        fleet.ledger.open("gate")
        assert await result == other.pid
        assert not stale.done()
        proxy.resume()

        with pytest.raises(StoreError):
            await stale
        await fleet.balanced(cut_off, other)
        assert await cut_off.run("gated", run, "result") == other.pid
        assert fleet.ledger.notes("at gate", "after") == [(other.pid, run)] * 2


async def test_every_ask_ends_while_a_fenced_worker_cannot_join_again(fleet):
    async with Proxy(fleet.store) as proxy:
        worker = await fleet.start(proxy.url)
        proxy.stall_after = b"pg_advisory_unlock_all"  # the first thing that it does to join
        server, _, schema = fleet.store.rpartition("schema=")
        execute(server[:-1], f"DELETE FROM {schema}.members; DELETE FROM {schema}.owners")
        await until(lambda: not proxy.flowing.is_set())

        answer = worker.ask("a", "add", "meanwhile", 1)
        assert not (await worker.call("health")).ready
        proxy.resume()

        with pytest.raises(StoreError):
            await answer
        assert await worker.ask("a", "count") == 0


@pytest.mark.slow
async def test_commits_whose_answers_are_lost_apply_once(fleet):
    async with Proxy(fleet.store) as proxy:
        workers = await fleet.start_together(2, store=proxy.url)
        trades = [worker.trade() for worker in workers]
        for marker in (b"to account", b"parcel for", b"from ", b"charge") * 3:
            proxy.lose_answer_to, lost = marker, proxy.lost
            await until(lambda lost=lost: proxy.lost > lost)
        await goes_on(fleet, *workers, orders=2)
        await audit(fleet, workers[0], trades)


@pytest.mark.slow
async def test_workers_ride_out_having_every_connection_cut(fleet):
    async with Proxy(fleet.store) as proxy:
        workers = await fleet.start_together(2, store=proxy.url)
        trades = [worker.trade() for worker in workers]
        for _ in range(3):
            await goes_on(fleet, *workers, orders=2)
            proxy.cut()
        await goes_on(fleet, *workers, orders=2)
        await audit(fleet, workers[0], trades, cut_off=fleet.fenced())


@pytest.mark.slow
async def test_workers_ride_out_a_restart_and_a_crash_of_the_database(fleet, postgres_cluster):
    fleet.store = postgres_cluster.url.replace("postgres@", "postgres:hunter2@")
    workers = await fleet.start_together(2)
    result = workers[0].run("gated", await fleet.run_on(workers[1]), "execute", "gate")
    trades = [worker.trade() for worker in workers]
    for mode in ("fast", "immediate"):
        await goes_on(fleet, *workers, orders=2)
        await asyncio.to_thread(postgres_cluster.restart, mode)
    await goes_on(fleet, *workers, orders=2)

    fleet.ledger.open("gate")
    await result
    assert len(fleet.ledger.notes("at gate")) == 1 or fleet.fenced()
    await audit(fleet, workers[0], trades, cut_off=fleet.fenced())
    for worker in workers:
        assert "keeps trying" in worker.log and "hunter2" not in worker.log
