"""Whether somebody is debugging. A debugger that only listens, or has let go, does not count."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from regrow.actors.interrupt import package
from regrow.runtime.watchdog.compat import top_frames

_LIKE_PDB = frozenset({"bdb", "pdb", "ipdb", "pudb"})
PACKAGES = _LIKE_PDB | {"debugpy", "pydevd", "_pydevd_bundle", "_pydevd_sys_monitoring"}
# These stay at the bottom of the stack for as long as a program runs under `python -m pdb`.
_LAUNCHERS = frozenset({"main", "run", "_run", "runcall", "runscript", "_runscript"})


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def will_stop(tracer: object) -> bool:
    """Whether `tracer` is that of a pdb which is stepping, or has breakpoints."""
    owner: Any = getattr(tracer, "__self__", None)
    if getattr(sys.modules.get("bdb"), "Bdb", None) not in type(owner).__mro__:
        return False
    # `continue` leaves its tracer on the outermost frame.
    stepping = getattr(owner, "stoplineno", -1) != -1
    return not getattr(owner, "quitting", False) and (stepping or bool(owner.breaks))


def has_client() -> bool:
    """Whether a debugger is attached that serves the whole process, as an editor's does."""
    pydevd = getattr(sys.modules.get("pydevd"), "get_global_debugger", lambda: None)()
    if pydevd is not None and getattr(pydevd, "is_attached", lambda: True)():
        return True
    if sys.version_info >= (3, 12):
        return sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID) not in (None, "pydevd")
    return False


def debugging(top: FrameType | None) -> bool:
    """Whether a debugger is attached to the thread whose innermost frame is `top`."""
    if has_client():
        return True
    return "bdb" in sys.modules and any(
        will_stop(frame.f_trace)
        or (package(frame) in _LIKE_PDB and frame.f_code.co_name not in _LAUNCHERS)
        for frame in frames(top)
    )


def debugging_any(threads: list[int]) -> bool:
    if "bdb" not in sys.modules:
        return has_client()
    tops = top_frames()
    return any(debugging(tops.get(thread)) for thread in threads)


def settrace(tracer: Any) -> None:
    """`sys.settrace` itself. pydevd puts in its place a function that warns or raises.

    The caller must keep `tracer` alive. As a call begins, Python 3.11 borrows the tracer, may run
    the collector, and then calls it. A traced finalizer can have replaced it by then.
    """
    holder = getattr(sys.modules.get("pydevd_tracing"), "TracingFunctionHolder", None)
    (getattr(holder, "_original_tracing", None) or sys.settrace)(tracer)
