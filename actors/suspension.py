"""A handler that waits for something, and how its time budget ends it."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from regrow.actors.clock import Cancellable, Clock
from regrow.actors.errors import BudgetExceeded
from regrow.actors.interrupt import AfterCleanup
from regrow.actors.messages.message import Message, name_of
from regrow.actors.settings import Settings

CANCEL_GRACE = 1.0  # seconds that cancelled code has to finish in


class _Host(Protocol):
    """What a suspended handler needs of its `System`."""

    clock: Clock
    stood_still: Callable[[float], float]


class _Handling(Protocol):
    """What a suspended handler needs of its `Cell`."""

    settings: Settings
    message: Message | None
    fault: BaseException | None

    @property
    def system(self) -> _Host: ...
    @property
    def path(self) -> str: ...
    def interrupt(self, error: BaseException) -> None: ...
    def abandon(self) -> None: ...


class SuspendedHandler:
    """A handler that has suspended: the Task that stays with it, its time limit, and its end.

    asyncio cannot kill a Task. One that outlives its cancellation is abandoned instead.
    """

    __slots__ = ("cell", "task", "began", "_timer", "_expired")

    def __init__(self, cell: _Handling, task: asyncio.Task[Any], spent: float) -> None:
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
        text = f"{cell.path} ran {name_of(cell.message)} past its time budget"
        cell.interrupt(BudgetExceeded(f"{text} of {cell.settings.limits.time:g} s.", "time"))

    def cancel(self) -> None:
        self.cancel_timer()
        if isinstance(self.cell.fault, BudgetExceeded) and not self._expired:
            # It overran while it ran, so the interrupt may be on its way out through an `await`.
            self._timer = later = AfterCleanup(self.task, self.cell.system.clock, self._cancel_now)
            later.start()
        else:
            self._cancel_now()

    def _cancel_now(self) -> None:
        self.task.cancel()
        self._timer = self.cell.system.clock.call_later(CANCEL_GRACE, self.cell.abandon)

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
