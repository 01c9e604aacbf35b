"""Life-cycle events as log lines. A storm of them becomes a count."""

import asyncio
import logging
from collections import Counter

from regrow.actors.clock import Cancellable
from regrow.actors.events import EVENT_KINDS, EventKind, Occurrence
from regrow.actors.log import write
from regrow.actors.system import System

WINDOW = 10.0
MOST_ALIKE = 5  # lines in a window for one kind of fault: the same message, the same class of error
MOST_IN_ALL = 50

_LEVELS: dict[EventKind, int] = {
    "started": logging.DEBUG,
    "stopped": logging.DEBUG,
    "restarted": logging.INFO,
    "dead_letter": logging.WARNING,
    "crashed": logging.ERROR,
    "gave_up": logging.ERROR,
    "abandoned": logging.ERROR,
}
_METHODS = {
    logging.DEBUG: "debug",
    logging.INFO: "info",
    logging.WARNING: "warning",
    logging.ERROR: "error",
}


class Reporter:
    def __init__(self, system: System) -> None:
        self._system = system
        self._clock = system.clock
        self._stdlib = logging.getLogger("regrow.actors")
        self._seen: Counter[tuple[str, str | None, str]] = Counter()
        self._left_out: Counter[str] = Counter()
        self._logged = 0
        self._window_end = 0.0
        self._timer: Cancellable | None = None
        routine = self._stdlib.isEnabledFor(logging.DEBUG)
        kinds = [kind for kind in EVENT_KINDS if _LEVELS.get(kind, 0) > (0 if routine else 10)]
        self._subscription = system.events.observe(self._report, kinds)
        self._opener = asyncio.current_task()
        self._sentinel: asyncio.Task[None] | None = None
        if self._opener is not None:
            self._opener.add_done_callback(self._watch_for_exit)

    def _watch_for_exit(self, _opener: object) -> None:
        """The runtime may never be closed. `asyncio.run` then cancels every Task, this one too,
        and the crashes which that causes are nobody's fault.
        """
        if not self._system.closing:
            self._sentinel = self._system.task(_wait_for_ever())

    def _report(self, event: Occurrence) -> None:
        if self._sentinel and self._sentinel.cancelling() and not self._system.closing:
            return
        level = _LEVELS[event.kind]
        if "run" in event.labels and event.kind == "crashed":
            level = logging.WARNING  # it may be tried again, and if not, its run reports the error
        if not self._stdlib.isEnabledFor(level) or (
            level > logging.DEBUG and self._is_storm(event)
        ):
            return
        fields = {"event": event.kind.replace("_", " "), "actor": event.path, **event.labels}
        if _LEVELS[event.kind] >= logging.ERROR:
            fields["exc_info"] = event.error
        if event.message is not None:
            fields["message"] = event.message
        if event.reason is not None:
            fields["reason"] = event.reason
        write(self._stdlib, _METHODS[level], fields)

    def _is_storm(self, event: Occurrence) -> bool:
        now = self._clock.monotonic()
        if now >= self._window_end:
            self._summarize()
            self._window_end = now + WINDOW
        alike = event.kind, event.message, type(event.error).__name__
        if self._seen[alike] < MOST_ALIKE and self._logged < MOST_IN_ALL:
            self._seen[alike] += 1
            self._logged += 1
            return False
        self._left_out[event.kind] += 1
        if self._timer is None:
            self._timer = self._clock.call_later(self._window_end - now, self._summarize)
        return True

    def _summarize(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._left_out and self._stdlib.isEnabledFor(logging.WARNING):
            fields = {"event": "more like these were not logged", **self._left_out}
            write(self._stdlib, "warning", fields)
        self._seen.clear()
        self._left_out.clear()
        self._logged, self._timer = 0, None

    def close(self) -> None:
        if self._opener is not None:
            self._opener.remove_done_callback(self._watch_for_exit)
        self._subscription.cancel()
        self._summarize()


async def _wait_for_ever() -> None:
    await asyncio.Event().wait()
