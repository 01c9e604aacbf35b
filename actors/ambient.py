"""Who is running now. A `Ref` acts for its caller, and these say who that is."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from regrow.actors.actor import Exit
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
    async def publish(self, topic: "Topic[Any]", payload: object) -> None: ...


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
