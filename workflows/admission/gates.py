"""A workflow's `concurrency`: which runs hold its slots, and which are next."""

from collections import OrderedDict
from collections.abc import Callable


class RunGate:
    """It keeps ids alone, so that pending and waiting runs can be evicted."""

    def __init__(self, slots: int, wake: Callable[[str], object]) -> None:
        self.slots = slots
        self.holders: dict[str, None] = {}
        self.line: OrderedDict[str, None] = OrderedDict()
        self._wake = wake

    def enter(self, run: str) -> bool:
        """True if `run` has a slot. Otherwise it is woken when it gets one."""
        if run not in self.holders:
            if self.line or len(self.holders) >= self.slots:
                self.line[run] = None
                return False
            self.holders[run] = None
        return True

    def leave(self, run: str) -> None:
        self.holders.pop(run, None)
        self.line.pop(run, None)
        self.fill()

    def fill(self) -> None:
        while self.line and len(self.holders) < self.slots:
            run, _ = self.line.popitem(last=False)
            self.holders[run] = None
            self._wake(run)

    def forget(self, evicted: Callable[[str], bool]) -> None:
        self.holders = {run: None for run in self.holders if not evicted(run)}
        self.line = OrderedDict((run, None) for run in self.line if not evicted(run))
