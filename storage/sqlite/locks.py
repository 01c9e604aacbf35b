"""Locks on a store's files that outlast a stray `close`.

SQLite uses POSIX locks, and a process loses all that it has on a file when it closes any descriptor
of that file: after hashing or copying it, say. Other processes then take the store for unused, and
delete its log or write beside us. The locks here belong to a descriptor, and not to the process.
"""

import os
import re
import struct
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from regrow.storage.sqlite import system_calls

if sys.platform != "win32":
    import fcntl

HAS_RANGE_LOCKS = sys.platform == "linux" and hasattr(fcntl, "F_OFD_SETLK")
HAS_WRITE_LOCK = sys.platform != "win32"

_FLOCK = struct.Struct("hhqqi4x")  # Linux's: type, whence, start, length, pid

_mutex = threading.Lock()
_open: set[int] = set()
_spare: dict[int, Path] = {}  # descriptors that hold no lock, and cannot be closed yet
_users: Counter[Path] = Counter()


class RangeLocks:
    """Open file description locks on the files of one store, for one connection.

    Closing our own descriptors would drop POSIX locks too. So they are kept, and used again, until
    no connection in this process needs those.
    """

    def __init__(self, store: Path) -> None:
        self._store = store
        self._descriptors: list[int] = []
        with _mutex:
            _users[store] += 1

    def open(self, path: Path | str) -> int | None:
        """None if there is no such file, or if the system has no such locks."""
        if not HAS_RANGE_LOCKS:
            return None
        with _mutex, suppress(FileNotFoundError):
            wanted = os.stat(path)
            for descriptor in (*self._descriptors, *_spare):
                if os.path.samestat(os.fstat(descriptor), wanted):
                    break
            else:
                _open.add(descriptor := os.open(path, os.O_RDONLY))
            _spare.pop(descriptor, None)
            if descriptor not in self._descriptors:
                self._descriptors.append(descriptor)
            return descriptor
        return None

    def hold(self, path: Path | str, span: tuple[int, int]) -> bool:
        """Take a read lock there, without waiting. False if that cannot be done."""
        if (descriptor := self.open(path)) is None:
            return False
        return _ask(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, span) is not None

    def is_held(self, path: Path | str, span: tuple[int, int]) -> bool:
        """Whether any other connection, in any process, has a read lock there."""
        if (descriptor := self.open(path)) is None:
            return False
        return _ask(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, span) == fcntl.F_RDLCK

    def unlock(self) -> None:
        for descriptor in reversed(self._descriptors):
            _ask(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, (0, 0))

    def close(self) -> None:
        """Call it after `unlock`, once the connection is closed."""
        with _mutex:
            _spare.update(dict.fromkeys(self._descriptors, self._store))
            self._descriptors.clear()
            _users[self._store] -= 1
            if not _users[self._store]:
                del _users[self._store]
            for descriptor, store in list(_spare.items()):
                if store not in _users and not _has_posix_lock(descriptor):
                    del _spare[descriptor]
                    _close(descriptor)


def _ask(descriptor: int, command: int, kind: int, span: tuple[int, int]) -> int | None:
    """None if the lock is refused, or if the kernel or the file system has no such locks."""
    with suppress(OSError):
        answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, *span, 0))
        return int(_FLOCK.unpack(answer)[0])
    return None


def _has_posix_lock(descriptor: int) -> bool:
    """Whether this process has one on the file, as it does through a connection of the host's."""
    if _ask(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, (0, 0)) != fcntl.F_UNLCK:
        with suppress(OSError):
            ours = rf"POSIX .* {os.getpid()} \S+:{os.fstat(descriptor).st_ino} "
            return re.search(ours, Path("/proc/locks").read_text()) is not None
    return False


class WriteLock:
    """Lets one connection at a time write or checkpoint, whatever became of SQLite's own locks.

    SQLite lets a checkpoint overlap a write, and from 3.7.0 to 3.51.2 that can lose a commit (its
    "WAL-reset bug"). This lock closes that race too. It is on the log, which SQLite never locks.
    """

    def __init__(self, log: str) -> None:
        self._descriptor = os.open(log, os.O_RDWR)  # NFS locks only what is open for writing
        _open.add(self._descriptor)

    def acquire(self) -> bool:
        operation = fcntl.LOCK_EX | fcntl.LOCK_NB
        if not system_calls.flock(self._descriptor, operation):
            try:
                fcntl.flock(self._descriptor, operation)
            except BlockingIOError:
                return False
        return True

    def release(self) -> None:
        if not system_calls.flock(self._descriptor, fcntl.LOCK_UN):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def file_size(self) -> int:
        return os.lseek(self._descriptor, 0, os.SEEK_END)

    def close(self) -> None:
        _close(self._descriptor)


def _close(descriptor: int) -> None:
    _open.discard(descriptor)
    os.close(descriptor)


def _drop_inherited_locks() -> None:
    """Or a forked child would hold them after its parent's death."""
    global _mutex
    _mutex = threading.Lock()
    _spare.clear()
    _users.clear()
    while _open:
        os.close(_open.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
