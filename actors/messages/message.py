"""A message, which is a plain tuple for speed, and how to read one."""

import asyncio
from typing import Any, TypeAlias

from regrow.actors.messages.receipts import InstanceReceipt, Receipt

# The name and not the function, so that the collector can stop tracking most of these tuples.
Message: TypeAlias = tuple[str, Any, Any, Receipt | None]  # name, args, kwargs or None, receipt

# In place of kwargs: args is the one argument itself. The collector takes two passes to let go of
# a tuple in a tuple, which was a third of the cost of a message in a long queue.
ALONE = object()


def name_of(message: Message) -> str:
    return message[0]


def receipt_of(message: Message) -> Receipt | None:
    return message[3]


def is_notice(message: Message) -> bool:
    return isinstance(message[3], InstanceReceipt)


def arguments_of(message: Message) -> tuple[tuple[Any, ...], dict[str, Any]]:
    _, args, kwargs, _ = message
    return ((args,), {}) if kwargs is ALONE else (args, kwargs or {})


def reply_of(message: Message) -> asyncio.Future[Any] | None:
    """The Future of the asker, which a durable actor's receipt wraps."""
    future = getattr(message[3], "future", message[3])
    return future if isinstance(future, asyncio.Future) else None
