"""Breaking into a blocking call, such as `time.sleep`, which only a signal to the main thread can.

SIGURG is the signal: nothing depends on it, and by default it is ignored. A handler of the host's
still gets every SIGURG that is not ours. One that was set from C could not be called, so it is left
in place, and no signal is sent.
"""

import logging
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from regrow.runtime.watchdog.compat import signal_handler_address

_log = logging.getLogger("regrow.actors")
# A signal that comes just before a call blocks is not handled until that call returns.
_RESEND_AFTER = 0.05
_visits: dict[Callable[[FrameType], None], float] = {}  # when to signal again
_users = 0
_python_handler: int | None = (
    None  # the address of the C function behind every handler set from Python
)


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _visits and callable(self.previous):
            self.previous(number, frame)
        while _visits and frame is not None:
            _visits.popitem()[0](frame)


def available() -> bool:
    return hasattr(signal, "SIGURG") and threading.current_thread() is threading.main_thread()


def _set_from_c() -> bool:
    address = signal_handler_address(signal.SIGURG)
    if address in (signal.SIG_DFL, signal.SIG_IGN):
        return False
    if _python_handler is None:
        return not callable(signal.getsignal(signal.SIGURG))
    return address != _python_handler


def installed() -> bool:
    ours = isinstance(signal.getsignal(signal.SIGURG), _Handler)
    return ours and signal_handler_address(signal.SIGURG) == _python_handler


def acquire() -> None:
    global _users
    _users += 1
    install()


def install() -> None:
    global _python_handler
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
    _python_handler = signal_handler_address(signal.SIGURG)


def release() -> None:
    global _users
    _users -= 1
    if not _users and isinstance(handler := signal.getsignal(signal.SIGURG), _Handler):
        _visits.clear()
        if installed():
            signal.signal(signal.SIGURG, handler.previous)


def visit(thread: int, visitor: Callable[[FrameType], None]) -> None:
    """Have the main thread call `visitor` with its frame. What that raises is raised there."""
    if installed() and (now := time.monotonic()) >= _visits.get(visitor, now):
        _visits[visitor] = now + _RESEND_AFTER
        signal.pthread_kill(thread, signal.SIGURG)
