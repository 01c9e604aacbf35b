"""The actors that a run and its steps are, for the scheduler, the watchdog and chaos tests."""

import inspect
import types
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from regrow.actors.actor import Actor
from regrow.actors.ambient import current
from regrow.actors.cell import Cell
from regrow.actors.context import Context
from regrow.actors.durable.cell import DurableCell
from regrow.actors.errors import BudgetExceeded
from regrow.actors.interrupt import enter
from regrow.actors.messages.message import Message
from regrow.actors.node import ENDED, RUNNING, Node
from regrow.actors.policies import Budget, Limits
from regrow.actors.settings import NO_NAMES, Options, Settings
from regrow.storage.errors import RegrowError
from regrow.workflows.errors import RetryAfter
from regrow.workflows.store.names import step_states

if TYPE_CHECKING:
    from regrow.actors.system import System
    from regrow.workflows.execution.attempts import Attempt
    from regrow.workflows.execution.execution import Execution

ADVANCE: Message = ("advance", (), None, None)
_TEMPORARY = Options("temporary")
# For reading, storing and comparing values, which is regrow's work but runs their classes' code.
_CODING = Limits.of(Budget(time=None))


class Halted(RegrowError):
    """Ends an attempt that was cancelled, or whose runtime is going."""


def _report_safely(report: Callable[..., None], error: BaseException, during: str | None) -> None:
    """Even `traceback` fails on an error whose `__getattr__` raises. The run's record has it."""
    with suppress(Exception):
        report(error, during)


class RunActor(Actor, budget=Budget(time=None)):
    """A body runs inside this message, so that one that never yields is stopped like any actor."""

    advance: Callable[[], Awaitable[None]]  # that of its `Execution`


def _run_at_once(cell: Cell, actor: Actor, message: Message) -> None:
    """Start a new cell whose actor needs no building, since it is none of the user's."""
    cell.actor = actor
    cell.ctx = Context(cell)
    cell.context = variables = cell.system.variables.copy()
    variables.run(_set_current, cell.ctx)
    cell.run_with(message)


class RunCell(Cell):
    __slots__ = ("run",)

    role = "run"

    def __init__(self, run: "Execution") -> None:
        super().__init__(run.host.system, run, run.id, RunActor, _TEMPORARY)
        self.run = run

    def set_going(self) -> None:
        self.attempt, actor = 1, RunActor()
        actor.advance = self.run.advance
        _run_at_once(self, actor, ADVANCE)

    @property
    def labels(self) -> Mapping[str, object]:  # type: ignore[override]
        return {"run": self.run.id, "workflow": self.run.name}

    def _report(self, error: BaseException, during: str | None) -> None:
        _report_safely(super()._report, error, during)

    def retire(self) -> None:
        """End at once, even from inside its own message. It owns nothing that needs stopping."""
        self.parent = None
        self.abort()
        self.actor = self.ctx = None  # or it would wait for the collector
        self.context = self.system.variables

    def children(self) -> Iterable[Node]:
        return [attempt.cell for attempt in self.run.attempts.values() if attempt.cell is not None]


class StepActor(Actor):
    """Stands for a step that is a function."""

    async def run(
        self, work: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        result = enter(work, args, kwargs)
        waits = type(result) is types.CoroutineType or inspect.isawaitable(result)
        return await result if waits else result


_STEP_ACTOR = StepActor()  # it has no state, so all attempts share it
_STEP_SETTINGS = StepActor._regrow_settings
_set_current = current.set


class Errand:
    """Calls `work` in an actor of its own, which is stopped if it spins, and then calls `then`."""

    path = "/$runs"

    def __init__(
        self,
        system: "System",
        name: str,
        work: Callable[[], object],
        then: Callable[[BaseException | None], object],
    ) -> None:
        self._work, self._then = work, then
        self._error: BaseException | None = None
        options = Options("temporary", overrides={"limits": _CODING})
        self._cell = Cell(system, self, name, StepActor, options)
        self._cell.accept(("run", (self._run, (), {}), None, None))
        self._cell.start()

    def _run(self) -> None:
        self._cell.leave()
        try:
            self._work()
        except RegrowError as error:  # an answer, and no crash
            self._error = error

    def exited(self, child: Node, error: BaseException | None) -> None:
        self._cell.abort()
        self._then(error or self._error)


class StepCell(Cell):
    """Takes one message, and goes down. Its attempt hears of it once all that it owned is gone."""

    __slots__ = ("owner", "answered", "result", "failure")

    role = "step"

    def __init__(self, attempt: "Attempt", factory: Callable[[], Actor], options: Options) -> None:
        super().__init__(attempt.host.system, attempt, _name_of(attempt), factory, options)
        self.owner = attempt
        self.answered = False
        self.result: Any = None  # encoded
        self.failure: BaseException | None = None
        self.special = True

    def set_going(self, number: int) -> None:
        """Start it, with the one message. `_perform` fills that in, once its budget holds."""
        attempt = self.owner
        message: Message = ("run", [], {}, attempt)
        if self.factory is StepActor:
            self.attempt = number
            return _run_at_once(self, _STEP_ACTOR, message)
        self.attempt = number - 1
        if self.settings.durable:
            run = attempt.run
            DurableStepCell(self, run.host.services, step_states(run.id), attempt.state_key)
        self.accept(message)
        if (starting := self.start()) is not None:
            starting.then(attempt.started)

    @property
    def key(self) -> str:
        return self.owner.key

    @property
    def labels(self) -> Mapping[str, object]:  # type: ignore[override]
        return self.owner.labels()

    def spend(self, resource: str, amount: float) -> None:
        self.owner.spend(resource, amount)

    def write(self, stream: object, value: object) -> Awaitable[None]:
        return self.owner.output().write(stream, value)

    def burnt(self, fuel: int) -> None:
        self.owner.usage.fuel = fuel

    def answer(self, message: Message, result: object, error: BaseException | None) -> None:
        if message[3] is self.owner:
            self.conclude(result, error)
        else:
            super().answer(message, result, error)

    def conclude(self, result: object, error: BaseException | None) -> None:
        """Its one message has ended. As a rule nothing is left to stop, and it ends at once."""
        self.answered, self.result, self.failure = True, result, error
        if (
            error is None
            and self.factory is StepActor
            and self.pending_stop is None
            and self.ctx is not None
            and self.ctx._owned is None
        ):
            self.actor = self.ctx = None
            self.context = self.system.variables
            self.owner.exited(self, None)
        else:
            self.stop_after_message()
            self.poke()

    def _report(self, error: BaseException, during: str | None) -> None:
        if isinstance(error, BudgetExceeded) and error.__traceback__ and not self.owner.on_loop:
            self.emit("budget_exceeded", during, error)  # the isolator raised it
        if not isinstance(error, Halted | RetryAfter):
            _report_safely(super()._report, error, during)

    def call(self, message: Message) -> Awaitable[Any]:
        if message[3] is self.owner:
            return self._perform(message)
        return self.owner.timed(super().call(message))

    async def _perform(self, message: Message) -> bytes | None:
        """Reading and storing the step's values runs the user's code, so it is in the message."""
        attempt, own = self.owner, self.settings
        coding, block = own, own.limits.block
        if block and block < (_CODING.block or 0):  # a tighter one is meant for the step's own code
            coding = self.settings = _with_block(own, _CODING.block)
        args, kwargs = attempt.arguments()
        if coding is not own:
            await self.scheduler.pause()  # the step's `block` counts from here
            self.settings = own
        try:
            if attempt.work is None:
                message[1].extend(args)
                message[2].update(kwargs)
            else:
                message[1].extend((attempt.work, args, kwargs))
            handler = Cell.call(self, message)
            result = await (attempt.timed(handler) if attempt.on_loop else handler)
        except Exception as raised:
            error = raised
        else:
            self.settings = coding
            return attempt.encode_result(result)
        # Outside the `except`, so that an interrupt does not have this error as its context.
        try:
            if not attempt.on_loop:  # the error's hooks are the step's own code
                self.settings = _with_block(own, attempt.step.limits.block or _CODING.block)
            attempt.examine(error)
            raise error
        finally:
            del error


class PlainStepCell(StepCell):
    """For the first attempt of a step that `is_plain`, if nobody is to hear of its start.

    It is made running, with its message. Most fields of such a cell never change, so those are
    defaults of the class.
    """

    __slots__ = ()

    factory, names, loop = StepActor, NO_NAMES, None
    line = lanes = durability = pending_stop = suspension = fault = None
    blocked = answered = False
    result = failure = None

    def __init__(self, attempt: "Attempt") -> None:
        self.system = system = attempt.host.system
        self.scheduler = scheduler = system.scheduler
        self.parent = self.owner = attempt
        self.options = options = attempt.step.actor_options
        self.settings = settings = options.over(_STEP_SETTINGS)
        self.phase, self.actor, self.room = RUNNING, _STEP_ACTOR, settings.capacity
        self.attempt = self.fuel = 1
        self.special = True
        self.idle = self.closed = self.attention = False
        self.first = ("run", (), None, attempt)
        self.queue = self.message = None
        self.ctx = Context(self)
        self.context = variables = system.variables.copy()
        variables.run(_set_current, self.ctx)
        if scheduler.asleep:
            scheduler.wake()
        scheduler.ready.append(self)

    @property
    def name(self) -> str:  # type: ignore[override]
        return _name_of(self.owner)

    async def _perform(self, message: Message) -> bytes | None:
        attempt = self.owner
        args, kwargs = attempt.arguments()
        try:
            result = await attempt.timed(attempt.step.work(*args, **kwargs))
        except Exception as raised:
            error = raised
        else:
            return attempt.encode_result(result)
        try:  # outside the `except`, as in any step
            attempt.examine(error)
            raise error
        finally:
            del error

    def conclude(self, result: Any, error: BaseException | None) -> None:
        attempt, ctx = self.owner, self.ctx
        if (
            error is not None or result is None or attempt.over or not attempt.is_usual
            or ctx is None or ctx._owned is not None
            or self.first is not None or self.queue is not None
            or (self.attention and (self.pending_stop or self.line or self.lanes))
            or self._ended is not None or self.system.events.routine
        ):  # fmt: skip
            return super().conclude(result, error)
        # With nothing to stop and nobody to tell, this is all that `end` comes to.
        self.phase, self.closed, self.room = ENDED, True, 0
        self.actor = self.ctx = None
        self.context = self.system.variables
        attempt.returned(result)


def _name_of(attempt: "Attempt") -> str:
    return f"{attempt.call.name}#{attempt.call.number}"


def _with_block(settings: Settings, block: float | None) -> Settings:
    return replace(settings, limits=replace(settings.limits, block=block))


class DurableStepCell(DurableCell):
    """Keeps the state of a step that is a `DurableActor`. It lives wherever its run does."""

    __slots__ = ()

    async def _load(self) -> None:
        try:
            await self.state_store.load(self.cell.actor)
        except Exception as error:
            self.waiting = None
            self.cell.interrupt(error)
        else:
            self.loaded, self.waiting = True, None
            self.cell.begin()

    def stores_timers(self) -> bool:
        return False
