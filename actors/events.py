"""The one stream of life-cycle events, which logs, metrics, alerts and users subscribe to."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

from regrow.actors.clock import Cancellable, Clock
from regrow.actors.log import contained

KEPT_DEAD_LETTERS = 1_000

EventKind: TypeAlias = Literal[
    "started",
    "crashed",
    "restarted",
    "stopped",
    "gave_up",
    "budget_exceeded",
    "abandoned",
    "dead_letter",
]
EVENT_KINDS: tuple[EventKind, ...] = get_args(EventKind)
CallArguments: TypeAlias = tuple[tuple[Any, ...], Mapping[str, Any] | None]  # args and kwargs
NO_ARGUMENTS: CallArguments = (), None


@dataclass(frozen=True, slots=True)
class ActorEvent:
    """Something that happened to the actor or supervisor at `path`.

    A `budget_exceeded` is followed by its `crashed`. `stopped` means ended for good. `args` and
    `kwargs` are those of the message that crashed an actor in memory, or that is a dead letter.
    """

    kind: EventKind
    path: str
    time: datetime
    message: str | None = None  # the name of the message or hook concerned
    error: BaseException | None = None
    reason: str | None = None  # of a dead letter
    labels: Mapping[str, object] = field(default_factory=dict)  # such as a step's `run`
    args: tuple[object, ...] = field(default=(), kw_only=True, compare=False)
    kwargs: Mapping[str, object] = field(default_factory=dict, kw_only=True, compare=False)


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A message that was accepted and could not be handled. Only a stored one has an `id`."""

    path: str
    message: str
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    reason: str
    time: datetime
    id: str | None = None


@dataclass(slots=True)
class Occurrence:
    """An event as the log and the inspector get it. It is cheaper than an `ActorEvent`."""

    kind: EventKind
    path: str
    wall: float
    message: str | None
    error: BaseException | None
    reason: str | None
    labels: Mapping[str, object]


EventCallback: TypeAlias = Callable[[ActorEvent], object]


class Events:
    """Subscribers are called in the middle of regrow's own work, so they only take note."""

    def __init__(self) -> None:
        self.clock: Clock | None = None
        self.dead_letters: deque[DeadLetter] = deque(maxlen=KEPT_DEAD_LETTERS)
        self.routine = False  # someone wants starts and stops, which are too many to make unasked
        self._subscribers: dict[_Registration, None] = {}
        self._by_kind: dict[EventKind, list[_Registration]] = {kind: [] for kind in EVENT_KINDS}

    def subscribe(
        self, call: EventCallback, kinds: Iterable[EventKind] = EVENT_KINDS, *, later: bool = False
    ) -> Cancellable:
        """One that is called `later`, from the event loop, may do as it likes."""
        return self._add(_Registration(self, call, frozenset(kinds), later=later))

    def observe(
        self, call: Callable[[Occurrence], object], kinds: Iterable[EventKind]
    ) -> Cancellable:
        """As `subscribe`, for those whom every runtime has."""
        return self._add(_Registration(self, call, frozenset(kinds), observes=True))

    def _add(self, subscription: "_Registration") -> Cancellable:
        self._replace({**self._subscribers, subscription: None})
        return subscription

    def _replace(self, subscribers: "dict[_Registration, None]") -> None:
        self._subscribers = subscribers
        self._by_kind = {
            kind: [each for each in subscribers if kind in each.kinds] for kind in EVENT_KINDS
        }
        self.routine = bool(self._by_kind["started"] or self._by_kind["stopped"])

    def now(self) -> datetime:
        assert self.clock is not None
        return datetime.fromtimestamp(self.clock.wall(), UTC)

    def emit(
        self,
        kind: EventKind,
        path: str,
        message: str | None,
        error: BaseException | None,
        reason: str | None,
        labels: Mapping[str, object],
        call: CallArguments,
    ) -> None:
        assert self.clock is not None
        occurrence = Occurrence(kind, path, self.clock.wall(), message, error, reason, labels)
        event = None
        for subscription in self._by_kind[kind]:
            if subscription.observes:
                subscription.deliver(occurrence)
                continue
            event = event or _event_of(occurrence, call)
            if subscription.later:
                self.clock.call_soon(partial(subscription.deliver, event))
            else:
                subscription.deliver(event)

    def dead_letter(
        self,
        path: str,
        message: str,
        args: tuple[object, ...],
        kwargs: Mapping[str, object] | None,
        reason: str,
        id: str | None = None,
    ) -> None:
        letter = DeadLetter(path, message, args, kwargs or {}, reason, self.now(), id)
        self.dead_letters.append(letter)
        self.emit("dead_letter", path, message, None, reason, {}, (args, kwargs))


def _event_of(occurrence: Occurrence, call: CallArguments) -> ActorEvent:
    return ActorEvent(
        occurrence.kind,
        occurrence.path,
        datetime.fromtimestamp(occurrence.wall, UTC),
        occurrence.message,
        occurrence.error,
        occurrence.reason,
        occurrence.labels or {},
        args=tuple(call[0]),
        kwargs=call[1] or {},
    )


@dataclass(eq=False, slots=True)
class _Registration:
    events: Events
    call: Callable[[Any], object]
    kinds: frozenset[EventKind]
    later: bool = False
    observes: bool = False  # it takes an `Occurrence`

    def deliver(self, event: ActorEvent | Occurrence) -> None:
        if self in self.events._subscribers:
            try:
                self.call(event)
            except BaseException:
                with contained("an event subscriber failed", event_kind=event.kind):
                    raise

    def cancel(self) -> None:
        self.events._replace({each: None for each in self.events._subscribers if each is not self})
