"""What the watchdog uses of CPython and asyncio that they do not make public.

`tests/budgets/test_compat.py` has a test for each assumption. What regrow assumes of bytecode is in
`landings.py`.
"""

import asyncio
import gc
import inspect
import struct
import sys
from collections.abc import Callable
from contextvars import Context
from functools import cache
from types import FrameType
from typing import Any

# A free-threaded build locks a Task while it runs, even with the GIL on, and its methods wait.
_TASKS_ARE_LOCKED = "t" in getattr(sys, "abiflags", "")


def has_gil() -> bool:
    return getattr(sys, "_is_gil_enabled", lambda: True)()


def top_frames() -> dict[int, FrameType]:
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # Python 3.11 may collect in there, under a lock that a finalizer can need
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def coroutine_of(task: asyncio.Task[Any]) -> object:
    """From any thread, even while the task runs."""
    if not _TASKS_ARE_LOCKED:
        return task.get_coro()
    return next(filter(inspect.iscoroutine, gc.get_referents(task)), None)


def context_of(task: asyncio.Task[Any]) -> Context:
    """From any thread, even while the task runs."""
    if get_context := getattr(task, "get_context", None):
        found = [get_context()]
    else:  # Python 3.11 shows a task's context only to the garbage collector
        found = [getattr(task, "_context", None), *gc.get_referents(task)]
    return next((each for each in found if isinstance(each, Context)), Context())


def signal_handler_address(number: int) -> int:
    """`signal.getsignal` knows only what Python itself has set. This asks the system."""
    return _getsig()(number) or 0


@cache
def _getsig() -> Callable[[int], int | None]:
    import ctypes

    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class AfterTraceError:
    """Set as `f_trace` just before a trace function raises, to run `action` just after.

    Python answers such an exception by switching tracing off and then dropping `f_trace`, which
    makes this finalizer the first chance to switch it on again.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, frame: FrameType, event: str, arg: object) -> None:
        return None

    def __del__(self) -> None:
        self._action()


class TraceHook:
    """Python 3.11 only: lets any thread make `hook` the C trace function of the one that made this.

    It must not be used once that thread has ended. `hook` returns 0, and `sys.gettrace` still gives
    it the tracer that it displaced.
    """

    def __init__(self, hook: Callable[..., int]) -> None:
        import ctypes

        pointer = ctypes.c_void_p
        self._state = ctypes.PYFUNCTYPE(pointer)(("PyThreadState_Get", ctypes.pythonapi))()
        # `c_traceobj` follows three pointers, seven ints and four pointers. The layout of 3.11 is
        # final, and this is used on no other version.
        self._tracer = ctypes.py_object.from_address(self._state + struct.calcsize("3P7i4P"))
        self._set_trace, self._hook = _trace_functions(hook)

    def set(self) -> None:
        try:
            tracer = self._tracer.value
        except ValueError:  # NULL
            tracer = None
        self._set_trace(self._state, self._hook, tracer)


@cache  # which keeps the C callback alive while any thread may call it
def _trace_functions(hook: Callable[..., int]) -> tuple[Any, Any]:
    import ctypes

    pointer = ctypes.c_void_p
    callback = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.c_int, pointer)
    setter = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, callback, ctypes.py_object)
    return setter(("_PyEval_SetTrace", ctypes.pythonapi)), callback(hook)
