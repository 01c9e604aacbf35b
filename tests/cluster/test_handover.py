"""Shards move as workers come and go, and nobody notices."""

import asyncio

import pytest

from regrow.storage.table import SHARDS
from tests.cluster.audit import audit, goes_on
from tests.cluster.fleet import key_in, run_in, until

on_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)
LAST = SHARDS - 1  # a process gives up its highest shards first


@pytest.mark.slow
async def test_no_step_runs_twice_and_mail_keeps_its_order_as_workers_come_and_go(fleet):
    first = await fleet.start()
    trades = [first.trade()]
    keys = [key_in({shard}) for shard in (100, LAST)]
    senders = [first.count_up(key, "closing time") for key in keys]
    await goes_on(fleet, first, orders=2)
    for _ in range(2):
        passing = [await fleet.start(), await fleet.start()]
        for worker in passing:
            await goes_on(fleet, first, orders=2)
            await worker.stop()
    await goes_on(fleet, first, orders=2)

    await audit(fleet, first, [*trades, *senders])
    for key, sent in zip(keys, senders, strict=True):
        expected = [f"{first.pid}:{number}" for number in range(await sent)]
        assert (await first.ask(key, "book")).entries == expected
    assert [worker.log for worker in fleet.workers] == [""] * 5


@on_sqlite
async def test_a_backlog_from_another_process_keeps_its_order_across_a_kill(fleet):
    victim, sender = await fleet.start_together(2)
    key, entries = await fleet.key_on(victim), [str(number) for number in range(1_200)]
    await sender.send(key, "add_at", "gate", "first")
    await sender.tell_all(key, entries)
    await until(lambda: fleet.ledger.notes("at gate"))

    await victim.kill()
    fleet.ledger.open("gate")

    assert (await sender.ask(key, "book")).entries == ["first", *entries]


@pytest.mark.slow
async def test_a_long_step_holds_up_no_shard_and_can_still_ask_its_neighbours(fleet):
    first = await fleet.start()
    run, neighbour = run_in(LAST), key_in({LAST})
    result = first.run("gated", run, "execute", "gate", neighbour)
    await until(lambda: fleet.ledger.notes("at gate"))

    second = await fleet.start()

    assert await second.ask(key_in({LAST - 1}), "pid") == second.pid
    assert await second.ask(neighbour, "count") == 0
    fleet.ledger.open("gate")
    assert await result == first.pid
    assert len(fleet.ledger.notes("at gate")) == 1


@on_sqlite
async def test_a_long_handler_is_not_cut_off_by_a_new_worker(fleet):
    first = await fleet.start()
    answer = first.ask(key_in({LAST}), "consult", "gate", key_in({LAST - 1}))
    await until(lambda: fleet.ledger.notes("at gate"))

    await fleet.start()
    fleet.ledger.open("gate")

    assert await answer == 0
    assert len(fleet.ledger.notes("at gate")) == 1


@on_sqlite
async def test_a_worker_with_a_step_running_in_every_shard_still_shares_them(fleet):
    first = await fleet.start()
    runs = [run_in(shard) for shard in range(SHARDS)]
    await first.start_all("repeated", runs, "gate")

    second = await fleet.start()
    fleet.ledger.open("gate")

    for history in await second.finish_all("repeated", runs):
        assert {(step.status, step.attempts, step.error) for step in history} == {
            ("completed", 1, None)
        }


@on_sqlite
@pytest.mark.slow
async def test_runs_go_on_in_shards_that_cannot_be_drained(fleet):
    first = await fleet.start()
    await first.start_all("gated", [run_in(shard) for shard in range(SHARDS)], "gate")
    await until(lambda: len(fleet.ledger.notes("at gate")) == SHARDS)
    second = await fleet.spawn()
    await second.open()

    late = key_in({LAST}, "@run", "late")
    await second.run("approved", late, "start")
    await second.run("approved", late, "signal", "yes")
    assert await second.run("approved", late, "result") == "yes"

    assert not (await fleet.shards())[second.pid]
    fleet.ledger.open("gate")
    await fleet.balanced(first, second)


@pytest.mark.slow
async def test_a_worker_that_stops_finishes_its_steps_and_meanwhile_hands_over_the_rest(fleet):
    leaving, staying = await fleet.start_together(2)
    run = await fleet.run_on(leaving)
    result = staying.run("gated", run, "execute", "gate")
    await until(lambda: fleet.ledger.notes("at gate"))

    closed = leaving.close()

    async def keeps_only_the_busy_shard():
        return len((await fleet.shards())[staying.pid]) == SHARDS - 1

    await until(keeps_only_the_busy_shard)
    assert not closed.done()
    fleet.ledger.open("gate")
    await closed

    assert await result == leaving.pid
    assert fleet.ledger.notes("at gate", "after") == [(leaving.pid, run), (staying.pid, run)]


@pytest.mark.slow
async def test_a_worker_that_is_slow_to_start_takes_no_shards_from_one_that_works(fleet):
    first = await fleet.start()
    slow = await fleet.spawn(extras=["preparer"])
    opened = slow.open()
    await until(lambda: fleet.ledger.notes("at start"))

    runs = [run_in(shard) for shard in (0, LAST)]
    await first.start_all("approved", runs)
    await asyncio.gather(*(first.run("approved", run, "signal", "yes") for run in runs))
    await first.finish_all("approved", runs)
    assert set(await fleet.shards()) == {first.pid}

    fleet.ledger.open("start")
    await opened
    await fleet.balanced(first, slow)


@on_sqlite
async def test_a_worker_that_is_still_starting_takes_over_if_no_other_is_left(fleet):
    first = await fleet.start()
    slow = await fleet.spawn(extras=["preparer"])
    slow.open()
    await until(lambda: fleet.ledger.notes("at start"))

    await first.stop()

    assert await slow.ask("a", "pid") == slow.pid
