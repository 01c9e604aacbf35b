"""Topics in memory: each event is a `tell` to the actors that listen now."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from regrow.actors.actor import message_name
from regrow.actors.errors import ActorStopped, MailboxFull
from regrow.actors.topics.catalog import annotation_of
from regrow.actors.topics.topic import Topic, check_topic
from regrow.storage.errors import EncodingError

if TYPE_CHECKING:
    from regrow.actors.context import Context
    from regrow.actors.system import System


class Listener:
    """A `ctx.subscribe`. Like a timer, it ends with the instance that made it."""

    def __init__(
        self,
        ctx: "Context[Any]",
        topic: Topic[Any],
        message: Any,
        where: Callable[[Any], bool] | None,
    ) -> None:
        check_topic(topic, "ctx.subscribe()", durable=False)
        self._name = message_name(message, ctx._cell.receiver())
        owner = f"The message {self._name}"
        self._types = topic._catalog.select(annotation_of(message, 1, owner), message, owner)
        self._ctx, self._me, self._message, self._where = ctx, ctx.me, message, where
        self._owned = ctx._own()
        self._peers = ctx._cell.system.listeners.setdefault(topic.name, {})
        self._peers[self] = self._owned.timers[self] = None

    def cancel(self) -> None:
        self._peers.pop(self, None)
        self._owned.timers.pop(self, None)

    def hear(self, type: str, payload: object) -> None:
        """No subscriber's trouble reaches the publisher: the event becomes its dead letter."""
        if self._types is not None and type not in self._types:
            return
        try:
            if self._where is None or self._where(payload):
                self._me.tell(self._message, payload)
        except Exception as error:
            refused = isinstance(error, ActorStopped | MailboxFull | EncodingError)
            reason = str(error) if refused else f"Its `where` failed: {error!r}"
            cell = self._ctx._cell
            cell.system.events.bury(cell.path, self._name, (payload,), None, reason)


def broadcast(system: "System", topic: str, type: str, payload: object) -> None:
    for listener in list(system.listeners.get(topic, ())):
        listener.hear(type, payload)
