"""What schedules keep: how far each has got, and what became of each tick."""

from typing import NamedTuple

from regrow.storage.table import Table


class ScheduleRow(NamedTuple):
    name: str
    reached: float  # every tick up to this time has been dealt with
    run: str | None  # the last that it started
    times: str | None = None  # when it ticked, as declared at the time of `reached`
    due: float | None = None  # the first of those times after `reached`


class TickRow(NamedTuple):
    schedule: str
    due: float
    shard: int
    run: str | None
    skipped: str | None  # why it has no run


SCHEDULES = Table("schedules", ScheduleRow)
TICKS = Table("schedule_ticks", TickRow, key=2, indexes=(("due",),))

TABLES = (SCHEDULES, TICKS)
