"""Life-cycle events as log lines. A storm of them becomes a count."""

import asyncio
import logging
from collections import Counter

from regrow.actors.clock import Cancellable
from regrow.actors.events import EVENT_KINDS, ActorEvent, EventKind
from regrow.actors.log import logger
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
        self._subscription = system.events.subscribe(self._report, kinds)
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

    def _report(self, event: ActorEvent) -> None:
        if self._sentinel and self._sentinel.cancelling() and not self._system.closing:
            return
        level = _LEVELS[event.kind]
        traced = level >= logging.ERROR
        if event.kind == "crashed" and "run" in event.labels:
            level = logging.WARNING  # it may be tried again, and if not, its run reports the error
        if not self._stdlib.isEnabledFor(level) or (
            level > logging.DEBUG and self._is_storm(event)
        ):
            return
        fields = {"message": event.message, "reason": event.reason}
        logger("regrow.actors", actor=event.path, **event.labels).log(
            level,
            event.kind.replace("_", " "),
            exc_info=event.error if traced else None,
            **{name: value for name, value in fields.items() if value is not None},
        )

    def _is_storm(self, event: ActorEvent) -> bool:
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
        if self._left_out:
            logger("regrow.actors").warning("more like these were not logged", **self._left_out)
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
