"""What schedules keep: how far each has got, and what became of each tick."""

from typing import NamedTuple

from regrow.storage.table import Table


class ScheduleRow(NamedTuple):
    """A schedule that the code declares."""

    name: str
    reached: float  # every tick up to this time has been dealt with
    run: str | None  # the last that it started
    times: str | None = None  # when it ticked, as declared at the time of `reached`
    due: float | None = None  # the first of those times after `reached`
    workflow: str | None = None
    dropped: int | None = None  # 1 if the process that last had its shard does not declare it


class StoredScheduleRow(NamedTuple):
    """A schedule that `Runtime.schedule` made. Its progress is as that of a declared one."""

    name: str
    shard: int
    workflow: str
    reached: float
    run: str | None
    times: str
    due: float | None
    definition: bytes


class TickRow(NamedTuple):
    schedule: str
    due: float
    shard: int
    run: str | None
    skipped: str | None  # why it has no run


SCHEDULES = Table("schedules", ScheduleRow)
STORED_SCHEDULES = Table("stored_schedules", StoredScheduleRow, indexes=(("due", "name"),))
TICKS = Table("schedule_ticks", TickRow, key=2, indexes=(("due",),))

TABLES = (SCHEDULES, STORED_SCHEDULES, TICKS)
