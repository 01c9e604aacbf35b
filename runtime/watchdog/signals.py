"""Breaking into a blocking call, such as `time.sleep`, which only a signal to the main thread can.

SIGURG is the signal: nothing depends on it, and by default it is ignored. A handler of the host's
still gets every SIGURG that is not ours.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_visits: list[Callable[[FrameType], None]] = []
_users = 0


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


def installed() -> bool:
    return isinstance(signal.getsignal(signal.SIGURG), _Handler)


def acquire() -> None:
    global _users
    _users += 1
    install()


def install() -> None:
    previous = signal.getsignal(signal.SIGURG)
    # `None` is a handler set from C, which could be neither called nor put back.
    if _users and previous is not None and not isinstance(previous, _Handler):
        signal.signal(signal.SIGURG, _Handler(previous))


def release() -> None:
    global _users
    _users -= 1
    if not _users and isinstance(handler := signal.getsignal(signal.SIGURG), _Handler):
        _visits.clear()
        signal.signal(signal.SIGURG, handler.previous)


def visit(thread: int, visitor: Callable[[FrameType], None]) -> None:
    """Have the main thread call `visitor` with its frame. What that raises is raised there."""
    if installed() and visitor not in _visits:
        _visits.append(visitor)
        signal.pthread_kill(thread, signal.SIGURG)
