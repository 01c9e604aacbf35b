"""One instance's view of the runtime."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    Unpack,
    cast,
)

from regrow.actors.actor import Actor
from regrow.actors.ambient import acts_unprompted, recorder
from regrow.actors.ambient import current as current
from regrow.actors.calls import checked_name, is_redefinition
from regrow.actors.clock import Cancellable
from regrow.actors.compat import running_loop
from regrow.actors.directory import Directory
from regrow.actors.errors import ActorStopped, Conflict, NotFound
from regrow.actors.node import RUNNING, STARTING, Latch, Node, SpawnParent, failed_start
from regrow.actors.owned import Background, LiveSubscription, Owned, Ticker, Watch
from regrow.actors.policies import Limit
from regrow.actors.ref import Handler, Ref, ref_to
from regrow.actors.replies import Reply
from regrow.actors.settings import SPAWNED, ChildSpec, Options, SpawnOptions
from regrow.actors.topics.topic import Topic
from regrow.actors.units import Duration, positive_seconds, seconds
from regrow.actors.units import amount as as_amount
from regrow.storage.errors import DefinitionError

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from regrow.actors.cell import Cell

_A = TypeVar("_A", bound=Actor)
_A_co = TypeVar("_A_co", covariant=True)
_P = ParamSpec("_P")
_T = TypeVar("_T")
_T_contra = TypeVar("_T_contra", contravariant=True)
Guard: TypeAlias = Literal[False, "durable", "abandoned"]  # why what it sends needs a closer look


class Writable(Protocol[_T_contra]):
    """A `Stream`, which belongs to a higher layer."""

    def _encode(self, codecs: Any, value: _T_contra) -> bytes: ...


class Context(Directory, Generic[_A_co]):
    """An actor's `self.ctx`. Children, timers, tasks and resources end with the instance."""

    __slots__ = ("_cell", "_attempt", "_owned", "_guarded")

    def __init__(self, cell: "Cell") -> None:
        self._cell = cell
        self._attempt = cell.attempt
        self._owned: Owned | None = None
        self._guarded: Guard = False

    @property
    def me(self) -> Ref[_A_co]:
        """This actor's own address."""
        cell = self._cell
        if cell.durability is not None and cell.role == "entity":
            return cell.durability.ref
        return ref_to(cell)

    @property
    def key(self) -> str:
        """An entity's key, a child's name, or a step call's idempotency key."""
        return self._cell.key

    @property
    def attempt(self) -> int:
        """1, and one more after each restart."""
        return self._attempt

    @property
    def run_id(self) -> str | None:
        """In a step, the id of the run that called it. Elsewhere `None`."""
        return cast(str | None, self._cell.labels.get("run"))

    @property
    def log(self) -> "FilteringBoundLogger":
        """A structlog logger that adds this actor's path, and a step's run id."""
        return self._cell.log()

    def resource(self, kind: Callable[..., _T]) -> _T:
        """The object given to `Runtime(resources=...)` under this class or Protocol."""
        try:
            return cast(_T, self._cell.system.resources[kind])
        except KeyError:
            name = getattr(kind, "__name__", repr(kind))
            advice = f"Pass Runtime(resources={{{name}: ...}})."
            classes = [each for each in self._cell.system.resources if isinstance(each, type)]
            if isinstance(kind, type) and any(is_redefinition(kind, each) for each in classes):
                advice = "It was given under an earlier definition of it. Make a new Runtime."
            raise NotFound(f"There is no resource {name}. {advice}") from None

    async def enter(self, manager: AbstractAsyncContextManager[_T]) -> _T:
        """Enter `manager` now, and leave it after `on_stop`."""
        return await self._own().enter(manager)

    def acquire(self, limit: Limit, group: str | None = None) -> AbstractAsyncContextManager[None]:
        """Wait for a permit of `limit`, and hold it for the `async with` block.

        In a step, `group` is that of its run by default.
        """
        return self._acquire(limit, group)

    async def spawn(
        self, factory: Callable[[], _A], name: str | None = None, **options: Unpack[SpawnOptions]
    ) -> Ref[_A]:
        """Start a child, and return once its `on_start` has. It restarts after a crash.

        If `name` is taken, `if_exists` may `"join"` the child that has it, or `"replace"` it.
        """
        parent = self._spawn_parent()
        if options or name is not None:
            return await spawn(parent, factory, name, options)
        cell, starting = parent.spawn(factory, None, SPAWNED)
        return ref_to(cell) if starting is None else await once_started(parent, cell, starting)

    async def supervise(self, child: ChildSpec) -> None:
        """Start a `Supervisor`, `Pool` or `Service` below this actor, to end with the instance."""
        await self._spawn_parent().add(child)

    def reply(self) -> Reply[Any]:
        """An answer to this message that can be given later. Return it from the handler."""
        return self._own().reply()

    def hold(self, *messages: Callable[..., object]) -> None:
        """Have these messages wait while others pass, until `release` or the instance's end."""
        self._own().hold_mail(messages)

    def release(self, *messages: Callable[..., object]) -> None:
        """End the hold on these messages, or with none given, on all."""
        self._own().release_mail(messages)

    def task(
        self, main: Callable[[], Awaitable[_T]], *, then: Handler[_A_co, [_T], object] | None = None
    ) -> Cancellable:
        """Run `main()` beside the mailbox. If it raises, the actor crashes.

        This instance is told its result as the message `then`, which needs no room.
        """
        if not callable(main):
            if asyncio.iscoroutine(main):  # type: ignore[unreachable,unused-ignore]
                main.close()
            raise TypeError("ctx.task takes a function: ctx.task(self._poll), not its coroutine.")
        if inspect.isasyncgenfunction(main):
            raise TypeError("ctx.task takes an `async def` with no `yield`. Loop over it in one.")
        return Background(self._own(), main, then)

    async def save(self) -> None:
        """In a durable actor: commit the state and the mail so far, in the middle of a handler."""
        self._check_not_abandoned()
        durability = self._cell.durability
        if durability is None:
            raise DefinitionError(f"save() needs a DurableActor, and {self._cell.path} is not one.")
        if self._cell.ctx is not self:
            raise ActorStopped(f"This instance of {self._cell.path} has been replaced.")
        await durability.save()

    def watch(self, other: Ref[object]) -> None:
        """Have `on_exit` called when `other` has ended for good, even if it already has."""
        owned, other = self._own(), other._watched()
        if (ended := other._ended()) not in owned.watched:
            Watch(owned, other, ended)

    def subscribe(
        self,
        topic: Topic[Any],
        message: Callable[[_A_co, _T], Awaitable[object]],
        *,
        key: str | None = None,
        where: Callable[[_T], bool] | None = None,
    ) -> Cancellable:
        """Be told `message` with the payload of each event from now on, until this instance stops.

        A durable topic's events come from every process. With `key`, only those published under it
        come. The message's annotation picks the types, and `where` picks among them. An event that
        finds the mailbox full is a dead letter, and never holds up its publisher.
        """
        return LiveSubscription(self, topic, message, key, where)

    def after(
        self,
        delay: Duration,
        message: Handler[_A_co, _P, object],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> Cancellable:
        """Send this actor `message` after `delay`. A durable handler's timer is stored."""
        return self._arm(seconds(delay, "The delay"), None, message, args, kwargs)

    def every(
        self,
        period: Duration,
        message: Handler[_A_co, _P, object],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> Cancellable:
        """Send this actor `message` once each `period`. Ticks that pile up count as one."""
        every = positive_seconds(period, "The period")
        return self._arm(every, every, message, args, kwargs)

    def spend(self, resource: str, amount: float) -> None:
        """In a step: count `amount` of `resource` against the run's quota."""
        self._check_not_abandoned()
        self._cell.spend(resource, as_amount(amount, f"The amount of {resource!r}"))

    def write(self, stream: Writable[_T], value: _T) -> Awaitable[None]:
        """In a step: add `value` to a `Stream` of its run. All is stored before the step's result.

        Await it in an `async def` step, where it waits only for room. A `def` step just calls it.
        """
        self._check_not_abandoned()
        return self._cell.write(stream, value)

    def stop(self) -> None:
        """Stop normally, after this message."""
        cell = self._cell
        if cell.ctx is self and (cell.phase is RUNNING or cell.phase is STARTING):
            restarts = cell.options.restart == "permanent"  # and may have to back off
            if restarts and (cell.phase is STARTING or acts_unprompted(cell)):
                cell.note_unprompted()
            cell.leave()

    def _arm(
        self,
        delay: float,
        period: float | None,
        message: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Cancellable:
        cell = self._cell
        name = checked_name(message, cell.receiver(), args, kwargs)
        if cell.durability is not None:
            if (stored := cell.durability.arm(delay, period, message, (args, kwargs))) is not None:
                return stored
        return Ticker(self._own(), (name, args, kwargs or None, None), delay, period)

    def _home(self) -> Directory:
        return self._cell.system.directory

    def _live(self) -> bool:
        cell = self._cell
        return cell.ctx is self and (cell.phase is RUNNING or cell.phase is STARTING)

    def _own(self) -> Owned:
        cell = self._cell
        if self._guarded == "abandoned" or running_loop() is not cell.system.loop:
            self._check_not_abandoned()
            cell.system.check_loop("An actor's ctx")
        if cell.ctx is not self:
            raise ActorStopped(f"This instance of {cell.path} has stopped, and can own nothing.")
        if self._owned is None:
            self._owned = Owned(self)
        return self._owned

    def _spawn_parent(self) -> SpawnParent:
        owned = self._own()
        if owned.spawn_parent is None:
            owned.spawn_parent = self._cell.system.make_spawn_parent(self._cell)
        return owned.spawn_parent

    def _abandon(self) -> None:
        self._guarded = "abandoned"

    def _check_not_abandoned(self) -> None:
        if self._guarded == "abandoned":
            raise ActorStopped(
                f"This code of {self._cell.path} outlived its cancellation and was abandoned."
                " It can no longer send or write."
            )


async def spawn(
    spawn_parent: SpawnParent, factory: Callable[[], _A], name: str | None, given: SpawnOptions
) -> Ref[_A]:
    options = SPAWNED
    if given:
        if len(given) > 1 or "if_exists" not in given:
            options = Options.parse(name or "A spawned actor", given, SpawnOptions, "transient")
        if_exists = given.get("if_exists", "raise")
        if if_exists != "raise" and (
            joined := await spawn_parent.make_way(factory, name, if_exists)
        ):
            return Ref(joined)
    while True:
        try:
            cell, starting = spawn_parent.spawn(factory, name, options)
            break
        except Conflict:
            if name is None or not await spawn_parent.name_freed(name):
                raise
    return ref_to(cell) if starting is None else await once_started(spawn_parent, cell, starting)


async def once_started(spawn_parent: SpawnParent, cell: Node, starting: Latch) -> Ref[Any]:
    if (error := await spawn_parent.first_start(cell, starting)) is not None:
        raise error if isinstance(error, DefinitionError) else failed_start(cell, error)
    return Ref(cell)


def context() -> Context[Actor]:
    """The `Context` of the running actor or step."""
    ctx = current.get()
    if ctx is None or recorder.get() is not None:
        raise DefinitionError(
            "context() works only inside an actor, a Service, or a step that a workflow called."
            + ("" if recorder.get() is None else " A body has `flow` in its place.")
        )
    return ctx


async def cooperate() -> None:
    """Yield if the slice is spent; nearly free if not. Call it inside long loops."""
    ctx = current.get()
    cell = getattr(ctx, "_cell", None)
    if cell is None:
        await asyncio.sleep(0)
    elif cell.system.clock.ticks() > cell.scheduler.deadline and running_loop() is cell.system.loop:
        await cell.scheduler.pause()
