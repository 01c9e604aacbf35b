"""A pool of daemon threads for plain `def` steps and Wasm instances."""

import asyncio
import contextvars
import inspect
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from regrow.actors.errors import BudgetPart, ResourceExhausted
from regrow.actors.interrupt import GRACE, Interrupt, enter
from regrow.runtime.fuel import Fuel
from regrow.runtime.isolation.waiting import settle_from_thread, supervise, wait
from regrow.runtime.watchdog.clocks import thread_cpu_clock
from regrow.runtime.watchdog.debuggers import debugging
from regrow.runtime.watchdog.safety import exceeded, place_of
from regrow.runtime.watchdog.trap import Trap, debugged_since, enrol, top_frame
from regrow.workflows.execution.isolation import Job

SIZE = 64
MOST_ABANDONED = 1000
_GRACE = 0.25  # seconds for an interrupted thread to unwind before its slot goes to another
_REPEAT = 0.01

_log = logging.getLogger("regrow")


class _Attempt:
    """One job, as its thread and the event loop share it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.context = contextvars.copy_context()
        self.value: object = None
        self.error: BaseException | None = None
        self.stopped = False
        self.finished = False
        self.cpu_before: float | None = None
        self.cpu: float | None = None
        self.trap: Trap | None = None
        self.fuel: Fuel | None = None
        self.sandbox: Any = None
        if job.isolation == "wasm":
            self.sandbox = job.function.__regrow_wasm__.sandbox(job.limits, job.usage)  # type: ignore[attr-defined]
        elif job.limits.fuel is not None:
            self.fuel = Fuel(job.limits.fuel)

    def run(self, cpu_clock: Callable[[], float]) -> None:
        self.cpu_before = before = cpu_clock()
        try:
            if not self.stopped:
                self.value = self.context.run(self._call)
        except BaseException as error:
            self.error = error
        self.finished = True
        self.cpu = cpu_clock() - before
        if self.trap is not None:
            self.trap.disarm()

    def _call(self) -> object:
        job = self.job
        if self.sandbox is not None:
            return self.sandbox.call(job.args, job.kwargs)
        with self.fuel or nullcontext():
            value = enter(job.function, job.args, job.kwargs)
            return asyncio.run(value) if inspect.iscoroutine(value) else value

    def interrupt(self, thread: int) -> None:
        self.stopped = True
        if self.sandbox is not None:
            self.sandbox.stop()
            return
        if self.trap is None:
            self.trap = Trap(thread, self._claim)
        if self.finished:
            self.trap.disarm()
        else:
            self.trap.arm()

    def _claim(self) -> Interrupt | None:
        return None if self.finished else Interrupt(f"step {self.job.step!r} was stopped")


class _Thread:
    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[_Attempt | None] = queue.SimpleQueue()
        self.cpu_clock = time.process_time
        self.thread = threading.Thread(target=self._serve, name="regrow-step", daemon=True)
        self.thread.start()
        self.ident = self.thread.ident or 0

    def _serve(self) -> None:
        enrol()
        self.cpu_clock = thread_cpu_clock()
        while attempt := self.inbox.get():
            attempt.run(self.cpu_clock)
            settle_from_thread(attempt.done, None)
            del attempt

    def cpu_of(self, attempt: _Attempt) -> float:
        if attempt.cpu is not None:
            return attempt.cpu
        return 0.0 if attempt.cpu_before is None else self.cpu_clock() - attempt.cpu_before


class Threads:
    """At most `size` jobs run at once. A thread that will not stop no longer counts as one."""

    def __init__(self, size: int = SIZE) -> None:
        self._slots = asyncio.Semaphore(size)
        self._idle: list[_Thread] = []
        self._busy: dict[_Attempt, _Thread] = {}
        self._abandoned: dict[_Attempt, _Thread] = {}
        self._closed = False

    async def run(self, job: Job) -> object:
        async with self._slots:
            if len(self._abandoned) >= MOST_ABANDONED:
                raise ResourceExhausted(
                    f"Step {job.step!r} cannot start: {MOST_ABANDONED:,} abandoned threads are"
                    " blocked. Give blocking calls a timeout, or use isolation='process'."
                )
            attempt = _Attempt(job)
            thread = self._idle.pop() if self._idle else _Thread()
            self._busy[attempt] = thread
            began = time.monotonic()
            thread.inbox.put(attempt)
            try:
                limit = await self._watch(attempt, thread)
            finally:
                try:
                    await self._stop(attempt, thread)
                finally:
                    job.usage.wall = time.monotonic() - began
                    job.usage.cpu = thread.cpu_of(attempt)
                    if attempt.fuel is not None:
                        job.usage.fuel = attempt.fuel.used
                    self._release(attempt, thread)
        if attempt.fuel is not None and attempt.fuel.empty:
            limit = "fuel"
        if limit is not None:
            raise exceeded(f"Step {job.step!r}", limit, job.limits) from attempt.error
        if isinstance(attempt.error, KeyboardInterrupt):
            raise RuntimeError(f"Step {job.step!r} raised KeyboardInterrupt.") from attempt.error
        if attempt.error is not None:
            raise attempt.error
        return attempt.value

    async def _watch(self, attempt: _Attempt, thread: _Thread) -> BudgetPart | None:
        limits = attempt.job.limits
        charged, read, read_at = 0.0, 0.0, time.monotonic()

        def charge_unless_debugged() -> bool:
            nonlocal charged, read, read_at
            since, read_at = read_at, time.monotonic()
            debugged = debugged_since(since)
            if limits.cpu is not None:
                before, read = read, thread.cpu_of(attempt)
                charged += 0.0 if debugged else read - before
            return debugged

        def over() -> BudgetPart | None:
            if attempt.fuel is not None and attempt.fuel.empty:
                return "fuel"
            return "cpu" if limits.cpu is not None and charged > limits.cpu else None

        every = 0.1 if limits.cpu is None else _REPEAT
        while True:
            limit = await supervise(attempt.done, limits.time, over, every, charge_unless_debugged)
            if limit is None or attempt.finished:
                await attempt.done
                return None
            if not debugging(top_frame(thread.ident)):
                return limit

    async def _stop(self, attempt: _Attempt, thread: _Thread) -> None:
        left, for_cleanup = _GRACE, GRACE
        while left > 0 and not attempt.done.done():
            attempt.interrupt(thread.ident)
            await wait(attempt.done, _REPEAT)
            # A retry must not start beside the clean-up of the attempt before it.
            top = top_frame(thread.ident)
            if for_cleanup > 0 and top is not None and place_of(top) == "cleanup":
                for_cleanup -= _REPEAT
            else:
                left -= _REPEAT

    def _release(self, attempt: _Attempt, thread: _Thread) -> None:
        del self._busy[attempt]
        if attempt.finished and not self._closed:
            self._idle.append(thread)
            return
        thread.inbox.put(None)
        if not attempt.finished:
            _log.warning(
                "Step %r did not stop when interrupted, so its thread is abandoned."
                " Only isolation='process' can end a call that blocks.",
                attempt.job.step,
            )
            self._abandoned[attempt] = thread
            self._keep_interrupting(attempt, thread)

    def _keep_interrupting(self, attempt: _Attempt, thread: _Thread) -> None:
        """Keep a trap set, so that the thread ends when its blocking call returns."""
        if attempt.finished:
            del self._abandoned[attempt]
            return
        attempt.interrupt(thread.ident)
        if not self._closed:
            attempt.done.get_loop().call_later(0.5, self._keep_interrupting, attempt, thread)

    async def close(self) -> None:
        self._closed = True
        threads, self._idle = self._idle, []
        for attempt, thread in list(self._busy.items()):
            await self._stop(attempt, thread)
            if attempt.finished:
                threads.append(thread)
        for thread in threads:
            thread.inbox.put(None)
        for thread in threads:
            thread.thread.join(1)  # it has only to wake and return
