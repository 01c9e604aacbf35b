"""Line fuel: a budget in Python lines, which comes out the same however loaded the machine is.

Lines of regrow, asyncio, logging and imports are free, and so is whatever they call, since their
number depends on timing and on what ran before.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from regrow.actors.interrupt import Interrupt
from regrow.runtime.watchdog.safety import (
    ASYNC,
    ENTRY,
    Afterwards,
    at_landing,
    is_debugger,
    is_line,
    is_machinery,
    trace_silent_loops,
)
from regrow.runtime.watchdog.trap import Trap


class Fuel:
    """Counts the lines that this thread runs inside `with`, which may be entered many times.

    Past `limit` it calls `on_empty` and raises `Interrupt`, at every loop and call from then on.
    """

    __slots__ = ("limit", "used", "_on_empty", "_previous", "_active", "_tracer", "_trap")

    def __init__(self, limit: int, on_empty: Callable[[], object] = lambda: None) -> None:
        self.limit = limit
        self.used = 0
        self._on_empty = on_empty
        self._previous: Any = None
        self._active = False
        self._tracer = self._line
        self._trap: Trap | None = None

    @property
    def empty(self) -> bool:
        return self.used > self.limit

    def __enter__(self) -> None:
        self._previous = previous = sys.gettrace()
        if previous is None or not is_debugger(previous):
            self._active = True
            sys.settrace(self._call)

    def __exit__(self, *exc_info: object) -> None:
        if self._active:
            self._active = False
            if self._trap is not None:
                self._trap.disarm()
                self._trap = None
            tracer = sys.gettrace()
            if tracer is None or not is_debugger(tracer):  # `breakpoint()` may have taken over
                sys.settrace(self._previous)

    def _call(self, frame: FrameType, event: str, arg: object) -> Any:
        if not self._active:  # a trap that stood in for this has put it back too late
            sys.settrace(self._previous)
            return None
        if is_machinery(frame):
            return None
        trace_silent_loops(frame)
        caller = frame.f_back
        if caller is None or frame.f_code.co_flags & ASYNC:
            return self._tracer
        return self._tracer if caller.f_trace is self._tracer or caller.f_code is ENTRY else None

    def _line(self, frame: FrameType, event: str, arg: object) -> None:
        if (event == "line" or is_line(frame, event)) and self._active:
            self.used += 1
            if self.used > self.limit:
                self._stop(frame)

    def _stop(self, frame: FrameType) -> None:
        if sys.version_info >= (3, 12):
            # There, an error raised for a loop on one line can skip the enclosing `with`'s exit.
            self._trap = self._trap or Trap(threading.get_ident(), self._claim, eager=True)
            self._trap.arm(frame)
        elif at_landing(frame, entries=True):
            frame.f_trace = Afterwards(lambda: self._resume(frame))
            raise self._claim()

    def _claim(self) -> Interrupt:
        self._on_empty()
        return Interrupt(f"out of fuel after {self.limit:,} lines")

    def _resume(self, frame: FrameType) -> None:
        frame.f_trace = self._tracer
        sys.settrace(self._call)
