"""The post office for durable addresses. It hides which process owns which shard.

A letter for a shard of ours is a row of the mail table until it is consumed, and is delivered from
memory. One for any other shard is appended to the inbox, from which its owner moves it into the
mail table. An ask that stays within the process is never stored.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from regrow.actors.durable.handover import Handover
from regrow.actors.durable.parcel import REPLY, Answer, Parcel, Recipient
from regrow.actors.durable.timers import StoredTimers
from regrow.actors.errors import ActorStopped
from regrow.actors.log import logger
from regrow.actors.system import System
from regrow.storage.codec import decode_error, encode_error, pack, readable, unpack
from regrow.storage.errors import EncodingError, StoreError
from regrow.storage.ownership import Ownership
from regrow.storage.table import SHARDS, Condition, Query, shard_of
from regrow.storage.tables.actors import DEAD_LETTERS, INBOX, MAIL, DeadLetterRow, InboxRow, Letter
from regrow.storage.writer import Writer

PROCESS = "@process"  # the kind of a `reply_to` whose key is an epoch
_CANCEL = "!cancel"  # to the owner of a timer, under the timer's id
_PAGE = 1_000


def inbox_row(letter: Letter, now: float) -> InboxRow:
    return InboxRow(0, letter.shard, letter.kind, letter.key, pack(list(letter)), now)


def path_of(kind: str, key: str) -> str:
    return key if kind == "/" else f"/{kind}/{key}"


class Post:
    def __init__(self, system: System, writer: Writer, *, client: bool) -> None:
        self.system = system
        self.writer = writer
        self.client = client
        self.ownership = Ownership(writer.store, writer, self, client=client)
        self.recipients: dict[str, Recipient] = {}
        self.on_request: Callable[[Letter], object] = bool  # takes those for the process itself
        # The kinds whose recipients read stored mail for themselves, once told where there is some.
        self.on_mail_found: dict[str, Callable[[frozenset[int]], None]] = {}
        self.on_left_unread: Callable[[Letter], object] = bool  # stored while `sealed`
        self.on_poll: Callable[[], object] = bool  # another process may have published events
        self.timers = StoredTimers(self)
        self.handover = Handover(system.clock)
        self.local: set[int] = set()  # shards whose mail is delivered at once
        self.sealed = False  # shutting down: what `send` stores waits for the next start
        self._arriving: dict[int, list[Parcel]] = {}  # mail that waits behind a shard's backlog
        self._leaving: frozenset[int] = frozenset()
        self._releases = 0
        self._asked: dict[str, asyncio.Future[bytes | None]] = {}
        self._prefix = f"{system.random.getrandbits(48):012x}"
        self._position = 0
        self._inherited = 0  # mail up to this position was left by an earlier owner
        self._warned: set[str] = set()

    def owns(self, shard: int) -> bool:
        return shard in self.local or shard in self._arriving

    def active(self) -> bool:
        """False while another process may be taking over: start nothing."""
        return self.ownership.valid()

    def letter(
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
    ) -> Letter:
        if self.system.baggage is not None and baggage is None and not due and message != REPLY:
            baggage = self.system.baggage.encode()
        # Microseconds, made to rise strictly: one sender's order then holds across processes.
        position = max(self._position + 1, self.system.clock.stamp())
        self._position = position
        return Letter(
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

    # Sending

    def send(self, letter: Letter) -> None:
        """Store `letter`, in one commit with the caller's other writes, and have it delivered."""
        shard = letter.shard
        if self.owns(shard) or (letter.due and shard in self._leaving):
            parcel = Parcel(self, letter)
            self.store(parcel)
            if letter.due:
                self.timers.add(parcel)
            elif self.sealed:
                self.on_left_unread(letter)
            else:
                self.deliver(parcel)
        else:
            self.writer.append(INBOX, inbox_row(letter, self.system.clock.wall()))

    def store(self, parcel: Parcel) -> None:
        self.writer.put(MAIL, parcel.letter)
        parcel.stored, parcel.needs = True, self.writer.handed

    def cancel(self, kind: str, key: str, id: str) -> None:
        """Drop the timer `id` of that address, if there is one."""
        shard = shard_of(kind, key)
        if self.owns(shard) or shard in self._leaving:
            self.timers.drop(id)
            self.writer.delete(MAIL, id)
        else:
            self.send(self.letter(kind, key, _CANCEL, pack(None), id=id))

    async def request(self, letter: Letter) -> bytes | None:
        """Deliver `letter`, and return or raise its outcome once that is committed."""
        parcel = self.open_request(letter)
        assert parcel.future is not None
        if self.owns(letter.shard):
            self.deliver(parcel)
        else:
            self.hand_back(parcel)
        return await parcel.future

    def open_request(self, letter: Letter) -> Parcel:
        if self.system.closed:
            raise ActorStopped("The runtime has been closed.")
        future = self._asked[letter.id] = self.system.loop.create_future()
        self.writer.watch(future)
        future.add_done_callback(lambda _: self._asked.pop(letter.id, None))
        return Parcel(self, letter, future)

    def deliver(self, parcel: Parcel) -> None:
        letter = parcel.letter
        if letter.shard not in self.local:
            if (waiting := self._arriving.get(letter.shard)) is None:
                self.hand_back(parcel)
            else:
                waiting.append(parcel)
        elif (recipient := self.recipients.get(letter.kind)) is not None:
            recipient.deliver(parcel)
        else:
            if not parcel.stored:
                parcel.letter = self._addressed_back(letter)
                self.store(parcel)
            self._warn_of_no_code(letter.kind)

    def hand_back(self, parcel: Parcel) -> None:
        """Leave `parcel` to whoever owns its shard next."""
        if parcel.stored:
            self.timers.landed(parcel)
            if parcel.counted and not parcel.void:  # and yet the process has not died
                letter = parcel.letter
                self.writer.update(MAIL, (letter.id,), deliveries=letter.deliveries - 1)
        elif self.system.closing and self.owns(parcel.letter.shard):
            parcel.set_exception(ActorStopped("The runtime is shutting down."))
        else:
            letter = self._addressed_back(parcel.letter) if parcel.future else parcel.letter
            self.writer.append(INBOX, inbox_row(letter, self.system.clock.wall()))
            self.warn_if_unserved()

    def warn_if_unserved(self) -> None:
        """A runtime whose author forgot to register anything would otherwise hang in silence."""
        if self.client and self.ownership.sole:
            self.warn_once(
                "A request waits, as no process with code for it has this store open. To do the"
                " work here, pass Runtime(entities=[...], workflows=[...])."
            )

    def _addressed_back(self, letter: Letter) -> Letter:
        return letter._replace(reply_to=pack([PROCESS, str(self.ownership.epoch), letter.id]))

    def _warn_of_no_code(self, kind: str) -> None:
        self.warn_once(f"Mail for {kind} waits, as this process has no code for it.")

    def warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < 1_000:
            self._warned.add(text)
            logger("regrow.store").warning(text)

    # Outcomes

    def settle(
        self, parcel: Parcel, value: bytes | None = None, error: BaseException | None = None
    ) -> None:
        """Consume `parcel`, and answer it once all that was handed to the writer is committed."""
        letter = parcel.letter
        if letter.due:
            self.timers.consumed(parcel)
        elif parcel.stored:
            self.writer.delete(MAIL, letter.id)
        if (future := parcel.future) is not None:
            self.writer.after(lambda: _resolve(future, value, error))
        elif (return_address := parcel.return_address()) is not None:
            kind, key, token = return_address
            answer = pack(Answer(token, value, None if error is None else encode_error(error)))
            reply = self.letter(kind, key, REPLY, answer)
            if kind != PROCESS:
                self.send(reply)
            elif int(key) == self.ownership.epoch:
                self.writer.after(lambda: self._answered(reply))
            else:
                reply = reply._replace(shard=SHARDS + int(key))
                self.writer.append(INBOX, inbox_row(reply, self.system.clock.wall()))

    def bury(self, parcel: Parcel, reason: str, error: BaseException | None = None) -> None:
        """Make `parcel` a stored dead letter. Whoever awaits it is given `error`."""
        letter = parcel.letter
        _, shard, kind, key, message, arguments, *_ = letter
        id = self.letter(kind, key, message, arguments).id if letter.due else letter.id
        now = self.system.clock.wall()
        row = DeadLetterRow(
            id, shard, kind, key, message, arguments, reason, now, letter.once, letter.baggage
        )
        self.writer.put(DEAD_LETTERS, row)
        self.settle(parcel, None, error or ActorStopped(reason))
        shown = readable(arguments)
        named = shown if isinstance(shown, dict) else {"arguments": shown}
        self.system.events.bury(path_of(kind, key), message, (), named, reason, id)

    def _answered(self, reply: Letter) -> None:
        answer = unpack(reply.arguments, "A reply", Answer)
        if (future := self._asked.get(answer.token)) is not None:
            error = None if answer.error is None else decode_error(answer.error)
            _resolve(future, answer.value, error)

    def refuse_requests(self, error: Exception) -> None:
        for future in list(self._asked.values()):
            _resolve(future, None, error)

    # What `Ownership` calls

    async def acquire(self, shards: frozenset[int]) -> None:
        for shard in shards:
            self._arriving[shard] = []
        mine: Condition = ("shard", "in", sorted(shards))
        mail: list[Condition] = [("due", "=", 0.0), mine]
        newest = Query(MAIL, mail, ("position",), descending=True, limit=1, without=("arguments",))
        for letter in await self.writer.select(newest, patient=True):
            self._inherited = max(self._inherited, letter.position)
            self._position = max(self._position, letter.position)  # the clock may have gone back
        inbox = Query(INBOX, [mine], ("number",), limit=_PAGE)
        while rows := await self.writer.select(inbox, patient=True):
            for parcel in self._take_in(rows):
                self._position = max(self._position, parcel.letter.position)
            if len(rows) < _PAGE:
                break
        counts = await self.writer.count(Query(MAIL, mail), ("kind",), patient=True)
        kinds = [kind for (kind,) in counts]
        found = []
        if others := [k for k in kinds if k in self.recipients and k not in self.on_mail_found]:
            theirs = Query(MAIL, [*mail, ("kind", "in", others)], ("position",))
            found = await self.writer.select(theirs, patient=True)
        for recipient in self._each_recipient():
            await recipient.acquire(shards)
        later = [parcel for shard in sorted(shards) for parcel in self._arriving.pop(shard)]
        in_memory = {parcel.letter.id for parcel in later}
        parcels = [self.found(letter) for letter in found if letter.id not in in_memory]
        self.local |= shards
        for kind in sorted(kinds):
            if kind in self.on_mail_found:
                self.on_mail_found[kind](shards)
            elif kind not in self.recipients:
                self._warn_of_no_code(kind)
        for parcel in (*parcels, *later):
            self.deliver(parcel)
        self.timers.reload()

    def found(self, letter: Letter) -> Parcel:
        """A first recovery is counted for a page in one commit; later ones letter by letter."""
        parcel = Parcel(self, letter)
        parcel.stored = True
        if letter.deliveries:
            parcel.suspect = True
        elif letter.position <= self._inherited:
            self.count_delivery(parcel)
        return parcel

    def count_delivery(self, parcel: Parcel) -> None:
        """Put on record, before its handler runs, that the process may die under `parcel`."""
        parcel.letter = parcel.letter._replace(deliveries=parcel.letter.deliveries + 1)
        parcel.suspect, parcel.counted = False, True
        self.store(parcel)

    def spare(self, count: int) -> frozenset[int]:
        return self.handover.spare(self.local, count)

    async def release(self, shards: frozenset[int]) -> None:
        self._releases += 1
        self.local -= shards
        self._leaving = shards
        self.timers.reload()
        await asyncio.gather(*(each.release(shards) for each in self._each_recipient()))
        self._leaving = frozenset()

    def lose(self) -> None:
        self.local.clear()
        self._arriving.clear()
        self._leaving = frozenset()
        self.timers.clear()
        for recipient in self._each_recipient():
            recipient.abort()
        cause = self.writer.failure or "This process lost its place in the store."
        self.refuse_requests(StoreError(f"Not confirmed, though it may have landed. {cause}"))

    async def poll(self) -> None:
        self.on_poll()
        while True:
            replies = SHARDS + self.ownership.epoch
            shards = [replies] if self.sealed else [*sorted(self.local), replies]
            query = Query(INBOX, [("shard", "in", shards)], ("number",), limit=_PAGE)
            releases = self._releases
            rows = await self.writer.select(query, patient=True)
            if releases != self._releases:  # another owner may have taken some of them since
                continue
            for parcel in self._take_in(rows):
                self.deliver(parcel)
            if len(rows) < _PAGE:
                return

    def _take_in(self, rows: Iterable[InboxRow]) -> list[Parcel]:
        parcels = []
        for row in rows:
            self.writer.delete(INBOX, row.number)
            try:
                letter = Letter(*unpack(row.letter, f"A letter for {row.kind} {row.key!r}"))
            except (EncodingError, TypeError) as error:
                damaged = self.letter(row.kind, row.key, "(unreadable)", pack(None))
                self.bury(Parcel(self, damaged), str(error))
                continue
            if row.shard >= SHARDS:
                (self._answered if letter.message == REPLY else self.on_request)(letter)
            elif letter.message == _CANCEL:
                self.cancel(letter.kind, letter.key, letter.id)
            elif letter.due:
                self.send(letter)
            else:
                parcels.append(parcel := Parcel(self, letter))
                self.store(parcel)
                parcel.needs = 0  # the inbox row was committed, so it may be seen at once
        return parcels

    def _each_recipient(self) -> list[Recipient]:
        return list({id(each): each for each in self.recipients.values()}.values())


def _resolve(
    future: asyncio.Future[bytes | None], value: bytes | None, error: BaseException | None
) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)
