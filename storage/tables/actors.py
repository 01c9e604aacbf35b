"""What durable actors keep: state, mail and timers, remembered replies and dead letters."""

from typing import NamedTuple

from regrow.storage.table import Table


class StateRow(NamedTuple):
    kind: str  # an entity's class name, or "/" for an actor stored under its path
    key: str
    shard: int
    version: int
    state: bytes
    updated: float


class MailRow(NamedTuple):
    """A message for a durable address. With a `due` time it is a timer."""

    id: str
    shard: int
    kind: str
    key: str
    message: str
    arguments: bytes
    position: int  # orders the mail of one address
    due: float  # 0 for mail that is not a timer
    period: float | None
    once: str | None
    reply_to: bytes | None
    deliveries: int  # times that it was found unhandled at a start
    baggage: bytes | None  # context variables that travel with it


class InboxRow(NamedTuple):
    """A stored message on its way to another process."""

    number: int
    shard: int  # from SHARDS up: a reply for the process whose epoch is `shard - SHARDS`
    kind: str
    key: str
    letter: bytes
    sent: float


class OnceRow(NamedTuple):
    kind: str
    key: str
    once: str
    shard: int
    message: str
    answer: bytes
    created: float


class DeadLetterRow(NamedTuple):
    id: str
    shard: int
    kind: str
    key: str
    message: str
    arguments: bytes
    reason: str
    created: float
    once: str | None = None
    baggage: bytes | None = None


STATES = Table("states", StateRow, key=2)
MAIL = Table("mail", MailRow, indexes=(("due", "kind", "key", "position"), ("kind", "key")))
INBOX = Table("inbox", InboxRow, indexes=(("shard", "number"),), serial=True)
ONCE = Table("once", OnceRow, key=3, indexes=(("created",),))
DEAD_LETTERS = Table("dead_letters", DeadLetterRow, indexes=(("created", "id"),))

TABLES = (STATES, MAIL, INBOX, ONCE, DEAD_LETTERS)
