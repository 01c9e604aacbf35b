"""Schedules that are made while the service runs."""

import asyncio
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import pytest

from regrow import (
    Conflict,
    DefinitionError,
    EncodingError,
    Flow,
    Runtime,
    Schedule,
    ScheduleInfo,
    workflow,
)
from regrow.runtime.inspection.schedules import schedule_page
from regrow.storage.tables.schedules import STORED_SCHEDULES
from tests.graphs.test_schedules import START, Seen, job, minutes, note
from tests.internals import writer_of
from tests.waiting import simulated, until


@pytest.fixture
def anyio_backend():
    return "asyncio"


@workflow
async def report(flow: Flow, customer: str) -> str:
    return customer


def service(seen=None, store="a.db", workflows=(job, report), **options):
    return Runtime(store=store, workflows=workflows, resources={Seen: seen}, **options)


def each_minute(name="job", *args, **options):
    return Schedule(name, job, Schedule.TICK, *args, **{"every": 60} | options)


async def pass_minutes(count):
    await asyncio.sleep(60 * count + 1)


async def test_a_client_adds_lists_and_removes_a_schedule(location):
    async with service(store=location) as runtime, Runtime(store=location) as client:
        await client.schedule(Schedule("ann", report, "Ann", every=0.05, missed="all"))
        (info,) = await client.schedules()
        assert (info.name, info.workflow, info.times) == ("ann", "report", "every 0.05 s")
        first, *_ = await until(lambda: client.ticks("ann"))
        assert await client.run(report, first.run).result() == "Ann"
        await client.unschedule("ann")
        assert await runtime.schedules() == []


@simulated
async def test_it_outlasts_deploys_that_do_not_list_it_and_ends_with_unschedule():
    seen = Seen()
    async with service(seen) as runtime:
        await runtime.schedule(each_minute())
        await pass_minutes(2)
    async with service(seen) as runtime:
        await pass_minutes(2)
        due = START + timedelta(minutes=5)
        assert await runtime.schedules() == [ScheduleInfo("job", "job", "every 60.0 s", due)]
        for _ in range(2):
            await runtime.unschedule("job")
        await pass_minutes(2)
    assert minutes(seen) == [1, 2, 3, 4]


@pytest.mark.parametrize(("missed", "ticks"), [("latest", [3]), ("all", [1, 2, 3]), ("skip", [])])
@simulated
async def test_storing_it_again_at_each_start_loses_no_missed_tick(missed, ticks):
    seen = Seen()
    for _ in range(2):
        async with service(seen) as runtime:
            await runtime.schedule(each_minute(every=100, missed=missed))
            await asyncio.sleep(1)
        await asyncio.sleep(370)
    assert sorted((tick - START).total_seconds() / 100 for tick in seen) == ticks


@simulated
async def test_one_of_the_same_name_replaces_its_times_and_arguments():
    async with service() as runtime:
        await runtime.schedule(Schedule("ann", report, "daily", cron="@daily"))
        await runtime.schedule(Schedule("ann", report, "soon", every=60))
        await pass_minutes(1)
        (tick,) = await runtime.ticks("ann")
        assert await runtime.run(report, tick.run).result() == "soon"


@pytest.mark.parametrize(
    ("overlap", "ticks", "first"),
    [("skip", [1, 4], "completed"), ("cancel", [1, 2, 3, 4], "cancelled")],
)
@simulated
async def test_overlap_holds_as_for_a_declared_one(overlap, ticks, first):
    seen = Seen()
    async with service(seen) as runtime:
        await runtime.schedule(each_minute("job", 150, overlap=overlap))
        await pass_minutes(4)
        assert (await runtime.runs())[-1].status == first
    assert minutes(seen) == ticks


@pytest.mark.parametrize(
    "zone", ["Asia/Kolkata", ZoneInfo("Asia/Kolkata"), timezone(timedelta(hours=5.5))]
)
@simulated
async def test_its_ticks_are_in_its_zone(zone):
    seen = Seen()
    async with service(seen) as runtime:
        await runtime.schedule(Schedule("job", job, Schedule.TICK, cron="0 6 * * *", zone=zone))
        await pass_minutes(31)
    assert [tick.isoformat() for tick in seen] == ["2030-01-01T06:00:00+05:30"]


@simulated
async def test_the_tick_follows_its_parameter_when_a_deploy_moves_that():
    @workflow(name="job")
    async def reordered(flow: Flow, first_takes: float, tick: datetime) -> None:
        await note(tick)

    seen = Seen()
    async with service(seen) as runtime:
        await runtime.schedule(each_minute("job", 0))
    async with service(seen, workflows=[reordered]):
        await pass_minutes(1)
    assert minutes(seen) == [1]


@simulated
async def test_it_waits_for_a_process_that_has_its_workflow_and_holds_up_no_other(caplog):
    seen = Seen()
    async with service(seen) as runtime:
        await runtime.schedule(each_minute(missed="all"))
        await runtime.schedule(Schedule("other", report, "Ann", every=60))
    async with service(seen, workflows=[report]) as runtime:
        await pass_minutes(2)
        assert [info.workflow for info in await runtime.runs()] == ["report"] * 2
    assert "registers the workflow 'job'" in caplog.text
    async with service(seen):
        await asyncio.sleep(1)
    assert sorted(minutes(seen)) == [1, 2]


@simulated
async def test_one_that_is_damaged_holds_up_no_other_and_can_be_replaced():
    seen = Seen()
    async with service(seen) as runtime:
        for name in ("damaged", "sound"):
            await runtime.schedule(each_minute(name))
        writer_of(runtime).update(STORED_SCHEDULES, ("damaged",), definition=b"nonsense")
        await pass_minutes(1)
        assert minutes(seen) == [1]
        await runtime.schedule(each_minute("damaged"))
        await asyncio.sleep(1)
    assert minutes(seen) == [1, 1]


@simulated
async def test_a_declared_name_is_a_conflict_until_a_deploy_drops_it():
    async def refused(runtime):
        with pytest.raises(Conflict, match="declared"):
            await runtime.schedule(each_minute())
        with pytest.raises(Conflict, match="declared"):
            await runtime.unschedule("job")

    async with Runtime(store="a.db") as client:
        async with service(schedules=[each_minute()]) as runtime:
            await asyncio.sleep(1)
            await refused(runtime)
            await refused(client)
        await asyncio.sleep(1)
        await refused(client)
        async with service():
            await asyncio.sleep(1)
        await asyncio.sleep(1)
        await client.schedule(each_minute())
        assert [info.name for info in await client.schedules()] == ["job"]


@simulated
async def test_a_deploy_that_declares_a_stored_name_goes_on_from_its_last_tick():
    seen = Seen()
    async with service(seen) as runtime:
        await runtime.schedule(each_minute())
        await pass_minutes(1)
    await pass_minutes(1)
    async with service(seen, schedules=[each_minute("job", 0)]) as runtime:
        await pass_minutes(1)
        assert await runtime.schedules() == await runtime.stored_dead_letters() == []
    assert minutes(seen) == [1, 2, 3]


@simulated
async def test_with_no_worker_up_commands_wait_and_are_listed_and_come_before_ticks():
    seen = Seen()
    async with service(seen) as runtime:
        for name in "abc":
            await runtime.schedule(each_minute(name))
    async with Runtime(store="a.db") as client:
        await client.unschedule("a")
        await client.unschedule("b")
        await client.schedule(each_minute("d"))
        assert [info.name for info in await client.schedules(limit=1)] == ["c"]
        assert [info.name for info in await client.schedules(after="c")] == ["d"]
    await pass_minutes(1)
    async with service(seen) as runtime:
        await asyncio.sleep(1)
        assert sorted(info.id[0] for info in await runtime.runs()) == ["c", "d"]


@simulated
async def test_more_than_a_page_of_them_all_tick_at_one_time():
    names = [f"customer {number:03}" for number in range(450)]
    async with service() as runtime:
        await asyncio.gather(*(runtime.schedule(Schedule(n, report, n, every=60)) for n in names))
        await pass_minutes(1)
        assert sorted(info.id.partition("@")[0] for info in await runtime.runs(limit=999)) == names
        page = await runtime.schedules(after=names[9], limit=3)
        assert [info.name for info in page] == names[10:13]


class Homemade(tzinfo):
    def utcoffset(self, _):
        return timedelta(0)

    dst = utcoffset


@simulated
async def test_what_could_never_tick_is_refused_and_not_stored():
    async with service(workflows=[report]) as runtime:
        for error, text, schedule in (
            (DefinitionError, "Give a Schedule", "nightly"),
            (DefinitionError, "does not know the workflow job", each_minute()),
            (DefinitionError, "the zone", Schedule("a", report, "", every=1, zone=Homemade())),
            (EncodingError, "schedule 'a'", Schedule("a", report, object(), every=1)),
            (EncodingError, "schedule 'a'", Schedule("a", report, Schedule.TICK, every=1)),
        ):
            with pytest.raises(error, match=text):
                await runtime.schedule(schedule)
        assert await runtime.schedules() == []


@simulated
async def test_an_operator_sees_declared_and_stored_ones_and_none_that_were_dropped():
    async with service(schedules=[each_minute("dropped")]):
        pass
    async with service(Seen(), schedules=[each_minute("b")]) as runtime:
        await runtime.schedule(Schedule("a", report, "Ann", cron="@daily", zone="Europe/Paris"))
        await runtime.schedule(each_minute("c"))
        await pass_minutes(1)
        store = writer_of(runtime).store
        a, b, c = await schedule_page(store)
        assert await schedule_page(store, "a", 1) == [b]
    assert (a.workflow, a.times, a.last_run) == ("report", "0 0 * * * in Europe/Paris", None)
    assert a.next_tick == datetime(2030, 1, 1, 23, tzinfo=UTC)
    assert (b.workflow, b.last_run) == ("job", "b@2030-01-01T00:01:00Z")
    assert [each.stored for each in (a, b, c)] == [True, False, True]
