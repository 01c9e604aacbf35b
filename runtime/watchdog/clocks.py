"""Telling the time that a thread took from the time that it was denied."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from regrow.runtime.watchdog.trap import ThreadCall, debugger_attached

_SLACK = 0.05  # a thread that wakes no later than this has only met the usual delays


def thread_cpu_clock() -> Callable[[], float]:
    """A function by which any thread can read the calling thread's CPU time."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return _ReportedClock().read
    clock = time.pthread_getcpuclockid(threading.get_ident())

    def read() -> float:
        try:
            return time.clock_gettime(clock)
        except OSError:  # the thread has ended
            return 0.0

    return read


class _ReportedClock:
    """On macOS and Windows only a thread itself can read its CPU time, so it is asked to.

    Another thread gets the answer to its previous question. A thread that does not answer is in a
    call, where it could not be interrupted either.
    """

    def __init__(self) -> None:
        self._call = ThreadCall(threading.get_ident(), self._report)
        self._report()

    def _report(self) -> None:
        self._reported = time.thread_time()

    def read(self) -> float:
        if threading.get_ident() == self._call.thread:
            self._call.unhook()
            self._report()
        else:
            self._call.arm()
        return self._reported


class Pauses:
    """When the process stood still: a thread overslept with no CPU used, or it was debugged.

    One thread calls `expect` before each sleep, and `look_for_debugger` after it. Any thread may
    call `since`. A debugger halts that one thread too, at any line, so all the time since the last
    look that found no debugger counts as debugged.
    """

    def __init__(self) -> None:
        self.debugged = False  # at the last look
        self._past: deque[tuple[float, float]] = deque(maxlen=256)  # from, to
        self._expected = (float("inf"), 0.0)  # when it should wake, and the CPU time before
        self._undebugged_at = time.monotonic()

    def expect(self, sleep: float) -> None:
        if not self.debugged and (pause := self._overslept()) is not None:
            self._past.append(pause)
        self._expected = time.monotonic() + sleep, time.process_time()

    def look_for_debugger(self) -> None:
        before = time.monotonic()
        if not (debugged := debugger_attached()):
            if self.debugged:
                self._past.append((self._undebugged_at, before))
            self._undebugged_at = before
        self.debugged = debugged

    def since(self, moment: float) -> float:
        """For how many seconds it has stood still since `moment`, by `time.monotonic`."""
        # The loop may wake before the sleeper does, so the pause may not be on record yet.
        total = 0.0
        for start, end in sorted(filter(None, [self._present(), *self._past.copy()])):
            total += max(end - max(start, moment), 0.0)
            moment = max(moment, end)  # pauses may overlap
        return total

    def _present(self) -> tuple[float, float] | None:
        if self.debugged or debugger_attached():
            return self._undebugged_at, time.monotonic()
        return self._overslept()

    def _overslept(self) -> tuple[float, float] | None:
        due, cpu = self._expected
        now = time.monotonic()
        if now - due < _SLACK or now - due - (time.process_time() - cpu) < _SLACK:
            return None
        return due, now


class Reading(NamedTuple):
    at: float
    cpu: float
    process_cpu: float
    queued: float  # seconds spent waiting for a processor
    runnable: bool


class ThreadClock:
    """Reads the thread that made it. Only Linux tells of the wait for a processor."""

    def __init__(self) -> None:
        self.cpu = thread_cpu_clock()
        # A thread that is asked for its time answers late, which would pass for being blocked.
        self.ran = self.cpu if hasattr(time, "pthread_getcpuclockid") else time.process_time
        self._folder = f"/proc/self/task/{threading.get_native_id()}"
        self._files: dict[str, int] = {}

    def read(self) -> Reading:
        try:
            queued = int(self._file("schedstat").split()[1]) / 1e9
            runnable = self._file("stat").rpartition(b")")[2].split()[0] == b"R"
        except (OSError, IndexError, ValueError):
            queued, runnable = 0.0, False
        return Reading(time.monotonic(), self.ran(), time.process_time(), queued, runnable)

    def _file(self, name: str) -> bytes:
        # They stay open, since each system call costs a wait for the GIL behind the busy thread.
        if name not in self._files:
            self._files[name] = os.open(f"{self._folder}/{name}", os.O_RDONLY)
        return os.pread(self._files[name], 1024, 0)

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


def own_time(before: Reading, after: Reading, stood_still: float) -> float:
    """How much of the time between two readings the thread spent computing or blocked in a call."""
    passed = max(after.at - before.at - stood_still, 0.0)
    ran = after.cpu - before.cpu
    if after.runnable:  # its present wait for a processor is not in `queued` yet
        return ran
    if ran == 0:  # a thread that waits for the GIL wakes now and then, and this one did not
        return passed
    others = after.process_cpu - before.process_cpu - ran  # they may have had the GIL meanwhile
    # The last term keeps a loop of short sleeps from hiding behind busy neighbours for ever.
    return max(ran, passed - (after.queued - before.queued) - others, passed / 20)
