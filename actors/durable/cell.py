"""Makes each message of one durable actor a transaction, and clears the way for it first.

None of the waiting before a handler begins counts against a budget.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from regrow.actors.ambient import acts_unprompted, beside, current_transaction
from regrow.actors.baggage import split_deadline
from regrow.actors.calls import is_message, lacking
from regrow.actors.cell import Cell
from regrow.actors.durable.address import DurableRef, StoredTimer
from regrow.actors.durable.backlog import PAGE_BYTES, PAGE_MESSAGES, Backlog, mail_of
from regrow.actors.durable.state_store import StateStore
from regrow.actors.durable.transaction import MessageTransaction
from regrow.actors.errors import ActorCrashed, ActorStopped, BudgetExceeded, Conflict
from regrow.actors.events import CallArguments
from regrow.actors.log import LET_THROUGH, handler_failed, logger
from regrow.actors.mail.delivery import DELETE, REDELIVERY, STOP, Answer, Delivery, delivery_of
from regrow.actors.mail.poison import GuardedWork
from regrow.actors.mail.router import PROCESS
from regrow.actors.mailbox import Blocker, overdue
from regrow.actors.messages.message import Message, arguments_of, name_of, receipt_of
from regrow.actors.messages.receipts import TOLD
from regrow.actors.node import RUNNING, STARTING, Killed
from regrow.storage.codec import Signature, encode_error, pack, unpack
from regrow.storage.codec.attributes import text_of
from regrow.storage.errors import DefinitionError, EncodingError, Rejected, StoreError
from regrow.storage.retry import THROUGH_OUTAGES
from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import MAIL, ONCE, MailRow, OnceRow

if TYPE_CHECKING:
    from regrow.actors.durable.services import DurableServices

_POISON_LIMIT = 5  # times that the process may die under one message
_MOST_INTERRUPTIONS = 5  # after that many a message counts as their cause, and is a dead letter
_MOST_OWN_IDS = 64
_LEASE_POLL = 0.05
_DEAD_LETTERS_AT_ONCE = 100
_COMMANDS = frozenset({STOP, DELETE})


def _is_one_of(ids: Container[str], message: Message) -> bool:
    return (delivery := delivery_of(message)) is not None and delivery.row.id in ids


@dataclass(slots=True)
class _Handler:
    """How one actor's calls of one message, and its replies, are stored and named in errors."""

    name: str
    function: object
    signature: Signature
    call: str
    reply: str


class DurableCell:
    """The `Durability` of one cell."""

    __slots__ = (
        *("cell", "services", "router", "kind", "key", "shard", "ref", "state_store"),
        *("loaded", "parked", "transaction", "on_rest", "own_ids", "waiting", "backlog"),
        *("guarded", "has_survived", "_latest"),
    )

    def __init__(
        self,
        cell: Cell,
        services: "DurableServices",
        kind: str,
        key: str,
        on_rest: Callable[[Cell], None] | None = None,
    ) -> None:
        actor_class: Any = cell.settings.kind
        self.cell = cell
        self.services = services
        self.router = services.router
        self.kind = kind
        self.key = key
        self.ref: DurableRef[Any] = DurableRef(cell.system.directory, kind, key, actor_class)
        state_store: type[StateStore] = getattr(actor_class, "_regrow_state_store", StateStore)
        self.state_store = state_store(cell, self.router, services.codecs, kind, key)
        self.shard = self.state_store.shard
        self.loaded = False  # else its shard is elsewhere, or its state is `parked`
        self.parked: EncodingError | None = None
        self.transaction: MessageTransaction | None = None
        self.on_rest = on_rest  # its mailbox has run empty
        self.waiting: asyncio.Task[None] | None = None  # for the store, outside any budget
        self.own_ids: tuple[str, ...] = ()  # of what it has lately sent itself unprompted
        self.backlog: Backlog | None = None
        self.guarded: tuple[Delivery, GuardedWork] | None = None  # its next or running message
        self.has_survived = False  # a message that an earlier process left
        self._latest: _Handler | None = None
        cell.make_durable(self)

    @staticmethod
    def of(cell: Cell) -> "DurableCell":
        assert isinstance(cell.durability, DurableCell)
        return cell.durability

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
            if cell.restart_error is not None and DELETE in map(name_of, cell.mail()):
                self.parked = EncodingError(f"{cell.path} cannot start, and is being deleted.")
            elif self.router.owns(self.shard):
                load = partial(self.state_store.load, cell.actor)
                await self.router.writer.retry.repeating(load, briefly=True)
                self.loaded = True
        except EncodingError as error:
            # A new owner may have written between its reads. If so, this wait is cancelled.
            while not self.router.active():
                await cell.system.clock.sleep(_LEASE_POLL)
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

    def went_down(self) -> None:
        self.loaded, self.transaction = False, None
        self._leave_guard()
        if self.waiting is not None:
            self.waiting.cancel()
            self.waiting = None

    def ended(self) -> None:
        if self.kind == "/":
            self.services.children.ended(self)

    def abort(self) -> None:
        """Its shard is lost, so it writes nothing more."""
        self.loaded = False
        self.evict_mail()

    def stores_timers(self) -> bool:
        return self.cell.phase is not STARTING

    def arm(
        self, delay: float, period: float | None, message: Any, call: CallArguments
    ) -> StoredTimer | None:
        """A stored timer, unless this one belongs in memory."""
        if not self.stores_timers():
            return None
        transaction, due = current_transaction(), self.cell.system.clock.wall() + delay
        row, _ = self.ref._compose(self.ref._services(), message, *call, due=due, period=period)
        (self.router.send if transaction is None else transaction.send)(row)
        return StoredTimer(self.ref, row.id)

    def note_sent(self, row: MailRow) -> None:
        if row.key == self.key and row.kind == self.kind and acts_unprompted(self.cell):
            self.own_ids = (*self.own_ids[1 - _MOST_OWN_IDS :], row.id)

    def is_unprompted(self, message: Message) -> bool:
        return _is_one_of(self.own_ids, message)

    # The mailbox

    def deliver(self, delivery: Delivery) -> None:
        cell, row = self.cell, delivery.row
        queued = cell.queued
        full = queued >= PAGE_MESSAGES or queued * len(row.arguments) > PAGE_BYTES
        if (full or cell.closed) and delivery.stored and not row.due:
            self.leave_unread(row.position)
        else:
            cell.accept(delivery.message())

    def leave_unread(self, position: int = 0) -> Backlog:
        """The store may hold mail for it, from `position` on, that is not in the mailbox."""
        if self.backlog is None:
            self.backlog = Backlog(self)
        self.backlog.leave(position)
        return self.backlog

    def has_mail(self) -> bool:
        in_store = self.backlog is not None and self.backlog.is_due and self.parked is None
        return in_store or bool(self.cell.queued)

    def overflow(self, message: Message) -> bool:
        if self.backlog is not None:
            self.backlog.may_drop_oldest()
        return self.cell.overflow(message)

    def admitted(self, message: Message) -> None:
        """A `send` that waited for room in the mailbox has been let in, so store its message."""
        if (delivery := delivery_of(message)) is not None and delivery.future is None:
            self.router.store(delivery)

    def evict_mail(self) -> list[Delivery]:
        """Take every delivery from the mailbox, and from the senders who wait for room in it."""
        deliveries: list[Delivery] = []
        while taken := self.cell.take_out(lambda message: delivery_of(message) is not None):
            deliveries += filter(None, map(delivery_of, taken))
        return deliveries

    # What stands between a message and its handler

    def blocker(self, message: Message | None) -> Blocker | None:
        """What keeps `message` from its handler or, with None, the actor from resting."""
        if self.guarded is not None and (message is None or message[3] is not self.guarded[0]):
            self._leave_guard()
        if self.backlog is not None and self.loaded and self.backlog.precedes(message):
            return Blocker.WAITING if self.waiting else Blocker.BACKLOG
        if message is None:
            if self.on_rest is not None:
                self.on_rest(self.cell)
            return None
        router, delivery = self.router, message[3]
        if self.waiting is not None:
            return Blocker.WAITING
        if not self.loaded and self.parked is None:
            return Blocker.NOT_LOADED
        if not router.ownership.valid() or self.shard in router.handover.held:
            return Blocker.LEASE
        if isinstance(delivery, Delivery):
            if delivery.needs > router.writer.confirmed:
                return Blocker.UNCOMMITTED
            if message[0] in _COMMANDS:
                return Blocker.COMMAND
        if not self.loaded:
            return Blocker.PARKED
        if router.writer.crowded:
            return Blocker.CROWDED
        if not isinstance(delivery, Delivery):
            return None
        if delivery.void:
            return Blocker.VOID
        row = delivery.row
        if row.baggage is not None and self._overdue(row) is not None:
            return Blocker.EXPIRED
        if delivery.call is None and not (delivery.uncounted or row.once):
            try:
                delivery.call = self._decode(row)
            except Exception:
                pass  # `_check` tells its sender
        if delivery.call is None:
            others_may_have_it = delivery.stored and not router.ownership.sole
            if others_may_have_it and not is_message(self.state_store.actor_class, message[0]):
                return Blocker.NO_HANDLER
            return Blocker.UNCHECKED
        return self._enter_guard(delivery) if delivery.uncounted or delivery.counted else None

    def resolve(self, blocker: Blocker, message: Message | None) -> None:
        """Deal with `blocker`, and have the cell poked when it may have gone."""
        cell, router = self.cell, self.router
        if blocker in (Blocker.WAITING, Blocker.POISON_GUARD):
            return  # each pokes the cell by itself
        if blocker is Blocker.BACKLOG or message is None:
            return self._wait(message, self._read_backlog)
        match blocker, delivery_of(message):
            case Blocker.NOT_LOADED, delivery:
                self._pass_on(message, delivery)
            case Blocker.LEASE, _:
                self._wait(message, partial(cell.system.clock.sleep, _LEASE_POLL))
            case Blocker.UNCOMMITTED, Delivery(needs=batch):
                router.writer.after(cell.poke, batch)
            case Blocker.COMMAND, Delivery() as delivery:
                self._wait(message, partial(self._obey, message, delivery))
            case Blocker.PARKED, delivery:
                self._refuse(message, delivery)
            case Blocker.CROWDED, _:
                router.writer.after(cell.poke)
            case Blocker.VOID, _:
                self._take(message)
            case Blocker.EXPIRED, Delivery() as delivery:
                if (error := self._overdue(delivery.row)) is None:  # the clock was set back
                    cell.poke()
                elif self._take(message):
                    delivery.set_exception(error)
            case Blocker.NO_HANDLER, Delivery() as delivery:
                self._leave_for_other_code(message, delivery)
            case Blocker.UNCHECKED, Delivery() as delivery:
                self._wait(message, partial(self._check, message, delivery))
            case _:
                raise AssertionError(f"Nothing resolves {blocker} for {cell.path}.")

    def _overdue(self, row: MailRow) -> TimeoutError | None:
        _, deadline = split_deadline(row.baggage)
        if deadline is None or self.cell.system.clock.wall() < deadline[0]:
            return None
        return overdue(self.cell.path, row.message, deadline[1], withdrawn=True)

    def _enter_guard(self, delivery: Delivery) -> Blocker | None:
        """The poison guard must let `delivery` run, and the delivery must be on record."""
        cell, router = self.cell, self.router

        def count(change: int) -> None:
            if not delivery.void:
                deliveries = delivery.row.deliveries + change
                delivery.row = delivery.row._replace(deliveries=deliveries)
                router.writer.update(MAIL, (delivery.row.id,), deliveries=deliveries)

        # Mail that is no timer has its first count from being found, whether or not it then ran.
        earlier = delivery.row.deliveries - delivery.counted
        has_deaths = earlier > (0 if delivery.row.due else 1)
        if self.guarded is None and (has_deaths or not self.has_survived):
            last_try, time = earlier + 2 >= _POISON_LIMIT, cell.settings.limits.time
            work = GuardedWork(last_try, time, lambda: cell, cell.poke, count, None, has_deaths)
            self.guarded = delivery, work
            router.poison.enter(work)
            delivery.needs = router.writer.handed  # what that has changed of the others' counts
        if self.guarded is not None and not router.poison.enter(self.guarded[1]):
            return Blocker.POISON_GUARD
        if delivery.uncounted:
            router.count_delivery(delivery)
        return Blocker.UNCOMMITTED if delivery.needs > router.writer.confirmed else None

    def _leave_guard(self) -> None:
        if self.guarded is not None:
            work, self.guarded = self.guarded[1], None
            self.router.poison.leave(work)

    def _wait(self, message: Message | None, work: Callable[[], Awaitable[None]]) -> None:
        """Do `work` on behalf of `message`, until the store lets it succeed."""

        async def attempt() -> None:
            try:
                await work()
            except StoreError as error:
                if message is None and self.cell.queued:
                    return  # and see to the one that has come meanwhile
                if message is None or (delivery := delivery_of(message)) is None or delivery.stored:
                    raise
                if self._take(message):  # unlike stored mail, an ask has somebody who can be told
                    delivery.set_exception(error)

        def resume(task: asyncio.Task[None]) -> None:
            if self.waiting is task:
                self.waiting = None
                if task.cancelled() or task.exception() is None:
                    self.cell.poke()

        self.waiting = self.cell.system.task(self.router.writer.retry.repeating(attempt))
        self.waiting.add_done_callback(resume)

    async def _read_backlog(self) -> None:
        if self.shard not in self.router.local:  # its rows may be on their way here in memory
            await self.cell.system.clock.sleep(_LEASE_POLL)
        elif self.backlog is not None and await self.backlog.read():
            self.backlog = None

    def _take(self, message: Message) -> bool:
        """Take `message` out of the mailbox, unless its sender or a policy has already."""
        taken = self.cell.withdraw(message)
        self.cell.poke()
        return taken

    def _pass_on(self, message: Message, delivery: Delivery | None) -> None:
        if self.router.owns(self.shard):
            return  # it is about to be loaded here
        self._take(message)
        if delivery is None:
            self.cell.system.task(self._forward(message))
        else:
            self.router.hand_back(delivery)

    async def _forward(self, message: Message) -> None:
        """Send on a message that was queued before its receiver was known to be durable."""
        receipt, (args, kwargs) = receipt_of(message), arguments_of(message)
        try:
            call = self.ref.send if receipt is None or receipt is TOLD else self.ref.ask
            result = await call(getattr(self.ref._class, name_of(message)), *args, **kwargs)
        except Exception as error:
            self.cell.dismiss(message, error)
        else:
            if receipt is not None and not receipt.done():
                receipt.set_result(result)

    def _refuse(self, message: Message, delivery: Delivery | None) -> None:
        """Askers are told why it is parked. Other mail stays in the store for the mended code."""
        assert self.parked is not None
        self._take(message)
        if delivery is not None and delivery.stored and not delivery.awaited:
            self.router.hand_back(delivery)
        else:
            self.cell.dismiss(message, EncodingError(*self.parked.args))

    def _leave_for_other_code(self, message: Message, delivery: Delivery) -> None:
        self._take(message)
        self.router.hand_back(delivery)
        if self.backlog is not None:
            self.backlog.skipped.add(name_of(message))
        self.router.warn_of_no_code(f"{self.state_store.actor_class.__name__}.{name_of(message)}")

    async def _obey(self, message: Message, command: Delivery) -> None:
        """Carry out a `STOP` or a `DELETE`."""
        router, kind, key = self.router, self.kind, self.key
        deleting, timers = name_of(message) == DELETE, []
        if deleting:
            if not self.loaded:
                await self._dead_letter_mail_before(command.row.position)
            where: list[Condition] = [("kind", "=", kind), ("key", "=", key), ("due", "!=", 0.0)]
            query = Query(MAIL, where, without=("arguments",))
            timers = await router.writer.select(query, retry=THROUGH_OUTAGES)
        if not self._take(message):
            return
        if deleting:
            for timer in timers:
                router.cancel(kind, key, timer.id)
            router.writer.delete(ONCE, kind, key)
            self.state_store.delete()
            self.loaded, self.parked = False, None  # so that on_stop cannot write it back
        self.cell.leave()
        self.cell.until_down().then(lambda _: router.settle(command))

    async def _dead_letter_mail_before(self, position: int) -> None:
        """It was kept for a parked actor, and must not reach the new one under that key."""
        router, reason = self.router, f"{self.cell.path} was deleted before it could handle this."
        where = [*mail_of(self.kind, self.key), ("position", "<", position)]
        query = Query(MAIL, where, ("position",), limit=_DEAD_LETTERS_AT_ONCE)
        while rows := await router.writer.select(query, retry=THROUGH_OUTAGES):
            self.cell.take_out(partial(_is_one_of, {row.id for row in rows}))
            for row in rows:
                router.dead_letter(Delivery(router, row, stored=True), reason)

    async def _check(self, message: Message, delivery: Delivery) -> None:
        """Settle `delivery` without its handler, or set `delivery.call` to let that run."""
        row = delivery.row
        try:
            call = self._decode(row)
            if row.once is not None and await self._answer_again(message, delivery):
                return
        except StoreError:
            raise
        except Exception as error:
            if self._take(message):
                delivery.set_exception(error)
            return
        if delivery.uncounted and row.deliveries + 1 >= _POISON_LIMIT:  # the first is not counted
            reason = f"The process died {_POISON_LIMIT} times while it was being handled."
            if self._take(message):
                self.router.dead_letter(delivery, reason, ActorCrashed(reason))
        elif not delivery.void:
            delivery.call = call

    def _handler(self, name: str) -> _Handler:
        """The latest is kept, since a message needs it twice, and the next is often the same."""
        actor_class, latest = self.state_store.actor_class, self._latest
        function = getattr(actor_class, name, None)  # a test may have patched it
        if latest is None or latest.name != name or latest.function is not function:
            if not is_message(actor_class, name):
                raise lacking(actor_class, name)
            signature, path = self.ref._signature(self.services, name), self.ref.path
            call, reply = f"The call of {name} on {path}", f"The reply of {path} to {name}"
            latest = self._latest = _Handler(name, function, signature, call, reply)
        return latest

    def _decode(self, row: MailRow) -> CallArguments:
        handler = self._handler(row.message)
        if call := handler.signature.decode_directly(row.arguments):
            return call
        decode, what = handler.signature.decode, handler.call
        return self.state_store.run_hooks(what, "cannot be read", decode, row.arguments, what)

    async def _answer_again(self, message: Message, delivery: Delivery) -> bool:
        """Repeat the reply that is remembered under its `once` key. False if there is none."""
        name, once, path = name_of(message), delivery.row.once, self.cell.path
        kept = await self.router.writer.fetch(ONCE, self.kind, self.key, once)
        if kept is None:
            return False
        answer = unpack(kept.answer, f"The reply that {path} kept for {once!r}", Answer)
        if not self._take(message):
            return True
        if kept.message != name:
            text = f"{path} used the key {once!r} for {kept.message}. Give {name} its own."
            delivery.set_exception(Conflict(text))
        else:
            self.router.settle(delivery, answer.value, answer.failure())
        return True

    # The transaction

    def begin(self, message: Message) -> CallArguments:
        delivery = message[3]
        if isinstance(delivery, Delivery):
            assert delivery.call is not None
            self.transaction = MessageTransaction(self.router, delivery.row)
            call, delivery.call = delivery.call, None  # the handler may change its arguments
            return call
        self.transaction = MessageTransaction(self.router, None)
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
        self.state_store.write(self.cell.actor)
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
            self.has_survived = True
            self._leave_guard()
        if not self.loaded or transaction is None:  # its shard was lost under it
            return error
        if not isinstance(delivery, Delivery):
            return self._finish_unstored(message, transaction, result, error)
        if error is None:
            row = delivery.row
            try:
                wanted = delivery.awaited or (row.once and not row.once.startswith(REDELIVERY))
                value = self._encode_reply(message[0], result) if wanted else None
                self.state_store.write(self.cell.actor)
            except EncodingError as refusal:
                self._roll_back()
                self._fail(delivery, refusal, refusal)
                return None
            # A reply waits only for what was handed over before it. A timer has no reply, and its
            # next tick must be stored before the handler's cancel of it.
            if transaction.effects and not row.due:
                transaction.write_out()
            if row.once is not None:
                self._keep_answer(row, row.once, value, None)
            self.router.settle(delivery, value)
            transaction.hand_over()
            return None
        self._roll_back()
        self._finish_failed(message, delivery, error, faulted)
        return error

    def _finish_failed(
        self, message: Message, delivery: Delivery, error: BaseException, faulted: bool
    ) -> None:
        """Consume `delivery`, try it again, leave it for the next start, or give up on it."""
        cell = self.cell
        if isinstance(error, Rejected):
            if not delivery.awaited:
                cell.answer((name_of(message), (), None, None), None, error)
            if (once := delivery.row.once) is not None:
                self._keep_answer(delivery.row, once, None, error)
            self.router.settle(delivery, None, error)
        elif delivery.stored and self._was_interrupted(delivery, error, faulted):
            if delivery.row.deliveries and not delivery.void:
                self.router.writer.update(MAIL, (delivery.row.id,), deliveries=0)
                delivery.counted = False
            cell.mail().appendleft(message)
        elif delivery.stored and cell.system.closing and isinstance(error, ActorStopped):
            # What it needed has shut down before it. The mail behind it must not overtake it.
            for each in (delivery, *self.evict_mail()):
                self.router.hand_back(each)
            self.leave_unread().put_off = True
        else:
            self._fail(delivery, error, cell.for_asker(name_of(message), error))

    def _encode_reply(self, name: str, result: object) -> bytes:
        if (handler := self._latest) is None or handler.name != name:
            handler = self._handler(name)
        codec, what = handler.signature.result, handler.reply
        return codec.encode_directly(result) or self.state_store.run_hooks(
            what, "cannot be stored", codec.encode, result, what
        )

    def _roll_back(self) -> None:
        try:
            self.state_store.roll_back(self.cell.actor)
        except EncodingError as error:
            self._park(EncodingError(f"{self.state_store.what} could not be rolled back: {error}"))

    def _park(self, reason: EncodingError) -> None:
        """Its state does not fit its class, so it handles nothing until the code is mended."""
        self.loaded, self.parked = False, reason
        self.services.kinds_with_unread.add(self.kind)
        logger("regrow.actors", actor=self.cell.path).error("parked", reason=str(reason))

    def _was_interrupted(self, delivery: Delivery, error: BaseException, faulted: bool) -> bool:
        """Whether the failure was not its own doing. `faulted`: its handler was interrupted."""
        if isinstance(error, Killed):
            return faulted
        delivery.interruptions += 1
        bystander = faulted and not isinstance(error, BudgetExceeded)
        return (
            bystander or isinstance(error, StoreError)
        ) and delivery.interruptions < _MOST_INTERRUPTIONS

    def _finish_unstored(
        self,
        message: Message,
        transaction: MessageTransaction,
        result: object,
        error: BaseException | None,
    ) -> BaseException | None:
        """A hook, a tick, an exit notice, or mail that came before it was known to be durable."""
        cell = self.cell
        if error is None:
            try:
                self.state_store.write(self.cell.actor)
                transaction.hand_over()
            except EncodingError as refusal:
                error = refusal
        if error is not None:
            self._roll_back()
        if cell.phase is RUNNING:
            if error is None and isinstance(reply := receipt_of(message), asyncio.Future):
                self.router.writer.watch(reply)
                self.router.writer.after(partial(cell.answer, message, result, None))
            else:
                cell.answer(message, result, error)
        return error

    def _keep_answer(
        self, row: MailRow, once: str, value: bytes | None, refusal: Rejected | None
    ) -> None:
        answer = pack(Answer(None, value, None if refusal is None else encode_error(refusal)))
        now = self.cell.system.clock.wall()
        kept = OnceRow(self.kind, self.key, once, self.shard, row.message, answer, now)
        self.router.writer.put(ONCE, kept)

    def _fail(self, delivery: Delivery, error: BaseException, reply: BaseException) -> None:
        """A caller's own ask is answered with the error. Stored mail is kept, as a dead letter."""
        back = delivery.return_address()
        if delivery.awaited and (delivery.future or (back is not None and back[0] == PROCESS)):
            self.router.settle(delivery, None, reply)
        else:
            self.router.dead_letter(delivery, handler_failed(error, text_of(error)), reply)
