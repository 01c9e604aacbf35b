"""An event loop whose clock jumps to the next timer whenever everything waits."""

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from typing import Any, NoReturn

from regrow.storage.errors import DefinitionError

# Work is free at first, so that a test reads exact times. Code that never rests must still let
# timers come due, so past this much work without a pause, work takes virtual time.
FREE_WORK_SECONDS = 0.1
PASS_SECONDS = 50e-6
READING_SECONDS = 10e-6  # the scheduler reads `ticks` about once a message


class Life:
    """One process from its start to its crash. Whatever it schedules carries it along."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.over = False
        self.on_crash: list[Callable[[], object]] = []


life: ContextVar[Life | None] = ContextVar("regrow.life", default=None)


class Stalled(BaseException):
    """Nothing is ready and no timer is set."""


class NumberedTask(asyncio.Task[Any]):
    """Task groups keep their Tasks in sets, whose order must not depend on memory addresses."""

    def __init__(self, coro: Coroutine[Any, Any, Any], number: int, **options: Any) -> None:
        self.number = number
        self.owner = (options.get("context") or copy_context()).get(life)
        super().__init__(coro, **options)

    def __hash__(self) -> int:
        return self.number


class VirtualLoop(asyncio.BaseEventLoop):
    regrow_environment: object
    _ready: deque[asyncio.Handle]
    _stopping: bool

    def __init__(self) -> None:
        super().__init__()
        self.set_debug(False)
        self.remains: list[object] = []  # of the dead: collecting them would run their `finally`
        self._on_idle: list[asyncio.Future[None]] = []
        self.ended = False  # it still takes callbacks, and will run none
        self._now = 0.0
        self._worked = self._charged = 0.0
        self._numbers = itertools.count(1)
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._cancelled_timers = 0
        self._idle_sleeps: dict[asyncio.Future[None], tuple[float, float]] = {}  # due, length

    def time(self) -> float:
        return self._now

    def ticks(self) -> float:
        """Work done so far. Reading it is work, or a busy actor's slice would never end."""
        self._worked += READING_SECONDS
        return self._worked

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        self._check_closed()  # type: ignore[attr-defined]
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        if when != float("inf"):
            heapq.heappush(self._timers, (when, next(self._numbers), timer))
        return timer

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        self._cancelled_timers += 1
        if self._cancelled_timers > 1_000 + len(self._timers) // 2:
            self._timers[:] = [each for each in self._timers if not each[2].cancelled()]
            heapq.heapify(self._timers)
            self._cancelled_timers = 0

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if self.get_task_factory() is not None:
            return super().create_task(coro, **options)
        self._check_closed()  # type: ignore[attr-defined]
        if options.get("eager_start") is None:
            options.pop("eager_start", None)
        return NumberedTask(coro, next(self._numbers), loop=self, **options)

    async def at_rest(self) -> None:
        """Wait until everything else waits, or has been busy for a long stretch."""
        self._on_idle.append(rested := self.create_future())
        await asyncio.wait([rested], timeout=PASS_SECONDS)

    async def sleep_idle(self, delay: float) -> None:
        """A sleep that ends only as the clock passes it on the way to another timer.

        Of all the rounds that a long jump would pass, it wakes for the last alone.
        """
        woken = self.create_future()
        self._idle_sleeps[woken] = self._now + delay, delay
        try:
            await woken
        finally:
            self._idle_sleeps.pop(woken, None)

    def _jump(self, until: float) -> None:
        due = {
            woken: max(at, until - delay)
            for woken, (at, delay) in self._idle_sleeps.items()
            if at < until and not woken.done()
        }
        self._now = max(self._now, min(due.values(), default=until))
        for woken, at in due.items():
            if at <= self._now:
                del self._idle_sleeps[woken]
                woken.set_result(None)

    def living_tasks(self) -> list[NumberedTask]:
        """The unfinished Tasks of all but crashed processes, oldest first."""
        tasks = [task for task in asyncio.all_tasks(self) if isinstance(task, NumberedTask)]
        return sorted((task for task in tasks if not (task.owner and task.owner.over)), key=hash)

    def run_in_executor(  # type: ignore[override]
        self, executor: object, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def _refuse_io(self, *args: object, **kwargs: object) -> NoReturn:
        raise DefinitionError(
            "A simulation has no sockets, pipes, subprocesses or signals. Put a fake in place of"
            " the code that needs one, or test it on a real event loop."
        )

    getaddrinfo = create_connection = create_server = create_datagram_endpoint = _refuse_io
    create_unix_connection = create_unix_server = sock_connect = _refuse_io
    subprocess_exec = subprocess_shell = add_reader = add_writer = add_signal_handler = _refuse_io

    def _write_to_self(self) -> None:
        """It never sleeps, so nothing has to wake it."""

    def _run_once(self) -> None:
        ready, timers = self._ready, self._timers
        self._worked += PASS_SECONDS
        if not ready and not self._stopping:
            self._rest()
        elif (due := self._worked - self._charged - FREE_WORK_SECONDS) > 0:
            self._charged += due
            self._now += due
        while timers and timers[0][0] <= self._now:
            ready.append(heapq.heappop(timers)[2])
        for _ in range(len(ready)):
            handle = ready.popleft()
            if self._is_live(handle):
                handle._run()

    def _rest(self) -> None:
        self._charged = self._worked
        timers = self._timers
        while timers and not self._is_live(timers[0][2]):
            heapq.heappop(timers)
        if self._on_idle and not (timers and timers[0][0] <= self._now):
            waiters, self._on_idle = self._on_idle, []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
        elif timers:
            self._jump(timers[0][0])
        else:
            raise Stalled

    def _is_live(self, handle: asyncio.Handle) -> bool:
        if handle._cancelled:
            return False
        context: Context = handle._context  # type: ignore[attr-defined]
        owner = context.get(life)
        if owner is not None and owner.over:
            self.remains.append(handle)
            return False
        return True

    def is_closed(self) -> bool:
        return self.ended or super().is_closed()

    def close(self) -> None:
        super().close()
        self._timers.clear()
        self.remains.clear()
