"""Breaking into a blocking call, such as `time.sleep`, which only a signal to the main thread can.

SIGURG is the signal: nothing depends on it, and by default it is ignored. A handler of the host's
still gets every SIGURG that is not ours. One that was set from C could not be called, so it is left
in place, and no signal is sent.
"""

import logging
import signal
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

_log = logging.getLogger("regrow.actors")
_visits: list[Callable[[FrameType], None]] = []
_users = 0
_pythons: int | None = None  # the address of the C function behind every handler set from Python


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _visits and callable(self.previous):
            self.previous(number, frame)
        while _visits and frame is not None:
            _visits.pop()(frame)


def available() -> bool:
    return hasattr(signal, "SIGURG") and threading.current_thread() is threading.main_thread()


@cache
def _getsig() -> Callable[[int], int | None]:
    import ctypes

    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


def _set_from_c() -> bool:
    """`signal.getsignal` knows only what Python itself has set, so ask the system."""
    address = _getsig()(signal.SIGURG) or 0
    if address in (signal.SIG_DFL, signal.SIG_IGN):
        return False
    if _pythons is None:
        return not callable(signal.getsignal(signal.SIGURG))
    return address != _pythons


def installed() -> bool:
    ours = isinstance(signal.getsignal(signal.SIGURG), _Handler)
    return ours and _getsig()(signal.SIGURG) == _pythons


def acquire() -> None:
    global _users
    _users += 1
    install()


def install() -> None:
    global _pythons
    if not _users or installed():
        return
    previous = signal.getsignal(signal.SIGURG)
    if previous is None or _set_from_c():
        _log.warning(
            "SIGURG has a handler that was set from C, so a budget cannot interrupt a blocking"
            " call on the event loop. Move such calls to a thread or a process."
        )
        return
    signal.signal(signal.SIGURG, previous if isinstance(previous, _Handler) else _Handler(previous))
    _pythons = _getsig()(signal.SIGURG)


def release() -> None:
    global _users
    _users -= 1
    if not _users and isinstance(handler := signal.getsignal(signal.SIGURG), _Handler):
        _visits.clear()
        if installed():
            signal.signal(signal.SIGURG, handler.previous)


def visit(thread: int, visitor: Callable[[FrameType], None]) -> None:
    """Have the main thread call `visitor` with its frame. What that raises is raised there."""
    if installed() and visitor not in _visits:
        _visits.append(visitor)
        signal.pthread_kill(thread, signal.SIGURG)
