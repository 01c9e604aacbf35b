"""Who is running now. A `Ref` acts for its caller, and these say who that is.

They also tell a crash that an actor brought on itself from one that an outside message caused. The
first kind comes again with each restart, so it has to back off. Noting who sent each message would
slow every `tell`. So only an actor that has just been restarted is on *probation*: its mail takes
the slow path, where what it sends itself unprompted gets a receipt that says so. If it is
restarted again meanwhile, the actors that send to it join the probation, since they may only be
answering it.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from regrow.actors.messages.message import receipt_of
from regrow.actors.messages.receipts import TOLD, Asked, Receipt, Relayed
from regrow.actors.node import RUNNING, Node

if TYPE_CHECKING:
    from regrow.actors.actor import Exit
    from regrow.actors.cell import Cell
    from regrow.actors.context import Context
    from regrow.actors.ref import Ref
    from regrow.actors.topics.topic import Topic
    from regrow.storage.tables.actors import MailRow


class Recorder(Protocol):
    """Takes over every operation of a `Ref` inside a workflow body, to put it in the journal."""

    def tell(
        self, ref: "Ref[Any]", message: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None: ...
    async def send(
        self, ref: "Ref[Any]", message: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None: ...
    async def ask(
        self, ref: "Ref[Any]", message: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any: ...
    async def stop(self, ref: "Ref[Any]") -> None: ...
    def kill(self, ref: "Ref[Any]") -> None: ...
    async def wait(self, ref: "Ref[Any]") -> "Exit": ...
    async def publish(self, topic: "Topic[Any]", payload: object, key: str | None) -> None: ...


class Transaction(Protocol):
    """What a durable handler has done so far, held back until its message commits."""

    def write(self, effect: Callable[[], object]) -> None: ...
    def send(self, row: "MailRow") -> None: ...
    def after_commit(self, effect: Callable[[], object]) -> None: ...
    def derive_id(self) -> str: ...


current: "ContextVar[Context[Any] | None]" = ContextVar("regrow.current", default=None)
beside: ContextVar[bool] = ContextVar("regrow.beside", default=False)  # in a `ctx.task`
recorder: ContextVar[Recorder | None] = ContextVar("regrow.recorder", default=None)


def current_transaction() -> Transaction | None:
    """The transaction of the durable handler that is calling, if one is."""
    ctx = current.get()
    if ctx is None or not ctx._guarded:
        return None
    ctx._check_not_abandoned()
    durability = ctx._cell.durability
    if durability is None or beside.get() or ctx._cell.ctx is not ctx:
        return None
    return durability.transaction


def is_within(ancestor: Node) -> bool:
    """Whether the caller is part of `ancestor`, which therefore cannot stop before it returns."""
    sender = current.get()
    node: object = sender._cell if sender is not None and sender._cell.ctx is sender else None
    while isinstance(node, Node) and node is not ancestor:
        node = node.parent
    return node is ancestor


def in_a_handler() -> bool:
    """Whether the caller is an actor's handler itself, and not a Task that one started."""
    sender = current.get()
    if sender is None or beside.get() or (cell := sender._cell).message is None:
        return False
    return cell.suspension is None or cell.suspension.task is asyncio.current_task()


def acts_unprompted(cell: "Cell") -> bool:
    """Whether the caller is `cell` or a child of it, and acts on no message from outside."""
    sender = current.get()
    if sender is None or not is_within(cell):
        return False
    if sender._cell is not cell or beside.get() or cell.phase is not RUNNING:
        return True
    # With no message, the caller is a Task or a callback that the actor has left behind.
    return cell.message is None or cell.handles_unprompted()


def tell_receipt(cell: "Cell") -> Receipt | None:
    if (origin := _origin(cell)) is None:
        return None
    return TOLD if origin is cell else Relayed(origin)


def ask_receipt(cell: "Cell") -> asyncio.Future[Any]:
    origin = _origin(cell) if cell.probation_ends else None
    return asyncio.Future() if origin is None else Asked(origin, origin is cell)


def _origin(cell: "Cell") -> object:
    """The actor on probation whose unprompted act has set off this message to `cell`, if any.

    It also ends a probation that has run out.
    """
    if cell.phase is RUNNING and cell.system.clock.monotonic() > cell.probation_ends:
        cell.end_probation()
        return None
    if acts_unprompted(cell):
        return cell
    if (sender := current.get()) is None or (via := sender._cell).role != "actor":
        return None
    if cell.traces_senders:
        via.begin_probation(cell.probation_ends, traces_senders=True)
    if not via.probation_ends:
        return None
    if via.message is None or acts_unprompted(via):
        return via
    return getattr(receipt_of(via.message), "origin", None)
