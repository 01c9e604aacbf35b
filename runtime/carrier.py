"""The Task in which handlers run, and whether one handler has left anything on it for the next."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from operator import call
from typing import Any, ClassVar, TypeAlias
from weakref import getweakrefcount

from regrow.actors.cell import Cell

TurnTaker: TypeAlias = Generator[
    Any, Any, None
]  # is sent cells, and yields what their handlers await
TURN_OVER = object()  # what it yields once no handler is left running


def need_room_for_a_carrier(calls: int = 20) -> None:
    """Raise `RecursionError` now, if it might come when a new Task is half made."""
    if calls:
        call(need_room_for_a_carrier, calls - 1)  # through C, whose depth has a limit of its own


class Carrier(asyncio.Task[None]):
    """Handlers get it from `current_task()`, and may take it for their own.

    One that was cancelled, named or given a callback is `marked`, and takes no further handler.
    """

    __slots__ = ("marked", "aborted", "wakeup", "handed", "eager", "_on_cancel", "_attached")
    __slotnames__: ClassVar[list[str]] = []  # so that `__getstate__` gives a Task's dict alone

    def __init__(
        self,
        work: Coroutine[Any, Any, None],
        loop: asyncio.AbstractEventLoop,
        context: Context,
        on_cancel: Callable[["Carrier"], None],
    ) -> None:
        super().__init__(work, loop=loop, context=context)
        self.marked = False
        self.aborted = False  # the runtime has closed over it
        self.wakeup: asyncio.Future[None] | None = None  # what it waits for while it rests
        # A handler that an eager ask began under its name, and what that waits for.
        self.handed: tuple[Cell, TurnTaker, object] | None = None
        self.eager: Any = None  # what the eager scheduler keeps with it
        self._on_cancel = on_cancel
        self._attached = self._count_attached()

    def _count_attached(self) -> int:
        """Task-local values are kept in attributes or, as anyio's scopes are, under a weak key."""
        attributes: Any = object.__getstate__(self)
        return getweakrefcount(self) + (len(attributes) if attributes else 0)

    def is_as_new(self) -> bool:
        return not self.marked and self._count_attached() == self._attached

    def cancel(self, msg: Any = None) -> bool:
        self.marked = True
        self._on_cancel(self)
        return super().cancel(msg)

    def set_name(self, value: object) -> None:
        self.marked = True
        super().set_name(value)

    def add_done_callback(self, callback: Callable[[Any], object], /, **options: Any) -> None:
        self.marked = True
        super().add_done_callback(callback, **options)
