"""Functions for steps to run. They have a module to themselves so that workers start quickly."""

import asyncio
import logging
import mmap
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from regrow import Rejected, context


class Declined(Rejected):
    def __init__(self, card, *, code):
        super().__init__(f"card {card} declined")
        self.code = code


def add(a, b=0):
    return a + b


async def add_later(a, b):
    await asyncio.sleep(0)
    return a + b


def pid():
    return os.getpid()


def spin():
    while True:
        pass


def spin_on_one_line():
    while True: pass  # fmt: skip  # noqa: E701


def recurse(n=200):
    return n if n < 2 else recurse(n - 1) + recurse(n - 2)


def swallow_three_interrupts():
    for _ in range(3):
        try:
            spin()
        except BaseException:
            pass
    spin()


def swallow_every_interrupt():
    while True:
        try:
            while True:
                try:
                    spin()
                except BaseException:
                    pass
        except BaseException:
            pass


def backtrack():
    re.match(r"(a+)+$", "a" * 64 + "b")


def count(n):
    total = 0
    for i in range(n):
        total += i
    return total


def sleep(seconds):
    time.sleep(seconds)


def allocate(megabytes):
    return len(b"x" * (megabytes * 1_000_000))


def hoard():
    kept = []
    while True:
        kept.append([0] * 1000)


def hoard_shared(megabytes):
    shared = mmap.mmap(-1, megabytes * 1_000_000)
    for offset in range(0, len(shared), 4096):
        shared[offset] = 1
    time.sleep(60)


def open_files(n):
    files = [open(os.devnull) for _ in range(n)]
    for file in files:
        file.close()
    return n


def fail():
    raise ValueError("no such order")


def fail_with_a_lock():
    error = LookupError("held")
    error.lock = threading.Lock()
    raise error


def decline():
    raise Declined("4242", code=51)


def throw(kind):
    raise kind()


ERRORS = {
    "TimeoutError": TimeoutError,
    "CancelledError": asyncio.CancelledError,
    "StopIteration": StopIteration,
    "SystemExit": SystemExit,
    "ExceptionGroup": lambda: ExceptionGroup("both", [ValueError(), Rejected()]),
}


def throw_by_name(name):
    throw(ERRORS[name])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_the_first_time(folder):
    if not os.listdir(folder):
        announce(folder)
        die()


def a_socket():
    with socket.socket() as made:
        return made


def talk():
    logging.getLogger("shop").debug("unheard")
    logging.getLogger("shop").info("packed %d boxes", 3)
    context().log.warning("low stock", sku="tea")


def introduce() -> tuple[str, int]:
    ctx = context()
    ctx.spend("network", 5)
    ctx.spend("network", 2)
    return ctx.key, ctx.attempt


def reach_for_the_runtime():
    context().resource(dict)


def unique():
    return os.urandom(8)


def announce(folder):
    Path(folder, str(os.getpid())).touch()


def start_a_helper_and_backtrack(folder):
    helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(60)"])
    Path(folder, str(helper.pid)).touch()
    announce(folder)
    backtrack()


def hang_the_first_time(folder):
    if not os.listdir(folder):
        announce(folder)
        time.sleep(60)
    return os.getpid()


def leak_files():
    open_files(1000)


def charge_then_return(folder: str, megabytes: int | None):
    Path(folder, os.urandom(8).hex()).touch()
    return a_socket() if megabytes is None else b"x" * (megabytes * 1_000_000)


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False
