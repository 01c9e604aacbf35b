"""A handler that waits for something, and how its time budget ends it."""

import asyncio
import math
from collections.abc import Callable
from typing import Any, Protocol

from regrow.actors.clock import Cancellable, Clock
from regrow.actors.errors import BudgetExceeded
from regrow.actors.interrupt import AfterCleanup
from regrow.actors.messages.message import Message, name_of
from regrow.actors.settings import Settings

CANCEL_GRACE = 1.0  # seconds that cancelled code has to finish in
_MOST_SHARING = 1_000  # handlers under one timer, whose callback must not hold up the loop


class _Host(Protocol):
    """What a suspended handler needs of its `System`."""

    clock: Clock
    time_limits: "TimeLimits"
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

    __slots__ = ("cell", "task", "began", "_due", "_timer", "_expired")

    def __init__(self, cell: _Handling, task: asyncio.Task[Any], spent: float) -> None:
        system = cell.system
        self.cell = cell
        self.task = task
        self.began = system.clock.monotonic() - spent
        self._timer: Cancellable | None = None
        self._expired = False
        if (limit := cell.settings.limits.time) is not None:
            self._due = self.began + limit
            if not system.time_limits.add(self, self._due):
                self._timer = system.clock.call_later(max(limit - spent, 0.0), self.check_time)

    def check_time(self) -> None:
        """End it if its time is up, or else look again when it will be."""
        cell, clock = self.cell, self.cell.system.clock
        assert cell.message is not None and cell.settings.limits.time is not None
        if (left := self._due + cell.system.stood_still(self.began) - clock.monotonic()) > 0:
            self._timer = clock.call_later(left, self.check_time)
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
        if self._timer is None:
            self.cell.system.time_limits.discard(self)
        else:
            self._timer.cancel()
            self._timer = None


class TimeLimits:
    """One timer for the time budgets of many handlers, since nearly all end long before theirs.

    It is set for the earliest, and left running when that handler ends. Those that are still
    suspended when it fires get a timer each.
    """

    def __init__(self, clock: Clock, simulated: bool) -> None:
        self._clock = clock
        self._simulated = simulated
        self._handlers: dict[SuspendedHandler, None] = {}
        self._due = math.inf
        self._timer: Cancellable | None = None

    def add(self, handler: SuspendedHandler, due: float) -> bool:
        """False if it must have a timer of its own."""
        if len(self._handlers) >= _MOST_SHARING:
            return False
        self._handlers[handler] = None
        if due < self._due:
            self.close()
            self._due = due
            self._timer = self._clock.call_later(max(due - self._clock.monotonic(), 0), self._fire)
        return True

    def discard(self, handler: SuspendedHandler) -> None:
        self._handlers.pop(handler, None)
        if self._simulated and not self._handlers:
            self.close()  # or virtual time would jump to it

    def _fire(self) -> None:
        self._due, self._timer = math.inf, None
        for handler in list(self._handlers):
            if handler in self._handlers:
                del self._handlers[handler]
                handler.check_time()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due, self._timer = math.inf, None
