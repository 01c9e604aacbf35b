import asyncio
import time
from contextlib import suppress
from datetime import timedelta

import pytest

from regrow import (
    ActorCrashed,
    Alerts,
    Child,
    Flow,
    Rejected,
    Retry,
    RunFailed,
    Runtime,
    workflow,
)
from regrow.runtime.monitoring import notifier
from regrow.storage.errors import StoreUnavailable
from regrow.testing import inject
from regrow.testing.store import SimulatedStore
from tests.monitoring.support import Tally, Worker, attempt, buggy, job, simulated, until


class Pager(list):
    def rules(self, **limits):
        return Alerts(self.append, **{"within": 10, **limits})

    @property
    def heard(self):
        return [f"{'+' if each.firing else '-'}{each.rule} {each.subject}" for each in self]


@pytest.fixture
def pager():
    return Pager()


async def ask(ref, message, times=1, pause=0.0):
    for _ in range(times):
        with suppress(ActorCrashed, Rejected):
            await ref.ask(message)
        await asyncio.sleep(pause)


@simulated
async def test_a_restart_storm_fires_once_and_clears_once(pager):
    async with Runtime(alerts=pager.rules(restart_storm=3, error_rate=None)) as runtime:
        worker = await runtime.spawn(Worker, "w")
        await ask(worker, Worker.fail, 5, pause=6)
        assert not pager
        await ask(worker, Worker.fail, 15, pause=2)
        assert pager.heard == ["+restart_storm /w"]
        await asyncio.sleep(600)
    assert pager.heard == ["+restart_storm /w", "-restart_storm /w"]
    assert str(pager[0]) == (
        "restart_storm fired: /w crashed 3 times within 10 s. The last was ValueError: broken"
    )
    assert pager[0].since == pager[1].since


@simulated
async def test_an_actor_that_cannot_start_again_is_a_storm_too(pager):
    class Fragile(Worker):
        async def on_start(self):
            if self.ctx.attempt > 1:
                raise OSError("no connection")

    async with Runtime(Child("f", Fragile), alerts=pager.rules(restart_storm=4)) as runtime:
        runtime.ref(Fragile, "/f").kill()
        await asyncio.sleep(5)
    assert pager.heard == ["+restart_storm /f"]


@simulated
async def test_a_stuck_run_fires_once_and_clears_when_it_is_dealt_with(pager):
    async with Runtime(store=":memory:", workflows=[buggy], alerts=pager.rules()) as runtime:
        run = await runtime.run(buggy, "r").start()
        await asyncio.sleep(600)
        assert pager.heard == ["+stuck_run r"]
        await run.abandon()
        await asyncio.sleep(600)
    assert pager.heard == ["+stuck_run r", "-stuck_run r"]
    assert "KeyError" in pager[0].detail and "cancelled" in pager[1].detail


@workflow(name="buggy")
async def mended(flow: Flow) -> None:
    await attempt(5)


@pytest.mark.parametrize(("code", "heard"), [(buggy, ["+stuck_run r"]), (mended, [])])
@simulated
async def test_a_new_process_reports_a_stuck_run_unless_its_code_frees_it(pager, code, heard):
    async with Runtime(store="app.db", workflows=[buggy]) as runtime:
        await runtime.run(buggy, "r").start()
        await asyncio.sleep(1)
    async with Runtime(store="app.db", workflows=[code], alerts=pager.rules()):
        await asyncio.sleep(30)
    assert pager.heard == heard


@simulated
async def test_past_the_limit_of_one_rule_the_rest_fire_as_others_clear(pager, monkeypatch):
    monkeypatch.setattr(notifier, "MOST_FIRING", 2)
    async with Runtime(store=":memory:", workflows=[buggy], alerts=pager.rules()) as runtime:
        runs = [await runtime.run(buggy, id).start() for id in "abc"]
        await asyncio.sleep(5)
        await runs[0].abandon()
        await asyncio.sleep(5)
    assert pager.heard == ["+stuck_run a", "+stuck_run b", "-stuck_run a", "+stuck_run c"]


@simulated
async def test_a_growing_mailbox_fires_once_and_clears_once(pager):
    async with Runtime(alerts=pager.rules(growing_mailbox=10)) as runtime:
        worker = await runtime.spawn(Worker, "w")
        for _ in range(60):
            worker.tell(Worker.work, 1)
            await asyncio.sleep(0.5)
        assert pager.heard == ["+growing_mailbox /w"]
        await asyncio.sleep(600)
    assert pager.heard == ["+growing_mailbox /w", "-growing_mailbox /w"]


@simulated
async def test_a_burst_that_is_being_worked_off_raises_no_alert(pager):
    async with Runtime(alerts=pager.rules(growing_mailbox=10)) as runtime:
        worker = await runtime.spawn(Worker)
        for _ in range(40):
            worker.tell(Worker.work, 0.5)
        await asyncio.sleep(30)
    assert not pager


@simulated
async def test_an_error_rate_fires_once_and_holds_until_it_is_well_below_the_limit(pager):
    async with Runtime(alerts=pager.rules(error_rate=0.4, restart_storm=None)) as runtime:
        worker = await runtime.spawn(Worker)
        for good in (1, 2, 1, 2):  # a half fail, then a third
            for _ in range(24):
                await ask(worker, Worker.fail)
                await ask(worker, Worker.work, good)
                await asyncio.sleep(0.5)
        assert pager.heard == ["+error_rate Worker"]
        await ask(worker, Worker.work, 30, pause=0.5)
    assert pager.heard == ["+error_rate Worker", "-error_rate Worker"]


@simulated
async def test_refusals_and_a_handful_of_calls_make_no_error_rate(pager):
    async with Runtime(alerts=pager.rules()) as runtime:
        worker = await runtime.spawn(Worker)
        await ask(worker, Worker.fail, 5)
        await asyncio.sleep(30)
        await ask(worker, Worker.refuse, 30)
        await asyncio.sleep(30)
    assert not pager


@workflow
async def hopeless(flow: Flow) -> None:
    await attempt.using(retry=Retry(attempts=1))(0, 1)


@simulated
async def test_a_failing_step_has_an_error_rate_and_is_no_restart_storm(pager):
    rules = pager.rules(restart_storm=1)
    async with Runtime(store=":memory:", workflows=[hopeless], alerts=rules) as runtime:
        for _ in range(20):
            with pytest.raises(RunFailed):
                await runtime.run(hopeless).execute()
        await asyncio.sleep(600)
    assert pager.heard == ["+error_rate hopeless/attempt", "-error_rate hopeless/attempt"]


async def test_loop_lag_fires_once_for_several_stalls_and_clears_once(pager):
    async with Runtime(alerts=pager.rules(loop_lag=0.15, within=0.3)):
        await asyncio.sleep(0.01)
        stalls = 0
        while not pager or stalls < 2:
            stalls += bool(pager)
            time.sleep(0.2)
            await asyncio.sleep(0.005)
        assert pager.heard[0] == "+loop_lag loop"
        await until(lambda: not pager[-1].firing)
    # A busy machine may stall the loop again, but never fires what is firing.
    assert all(each.firing == (place % 2 == 0) for place, each in enumerate(pager))


@simulated
async def test_a_failing_store_fires_once_and_clears_once_but_not_for_a_blip(pager):
    rules = pager.rules(failing_store=timedelta(seconds=3))
    async with Runtime(store=":memory:", entities=[Tally], alerts=rules) as runtime:
        for failures, heard in ((8, []), (100, ["+failing_store store", "-failing_store store"])):
            inject("failed_commit", times=failures)
            runtime.entity(Tally, "a").tell(Tally.add)
            await asyncio.sleep(120)
            assert pager.heard == heard
    assert "failed to commit" in pager[0].detail


@simulated
async def test_an_outage_that_only_reads_meet_does_not_flap(pager, monkeypatch):
    select, mended = SimulatedStore.select, asyncio.Event()

    async def unavailable(store, query):
        if not mended.is_set():
            raise StoreUnavailable("The disk has gone.")
        return await select(store, query)

    async with Runtime(store=":memory:", workflows=[job], alerts=pager.rules()):
        monkeypatch.setattr(SimulatedStore, "select", unavailable)
        await asyncio.sleep(100)
        mended.set()
        await asyncio.sleep(5)
    assert pager.heard == ["+failing_store store", "-failing_store store"]


@simulated
async def test_rules_that_are_turned_off_stay_silent(pager):
    rules = pager.rules(restart_storm=None, stuck_run=False, error_rate=None, failing_store=None)
    async with Runtime(store=":memory:", workflows=[buggy], alerts=rules) as runtime:
        inject("failed_commit", times=30)
        await runtime.run(buggy).start()
        await ask(await runtime.spawn(Worker), Worker.fail, 25)
        await asyncio.sleep(30)
    assert not pager


async def crash_each(runtime, names):
    for name in names:
        await ask(await runtime.spawn(Worker, name), Worker.fail)


@simulated
async def test_a_handler_that_fails_or_hangs_is_logged_and_the_rest_come_in_order(caplog):
    heard = []

    async def page(alert):
        heard.append(alert.subject)
        if alert.subject == "/a":
            raise OSError("the pager is down")
        await asyncio.sleep(1_000 if alert.subject == "/b" else 1)

    async with Runtime(alerts=Alerts(page, restart_storm=1)) as runtime:
        await crash_each(runtime, "abc")
        await asyncio.sleep(29)
        assert heard == ["/a", "/b"]
        await asyncio.sleep(2)
        assert heard == ["/a", "/b", "/c"]
    assert caplog.text.count("the alert handler failed") == 2


@simulated
async def test_a_shutdown_waits_for_alerts_on_their_way_but_only_for_its_own_time():
    paged = []

    async def page(alert):
        await asyncio.sleep(2)
        paged.append(alert.subject)

    loop = asyncio.get_running_loop()
    async with Runtime(alerts=Alerts(page, restart_storm=1), shutdown=5) as runtime:
        await crash_each(runtime, "abcd")
        began = loop.time()
    assert paged == ["/a", "/b"]
    assert loop.time() - began == pytest.approx(5, abs=0.1)
