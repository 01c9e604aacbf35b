"""Throughput, latency and errors over time, from the runs that have ended."""

import math
from collections import OrderedDict
from datetime import datetime

from msgspec import Struct

from regrow.storage.store import Store
from regrow.storage.table import Condition, Query
from regrow.storage.tables.runs import RUNS
from regrow.workflows.store.wording import as_datetime

POINTS = 60
SAMPLED = 400  # runs in one interval; of more, as many are taken from across it
_SLICES = 4
_SETTLE_SECONDS = 10.0  # for commits on their way, and clocks that differ
_TRUSTED_SECONDS = 600.0  # since pruning and retries change the past
_MOST_KEPT = 2_000
_UNUSED = tuple(name for name in RUNS.names if name not in ("created", "ended", "status"))


class Point(Struct):
    """The runs that ended in one interval. Latency is the seconds that completed ones took."""

    start: datetime
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    p50: float | None = None
    p95: float | None = None


class Series:
    """Remembers the intervals that are over, so that a refresh reads only the latest."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[float, float], tuple[float, Point]] = OrderedDict()

    async def read(self, store: Store, seconds: float, now: float) -> list[Point]:
        """The last `seconds`, in `POINTS` intervals, of which the last has only begun."""
        width = seconds / POINTS
        last = math.floor(now / width)
        points = []
        for start in (number * width for number in range(last - POINTS + 1, last + 1)):
            until, point = self._kept.get((width, start), (0.0, None))
            if point is None or until < now:
                point = await _measure(store, start, width)
                if start + width + _SETTLE_SECONDS < now:
                    self._kept[width, start] = now + _TRUSTED_SECONDS, point
            points.append(point)
        while len(self._kept) > _MOST_KEPT:
            self._kept.popitem(last=False)
        return points


def _ended(start: float, width: float) -> list[Condition]:
    return [("ended", ">=", start), ("ended", "<", start + width)]


async def _measure(store: Store, start: float, width: float) -> Point:
    interval = _ended(start, width)
    rows = await store.select(Query(RUNS, interval, limit=SAMPLED + 1, without=_UNUSED))
    point = Point(as_datetime(start))
    if len(rows) <= SAMPLED:
        statuses = [row.status for row in rows]
        counts = {status: statuses.count(status) for status in set(statuses)}
    else:
        grouped = await store.count(Query(RUNS, interval), ["status"])
        counts = {status: count for (status,), count in grouped.items()}
        rows = []
        for part in range(_SLICES):
            where = _ended(start + part * width / _SLICES, width / _SLICES)
            query = Query(RUNS, where, ("ended",), limit=SAMPLED // _SLICES, without=_UNUSED)
            rows += await store.select(query)
    point.completed, point.failed = counts.get("completed", 0), counts.get("failed", 0)
    point.cancelled = counts.get("cancelled", 0)
    took = sorted(r.ended - r.created for r in rows if r.ended and r.status == "completed")
    if took:
        point.p50, point.p95 = (took[math.ceil(share * len(took)) - 1] for share in (0.5, 0.95))
    return point
