"""How much room each limit has: for all its users together, or for each group."""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from regrow.actors.clock import Cancellable, Clock
from regrow.storage.tables.limits import PAUSES, STARTS, LimitRow, PauseRow, StartsRow
from regrow.storage.writer import Writer
from regrow.workflows.admission.queue import Claim, Gate, Line, Queue

_NO_BOUND = 2**62
_CLOCK_NOISE = 1e-9
# Starts within this share of a period are one row, and lapse together with the last of them.
_CLOSE_TOGETHER = 0.01
# A claim on several limits may find each of them free only while another is full. After so many
# misses, a permit is kept for it. That is timed, since what it waits for may need the permit.
_MISSES = 4
_FIRST_KEEP, _LONGEST_KEEP = 1.0, 300.0
# A reusable permit gets a share of the starts that a rate has left, so that many can have some.
# If its process dies they count as made, so all such starts together are a few seconds' worth.
_SHARE_OF_STARTS = 16
_MOST_STARTS = 1_000
_SECONDS_AHEAD = 2.0

_first_of = attrgetter("first")


@dataclass(slots=True)
class _Starts:
    number: int
    first: float
    last: float
    count: int


class Tally(Gate):
    __slots__ = (
        "name", "group", "claims", "holders", "promised", "reusable", "recent", "starts",
        "paused_until", "kept_for", "kept_until", "timer", "due", "_on_miss",
    )  # fmt: skip

    has_gaps = False

    def __init__(self, name: str, group: str, on_miss: "Callable[[Tally, Line], None]") -> None:
        super().__init__(name, 0)
        self.name, self.group, self._on_miss = name, group, on_miss
        self.claims = 0  # that hold it, or wait for it in memory
        self.holders = 0
        self.promised = 0  # starts that holders may make, or have not reported
        self.reusable: dict[str, None] = {}  # the ids of such permits, until they are recalled
        self.recent = 0  # the sum of `starts`
        self.starts: list[_Starts] = []  # by `first`
        self.paused_until: float | None = None
        self.kept_for: Claim | None = None
        self.kept_until = 0.0
        self.timer: Cancellable | None = None
        self.due: float | None = None

    def admits(self, amount: int, seniority: float) -> bool:
        line = None if self.kept_for is None else self.kept_for.line
        kept = line is not None and line.seniority != seniority
        return self.limit - self.held - kept >= amount

    def missed(self, line: Line) -> None:
        self._on_miss(self, line)


class Tallies:
    """It tells `queue` of each change of room, and calls `on_time` when time has made one."""

    def __init__(
        self, writer: Writer, clock: Clock, queue: Queue, on_time: Callable[[], None]
    ) -> None:
        self.limits: dict[str, LimitRow] = {}
        self._writer, self._clock, self._queue, self._on_time = writer, clock, queue, on_time
        self._tallies: dict[tuple[str, str], Tally] = {}
        self._number = 0

    def of(self, name: str, group: str) -> Tally:
        """The one that counts `group` under that limit. The caller goes on to `update` it."""
        limit = self.limits.get(name)
        return self._at(name, group if limit is not None and limit.per_group else "")

    def _at(self, name: str, group: str) -> Tally:
        if (tally := self._tallies.get((name, group))) is None:
            tally = self._tallies[name, group] = Tally(name, group, self._missed)
        return tally

    def all_of(self, name: str) -> list[Tally]:
        return [tally for tally in self._tallies.values() if tally.name == name]

    def restore(self, starts: Iterable[StartsRow], pauses: Iterable[PauseRow]) -> None:
        now, wall = self._clock.monotonic(), self._clock.wall()
        for row in starts:
            tally, time = self._at(row.name, row.group), now - max(wall - row.time, 0.0)
            bisect.insort(tally.starts, _Starts(row.number, time, time, row.starts), key=_first_of)
            tally.recent += row.starts
            self._number = max(self._number, row.number)
        for pause in pauses:
            self._at(pause.name, pause.group).paused_until = now + pause.until - wall
        for tally in list(self._tallies.values()):
            self.update(tally)

    def starts_left(self, tally: Tally) -> int | None:
        """None if it has no rate."""
        limit = self.limits.get(tally.name)
        if limit is None or limit.starts is None:
            return None
        return limit.starts - tally.recent - tally.promised

    def starts_to_spare(self, tally: Tally) -> int:
        """How many more a reusable permit may be given."""
        limit, left = self.limits[tally.name], self.starts_left(tally)
        if left is None or limit.starts is None or limit.period is None:
            return _MOST_STARTS
        ahead = int(min(_SECONDS_AHEAD / limit.period, 1) * limit.starts) - tally.promised
        return min(max(min(left, ahead), 0) // _SHARE_OF_STARTS, _MOST_STARTS)

    def count_starts(self, tally: Tally, times: Iterable[float]) -> None:
        """`times` are by the monotonic clock."""
        limit = self.limits.get(tally.name)
        if limit is None or limit.period is None:
            return
        now, changed = self._clock.monotonic(), {}
        for time in (time for time in times if time + limit.period > now):
            at = bisect.bisect_right(tally.starts, time, key=_first_of)
            if at and time - tally.starts[at - 1].first <= limit.period * _CLOSE_TOGETHER:
                starts = tally.starts[at - 1]
                starts.last, starts.count = max(starts.last, time), starts.count + 1
            else:
                self._number += 1
                tally.starts.insert(at, starts := _Starts(self._number, time, time, 1))
            tally.recent += 1
            changed[starts.number] = starts
        for number, starts in changed.items():
            wall = self._clock.wall() - (now - starts.last)
            self._writer.put(STARTS, StartsRow(tally.name, tally.group, number, wall, starts.count))

    def pause(self, tally: Tally, seconds: float) -> None:
        until = self._clock.monotonic() + seconds
        if tally.paused_until is None or until > tally.paused_until:
            tally.paused_until = until
            row = PauseRow(tally.name, tally.group, self._clock.wall() + seconds)
            self._writer.put(PAUSES, row)

    def _missed(self, tally: Tally, line: Line) -> None:
        if line.misses >= _MISSES and (tally.kept_for is None or tally.kept_for.line is None):
            seconds = min(_FIRST_KEEP * 2 ** min(line.misses - _MISSES, 16), _LONGEST_KEEP)
            tally.kept_for, tally.kept_until = line.head, self._clock.monotonic() + seconds
            self._wake_at(tally, min(tally.kept_until, tally.due or tally.kept_until))

    def update(self, tally: Tally) -> None:
        """Bring its room and its timer up to date, and forget it once it counts nothing."""
        limit = self.limits.get(tally.name)
        due = self._lapse(tally, limit)
        if limit is None or tally.paused_until is not None:  # a declaration may be on its way
            room = 0
        else:
            room = (limit.concurrency or _NO_BOUND) - tally.holders
            if (left := self.starts_left(tally)) is not None:
                room = min(room, left)
        self._queue.set_room(tally, room)
        self._wake_at(tally, due)
        if due is None and not tally.claims:
            self._tallies.pop((tally.name, tally.group), None)

    def _lapse(self, tally: Tally, limit: LimitRow | None) -> float | None:
        """Drop what is over, and return when the next thing is."""
        now, due = self._clock.monotonic() + _CLOCK_NOISE, []
        period = (limit and limit.period) or 0.0
        while tally.starts and tally.starts[0].last + period <= now:
            starts = tally.starts.pop(0)
            tally.recent -= starts.count
            self._writer.delete(STARTS, tally.name, tally.group, starts.number)
        if tally.starts:
            due.append(tally.starts[0].last + period)
        if tally.paused_until is not None:
            if tally.paused_until > now:
                due.append(tally.paused_until)
            else:
                tally.paused_until = None
                self._writer.delete(PAUSES, tally.name, tally.group)
        if tally.kept_for is not None:
            if tally.kept_for.line is not None and tally.kept_until > now:
                due.append(tally.kept_until)
            else:
                tally.kept_for = None
        return min(due, default=None)

    def _wake_at(self, tally: Tally, due: float | None) -> None:
        # A timer that is too early only costs a look, so it is left alone.
        if due is not None and tally.due is not None and tally.due <= due:
            return
        if tally.timer is not None:
            tally.timer.cancel()
        tally.timer, tally.due = None, due
        if due is not None:
            delay = max(due - self._clock.monotonic(), 0.0)
            tally.timer = self._clock.call_later(delay, partial(self._woken, tally))

    def _woken(self, tally: Tally) -> None:
        tally.timer = tally.due = None
        self.update(tally)
        self._on_time()

    def close(self) -> None:
        for tally in self._tallies.values():
            self._wake_at(tally, None)
