"""How the members of a SQLite store tell that another is alive, and wake it.

Each holds a lock on a file of its own, which the system drops when the process dies, and listens
on a named pipe. Both are in a folder beside the store, which the last one to leave removes.
"""

import asyncio
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from regrow.storage.errors import StoreError
from regrow.storage.store import StoreNotice

_BYTES: dict[StoreNotice, bytes] = {"mail": b"i", "members": b"m", "streams": b"s"}
_NO_LINK = getattr(os, "O_NOFOLLOW", 0)  # root must not give away what a link points to


class Presence(Protocol):
    def register(self, epoch: int) -> None: ...
    def listen(self, callback: Callable[[StoreNotice], None]) -> None: ...
    def unregister(self) -> None: ...
    def alive(self, epoch: int) -> bool: ...
    def forget(self, epoch: int) -> None: ...
    def notify(self, notice: StoreNotice) -> None: ...


class SharedPresence:
    """For members on one event loop, which need only share a dictionary."""

    def __init__(self, present: dict[int, Callable[[StoreNotice], None] | None]) -> None:
        self._present = present
        self._epoch = 0

    def register(self, epoch: int) -> None:
        self._epoch = epoch
        self._present[epoch] = None

    def listen(self, callback: Callable[[StoreNotice], None]) -> None:
        self._present[self._epoch] = callback

    def unregister(self) -> None:
        self.forget(self._epoch)

    def alive(self, epoch: int) -> bool:
        return epoch in self._present

    def forget(self, epoch: int) -> None:
        self._present.pop(epoch, None)

    def notify(self, notice: StoreNotice) -> None:
        for callback in list(self._present.values()):
            if callback:
                callback(notice)


_held: set[int] = set()

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, *, shared: bool) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _make_pipe(path: Path) -> int | None:
        return None

else:
    import fcntl

    def _lock(descriptor: int, *, shared: bool) -> bool:
        # Unlike fcntl's locks, flock tells two runtimes in one process apart.
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _make_pipe(path: Path) -> int | None:
        try:
            path.unlink(missing_ok=True)
            os.mkfifo(path)
            return os.open(path, os.O_RDWR | os.O_NONBLOCK | _NO_LINK)
        except OSError:  # a file system without pipes: polling does the work
            return None

    def _drop_inherited_locks() -> None:
        """Or a forked child would keep its dead parent looking alive."""
        while _held:
            os.close(_held.pop())

    os.register_at_fork(after_in_child=_drop_inherited_locks)


def members_folder(store: Path) -> Path:
    return Path(f"{store}-members")


def _match_store(descriptor: int, store: Path) -> None:
    """Give what we have made the store's owner and mode, so that its other users can use it."""
    if sys.platform == "win32":
        return
    with suppress(OSError):  # some file systems have neither
        model = store.stat()
        mode = model.st_mode & 0o666
        if stat.S_ISDIR(made := os.fstat(descriptor).st_mode):
            mode |= (mode & 0o444) >> 2 | made & stat.S_ISGID
        os.fchmod(descriptor, mode)
        os.fchown(descriptor, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)


class FilePresence:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._folder = members_folder(store)
        self._epoch = 0
        self._lock: int | None = None
        self._pipe: int | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def _make_folder(self) -> None:
        with suppress(FileExistsError):
            self._folder.mkdir()
            if sys.platform != "win32":
                descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | _NO_LINK)
                _match_store(descriptor, self._store)
                os.close(descriptor)

    def _remove_foreign_folder(self) -> None:
        """Another user's process was killed as it made the folder, or was of an older release."""
        try:
            self._folder.rmdir()
        except OSError:
            raise StoreError(
                f"This user cannot write in {self._folder}, which another user's process made. "
                "Give it the store's owner and mode, or remove it while no process has the store "
                "open: it holds no data."
            ) from None

    def register(self, epoch: int) -> None:
        path = self._folder / f"{epoch}.lock"
        while self._lock is None:
            if not self._folder.is_dir():
                with suppress(FileNotFoundError):
                    self._make_folder()
            try:
                self._lock = os.open(path, os.O_RDWR | os.O_CREAT | _NO_LINK, 0o666)
            except FileNotFoundError:  # the last member has just left, and removed the folder
                if self._folder.is_symlink() or not self._folder.parent.is_dir():
                    raise
            except PermissionError:
                self._remove_foreign_folder()
        _match_store(self._lock, self._store)
        self._epoch = epoch
        _held.add(self._lock)
        if not _lock(self._lock, shared=False):
            os.close(self._lock)
            _held.discard(self._lock)
            self._lock = None
            raise OSError(f"{path} is held by a process that has an earlier store of this name")
        self._pipe = _make_pipe(self._folder / f"{epoch}.pipe")
        if self._pipe is not None:
            _match_store(self._pipe, self._store)

    def listen(self, callback: Callable[[StoreNotice], None]) -> None:
        def heard(pipe: int) -> None:
            with suppress(BlockingIOError):
                received = os.read(pipe, 65536)
                for notice, byte in _BYTES.items():
                    if byte in received:
                        callback(notice)

        if self._pipe is not None:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._pipe, heard, self._pipe)

    def unregister(self) -> None:
        if self._pipe is not None:
            if self._loop is not None:
                self._loop.remove_reader(self._pipe)
            os.close(self._pipe)
        if self._lock in _held:
            _held.remove(self._lock)
            os.close(self._lock)
            self.forget(self._epoch)
        self._lock = self._pipe = self._loop = None

    def alive(self, epoch: int) -> bool:
        try:
            descriptor = os.open(self._folder / f"{epoch}.lock", os.O_RDONLY)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)  # in doubt, take nothing from it
        try:
            return not _lock(descriptor, shared=True)
        finally:
            os.close(descriptor)

    def forget(self, epoch: int) -> None:
        with suppress(OSError):
            (self._folder / f"{epoch}.pipe").unlink(missing_ok=True)
            (self._folder / f"{epoch}.lock").unlink(missing_ok=True)
            self._folder.rmdir()

    def notify(self, notice: StoreNotice) -> None:
        """Wake every member. A notice that is lost only leaves the news to the next poll."""
        with suppress(OSError):
            for name in os.listdir(self._folder):
                if name.endswith(".pipe"):
                    with suppress(OSError):
                        # Opened for reading too, so that a dead listener causes no SIGPIPE.
                        pipe = os.open(f"{self._folder}/{name}", os.O_RDWR | os.O_NONBLOCK)
                        try:
                            os.write(pipe, _BYTES[notice])
                        finally:
                            os.close(pipe)
