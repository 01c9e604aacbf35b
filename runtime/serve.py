"""Runs a program as a whole process: the one place where regrow takes over signals."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import TypeVar

_T = TypeVar("_T")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def serve(main: Callable[[], Awaitable[_T]]) -> _T:
    """Run `main()` on uvloop, and return its result.

    SIGINT or SIGTERM cancels `main`, so that its runtime closes cleanly, and the process then exits
    with status 0. A second signal ends the process at once, which loses nothing confirmed.
    """
    if not callable(main):
        getattr(main, "close", bool)()
        raise TypeError("serve takes a function: serve(main), not serve(main()).")
    signalled = False

    async def run() -> _T:
        return await main()

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal signalled
        if signalled:
            os._exit(128 + number)
        signalled = True
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)

    previous = {}
    try:
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            loop = runner.get_loop()
            task = loop.create_task(run())
            if threading.current_thread() is threading.main_thread():
                previous = {number: signal.signal(number, on_signal) for number in _SIGNALS}
            return loop.run_until_complete(task)
    except asyncio.CancelledError:
        if not signalled:
            raise
        raise SystemExit(0) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
