"""Sees to a durable actor's next message when it cannot simply be handled.

It may not be committed yet, have been answered before under its `once` key, no longer fit its
handler, or be the one that keeps killing the process. None of this waiting counts against a budget.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from regrow.actors.calls import is_message
from regrow.actors.durable.backlog import mail_of
from regrow.actors.errors import ActorCrashed, Conflict
from regrow.actors.log import LET_THROUGH
from regrow.actors.mail.delivery import DELETE, STOP, Answer, Delivery
from regrow.actors.mailbox import Message
from regrow.storage.codec import decode_error, unpack
from regrow.storage.codec.attributes import text_of
from regrow.storage.errors import EncodingError, StoreError
from regrow.storage.retry import THROUGH_OUTAGES
from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import MAIL, ONCE, MailRow

if TYPE_CHECKING:
    from regrow.actors.durable.cell import DurableCell

MOST_DEATHS = 5
_LEASE_POLL = 0.05
_BURIED_AT_ONCE = 100
_NO_MESSAGE: Message = ("", (), None, None)


def _is_one_of(message: Message, ids: set[str]) -> bool:
    return isinstance(message[3], Delivery) and message[3].row.id in ids


class Porter:
    def __init__(self, keeper: "DurableCell", message: Message | None) -> None:
        self.durability = keeper
        self.cell = keeper.cell
        self.router = keeper.router
        self.message = message or _NO_MESSAGE  # without one, it has a backlog to read
        self.must_read = keeper.must_read(message)

    def attend(self) -> None:
        """Deal with the first thing that is in the way. The cell then asks its keeper again."""
        keeper, router, delivery = self.durability, self.router, self.message[3]
        writer = router.writer
        if not isinstance(delivery, Delivery):
            delivery = None
        if self.must_read:
            self._wait(self._read_backlog)
        elif not keeper.loaded and keeper.parked is None:
            self._pass_on(delivery)
        elif not router.active() or keeper.shard in router.handover.held:
            self._wait(self.cell.system.clock.sleep, _LEASE_POLL)
        elif delivery is not None and delivery.needs > writer.confirmed:
            writer.after(self.cell.poke, delivery.needs)
        elif delivery is not None and delivery.row.message in (STOP, DELETE):
            self._wait(self._obey, delivery)
        elif keeper.parked is not None:
            self._refuse(delivery, keeper.parked)
        elif writer.crowded or delivery is None:
            writer.after(self.cell.poke)
        elif delivery.void:
            self._take()
        elif self._is_for_other_code(delivery):
            self._take()
            router.hand_back(delivery)
            if keeper.backlog is not None:
                keeper.backlog.skipped.add(delivery.row.message)
            what = f"{keeper.state_store.actor_class.__name__}.{delivery.row.message}"
            router.warn_once(f"Mail for {what} waits, as this process has no code for it.")
        elif delivery.call is None:  # else the poison guard keeps it out, and pokes the cell
            self._wait(self._check, delivery)

    def _is_for_other_code(self, delivery: Delivery) -> bool:
        """In a rolling deploy, the shard's next owner may have the handler that we lack."""
        among_others = delivery.stored and not self.router.ownership.sole
        return among_others and not is_message(
            self.durability.state_store.actor_class, delivery.row.message
        )

    def _wait(self, work: Callable[..., Awaitable[None]], *args: object) -> None:
        keeper = self.durability

        async def attempt() -> None:
            try:
                await work(*args)
            except StoreError as error:
                delivery = self.message[3]
                if self.message is _NO_MESSAGE and self.cell.queued:
                    return  # and see to the one that has come meanwhile
                if not isinstance(delivery, Delivery) or delivery.stored:
                    raise
                if self._take():  # unlike stored mail, an ask has somebody who can be told
                    delivery.set_exception(error)

        def resume(task: asyncio.Task[None]) -> None:
            if keeper.waiting is not task:
                return
            keeper.waiting = None
            if task.cancelled() or task.exception() is None:
                self.cell.poke()

        keeper.waiting = self.cell.system.task(self.router.writer.retry.repeating(attempt))
        keeper.waiting.add_done_callback(resume)

    async def _read_backlog(self) -> None:
        keeper = self.durability
        if keeper.shard not in self.router.local:  # its rows may be on their way here in memory
            await self.cell.system.clock.sleep(_LEASE_POLL)
        elif keeper.backlog is not None:
            await keeper.backlog.read()

    def _take(self) -> bool:
        """Take the message out of the mailbox, unless its sender or a policy has already."""
        taken = self.cell.withdraw(self.message)
        self.cell.poke()
        return taken

    def _pass_on(self, delivery: Delivery | None) -> None:
        """This actor runs in another process, or is about to be loaded here."""
        if self.router.owns(self.durability.shard):
            return
        self._take()
        if delivery is None:
            self.cell.system.task(self.durability.ref._forward(self.message))
        else:
            self.router.hand_back(delivery)

    def _refuse(self, delivery: Delivery | None, parked: EncodingError) -> None:
        """Askers are told why it is parked. Other mail stays in the store for the mended code."""
        self._take()
        if delivery is None:
            self.cell.dismiss(self.message, EncodingError(*parked.args))
        elif delivery.awaited or not delivery.stored:
            delivery.set_exception(EncodingError(*parked.args))
        else:
            self.router.hand_back(delivery)

    async def _obey(self, delivery: Delivery) -> None:
        """Carry out a `STOP` or a `DELETE`."""
        keeper, router = self.durability, self.router
        address: list[Condition] = [("kind", "=", keeper.kind), ("key", "=", keeper.key)]
        deleting, timers = delivery.row.message == DELETE, []
        if deleting:
            if not keeper.loaded:
                await self._bury_mail_before(delivery)
            query = Query(MAIL, [*address, ("due", "!=", 0.0)], without=("arguments",))
            timers = await router.writer.select(query, retry=THROUGH_OUTAGES)
        if not self._take():
            return
        if deleting:
            for timer in timers:
                router.cancel(keeper.kind, keeper.key, timer.id)
            router.writer.delete(ONCE, keeper.kind, keeper.key)
            keeper.state_store.delete()
            keeper.loaded, keeper.parked = False, None  # so that on_stop cannot write it back
        self.cell.leave()
        self.cell.until_down().then(lambda _: router.settle(delivery))

    async def _bury_mail_before(self, order: Delivery) -> None:
        """It was kept for a parked actor, and must not reach the new one under that key."""
        keeper, router = self.durability, self.router
        where = [*mail_of(keeper.kind, keeper.key), ("position", "<", order.row.position)]
        query = Query(MAIL, where, ("position",), limit=_BURIED_AT_ONCE)
        while letters := await router.writer.select(query, retry=THROUGH_OUTAGES):
            ids = {letter.id for letter in letters}
            self.cell.take_out(lambda each: _is_one_of(each, ids))  # noqa: B023
            for letter in letters:
                delivery = Delivery(router, letter)
                delivery.stored = True
                router.dead_letter(
                    delivery, f"{self.cell.path} was deleted before it could handle this."
                )

    async def _check(self, delivery: Delivery) -> None:
        """Settle `delivery` without its handler, or set `delivery.call` to let that run."""
        router, letter = self.router, delivery.row
        try:
            call = self._decode(letter)
            if letter.once is not None and await self._answer_again(delivery, letter.once):
                return
        except StoreError:
            raise
        except Exception as error:
            if self._take():
                delivery.set_exception(error)
            return
        deaths = letter.deliveries + 1  # its first delivery was not counted
        if delivery.suspect and deaths >= MOST_DEATHS:
            reason = f"The process died {MOST_DEATHS} times while it was being handled."
            if self._take():
                router.dead_letter(delivery, reason, ActorCrashed(reason))
        elif not delivery.void:
            delivery.call = call

    def _decode(self, letter: MailRow) -> tuple[tuple[Any, ...], dict[str, Any]]:
        try:
            return self.durability.ref._decode(letter)
        except (Exception, *LET_THROUGH):
            raise
        except BaseException as error:
            what = f"The call of {letter.message} on {self.cell.path}"
            raise EncodingError(f"{what} cannot be read: {text_of(error)}.") from error

    async def _answer_again(self, delivery: Delivery, once: str) -> bool:
        """Repeat the reply that is remembered under `once`. False if there is none."""
        keeper = self.durability
        row = await self.router.writer.fetch(ONCE, keeper.kind, keeper.key, once)
        if row is None:
            return False
        answer = unpack(row.answer, f"The reply that {self.cell.path} kept for {once!r}", Answer)
        if not self._take():
            return True
        if row.message != delivery.row.message:
            text = f"{self.cell.path} used the key {once!r} for {row.message}."
            delivery.set_exception(Conflict(f"{text} Give {delivery.row.message} its own."))
        else:
            error = None if answer.error is None else decode_error(answer.error)
            self.router.settle(delivery, answer.value, error)
        return True
