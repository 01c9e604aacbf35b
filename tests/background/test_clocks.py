import asyncio
from datetime import UTC, datetime, timedelta, tzinfo

import pytest

from regrow import Flow, Runtime, Schedule, workflow
from regrow.storage.tables.schedules import SCHEDULES
from regrow.testing import world as simulation
from tests.durable.support import Notes, World, runtime
from tests.internals import writer_of
from tests.waiting import simulated

HOUR, DAY, YEAR = 3_600, 86_400, 365 * 86_400
START = datetime(2030, 1, 1, tzinfo=UTC)  # of every simulation


@workflow
async def job(flow: Flow) -> None:
    pass


def scheduled(**when):
    return Runtime(store="a.db", schedules=[Schedule("job", job, **when)])


async def hours_run(seconds, **when):
    """Keep a runtime open, and give the hour of each tick that has ever started a run."""
    async with scheduled(**when) as rt:
        await asyncio.sleep(seconds)
        ticks = await rt.ticks("job")
        return [(tick.due - START) / timedelta(hours=1) for tick in ticks if tick.run]


@pytest.fixture
def set_clock(monkeypatch):
    start = simulation.START
    return lambda ahead: monkeypatch.setattr(simulation, "START", start + ahead)


@pytest.mark.parametrize("missed", ["latest", "all"])
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"cron": "0 2 * * *"}, {"cron": "0 9 * * *"}, [2, 33]),
        ({"cron": "0 2 * * *"}, {"cron": "0 2 * * *", "zone": "America/New_York"}, [2, 31]),
        ({"cron": "0 2 * * *"}, {"every": 8 * HOUR}, [2, 16, 24, 32]),
        ({"every": DAY}, {"every": 8 * HOUR}, [16, 24, 32]),
    ],
)
@simulated
async def test_new_times_count_from_the_change(before, after, expected, missed):
    await hours_run(12 * HOUR, **before)
    assert await hours_run(23 * HOUR, **after, missed=missed) == expected


class Plain(tzinfo):
    def utcoffset(self, time):
        return timedelta(0)

    dst = utcoffset


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"cron": "@daily"}, {"cron": "0  0 * * *", "zone": UTC}),
        ({"every": DAY}, {"every": timedelta(days=1), "zone": "Asia/Tokyo"}),
        ({"cron": "@daily", "zone": Plain()}, {"cron": "@daily", "zone": Plain()}),
    ],
)
@simulated
async def test_the_same_times_in_other_words_are_caught_up(before, after):
    await hours_run(HOUR, **before)
    await asyncio.sleep(DAY)
    assert await hours_run(HOUR, **after) == [24]


@simulated
async def test_a_schedule_stored_without_its_times_is_caught_up_and_then_has_them():
    async with scheduled(cron="0 2 * * *") as rt:
        writer_of(rt).update(SCHEDULES, ("job",), times=None)
    await asyncio.sleep(5 * HOUR)
    assert await hours_run(7 * HOUR, cron="0 2 * * *") == [2]
    assert await hours_run(HOUR, cron="0 9 * * *") == [2]


@simulated
async def test_a_tick_by_a_clock_that_was_ahead_is_a_problem_until_the_times_change(
    set_clock, caplog
):
    await hours_run(1, every=HOUR)
    set_clock(YEAR)
    async with scheduled(every=HOUR) as rt:
        await asyncio.sleep(1)
        assert rt.health().problems == ()
        set_clock(0)
        assert "'job' does not tick until after 2031-01-01" in rt.health().problems[0]
    async with scheduled(every=HOUR) as rt:
        await asyncio.sleep(2.2 * HOUR)
        assert rt.health().ready and len(rt.health().problems) == 1
    assert caplog.text.count("does not tick until") == 1
    async with scheduled(cron="@hourly") as rt:
        await asyncio.sleep(HOUR)
        assert rt.health().problems == ()
        assert await rt.run(job, "job@2030-01-01T03:00:00Z").status() == "completed"


@simulated
async def test_a_repeating_timer_that_ticked_by_a_clock_that_was_ahead_is_a_problem(
    set_clock, caplog
):
    set_clock(YEAR)
    async with runtime(World()) as rt:
        await rt.entity(Notes, "a").ask(Notes.repeat, HOUR)
        await asyncio.sleep(1.5 * HOUR)
        assert rt.health().problems == ()
    set_clock(0)
    async with runtime(World()) as rt:
        await asyncio.sleep(1)
        assert "repeating timer for announce" in rt.health().problems[0]
        await rt.entity(Notes, "a").ask(Notes.cancel)
        assert rt.health().problems == ()
    assert "repeating timer for announce" in caplog.text


@pytest.mark.parametrize(
    ("after", "runs"),
    [({"cron": "0 2,14 * * *"}, True), ({"every": HOUR}, True), ({"cron": "0 14 * * *"}, False)],
)
@simulated
async def test_a_tick_that_falls_in_a_change_of_times_runs_or_is_on_record(after, runs):
    await hours_run(2 * HOUR - 10, cron="0 2 * * *")
    await asyncio.sleep(20)
    async with scheduled(**after) as rt:
        await asyncio.sleep(60)
        [tick] = await rt.ticks("job")
    assert (tick.due.hour, bool(tick.run), bool(tick.skipped)) == (2, runs, not runs)
