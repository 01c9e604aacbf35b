"""A handler that has suspended: the Task that stays with it, its time limit, and its end.

asyncio cannot kill a Task. One that outlives its cancellation is abandoned instead.
"""

import asyncio
from typing import TYPE_CHECKING, Any

from regrow.actors.cleanup import AfterCleanup
from regrow.actors.clock import Cancellable
from regrow.actors.errors import BudgetExceeded

if TYPE_CHECKING:
    from regrow.actors.cell import Cell

GRACE = 1.0  # seconds that cancelled code has to finish in


class SuspendedHandler:
    __slots__ = ("cell", "task", "began", "_timer", "_expired")

    def __init__(self, cell: "Cell", task: asyncio.Task[Any], spent: float) -> None:
        self.cell = cell
        self.task = task
        self.began = cell.system.clock.monotonic() - spent
        self._timer: Cancellable | None = None
        self._expired = False
        if (limit := cell.settings.limits.time) is not None:
            self._timer = cell.system.clock.call_later(max(limit - spent, 0.0), self._expire)

    def _expire(self) -> None:
        cell = self.cell
        assert cell.message is not None and cell.settings.limits.time is not None
        if pause := cell.system.stood_still(self.began):
            clock = cell.system.clock
            if (left := self.began + pause + cell.settings.limits.time - clock.monotonic()) > 0:
                self._timer = clock.call_later(left, self._expire)
                return
        self._expired = True
        text = f"{cell.path} ran {cell.message[0]} past its time budget"
        cell.interrupt(BudgetExceeded(f"{text} of {cell.settings.limits.time:g} s.", "time"))

    def cancel(self) -> None:
        self.land()
        if isinstance(self.cell.fault, BudgetExceeded) and not self._expired:
            # It overran while it ran, so the interrupt may be on its way out through an `await`.
            self._timer = later = AfterCleanup(self.task, self.cell.system.clock, self._cancel_now)
            later.start()
        else:
            self._cancel_now()

    def _cancel_now(self) -> None:
        self.task.cancel()
        self._timer = self.cell.system.clock.call_later(GRACE, self.cell.abandon)

    def land(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
