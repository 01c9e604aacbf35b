"""Routes stored messages to durable addresses, and hides which process owns which shard.

Mail for a shard of ours is a row of the mail table until it is consumed, and is delivered from
memory. Mail for any other shard is appended to the inbox, from which its owner moves it into the
mail table. An ask that stays within the process is never stored.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from regrow.actors.errors import ActorStopped
from regrow.actors.log import logger
from regrow.actors.mail.delivery import (
    CANCEL,
    REPLY,
    Answer,
    Delivery,
    Recipient,
    ReturnAddress,
    path_of,
)
from regrow.actors.mail.handover import Handover
from regrow.actors.mail.inbox import InboxReader
from regrow.actors.mail.poison import PoisonGuard
from regrow.actors.mail.timers import StoredTimers
from regrow.actors.system import System
from regrow.storage.codec import encode_error, pack, readable, unpack
from regrow.storage.errors import EncodingError
from regrow.storage.ownership import Ownership
from regrow.storage.table import SHARDS, new_row, shard_of
from regrow.storage.tables.actors import DEAD_LETTERS, INBOX, MAIL, DeadLetterRow, InboxRow, MailRow
from regrow.storage.writer import Writer

PROCESS = "@process"  # the kind of a `reply_to` whose key is an epoch


def inbox_row(row: MailRow, now: float) -> InboxRow:
    return InboxRow(0, row.shard, row.kind, row.key, pack(list(row)), now)


def as_kwargs(arguments: bytes) -> dict[str, Any]:
    """A stored message's arguments as plain data, for a dead letter."""
    shown = readable(arguments)
    return shown if isinstance(shown, dict) else {"arguments": shown}


class MailRouter:
    def __init__(
        self,
        system: System,
        writer: Writer,
        handover: Handover,
        *,
        client: bool,
        on_request: Callable[[MailRow], object],  # takes those for the process itself
        on_left_unread: Callable[[MailRow], object],  # it was stored while `sealed`
        on_poll: Callable[[], object],  # another process may have published events
        # The kinds whose recipients read stored mail for themselves, once told where there is some.
        on_mail_found: Mapping[str, Callable[[frozenset[int]], None]],
    ) -> None:
        self.system = system
        self.writer = writer
        self.client = client
        self.inbox = InboxReader(self)
        self.ownership = Ownership(writer.store, writer, self.inbox, client=client)
        self.recipients: dict[str, Recipient] = {}
        self.on_request = on_request
        self.on_left_unread = on_left_unread
        self.on_poll = on_poll
        self.on_mail_found = on_mail_found
        self.timers = StoredTimers(self)
        self.handover = handover
        self.poison = PoisonGuard(system.clock, writer, self.warn_once)
        system.health_checks.append(self.poison.problems)
        self.local: set[int] = set()  # shards whose mail is delivered at once
        self.sealed = False  # shutting down: what `send` stores waits for the next start
        self.arriving: dict[int, list[Delivery]] = {}  # mail for shards that are being taken up
        self.leaving: frozenset[int] = frozenset()  # shards that are being given away
        self._asked: dict[str, asyncio.Future[bytes | None]] = {}
        self._prefix = f"{system.random.getrandbits(48):012x}"
        self._position = 0
        self.inherited = 0  # mail up to this position was left by an earlier owner
        self._warned: set[str] = set()

    def owns(self, shard: int) -> bool:
        return shard in self.local or shard in self.arriving

    def active(self) -> bool:
        """False while another process may be taking over: start nothing."""
        return self.ownership.valid()

    def compose(
        self,
        kind: str,
        key: str,
        message: str,
        arguments: bytes,
        *,
        once: str | None = None,
        reply_to: tuple[str, str, Any] | None = None,
        due: float = 0.0,
        period: float | None = None,
        id: str | None = None,
        baggage: bytes | None = None,
    ) -> MailRow:
        if self.system.baggage is not None and baggage is None and not due and message != REPLY:
            baggage = self.system.baggage.encode()
        # Microseconds, made to rise strictly: one sender's order then holds across processes.
        position = self.system.clock.stamp()
        if position <= self._position:
            position = self._position + 1
        self._position = position
        values = (
            id or f"{self._prefix}{position:x}",
            shard_of(kind, key),
            kind,
            key,
            message,
            arguments,
            position,
            due,
            period,
            once,
            None if reply_to is None else pack(list(reply_to)),
            0,
            baggage,
        )
        return new_row(MailRow, values)

    def continue_after(self, row: MailRow) -> None:
        """Make our next messages newer than another process's, even if our clock is behind."""
        self._position = max(self._position, row.position)

    # Sending

    def send(self, row: MailRow) -> None:
        """Store `row`, in one commit with the caller's other writes, and have it delivered."""
        shard = row.shard
        if self.owns(shard) or (row.due and shard in self.leaving):
            delivery = Delivery(self, row)
            self.store(delivery)
            if row.due:
                self.timers.add(delivery)
            elif self.sealed:
                self.on_left_unread(row)
            else:
                self.deliver(delivery)
        else:
            self.writer.append(INBOX, inbox_row(row, self.system.clock.wall()))

    def store(self, delivery: Delivery) -> None:
        self.writer.put(MAIL, delivery.row)
        delivery.stored, delivery.needs = True, self.writer.handed

    def cancel(self, kind: str, key: str, id: str) -> None:
        """Cancel the timer `id` of that address, if there is one."""
        shard = shard_of(kind, key)
        if self.owns(shard) or shard in self.leaving:
            self.timers.cancel(id)
            self.writer.delete(MAIL, id)
        else:
            self.send(self.compose(kind, key, CANCEL, pack(None), id=id))

    async def request(self, row: MailRow) -> bytes | None:
        """Deliver `row`, and return or raise its outcome once that is committed."""
        delivery = self.open_request(row)
        assert delivery.future is not None
        try:
            if self.owns(row.shard):
                self.deliver(delivery)
            else:
                self.hand_back(delivery)
            return await delivery.future
        finally:
            self.close_request(row)

    def open_request(self, row: MailRow) -> Delivery:
        """Whoever awaits its future calls `close_request` afterwards."""
        if self.system.closed:
            raise ActorStopped("The runtime has been closed.")
        future: asyncio.Future[bytes | None] = asyncio.Future()  # sooner than by `create_future`
        self._asked[row.id] = future
        self.writer.retry.begin_watch(future)
        return Delivery(self, row, future)

    def close_request(self, row: MailRow) -> None:
        self.writer.retry.end_watch(self._asked.pop(row.id))

    def deliver(self, delivery: Delivery) -> None:
        row = delivery.row
        if row.shard not in self.local:
            if (waiting := self.arriving.get(row.shard)) is None:
                self.hand_back(delivery)
            else:
                waiting.append(delivery)
        elif (recipient := self.recipients.get(row.kind)) is not None:
            recipient.deliver(delivery)
        else:
            if not delivery.stored:
                delivery.row = self._addressed_back(row)
                self.store(delivery)
            self.warn_of_no_code(row.kind)

    def hand_back(self, delivery: Delivery) -> None:
        """Leave `delivery` to whoever owns its shard next."""
        if delivery.stored:
            self.timers.forget_fired(delivery)
            if delivery.counted and not delivery.void:  # and yet the process has not died
                row = delivery.row
                self.writer.update(MAIL, (row.id,), deliveries=row.deliveries - 1)
        elif self.system.closing and self.owns(delivery.row.shard):
            delivery.set_exception(ActorStopped("The runtime is shutting down."))
        else:
            row = self._addressed_back(delivery.row) if delivery.future else delivery.row
            self.writer.append(INBOX, inbox_row(row, self.system.clock.wall()))
            self.warn_if_unserved()

    def warn_if_unserved(self) -> None:
        """A runtime whose author forgot to register anything would otherwise hang in silence."""
        if self.client and self.ownership.sole:
            self.warn_once(
                "A request waits, as no process with code for it has this store open. To do the"
                " work here, pass Runtime(entities=[...], workflows=[...])."
            )

    def _addressed_back(self, row: MailRow) -> MailRow:
        return row._replace(reply_to=pack([PROCESS, str(self.ownership.epoch), row.id]))

    def warn_of_no_code(self, kind: str) -> None:
        self.warn_once(f"Mail for {kind} waits, as this process has no code for it.")

    def warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < 1_000:
            self._warned.add(text)
            logger("regrow.store").warning(text)

    # Outcomes

    def settle(
        self, delivery: Delivery, value: bytes | None = None, error: BaseException | None = None
    ) -> None:
        """Consume `delivery`, and answer it once all that was handed to the writer is committed."""
        row = delivery.row
        if row.due:
            self.timers.consumed(delivery)
        elif delivery.stored:
            self.writer.delete(MAIL, row.id)
        if (future := delivery.future) is not None:
            self.writer.after(partial(_resolve, future, value, error))
        elif (return_address := delivery.return_address()) is not None:
            self.reply(return_address, value, None if error is None else encode_error(error))

    def defer(self, delivery: Delivery) -> ReturnAddress | None:
        """Consume `delivery`, which is no timer. Any process may `reply` to the address later."""
        if delivery.stored:
            self.writer.delete(MAIL, delivery.row.id)
        if delivery.future is None:
            return delivery.return_address()
        return PROCESS, str(self.ownership.epoch), delivery.row.id

    def reply(self, address: ReturnAddress, value: bytes | None, error: bytes | None) -> None:
        """It arrives once all that was handed to the writer is committed."""
        kind, key, token = address
        reply = self.compose(kind, key, REPLY, pack(Answer(token, value, error)))
        if kind != PROCESS:
            self.send(reply)
        elif int(key) == self.ownership.epoch:
            self.writer.after(partial(self.answered, reply))
        else:
            reply = reply._replace(shard=SHARDS + int(key))
            self.writer.append(INBOX, inbox_row(reply, self.system.clock.wall()))

    def dead_letter(
        self, delivery: Delivery, reason: str, error: BaseException | None = None
    ) -> None:
        """Make `delivery` a stored dead letter. Whoever awaits it is given `error`."""
        row = delivery.row
        _, shard, kind, key, message, arguments, *_ = row
        id = self.compose(kind, key, message, arguments).id if row.due else row.id
        now = self.system.clock.wall()
        dead = DeadLetterRow(
            id, shard, kind, key, message, arguments, reason, now, row.once, row.baggage
        )
        self.writer.put(DEAD_LETTERS, dead)
        self.settle(delivery, None, error or ActorStopped(reason))
        self.system.events.dead_letter(
            path_of(kind, key), message, (), as_kwargs(arguments), reason, id
        )

    def answered(self, reply: MailRow) -> None:
        """Give an asker in this process the reply that came through the store."""
        try:
            answer = unpack(reply.arguments, "A reply", Answer)
        except EncodingError as damage:  # the rest of the inbox must still be delivered
            self.warn_once(str(damage))
            return
        if (future := self._asked.get(answer.token)) is not None:
            _resolve(future, answer.value, answer.failure())

    def refuse_requests(self, error: Exception) -> None:
        for future in list(self._asked.values()):
            _resolve(future, None, error)

    # Mail that is read from the store

    def found(self, row: MailRow) -> Delivery:
        """A delivery for a row of the mail table, which the process may have died under.

        The first time that it is found is counted now, so that a whole page shares one commit.
        After that its actor counts each delivery as its turn comes.
        """
        delivery = Delivery(self, row, stored=True)
        if row.deliveries:
            delivery.uncounted = True
        elif row.position <= self.inherited:
            self.count_delivery(delivery)
        return delivery

    def count_delivery(self, delivery: Delivery) -> None:
        """Put on record, before its handler runs, that the process may die under `delivery`."""
        delivery.row = delivery.row._replace(deliveries=delivery.row.deliveries + 1)
        delivery.uncounted, delivery.counted = False, True
        self.store(delivery)


def _resolve(
    future: asyncio.Future[bytes | None], value: bytes | None, error: BaseException | None
) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)
