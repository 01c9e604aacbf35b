"""The thread that stops an actor which holds the event loop past its budget.

It looks at the loop many times a second. An actor found there twice in one stretch has a `Hold`,
which adds up its time, and interrupts it once `block`, `time` or `cpu` has run out.
"""

import asyncio
import logging
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from types import FrameType
from typing import Any, cast

from regrow.actors.errors import BudgetExceeded, BudgetPart
from regrow.actors.interrupt import AfterCleanup, Interrupt
from regrow.actors.log import printable
from regrow.actors.system import System
from regrow.runtime.bodies import BodyWatch
from regrow.runtime.eager import calls_handlers
from regrow.runtime.scheduler import Scheduler
from regrow.runtime.watchdog import signals
from regrow.runtime.watchdog.clocks import Pauses, ThreadClock, own_time
from regrow.runtime.watchdog.debuggers import debugging, frames
from regrow.runtime.watchdog.holds import Holder, Holders
from regrow.runtime.watchdog.hosts import UNPATCHED, check_interpreter, green_threads
from regrow.runtime.watchdog.meter import Meters, describe
from regrow.runtime.watchdog.safety import exceeded, place_of
from regrow.runtime.watchdog.trap import Trap, enrol, top_frame

LOG_AFTER = 0.1
# Seconds between looks. Each takes the GIL from a busy loop, and wakes an idle machine.
_HOLDING, _BUSY, _IDLE = 0.005, 0.025, 0.1
_IDLE_AFTER = 40  # looks that found nobody
_MOST_FRAMES = 30

_log = logging.getLogger("regrow.actors")


class Watchdog:
    """Make, start and stop it on the loop's thread. In a simulation it only meters fuel."""

    def __init__(self, system: System, scheduler: Scheduler) -> None:
        self.system = system
        self.scheduler = scheduler
        self.thread = threading.get_ident()
        self.clock = ThreadClock()
        self.holders = Holders(system, scheduler)
        self.meters = Meters(self.clock.cpu, system.simulated)
        self.pauses = Pauses()
        self.signals = False
        self._stopping = threading.Event()
        self._watcher: threading.Thread | None = None
        self._hold: Hold | None = None
        self._last: Holder | None = None
        self._bodies = BodyWatch(self.clock)
        self._told_of_debugger = False
        self._cpu = self.clock.ran()  # the loop's, at the last look
        system.meter = self.meters.run
        if not system.simulated:
            system.stood_still = self.pauses.since

    def start(self) -> None:
        if self.system.simulated:
            return
        check_interpreter()
        if library := green_threads():
            _log.warning(
                "%s has patched threads, so code that never yields may not be stopped. %s",
                library,
                UNPATCHED,
            )
        enrol()
        if signals.available():
            self.signals = True
            signals.acquire()
        watcher = threading.Thread(target=self._watch, name="regrow-watchdog", daemon=True)
        watcher.start()
        self._watcher = watcher

    def stop(self) -> None:
        self._stopping.set()
        if self._watcher is not None:
            self._watcher.join(5)  # it has only to wake, unless a log handler has blocked it
            self._watcher = None
        if self.signals:
            self.signals = False
            signals.release()

    def post(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.system.loop.call_soon_threadsafe(callback, context=self.system.clock.context)

    def _watch(self) -> None:
        sleep, quiet, asked = _BUSY, 0, self.signals and not signals.installed()
        while not self.system.loop.is_closed():
            self.pauses.expect(sleep)
            if self._stopping.wait(sleep):
                break
            try:
                self._look_for_debugger()
                busy = self.pauses.debugged or self._look() | self._bodies.look()
                quiet = 0 if busy else quiet + 1
            except Exception:
                if not self.system.loop.is_closed():
                    _log.exception("The watchdog could not inspect the event loop.")
            sleep = _HOLDING if self._hold else _BUSY if quiet < _IDLE_AFTER else _IDLE
            if self.signals:  # the host may have set a handler of its own since
                lost = not signals.installed()
                if lost and not asked:
                    self.post(signals.install)
                asked = lost
        self.pauses.expect(float("inf"))
        self.clock.close()
        self._release()
        self._bodies.release()

    def _look_for_debugger(self) -> None:
        was = self.pauses.debugged
        self.pauses.look_for_debugger()
        cpu, self._cpu = self._cpu, self.clock.ran()
        if was or self.pauses.debugged:
            self.meters.exclude(self._cpu - cpu, debugged=self.pauses.debugged)
        if self.pauses.debugged:
            self._release()
            self._bodies.release()
            if not self._told_of_debugger:
                self._told_of_debugger = True
                _log.warning("Budgets are off for as long as a debugger is attached.")

    def _look(self) -> bool:
        holder, last = self.holders.find(), self._last
        if holder is None or not holder.same(last):
            self._release()
        elif self._hold is None:
            self._hold = Hold(self, holder)
        else:
            self._hold.review()
        self._last = holder
        if holder is not None and holder.instance is not None:
            self.holders.count_next_pass()
        return holder is not None

    def _release(self) -> None:
        if self._hold is not None and self._hold.trap is not None:
            self._hold.trap.disarm()
        self._hold = self._last = None


class Hold:
    def __init__(self, watchdog: Watchdog, holder: Holder) -> None:
        self.trap: Trap | None = None
        self._watchdog = watchdog
        self._holder = holder
        self._reading = watchdog.clock.read()
        self._held = 0.0
        self._logged = False
        self._overrun: BudgetExceeded | None = None
        self._blocked_at: tuple[FrameType, int, int] | None = None
        self._who = describe(holder.cell, holder.message)
        if holder.instance is not None:
            self._who += ", in a task that it started,"

    def review(self) -> None:
        watchdog = self._watchdog
        before, self._reading = self._reading, watchdog.clock.read()
        frame = top_frame(watchdog.thread)
        if debugging(frame) or not self._goes_on():
            return
        between = self._holder.message is None and self._holder.instance is None
        if between and not (frame and place_of(frame)) and self.trap is None:
            return  # regrow's own work around a message, such as reporting a crash
        self._held += own_time(before, self._reading, watchdog.pauses.since(before.at))
        if self.trap is None and (limit := self._spent()) is not None:
            self._overrun = exceeded(self._who, limit, self._holder.cell.settings.limits)
            self._record_overrun(self._overrun)
            self.trap = Trap(watchdog.thread, self._claim)
        if self.trap is not None:
            self.trap.arm()
            if watchdog.signals and frame is not None:
                # This reads the stack's bytecode, once. In the signal's handler that would be
                # traced and signalled in its turn, and be slow under a deep library.
                place_of(frame, blocked=True)
                signals.visit(watchdog.thread, self._break_in)
        if self._held >= LOG_AFTER and not self._logged:
            self._logged = True
            self._report(frame)

    def _goes_on(self) -> bool:
        return self._holder.same(self._watchdog.holders.find())

    def _spent(self) -> BudgetPart | None:
        holder, watchdog = self._holder, self._watchdog
        limits = holder.cell.settings.limits
        over: dict[BudgetPart, float] = {}  # by how much
        if limits.block is not None:
            over["block"] = self._held - limits.block
        if holder.message is not None:
            if (cpu_over := watchdog.meters.cpu_over()) is not None:
                over["cpu"] = cpu_over
            if limits.time is not None:
                if holder.suspension is not None:
                    began = holder.suspension.began
                else:
                    began = time.monotonic() - (time.perf_counter() - watchdog.scheduler.began)
                passed = self._reading.at - began - watchdog.pauses.since(began)
                over["time"] = passed - limits.time
        first = max(over, key=over.__getitem__, default=None)
        return first if first is not None and over[first] > 0 else None

    def _record_overrun(self, overrun: BudgetExceeded) -> None:
        """Make the overrun the actor's crash, even if the interrupt never lands or is swallowed."""
        cell, stretch, message, suspension, instance = self._holder

        def cancel_the_rest() -> None:
            if suspension is not None and cell.suspension is suspension:
                suspension.cancel()

        def crash() -> None:
            if cell.ctx is instance:
                cell.interrupt(overrun)

        if instance is not None:
            task, _ = cast("tuple[asyncio.Task[Any], int]", stretch)
            self._watchdog.post(lambda: AfterCleanup(task, cell.system.clock, crash).start())
        elif message is not None and cell.mark_overrun(message, stretch, overrun):
            self._watchdog.post(cancel_the_rest)

    def _claim(self) -> Interrupt | None:
        """On the loop's thread, so the answer holds until the interrupt is raised."""
        return Interrupt(self._overrun) if self._overrun and self._goes_on() else None

    def _break_in(self, frame: FrameType) -> None:
        """Found twice at one instruction, with no landing passed, it is blocked in a call."""
        if (trap := self.trap) is None:
            return
        before, self._blocked_at = self._blocked_at, (frame, frame.f_lasti, trap.timing.passed)
        if before == self._blocked_at and (interrupt := trap.in_call(frame)):
            self._blocked_at = None
            raise interrupt

    def _report(self, top: FrameType | None) -> None:
        own = takewhile(lambda frame: not calls_handlers(frame), frames(top))
        places = [(frame, frame.f_lineno or 0) for frame in own][:_MOST_FRAMES]
        if not self._goes_on():
            return
        stack = "".join(traceback.StackSummary.extract(reversed(places)).format())
        _log.warning(
            "%s has held the event loop for %d ms, and nothing else can run. It is at:\n%s",
            printable(self._who),
            self._held * 1000,
            stack.rstrip(),
            extra={"actor": self._holder.cell.path},
        )
