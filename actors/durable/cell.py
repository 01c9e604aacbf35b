"""Makes each message of one durable actor a transaction."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from regrow.actors.ambient import beside, current_transaction
from regrow.actors.durable.address import DurableRef
from regrow.actors.durable.backlog import PAGE_BYTES, PAGE_MESSAGES, Backlog
from regrow.actors.durable.porter import MOST_DEATHS, Porter
from regrow.actors.durable.state_store import StateStore
from regrow.actors.durable.transaction import Transaction
from regrow.actors.errors import ActorStopped, BudgetExceeded
from regrow.actors.log import LET_THROUGH, logger
from regrow.actors.mail.delivery import DELETE, REDELIVERY, Answer, Delivery
from regrow.actors.mail.poison import GuardedWork
from regrow.actors.mail.router import PROCESS
from regrow.actors.mailbox import Message, arguments_of
from regrow.actors.node import RUNNING, STARTING, Killed
from regrow.storage.codec import encode_error, pack
from regrow.storage.codec.attributes import text_of
from regrow.storage.errors import DefinitionError, EncodingError, Rejected, StoreError
from regrow.storage.table import shard_of
from regrow.storage.tables.actors import MAIL, ONCE, OnceRow

if TYPE_CHECKING:
    from regrow.actors.cell import Cell
    from regrow.actors.durable.services import DurableServices

_MOST_CUTS = 5  # after that many interruptions a letter counts as their cause, and is buried


class DurableCell:
    """Its cell calls `load`, then for each message `may_run`, `begin` and `finish`."""

    __slots__ = (
        *("cell", "services", "router", "kind", "key", "shard", "ref", "state_store"),
        *("loaded", "parked", "transaction", "on_rest", "on_end", "waiting", "backlog", "guarded"),
    )

    def __init__(self, cell: "Cell", services: "DurableServices", kind: str, key: str) -> None:
        actor_class: Any = cell.settings.kind
        self.cell = cell
        self.services = services
        self.router = services.router
        self.kind = kind
        self.key = key
        self.shard = shard_of(kind, key)
        self.ref: DurableRef[Any] = DurableRef(cell.system.directory, kind, key, actor_class)
        memory: type[StateStore] = getattr(actor_class, "_regrow_state_store", StateStore)
        self.state_store = memory(self.router, services.codecs, actor_class, kind, key)
        self.loaded = False  # else its shard is elsewhere, or its state is `parked`
        self.parked: EncodingError | None = None
        self.transaction: Transaction | None = None
        self.on_rest: Callable[[Cell], None] | None = None  # its mailbox has run empty
        self.on_end: Callable[[DurableCell], None] | None = None
        self.waiting: asyncio.Task[None] | None = None  # for the store, outside any budget
        self.backlog: Backlog | None = None
        self.guarded: tuple[Delivery, GuardedWork] | None = None  # its next or running message
        cell.durability, cell.special = self, True

    def address(self) -> DurableRef[Any]:
        """For a `Ref` into the tree. A durable sender's mail is kept for the next actor there."""
        if self.cell.closed and current_transaction() is None:
            raise self.cell.stopped()
        return self.ref

    def load(self) -> None:
        self.waiting = self.cell.system.task(self._load())

    async def _load(self) -> None:
        cell = self.cell
        self.parked = None
        if self.kind in self.services.kinds_with_unread:
            self.leave_unread()
        try:
            if self.router.client:  # it registered nothing, and yet has started a durable actor
                await self.router.ownership.stop_being_a_client()
                self.router.client = False
            if cell.restart_error is not None and any(each[0] == DELETE for each in cell.mail()):
                self.parked = EncodingError(f"{cell.path} cannot start, and is being deleted.")
            elif self.router.owns(self.shard):
                load = partial(self.state_store.load, cell.actor)
                await self.router.writer.retry.repeating(load, briefly=True)
                self.loaded = True
        except EncodingError as error:
            self._park(error)
        except (*LET_THROUGH, GeneratorExit):
            raise
        except BaseException as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            self.waiting = None
            cell.interrupt(error)
            return
        self.waiting = None
        cell.begin(dormant=not self.loaded)

    def unloaded(self) -> None:
        self.loaded, self.transaction = False, None
        self._leave_guard()
        if self.waiting is not None:
            self.waiting.cancel()
            self.waiting = None

    def ended(self) -> None:
        if self.on_end is not None:
            self.on_end(self)

    def stores_timers(self) -> bool:
        return self.cell.phase is not STARTING

    # The mailbox

    def deliver(self, delivery: Delivery) -> None:
        cell, letter = self.cell, delivery.row
        queued = cell.queued
        full = queued >= PAGE_MESSAGES or queued * len(letter.arguments) > PAGE_BYTES
        if (full or cell.closed) and delivery.stored and not letter.due:
            self.leave_unread(letter.position)
        else:
            cell.accept((letter.message, (), None, delivery))

    def leave_unread(self, position: int = 0) -> Backlog:
        """The store may hold mail for it, from `position` on, that is not in the mailbox."""
        if self.backlog is None:
            self.backlog = Backlog(self)
        self.backlog.leave(position)
        return self.backlog

    def must_read(self, message: Message | None) -> bool:
        return self.backlog is not None and self.loaded and self.backlog.precedes(message)

    def has_mail(self) -> bool:
        in_store = self.backlog is not None and self.backlog.is_due and self.parked is None
        return in_store or bool(self.cell.queued)

    def overflow(self, message: Message) -> bool:
        if self.backlog is not None:
            self.backlog.may_drop_oldest()
        return self.cell.overflow(message)

    def admitted(self, message: Message) -> None:
        """A `send` that waited for room in the mailbox has been let in, so store its letter."""
        delivery = message[3]
        if isinstance(delivery, Delivery) and delivery.future is None:
            self.router.store(delivery)

    def evict_mail(self) -> list[Delivery]:
        """Take every delivery from the mailbox, and from the senders who wait for room in it."""
        cell, deliveries = self.cell, []
        while taken := cell.take_out(lambda message: isinstance(message[3], Delivery)):
            deliveries += [message[3] for message in taken if isinstance(message[3], Delivery)]
        return deliveries

    def may_run(self, message: Message | None) -> bool:
        """Whether `message` can be handled at once or, with None, the actor can rest."""
        if self.guarded is not None and (message is None or message[3] is not self.guarded[0]):
            self._leave_guard()
        if self.backlog is not None and self.must_read(message):
            return False
        if message is None:
            if self.on_rest is not None:
                self.on_rest(self.cell)
            return True
        router, delivery = self.router, message[3]
        if not self.loaded or router.writer.crowded or self.waiting or not router.active():
            return False
        if self.shard in router.handover.held:
            return False
        if not isinstance(delivery, Delivery):
            return True
        if delivery.needs > router.writer.confirmed:
            return False
        if delivery.call is None and not (delivery.suspect or delivery.void or delivery.row.once):
            try:
                delivery.call = self.ref._decode(delivery.row)
            except LET_THROUGH:
                raise
            except BaseException:  # the porter tells its sender
                return False
        return delivery.call is not None and (not delivery.guarded or self._enter_guard(delivery))

    def _enter_guard(self, delivery: Delivery) -> bool:
        """Whether the poison guard lets `delivery` run, and its delivery is on record."""
        cell, router = self.cell, self.router

        def count(change: int) -> None:
            if delivery.counted and not delivery.void:
                deliveries = delivery.row.deliveries + change
                delivery.row = delivery.row._replace(deliveries=deliveries)
                router.writer.update(MAIL, (delivery.row.id,), deliveries=deliveries)

        if self.guarded is None:
            last_try = delivery.row.deliveries + delivery.suspect >= MOST_DEATHS - 1
            work = GuardedWork(last_try, cell.settings.limits.time, lambda: cell, cell.poke, count)
            self.guarded = delivery, work
        if not router.poison.enter(self.guarded[1]):
            return False
        if delivery.suspect:
            router.count_delivery(delivery)
            return False
        return True

    def _leave_guard(self) -> None:
        if self.guarded is not None:
            work, self.guarded = self.guarded[1], None
            self.router.poison.leave(work)

    def prepare(self, message: Message | None) -> None:
        """`message` may not run yet. Have the cell poked when that may have changed."""
        if self.waiting is None:
            Porter(self, message).attend()

    # The transaction

    def begin(self, message: Message) -> tuple[tuple[Any, ...], dict[str, Any] | None]:
        delivery = message[3]
        if isinstance(delivery, Delivery):
            assert delivery.call is not None
            self.transaction = Transaction(self.router, delivery.row)
            call, delivery.call = delivery.call, None  # the handler may change its arguments
            return call
        self.transaction = Transaction(self.router, None)
        return arguments_of(message)

    async def save(self) -> None:
        cell = self.cell
        if cell.fault is not None or not self.loaded:
            raise ActorStopped(f"{cell.path} is being stopped, and can save nothing more.")
        if self.transaction is not None and beside.get():
            raise DefinitionError(
                "ctx.save() in a ctx.task would commit half of the message that is running."
                " Tell the actor a message that makes the change."
            )
        self._write()
        if self.transaction is not None:
            self.transaction.hand_over()
        await self.router.writer.committed()

    def finish(
        self, message: Message, result: object, error: BaseException | None, faulted: bool
    ) -> BaseException | None:
        """Commit or roll back. Returns the error that crashes the actor, or a `Rejected`."""
        delivery = message[3]
        transaction, self.transaction = self.transaction, None
        if self.guarded is not None:
            self._leave_guard()
        if not self.loaded or transaction is None:  # its shard was lost under it
            return error
        if not isinstance(delivery, Delivery):
            return self._finish_unstored(message, transaction, result, error)
        if error is None:
            try:
                once = delivery.row.once
                wanted = delivery.awaited or (once and not once.startswith(REDELIVERY))
                value = self._encode_reply(delivery, result) if wanted else None
                self._write()
            except EncodingError as refusal:
                self._roll_back()
                self._fail(delivery, refusal, refusal)
                return None
            # A reply waits only for what was handed over before it. A timer has no reply, and its
            # next tick must be stored before the handler's cancel of it.
            if not delivery.row.due:
                transaction.write_out()
            self._settle(delivery, value, None)
            transaction.hand_over()
            return None
        self._roll_back()
        self._finish_failed(message, delivery, error, faulted)
        return error

    def _finish_failed(
        self, message: Message, delivery: Delivery, error: BaseException, faulted: bool
    ) -> None:
        """Consume `delivery`, try it again, leave it for the next start, or bury it."""
        cell = self.cell
        if isinstance(error, Rejected):
            if not delivery.awaited:
                cell.answer((message[0], (), None, None), None, error)
            self._settle(delivery, None, error)
        elif delivery.stored and self._was_cut_off(delivery, error, faulted):
            if delivery.row.deliveries and not delivery.void:
                self.router.writer.update(MAIL, (delivery.row.id,), deliveries=0)
                delivery.counted = delivery.guarded = False
            cell.mail().appendleft(message)
        elif delivery.stored and cell.system.closing and isinstance(error, ActorStopped):
            # What it needed has shut down before it. The mail behind it must not overtake it.
            for each in (delivery, *self.evict_mail()):
                self.router.hand_back(each)
            self.leave_unread().put_off = True
        else:
            self._fail(delivery, error, cell.for_asker(message[0], error))

    # These three run users' code, such as a `__post_init__`, where nothing may escape.

    def _encode_reply(self, delivery: Delivery, result: object) -> bytes:
        try:
            return self.ref._encode_result(delivery.row, result)
        except (EncodingError, *LET_THROUGH):
            raise
        except BaseException as error:
            what = f"The reply of {self.cell.path} to {delivery.row.message}"
            raise EncodingError(f"{what} cannot be stored: {text_of(error)}.") from error

    def _write(self) -> None:
        try:
            self.state_store.write(self.cell.actor)
        except (EncodingError, *LET_THROUGH):
            raise
        except BaseException as error:
            text = f"{self.state_store.what} cannot be stored: {text_of(error)}."
            raise EncodingError(text) from error

    def _roll_back(self) -> None:
        try:
            self.state_store.roll_back(self.cell.actor)
        except LET_THROUGH:
            raise
        except BaseException as error:
            text = f"{self.state_store.what} could not be rolled back: {text_of(error, str)}"
            self._park(EncodingError(text))

    def _park(self, reason: EncodingError) -> None:
        """Its state does not fit its class, so it handles nothing until the code is mended."""
        self.loaded, self.parked = False, reason
        self.services.kinds_with_unread.add(self.kind)
        logger("regrow.actors", actor=self.cell.path).error("parked", reason=str(reason))

    def _was_cut_off(self, delivery: Delivery, error: BaseException, faulted: bool) -> bool:
        """Whether the failure was not its own doing. `faulted`: its handler was interrupted."""
        if isinstance(error, Killed):
            return faulted
        delivery.cuts += 1
        bystander = faulted and not isinstance(error, BudgetExceeded)
        return (bystander or isinstance(error, StoreError)) and delivery.cuts < _MOST_CUTS

    def _finish_unstored(
        self,
        message: Message,
        transaction: Transaction,
        result: object,
        error: BaseException | None,
    ) -> BaseException | None:
        """A hook, a tick, an exit notice, or mail that came before it was known to be durable."""
        cell = self.cell
        if error is None:
            try:
                self._write()
                transaction.hand_over()
            except EncodingError as refusal:
                error = refusal
        if error is not None:
            self._roll_back()
        if cell.phase is RUNNING:
            if error is None and isinstance(message[3], asyncio.Future):
                self.router.writer.watch(message[3])
                self.router.writer.after(lambda: cell.answer(message, result, None))
            else:
                cell.answer(message, result, error)
        return error

    def _settle(self, delivery: Delivery, value: bytes | None, refusal: Rejected | None) -> None:
        letter = delivery.row
        if letter.once is not None:
            answer = pack(Answer(None, value, None if refusal is None else encode_error(refusal)))
            now = self.cell.system.clock.wall()
            row = OnceRow(self.kind, self.key, letter.once, self.shard, letter.message, answer, now)
            self.router.writer.put(ONCE, row)
        self.router.settle(delivery, value, refusal)

    def _fail(self, delivery: Delivery, error: BaseException, reply: BaseException) -> None:
        """A caller's own ask is answered with the error. Stored mail is kept, as a dead letter."""
        back = delivery.return_address()
        if delivery.awaited and (delivery.future or (back is not None and back[0] == PROCESS)):
            self.router.settle(delivery, None, reply)
        else:
            self.router.dead_letter(delivery, f"Its handler failed: {text_of(error)}", reply)
