"""The address of a durable actor, whether or not it is in memory, or in this process."""

import asyncio
import inspect
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast

from regrow.actors.actor import Exit
from regrow.actors.ambient import current, current_transaction, is_within, recorder
from regrow.actors.baggage import with_deadline
from regrow.actors.calls import message_name
from regrow.actors.compat import running_loop
from regrow.actors.directory import Directory, find
from regrow.actors.errors import MailboxFull
from regrow.actors.mail.delivery import DELETE, REDELIVERY, STOP, Delivery, delivery_of, path_of
from regrow.actors.mailbox import overdue
from regrow.actors.node import Latch
from regrow.actors.ref import Handler, Ref, wait_for
from regrow.actors.settings import check_key
from regrow.storage.codec import Signature, pack
from regrow.storage.errors import EncodingError, RegrowError
from regrow.storage.tables.actors import MailRow

if TYPE_CHECKING:
    from regrow.actors.durable.cell import DurableCell
    from regrow.actors.durable.services import DurableServices

_A_co = TypeVar("_A_co", covariant=True)
_P = ParamSpec("_P")

_sender, _recorder = current.get, recorder.get


def check_once_key(key: str) -> str:
    if check_key(key, "The once key").startswith(REDELIVERY):
        raise EncodingError(
            f"The once key begins with {REDELIVERY!r}, which marks a redelivered dead letter."
            " Begin it with something else."
        )
    return key


def services_of(home: Directory, wanted_by: str) -> "DurableServices":
    return cast("DurableServices", home._services(wanted_by))


class DurableRef(Ref[_A_co]):
    """`kind` is an entity class's name in the store, or "/" where `key` is a path."""

    __slots__ = ("_home", "_kind", "_key", "_path", "_class", "_once")

    def __init__(
        self,
        home: Directory,
        kind: str,
        key: str,
        actor_class: type | None,
        once: str | None = None,
    ) -> None:
        self._home = home
        self._kind = kind
        self._key = key
        self._path = path_of(kind, key)
        self._class = actor_class  # None if it was read from the store and has no code here
        self._once = once

    @property
    def path(self) -> str:
        return self._path

    def _address(self) -> tuple[object, str]:
        return (self._home if self._kind == "/" else self._kind), self.path

    def _durable(self) -> Self:
        return self

    def once(self, key: str) -> Self:
        keyed: Ref[Any] = DurableRef(
            self._home, self._kind, self._key, self._class, check_once_key(key)
        )
        return self._limited(keyed)  # type: ignore[return-value]

    def _with_limit(self, limit: float) -> Self:
        timed: Any = _TimedDurableRef(self._home, self._kind, self._key, self._class, self._once)
        timed._limit = limit
        return cast(Self, timed)

    def _is_alive(self) -> bool:
        """An entity is one actor for ever, so it lasts as long as the runtime is open."""
        try:
            return (
                self._in_tree().alive if self._kind == "/" else not self._home._open_system().closed
            )
        except RegrowError:
            return False

    def tell(
        self, message: Handler[_A_co, _P, object], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        if (body := _recorder()) is not None:
            return body.tell(self, message, args, kwargs)
        services = self._services()
        router, (row, _) = services.router, self._compose(services, message, args, kwargs)
        if (transaction := current_transaction()) is not None:
            return transaction.send(row)
        if router.writer.crowded and router.writer.failure is not None:
            raise MailboxFull(f"No more mail can wait for the store. {router.writer.failure}")
        if (receiver := services.receiver_of(row)) is None:
            return router.send(row)
        delivery = Delivery(router, row)
        if receiver.cell.has_room() or receiver.overflow(delivery.message()):
            router.store(delivery)
            receiver.cell.accept(delivery.message())

    async def send(
        self, message: Handler[_A_co, _P, object], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        if (body := _recorder()) is not None:
            return await body.send(self, message, args, kwargs)
        services = self._services()
        router, (row, _) = services.router, self._compose(services, message, args, kwargs)
        if (transaction := current_transaction()) is not None:
            return transaction.send(row)
        await self._store(services, Delivery(router, row))

    async def _store(self, services: "DurableServices", delivery: Delivery) -> None:
        router, row, envelope = services.router, delivery.row, delivery.message()
        while router.writer.crowded:
            await router.writer.committed()
        if (receiver := services.receiver_of(row)) is None:
            router.send(row)
            delivery.stored = True  # or on its way there, by a delivery of the router's own
        elif (cell := receiver.cell).has_room():
            router.store(delivery)
            cell.accept(envelope)
        else:
            admitted = router.system.loop.create_future()
            router.writer.watch(admitted)
            cell.stand_in_line(admitted, envelope)
            await wait_for(cell, admitted, envelope)
        await router.writer.committed()

    async def ask(self, message: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (body := _recorder()) is not None:
            return await body.ask(self, message, args, kwargs)
        services = self._services()
        row, signature = self._compose(services, message, args, kwargs)
        blob = await self._request(services, row)
        assert blob is not None
        return signature.result.decode(blob, f"The reply of {self._path}")

    async def _request(self, services: "DurableServices", row: MailRow) -> bytes | None:
        router = services.router
        while router.writer.crowded:
            await router.writer.committed()
        if (receiver := services.receiver_of(row, asked=True)) is None:
            return await router.request(row)
        cell = receiver.cell
        room = cell.has_room() or row.message == STOP
        delivery = router.open_request(row)
        assert delivery.future is not None
        envelope = delivery.message()
        try:
            if room:
                cell.accept(envelope)
            else:
                cell.stand_in_line(delivery.future, envelope)
            if _sender() is None:  # it is no actor, and so is part of no deadlock
                return await delivery.future
            return await wait_for(cell, delivery.future, envelope)
        finally:
            router.close_request(row)

    async def _command(self, command: str) -> None:
        """Stop or delete it, after the messages already queued."""
        services = self._services()
        row = services.router.compose(self._kind, self._key, command, pack(None))
        cell = services.entities.cells.get((self._kind, self._key))
        if (transaction := current_transaction()) is not None:
            transaction.send(row)
        elif cell is not None and is_within(cell):
            services.router.send(row)
        else:
            await self._request(services, row)

    async def stop(self) -> None:
        if (body := _recorder()) is not None:
            return await body.stop(self)
        await self._until_end(self._in_tree().stop() if self._kind == "/" else self._command(STOP))

    def kill(self) -> None:
        if (body := _recorder()) is not None:
            return body.kill(self)
        if self._kind == "/":
            self._in_tree().kill()
        elif (cell := self._services().entities.cells.get((self._kind, self._key))) is not None:
            cell.kill()

    async def wait(self) -> Exit:
        if (body := _recorder()) is not None:
            return await body.wait(self)
        if self._kind == "/":
            found = self._in_tree()
            return found._exit(await self._until_end(found._ended()))
        return self._exit(await self._until_end(self._ended()))

    def _exit(self, error: BaseException | None) -> Exit:
        return Exit(self.path, error)

    def _was(self, serial: int) -> bool:
        return True  # it addresses the stored state, which every actor of that name shares

    def _watched(self) -> Ref[Any]:
        return self._in_tree() if self._kind == "/" else self

    def _ended(self) -> Latch:
        if self._kind == "/":
            return self._in_tree()._ended()
        return self._services().entities.ended(self._kind, self._key)

    def _in_tree(self) -> Ref[Any]:
        return Ref(find(self._home._open_system(), self._key))

    def _services(self) -> "DurableServices":
        services: DurableServices = self._home._services(self._kind)  # type: ignore[assignment]
        if running_loop() is not services.system.loop and _recorder() is None:
            services.system.check_loop(repr(self))
        if (sender := _sender()) is not None and sender._guarded:
            sender._check_not_abandoned()
        return services

    def _signature(self, services: "DurableServices", name: str, message: Any = None) -> Signature:
        """The receiver's own annotations count, where this process has its class."""
        if self._class is not None:
            message = getattr(self._class, name)
        return services.codecs.signature(getattr(message, "__func__", message), 1)

    def _compose(
        self,
        services: "DurableServices",
        message: Any,
        args: Any,
        kwargs: Any,
        due: float = 0.0,
        period: float | None = None,
    ) -> tuple[MailRow, Signature]:
        kind = self._class
        names = {} if kind is None else kind._regrow_settings.names  # type: ignore[attr-defined]
        try:
            name = names[message][None]  # of any shape, since encoding checks the arguments
        except (KeyError, TypeError):
            name = message_name(message, kind)
            if inspect.isfunction(message):
                names.setdefault(message, {})[None] = name
        signature = self._signature(services, name, message)
        blob = signature.encode(args, kwargs, f"The call of {name} on {self._path}")
        row = services.router.compose(
            self._kind, self._key, name, blob, once=self._once, due=due, period=period
        )
        if (sender := _sender()) is not None and (own := sender._cell.durability) is not None:
            cast("DurableCell", own).note_sent(row)
        return row, signature


class _TimedDurableRef(DurableRef[_A_co]):
    """What `within` gives. The deadline is stored with the message, so it holds in any process."""

    __slots__ = ("_limit",)

    _limit: float

    def _compose(
        self, services: "DurableServices", *call: Any, **timer: Any
    ) -> tuple[MailRow, Signature]:
        row, signature = super()._compose(services, *call, **timer)
        due = services.system.clock.wall() + self._limit
        return row._replace(baggage=with_deadline(row.baggage, due, self._limit)), signature

    async def _store(self, services: "DurableServices", delivery: Delivery) -> None:
        try:
            async with asyncio.timeout(self._limit) as limit:
                return await super()._store(services, delivery)
        except TimeoutError:
            if not limit.expired():
                raise
        name = delivery.row.message
        if not delivery.stored:
            raise overdue(self.path, name, self._limit, withdrawn=True)
        raise TimeoutError(
            f"The store did not confirm {name} for {self.path} within {self._limit:g} s."
            " It may take effect."
        )

    async def _request(self, services: "DurableServices", row: MailRow) -> bytes | None:
        if row.message in (STOP, DELETE):
            return await super()._request(services, row)
        try:
            async with asyncio.timeout(self._limit) as limit:
                return await super()._request(services, row)
        except TimeoutError:
            if not limit.expired():
                raise
        withdrawn = _withdraw(services, row)
        raise overdue(self.path, row.message, self._limit, withdrawn=withdrawn)


def _withdraw(services: "DurableServices", row: MailRow) -> bool:
    """Take back an ask that waits in this process. Elsewhere its receiver sees the deadline."""
    if (receiver := services.in_memory(row.kind, row.key)) is not None:
        for message in receiver.cell.waiting():
            if (found := delivery_of(message)) and found.row.id == row.id and not found.stored:
                receiver.cell.withdraw(message)
                receiver.cell.poke()
                return True
    return False


class StoredTimer:
    """It can be kept in a durable actor's state, in a field annotated `Cancellable`."""

    __slots__ = ("owner", "id")

    def __init__(self, owner: DurableRef[Any], id: str) -> None:
        self.owner = owner
        self.id = id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredTimer) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def cancel(self) -> None:
        owner = self.owner
        router = owner._services().router

        def cancel() -> None:
            router.cancel(owner._kind, owner._key, self.id)

        if (transaction := current_transaction()) is None:
            cancel()
        else:
            transaction.write(cancel)
