"""Topics in memory: each event is a `tell` to the actors that listen now."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from regrow.actors.actor import message_name
from regrow.actors.calls import checked_name
from regrow.actors.errors import ActorStopped, MailboxFull
from regrow.actors.log import LET_THROUGH, safely
from regrow.actors.topics.catalog import annotation_of
from regrow.actors.topics.topic import Topic, check_topic
from regrow.storage.errors import DefinitionError, EncodingError

if TYPE_CHECKING:
    from regrow.actors.context import Context
    from regrow.actors.system import System


class Listener:
    """A `ctx.subscribe`. It lapses with the instance that made it.

    Until the next instance runs, or the actor ends, what it would have heard becomes dead letters.
    """

    def __init__(
        self,
        ctx: "Context[Any]",
        topic: Topic[Any],
        message: Any,
        where: Callable[[Any], bool] | None,
    ) -> None:
        check_topic(topic, "ctx.subscribe()", durable=False)
        if where is not None and (not callable(where) or inspect.iscoroutinefunction(where)):
            raise DefinitionError("`where` must be a plain function that is given the event.")
        self._name = message_name(message, ctx._cell.receiver())
        owner = f"The message {self._name}"
        self._types = topic._catalog.select(annotation_of(message, 1, owner), message, owner)
        checked_name(message, ctx._cell.receiver(), (None,), {})
        self._lapsed = False
        self._ctx, self._me, self._message, self._where = ctx, ctx.me, message, where
        self._owned = ctx._own()
        self._peers = ctx._cell.system.listeners.setdefault(topic.name, {})
        self._peers[self] = self._owned.listeners[self] = None
        for earlier in ctx._cell.lapsed:
            if earlier._peers is self._peers and earlier._name == self._name:
                earlier.cancel()

    def lapse(self) -> None:
        del self._owned.listeners[self]
        self._lapsed = True
        self._ctx._cell.lapsed += (self,)

    def cancel(self) -> None:
        self._peers.pop(self, None)
        self._owned.listeners.pop(self, None)
        if self._lapsed:
            cell = self._ctx._cell
            cell.lapsed = tuple(each for each in cell.lapsed if each is not self)

    def hear(self, type: str, payload: object) -> None:
        """No subscriber's trouble reaches the publisher: the event becomes its dead letter."""
        if self._types is not None and type not in self._types:
            return
        cell = self._ctx._cell
        try:
            if self._where is not None and not self._where(payload):
                return
            if not self._lapsed:
                return self._me.tell(self._message, payload)
            reason = f"{cell.path} was stopping, or waiting to be restarted."
        except LET_THROUGH:
            raise
        except (ActorStopped, MailboxFull, EncodingError) as error:
            reason = safely(str, error)
        except BaseException as error:
            reason = f"Its `where` failed: {safely(repr, error)}"
        cell.system.events.dead_letter(cell.path, self._name, (payload,), None, reason)


def broadcast(system: "System", topic: str, type: str, payload: object) -> None:
    for listener in list(system.listeners.get(topic, ())):
        listener.hear(type, payload)
