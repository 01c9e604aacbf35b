"""The private event loop on which a workflow's body runs.

A body has to do the same thing each time it is given the same outcomes in the same order. On the
host's loop its tasks would interleave with timers and sockets. Here there is only a ready queue,
which is run until it is empty, so `gather`, `TaskGroup` and locks work and nothing else can.
"""

import asyncio
import functools
import os
import sys
from asyncio import events, tasks
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from types import FrameType
from typing import Any, NoReturn

from regrow.storage.errors import DefinitionError

_LIBRARIES = ("regrow.", "asyncio.", "anyio.", "contextlib.")
_USE_A_STEP = "Move it into a step: a body only decides, and steps do the I/O."
_DROP_ROUNDS = 20
_ONE_CURRENT_TASK = sys.version_info >= (3, 14)  # for a thread, and not one for each of its loops


@functools.lru_cache(maxsize=1024)
def _is_users(module: str | None) -> bool:
    return not f"{module}.".startswith(_LIBRARIES) or f"{module}.".startswith("regrow.cli.")


def user_site(frame: FrameType | None) -> str | None:
    """`file:line` of the nearest frame of the body's own code, from `frame` outwards."""
    while frame is not None and frame.f_code is not _RUN:
        if _is_users(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def suspended_at(task: "asyncio.Task[Any]") -> str | None:
    """`file:line` of the innermost `await` of the user's at which `task` stands."""
    site = None
    awaited: object = task.get_coro()
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        if _is_users(frame.f_globals.get("__name__")):
            site = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        awaited = getattr(awaited, "cr_await", None)
    return site


def short_site(site: str | None) -> str:
    return os.path.basename(site) if site else "an unknown line"


class Deferred(asyncio.Future[Any]):
    """A future that a task cannot cancel by itself, but can ask to have cancelled."""

    cancelled_by: "BodyTask | None" = None


class BodyTask(asyncio.Task[Any]):
    """Remembers who passed a cancel down to whom, so that it can be made again."""

    cancelled_by: "BodyTask | None" = None

    def cancel(self, msg: object = None) -> bool:
        awaited = self._fut_waiter  # type: ignore[attr-defined]
        if isinstance(awaited, BodyTask | Deferred):
            awaited.cancelled_by = self
        return super().cancel(msg)

    def cancel_again(self) -> None:
        """Renew a cancel that was held back so that a finished call could deliver its result."""
        if not self.done():
            if self.cancelling():  # a task group may have taken its cancel back since
                self.cancel()
                self.uncancel()
        elif self.cancelled_by is not None and not self.cancelled():
            self.get_loop().call_soon(self.cancelled_by.cancel_again)


class BodyLoop(asyncio.AbstractEventLoop):
    def __init__(self, report: Callable[[BaseException], None]) -> None:
        self.tasks: dict[BodyTask, None] = {}
        self.misuse: DefinitionError | None = None
        self._ready: deque[tuple[Callable[..., object], tuple[Any, ...], Context]] = deque()
        self._report = report
        self._running = False
        self._closed = False

    def run(self, first: Callable[..., object], *args: object) -> None:
        """Call `first`, then run until the body is at rest."""
        host = events._get_running_loop()
        carrier = asyncio.current_task(host) if _ONE_CURRENT_TASK and host is not None else None
        if host is not None and carrier is not None:
            tasks._leave_task(host, carrier)
        hooks = sys.get_asyncgen_hooks()
        # The host's hooks would run a forgotten generator's `finally` outside the journal.
        sys.set_asyncgen_hooks(None, _forget)
        events._set_running_loop(self)
        self._running = True
        try:
            first(*args)
            ready = self._ready
            while ready:
                callback, arguments, context = ready.popleft()
                try:
                    context.run(callback, *arguments)
                except (Exception, SystemExit) as error:
                    self._report(error)
        finally:
            self._running = False
            events._set_running_loop(host)
            sys.set_asyncgen_hooks(*hooks)
            if host is not None and carrier is not None:
                tasks._enter_task(host, carrier)

    def cancel_tasks(self, again: bool = False) -> None:
        for task in list(self.tasks):
            if again or not task.cancelling():
                task.cancel()

    def close(self) -> None:
        """Unwind whatever still waits. The caller has made sure that it can start nothing."""
        for _ in range(_DROP_ROUNDS):
            if not self.tasks:
                break
            self.run(self.cancel_tasks, True)
        for task in self.tasks:
            task._log_destroy_pending = False  # type: ignore[attr-defined]
        self.tasks.clear()
        self._closed = True

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> None:
        if not self._running and not self._closed and self.misuse is None:
            self.misuse = DefinitionError(
                "A workflow's body awaits a lock, event or queue that code outside the run has "
                "touched, which a replay could not repeat. Wait with flow.wait(signal) instead."
            )
        self._ready.append((callback, args, copy_context() if context is None else context))

    def create_future(self) -> "asyncio.Future[Any]":
        return asyncio.Future(loop=self)

    def create_task(  # type: ignore[override]
        self,
        coro: Coroutine[Any, Any, Any],
        *,
        name: str | None = None,
        context: Context | None = None,
        **_options: object,
    ) -> BodyTask:
        task = BodyTask(coro, loop=self, name=name or "body", context=context)
        self.tasks[task] = None
        task.add_done_callback(self._task_done)
        return task

    def _task_done(self, task: Any) -> None:
        self.tasks.pop(task, None)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if isinstance(error := context.get("exception"), BaseException):
            self._report(error)

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return self._running

    def is_closed(self) -> bool:
        return self._closed

    def get_task_factory(self) -> None:
        return None

    def refuse(self, what: str, advice: str) -> NoReturn:
        """Raise an error that leaves the run stuck, even if the body catches it."""
        site = user_site(sys._getframe(1)) or "an unknown line"
        error = DefinitionError(f"A workflow's body {what} at {site}. {advice}")
        self.misuse = self.misuse or error
        raise error

    def _refuse_timer(self, *_args: object, **_options: object) -> NoReturn:
        self.refuse(
            "uses asyncio.sleep, asyncio.timeout or the event loop's clock",
            "A restart would lose it: use flow.sleep(...), flow.wait(..., timeout=...), "
            "flow.race(..., flow.sleep(...)) or flow.now().",
        )

    def _refuse_io(self, *_args: object, **_options: object) -> NoReturn:
        self.refuse("awaits I/O, a thread or a process", _USE_A_STEP)

    time = call_later = call_at = _refuse_timer
    call_soon_threadsafe = run_in_executor = getaddrinfo = getnameinfo = _refuse_io
    create_connection = create_server = create_datagram_endpoint = _refuse_io
    create_unix_connection = create_unix_server = connect_accepted_socket = _refuse_io
    connect_read_pipe = connect_write_pipe = subprocess_exec = subprocess_shell = _refuse_io
    add_reader = add_writer = add_signal_handler = sendfile = start_tls = _refuse_io
    sock_recv = sock_recv_into = sock_recvfrom = sock_recvfrom_into = _refuse_io
    sock_sendall = sock_sendto = sock_sendfile = sock_connect = sock_accept = _refuse_io

    async def shutdown_asyncgens(self) -> None:
        self._refuse_io()


def _forget(_generator: object) -> None:
    pass


_RUN = BodyLoop.run.__code__
