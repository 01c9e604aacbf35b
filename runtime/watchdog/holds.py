"""Finding out, from another thread and at no cost to the scheduler, who has the event loop."""

import asyncio
from typing import NamedTuple, cast

from regrow.actors.ambient import current
from regrow.actors.cell import Cell
from regrow.actors.messages.message import Message
from regrow.actors.suspension import SuspendedHandler
from regrow.actors.system import System
from regrow.runtime.scheduler import Scheduler
from regrow.runtime.watchdog.compat import context_of, coroutine_of


class Holder(NamedTuple):
    """An actor's code, in one stretch between two yields."""

    cell: Cell
    stretch: object  # differs from one stretch to the next
    message: Message | None = None  # if it is the handler of the actor's present message
    suspension: SuspendedHandler | None = None  # if that handler has suspended before
    instance: object = None  # the actor's `Context`, if it is a task that the actor started

    def same(self, other: "Holder | None") -> bool:
        return (
            other is not None
            and self.cell is other.cell
            and self.stretch == other.stretch
            and self.message is other.message
        )


class Holders:
    def __init__(self, system: System, scheduler: Scheduler) -> None:
        self._system = system
        self._scheduler = scheduler
        self._passes = 0
        self._counting = False

    def find(self) -> Holder | None:
        scheduler = self._scheduler
        began, suspension, carrier = scheduler.began, scheduler.resumed, scheduler.carrier
        if (asked := scheduler.asked) is not None:
            holder = Holder(asked, began, asked.message)
        elif suspension is not None:
            cell = cast(Cell, suspension.cell)
            holder = Holder(
                cell, began, cell.message if cell.suspension is suspension else None, suspension
            )
        elif carrier is not None and getattr(coroutine_of(carrier), "cr_running", False):
            if (serving := scheduler.serving()) is None:
                return None
            holder = Holder(serving, began, serving.message)
        elif (building := self._system.building) is not None:
            return Holder(building, building.attempt)
        else:
            return self._task()
        return holder if scheduler.began is began else None

    def _task(self) -> Holder | None:
        passes, task = self._passes, asyncio.current_task(self._system.loop)
        ctx = None if task is None else context_of(task).get(current)
        if ctx is None or ctx._cell.system is not self._system:
            return None
        return Holder(ctx._cell, (task, passes), instance=ctx)

    def count_next_pass(self) -> None:
        """A task runs once in a pass of the loop, so it has yielded if the loop has gone round."""
        if not self._counting:
            self._counting = True
            self._system.loop.call_soon_threadsafe(self._count, context=self._system.clock.context)

    def _count(self) -> None:
        self._passes += 1
        self._counting = False
