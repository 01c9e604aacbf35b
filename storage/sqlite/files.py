"""Keeping a database together with its log (-wal) and the log's index (-shm).

SQLite finds these by name, and then trusts them. If one is deleted, replaced or renamed, it goes on
committing to a file that nobody will read, or applies the log to the wrong database.
"""

import os
import re
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from regrow.storage.errors import StoreError
from regrow.storage.sqlite import locks, system_calls
from regrow.storage.sqlite.locks import RangeLocks, WriteLock

# The bytes on which every connection keeps a read lock while it has a database with a log open.
# They are part of SQLite's file format.
DATABASE_IN_USE = 0x40000002, 510
INDEX_IN_USE = 128, 1
NO_CHECKPOINT = 123, 1  # in the index: a checkpoint needs to have this byte to itself
REGROW_IN_USE = 0x40000200, 1  # in the database and in the index; SQLite never locks it

SETTLE_SECONDS = 1.0  # for another process to finish opening or closing the three files
MOUNTS = Path("/proc/self/mounts")

_NETWORK = re.compile(r"nfs4?|cifs|smb3|9p|ceph|lustre|afs|fuse\.(sshfs|glusterfs|s3fs|gcsfuse)")

FileId: TypeAlias = tuple[int, int] | None

_attached: dict["StoreFiles", sqlite3.Connection] = {}
_inherited: dict[FileId, FileId] = {}  # after a fork: the index that SQLite has for a database


def _identity(path: str) -> FileId:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_dev, found.st_ino


class StoreFiles:
    """One connection's hold on the three files. Make it before connecting, and close it after."""

    def __init__(self, path: Path, name: str) -> None:
        self.database, self.log, self.index = str(path), f"{path}-wal", f"{path}-shm"
        self.write_lock: WriteLock | None = None
        self._name = name
        self._ranges = RangeLocks(path)
        self.holding = False
        self._opened: dict[str, FileId] = {}
        self._quick_tests: list[Callable[[], bool]] = []

    def refuse_mismatched(self) -> None:
        """Raise, before SQLite touches them, if the files do not belong together."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while problem := self._in_use_otherwise():
            if time.monotonic() > deadline:
                raise StoreError(
                    f"The store {self._name} cannot be opened: {problem}. Stop that process first."
                )
            time.sleep(0.01)
        if (database := _identity(self.database)) is None:
            return
        if database in _inherited and _inherited[database] != _identity(self.index):
            raise StoreError(
                f"The store {self._name} was open when this process was forked, and SQLite cannot "
                "open it again here. Fork before the runtime opens, or use the start method spawn."
            )
        if self._has_foreign_log():
            raise StoreError(
                f"{self.log} is left from an earlier database, and would damage the store "
                f"{self._name}. If you have restored a backup, move that file and {self.index} "
                "away."
            )

    def _in_use_otherwise(self) -> str | None:
        database = self._ranges.is_held(self.database, DATABASE_IN_USE)
        index = self._ranges.is_held(self.index, INDEX_IN_USE)
        if index and not os.path.exists(self.log):
            return f"{self.log} was removed while a process has it open"
        # Another program may just have lost one of its locks, so only ours are evidence.
        indexed = self.held_by_regrow()
        if index and not database and (indexed or not os.path.exists(self.database)):
            return "it was deleted, renamed or replaced while a process has it open"
        if (not indexed and self._ranges.is_held(self.database, REGROW_IN_USE)) or (
            database and not os.path.exists(self.index) and self._uses_log()
        ):
            return f"a process has it open under another name, or {self.index} was removed"
        return None

    def held_by_regrow(self) -> bool:
        """Whether another connection holds the files by locks that it cannot lose."""
        return self._ranges.is_held(self.index, REGROW_IN_USE)

    def _uses_log(self) -> bool | None:
        """What the database's header says, if it can be read without dropping a lock."""
        descriptor = self._ranges.open(self.database)
        version = b"" if descriptor is None else os.pread(descriptor, 1, 19)
        return version == b"\2" if version else None

    def _has_foreign_log(self) -> bool:
        # A backup has no log, and its header says so until it is first opened for writing.
        with suppress(FileNotFoundError):
            return os.stat(self.log).st_size > 0 and self._uses_log() is False
        return False

    def attach(self, connection: sqlite3.Connection, *, writing: bool) -> None:
        """Hold and remember the files, which `connection` has just read."""
        _attached[self] = connection
        if connection.execute("PRAGMA journal_mode").fetchall() != [("wal",)]:
            return
        self._ranges.hold(self.database, DATABASE_IN_USE)
        self._ranges.hold(self.index, INDEX_IN_USE)
        self.holding = self._ranges.hold(self.index, REGROW_IN_USE)
        if writing and locks.HAS_WRITE_LOCK:
            self.write_lock = WriteLock(self.log)
        if sys.platform != "win32":  # where an open file cannot be removed
            self._share_with_group()
            self._opened = {path: _identity(path) for path in (self.database, self.log, self.index)}
        if self.holding:
            self._ranges.hold(self.database, REGROW_IN_USE)
            self._quick_tests = [
                system_calls.identity_test(path, *self._opened[path] or (0, 0))
                for path in (self.database, self.log)
            ]

    def _share_with_group(self) -> None:
        """SQLite gives its files the database's mode, but its group only when it runs as root."""
        for path in (self.log, self.index):
            with suppress(OSError):
                if os.lstat(path).st_gid != (group := os.stat(self.database).st_gid):
                    os.lchown(path, -1, group)

    def block_checkpoints(self) -> bool:
        """Until `close`. False if one is under way."""
        return not self.holding or self._ranges.hold(self.index, NO_CHECKPOINT)

    def log_size(self) -> int:
        """Without a stat, if it can be: asking for a file's times would slow its next fsync."""
        lock = self.write_lock
        return os.stat(self.log).st_size if lock is None else lock.file_size()

    def surely_in_place(self) -> bool:
        """A quick look, for each commit.

        It leaves out the index, which holds no data: our locks let nobody join with another one.
        """
        return self.holding and self._quick_tests[0]() and self._quick_tests[1]()

    def displaced(self) -> str | None:
        """The first of the files that is not the one that was opened."""
        for path, identity in self._opened.items():
            with suppress(PermissionError):  # the host has given up its privileges
                if _identity(path) != identity:
                    return path
        return None

    def close(self, connection: sqlite3.Connection | None) -> None:
        self._ranges.unlock()  # or SQLite would not see that it is the last, and leave its log
        try:
            if self.write_lock is not None:
                self.write_lock.close()
            if connection is not None:
                connection.close()
        finally:
            _attached.pop(self, None)
            self._ranges.close()


def network_file_system(path: Path) -> str | None:
    """The kind of file system that holds `path`, if it is known to be shared between hosts."""
    try:
        mounts = [line.split(" ")[1:3] for line in os.fsdecode(MOUNTS.read_bytes()).splitlines()]
    except OSError:
        return None
    kinds = {re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), at): kind for at, kind in mounts}
    kind = next((kinds[at] for at in map(str, (path, *path.parents)) if at in kinds), "")
    return kind if _NETWORK.fullmatch(kind) else None


def _abandon_inherited_connections() -> None:
    """Closing one in a forked child, as Python does on exit, may delete a log that is in use."""
    while _attached:
        files, connection = _attached.popitem()
        if files._opened:
            _inherited[files._opened[files.database]] = files._opened[files.index]
        with suppress(ImportError):
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_abandon_inherited_connections)
