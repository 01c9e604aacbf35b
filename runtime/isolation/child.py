"""The host's end of one worker process."""

import asyncio
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from regrow.runtime.isolation import wire
from regrow.runtime.isolation.functions import FunctionAddress
from regrow.runtime.isolation.waiting import settle

_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    " from regrow.runtime.isolation.worker import main; main(*map(int, sys.argv[2:]))"
)

_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    """A forked copy of the host must not keep the workers alive after it."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _log_levels() -> dict[str, int]:
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: level for name, logger in loggers if (level := getattr(logger, "level", 0))}
    return levels | {"": logging.root.level}


class ChildProcess(asyncio.Protocol):
    def __init__(self) -> None:
        self.loaded: set[FunctionAddress] = set()
        self.spent: dict[str, float] = {}
        self.on_write: Callable[[str, bytes], None] | None = None
        self.cpu = 0.0  # of its whole life, as last heard
        self.status: int | None = None  # as `Popen.returncode`, once it is reaped
        self.retirement: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[Any] = self._loop.create_future()
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._lost = False
        self.killed = False
        self._socket, theirs = socket.socketpair()
        with theirs:
            watched, self._lifeline = os.pipe()
            _lifelines.add(self._lifeline)
            passed = (theirs.fileno(), watched)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            command = [sys.executable, *flags, "-P", "-c", _PROGRAM, json.dumps(search_path())]
            try:
                # In a session of its own it misses the terminal's Ctrl-C, and whatever it starts
                # can be killed with it.
                self._process = subprocess.Popen(
                    [*command, *map(str, passed)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=passed,
                    start_new_session=True,
                )
            except BaseException:
                self._disconnect()
                raise
            finally:
                os.close(watched)
        self.pid = self._process.pid

    async def connect(self) -> None:
        if self._transport is None:
            await self._loop.create_unix_connection(lambda: self, sock=self._socket)

    def request(self, kind: str, *details: object) -> "asyncio.Future[Any]":
        """The future gets the worker's reply, or `None` if it dies first."""
        self._reply = self._loop.create_future()
        if self._lost or self._transport is None:
            self._reply.set_result(None)
        else:
            self._transport.write(wire.frame(kind, _log_levels(), *details))
        return self._reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        settle(self._reply, None)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= wire.HEADER.size:
            end = wire.HEADER.size + wire.HEADER.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            kind, *details = pickle.loads(buffer[wire.HEADER.size : end])
            del buffer[:end]
            if kind == "log":
                record = logging.makeLogRecord(details[0])
                logger = logging.getLogger(record.name)
                if logger.isEnabledFor(record.levelno):
                    logger.handle(record)
            elif kind == "spend":
                self.spent[details[0]] = self.spent.get(details[0], 0.0) + details[1]
            elif kind != "write":
                settle(self._reply, details)
            elif self.on_write is not None:
                self.on_write(*details)

    def pause(self) -> bool:
        """Stop reading, so that the worker blocks as it sends. False if that is so already."""
        if self._transport is None or not self._transport.is_reading():
            return False
        self._transport.pause_reading()
        return True

    def resume(self) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.resume_reading()

    def alive(self) -> bool:
        if self._lost or self.killed:
            return False
        if not hasattr(os, "waitid"):
            return True
        try:
            # It stays unreaped, so that its number cannot go to another process before `kill`.
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        except ChildProcessError:
            return False

    def kill(self) -> None:
        if self.killed:
            return
        self.killed = True
        if self.retirement is not None:
            self.retirement.cancel()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._disconnect()

    def _disconnect(self) -> None:
        if self._transport is None:
            self._socket.close()
        else:
            self._transport.abort()
        if self._lifeline in _lifelines:
            _lifelines.remove(self._lifeline)
            os.close(self._lifeline)

    async def end(self) -> None:
        """Kill it and wait until it is gone, or for 5 s if the kernel is that slow."""
        self.kill()
        give_up = time.monotonic() + 5
        while not self.reap() and time.monotonic() < give_up:
            await asyncio.sleep(0.002)

    def reap(self) -> bool:
        if self.status is None:
            try:
                pid, status, used = os.wait4(self.pid, os.WNOHANG)
            except ChildProcessError:  # the host ignores SIGCHLD, or reaps every child itself
                self.status = -signal.SIGKILL
            else:
                if pid == 0:
                    return False
                self.status = os.waitstatus_to_exitcode(status)
                self.cpu = max(self.cpu, used.ru_utime + used.ru_stime)
            self._process.returncode = self.status
        return True
