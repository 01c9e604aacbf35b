"""Reading one thread's clocks from another."""

import threading
import time
from collections.abc import Callable


def thread_cpu_clock() -> Callable[[], float]:
    """A function by which any thread can read the calling thread's CPU time."""
    if not hasattr(time, "pthread_getcpuclockid"):
        # The whole process's CPU time is the nearest thing, and errs on the side of stopping.
        return time.process_time
    clock = time.pthread_getcpuclockid(threading.get_ident())

    def read() -> float:
        try:
            return time.clock_gettime(clock)
        except OSError:  # the thread has ended
            return 0.0

    return read
