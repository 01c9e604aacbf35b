"""What durable topics keep: their events, how long those last, and each subscription's position."""

from typing import NamedTuple

from regrow.storage.table import Table


class TopicRow(NamedTuple):
    """Written with each commit of events, so that pruning needs none of the user's code."""

    name: str
    keep: float | None  # None for the runtime's own; infinite for ever
    drop_unread: int


class EventRow(NamedTuple):
    position: int  # all topics share the numbers, which become visible in rising order
    topic: str
    id: str
    type: str
    time: float
    key: str | None  # its publisher's choice, or that of the event-sourced actor that emitted it
    payload: bytes
    baggage: bytes | None


class SubscriptionRow(NamedTuple):
    topic: str
    name: str
    position: int  # every event up to this one has been dealt with
    deaths: int  # of the process, in a row, just after this position


TOPICS = Table("topics", TopicRow)
EVENTS = Table("events", EventRow, indexes=(("topic", "position"),), serial=True)
SUBSCRIPTIONS = Table("subscriptions", SubscriptionRow, key=2)

TABLES = (TOPICS, EVENTS, SUBSCRIPTIONS)
