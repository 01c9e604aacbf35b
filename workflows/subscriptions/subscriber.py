"""The durable actor behind a subscription. Its state is its position in the topic.

A task beside the mailbox reads the log, and gives the actor one event at a time. The log already
holds each event, so these messages are not stored, and the task does not wait for their commits.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from regrow.actors.actor import DurableActor
from regrow.actors.context import context
from regrow.actors.durable.address import services_of
from regrow.actors.durable.cell import DurableCell
from regrow.actors.durable.event_log import LogCursor
from regrow.actors.durable.state_store import StateStore
from regrow.actors.errors import ActorCrashed, ActorStopped, Conflict
from regrow.actors.interrupt import enter
from regrow.actors.log import LET_THROUGH, handler_failed
from regrow.actors.mail.delivery import Delivery
from regrow.actors.mail.poison import GuardedWork
from regrow.actors.messages.receipts import InstanceReceipt
from regrow.actors.node import Killed
from regrow.actors.policies import next_delay
from regrow.actors.topics.bound import address_of
from regrow.actors.topics.topic import Event, Start, Topic
from regrow.storage.codec import pack, unpack
from regrow.storage.codec.attributes import text_of
from regrow.storage.errors import EncodingError, Rejected, StoreError
from regrow.storage.tables.topics import SUBSCRIPTIONS, EventRow, SubscriptionRow
from regrow.supervision.breaker import CircuitOpen
from regrow.workflows.errors import RetryAfter
from regrow.workflows.specs import Retry

_FIRST_PAGE, _LARGEST_PAGE = 8, 512
_PAGE_BYTES = 4 << 20
_RETRY_DELAY = 1.0  # after a failure that was no fault of the event's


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
class Position:
    position: int = 0
    deaths: int = 0


class PositionStore(StateStore):
    """Keeps the position in the table that pruning reads. It outlives the actor's restarts."""

    __slots__ = ("row", "failures")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.row: SubscriptionRow | None = None
        self.failures: tuple[int, int, str] = (0, 0, "")  # the position, how many, and the last

    async def load(self, actor: DurableActor[Any]) -> None:
        subscriber, writer = cast(Subscriber, actor), self.router.writer
        terms, log = subscriber.terms, subscriber._services.log
        if self.row is None:
            topic = terms.topic.name
            row = await writer.fetch(SUBSCRIPTIONS, topic, terms.name)
            if row is None:
                position = await log.position_of(topic, terms.start)
                writer.put(SUBSCRIPTIONS, row := SubscriptionRow(topic, terms.name, position, 0))
            self.row = row
        self.roll_back(actor)

    def write(self, actor: DurableActor[Any]) -> None:
        assert self.row is not None
        row = SubscriptionRow(*self.row[:2], actor.state.position, actor.state.deaths)
        if row != self.row:
            self.row = row
            self.router.writer.put(SUBSCRIPTIONS, row)

    def roll_back(self, actor: DurableActor[Any]) -> None:
        assert self.row is not None
        actor.state = Position(self.row.position, self.row.deaths)

    def forget(self) -> None:
        self.row = None


class _Failed(Rejected):
    """Rolls the handler's transaction back without a crash, which a supervisor would count."""


class _TaskReceipt(InstanceReceipt):
    """Takes note at once, since an overrun budget is about to end the task that waits."""

    __slots__ = ("future", "_note")

    def __init__(self, note: Callable[[BaseException], object] | None) -> None:
        self.future: asyncio.Future[BaseException | None] = asyncio.Future()
        self._note = note

    def set_result(self, result: object, /) -> None:
        if not self.future.done():
            self.future.set_result(None)

    def set_exception(self, error: BaseException, /) -> None:
        if isinstance(error, _Failed | ActorCrashed | ActorStopped):
            error = error.__cause__ or error
        if self._note is not None:
            self._note(error)
        if not self.future.done():
            self.future.set_result(error)


class Subscriber(DurableActor[Position], name="@subscription"):
    _regrow_state_store = PositionStore

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._cell = cell = context()._cell
        self._services = services = services_of(cell.system.directory, cell.path)
        address = address_of(terms.topic.name, terms.name)
        if cell.durability is None:
            if (other := services.children.by_path.get(address)) is not None:
                raise Conflict(
                    f"Topic {terms.topic.name!r} has the subscription {terms.name!r} already, at"
                    f" {other.cell.path}. Give {cell.path} another name."
                )
            services.children.adopt(cell, address)
        self._durable = DurableCell.of(cell)
        self._positions = cast(PositionStore, self._durable.state_store)
        self._cursor = LogCursor()
        self._sought = False  # what the task has read is out of date
        self._has_survived = False  # an event, since it started
        self._asked_delay: float | None = None  # by the last failure, if that was a `RetryAfter`

    async def on_start(self) -> None:
        self.ctx.task(self._follow)

    # Stored mail

    async def seek(self, position: int) -> None:
        self.state = Position(position)
        self._sought, self._positions.failures = True, (0, 0, "")
        self._cursor.news.set()

    async def handle(
        self, id: str, type: str, time: float, position: int, payload: Any, key: str | None = None
    ) -> None:
        """A dead letter that is delivered again."""
        try:
            await self._call(EventRow(position, "", id, type, time, key, pack(payload), None))
        except Rejected as error:  # which would be taken for an answer, and lose the event
            raise ActorCrashed(f"It was rejected again: {text_of(error)}") from error

    # The task

    async def _follow(self) -> None:
        log, cursor, topic = self._services.log, self._cursor, self.terms.topic.name
        readers = log.readers.setdefault(topic, {})
        readers[cursor] = None
        limit, first, repeating = _FIRST_PAGE, True, self._services.writer.retry.repeating
        try:
            while True:
                cursor.news.clear()
                self._sought, cursor.position = False, self.state.position
                rows = await repeating(partial(log.read, topic, cursor.position, limit))
                if rows:
                    cursor.position = rows[-1].position
                    await self._go_through(rows, first)
                    first = False
                if len(rows) < limit and not self._sought:
                    await cursor.rest()
                elif rows:
                    fitting = len(rows) * _PAGE_BYTES // sum(len(row.payload) + 1 for row in rows)
                    limit = max(1, min(_LARGEST_PAGE, limit * 4, fitting))
        finally:
            del readers[cursor]
            # The process has outlived the event. Not in on_stop, which a kill skips.
            if self._durable.loaded and self._positions.row is not None:
                self.state = Position(self._positions.row.position)
                self._positions.write(self)

    async def _go_through(self, rows: list[EventRow], first: bool) -> None:
        """Each read waits for the position to be committed, so an event that kills the process
        soon is on the first page after a start. If the last start died there, go event by event.
        """
        retry = self.terms.retry
        one_by_one = first and (self.state.deaths > 0 or retry.interruptions == 1)
        for row in rows:
            if self._sought:
                return
            if not self.terms.wants(row.type):
                continue
            deaths = self.state.deaths if one_by_one else 0
            if deaths >= retry.interruptions:
                reason = f"The process died {deaths} times while it was being handled."
                await self._run_message("_dead_letter", row, reason)
            else:
                await self._deliver(row, deaths + 1 if first else 0, int(first and not one_by_one))
        await self._run_message("_move", rows[-1].position)

    async def _deliver(self, row: EventRow, deaths: int, deaths_after: int) -> None:
        """The store holds `deaths` while the handler runs, and `deaths_after` once it has."""
        retry, system = self.terms.retry, self._cell.system
        while not self._sought:
            position, failures, reason = self._positions.failures
            if position == row.position:
                if failures >= retry.attempts:
                    await self._run_message("_dead_letter", row, reason)
                    return
                delay = next_delay(retry.backoff, failures, system.random) if failures else None
                if self._asked_delay is not None:
                    delay = self._asked_delay
                await self._pause(_RETRY_DELAY if delay is None else delay)
            async with self._counted(row, deaths) if deaths else nullcontext():
                if await self._run_message("_take", row, deaths_after, deaths=deaths) is None:
                    return

    @asynccontextmanager
    async def _counted(self, row: EventRow, deaths: int) -> AsyncIterator[None]:
        """Wait for the poison guard, and then until `deaths` is on record."""
        cell, router, has_deaths = self._cell, self._services.router, deaths > 1

        def count(change: int) -> None:
            nonlocal deaths
            deaths += change
            if self._durable.loaded and not self._sought and self.state.position < row.position:
                self._set_deaths(deaths)

        last_try = has_deaths and deaths >= self.terms.retry.interruptions
        admitted, committed, time = asyncio.Event(), asyncio.Event(), cell.settings.limits.time
        work = GuardedWork(last_try, time, lambda: cell, admitted.set, count, None, has_deaths)
        try:
            if (has_deaths or not self._has_survived) and not router.poison.enter(work):
                await admitted.wait()
            if deaths != self.state.deaths:
                count(0)
                router.writer.after(committed.set)
                await committed.wait()
            yield
        finally:
            self._has_survived = True
            router.poison.leave(work)

    def _set_deaths(self, deaths: int) -> None:
        self.state.deaths = deaths
        self._positions.write(self)

    async def _pause(self, delay: float) -> None:
        """A seek ends it early."""
        clock, news = self._cell.system.clock, self._cursor.news
        until, heard = clock.monotonic() + delay, news.is_set()
        while not self._sought and (left := until - clock.monotonic()) > 0:
            news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(max(left, 0.001)):
                    heard |= await news.wait()
        if heard:
            news.set()

    def _run_message(
        self, name: str, *args: Any, deaths: int | None = None
    ) -> Awaitable[BaseException | None]:
        """Have the actor run a private message, and give its error. With `deaths`, a handler's."""
        cell, baggage = self._cell, self._cell.system.baggage
        outcome = _TaskReceipt(None if deaths is None else partial(self._note, args[0], deaths))
        if baggage is not None and deaths is not None:
            args = baggage.laden(args, args[0].baggage)
        if not cell.pending_stop:  # else the task is about to be cancelled
            cell.accept((name, args, None, outcome))
        return outcome.future

    def _note(self, row: EventRow, deaths: int, error: BaseException) -> None:
        # It has outlived this try, and may die of anything in the pause.
        if self._durable.loaded:
            self._set_deaths(max(0, deaths - 1))
        outage = isinstance(error, StoreError) and self._services.writer.failure is not None
        retry, shown = self.terms.retry, text_of(error)
        position, failures, _ = self._positions.failures
        failures = failures if position == row.position else 0
        self._asked_delay = None
        if isinstance(error, RetryAfter) and retry._spares(error):
            self._asked_delay = error.delay
        elif outage or isinstance(error, Killed | CircuitOpen) or self._cell.system.closing:
            pass  # no fault of the event's
        elif isinstance(error, EncodingError) or not retry._covers(error):
            failures = retry.attempts
        elif (failures := failures + 1) < retry.attempts:
            self.ctx.log.warning("an event will be tried again", id=row.id, error=shown)
        self._positions.failures = row.position, failures, handler_failed(error, shown)

    # The task's messages. Each is void if a seek has come between.

    async def _move(self, position: int) -> None:
        if not self._sought:
            self.state = Position(position)

    async def _take(self, row: EventRow, deaths: int) -> None:
        if self._sought:
            return
        try:
            await self._call(row)
        except (*LET_THROUGH, GeneratorExit):
            raise
        except BaseException as error:  # if the cell cancelled it, the cell's reason prevails
            raise _Failed from error
        self.state = Position(row.position, deaths)

    async def _call(self, row: EventRow) -> None:
        terms = self.terms
        event = terms.topic._event(self._services.codecs, row)
        if terms.where is None or enter(terms.where, (event.payload,), {}):
            await enter(terms.handler, (event,), {})

    async def _dead_letter(self, row: EventRow, reason: str) -> None:
        if self._sought:
            return
        fields = {"id": row.id, "type": row.type, "time": row.time, "position": row.position}

        def holding(payload: object) -> bytes:
            return pack({**fields, "payload": payload, "key": row.key})

        try:
            try:
                arguments = holding(unpack(row.payload, "The event"))
            except EncodingError:
                arguments = holding(row.payload)
        except EncodingError:  # it only just fitted into the log
            arguments = holding(None)
            reason += " The payload is too large for a dead letter. Read it from the topic."
        router, durable = self._services.router, self._durable
        mail = router.compose("/", durable.key, "handle", arguments, baggage=row.baggage)
        assert durable.transaction is not None
        durable.transaction.write(lambda: router.dead_letter(Delivery(router, mail), reason))
        self.state, self._positions.failures = Position(row.position), (0, 0, "")
