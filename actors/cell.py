"""One actor behind its address: each instance's start, messages, crash and stop."""

import asyncio
import contextvars
import enum
import functools
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from regrow.actors.actor import Actor
from regrow.actors.calls import misfit, misfit_under_decorator
from regrow.actors.compat import holds_up
from regrow.actors.context import Context, current
from regrow.actors.errors import ActorCrashed, ActorStopped, BudgetExceeded
from regrow.actors.interrupt import Interrupt, enter
from regrow.actors.log import logger
from regrow.actors.mailbox import REFUSAL_CLASSES, Mailboxed, absorb_refusal, refused_by
from regrow.actors.messages.message import Message, arguments_of, name_of, receipt_of
from regrow.actors.messages.receipts import TaskResult
from regrow.actors.node import (
    DOWN,
    ENDED,
    RUNNING,
    STARTING,
    STOPPING,
    Killed,
    Latch,
    Node,
    Parent,
    SpawnParent,
    passed,
)
from regrow.actors.owned import Lapsed
from regrow.actors.replies import Reply
from regrow.actors.settings import NO_NAMES, SPAWNED, UNKNOWN, Options
from regrow.actors.suspension import SuspendedHandler
from regrow.actors.system import Durability, System
from regrow.actors.waits import NO_WAITS, fail_hopeless
from regrow.storage.codec.attributes import text_of
from regrow.storage.errors import DefinitionError, Rejected

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

PROBATION = 5.0  # seconds; a slower round of crashes needs no back-off

# Python binds the method of an imported name anew at each call.
_get_current, _set_current = current.get, current.set


class PendingStop(enum.Enum):
    """When a cell that has been asked to stop goes down."""

    AFTER_MESSAGE = enum.auto()
    WHEN_DRAINED = enum.auto()


AFTER_MESSAGE, WHEN_DRAINED = PendingStop


def class_behind(factory: object) -> type[Actor] | None:
    if isinstance(factory, type):
        return factory if issubclass(factory, Actor) else None
    return class_behind(factory.func) if isinstance(factory, functools.partial) else None


class Cell(Mailboxed):
    """The scheduler drives it through `next`, `call`, `suspended` and `settle`.

    Only the fast paths of `Ref` and of the scheduler assign its fields. All others call a method.
    """

    __slots__ = (
        *("factory", "actor", "ctx", "context", "message", "fuel", "special"),
        *("pending_stop", "durability", "suspension", "fault"),
    )

    system: System
    waits = NO_WAITS  # what it waits for
    awaited = NO_WAITS  # who waits for it
    probation_ends = 0.0  # while it is on probation; see `ambient.py`
    traces_senders = False
    lapsed: Lapsed | None = None  # earlier instances' subscriptions, until the next one runs
    _log: "FilteringBoundLogger | None" = None
    _hook: Message | None = None  # `on_start` or `on_stop`, until its turn comes
    _hook_done: Latch | None = None
    _starting: Latch | None = None

    def __init__(
        self,
        system: System,
        parent: Parent,
        name: str,
        factory: Callable[[], object],
        options: Options,
    ) -> None:
        # Each spawn and each step comes through here, so it spells out `Node.__init__`.
        self.system = system
        self.parent = parent
        self.name = name
        self.options = options
        self.phase = DOWN
        self.attempt = 0
        self.loop = system.fast_loop
        if isinstance(factory, type) and issubclass(factory, Actor):
            settings = factory._regrow_settings
        else:
            settings = kind._regrow_settings if (kind := class_behind(factory)) else UNKNOWN
        self.settings = settings = options.over(settings) if options.overrides else settings
        self.scheduler = scheduler = system.scheduler
        self.names = settings.fast_names
        self.fuel = scheduler.fuel * settings.weight
        self.room = settings.capacity
        self.special = settings.metered or system.tap is not None  # its messages go through `call`
        self.factory = factory
        self.first = self.queue = self.line = self.lanes = None
        self.durability: Durability | None = None
        self.pending_stop: PendingStop | None = None
        self.message: Message | None = None  # the one being handled
        self.suspension: SuspendedHandler | None = None
        self.fault: BaseException | None = None  # what the running message is being ended with
        self.actor: Any = None
        self.ctx: Context[Any] | None = None
        self.context = system.variables
        self.idle = self.closed = self.attention = False
        self.blocked = True

    def _learn_class(self, actor: object) -> None:
        """Its factory has returned something of another class than was known."""
        if not isinstance(actor, Actor):
            raise DefinitionError(f"The factory of {self.path} returned {actor!r}, not an Actor.")
        settings = self.settings = self.options.over(type(actor)._regrow_settings)
        self.names = NO_NAMES if self.probation_ends else settings.fast_names
        self.fuel = self.scheduler.fuel * settings.weight
        self.room = 0 if self.closed or self.line else settings.capacity
        self.special |= settings.metered
        self._refuse_misfits(type(actor))

    def handles_unprompted(self) -> bool:
        """Whether the message that it is handling goes back to no message from outside."""
        if self.message is None:
            return False
        if self.durability is not None and self.durability.is_unprompted(self.message):
            return True
        return getattr(receipt_of(self.message), "unprompted", False)

    def begin_probation(self, until: float, *, traces_senders: bool) -> None:
        self.probation_ends, self.names = max(self.probation_ends, until), NO_NAMES
        self.traces_senders = traces_senders

    def end_probation(self) -> None:
        self.probation_ends, self.traces_senders = 0.0, False
        self.names = self.settings.fast_names

    @property
    def key(self) -> str:
        return self.name

    def log(self) -> "FilteringBoundLogger":
        if self._log is None:
            self._log = logger("regrow.actors", actor=self.path, **self.labels)
        return self._log

    def spend(self, resource: str, amount: float) -> None:
        raise DefinitionError(f"spend() counts against a run's quota, and {self.path} is no step.")

    def write(self, stream: object, value: object) -> Awaitable[None]:
        raise DefinitionError(
            f"write() adds to a run's stream, and {self.path} is no step. Publish to a topic."
        )

    def receiver(self) -> type | None:
        return self.settings.kind

    def child(self, name: str) -> Node | None:
        spawn_parent = self.ctx and self.ctx._owned and self.ctx._owned.spawn_parent
        return spawn_parent.child(name) if spawn_parent else None

    def children(self) -> Iterable[Node]:
        spawn_parent = self.ctx and self.ctx._owned and self.ctx._owned.spawn_parent
        return spawn_parent.children() if spawn_parent else ()

    def make_durable(self, durability: Durability) -> None:
        self.durability, self.special, self.attention = durability, True, True

    def track_waits_for(self, target: "Cell") -> None:
        """Most actors never wait or are waited for, so they get these tables on first use."""
        if self.waits is NO_WAITS:
            self.waits = {}
        if target.awaited is NO_WAITS:
            target.awaited = {}

    def waits_for(self) -> "list[Cell]":
        return [wait.target for wait in self.waits if wait.needs_target()]

    def owed(self) -> Collection[asyncio.Future[Any]]:
        """The askers who wait for a `Reply` of its instance."""
        replies = self.ctx and self.ctx._owned and self.ctx._owned.replies
        return replies.askers() if replies else ()

    def expects_result(self) -> bool:
        """Whether the result of a `ctx.task` is still to be handled."""
        if self.ctx is None or self.ctx._owned is None:
            return False
        mail = (*self.waiting(), *filter(None, [self.message]))
        return any(each.then for each in self.ctx._owned.tasks) or any(
            isinstance(receipt_of(each), TaskResult) for each in mail
        )

    def is_held_up_by(self, future: asyncio.Future[Any]) -> bool:
        """Whether its handler cannot go on until `future` is done."""
        suspension = self.suspension
        return suspension is not None and self.fault is None and holds_up(future, suspension.task)

    # Starting

    def start(self) -> Latch | None:
        self.attempt += 1
        if self.attempt > 1:
            now = self.system.clock.monotonic()
            self.begin_probation(now + PROBATION, traces_senders=now < self.probation_ends)
        if self.closed:
            self.stop_requested = False
            self.reopen()
        self.context = self.system.variables.copy()
        try:
            self.context.run(self._build)
        except BaseException as error:
            return self._failed_to_build(error)
        return self._built()

    def start_new(self) -> Latch | None:
        """As `start`, for a cell that has just been made. Most have nothing to wait for."""
        self.attempt = 1
        self.context = variables = self.context.copy()
        try:
            variables.run(self._build)
        except BaseException as error:
            return self._failed_to_build(error)
        # A durable cell has `attention`. The factory may have sent it mail.
        if (
            self.settings.starts
            or self.attention
            or self.first is not None
            or self.queue is not None
            or self.system.events.routine
        ):
            return self._built()
        self.phase, self.blocked, self.idle = RUNNING, False, True
        return None

    def _failed_to_build(self, error: BaseException) -> Latch:
        if isinstance(error, KeyboardInterrupt):
            raise error
        if isinstance(error, Interrupt) and error.overrun is not None:
            error.overrun.__cause__, error = error, error.overrun
        self.attention = True
        self._report(error, "__init__")
        return Latch.opened(error)

    def _built(self) -> Latch | None:
        if self.durability is None and not self.settings.starts:
            self._run()
            return None
        self._enter(STARTING)
        starting = self._starting = Latch()
        if self.durability is None:
            self.begin()
        else:
            self.durability.load()
        return starting

    def start_uncounted(self) -> Latch | None:
        """Start it again, as the same attempt."""
        self.attempt -= 1
        return self.start()

    def _build(self) -> None:
        ctx: Context[Any] = Context(self)
        _set_current(ctx)
        self.system.building = self
        try:
            actor: Any = enter(self.factory, (), None)
        finally:
            self.system.building = None
        if type(actor) is not self.settings.kind:
            self._learn_class(actor)
        if self.settings.durable and self.role != "entity":  # which is durable from the first
            self.system.directory._services(self.path).adopt(self)
        if self.durability is not None:
            ctx._guarded = "durable"
        actor._regrow_ctx = self.ctx = ctx
        self.actor = actor

    def _refuse_misfits(self, kind: type) -> None:
        """What was sent before the class was known has not been checked."""

        def error_of(message: Message) -> TypeError | None:
            return misfit(kind, name_of(message), *arguments_of(message))

        for future, message in list((self.line or {}).items()):
            if not future.done() and (error := error_of(message)) is not None:
                future.set_exception(error)
        for message in self.take_out(lambda each: error_of(each) is not None):
            self.dismiss(message, error_of(message) or TypeError())
        self.admit()

    def begin(self, *, dormant: bool = False) -> None:
        """Run `on_start`. A `Durability` calls this once the state is loaded."""
        if self.settings.starts and not dormant:
            self._call_hook("on_start").then(self._started)
        else:
            self._started(None)

    def _started(self, error: BaseException | None) -> None:
        if error is not None:
            self._crash(error, "on_start")
            return
        starting, self._starting = self._starting, None
        self._run()
        assert starting is not None
        starting.open()

    def _run(self) -> None:
        self._enter(RUNNING)
        if self.restart_error is not None:
            self.restart_error = None
        if self.lapsed:
            self._cancel_lapsed()
        if self.blocked and self.first is None and not self.queue and self._plain():
            self.blocked = self.attention = False
            self.queue = None  # an empty one would hide the message that a Ref puts in `first`
            self.idle = True
        else:
            if self.lanes is not None:
                self.lanes.resume()
            self.poke()
        if self.attempt > 1:
            self.emit("restarted")
        elif self.system.events.routine:
            self.emit("started")

    def run_with(self, message: Message) -> None:
        """For a new cell that has been given its instance: run it, with its first message."""
        if self.attempt != 1 or self.system.events.routine:
            self._run()
            return self.accept(message)
        if (scheduler := self.scheduler).asleep:
            scheduler.wake()
        scheduler.ready.append(self)
        self.phase, self.blocked, self.first = RUNNING, False, message

    def _plain(self) -> bool:
        return not (
            self.pending_stop
            or self.closed
            or self.held
            or self.line
            or self.durability
            or self.lanes
        )

    def _call_hook(self, name: str, *args: object) -> Latch:
        self._hook, self._hook_done = (name, args, None, None), Latch()
        self.poke()
        return self._hook_done

    # Messages

    def next(self) -> Message | None:
        """The message to run now. With `None` the turn is over, and all is arranged."""
        stop = self.pending_stop
        if stop is not None and self.phase is RUNNING:
            if stop is AFTER_MESSAGE and self._end_at_once():
                return None
            if not self._drains():
                self._go_down(None)
        if self.ctx is not None and _get_current() is not self.ctx:
            self.scheduler.ready.append(self)  # restarted within this turn, in another context
            return None
        if self.phase is not RUNNING or self.held is not None:
            if (message := self._hook) is not None:
                self._hook = None
                return message
            self.blocked = True
            return None
        if self.queue:
            message = self.queue[0]
        elif (message := self.first) is None and self.lanes is not None:
            message = self._take_from(self.lanes)
            if message is None and self.pending_stop is not None:
                return self.next()  # what was left to drain has expired
        if self.durability is not None and (blocker := self.durability.blocker(message)):
            self.blocked = True
            self.durability.resolve(blocker, message)
            return None
        if self.queue:
            self.queue.popleft()
        self.first = None
        if self.line is not None:
            self.admit()
        self.attention = self.durability is not None or not self._plain()
        if message is None:
            self.queue = None
            self.idle, self.blocked = not self.attention, self.attention
        return message

    def _admitted(self, message: Message) -> None:
        if self.durability is not None:
            self.durability.admitted(message)

    def call(self, message: Message) -> Awaitable[Any]:
        """Begin the handler, for an actor that is `special`."""
        args, kwargs = (
            arguments_of(message) if self.durability is None else self.durability.begin(message)
        )
        handler: Callable[..., Awaitable[Any]] = getattr(self.actor, message[0])
        work = handler(*args, **kwargs) if kwargs else handler(*args)
        if self.settings.metered:
            work = self.system.meter(self, work)
        return work if (tap := self.system.tap) is None else tap(self, message, work)

    def move_to(self, context: contextvars.Context) -> None:
        """Run its next messages in other context variables."""
        self.context, self.attention = context, True

    def burnt(self, fuel: int) -> None:
        """The running message has used this much fuel so far."""

    def suspended(self, task: asyncio.Task[Any], spent: float) -> None:
        """The handler waits for something, and `task` stays with it to the end of the message."""
        self.attention = True
        self.suspension = SuspendedHandler(self, task, spent)
        if self.fault is not None:
            self.suspension.cancel()

    def settle(self, message: Message, result: object, error: BaseException | None) -> bool:
        """The handler has ended. True if its carrier must now end too."""
        if self.message is not message or self.system.loop.is_closed():
            return True  # it was abandoned
        suspension, fault = self.suspension, self.fault
        if error is None and fault is None:
            unprompted = False
        else:
            unprompted = not isinstance(fault, Killed) and self.handles_unprompted()
        self.message = None
        self.attention = True
        if suspension is not None:
            self.suspension = None
            suspension.cancel_timer()
        if fault is not None:
            self.fault = None
            if error is not None and error is not fault and fault.__cause__ is None:
                fault.__cause__ = error  # its traceback shows where the handler was
            error = fault
        if self.durability is not None:
            error = self.durability.finish(message, result, error, fault is not None)
        elif error is None:
            if message[3] is not None and self.phase is RUNNING:
                self.answer(message, result, None)
        elif type(error) is TypeError and self._was_misfit(message, error):
            self.dismiss(message, error)
            error = None
        elif self.phase is RUNNING:
            self.answer(message, result, error)
        if isinstance(error, REFUSAL_CLASSES) and self.phase is not STARTING:
            if absorb_refusal(error, self):
                error = None
        if self.phase is not RUNNING:
            if (done := self._hook_done) is not None and name_of(message) in (
                "on_start",
                "on_stop",
            ):
                self._hook_done = None
                done.open(error)
        elif error is not None and not isinstance(error, Rejected):
            if unprompted:
                self.unprompted = True
            self._report_message(error, message)
            self._go_down(error)
        if suspension is None:
            return False
        self.blocked = True
        if self.phase is not ENDED:
            self.poke()
        if self.phase is RUNNING and (self.queue or self.first is not None) and self._plain():
            self.attention = False  # its next message can take the fast path
        return True

    def _was_misfit(self, message: Message, error: TypeError) -> bool:
        return self.role == "actor" and misfit_under_decorator(
            type(self.actor), name_of(message), *arguments_of(message), error
        )

    def answer(self, message: Message, result: object, error: BaseException | None) -> None:
        name, _, _, receipt = message
        if receipt is not None and not receipt.done():
            if error is not None:
                receipt.set_exception(self.for_asker(name, error))
            elif type(result) is not Reply:
                receipt.set_result(result)
            else:
                result._join(message)
                if self.held is not None:
                    fail_hopeless(self)
        elif isinstance(error, Rejected):
            log = logger("regrow.actors", actor=self.path, **self.labels)
            log.info("a message that nobody waits for was rejected", message=name, error=error)

    def for_asker(self, name: str, error: BaseException) -> BaseException:
        if isinstance(error, Rejected) or (
            isinstance(error, BudgetExceeded) and error.__traceback__ is None  # not passed through
        ):
            return error
        if isinstance(error, ActorStopped) and refused_by(error, self):
            return error  # which is no crash
        if isinstance(error, Killed) and self.overdue and self.closed:
            reply: Exception = ActorStopped(f"{self.path} was stopped while it handled {name}.")
        else:
            why = text_of(error)
            reply = ActorCrashed(f"{self.path} crashed while it handled {name}: {why}")
        reply.__cause__ = error
        return reply

    # Going down

    def interrupt(self, error: BaseException) -> None:
        if self.message is not None:
            if self.fault is None:
                self.fault, self.attention = error, True
                if self.suspension is not None:
                    self.suspension.cancel()
        elif self.phase is RUNNING or self.phase is STARTING:
            self._hook = self._hook_done = None
            self._crash(error, None)

    def mark_overrun(self, message: Message, began: object, overrun: BudgetExceeded) -> bool:
        """From the watchdog's thread: make `overrun` the fault, if that stretch still runs."""
        # There is no call between the test and the stores, so the GIL cannot change hands.
        if self.scheduler.began is began and self.message is message and self.fault is None:
            self.fault, self.attention = overrun, True
            return True
        return False

    def kill_at_once(self, error: BaseException) -> None:
        """Crash it with `error`, and skip `on_stop`."""
        self.overdue = True
        self.interrupt(error)

    def abort(self) -> None:
        """End it where it stands, and forget its mail. It must own nothing that needs stopping."""
        self.first = self.queue = None
        self.end(None)

    def abandon(self) -> None:
        """Go on without a handler that has outlived its cancellation."""
        assert self.message is not None and self.ctx is not None
        self.ctx._abandon()
        self.emit("abandoned", name_of(self.message))
        self.settle(self.message, None, None)

    def hold(self, restart: object) -> None:
        self.held = restart
        self.poke()
        if restart is not None:
            if self.pending_stop is WHEN_DRAINED:  # it could neither take its mail nor go down
                self.pending_stop = AFTER_MESSAGE
            self.system.clock.call_soon(lambda: fail_hopeless(self))

    def leave(self) -> None:
        """Stop normally, after the current message."""
        self.stop_requested = True
        if self.options.restart != "permanent":
            self.close()
        self.pending_stop, self.attention = AFTER_MESSAGE, True
        if self.message is None:  # else the end of the message sees to it
            self.poke()

    def stop_after_message(self) -> None:
        self.pending_stop = self.pending_stop or AFTER_MESSAGE

    def _drains(self) -> bool:
        return self.pending_stop is WHEN_DRAINED and self.queued > 0

    def _begin_stop(self, drain: bool) -> Latch | None:
        if drain:
            self.close()
        if self.phase is not STOPPING:
            drain = drain and self.pending_stop is not AFTER_MESSAGE and self.held is None
            self.pending_stop = WHEN_DRAINED if drain else AFTER_MESSAGE
            if self.phase is STARTING or self.message or self._drains():
                self.poke()
            else:
                attempt = self.attempt
                self._go_down(None)
                if self.phase is not STOPPING or self.attempt != attempt:
                    return None
        return self.until_down()

    def kill_overdue(self) -> None:
        if self.phase is DOWN or self.phase is ENDED:
            return
        self.overdue = True
        if self.ctx is not None and self.ctx._owned is not None:
            self.ctx._owned.kill_overdue()
        if self.phase is STOPPING and self._hook is not None:  # on_stop has not had its turn yet
            done, self._hook, self._hook_done = self._hook_done, None, None
            assert done is not None
            done.open(self.out_of_time())
        self.interrupt(self.out_of_time())

    def _report(self, error: BaseException, during: str | None) -> None:
        if isinstance(error, BudgetExceeded) and error.__traceback__ is None:
            self.emit("budget_exceeded", during, error)
        self.emit("crashed", during, error)

    def _report_message(self, error: BaseException, message: Message) -> None:
        if self.role in ("run", "step"):  # their messages are regrow's own
            return self._report(error, name_of(message))
        name, call = name_of(message), arguments_of(message)
        if isinstance(error, BudgetExceeded) and error.__traceback__ is None:
            self.emit("budget_exceeded", name, error, call)
        self.emit("crashed", name, error, call)

    def _crash(self, error: BaseException, during: str | None) -> None:
        self._report(error, during)
        self._go_down(error)

    def _end_at_once(self) -> bool:
        """The usual end of a spawned actor: nothing to wait for, and no restart to decide.

        False if it must take each step of `_go_down` instead.
        """
        if self.options is not SPAWNED or self.settings.stops or self.durability or self._down:
            return False
        ctx: Any = self.ctx
        if ctx._owned is not None and ctx._owned.needs_ending():
            return False
        self.actor = self.ctx = ctx._owned = self.pending_stop = None
        self.context = self.system.variables
        self.phase, self.blocked = DOWN, True
        parent: SpawnParent = self.parent  # type: ignore[assignment]
        parent.retire(self, None)
        return True

    def _go_down(self, error: BaseException | None) -> None:
        assert self.ctx is not None
        stops = self.phase is RUNNING and self.settings.stops
        stops = stops and (self.durability is None or self.durability.loaded)
        self._enter(STOPPING)
        self.attention = True
        if self.idle:
            self.idle, self.blocked = False, True
        if (owned := self.ctx._owned) is not None:
            owned.cancel_notices()
        if not stops and (owned is None or owned.is_empty()):
            self._went_down(error)
            return
        fail_hopeless(self)
        self.system.shutdown_task(self._tear_down(self.ctx, error, stops), self.kill_overdue)
        if self.options.shutdown != 0:  # with no time to give, a crash still gets its on_stop
            self.until_down()

    async def _tear_down(self, ctx: Context[Any], error: BaseException | None, stops: bool) -> None:
        if ctx._owned is not None:
            await ctx._owned.stop_work()
        if stops and not self.overdue:
            failure = await passed(self._call_hook("on_stop", error))
            if failure is not None:
                self._report(failure, "on_stop")
        elif stops and error is None:
            self._report(self.out_of_time(), "on_stop")
        if ctx._owned is not None:
            await ctx._owned.release()
        self._went_down(error)

    def _went_down(self, error: BaseException | None) -> None:
        assert self.ctx is not None
        if (owned := self.ctx._owned) is not None:
            owned.went_down(error)
            self.ctx._owned = None  # or the two would wait for the collector, with all they hold
        if self.durability is not None:
            self.durability.went_down()
        self.actor = self.ctx = None
        self.context = contextvars.Context()
        self.pending_stop = None
        if (starting := self._starting) is not None:
            self._starting = None
        self._reach_down(error, starting)

    def end(self, error: BaseException | None) -> None:
        if not self.closed:
            self.close()
        if self.lapsed:
            self._cancel_lapsed()
        if self.durability is not None:
            self.durability.ended()
        if self.queue or self.first is not None or self.lanes is not None:
            self._enter(ENDED)
            for message in self.take_out(lambda _: True):
                self.dismiss(message, self.stopped())
        Node.end(self, error)

    def keep_lapsed(self) -> Lapsed:
        self.lapsed = self.lapsed or Lapsed()
        return self.lapsed

    def _cancel_lapsed(self) -> None:
        lapsed, self.lapsed = self.lapsed, None
        assert lapsed is not None
        lapsed.cancel()

    def revive(self) -> None:
        super().revive()
        self.reopen()
