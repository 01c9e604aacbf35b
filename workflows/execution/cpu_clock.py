"""Measures the processor time of steps that run on the event loop."""

import types
from collections.abc import Generator
from time import perf_counter, thread_time
from typing import Any

from regrow.workflows.execution.isolation import Usage

_BRIEF = 0.0001  # seconds; a shorter stretch is taken to have had the processor throughout
_FRESH = 0.0002  # for so long, one reading of the thread's clock serves as the start of stretches


class CpuClock:
    """Reading a thread's clock is a system call, which would cost a short step more than its work.

    A stretch is given no less than it used, and no more than it lasted. One that was blocked for a
    while may be given up to `_FRESH` too much.
    """

    __slots__ = ("_reading", "_stale")

    def __init__(self) -> None:
        self._reading = self._stale = 0.0

    @types.coroutine
    def timed(self, handler: Any, usage: Usage) -> Generator[Any, Any, Any]:
        """Await `handler`, and add up the processor time of its own stretches."""
        resume, value = handler.send, None
        while True:
            if (began := perf_counter()) > self._stale:
                self._reading, self._stale = thread_time(), began + _FRESH
            try:
                waiting = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                if (spent := perf_counter() - began) > _BRIEF:
                    spent = min(spent, thread_time() - self._reading)
                usage.cpu = (usage.cpu or 0.0) + spent
            try:
                resume, value = handler.send, (yield waiting)
            except GeneratorExit:
                handler.close()
                raise
            except BaseException as error:
                resume, value = handler.throw, error
