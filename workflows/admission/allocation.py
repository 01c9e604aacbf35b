"""Who holds each limit and who is next. Every change is written as it is made.

While nobody waits, a process's permit is *reusable*: the process passes it from one step to the
next with no word to the allocator, and so with no write. It is recalled when somebody has to wait.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

from regrow.actors.system import System
from regrow.storage.paging import read_all
from regrow.storage.retry import FOREVER
from regrow.storage.table import Query
from regrow.storage.tables.limits import LIMITS, PAUSES, PERMITS, STARTS, LimitRow, PermitRow
from regrow.storage.writer import Writer
from regrow.workflows.admission.backlog import RunBacklog
from regrow.workflows.admission.messages import (
    Adopt,
    AskPermit,
    Declare,
    Grant,
    HoldBack,
    Narrow,
    Recall,
    Release,
    RunGrant,
    Started,
    ToAllocator,
    ToProcess,
    names_in,
)
from regrow.workflows.admission.queue import Claim, Gate, Queue
from regrow.workflows.admission.tallies import Tallies, Tally


class _Entry(Claim):
    __slots__ = ("row", "tallies", "granted_at")

    def __init__(self, row: PermitRow, tallies: list[Tally], now: float) -> None:
        amounts: dict[Gate, int] = dict.fromkeys(tallies, 1)
        super().__init__(row.root or row.id, row.group, -row.rank, amounts, row.urgency)
        self.row, self.tallies, self.granted_at = row, tallies, now


class Allocation:
    """`on_change` is to call `settle`, and then to send what is in `to_processes` and `to_runs`."""

    def __init__(self, writer: Writer, system: System, on_change: Callable[[], None]) -> None:
        self.to_processes: dict[int, list[ToProcess]] = {}  # by epoch
        self.to_runs: list[tuple[str, RunGrant]] = []
        self.of_process: dict[int, dict[str, None]] = {}  # the ids of its permits, by epoch
        self._writer, self._clock = writer, system.clock
        self._entries: dict[str, _Entry] = {}
        self._contended: dict[Gate, None] = {}
        self._queue = Queue(self._contended.setdefault)
        self._tallies = Tallies(writer, system.clock, self._queue, on_change)
        self.backlog = RunBacklog(writer, system, self._enter, self._leave, on_change)

    async def load(self) -> None:
        select = partial(self._writer.select, retry=FOREVER)
        limits = await read_all(select, Query(LIMITS, order=("name",)))
        self._tallies.limits.update((limit.name, limit) for limit in limits)
        if not limits:
            return
        self._tallies.restore(
            await read_all(select, Query(STARTS, order=("name", "group", "number"))),
            await read_all(select, Query(PAUSES, order=("name", "group"))),
        )
        for status in ("held", "asked"):
            order = ("limits", "group", "rank", "position", "id")
            for row in await read_all(select, Query(PERMITS, [("status", "=", status)], order)):
                self._enter(row)
        await self.backlog.load()

    def close(self) -> None:
        self._tallies.close()
        self.backlog.close()

    def take(self, message: ToAllocator) -> None:
        match message:
            case AskPermit(row):
                self._writer.put(PERMITS, row)
                if row.status == "backlog":
                    self.backlog.add(row)
                else:
                    self._enter(row)
            case Release(id, unused):
                self._release(id, unused)
            case Started(id, times):
                self._started(id, times)
            case Adopt(id, epoch):
                if (entry := self._entries.get(id)) is not None:
                    self._rewrite(entry, entry.row._replace(run=None, epoch=epoch))
                    self.of_process.setdefault(epoch, {})[id] = None
            case Narrow(id, limits):
                if (entry := self._entries.get(id)) is not None:
                    self._leave(id)
                    self._writer.put(PERMITS, row := entry.row._replace(limits=limits))
                    self._enter(row)
            case Declare(limit):
                self._declare(limit)
            case HoldBack(name, group, seconds):
                self._tallies.pause(tally := self._tallies.of(name, group), seconds)
                self._recall(tally)
                self._tallies.update(tally)

    def evicted(self, epoch: int) -> None:
        for id in list(self.of_process.get(epoch, ())):
            self._release(id, unused=False)
        self.to_processes.pop(epoch, None)

    def settle(self) -> None:
        """Grant all that there is room for."""
        queue = self._queue
        queue.settle()
        granted = cast(list[_Entry], list(queue.granted))
        queue.granted.clear()
        for entry in granted:
            if entry.row.status == "backlog":
                self.backlog.remove(entry.row.id, entry.row)
            rated = any(self._tallies.starts_left(each) is not None for each in entry.tallies)
            for tally in entry.tallies:
                tally.holders += 1
                tally.promised += rated
            entry.row = entry.row._replace(status="held", starts=int(rated))
        for entry in granted:
            self._grant(entry)
        while self._contended:
            if (gate := self._contended.popitem()[0]).blocked:
                self._recall(cast(Tally, gate))
        if granted:  # a permit that was kept for one of them is free for others
            self.settle()

    def _grant(self, entry: _Entry) -> None:
        row, tallies = entry.row, entry.tallies
        reusable = bool(row.reusable) and not any(tally.blocked for tally in tallies)
        more = 0
        if reusable and row.starts:
            more = min(map(self._tallies.starts_to_spare, tallies))
            reusable = more > 0
        for tally in tallies:
            tally.promised += more
            if reusable:
                tally.reusable[row.id] = None
            self._tallies.update(tally)
        entry.granted_at = self._clock.monotonic()
        self._rewrite(entry, row := row._replace(starts=row.starts + more, reusable=int(reusable)))
        if row.epoch is not None:
            self.to_processes.setdefault(row.epoch, []).append(Grant(row.id, row.starts, reusable))
        elif row.run is not None:
            self.to_runs.append((row.run, RunGrant(row.id, row.limits)))

    def _recall(self, tally: Tally) -> None:
        for id in list(tally.reusable):
            entry = self._entries[id]
            for each in entry.tallies:
                each.reusable.pop(id, None)
            self.to_processes.setdefault(entry.row.epoch or 0, []).append(Recall(id))

    def _rewrite(self, entry: _Entry, row: PermitRow) -> None:
        entry.row = row
        self._writer.put(PERMITS, row)

    def _enter(self, row: PermitRow) -> None:
        tallies = [self._tallies.of(name, row.group) for name in names_in(row.limits)]
        entry = self._entries[row.id] = _Entry(row, tallies, self._clock.monotonic())
        if row.epoch is not None:
            self.of_process.setdefault(row.epoch, {})[row.id] = None
        held = row.status == "held"
        for tally in tallies:
            tally.claims += 1
            tally.holders += held
            tally.promised += row.starts
            if held and row.reusable:
                tally.reusable[row.id] = None
            self._tallies.update(tally)
        if not held:
            self._queue.line_up(entry)

    def _leave(self, id: str) -> None:
        """Take it out of memory."""
        entry = self._entries.pop(id)
        row, held = entry.row, entry.row.status == "held"
        if row.epoch is not None:
            del self.of_process[row.epoch][id]
            if not self.of_process[row.epoch]:
                del self.of_process[row.epoch]
        if not held:
            self._queue.withdraw(entry)
        for tally in entry.tallies:
            tally.claims -= 1
            tally.holders -= held
            tally.promised -= row.starts
            tally.reusable.pop(id, None)
            self._tallies.update(tally)

    def _release(self, id: str, unused: bool) -> None:
        self._writer.delete(PERMITS, id)
        if (entry := self._entries.get(id)) is None:
            self.backlog.remove(id, None)
            return
        row = entry.row
        for tally in entry.tallies if row.starts and not unused else ():
            self._tallies.count_starts(tally, [self._clock.monotonic()] * row.starts)
        self._leave(id)
        if row.status == "backlog":
            self.backlog.remove(id, row)

    def _started(self, id: str, times: list[float]) -> None:
        if (entry := self._entries.get(id)) is None:
            return
        row, clock = entry.row, self._clock
        if row.starts:
            # Its host's clock may differ from ours, but it started between the grant and now.
            now = clock.monotonic()
            shift = now - clock.wall()
            times = [min(max(time + shift, entry.granted_at), now) for time in times]
            self._rewrite(entry, row._replace(starts=0, reusable=0))
            for tally in entry.tallies:
                self._tallies.count_starts(tally, times)
                tally.promised -= row.starts
                tally.reusable.pop(id, None)
                self._tallies.update(tally)
        limits = (self._tallies.limits[tally.name] for tally in entry.tallies)
        # Any number of runs may be under way, and their permits would fill memory for nothing.
        if row.run is not None and all(limit.concurrency is None for limit in limits):
            self._release(id, unused=False)

    def _declare(self, limit: LimitRow) -> None:
        name, limits = limit.name, self._tallies.limits
        known = limits.get(name)
        if known is not None and (known.epoch, known.serial) >= (limit.epoch, limit.serial):
            return
        self._writer.put(LIMITS, limit)
        limits[name] = limit
        if known is not None and _terms(known) == _terms(limit):
            return
        if limit.per_group != (known is not None and known.per_group):
            rows = [e.row for e in self._entries.values() if name in names_in(e.row.limits)]
            for row in rows:
                self._leave(row.id)
            for row in rows:
                self._enter(row)
        for tally in self._tallies.all_of(name):
            self._recall(tally)
            self._tallies.update(tally)


def _terms(limit: LimitRow) -> tuple[object, ...]:
    return limit.concurrency, limit.starts, limit.period, limit.per_group
