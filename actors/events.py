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


EventCallback: TypeAlias = Callable[[ActorEvent], object]


class Events:
    """Subscribers are called in the middle of regrow's own work, so they only take note."""

    def __init__(self) -> None:
        self.clock: Clock | None = None
        self.dead_letters: deque[DeadLetter] = deque(maxlen=KEPT_DEAD_LETTERS)
        self.routine = False  # someone wants starts and stops, which are too many to make unasked
        self._subscribers: dict[_Registration, None] = {}

    def subscribe(
        self, call: EventCallback, kinds: Iterable[EventKind] = EVENT_KINDS, *, later: bool = False
    ) -> Cancellable:
        """One that is called `later`, from the event loop, may do as it likes."""
        subscription = _Registration(self, call, frozenset(kinds), later)
        self._replace({**self._subscribers, subscription: None})
        return subscription

    def _replace(self, subscribers: "dict[_Registration, None]") -> None:
        self._subscribers = subscribers
        self.routine = any(each.kinds & {"started", "stopped"} for each in subscribers)

    def now(self) -> datetime:
        assert self.clock is not None
        return datetime.fromtimestamp(self.clock.wall(), UTC)

    def emit(
        self,
        kind: EventKind,
        path: str,
        *,
        message: str | None = None,
        error: BaseException | None = None,
        reason: str | None = None,
        labels: Mapping[str, object] | None = None,
        call: CallArguments = NO_ARGUMENTS,
    ) -> None:
        event = None
        for subscription in self._subscribers:
            if kind in subscription.kinds:
                event = event or ActorEvent(
                    kind,
                    path,
                    self.now(),
                    message,
                    error,
                    reason,
                    labels or {},
                    args=tuple(call[0]),
                    kwargs=call[1] or {},
                )
                if subscription.later:
                    assert self.clock is not None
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
        self.emit("dead_letter", path, message=message, reason=reason, call=(args, kwargs))


@dataclass(eq=False, slots=True)
class _Registration:
    events: Events
    call: EventCallback
    kinds: frozenset[EventKind]
    later: bool

    def deliver(self, event: ActorEvent) -> None:
        if self in self.events._subscribers:
            with contained("an event subscriber failed", event_kind=event.kind):
                self.call(event)

    def cancel(self) -> None:
        self.events._replace({each: None for each in self.events._subscribers if each is not self})
