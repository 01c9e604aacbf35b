"""A handle on one topic, for use anywhere: outside, in an actor, in a step, or in a body.

It is abstract, so that plain actors can name it without knowing the store. See `bound.py`.
"""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from regrow.actors.topics.audience import Audience
from regrow.actors.topics.topic import Event, Start

_T = TypeVar("_T")


class TopicRef(ABC, Generic[_T]):
    """What `topic()` gives, on a runtime, a context or a flow. Making one touches nothing."""

    __slots__ = ()

    @abstractmethod
    async def publish(self, payload: _T, *, key: str | None = None) -> None:
        """Publish an event, and return once it is stored or, in memory, in the mailboxes.

        In a durable actor's handler, a subscription's handler or a workflow's body it commits with
        the caller, and so happens exactly once. In a step it is repeated if the step is.

        `key` says what the event is about. It becomes `Event.key`, and `ctx.subscribe` picks by it.
        """

    @abstractmethod
    def _audience(self) -> Audience:
        """Its live subscriptions in this runtime."""

    @abstractmethod
    async def read(self, *, after: int = 0, limit: int = 1_000) -> list[Event[_T]]:
        """A page of its events, oldest first, from beyond the position `after`."""

    @abstractmethod
    async def subscriptions(self) -> dict[str, int]:
        """How many events each subscription that the store knows has yet to read, by name."""

    @abstractmethod
    async def drain(self) -> None:
        """Wait until each subscription that the store knows has handled all that is published now.

        One that no process runs keeps this waiting.
        """

    @abstractmethod
    async def seek(self, subscription: str, start: Start) -> None:
        """Have a subscription go on from `"beginning"`, `"end"`, an event's position or a time.

        Going back handles events again, effects and all. If no process runs the subscription, the
        command waits in the store.
        """

    @abstractmethod
    async def unsubscribe(self, subscription: str) -> None:
        """Forget the position of a subscription that no longer runs, so that it holds no events."""
