"""The two system calls that go with every commit, made without giving up the GIL.

Python's own versions give it up, and winning it back from a busy event loop takes far longer than
they do. Neither call waits. Each may fail to give an answer, and the caller then asks Python's.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

_AT_FDCWD, _STATX_INO = -100, 0x100  # asking for a file's times would slow its next fsync


@cache
def _function(name: str) -> Any:
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        return getattr(ctypes.PyDLL(None), name)
    return None


def flock(descriptor: int, operation: int) -> bool:
    """Whether it is known to have worked."""
    function = _function("flock")
    return function is not None and not function(descriptor, operation)


def identity_test(path: str, device: int, inode: int) -> Callable[[], bool]:
    """A function that says whether `path` is known to be that file. For one thread at a time."""
    if sys.platform != "linux" or (statx := _function("statx")) is None:
        return bool
    import ctypes

    name, answer = os.fsencode(path), (ctypes.c_uint64 * 32)()
    halves = (ctypes.c_uint32 * 64).from_buffer(answer)
    expected = inode, os.major(device), os.minor(device)  # stx_ino, stx_dev_major, stx_dev_minor

    def test() -> bool:
        failed = statx(_AT_FDCWD, name, 0, _STATX_INO, answer)
        return not failed and (answer[4], halves[34], halves[35]) == expected

    return test
