"""The same program started several times, on each kind of store."""

import asyncio
import signal
from itertools import pairwise

import pytest

from regrow import Conflict, NotFound, RunCancelled
from tests.cluster.audit import audit, check_serial_order, goes_on
from tests.cluster.fleet import until
from tests.cluster.shop import Account


@pytest.mark.slow
async def test_nothing_is_lost_or_doubled_when_one_of_three_workers_is_killed(fleet):
    victim, *others = workers = await fleet.start_together(3)
    held = await fleet.run_on(victim)
    await others[0].run("gated", held, "start", "gate")
    result = others[1].run("gated", held, "result")
    _, *trades = [worker.trade() for worker in workers]
    await goes_on(fleet, *workers)
    await until(lambda: fleet.ledger.notes("at gate"))

    await victim.kill()
    await goes_on(fleet, *others)
    fleet.ledger.open("gate")

    assert await result in [worker.pid for worker in others]
    assert len(fleet.ledger.notes("at gate")) == 2
    await audit(fleet, others[0], trades, cut_off=[victim])


@pytest.mark.parametrize(
    "replies",
    [
        [("b", 1, 0, 1)],
        [(None, 3, 0, 1)],
        [("b", 2, 0, 1), ("a", 1, 2, 3)],
        [("b", 2, 0, 1), (None, 1, 2, 3)],
    ],
)
def test_the_audit_notices_replies_that_fit_no_serial_order(replies):
    check_serial_order(["a", "b"], [("b", 2, 0, 3), ("a", 1, 1, 2), (None, 2, 4, 5)])
    with pytest.raises(AssertionError):
        check_serial_order(["a", "b"], replies)


async def test_any_process_reaches_any_entity_and_any_run(fleet):
    owner, other = await fleet.start_together(2)
    client = await fleet.start(client=True)
    assert set(await fleet.shards()) == {owner.pid, other.pid}
    for caller in (other, client):
        key, run, doomed = await fleet.key_on(owner), *[await fleet.run_on(owner) for _ in "ab"]
        await caller.send(key, "add", "sent", 1)
        assert await caller.ask(key, "add", "asked", 1) == 2
        assert await caller.ask(key, "pid") == owner.pid

        with pytest.raises(NotFound):
            await caller.run("approved", run, "signal", "too early")
        await caller.run("approved", run, "start")
        with pytest.raises(Conflict):
            await caller.run("gated", run, "start", "gate")
        result = caller.run("approved", run, "result")
        await caller.run("approved", run, "signal", "yes")
        assert await result == "yes"
        assert (owner.pid, run) in fleet.ledger.notes("approved")

        await caller.run("approved", doomed, "start")
        await caller.run("approved", doomed, "cancel")
        with pytest.raises(RunCancelled):
            await caller.run("approved", doomed, "result")


@pytest.mark.slow
async def test_what_clients_ask_for_waits_until_a_worker_comes(fleet):
    client, other_client = await fleet.start_together(2, client=True)
    await client.run("approved", "early", "start")
    await other_client.run("approved", "early", "signal", "yes")
    assert await client.run("approved", "early", "status") == "pending"
    answer, result = client.ask("a", "add", "early", 1), client.run("approved", "early", "result")
    await until(lambda: "no process with code" in client.log)

    await fleet.start()

    assert (await answer, await result) == (1, "yes")


@pytest.mark.slow
async def test_a_schedule_fires_once_among_four_workers_and_across_a_kill(fleet):
    workers = await fleet.start_together(4, extras=["schedule"])
    await until(lambda: len(fleet.ledger.notes("tick")) >= 4)
    victim = await fleet.owner_of("@schedule", "often")
    await victim.kill()
    so_far = len(fleet.ledger.notes("tick"))
    await until(lambda: len(fleet.ledger.notes("tick")) >= so_far + 10)

    survivor = next(worker for worker in workers if worker is not victim)
    ticks = await survivor.call("ticks", "often")
    gaps = {round((b.due - a.due).total_seconds(), 3) for a, b in pairwise(ticks)}
    assert gaps == {0.1}
    await until(lambda: {t.run for t in ticks} <= {run for _, run in fleet.ledger.notes("tick")})
    fired = [run for pid, run in fleet.ledger.notes("tick") if pid != victim.pid]
    assert len(fired) == len(set(fired))


@pytest.mark.slow
async def test_a_durable_child_runs_in_one_process_at_a_time(fleet):
    workers = [await fleet.start(extras=["clerk"]) for _ in range(3)]
    places = await asyncio.gather(*(w.ask("/clerk", "add", str(w.pid), 1) for w in workers))
    assert sorted(places) == [1, 2, 3]

    first = await fleet.owner_of("/", "/clerk")
    await first.stop()
    workers.remove(first)
    await fleet.balanced(*workers)
    second = await fleet.owner_of("/", "/clerk")
    assert {await worker.ask("/clerk", "pid") for worker in workers} == {second.pid}
    # Each start is followed by its own stop, before the next start.
    turns = fleet.ledger.notes("clerk started", "clerk stopped")
    assert turns[:-1:2] == turns[1::2] and turns[-1] == (second.pid,)

    await second.kill()
    workers.remove(second)
    assert await workers[0].ask("/clerk", "add", "last", 1) == 4


@pytest.mark.slow
async def test_timers_and_waiting_runs_of_a_killed_worker_go_on_unprompted(fleet):
    victim, survivor = await fleet.start_together(2)
    key, run = await fleet.key_on(victim), await fleet.run_on(victim)
    await survivor.run("approved", run, "start")
    await until(lambda: fleet.has_status(run, "waiting"))
    await victim.ask(key, "add_later", 0.3, "timer")  # it changes no state, yet must be stored

    await victim.kill()

    await until(lambda: survivor.call("keys", Account))
    await survivor.run("approved", run, "signal", "yes")
    assert await survivor.run("approved", run, "result") == "yes"
    assert fleet.ledger.notes("asked") == [(victim.pid, run)]
    assert (await survivor.ask(key, "book")).entries == ["timer"]


async def test_a_forked_child_refuses_the_runtime_and_leaves_its_parent_unharmed(fleet):
    worker = await fleet.start()
    refusal = await worker.fork_and_ask("a")
    assert refusal.startswith("DefinitionError") and "fork" in refusal
    assert await worker.ask("a", "add", "from the parent", 1) == 1


@pytest.mark.slow
async def test_a_step_that_outlasts_every_timeout_runs_once(fleet):
    if isinstance(fleet.store, str):
        fleet.store += "&lease=3"
    owner, other = await fleet.start_together(2)
    run = await fleet.run_on(owner)
    result = other.run("gated", run, "execute", "gate")
    await until(lambda: fleet.ledger.notes("at gate"))

    await asyncio.sleep(3.5)
    fleet.ledger.open("gate")

    assert await result == owner.pid
    assert fleet.ledger.notes("at gate") == [(owner.pid, run)]


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
async def test_on_sqlite_a_paused_worker_keeps_its_shards(fleet):
    paused, other = await fleet.start_together(2)
    key, own = await fleet.key_on(paused), await fleet.key_on(other)
    await paused.ask(key, "count")
    paused.signal(signal.SIGSTOP)
    answer = other.ask(key, "pid")

    await asyncio.sleep(1)
    assert await other.ask(own, "add", "meanwhile", 1) == 1
    assert not answer.done()
    paused.signal(signal.SIGCONT)

    assert await answer == paused.pid
