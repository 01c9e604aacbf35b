"""The log behind every durable topic: appending, reading, waking its readers, and pruning.

Any process appends in its own commit, so a topic has no owner. The database numbers the events,
and shows them in that order, so a reader that remembers one number misses nothing.
"""

import asyncio
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from regrow.actors.clock import Cancellable
from regrow.actors.system import System
from regrow.storage.paging import pages
from regrow.storage.retry import FOREVER
from regrow.storage.table import Condition, Query, shard_of
from regrow.storage.tables.topics import EVENTS, SUBSCRIPTIONS, TOPICS, EventRow, TopicRow
from regrow.storage.writer import Writer

_BLOBS = ("payload", "baggage")
_GLANCE = 256  # new events that one look tells apart; with more, every reader wakes
_PRUNED_AT_ONCE = 1_000
_UNREAD_PAUSE = 0.1  # between two looks that no reader waits for


@dataclass(eq=False, slots=True)
class LogEnd:
    """How far a topic was known to go at one moment. Whatever commits later lies beyond it.

    `ctx.subscribe` cannot wait for a read, and a read made afterwards could pass over an event.
    """

    position: int
    own_event: str | None  # the id of this process's latest, if that may be beyond `position`


class LogCursor:
    """How far one subscription has read, and the event that tells it of more."""

    def __init__(self) -> None:
        self.position = 0  # of the last event that it has fetched
        self.news = asyncio.Event()
        self.resting = False  # it has dealt with all that it has fetched

    @property
    def busy(self) -> bool:
        return self.news.is_set() or not self.resting

    async def rest(self) -> None:
        self.resting = True
        await self.news.wait()
        self.resting = False


class EventLog:
    def __init__(self, system: System, writer: Writer) -> None:
        self._system = system
        self._writer = writer
        self.readers: dict[str, dict[LogCursor, None]] = {}  # by topic
        # By topic: the last batch that will wake its readers, and the ids of its events in that.
        self._announced: dict[str, tuple[int, list[str]]] = {}
        self._own_ends: dict[str, LogEnd] = {}  # of topics with own events that no look has seen
        self._seen = 0
        self._next_look = 0.0
        self._timer: Cancellable | None = None
        self._looking = self._look_again = False

    async def open(self) -> None:
        last = Query(EVENTS, order=("position",), descending=True, limit=1, without=_BLOBS)
        for row in await self._writer.select(last):
            self._seen = row.position

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def event(self, topic: str, type: str, payload: bytes, key: str | None = None) -> EventRow:
        system = self._system
        baggage = None if system.baggage is None else system.baggage.encode()
        id = f"{system.random.getrandbits(128):032x}"
        return EventRow(0, topic, id, type, system.clock.wall(), key, payload, baggage)

    def append(self, topic: TopicRow, event: EventRow) -> None:
        """Hand `event` to the writer, in one commit with the caller's other writes."""
        writer, name = self._writer, topic.name
        writer.append(EVENTS, event)
        batch, ids = self._announced.get(name, (0, []))
        if batch != writer.handed:
            self._announced[name] = _, ids = writer.handed, []
            writer.put(TOPICS, topic)  # each time, since any process may have pruned the row
            writer.after(partial(self._appended, name, writer.handed, ids))
        ids.append(event.id)

    def _appended(self, topic: str, batch: int, ids: list[str]) -> None:
        if self._announced.get(topic) == (batch, ids):
            del self._announced[topic]
        self._own_ends[topic] = LogEnd(self._seen, ids[-1])
        for reader in self.readers.get(topic, ()):
            reader.news.set()

    def end_of(self, topic: str) -> LogEnd:
        """Those who ask while it stays the same share one, and so one `make_exact`."""
        own = self._own_ends.get(topic)
        if own is None or (own.own_event is None and own.position <= self._seen):
            return LogEnd(self._seen, None)
        if own.own_event is not None and own.position < self._seen:
            own = self._own_ends[topic] = LogEnd(self._seen, own.own_event)
        return own

    async def make_exact(self, topic: str, end: LogEnd) -> None:
        """Move `end` past what this process had published by then."""
        own: list[Condition] = [
            ("topic", "=", topic),
            ("position", ">", end.position),
            ("id", "=", end.own_event),
        ]
        query = Query(EVENTS, own, ("position",), limit=1, without=_BLOBS)
        for row in await self._writer.select(query, retry=FOREVER):
            end.position = row.position
        end.own_event = None

    async def read(self, topic: str, after: int, limit: int) -> list[EventRow]:
        later: list[Condition] = [("topic", "=", topic), ("position", ">", after)]
        query = Query(EVENTS, later, ("position",), limit=limit)
        return await self._writer.select(query)

    async def position_of(self, topic: str, start: str | int | datetime) -> int:
        """The position after which a reader that begins at `start` reads."""
        if isinstance(start, int):
            return max(start - 1, 0)
        if start == "beginning":
            return 0
        select = self._writer.select
        its_own: Condition = ("topic", "=", topic)
        last = Query(EVENTS, [its_own], ("position",), descending=True, limit=1, without=_BLOBS)
        rows = await select(last)
        if isinstance(start, datetime):
            since: Condition = ("time", ">=", start.timestamp() - 1e-6)  # `Event.time` is rounded
            query = Query(EVENTS, [its_own, since], ("position",), limit=1, without=_BLOBS)
            if first := await select(query):
                return first[0].position - 1
        return rows[0].position if rows else 0

    def look(self) -> None:
        """Somebody may have published. With no readers, a look only keeps `end_of` recent."""
        system = self._system
        self._look_again = True
        if self._looking or system.closing:
            return
        pause = self._next_look - system.clock.monotonic()
        if pause <= 0 or any(self.readers.values()):
            self._looking = True
            system.task(self._look())
        elif self._timer is None:
            self._timer = system.clock.call_later(pause, self._end_pause)

    def _end_pause(self) -> None:
        self._timer = None
        if self._look_again:
            self.look()

    def _newest(self, limit: int) -> Query[EventRow]:
        new: list[Condition] = [("position", ">", self._seen)]
        return Query(EVENTS, new, ("position",), descending=True, limit=limit, without=_BLOBS)

    async def _look(self) -> None:
        self._look_again = False
        covered = self._own_ends.copy()
        limit = _GLANCE if any(self.readers.values()) else 1
        try:
            if rows := await self._writer.select(self._newest(limit), retry=FOREVER):
                self._wake(rows, limit)
        finally:
            self._looking = False
        for topic, end in covered.items():
            if self._own_ends.get(topic) is end:
                del self._own_ends[topic]
        self._next_look = self._system.clock.monotonic() + _UNREAD_PAUSE
        if self._look_again:
            self.look()

    def _wake(self, newest_first: list[EventRow], limit: int) -> None:
        self._seen = newest_first[0].position
        latest = {row.topic: row.position for row in reversed(newest_first)}
        unseen = newest_first[-1].position if len(newest_first) == limit else 0
        for topic, readers in self.readers.items():
            for reader in readers:
                if reader.position < latest.get(topic, unseen):
                    reader.news.set()


async def prune_events(writer: Writer, now: float, before: float, shards: list[int]) -> int:
    """Delete a batch of each topic's oldest events, and return how many rows that was."""
    pruned = 0
    async for topics in pages(writer.select, Query(TOPICS, order=("name",))):
        for topic in topics:
            if shard_of("@topic", topic.name) in shards:
                own = before if topic.keep is None else now - topic.keep
                pruned += await _prune_topic(writer, topic, own)
    return pruned


async def _prune_topic(writer: Writer, topic: TopicRow, before: float) -> int:
    its_own: list[Condition] = [("topic", "=", topic.name)]
    oldest = Query(EVENTS, its_own, ("position",), limit=_PRUNED_AT_ONCE, without=_BLOBS)
    if not (rows := await writer.select(oldest)):
        writer.delete(TOPICS, topic.name)
        # An event that came in between has written the row, and so has lost it again.
        if await writer.select(oldest) and await writer.fetch(TOPICS, topic.name) is None:
            writer.put(TOPICS, topic)
        return 1
    positions = [] if topic.drop_unread else await writer.select(Query(SUBSCRIPTIONS, its_own))
    read = min((each.position for each in positions), default=None)
    pruned = 0
    for row in rows:
        if row.time >= before or (read is not None and row.position > read):
            break
        writer.delete(EVENTS, row.position)
        pruned += 1
    return pruned
