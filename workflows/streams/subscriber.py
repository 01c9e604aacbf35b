"""The durable actor behind a subscription. Its state is its place in the topic.

A task beside the mailbox reads the log, and gives the actor one event at a time. The log already
holds each event, so these messages are not stored, and the task does not wait for their commits.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from regrow.actors.actor import DurableActor
from regrow.actors.breaker import CircuitOpen
from regrow.actors.context import context
from regrow.actors.durable.memory import Memory
from regrow.actors.durable.parcel import Parcel
from regrow.actors.errors import ActorCrashed, ActorStopped, Conflict
from regrow.actors.mailbox import Notice
from regrow.actors.node import Killed
from regrow.actors.policies import next_delay
from regrow.actors.topics.log import Reader, Start
from regrow.actors.topics.ref import address_of
from regrow.actors.topics.topic import Event, Topic
from regrow.storage.codec import pack, plain
from regrow.storage.errors import EncodingError, Rejected, StoreError
from regrow.storage.tables.topics import SUBSCRIPTIONS, EventRow, SubscriptionRow
from regrow.workflows.steps import Retry

_FIRST_PAGE, _LARGEST_PAGE = 8, 512
_PAGE_BYTES = 4 << 20
_STORE_PATIENCE = 1.0


@dataclass(frozen=True)
class Terms:
    name: str
    topic: Topic[Any]
    handler: Callable[[Event[Any]], Awaitable[object]]
    types: frozenset[str] | None
    where: Callable[[Any], bool] | None
    start: Start
    retry: Retry

    def wants(self, type: str) -> bool:
        """A type that the topic no longer declares may be a renamed one, so it is not skipped."""
        return self.types is None or type in self.types or not self.topic._catalog.knows(type)


@dataclass
class Place:
    position: int = 0
    deaths: int = 0


class Bookmark(Memory):
    """Keeps the place in the table that pruning reads. It outlives the actor's restarts."""

    __slots__ = ("row", "failures")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.row: SubscriptionRow | None = None
        self.failures: tuple[int, int, str] = (0, 0, "")  # the position, how many, and the last

    async def load(self, actor: DurableActor[Any]) -> None:
        terms, writer = cast(Subscriber, actor).terms, self.post.writer
        if self.row is None:
            topic, residents = terms.topic.name, self.post.system.residents
            row = await writer.fetch(SUBSCRIPTIONS, topic, terms.name)
            if row is None:
                assert residents is not None
                position = await residents.log.place_of(topic, terms.start)
                writer.put(SUBSCRIPTIONS, row := SubscriptionRow(topic, terms.name, position, 0))
            self.row = row
        self.roll_back(actor)

    def write(self, actor: DurableActor[Any]) -> None:
        assert self.row is not None
        row = SubscriptionRow(*self.row[:2], actor.state.position, actor.state.deaths)
        if row != self.row:
            self.row = row
            self.post.writer.put(SUBSCRIPTIONS, row)

    def roll_back(self, actor: DurableActor[Any]) -> None:
        assert self.row is not None
        actor.state = Place(self.row.position, self.row.deaths)

    def forget(self) -> None:
        self.row = None


class _Failed(Rejected):
    """Rolls the handler's transaction back without a crash, which a supervisor would count."""


class _Outcome(Notice):
    """Takes note at once, since an overrun budget is about to end the task that waits."""

    __slots__ = ("future", "_note")

    def __init__(self, note: Callable[[BaseException], object] | None) -> None:
        self.future: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._note = note

    def set_result(self, result: object, /) -> None:
        if not self.future.done():
            self.future.set_result(True)

    def set_exception(self, error: BaseException, /) -> None:
        if self._note is not None:
            self._note(error)
        if not self.future.done():
            self.future.set_result(False)


class Subscriber(DurableActor[Place], name="@subscription"):
    _regrow_memory = Bookmark

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._cell = cell = context()._cell
        self._residents = residents = cell.system.directory._residents(cell.path)
        address = address_of(terms.topic.name, terms.name)
        if cell.keeper is None:
            if (other := residents.named.keepers.get(address)) is not None:
                raise Conflict(
                    f"Topic {terms.topic.name!r} has the subscription {terms.name!r} already, at"
                    f" {other.cell.path}. Give {cell.path} another name."
                )
            residents.named.adopt(cell, address)
        assert cell.keeper is not None
        self._keeper, self._bookmark = cell.keeper, cast(Bookmark, cell.keeper.memory)
        self._reader = Reader()
        self._sought = False  # what the task has read is out of date

    async def on_start(self) -> None:
        self.ctx.task(self._follow)

    # Stored mail

    async def seek(self, position: int) -> None:
        self.state = Place(position)
        self._sought, self._bookmark.failures = True, (0, 0, "")
        self._reader.news.set()

    async def handle(
        self, id: str, type: str, time: float, position: int, payload: Any, key: str | None = None
    ) -> None:
        """A dead letter that is delivered again."""
        try:
            await self._call(EventRow(position, "", id, type, time, key, pack(payload), None))
        except Rejected as error:  # which would be taken for an answer, and lose the letter
            raise ActorCrashed(f"It was rejected again: {error!r}") from error

    # The task

    async def _follow(self) -> None:
        log, reader, topic = self._residents.log, self._reader, self.terms.topic.name
        readers = log.readers.setdefault(topic, {})
        readers[reader] = None
        limit, first, repeating = _FIRST_PAGE, True, self._residents.writer.retry.repeating
        try:
            while True:
                reader.news.clear()
                self._sought, reader.position = False, self.state.position
                rows = await repeating(partial(log.read, topic, reader.position, limit))
                if rows:
                    reader.position = rows[-1].position
                    await self._go_through(rows, first)
                    first = False
                if len(rows) < limit and not self._sought:
                    await reader.rest()
                elif rows:
                    fitting = len(rows) * _PAGE_BYTES // sum(len(row.payload) + 1 for row in rows)
                    limit = max(1, min(_LARGEST_PAGE, limit * 4, fitting))
        finally:
            del readers[reader]
            # The process has outlived the event. Not in on_stop, which a hurried stop skips.
            if self._keeper.loaded and self._bookmark.row is not None:
                self.state = Place(self._bookmark.row.position)
                self._bookmark.write(self)

    async def _go_through(self, rows: list[EventRow], first: bool) -> None:
        """Each read waits for the place to be committed, so an event that kills the process soon
        is on the first page after a start. If the last start died on that, go event by event.
        """
        wary = first and self.state.deaths > 0
        if first and not wary:
            await self._commit_deaths(1)
        for row in rows:
            if self._sought:
                return
            if not self.terms.wants(row.type):
                continue
            if wary and (deaths := self.state.deaths) >= self.terms.retry.interruptions:
                reason = f"The process died {deaths} times while it was being handled."
                await self._have("_bury", row, reason)
                continue
            if wary:
                await self._commit_deaths(self.state.deaths + 1)
            await self._deliver(row, 0 if wary else self.state.deaths)
        await self._have("_move", rows[-1].position, 0)

    async def _commit_deaths(self, deaths: int) -> None:
        await self._have("_move", self.state.position, deaths)
        committed = asyncio.Event()
        self._residents.writer.after(committed.set)
        await committed.wait()

    async def _deliver(self, row: EventRow, deaths: int) -> None:
        retry, system = self.terms.retry, self._cell.system
        while not self._sought:
            position, failures, reason = self._bookmark.failures
            if position == row.position:
                if failures >= retry.attempts:
                    await self._have("_bury", row, reason)
                    return
                delay = next_delay(retry.backoff, failures, system.random) if failures else None
                await self._pause(_STORE_PATIENCE if delay is None else delay)
            if await self._have("_take", row, deaths, failing=row):
                return

    async def _pause(self, delay: float) -> None:
        """A seek cuts it short."""
        clock, news = self._cell.system.clock, self._reader.news
        until, heard = clock.monotonic() + delay, news.is_set()
        while not self._sought and (left := until - clock.monotonic()) > 0:
            news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(max(left, 0.001)):
                    heard |= await news.wait()
        if heard:
            news.set()

    def _have(self, name: str, *args: Any, failing: EventRow | None = None) -> Awaitable[bool]:
        """Have the actor run a private message. False if that failed."""
        cell, baggage = self._cell, self._cell.system.baggage
        outcome = _Outcome(None if failing is None else lambda error: self._note(failing, error))
        if baggage is not None and failing is not None:
            args = baggage.laden(args, failing.baggage)
        if not cell.leaving:  # else the task is about to be cancelled
            cell.accept((name, args, None, outcome))
        return outcome.future

    def _note(self, row: EventRow, error: BaseException) -> None:
        if isinstance(error, _Failed | ActorCrashed | ActorStopped):
            error = error.__cause__ or error
        self.state.deaths = 0  # it has outlived the event, and may die of anything in the pause
        self._bookmark.write(self)
        retry = self.terms.retry
        position, failures, _ = self._bookmark.failures
        failures = failures if position == row.position else 0
        if isinstance(error, Killed | StoreError | CircuitOpen) or self._cell.system.closing:
            pass  # no fault of the event's
        elif isinstance(error, Rejected | EncodingError) or not isinstance(error, retry.on):
            failures = retry.attempts
        elif (failures := failures + 1) < retry.attempts:
            self.ctx.log.warning("an event will be tried again", id=row.id, error=error)
        self._bookmark.failures = row.position, failures, f"Its handler failed: {error!r}"

    # The task's messages. Each is void if a seek has come between.

    async def _move(self, position: int, deaths: int) -> None:
        if not self._sought:
            self.state = Place(position, deaths)

    async def _take(self, row: EventRow, deaths: int) -> None:
        if self._sought:
            return
        try:
            await self._call(row)
        except Exception as error:
            raise _Failed from error
        self.state = Place(row.position, deaths)

    async def _call(self, row: EventRow) -> None:
        terms = self.terms
        event = terms.topic._event(self._residents.codecs, row)
        if terms.where is None or terms.where(event.payload):
            await terms.handler(event)

    async def _bury(self, row: EventRow, reason: str) -> None:
        if self._sought:
            return
        try:
            payload = plain(row.payload, "The event")
        except EncodingError:
            payload = row.payload
        fields = {"id": row.id, "type": row.type, "time": row.time, "position": row.position}
        arguments = pack({**fields, "payload": payload, "key": row.key})
        post, keeper = self._residents.post, self._keeper
        letter = post.letter("/", keeper.key, "handle", arguments)
        assert keeper.transaction is not None
        keeper.transaction.write(lambda: post.bury(Parcel(post, letter), reason))
        self.state, self._bookmark.failures = Place(row.position), (0, 0, "")
