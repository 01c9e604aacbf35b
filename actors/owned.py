"""What one instance of an actor owns, and how all of it ends when the instance does."""

import asyncio
import contextvars
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from regrow.actors.ambient import acts_unprompted, beside, current, in_a_handler
from regrow.actors.calls import checked_name, message_name
from regrow.actors.clock import Cancellable
from regrow.actors.compat import cancel_task_group
from regrow.actors.errors import ActorStopped, MailboxFull
from regrow.actors.interrupt import Interrupt, enter
from regrow.actors.log import LET_THROUGH, safely
from regrow.actors.mailbox import absorb_refusal
from regrow.actors.messages.message import Message, is_notice, name_of, receipt_of
from regrow.actors.messages.receipts import InstanceReceipt, TaskResult
from regrow.actors.node import Killed, Latch, MaybeError, SpawnParent, passed
from regrow.actors.replies import OpenReplies, Reply
from regrow.actors.suspension import CANCEL_GRACE
from regrow.actors.topics.catalog import annotation_of
from regrow.actors.topics.topic import Topic, check_event_key, check_topic
from regrow.storage.errors import DefinitionError, EncodingError

if TYPE_CHECKING:
    from regrow.actors.context import Context
    from regrow.actors.ref import Ref

_T = TypeVar("_T")


class Owned:
    """Made on demand: most actors own nothing."""

    _given_up: tuple[asyncio.Task[None], ...] = ()

    def __init__(self, ctx: "Context[Any]") -> None:
        self.ctx = ctx
        self.cell = ctx._cell
        self.spawn_parent: SpawnParent | None = None
        self.timers: dict[Cancellable, None] = {}  # watches too
        self.subscriptions: dict[LiveSubscription, None] = {}
        self.tasks: dict[Background, None] = {}
        self.entered: list[_Entered] = []
        self.replies: OpenReplies | None = None

    @cached_property
    def watched(self) -> set[Latch]:
        """Not Refs, which are equal for all actors of one name."""
        return set()

    @cached_property
    def _out_of_time(self) -> Latch:
        return Latch()

    def is_empty(self) -> bool:
        """Whether there is nothing left to wait for, so that stopping needs no Task."""
        if self.spawn_parent is not None and self.spawn_parent.has_children():
            return False
        return not (self.tasks or self.entered)

    def needs_ending(self) -> bool:
        """Whether the end of the instance leaves anything at all to do here."""
        cell = self.cell
        if cell.first or cell.queue or cell.lanes:  # which may hold notices
            return True
        if self.timers or self.subscriptions or self.replies:
            return True
        return not self.is_empty()

    def cancel_notices(self) -> None:
        for timer in list(self.timers):
            timer.cancel()
        for subscription in list(self.subscriptions):
            subscription.lapse()

    async def stop_work(self) -> None:
        """Stop its children, and then its tasks."""
        if (spawn_parent := self.spawn_parent) is not None:
            await passed(spawn_parent.stop_by_parent(True))
            self.spawn_parent = None
        tasks = [each for each in self.tasks if each.task not in self._given_up]
        for each in tasks:
            each.cancel()
        await self._outwait([each.task for each in tasks], "task")

    async def release(self) -> None:
        """End what `on_stop` began, and leave what was entered, last first."""
        self.cancel_notices()
        await self.stop_work()
        while self.entered:
            entered = self.entered.pop()
            entered.leave.open()
            await self._outwait([entered.task], "enter")

    def went_down(self, error: BaseException | None) -> None:
        """End what `on_stop` could still have used, and what was meant for this instance alone."""
        cell = self.cell
        for message in cell.take_out(is_notice):
            if isinstance(receipt_of(message), TaskResult):
                self.lose_result(message)
        if cell.lanes is not None:
            cell.lanes.lapse()
        if self.replies is not None:
            cut_short = isinstance(error, Killed) and cell.overdue and cell.closed
            self.replies.end(error, crashed=error is not None and not cut_short)

    def lose_result(self, message: Message) -> None:
        reason = f"The instance of {self.cell.path} that started the task has ended."
        self.cell.dismiss(message, ActorStopped(reason))

    def reply(self) -> Reply[Any]:
        cell, message = self.cell, self.cell.message
        self._check_plain("reply()", "Return the answer, or tell it to a Ref that the asker gives.")
        own = current.get() is self.ctx and in_a_handler()
        if message is None or not own or name_of(message).startswith("on_"):
            raise DefinitionError(
                f"reply() answers the message that {cell.path} is handling, so a hook or a task"
                " cannot call it. Call it in the handler, and pass the Reply on."
            )
        if self.replies is None:
            self.replies = OpenReplies(cell.system, cell.path)
        if cell.scheduler.eager:
            cell.attention = True  # the Reply goes by the receipt, which no later ask may reuse
        return self.replies.open(message)

    def hold_mail(self, messages: tuple[object, ...]) -> None:
        names = self._names("hold()", messages)
        if not names:
            raise TypeError("hold() needs the messages to hold: ctx.hold(Uplink.push).")
        self.cell.hold_mail(names)

    def release_mail(self, messages: tuple[object, ...]) -> None:
        self.cell.release_mail(self._names("release()", messages) or None)

    def _names(self, what: str, messages: tuple[object, ...]) -> list[str]:
        self._check_plain(what, "Keep what must wait in its state.")
        return [message_name(each, self.cell.receiver()) for each in messages]

    def _check_plain(self, what: str, advice: str) -> None:
        cell = self.cell
        if cell.role not in ("actor", "entity"):
            raise DefinitionError(
                f"{what} is for plain actors, and {cell.path} is a {cell.role}. Spawn an actor."
            )
        if cell.durability is not None:
            raise DefinitionError(
                f"{what} is for plain actors, and each message of {cell.path} is one transaction."
                f" {advice}"
            )

    def kill_overdue(self) -> None:
        if self.spawn_parent is not None:
            self.spawn_parent.kill_overdue()
        self._out_of_time.open()

    async def _outwait(self, tasks: list[asyncio.Task[None]], what: str) -> None:
        """Wait for `tasks` until the shutdown time is up, cancel them, and then give up on them."""
        if not tasks:
            return
        together: asyncio.Future[Any] = asyncio.gather(*tasks, return_exceptions=True)
        out_of_time = self._out_of_time.future()
        await asyncio.wait([together, out_of_time], return_when=asyncio.FIRST_COMPLETED)
        out_of_time.cancel()
        if together.done():
            return
        for task in tasks:
            task.cancel()
        await asyncio.wait([together], timeout=CANCEL_GRACE)
        if not together.done():
            self._given_up += tuple(tasks)
            self.ctx._abandon()
            self.cell.emit("abandoned", what)

    def crash(self, error: BaseException, during: str) -> None:
        """Something that the instance owns has failed."""
        if isinstance(error, Interrupt) and error.overrun is not None:
            error.overrun.__cause__ = error  # the watchdog makes that the crash
            return
        if absorb_refusal(error, self.cell):
            return  # it was about to be cancelled, and the mail that is queued must not suffer
        if self.ctx._live() and self.cell.fault is None:
            self.cell.note_unprompted()
            self.cell.interrupt(error)
        else:
            self.cell.emit("crashed", during, error)

    def variables(self) -> contextvars.Context:
        variables = contextvars.copy_context()
        variables.run(beside.set, True)
        return variables

    async def enter(self, manager: AbstractAsyncContextManager[_T]) -> _T:
        value: asyncio.Future[_T] = self.cell.system.loop.create_future()
        entered = _Entered(self, manager, value)
        self.entered.append(entered)
        try:
            return await value
        except BaseException:
            if value.cancelled():
                entered.task.cancel()
            raise


class Ticker(InstanceReceipt):
    """A timer in memory. It has at most one tick in the mailbox, so ticks coalesce."""

    __slots__ = ("_owned", "_message", "_period", "_due", "_timer", "_queued")

    def __init__(self, owned: Owned, call: Message, delay: float, period: float | None) -> None:
        self._owned = owned
        self._message: Message = (*call[:3], self)
        self.unprompted = acts_unprompted(owned.cell)
        self._period = period
        self._queued = False
        clock = owned.cell.system.clock
        self._due = clock.monotonic() + delay
        self._timer = clock.call_later(delay, self._fire)
        owned.timers[self] = None

    def _fire(self) -> None:
        cell = self._owned.cell
        if not self._queued and not cell.closed:
            self._queued = True
            cell.accept(self._message)
        if self._period is not None:
            now = cell.system.clock.monotonic()
            self._due += self._period * max(1, 1 + (now - self._due) // self._period)
            self._timer = cell.system.clock.call_later(self._due - now, self._fire)

    def set_result(self, result: object, /) -> None:
        self._queued = False
        if self._period is None:
            self._owned.timers.pop(self, None)

    def set_exception(self, error: BaseException, /) -> None:
        self.set_result(None)

    def cancel(self) -> None:
        self._timer.cancel()
        self._owned.timers.pop(self, None)
        if self._queued:
            self._queued = False
            self._owned.cell.withdraw(self._message)


class Watch(InstanceReceipt):
    __slots__ = ("_owned", "_other", "_ended")

    def __init__(self, owned: Owned, other: "Ref[Any]", ended: Latch) -> None:
        self._owned = owned
        self._other = other
        self._ended = ended
        self.unprompted = acts_unprompted(owned.cell)
        owned.timers[self] = None
        owned.watched.add(ended)
        self._ended.then(self._notify)

    def _notify(self, error: MaybeError) -> None:
        self.cancel()
        self._owned.cell.accept(("on_exit", (self._other._exit(error),), None, self))

    def cancel(self) -> None:
        self._ended.forget(self._notify)
        self._owned.timers.pop(self, None)
        self._owned.watched.discard(self._ended)


class Background:
    """A `ctx.task`. `then` is the name of the message that takes its result."""

    def __init__(
        self, owned: Owned, main: Callable[[], Awaitable[object]], then: object = None
    ) -> None:
        cell = owned.cell
        self.then = None if then is None else checked_name(then, cell.receiver(), (None,), {})
        self._unprompted = then is not None and acts_unprompted(cell)
        self._result: Message | None = None
        self._owned = owned
        self._cancelled = False
        self.task = owned.cell.system.task(self._run(main), owned.variables())
        owned.tasks[self] = None
        self.task.add_done_callback(self._ended)

    def _ended(self, _: object) -> None:
        del self._owned.tasks[self]
        if self.then is not None and self._owned.ctx._live():
            self._owned.cell.poke()  # an entity that was kept for the result may rest

    async def _run(self, main: Callable[[], Awaitable[object]]) -> None:
        try:
            result = await enter(main, (), {})
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            if not (self._cancelled and isinstance(error, asyncio.CancelledError)):
                self._owned.crash(error, "task")
        else:
            if self.then is not None and not self._cancelled:
                self._tell(self.then, result)

    def _tell(self, name: str, result: object) -> None:
        cell, receipt = self._owned.cell, TaskResult()
        receipt.unprompted = self._unprompted
        args = (result,) if cell.system.baggage is None else cell.system.baggage.load((result,))
        message = (name, args, None, receipt)
        if self._owned.ctx._live():
            self._result = message
            cell.accept(message)
        else:
            self._owned.lose_result(message)

    def cancel(self) -> None:
        if not self._cancelled:
            self._cancelled = True
            self.task.cancel()
            if self._result is not None and self._owned.cell.withdraw(self._result):
                self._owned.cell.poke()


class _Entered:
    """One Task enters and leaves the manager, since anyio keys its scopes by Task."""

    def __init__(
        self, owned: Owned, manager: AbstractAsyncContextManager[_T], value: asyncio.Future[_T]
    ) -> None:
        self.leave = Latch()
        self.task = owned.cell.system.task(self._hold(owned, manager, value), owned.variables())

    async def _hold(
        self, owned: Owned, manager: AbstractAsyncContextManager[_T], value: asyncio.Future[_T]
    ) -> None:
        try:
            async with manager as entered:
                if value.cancelled():
                    return
                value.set_result(entered)
                await self.leave
                # A task group would wait for ever for tasks that were meant to last as long as
                # the actor did.
                cancel_task_group(entered)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            if not value.done():
                value.set_exception(error)
            elif not isinstance(error, asyncio.CancelledError):
                owned.crash(error, "enter")
        finally:
            if self in owned.entered:
                owned.entered.remove(self)


class LiveSubscription:
    """A `ctx.subscribe`. It lapses with the instance that made it.

    Until the next instance runs, or the actor ends, what it would have heard becomes dead letters.
    """

    def __init__(
        self,
        ctx: "Context[Any]",
        topic: Topic[Any],
        message: Any,
        key: str | None,
        where: Callable[[Any], bool] | None,
    ) -> None:
        check_topic(topic, "ctx.subscribe()")
        check_event_key(key, "ctx.subscribe()")
        if where is not None and (not callable(where) or inspect.iscoroutinefunction(where)):
            raise DefinitionError("`where` must be a plain function that is given the event.")
        self._name = message_name(message, ctx._cell.receiver())
        owner = f"The message {self._name}"
        self._types = topic._catalog.select(annotation_of(message, 1, owner), message, owner)
        checked_name(message, ctx._cell.receiver(), (None,), {})
        self._lapsed = False
        self._ctx, self._me, self._message, self._where = ctx, ctx.me, message, where
        self._owned = ctx._own()
        self.topic, self.key = topic, key
        self._audience = ctx.topic(topic)._audience()
        lapsed = ctx._cell.lapsed
        self._audience.add(self, lapsed.take_like(self) if lapsed else None)
        self._owned.subscriptions[self] = None

    @property
    def terms(self) -> Hashable:
        """What it shares with the subscription by which a later instance takes its place."""
        return self._audience, self._name, self.key

    @property
    def active(self) -> bool:
        return self in self._audience

    def lapse(self) -> None:
        del self._owned.subscriptions[self]
        self._lapsed = True
        self._ctx._cell.keep_lapsed().add(self)

    def cancel(self) -> None:
        self._owned.subscriptions.pop(self, None)
        (self._audience.retire if self._lapsed else self._audience.remove)(self)

    def wants(self, type: str) -> bool:
        return self._types is None or type in self._types

    def hear(self, payload: object) -> None:
        """No subscriber's trouble reaches the publisher: the event becomes its dead letter."""
        try:
            if self._where is not None and not enter(self._where, (payload,), {}):
                return
            if not self._lapsed:
                return self._me.tell(self._message, payload)
            reason = f"{self._ctx._cell.path} was stopping, or waiting to be restarted."
        except LET_THROUGH:
            raise
        except (ActorStopped, MailboxFull, EncodingError) as error:
            reason = safely(str, error)
        except BaseException as error:
            reason = f"Its `where` failed: {safely(repr, error)}"
        self.miss(payload, reason)

    def miss(self, payload: object, reason: str) -> None:
        cell = self._ctx._cell
        cell.system.events.dead_letter(cell.path, self._name, (payload,), None, reason)


class Lapsed:
    """A cell's subscriptions that wait for a successor. One actor may have thousands."""

    def __init__(self) -> None:
        self._by_terms: dict[Hashable, deque[LiveSubscription]] = {}

    def add(self, subscription: LiveSubscription) -> None:
        self._by_terms.setdefault(subscription.terms, deque()).append(subscription)

    def take_like(self, successor: LiveSubscription) -> LiveSubscription | None:
        alike = self._by_terms.get(successor.terms)
        while alike:
            if (earlier := alike.popleft()).active:
                return earlier
        return None

    def cancel(self) -> None:
        for alike in self._by_terms.values():
            for subscription in alike:
                subscription.cancel()
