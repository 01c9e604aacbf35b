"""An actor's address, and the three ways to send it a message."""

import asyncio
from collections.abc import Awaitable, Callable
from types import FunctionType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from regrow.actors.actor import Exit
from regrow.actors.ambient import (
    acts_unprompted,
    ask_receipt,
    beside,
    current,
    current_transaction,
    in_a_handler,
    is_within,
    recorder,
    tell_receipt,
)
from regrow.actors.calls import checked_name
from regrow.actors.compat import running_loop
from regrow.actors.errors import ActorStopped, Deadlock, MailboxFull
from regrow.actors.mailbox import Deadline, Mailboxed, absorb_refusal
from regrow.actors.messages.message import ALONE, Message
from regrow.actors.node import ENDED, SERIALS, Latch, Node
from regrow.actors.replies import Reply
from regrow.actors.units import Duration, seconds
from regrow.actors.waits import Wait
from regrow.storage.errors import DefinitionError

if TYPE_CHECKING:
    from regrow.actors.cell import Cell
    from regrow.actors.system import System

_A_co = TypeVar("_A_co", covariant=True)
_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")
Handler: TypeAlias = Callable[Concatenate[_T, _P], Awaitable[_R]]

_sender = current.get
_new = object.__new__
_future = asyncio.Future  # of the running loop, and cheaper than its `create_future`


class Ref(Generic[_A_co]):
    """An actor's address. It stays valid across restarts, and compares by address.

    Messages from one sender arrive in order. Sending to an actor that has ended, or is draining to
    stop, raises `ActorStopped`.
    """

    __slots__ = ("_node",)

    _limit: float | None = None  # from `within`

    def __init__(self, node: Node) -> None:
        self._node: Any = node  # the fast paths are taken only when it is a Cell

    @property
    def path(self) -> str:
        """Such as `/supervisor/child`."""
        node: Node = self._node
        return node.path

    @property
    def alive(self) -> bool:
        """Whether it has not ended for good. It stays true through a restart."""
        if recorder.get() is not None:
            raise DefinitionError(
                f"A workflow's body cannot ask whether {self.path} is alive, as a replay might get"
                " another answer. Ask in a step, or await ref.wait()."
            )
        return self._is_alive()

    def _is_alive(self) -> bool:
        return self._node.phase is not ENDED

    def __repr__(self) -> str:
        return f"Ref({self.path!r})"

    def _address(self) -> tuple[object, str]:
        return self._node.system.directory, self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and self._address() == other._address()

    def __hash__(self) -> int:
        return hash(self.path)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    # `tell` and `ask` spell out the common case, since each call saved is a tenth of a message.

    def tell(
        self, message: Handler[_A_co, _P, object], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Queue a message without waiting. A full mailbox acts by its `overflow` policy."""
        cell = self._node
        try:
            if kwargs:
                envelope: Message = (cell.names[message][len(args), *kwargs], args, kwargs, None)
            elif len(args) != 1:
                envelope = (cell.names[message][len(args)], args, None, None)
            else:
                envelope = (cell.names[message][1], args[0], ALONE, None)
        except (KeyError, TypeError):
            return self._tell(message, args, kwargs)
        sender = _sender()
        if running_loop() is not cell.loop or (sender is not None and sender._guarded):
            return self._tell(message, args, kwargs)
        if cell.idle and not cell.scheduler.asleep:
            cell.idle = False
            cell.first = envelope
            cell.scheduler.ready.append(cell)
            return None
        queue = cell.queue
        if queue and len(queue) < cell.room:
            queue.append(envelope)
        elif cell.closed:
            self._tell(message, args, kwargs)
        else:
            cell.tell(envelope)

    async def send(
        self, message: Handler[_A_co, _P, object], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Queue a message, waiting for room. To a durable actor it returns once it is stored."""
        if (body := recorder.get()) is not None:
            return await body.send(self, message, args, kwargs)
        cell, name = self._resolve(message, args, kwargs)
        if cell.durability is not None:
            return await self._limited(cell.durability.ref).send(message, *args, **kwargs)
        if cell.system.baggage is not None:
            args = cell.system.baggage.load(args)  # type: ignore[assignment]
        receipt = tell_receipt(cell) if cell.probation_ends else None
        envelope = (name, args, kwargs or None, receipt)
        deadline = None if self._limit is None else Deadline(self._node, self._limit)
        if (transaction := current_transaction()) is not None:
            transaction.after_commit(lambda: _tell_or_dead_letter(cell, envelope, deadline))
        elif cell.has_room(envelope):
            cell.accept(envelope)
            if deadline is not None:
                deadline.watch(cell, envelope)
            if cell.system.clock.ticks() > cell.scheduler.deadline:
                await cell.scheduler.pause()
        else:
            admitted = cell.system.loop.create_future()
            cell.stand_in_line(admitted, envelope)
            if deadline is not None:
                deadline.watch(cell, envelope, admitted)
            await wait_for(cell, admitted, envelope)

    # mypy and pyright need both overloads, in this order.
    @overload
    async def ask(
        self, message: Handler[_A_co, _P, Reply[_R]], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _R: ...
    @overload
    async def ask(
        self, message: Handler[_A_co, _P, Reply[_R] | _R], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _R: ...
    async def ask(
        self, message: Handler[_A_co, _P, Any], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Any:
        """Send a message, waiting for room, and return its handler's result, or its `Reply`'s.

        Raises the handler's `Rejected`, or `ActorCrashed`, `BudgetExceeded`, `ActorStopped` or
        `Deadlock`. Cancelling the caller never cancels the handler.
        """
        cell, sender = self._node, _sender()
        given: Any
        named: Any
        try:
            if kwargs:
                name = cell.names[message][len(args), *kwargs]
                given, named = args, kwargs
            elif len(args) != 1:
                name = cell.names[message][len(args)]
                given, named = args, None
            else:
                name = cell.names[message][1]
                given, named = args[0], ALONE
        except (KeyError, TypeError):
            name = None
        if (
            name is None
            or running_loop() is not cell.loop
            or (sender is not None and sender._guarded)
        ):
            if (body := recorder.get()) is not None:
                return await body.ask(self, message, args, kwargs)
            cell, name = self._resolve(message, args, kwargs)
            if cell.durability is not None:
                return await cell.durability.ref.ask(message, *args, **kwargs)
            if cell.system.baggage is not None:
                args = cell.system.baggage.load(args)  # type: ignore[assignment]
            if cell.scheduler.eager and cell.idle and not cell.probation_ends:
                if answer := cell.scheduler.ask_now(cell, name, args, kwargs or None, sender):
                    return await answer
                answer, cell.scheduler.result = cell.scheduler.result, None
                return answer
            reply: asyncio.Future[Any] = ask_receipt(cell)
            envelope: Message = (name, args, kwargs or None, reply)
        elif (scheduler := cell.scheduler).eager and cell.idle:
            if (answer := scheduler.ask_now(cell, name, given, named, sender)) is not None:
                return await answer
            answer = scheduler.result
            scheduler.result = None
            return answer
        else:
            envelope = (name, given, named, reply := _future())
        if cell.idle and not cell.scheduler.asleep:
            cell.idle = False
            cell.first = envelope
            cell.scheduler.ready.append(cell)
        elif cell.has_room(envelope):
            cell.accept(envelope)
        else:
            cell.stand_in_line(reply, envelope)
        if sender is None or beside.get():
            return await reply
        with Wait(sender._cell, cell, reply, envelope):
            return await reply

    def once(self, key: str) -> Self:
        """For a durable actor: a repeat under the same `key` gets the first reply or `Rejected`."""
        if (durable := self._durable()) is None:
            raise DefinitionError(f"once() needs a DurableActor, and {self.path} is not one.")
        return self._limited(durable).once(key)  # type: ignore[return-value]

    def within(self, timeout: Duration) -> Self:
        """The same address, on which each wait raises `TimeoutError` after `timeout`.

        A message that has not begun by then is withdrawn. If nobody waits for it, it becomes a
        dead letter. A handler that has begun is not cancelled.
        """
        return self._with_limit(seconds(timeout, "The timeout"))

    def _with_limit(self, limit: float) -> Self:
        return _TimedRef(self._node, limit)  # type: ignore[return-value]

    def _limited(self, other: "Ref[_T]") -> "Ref[_T]":
        """`other`, with the time limit that this one has."""
        return other if self._limit is None else other._with_limit(self._limit)

    async def _until_end(self, ending: Awaitable[_T]) -> _T:
        if self._limit is None:
            return await ending
        try:
            async with asyncio.timeout(self._limit):
                return await ending
        except TimeoutError:
            raise TimeoutError(f"{self.path} did not end within {self._limit:g} s.") from None

    async def stop(self) -> None:
        """Stop it after the messages already queued, and return once `on_stop` has.

        A permanent child is then restarted. From the actor's own handler it returns at once.
        """
        if (body := recorder.get()) is not None:
            return await body.stop(self)
        node = self._checked()
        _note_unprompted(node)
        down = node.stop()
        if down is not None and not is_within(node):
            await self._until_end(wait_until(node, down))

    def kill(self) -> None:
        """Crash it now, as a fault would. Its supervisor decides what follows."""
        if (body := recorder.get()) is not None:
            return body.kill(self)
        node = self._checked()
        _note_unprompted(node)
        node.kill()

    async def wait(self) -> Exit:
        """Wait until it has ended for good."""
        if (body := recorder.get()) is not None:
            return await body.wait(self)
        node = self._checked()
        if is_within(node) and in_a_handler():
            raise Deadlock(f"{node.path} cannot end while its own handler waits for that.")
        return self._exit(await self._until_end(wait_until(node, node.ended())))

    def _exit(self, error: BaseException | None) -> Exit:
        node: Node = self._node
        node.serial = node.serial or next(SERIALS)
        return Exit(node.path, error)._numbered(node.serial)

    def _was(self, serial: int) -> bool:
        """Whether the `Exit` with that serial, and this path, is of this Ref's actor."""
        node: Node = self._node
        return node.serial == serial

    def _watched(self) -> "Ref[Any]":
        """A Ref to the very actor that this one reaches now."""
        return self

    def _ended(self) -> Latch:
        return self._checked().ended()

    def _durable(self) -> "Ref[Any] | None":
        if isinstance(self._node, Mailboxed):
            _adopt_early(self._node)
        durability = getattr(self._node, "durability", None)
        return None if durability is None else durability.ref

    def _checked(self) -> Node:
        node: Node = self._node
        system: System = self._node.system
        if running_loop() is not system.loop:
            system.check_loop(repr(self))
        if (sender := _sender()) is not None and sender._guarded:
            sender._check_not_abandoned()
        return node

    def _resolve(
        self, message: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "tuple[Cell, str]":
        node = self._checked()
        shapes = node.names.get(message) if type(message) is FunctionType else None
        name = shapes.get(len(args)) if shapes and not kwargs else None
        if name is None:
            name = checked_name(message, node.receiver(), args, kwargs)
        cell: Cell = self._node.route(args, kwargs)
        if cell.settings.durable:
            _adopt_early(cell)
        if cell.closed and current_transaction() is None:  # a durable handler is never refused
            raise cell.stopped((name, args, kwargs, None))
        return cell, name

    def _tell(self, message: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (body := recorder.get()) is not None:
            return body.tell(self, message, args, kwargs)
        try:
            cell, name = self._resolve(message, args, kwargs)
        except ActorStopped as error:
            # The refusal would end a `ctx.task`, which the handlers that drain may need.
            if beside.get() and (sender := _sender()) and absorb_refusal(error, sender._cell):
                return None
            raise
        if cell.system.baggage is not None:
            args = cell.system.baggage.load(args)
        receipt = tell_receipt(cell) if cell.probation_ends else None
        envelope = (name, args, kwargs or None, receipt)
        deadline = None if self._limit is None else Deadline(self._node, self._limit)
        if cell.durability is not None:
            self._limited(cell.durability.ref).tell(message, *args, **kwargs)
        elif (transaction := current_transaction()) is not None:
            transaction.after_commit(lambda: _tell_or_dead_letter(cell, envelope, deadline))
        elif cell.tell(envelope) and deadline is not None:
            deadline.watch(cell, envelope)


class _TimedRef(Ref[_A_co]):
    """What `within` gives. It keeps off the fast paths, which know no time limit."""

    __slots__ = ("_limit",)

    _limit: float

    def __init__(self, node: Node, limit: float) -> None:
        self._node = node
        self._limit = limit

    def tell(
        self, message: Handler[_A_co, _P, object], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        self._tell(message, args, kwargs)

    async def ask(self, message: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (body := recorder.get()) is not None:
            return await body.ask(self, message, args, kwargs)
        cell, name = self._resolve(message, args, kwargs)
        if cell.durability is not None:
            return await self._limited(cell.durability.ref).ask(message, *args, **kwargs)
        if cell.system.baggage is not None:
            args = cell.system.baggage.load(args)
        reply: asyncio.Future[Any] = ask_receipt(cell)
        envelope = (name, args, kwargs or None, reply)
        if cell.has_room(envelope):
            cell.accept(envelope)
        else:
            cell.stand_in_line(reply, envelope)
        Deadline(self._node, self._limit).watch(cell, envelope, reply)
        return await wait_for(cell, reply, envelope)


def ref_to(node: Node) -> Ref[Any]:
    """`Ref(node)`, at about half the cost, for each spawn and each `ctx.me`."""
    ref: Ref[Any] = _new(Ref)
    ref._node = node
    return ref


def _adopt_early(cell: Any) -> None:
    """Mail for a durable child is stored even before its first start."""
    if cell.durability is None and cell.settings.durable and not cell.closed:
        cell.system.directory._services(cell.path).adopt(cell)


def _tell_or_dead_letter(cell: "Cell", message: Message, deadline: Deadline | None) -> None:
    """For mail whose sender cannot be refused, such as what was held until a commit."""
    try:
        if cell.tell(message) and deadline is not None:
            deadline.watch(cell, message)
    except (ActorStopped, MailboxFull) as error:
        cell.dismiss(message, error)


def _note_unprompted(node: Any) -> None:
    if isinstance(node, Mailboxed) and acts_unprompted(node):  # type: ignore[arg-type]
        node.unprompted = True


async def wait_for(target: "Cell", future: asyncio.Future[_T], message: Message | None) -> _T:
    """Await `future`, which only `target` can resolve."""
    sender = _sender()
    if sender is None or beside.get():
        return await future
    with Wait(sender._cell, target, future, message):
        return await future


async def wait_until(node: Any, latch: Latch) -> BaseException | None:
    if isinstance(node, Mailboxed):
        return await wait_for(node, latch.future(), None)  # type: ignore[arg-type]
    return await latch
