"""Interrupting a workflow's body that runs in no actor's turn of its own.

That is so in a dry run, and while its `finally` blocks run as its run is evicted.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from regrow.actors.interrupt import Interrupt
from regrow.runtime.watchdog.clocks import Reading, ThreadClock, own_time
from regrow.runtime.watchdog.trap import Trap, debugger_attached, enrol
from regrow.workflows.replay.loop import Stretch, stretches

_PERIOD = 0.02
_LONGEST_GAP = 0.5  # between two looks; after a longer one the whole process has stood still


class BodyWatch:
    """Make it on the thread to be watched, and have another call `look` many times a second."""

    def __init__(self, clock: ThreadClock) -> None:
        self._thread = threading.get_ident()
        self._clock = clock
        self._stretch: Stretch | None = None
        self._trap: Trap | None = None
        self._held = 0.0
        self._reading: Reading

    def look(self) -> bool:
        """Whether a body is running."""
        stretch = stretches.get(self._thread)
        if stretch is not self._stretch:
            self.release()
        if stretch is None:
            return False
        reading = self._clock.read()
        if self._stretch is not None:
            self._held += min(own_time(self._reading, reading, 0.0), _LONGEST_GAP)
        self._stretch, self._reading = stretch, reading
        if self._held > stretch.seconds:
            self._trap = self._trap or Trap(self._thread, lambda: self._claim(stretch))
            self._trap.arm()
        return True

    def _claim(self, stretch: Stretch) -> Interrupt | None:
        running = stretches.get(self._thread) is stretch
        return Interrupt(stretch.loop.overran()) if running else None

    def release(self) -> None:
        if self._trap is not None:
            self._trap.disarm()
        self._stretch, self._trap, self._held = None, None, 0.0


@contextmanager
def bodies_watched() -> Iterator[None]:
    """For where there is no watchdog."""
    enrol()
    clock, stopping = ThreadClock(), threading.Event()
    watch = BodyWatch(clock)

    def keep_watch() -> None:
        while not stopping.wait(_PERIOD):
            if debugger_attached():
                watch.release()
            else:
                watch.look()
        watch.release()
        clock.close()

    thread = threading.Thread(target=keep_watch, name="regrow-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
