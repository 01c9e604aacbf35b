"""The past of state machines and of event-sourced actors. Their state is in `states`."""

from typing import NamedTuple

from regrow.storage.table import Table


class HistoryRow(NamedTuple):
    kind: str
    key: str
    shard: int
    length: int  # how many transitions or events the stored state reflects
    ended: float | None  # when a machine reached a final state, until its transitions are pruned


class TransitionRow(NamedTuple):
    kind: str
    key: str
    number: int
    time: float
    source: str
    event: str
    target: str
    payload: bytes


class ActorEventRow(NamedTuple):
    kind: str
    key: str
    number: int
    id: str
    type: str
    time: float
    payload: bytes


HISTORIES = Table("histories", HistoryRow, key=2, indexes=(("ended",),))
TRANSITIONS = Table("transitions", TransitionRow, key=3)
ACTOR_EVENTS = Table("actor_events", ActorEventRow, key=3)

TABLES = (HISTORIES, TRANSITIONS, ACTOR_EVENTS)
