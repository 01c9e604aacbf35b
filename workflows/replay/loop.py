"""The private event loop on which a workflow's body runs.

A body has to do the same thing each time it is given the same outcomes in the same order. On the
host's loop its tasks would interleave with timers and sockets. Here there is only a ready queue,
which is run until it is empty, so `gather`, `TaskGroup` and locks work and no I/O can. Its timers
are recorded calls, and its clock moves only with an outcome.
"""

import asyncio
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextvars import Context, copy_context
from sys import get_asyncgen_hooks, set_asyncgen_hooks
from types import MethodType
from typing import Any, NamedTuple, NoReturn, Protocol

from msgspec import Struct

from regrow.actors.compat import (
    enter_task,
    forget_task,
    is_delivery,
    is_sleep,
    leave_task,
    running_loop,
    set_running_loop,
    starts_a_thread,
    submits_to_a_thread,
)
from regrow.actors.errors import BudgetExceeded
from regrow.actors.interrupt import Interrupt, enter
from regrow.actors.policies import Budget, Limits
from regrow.storage.errors import DefinitionError
from regrow.workflows.replay.branches import LOW, branch_of
from regrow.workflows.replay.sites import (
    awaiting,
    outermost,
    own_site,
    runs_bodies,
    shown_site,
    suspended_at,
)
from regrow.workflows.replay.tasks import BodyFuture, BodyTask

BLOCK = Limits.of(Budget()).block or 0.0  # that of a run's actor

_USE_A_STEP = "Move it into a step: a body only decides, and steps do the I/O."
_DROP_ROUNDS = 20
_AFTER_OVERRUN = 0.2  # seconds for the `finally` blocks of a body that has spent its budget
_CALLBACKS_A_LOOK = 256  # at the clock
# How often a cancel scope may wake one task between two outcomes. An `asyncio.TaskGroup` in one is
# woken again and again until its tasks end, and those may need the next outcome for that.
_SCOPE_WAKES = 100
_WRAP_FUTURE = asyncio.wrap_future.__code__
_ONE_CURRENT_TASK = sys.version_info >= (3, 14)  # for a thread, and not one for each of its loops


class TimerHandle(Protocol):
    def cancel(self) -> object: ...


class TimerOwner(Protocol):
    """Records a loop's timers, and fires them."""

    def set_sleep(
        self, delay: float, sleeper: "asyncio.Future[Any]", result: object
    ) -> TimerHandle: ...

    def set_timeout(
        self, when: float, callback: Callable[..., object], args: tuple[Any, ...], context: Context
    ) -> TimerHandle: ...


class _Handle(Struct, eq=False):
    callback: Callable[..., object]
    args: tuple[Any, ...]
    context: Context
    rank: int
    polls: bool = False  # it looks for a change, and comes back until it has one
    due: float = 0.0  # of a timer that needs no record, as it fires at once or never

    def when(self) -> float:
        return self.due

    def cancel(self) -> None:
        self.callback, self.args = _forget, (None,)

    def cancelled(self) -> bool:
        return self.callback is _forget


class Stretch(NamedTuple):
    """One `BodyLoop.run` that no actor's budget covers, and the seconds that it may take."""

    loop: "BodyLoop"
    seconds: float


stretches: dict[int, Stretch] = {}  # by thread, for the one that watches them


class BodyLoop(asyncio.AbstractEventLoop):
    """`seed` sets its hashes apart from those of other loops, since asyncio keeps all in a set."""

    def __init__(
        self,
        report: Callable[[BaseException], None],
        timers: TimerOwner,
        seed: int,
        now: float,
        in_actor: bool = True,
    ) -> None:
        self.now = now  # its owner moves it on with each outcome
        self.time_was_read = False
        self._timers = timers
        self.tasks: dict[BodyTask, None] = {}
        self.misuse: DefinitionError | None = None
        self.overrun: BudgetExceeded | None = None  # with one, it runs no more callbacks
        self.stopping = False  # the run is cancelled, and that waits for shielded scopes
        self._ready: deque[_Handle] = deque()
        self._report = report
        self._hash = self._first_hash = seed << 20
        self._in_actor = in_actor
        self._seconds = BLOCK
        self._wakes: dict[tuple[BodyTask, object], int] = {}  # by task and a scope's message
        self._polls: set[object] = set()  # keeps scopes alive, since a message has only their id
        self._rank = 0
        self._running = False
        self._closed = False

    @runs_bodies
    def run(self, first: Callable[..., object], args: tuple[object, ...] = ()) -> None:
        """Call `first`, then run until the body is at rest or has spent its budget."""
        host = running_loop()
        carrier = None
        if _ONE_CURRENT_TASK and host is not None and (carrier := asyncio.current_task(host)):
            leave_task(host, carrier)
        # The collector cannot see into that named tuple, and a traceback may keep this frame.
        first_iteration, finalizer = get_asyncgen_hooks()
        # The host's hooks would run a forgotten generator's `finally` outside the journal.
        set_asyncgen_hooks(None, _forget)
        set_running_loop(self)
        self._running = True
        if not self._in_actor:
            stretches[threading.get_ident()] = Stretch(self, self._seconds)
        try:
            first(*args)
            self._run_callbacks()
        finally:
            if not self._in_actor:
                stretches.pop(threading.get_ident(), None)
            self._running = False
            if self._wakes or self._polls:
                self._wakes.clear()
                self._polls.clear()
            set_running_loop(host)
            set_asyncgen_hooks(first_iteration, finalizer)
            if carrier is not None and host is not None:
                enter_task(host, carrier)

    def _run_callbacks(self) -> None:
        ready, left, began = self._ready, _CALLBACKS_A_LOOK, None
        idle = 0  # polls at the end of the queue that have seen all there is; they wait there
        while (queued := len(ready)) > idle and self.overrun is None:
            handle = ready.popleft()
            try:
                handle.context.run(enter, handle.callback, handle.args, None)
            except BaseException as error:
                self._failed(error)
            if not ready:
                return
            idle = idle + 1 if handle.polls and len(ready) == queued and ready[-1].polls else 0
            # A spin may pass through no code that can be interrupted, so it is timed here too.
            if not (left := left - 1):
                left = _CALLBACKS_A_LOOK
                if began is None:
                    began = time.thread_time()
                elif time.thread_time() - began > self._seconds:
                    self.overran()

    def _failed(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            raise error
        if isinstance(error, Interrupt):
            self.overran()
        else:
            self._report(error)

    def overran(self) -> BudgetExceeded:
        """It has spent its budget."""
        self.overrun = overrun = self.overrun or BudgetExceeded(
            f"A workflow's body held the event loop past its block budget of {BLOCK:g} s. Wait "
            "with flow.sleep or flow.wait instead of in a loop, and move long work into a step.",
            "block",
        )
        return overrun

    def cancel_tasks(self, again: bool = False) -> None:
        self.stopping &= not again
        for task in list(self.tasks):
            if again or not task.cancelling():
                task.cancel()

    def unwind(self) -> list[BaseException]:
        """Unwind whatever still waits, and return what that raised, an overrun included.

        The caller has made sure that it can start nothing.
        """
        errors: list[BaseException] = []
        if self.tasks:
            self._report = errors.append
            self._cancel_all(errors)
        self._report, self._timers = _forget, _NO_TIMERS  # so that neither waits for the collector
        self._ready.clear()
        self._closed = True
        return errors

    def _cancel_all(self, errors: list[BaseException]) -> None:
        waiting, spent = [task for task in self.tasks if not task.done()], self.overrun is not None
        # This may be in any actor's turn, which must not be blamed for it, so it gets only half.
        self._in_actor, self._seconds = False, _AFTER_OVERRUN if spent else BLOCK / 2
        self.overrun = None
        for _ in range(_DROP_ROUNDS):
            if self.tasks and self.overrun is None:
                self.run(self.cancel_tasks, (True,))
        if self.tasks:
            self._seconds = _AFTER_OVERRUN
            self.run(self._close_coroutines)
        ended = (task.exception() for task in waiting if task.done() and not task.cancelled())
        errors += (error for error in ended if error is not None)
        if self.overrun is not None and not spent:
            errors.append(self.overrun)

    def _close_coroutines(self) -> None:
        """Or the collector would, at any moment and under no budget."""
        self._report = _forget  # outside their tasks, most clean-up fails
        for task in list(self.tasks):
            forget_task(task)
            if (coroutine := task.get_coro()) is not None:
                try:
                    task.variables.run(enter, coroutine.close, (), None)
                except BaseException as error:
                    self._failed(error)
        self.tasks.clear()
        self._ready.clear()

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> _Handle:
        if callback is _task_done:  # it runs none of the user's code, so it need not take a turn
            self.tasks.pop(args[0], None)
            return _NOTHING
        if not self._running and not self._closed and self.misuse is None:
            self.misuse = DefinitionError(
                "A workflow's body awaits a lock, event or queue that code outside the run has "
                "touched, which a replay could not repeat. Wait with flow.wait(signal) instead."
            )
        ready, rank = self._ready, self._rank
        handle = _Handle(callback, args, copy_context() if context is None else context, rank)
        if type(callback) is MethodType and is_delivery(callback):
            handle.polls = True
            self._polls.add(callback)
        if rank:
            at = len(ready)
            while at and ready[at - 1].rank > rank:
                at -= 1
            ready.insert(at, handle)
        else:
            ready.append(handle)
        return handle

    def time(self) -> float:
        if starts_a_thread(sys._getframe(1)):
            self._refuse_thread()
        self.time_was_read = True
        return self.now

    def call_later(  # type: ignore[override]
        self,
        delay: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> TimerHandle:
        if is_sleep(callback) and math.isfinite(delay):
            return self._timers.set_sleep(float(delay), *args)
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self,
        when: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> TimerHandle:
        if math.isnan(when):
            raise ValueError("The time of a sleep or a timeout is NaN. Give a number of seconds.")
        context = copy_context() if context is None else context
        if when == math.inf:
            return _Handle(callback, args, context, 0, due=when)
        if when > self.now:
            return self._timers.set_timeout(when, callback, args, context)
        handle = self.call_soon(callback, *args, context=context)
        handle.due = when
        return handle

    def poll(self, callback: Callable[[], object]) -> None:
        """Call it soon. It may ask for that again and again, and the body still comes to rest."""
        self.call_soon(callback).polls = True

    def wake_for_scope(self, task: BodyTask, scope: object, cancel: Callable[[], object]) -> bool:
        """Call `cancel`, unless that has woken `task` too often.

        anyio cancels in the order of memory addresses, so the tasks are woken in their own.
        """
        wakes = self._wakes.get((task, scope), 0)
        if wakes >= _SCOPE_WAKES:
            return False
        queued, outer = len(self._ready), self._rank
        self._rank = outer or hash(task)
        try:
            cancel()
        finally:
            self._rank = outer
        if len(self._ready) > queued:
            self._wakes[task, scope] = wakes + 1
        return True

    @property
    def made(self) -> int:
        """How many tasks and futures the body has made, which says how much work a replay is."""
        return self._hash - self._first_hash

    def next_hash(self) -> int:
        self._hash += 1
        return self._hash

    def branch(self) -> int | None:
        """What tells the current task from its siblings. The body's main task has none."""
        task = asyncio.current_task(self)
        if not isinstance(task, BodyTask):
            return None
        if not (task.has_branch or task.is_one_call) and (frame := outermost(sys._getframe(1))):
            task.branch, task.has_branch = branch_of(frame, task.branch), True
        return task.branch

    def branches(self) -> set[int]:
        """Those of all its tasks, which need not have made a call yet, and their high halves."""
        for task in self.tasks:
            if not task.has_branch and task.likely_branch is None:
                task.likely_branch = next((branch_of(f, task.branch) for f in awaiting(task)), 0)
        found = {task.branch if task.has_branch else task.likely_branch for task in self.tasks}
        return {each for branch in found if branch for each in (branch, branch & ~LOW)}

    def create_future(self) -> "asyncio.Future[Any]":
        if sys._getframe(1).f_code is _WRAP_FUTURE:
            self._refuse_thread()
        return BodyFuture(self)

    def run_in_executor(
        self, executor: Executor | None, function: Callable[..., object], *args: object
    ) -> "asyncio.Future[Any]":
        """A library's way to a thread is open only with an executor that calls at once instead."""
        if executor is None or not _calls_at_once(executor):
            self._refuse_thread()
        ended, future = executor.submit(function, *args), BodyFuture(self)
        if (error := ended.exception(0)) is None:
            future.set_result(ended.result())
        else:
            future.set_exception(error)
        return future

    def create_task(  # type: ignore[override]
        self,
        coro: Coroutine[Any, Any, Any],
        *,
        name: str | None = None,
        context: Context | None = None,
        **_options: object,
    ) -> BodyTask:
        task = BodyTask(coro, self, name or "body", context)
        if self.tasks and not task.is_one_call:
            task.origin = own_site(sys._getframe(1))
        self.tasks[task] = None
        task.add_done_callback(_task_done, context=task.variables)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if isinstance(error := context.get("exception"), BaseException):
            self._report(error)

    def get_debug(self) -> bool:
        """Each new future asks, and that is all that anyio's pool of threads asks of the loop."""
        if submits_to_a_thread(sys._getframe(1)):
            self._refuse_thread()
        return False

    def is_running(self) -> bool:
        return self._running

    def is_closed(self) -> bool:
        return self._closed

    def get_task_factory(self) -> None:
        return None

    def refuse(self, what: str, advice: str) -> NoReturn:
        """Raise an error that leaves the run stuck, even if the body catches it."""
        # The stack of a thread that reports back has nothing of the body.
        site = shown_site(sys._getframe(1)) if running_loop() is self else None
        site = site or self._waiting_lines() or "an unknown line"
        error = DefinitionError(f"A workflow's body {what} at {site}. {advice}")
        self.misuse = self.misuse or error
        raise error

    def _waiting_lines(self) -> str:
        """For a thread, or a library's own task, such as the one in which anyio connects."""
        return " or ".join(dict.fromkeys(filter(None, map(suspended_at, list(self.tasks)))))

    def _refuse_thread(self, *_args: object, **_options: object) -> NoReturn:
        self.refuse("awaits a thread", "Move it into a step: a `def` step runs in a thread.")

    def _refuse_process(self, *_args: object, **_options: object) -> NoReturn:
        self.refuse("awaits a process", _USE_A_STEP)

    def _refuse_io(self, *_args: object, **_options: object) -> NoReturn:
        self.refuse("awaits I/O", _USE_A_STEP)

    call_soon_threadsafe = _refuse_thread
    subprocess_exec = subprocess_shell = _refuse_process
    getaddrinfo = getnameinfo = _refuse_io
    create_connection = create_server = create_datagram_endpoint = _refuse_io
    create_unix_connection = create_unix_server = connect_accepted_socket = _refuse_io
    connect_read_pipe = connect_write_pipe = _refuse_io
    add_reader = add_writer = add_signal_handler = sendfile = start_tls = _refuse_io
    sock_recv = sock_recv_into = sock_recvfrom = sock_recvfrom_into = _refuse_io
    sock_sendall = sock_sendto = sock_sendfile = sock_connect = sock_accept = _refuse_io

    async def shutdown_asyncgens(self) -> None:
        self._refuse_io()


def _calls_at_once(executor: Executor) -> bool:
    if type(executor).__module__.startswith("concurrent."):  # trying a pool would start it
        return False
    probe = executor.submit(threading.get_ident)
    return probe.done() and probe.result() == threading.get_ident()


def _forget(_unwanted: object) -> None:
    pass


def _task_done(_task: object) -> None:
    """Only a sign to `BodyLoop.call_soon`."""


class _NoTimers:
    """Those of a closed loop, which never fire."""

    def set_sleep(self, *_: object) -> TimerHandle:
        return _NOTHING

    set_timeout = set_sleep


_NOTHING = _Handle(_forget, (None,), Context(), 0)
_NO_TIMERS: Any = _NoTimers()
