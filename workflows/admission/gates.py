"""A workflow's `concurrency`: which runs hold its slots, and which are next."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeAlias

_Place: TypeAlias = tuple[int, int, str]  # minus the run's priority, its arrival, and its id


class RunGate:
    """It keeps ids alone, so that pending and waiting runs can be evicted.

    Groups take turns. In a group the higher priority goes first, and then the earlier run.
    """

    def __init__(self, slots: int, wake: Callable[[str], object]) -> None:
        self.slots = slots
        self.holders: dict[str, None] = {}
        self.line: dict[str, _Place] = {}
        # Heaps, by turn. A place that `line` does not have is of a run that has left.
        self._groups: OrderedDict[str | None, list[_Place]] = OrderedDict()
        self._served: str | None = None  # the group that goes to the back at the next grant
        self._arrival = itertools.count()
        self._left = 0
        self._wake = wake

    def enter(self, run: str, group: str | None, priority: int) -> bool:
        """True if `run` has a slot. Otherwise it is woken when it gets one."""
        if run not in self.holders:
            if self.line or len(self.holders) >= self.slots:
                self.line_up(run, group, priority)
                return False
            self.holders[run], self._served = None, group
        return True

    def line_up(self, run: str, group: str | None, priority: int) -> None:
        if run not in self.line:
            place = self.line[run] = (-priority, next(self._arrival), run)
            heapq.heappush(self._groups.setdefault(group, []), place)

    def leave(self, run: str) -> None:
        self.holders.pop(run, None)
        if self.line.pop(run, None) is not None:
            self._left += 1
            if self._left > len(self.line):
                self._drop_those_that_left()
        self.fill()

    def fill(self) -> None:
        while self.line and len(self.holders) < self.slots:
            run = self._next()
            del self.line[run]
            self.holders[run] = None
            self._wake(run)

    def _next(self) -> str:
        if self._served in self._groups:
            self._groups.move_to_end(self._served)
        while True:
            group, heap = next(iter(self._groups.items()))
            place = heapq.heappop(heap)
            if not heap:
                del self._groups[group]
            if self.line.get(place[2]) is place:
                self._served = group
                return place[2]

    def forget(self, evicted: Callable[[str], bool]) -> None:
        self.holders = {run: None for run in self.holders if not evicted(run)}
        self.line = {run: place for run, place in self.line.items() if not evicted(run)}
        self._drop_those_that_left()

    def _drop_those_that_left(self) -> None:
        self._left = 0
        for group, heap in list(self._groups.items()):
            heap[:] = sorted(place for place in heap if self.line.get(place[2]) is place)
            if not heap:
                del self._groups[group]
