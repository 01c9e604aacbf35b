"""The log behind every durable topic: appending, reading, waking its readers, and pruning.

Any process appends in its own commit, so a topic has no owner. The database numbers the events,
and shows them in that order, so a reader that remembers one number misses nothing.
"""

import asyncio
from datetime import datetime
from functools import partial

from regrow.actors.system import System
from regrow.storage.paging import pages
from regrow.storage.retry import FOREVER
from regrow.storage.table import Condition, Query, shard_of
from regrow.storage.tables.topics import EVENTS, SUBSCRIPTIONS, TOPICS, EventRow, TopicRow
from regrow.storage.writer import Writer

_BLOBS = ("payload", "baggage")
_GLANCE = 256  # new events that one look tells apart; with more, every reader wakes
_PRUNED_AT_ONCE = 1_000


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
        self._announced: dict[str, int] = {}  # the last batch that will wake a topic's readers
        self._seen = 0
        self._looking = self._look_again = False

    def event(self, topic: str, type: str, payload: bytes, key: str | None = None) -> EventRow:
        system = self._system
        baggage = None if system.baggage is None else system.baggage.encode()
        id = f"{system.random.getrandbits(128):032x}"
        return EventRow(0, topic, id, type, system.clock.wall(), key, payload, baggage)

    def append(self, topic: TopicRow, event: EventRow) -> None:
        """Hand `event` to the writer, in one commit with the caller's other writes."""
        writer, name = self._writer, topic.name
        writer.append(EVENTS, event)
        if self._announced.get(name) != writer.handed:
            self._announced[name] = writer.handed
            writer.put(TOPICS, topic)  # each time, since any process may have pruned the row
            writer.after(partial(self._appended, topic, writer.handed))

    def _appended(self, topic: TopicRow, batch: int) -> None:
        if self._announced.get(topic.name) == batch:
            del self._announced[topic.name]
        for reader in self.readers.get(topic.name, ()):
            reader.news.set()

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
        """Another process may have published."""
        self._look_again = True
        if any(self.readers.values()) and not self._looking and not self._system.closing:
            self._looking = True
            self._system.task(self._look())

    async def _look(self) -> None:
        try:
            while self._look_again:
                self._look_again = False
                new: list[Condition] = [("position", ">", self._seen)]
                query = Query(
                    EVENTS, new, ("position",), descending=True, limit=_GLANCE, without=_BLOBS
                )
                if rows := await self._writer.select(query, retry=FOREVER):
                    self._wake(rows)
        finally:
            self._looking = False

    def _wake(self, newest_first: list[EventRow]) -> None:
        self._seen = newest_first[0].position
        latest = {row.topic: row.position for row in reversed(newest_first)}
        unseen = newest_first[-1].position if len(newest_first) == _GLANCE else 0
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
