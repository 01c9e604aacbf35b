"""Life-cycle events as log lines. A storm of them becomes a count."""

import logging
from collections import Counter

from regrow.actors.clock import Cancellable, Clock
from regrow.actors.events import EVENT_KINDS, ActorEvent, EventKind, Events
from regrow.actors.log import logger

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
    def __init__(self, events: Events, clock: Clock) -> None:
        self._clock = clock
        self._stdlib = logging.getLogger("regrow.actors")
        self._seen: Counter[tuple[str, str | None, str]] = Counter()
        self._left_out: Counter[str] = Counter()
        self._logged = 0
        self._window_end = 0.0
        self._timer: Cancellable | None = None
        routine = self._stdlib.isEnabledFor(logging.DEBUG)
        kinds = [kind for kind in EVENT_KINDS if _LEVELS.get(kind, 0) > (0 if routine else 10)]
        self._subscription = events.subscribe(self._report, kinds)

    def _report(self, event: ActorEvent) -> None:
        level = _LEVELS[event.kind]
        if not self._stdlib.isEnabledFor(level) or (
            level > logging.DEBUG and self._is_storm(event)
        ):
            return
        fields = {"message": event.message, "reason": event.reason}
        logger("regrow.actors", actor=event.path, **event.labels).log(
            level,
            event.kind.replace("_", " "),
            exc_info=event.error if level >= logging.ERROR else None,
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
        self._subscription.cancel()
        self._summarize()
