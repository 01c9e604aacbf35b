"""The limits that the kernel puts on a worker process, and what it measures there."""

import errno
import fcntl
import os
import resource
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from regrow.actors.errors import BudgetPart
from regrow.actors.policies import Limits


def die_with_host(lifeline: int) -> None:
    """End this process group as soon as the pipe `lifeline`, which the host holds open, closes."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()
        return
    # The kernel sends the signal itself, so it works in the middle of a C call that keeps the GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(lifeline)
    if poll.poll(0):
        watch()


def cpu_used() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class MemoryReader:
    """This process's memory by Linux's account. Elsewhere every reading is `None`."""

    def __init__(self) -> None:
        self._files: tuple[int, int] | None
        try:
            status = os.open("/proc/self/status", os.O_RDONLY)
            self._files = status, os.open("/proc/self/clear_refs", os.O_WRONLY)
        except OSError:
            self._files = None

    def reset_peak(self) -> None:
        if self._files is not None:
            os.write(self._files[1], b"5")

    def read(self, *fields: bytes) -> list[int | None]:
        if self._files is None:
            return [None] * len(fields)
        status = os.pread(self._files[0], 16384, 0)
        return [int(status.partition(field)[2].split(None, 1)[0]) * 1024 for field in fields]


def resident(pid: int) -> int | None:
    """The bytes that process `pid` has in memory, not counting the files that it maps."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            status = file.read()
        fields = (b"RssAnon:", b"RssShmem:")
        return sum(int(status.partition(field)[2].split(None, 1)[0]) * 1024 for field in fields)
    except (OSError, IndexError):
        return None


@contextmanager
def confined(limits: Limits, memory: MemoryReader) -> Iterator[None]:
    """Allow `limits` on top of what the process already has."""
    with ExitStack() as stack:

        def lower(kind: int, soft: int) -> None:
            before = resource.getrlimit(kind)
            ceiling = sys.maxsize if before[1] == resource.RLIM_INFINITY else before[1]
            stack.callback(resource.setrlimit, kind, before)
            resource.setrlimit(kind, (min(soft, ceiling), before[1]))

        if limits.files is not None:
            lower(resource.RLIMIT_NOFILE, _descriptor_limit(limits.files))
        if limits.cpu is not None:
            # Unlike RLIMIT_CPU this is finer than a second. Unhandled, its signal kills.
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            stack.callback(signal.setitimer, signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_PROF, min(limits.cpu, 1e8))
        if limits.memory is not None:
            lower(resource.RLIMIT_DATA, (memory.read(b"VmData:")[0] or 0) + limits.memory)
        yield


def _descriptor_limit(files: int) -> int:
    """The limit is on descriptors' numbers, so it must leave `files` free ones below it."""
    limit = files
    for descriptor in sorted(map(int, os.listdir("/dev/fd"))):
        try:
            os.fstat(descriptor)
        except OSError:
            continue  # the listing's own
        limit += descriptor < limit
    return limit


def limit_behind(error: BaseException, limits: Limits) -> BudgetPart | None:
    """The limit whose refusal led to `error`, however the step wrapped it."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        cause = pending.pop()
        if cause is None or id(cause) in seen:
            continue
        seen.add(id(cause))
        number = cause.errno if isinstance(cause, OSError) else None
        if limits.memory is not None and (isinstance(cause, MemoryError) or number == errno.ENOMEM):
            return "memory"
        if limits.files is not None and number == errno.EMFILE:
            return "files"
        pending += [cause.__cause__, cause.__context__]
        if isinstance(cause, BaseExceptionGroup):
            pending += cause.exceptions
    return None
