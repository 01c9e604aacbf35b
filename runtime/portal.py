"""Calling a runtime from threads and sync code."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, overload

from regrow.actors.compat import running_loop
from regrow.actors.errors import ActorStopped
from regrow.actors.ref import Handler, Ref
from regrow.actors.replies import Reply
from regrow.actors.system import System
from regrow.runtime.watchdog.hosts import UNPATCHED, green_threads
from regrow.storage.errors import DefinitionError

if TYPE_CHECKING:
    from regrow.runtime.runtime import Runtime

_A = TypeVar("_A")
_P = ParamSpec("_P")
_R = TypeVar("_R")
_LOOK_EVERY = 0.2


class Portal:
    """Lets Django, Flask, a script or any thread use a runtime. All but `acall` block until done.

    For a runtime that is open on some event loop, just call it from another thread. In a program
    with no event loop, `with runtime.portal() as portal:` opens the runtime on a thread of its own.
    """

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        assembly = self._runtime._assembly
        if assembly is None or assembly.system.closed:
            if library := green_threads():
                raise DefinitionError(
                    f"A portal needs real threads, and {library} has patched them. {UNPATCHED}"
                    " Or use a worker with threads, such as gunicorn's gthread."
                )
            from anyio.from_thread import start_blocking_portal

            options = {"use_uvloop": find_spec("uvloop") is not None}
            with ExitStack() as stack:
                portal = stack.enter_context(start_blocking_portal("asyncio", options))
                stack.enter_context(portal.wrap_async_context_manager(self._runtime))
                self._opened = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._opened.close()

    def call(
        self, function: Callable[_P, Awaitable[_R]], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _R:
        """Await any async call on the runtime's loop: `portal.call(run.start, order)`."""
        system = self._system()
        if running_loop() is system.loop:
            raise DefinitionError(
                "A portal would block the runtime's own event loop here. Await the call instead."
            )
        with self._submitted(system, partial(function, *args, **kwargs)) as future:
            while not wait([future], _LOOK_EVERY).done and not system.loop.is_closed():
                pass
        return future.result()

    async def acall(
        self, function: Callable[_P, Awaitable[_R]], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _R:
        """As `call`, from any event loop, which it does not block. A cancel reaches the call."""
        system = self._system()
        if running_loop() is system.loop:
            return await function(*args, **kwargs)
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the caller's loop has been closed
                loop.call_soon_threadsafe(ended.set)

        with self._submitted(system, partial(function, *args, **kwargs)) as future:
            future.add_done_callback(wake)
            while not future.done() and not system.loop.is_closed():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_EVERY):
                        await ended.wait()
        return future.result()

    def _system(self) -> System:
        system = self._runtime._open_system()
        system.check_process("The runtime")
        return system

    @contextmanager
    def _submitted(
        self, system: System, function: Callable[[], Awaitable[_R]]
    ) -> Iterator[Future[_R]]:
        """The block waits until the call has ended, or the runtime's loop has been closed.

        A loop that closes drops the calls that it has not got to, and tells nobody.
        """

        async def call() -> _R:
            if (task := asyncio.current_task()) is not None and not system.closed:
                system.adopt(task)  # so that closing the runtime cannot leave the caller waiting
            return await function()

        future = asyncio.run_coroutine_threadsafe(work := call(), system.loop)
        try:
            yield future
            if future.cancelled():
                self._runtime._open_system()
            if not future.done():
                if inspect.getcoroutinestate(work) == inspect.CORO_CREATED:
                    work.close()
                raise ActorStopped("This runtime's event loop has been closed.")
        except BaseException:
            future.cancel()
            raise

    @overload
    def ask(
        self,
        ref: Ref[_A],
        message: Handler[_A, _P, Reply[_R]],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _R: ...
    @overload
    def ask(
        self,
        ref: Ref[_A],
        message: Handler[_A, _P, Reply[_R] | _R],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _R: ...
    def ask(
        self, ref: Ref[_A], message: Handler[_A, _P, Any], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Any:
        """As `ref.ask`."""
        return self.call(partial(ref.ask, message), *args, **kwargs)

    def send(
        self, ref: Ref[_A], message: Handler[_A, _P, object], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """As `ref.send`."""
        self.call(partial(ref.send, message), *args, **kwargs)
