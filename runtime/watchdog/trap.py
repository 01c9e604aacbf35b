"""Raising an exception in a running thread, at a safe point and only while it is still deserved.

`PyThreadState_SetAsyncExc` lands wherever the thread happens to be by then, which may be inside
`logging` or in the next job. A trap instead has the thread itself run a check at each line, so the
decision and the raise are one step. Nothing is traced until a trap is armed.
"""

import gc
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from regrow.actors.interrupt import Interrupt
from regrow.runtime.watchdog.safety import (
    Afterwards,
    at_landing,
    debugging,
    is_line,
    is_machinery,
    may_unwind,
    trace_silent_loops,
)

# Seconds after which a trap that has met no loop settles for a function's entry.
_ENTRIES_AFTER = 0.03
_RESPITE = 0.05  # for `finally` blocks to run in, before the next interrupt


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def top_frame(thread: int) -> FrameType | None:
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames().get(thread)
    gc.disable()  # Python 3.11 may collect in there, under a lock that a finalizer can need
    try:
        return sys._current_frames().get(thread)
    finally:
        gc.enable()


class Trap:
    """Interrupts one thread. `claim` runs there, and returns what to raise or `None` for not now.

    Call `arm` every few milliseconds until the code has ended, and then `disarm`. An
    `eager` trap does not hold out for a loop, so it lands at the same place every time.
    """

    def __init__(
        self, thread: int, claim: Callable[[], Interrupt | None], eager: bool = False
    ) -> None:
        self.thread = thread
        self.live = True
        self._claim = claim
        self._eager = eager
        self._since = time.monotonic()

    def arm(self, frame: FrameType | None = None) -> None:
        if time.monotonic() < self._since:
            return
        frame = frame or top_frame(self.thread)
        if self.live and frame is not None and not debugging(frame):
            _hooks.arm(self, frame)

    def disarm(self) -> None:
        self.live = False
        _hooks.disarm(self)

    def at_line(self, frame: FrameType) -> Interrupt | None:
        return self.in_call(frame) if at_landing(frame, self._eager or self.overdue()) else None

    def overdue(self) -> bool:
        return time.monotonic() - self._since > _ENTRIES_AFTER

    def in_call(self, frame: FrameType) -> Interrupt | None:
        if not self.live or time.monotonic() < self._since or not may_unwind(frame):
            return None
        interrupt = self._claim()
        if interrupt is not None and not self._eager:
            self._since = time.monotonic() + _RESPITE
        return interrupt


if sys.version_info >= (3, 12):

    class _Hooks:
        """Watches the code on the thread's stack through `sys.monitoring`."""

        def __init__(self) -> None:
            self._lock = threading.RLock()
            self._traps: dict[Trap, set[CodeType]] = {}
            self._tool: int | None = None

        def arm(self, trap: Trap, top: FrameType) -> None:
            monitoring, each = sys.monitoring, sys.monitoring.events.INSTRUCTION
            with self._lock:
                if not trap.live:
                    return
                if self._tool is None:
                    free = [tool for tool in (4, 3, 5, 2) if monitoring.get_tool(tool) is None]
                    if not free:
                        return
                    self._tool = free[0]
                    monitoring.use_tool_id(self._tool, "regrow")
                    monitoring.register_callback(self._tool, each, self._event)
                codes = self._traps.setdefault(trap, set())
                for frame in frames(top):
                    if not is_machinery(frame):
                        codes.add(frame.f_code)
                        monitoring.set_local_events(self._tool, frame.f_code, each)

        def disarm(self, trap: Trap) -> None:
            with self._lock:
                codes = self._traps.pop(trap, set())
                if self._tool is None:
                    return
                for code in codes.difference(*self._traps.values()):
                    sys.monitoring.set_local_events(self._tool, code, 0)
                if not self._traps:
                    sys.monitoring.free_tool_id(self._tool)
                    self._tool = None

        def _event(self, code: CodeType, *where: int) -> None:
            thread = threading.get_ident()
            for trap in list(self._traps):
                if trap.thread == thread and (interrupt := trap.at_line(sys._getframe(1))):
                    self.disarm(trap)
                    raise interrupt

else:

    class _Hooks:
        """Python 3.11 lets only a thread itself call `sys.settrace`.

        So another thread gives it a hook through the C API, which lasts for one event and makes
        that call.
        """

        def __init__(self) -> None:
            self._waiting: dict[int, Trap] = {}
            self._api: Any = None

        def arm(self, trap: Trap, top: FrameType) -> None:
            if trap.thread == threading.get_ident():
                _Tracer.install(trap, top, sys.gettrace())
            else:
                self._waiting[trap.thread] = trap
                trace_silent_loops(top)
                self._enter(trap.thread)

        def disarm(self, trap: Trap) -> None:
            if self._waiting.get(trap.thread) is trap:
                self._waiting.pop(trap.thread, None)
            tracer = getattr(sys.gettrace(), "__self__", None)
            if isinstance(tracer, _Tracer) and tracer.trap is trap:
                tracer.remove()

        def _enter(self, thread: int) -> None:
            import ctypes

            pointer = ctypes.c_void_p
            if self._api is None:
                hook = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.c_int, pointer)
                setter = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, hook, ctypes.py_object)
                self._api = setter(("_PyEval_SetTrace", ctypes.pythonapi)), hook(self._entered)
            set_trace, entered = self._api
            state = _states.get(thread)
            if state is not None:
                # Passing the present tracer as the argument keeps it where `gettrace` finds it.
                set_trace(state.address, entered, state.tracer())

        def _entered(self, *event: object) -> int:
            previous = sys.gettrace()
            sys.settrace(previous)
            trap = self._waiting.pop(threading.get_ident(), None)
            if trap is not None and trap.live:
                _Tracer.install(trap, sys._getframe(1), previous)
            return 0

    class _Tracer:
        """Stands in for the thread's trace function, such as coverage's, until the trap is done."""

        def __init__(self, trap: Trap, previous: Any) -> None:
            self.trap = trap
            self._previous = previous
            self._replaced: list[tuple[FrameType, Any]] = []

        @classmethod
        def install(cls, trap: Trap, top: FrameType, previous: Any) -> None:
            tracer = getattr(previous, "__self__", None)
            if not isinstance(tracer, cls):
                tracer = cls(trap, previous)
            tracer.trap = trap
            for frame in frames(top):
                if not is_machinery(frame) and frame.f_trace != tracer.event:
                    tracer._replaced.append((frame, frame.f_trace))
                    frame.f_trace = tracer.event
                    trace_silent_loops(frame)
            sys.settrace(tracer.event)

        def remove(self) -> None:
            while self._replaced:
                frame, tracer = self._replaced.pop()
                frame.f_trace = tracer
            if sys.gettrace() in (None, self.event):
                sys.settrace(self._previous)

        def event(self, frame: FrameType, event: str, arg: object) -> Any:
            if not self.trap.live:
                self.remove()
            elif event == "call":
                trace_silent_loops(frame)
                return None if is_machinery(frame) else self.event
            elif is_line(frame, event) and (interrupt := self.trap.at_line(frame)):
                frame.f_trace = Afterwards(self.remove)
                raise interrupt
            return None


class _State:
    """The address of a thread's `PyThreadState`, which is valid for as long as the thread lives."""

    def __init__(self) -> None:
        import ctypes

        self.address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
        # `c_traceobj` follows three pointers, seven ints and four pointers. The layout of 3.11 is
        # final, and this is used on no other version.
        offset = struct.calcsize("3P7i4P")
        self._tracer = ctypes.py_object.from_address(self.address + offset)

    def tracer(self) -> object:
        try:
            return self._tracer.value
        except ValueError:  # NULL
            return None


class _Enrolment:
    """Kept in thread-local storage, so that a thread's entry goes when the thread does."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._states = _states
        _states[self._thread] = _State()

    def __del__(self) -> None:
        self._states.pop(self._thread, None)


def enrol() -> None:
    """Let other threads set traps in this one."""
    if sys.version_info < (3, 12) and not hasattr(_local, "enrolment"):
        _local.enrolment = _Enrolment()


_states: dict[int, _State] = {}
_local = threading.local()
_hooks = _Hooks()
