"""Counts the instructions of a timed stretch, in all threads, under valgrind's callgrind."""

import ctypes
import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

_FOLDER = "REGROW_BENCH_CALLGRIND"  # the variable by which a worker learns that it is counted
_SLOWDOWN = 250  # more than callgrind's own, so that other load on the machine changes no count
_SWITCH = """
#include <valgrind/callgrind.h>
void start(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }
void stop(void) { CALLGRIND_DUMP_STATS; CALLGRIND_STOP_INSTRUMENTATION; }
"""


def prefix(folder):
    """What to put before a worker's command. Its profile is left in `folder`."""
    if missing := [tool for tool in ("valgrind", "cc") if not shutil.which(tool)]:
        raise SystemExit(f"To count instructions, install {' and '.join(missing)}.")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    build = ["cc", "-shared", "-fPIC", "-o", folder / "switch.so", "-x", "c", "-"]
    subprocess.run(build, input=_SWITCH, text=True, check=True)
    return [
        *("env", "-u", "PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED=0", f"{_FOLDER}={folder}"),
        *("valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no", "--fair-sched=yes"),
        f"--callgrind-out-file={folder}/%p",
    ]


class Counter:
    def __init__(self, folder):
        self._folder, self._switch = folder, ctypes.PyDLL(str(folder / "switch.so"))

    def start(self):
        self._switch.start()

    def stop(self):
        self._switch.stop()
        [dump] = self._folder.glob(f"{os.getpid()}.*")
        profile = dump.replace(self._folder / "profile").read_text()
        return int(profile.rpartition("totals:")[2])


def _stretch_periods():
    """Otherwise, what is done once a slice or once a look would count many times over."""
    from regrow import Runtime, Scheduling
    from regrow.runtime.watchdog import watchdog
    from regrow.storage import ownership

    initialise = Runtime.__init__

    def stretched(self, *args, scheduling=None, **options):
        given = scheduling or Scheduling()
        scheduling = dataclasses.replace(given, slice=0.001 * _SLOWDOWN)
        initialise(self, *args, scheduling=scheduling, **options)

    Runtime.__init__ = stretched
    watchdog._BUSY = watchdog._IDLE = 2.0
    for name in "LOOK_SECONDS", "LOOK_ALONE_SECONDS":
        setattr(ownership, name, getattr(ownership, name, 0) * _SLOWDOWN)
    sys.setswitchinterval(0.001 * _SLOWDOWN)


def counter():
    """None, unless this process was started with `prefix`. Its children are not counted."""
    if (folder := os.environ.pop(_FOLDER, None)) is None:
        return None
    _stretch_periods()
    return Counter(Path(folder))
