"""Reads a durable topic's log for its live subscriptions. One reader serves a whole process."""

import asyncio
from functools import partial
from typing import Any

from regrow.actors.durable.event_log import LogCursor, LogEnd
from regrow.actors.durable.services import DurableServices
from regrow.actors.log import LET_THROUGH, safely
from regrow.actors.topics.audience import Audience, Hearer
from regrow.actors.topics.topic import Topic
from regrow.storage.tables.topics import EventRow

_FIRST_PAGE, _LARGEST_PAGE = 8, 512
_PAGE_BYTES = 4 << 20


class Feed(Audience):
    """Its task runs while anyone subscribes. It stores nothing, so pruning does not wait for it."""

    def __init__(self, services: DurableServices, topic: str) -> None:
        super().__init__()
        self._services = services
        self._topic = topic
        self._cursor = LogCursor()
        self._starts: dict[Hearer, LogEnd] = {}  # each hears the events beyond its own
        self._inexact: dict[LogEnd, None] = {}
        self._retired: dict[Hearer, float] = {}  # with the time at which each was
        self.task: asyncio.Task[None] | None = None

    def __contains__(self, hearer: Hearer) -> bool:
        return hearer in self._starts

    def add(self, hearer: Hearer, instead_of: Hearer | None) -> None:
        log = self._services.log
        start = log.end_of(self._topic) if instead_of is None else self._starts[instead_of]
        self._starts[hearer] = start
        if start.own_event is not None:
            self._inexact[start] = None
        super().add(hearer, instead_of)
        if self.task is None:
            self._cursor.position = start.position
            self._cursor.news.set()
            log.readers.setdefault(self._topic, {})[self._cursor] = None
            self.task = self._services.system.task(self._follow())

    def remove(self, hearer: Hearer) -> None:
        super().remove(hearer)
        self._starts.pop(hearer, None)
        self._retired.pop(hearer, None)
        if not self._starts:
            self._cursor.news.set()

    def retire(self, hearer: Hearer) -> None:
        if hearer in self:
            self._retired.setdefault(hearer, self._services.system.clock.wall())
            self._cursor.news.set()

    async def _follow(self) -> None:
        log, cursor, limit = self._services.log, self._cursor, _FIRST_PAGE
        repeating = self._services.writer.retry.repeating
        try:
            while self._starts:
                cursor.news.clear()
                retired = list(self._retired)
                rows = await repeating(partial(log.read, self._topic, cursor.position, limit))
                for row in rows:
                    while self._inexact:
                        start, _ = self._inexact.popitem()
                        await log.make_exact(self._topic, start)
                    cursor.position = row.position
                    if self._hand_out(row):
                        await asyncio.sleep(0)  # or a backlog would fill a quick actor's mailbox
                if len(rows) < limit:
                    for hearer in retired:
                        self.remove(hearer)
                    await cursor.rest()
                else:
                    fitting = len(rows) * _PAGE_BYTES // sum(len(row.payload) + 1 for row in rows)
                    limit = max(2, min(_LARGEST_PAGE, limit * 4, fitting))
        finally:
            self.task = None
            self._inexact.clear()
            del log.readers[self._topic][cursor]

    def _hand_out(self, row: EventRow) -> bool:
        """Whether anyone wanted it."""
        hearers: dict[Topic[Any], list[Hearer]] = {}  # each declaration has its own types
        for each in self._of(row.key):
            ended = self._retired.get(each)
            if row.position <= self._starts[each].position or (ended and row.time > ended):
                continue
            # A type that the topic does not declare may be a renamed one, so it is not skipped.
            if each.wants(row.type) or not each.topic._catalog.knows(row.type):
                hearers.setdefault(each.topic, []).append(each)
        for topic, group in hearers.items():
            self._services.system.carrying().run(self._tell, topic, group, row)
        return bool(hearers)

    def _tell(self, topic: Topic[Any], hearers: list[Hearer], row: EventRow) -> None:
        baggage = self._services.system.baggage
        for passenger, value in () if baggage is None else baggage.decode(row.baggage):
            passenger.set(value)
        try:
            payload = topic._event(self._services.codecs, row).payload
        except LET_THROUGH:
            raise
        except BaseException as error:  # its class's own code has run
            for each in hearers:
                each.miss(row.payload, f"It could not be decoded: {safely(str, error)}")
        else:
            for each in hearers:
                each.hear(payload)
