"""What the allocator keeps: the limits as declared, their permits, recent starts and pauses."""

from typing import Literal, NamedTuple

from regrow.storage.table import Table


class LimitRow(NamedTuple):
    name: str
    concurrency: int | None
    starts: int | None  # in any `period` of seconds
    period: float | None
    per_group: int
    # Of two declarations, the newer has the higher of these.
    epoch: int  # with which the declaring runtime first joined
    serial: int


class PermitRow(NamedTuple):
    """A permit that is held or waited for. It belongs to a process or to a run."""

    id: str
    status: Literal["asked", "backlog", "held"]  # a process has asked; a run is in the backlog
    limits: str  # their names in order, one on each line
    group: str  # empty for none
    rank: int  # minus the priority
    position: int  # when it was first asked for
    urgency: float  # among those of one `root`
    root: str | None  # the top-level run whose turns it uses
    run: str | None
    epoch: int | None
    starts: int = 0  # that it may make under a rate, and has not reported
    reusable: int = 0  # 1 if its process may use it again and again, until it is recalled


class StartsRow(NamedTuple):
    """Starts that were close together, and still count against a rate."""

    name: str
    group: str  # empty unless the limit counts for each group
    number: int
    time: float  # of the last of them
    starts: int


class PauseRow(NamedTuple):
    """A `RetryAfter` holds back all who share the limit."""

    name: str
    group: str
    until: float


LIMITS = Table("limits", LimitRow)
PERMITS = Table("permits", PermitRow, indexes=(("status", "limits", "group", "rank", "position"),))
STARTS = Table("limit_starts", StartsRow, key=3)
PAUSES = Table("limit_pauses", PauseRow, key=2)

TABLES = (LIMITS, PERMITS, STARTS, PAUSES)
