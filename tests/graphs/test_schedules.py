import asyncio
import time
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from regrow import DefinitionError, Flow, Runtime, Schedule, context, step, workflow
from regrow.testing import simulate

START = datetime(2030, 1, 1, tzinfo=UTC)  # of every simulation


class Seen(list):
    pass


@step
async def note(tick: datetime) -> None:
    context().resource(Seen).append(tick)


@workflow
async def job(flow: Flow, tick: datetime, first_takes: float = 0) -> None:
    await note(tick)
    if tick == START + timedelta(minutes=1):
        await flow.sleep(first_takes)


def runtime_of(seen, *args, store="ticks.db", **when):
    schedule = Schedule("job", job, Schedule.TICK, *args, **when)
    return Runtime(store=store, schedules=[schedule], resources={Seen: seen})


def minutes(ticks):
    return [(tick - START) // timedelta(minutes=1) for tick in ticks]


def ticks_from(day, days, **when):
    seen = Seen()

    async def main():
        await asyncio.sleep((datetime(2030, *day, tzinfo=UTC) - START).total_seconds())
        async with runtime_of(seen, **when):
            await asyncio.sleep(days * 86_400 + 1)

    simulate(main)
    return seen


CLOCK_CHANGES = [
    ("Europe/Paris", (3, 29)),
    ("Europe/Paris", (10, 25)),
    ("America/New_York", (3, 8)),
    ("America/New_York", (11, 1)),
]


@pytest.mark.parametrize(("zone", "day"), CLOCK_CHANGES)
def test_an_hourly_job_fires_each_real_hour_across_a_clock_change(zone, day):
    ticks = ticks_from(day, 3, cron="0 * * * *", zone=zone)
    assert len({tick.utcoffset() for tick in ticks}) == 2
    assert [b.timestamp() - a.timestamp() for a, b in pairwise(ticks)] == [3600] * 71


@pytest.mark.parametrize(("zone", "day"), CLOCK_CHANGES)
@pytest.mark.parametrize(("hour", "minute"), [(1, 30), (2, 30), (12, 0)])
def test_a_daily_job_fires_once_a_day_across_a_clock_change(zone, day, hour, minute):
    ticks = ticks_from(day, 5, cron=f"{minute} {hour} * * *", zone=zone)
    days = Counter(tick.date() for tick in ticks)
    assert all(days[date(2030, *day) + timedelta(n)] == 1 for n in (1, 2, 3))
    assert {(tick.hour, tick.minute) for tick in ticks} <= {(hour, minute), (3, 0)}
    assert ticks[0].tzinfo == ZoneInfo(zone)


@pytest.mark.parametrize(
    ("overlap", "started", "first_status"),
    [("skip", [1, 4, 5], "completed"), ("allow", [1, 2, 3, 4, 5], "completed"),
     ("cancel", [1, 2, 3, 4, 5], "cancelled")],
)  # fmt: skip
def test_overlap_says_what_a_tick_does_while_the_last_run_hangs(overlap, started, first_status):
    seen = Seen()

    async def main():
        async with runtime_of(seen, 150, cron="* * * * *", overlap=overlap) as runtime:
            await asyncio.sleep(330)
            ticks = await runtime.ticks("job")
            return ticks, await runtime.run(job, ticks[0].run).status()

    ticks, status = simulate(main)
    assert (minutes(seen), status) == (started, first_status)
    assert minutes(tick.due for tick in ticks) == [1, 2, 3, 4, 5]
    reasons = {tick.skipped for tick in ticks if tick.run is None}
    assert reasons <= {"run job@2030-01-01T00:01:00Z had not ended"}


@pytest.mark.parametrize(
    ("missed", "started"), [("latest", [5, 55, 60]), ("all", range(5, 65, 5)), ("skip", [5, 60])]
)
def test_missed_says_what_becomes_of_ten_ticks_without_a_process(missed, started):
    seen = Seen()

    async def main():
        async with runtime_of(seen, every=300, missed=missed):
            await asyncio.sleep(6 * 60)
        await asyncio.sleep(51 * 60)
        async with runtime_of(seen, every=300, missed=missed) as runtime:
            await asyncio.sleep(4 * 60)
            return await runtime.ticks("job")

    ticks = simulate(main)
    assert sorted(minutes(seen)) == list(started)
    assert minutes(tick.due for tick in ticks) == list(range(5, 65, 5))
    assert {tick.skipped for tick in ticks if tick.run is None} <= {"it was missed"}


@pytest.mark.parametrize("when", [{"every": 60}, {"cron": "* * * * *"}])
def test_weeks_of_missed_ticks_are_a_thousand_records_and_one_for_the_rest(when):
    seen = Seen()

    async def main():
        async with runtime_of(seen, **when):
            pass
        await asyncio.sleep(20 * 86_400 + 5)
        async with runtime_of(seen, **when) as runtime:
            await asyncio.sleep(1)
            return await runtime.ticks("job", limit=2_000)

    ticks = simulate(main)
    assert (len(ticks), minutes(seen)) == (1_001, [20 * 1_440])
    assert minutes([ticks[0].due]) == [1] and "as was each tick" in ticks[0].skipped


@pytest.mark.parametrize("seed", range(5))
def test_each_tick_starts_its_run_once_whatever_restarts(seed):
    seen = Seen()

    async def main():
        for up in (60, 0, 59.9999, 0.0002, 61, 179.5):
            async with runtime_of(seen, every=60, missed="all", overlap="allow"):
                await asyncio.sleep(up)

    simulate(main, seed=seed)
    assert minutes(seen) == [1, 2, 3, 4, 5, 6]


async def test_in_real_time_no_tick_is_early(store):
    class Timed(Seen):
        def append(self, tick):
            super().append(time.time() - tick.timestamp())
            if len(self) == 5:
                enough.set()

    lateness, enough = Timed(), asyncio.Event()
    async with runtime_of(lateness, store=store, every=0.02):
        await enough.wait()
    assert min(lateness) > -1e-5  # a datetime rounds to microseconds


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, "either cron"),
        ({"cron": "* * * * *", "every": 1}, "not both"),
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"every": 0}, "under the least"),
        ({"every": 1, "zone": "Europe/Pariss"}, "mean 'Europe/Paris'"),
        ({"every": 1, "overlap": "skp"}, "mean 'skip'"),
    ],
)
def test_a_faulty_schedule_is_refused_as_it_is_made(options, problem):
    with pytest.raises(DefinitionError, match=problem):
        Schedule("job", job, Schedule.TICK, **options)


def test_ordinary_spellings_work():
    [tick] = ticks_from((6, 1), 1, cron=" @Daily ", zone="america/new york")
    assert tick == datetime(2030, 6, 1, tzinfo=ZoneInfo("America/New_York"))


async def test_arguments_that_do_not_fit_are_refused_before_any_tick():
    with pytest.raises(DefinitionError, match="cannot call job"):
        Schedule("job", job, every=1)
    with pytest.raises(DefinitionError, match="schedule 'job'"):
        async with Runtime(store=":memory:", schedules=[Schedule("job", job, "noon", every=1)]):
            pass
