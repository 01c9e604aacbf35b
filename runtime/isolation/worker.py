"""The program of a worker process: take a request, run it within its limits, answer.

To the host it sends `("log", fields)`, `("spend", name, amount)` and `("write", stream, blob)` at
any time, `("ready", failure, cpu)` for a "load", and `("done", Answer)` for a "call".
"""

import asyncio
import inspect
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import Context
from functools import partial
from typing import Any

from regrow.actors.ambient import current
from regrow.actors.errors import BudgetPart
from regrow.actors.interrupt import enter
from regrow.actors.policies import Limits
from regrow.runtime.fuel import Fuel
from regrow.runtime.isolation import carried, confinement, wire
from regrow.runtime.isolation.functions import FunctionAddress, Script, resolve
from regrow.runtime.isolation.remote import RemoteContext
from regrow.storage.errors import Rejected
from regrow.workflows.decorated import is_async
from regrow.workflows.streams.step_output import attempt_over

_MOST_INTERRUPTS = 100  # a step that swallows this many is not going to stop


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[..., None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.exc_info and not record.exc_text:
                record.exc_text = logging.Formatter().formatException(record.exc_info)
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            self._send("log", wire.plain(fields))
        except Exception:
            self.handleError(record)


class _Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._sending = threading.RLock()
        self._memory = confinement.MemoryReader()
        self._functions: dict[FunctionAddress, Callable[..., Any]] = {}
        self._script: Script | None = None
        self._levels: dict[str, int] = {}

    def send(self, *message: object) -> None:
        data = wire.frame(*message)
        with self._sending:
            self._channel.sendall(data)

    def serve(self) -> None:
        logging.root.addHandler(_Forwarder(self.send))
        requests = self._channel.makefile("rb")
        while header := requests.read(wire.HEADER.size):
            kind, levels, *details = pickle.loads(requests.read(*wire.HEADER.unpack(header)))
            if levels != self._levels:
                for name in self._levels | levels:
                    logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
                self._levels = levels
            if kind == "load":
                self._load(*details)
            else:
                self._answer(Context().run(self._call, *details))
            del details

    def _load(
        self,
        step: str,
        address: FunctionAddress,
        script: Script | None,
        path: list[str],
        argv: list[str],
    ) -> None:
        sys.path[:], sys.argv[:], self._script = path, argv, script
        failure = None
        try:
            self._functions[address] = resolve(step, address, script)
        except BaseException as error:
            failure = wire.pack_error(error)
        self.send("ready", failure, confinement.cpu_used())

    def _answer(self, answer: wire.WorkerAnswer) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()  # a worker ends by being killed
        self.send("done", answer)

    def _call(
        self,
        address: FunctionAddress,
        arguments: bytes,
        limits: Limits,
        identity: tuple[Any, ...],
        variables: list[carried.Carried],
    ) -> wire.WorkerAnswer:
        function, step = self._functions[address], identity[0]
        interrupts, over = 0, False

        def write(stream: str, blob: bytes) -> None:
            with self._sending:  # or a thread that it left behind could write to the next job's run
                if over:
                    raise attempt_over(step)
                self.send("write", stream, blob)

        context: Any = RemoteContext(*identity, partial(self.send, "spend"), write)  # type: ignore[call-arg]
        current.set(context)

        def answer(value: bytes | None, error: BaseException | None) -> wire.WorkerAnswer:
            nonlocal over
            over = True
            limit: BudgetPart | None = None
            if fuel is not None and fuel.empty:
                limit = "fuel"
            elif error is not None and not isinstance(error, Rejected):
                limit = confinement.limit_behind(error, limits)
            (peak,) = self._memory.read(b"VmHWM:")
            return wire.WorkerAnswer(
                value,
                None if error is None else wire.pack_error(error),
                limit,
                confinement.cpu_used(),
                None if fuel is None else fuel.used,
                None if peak is None or before is None else max(peak - before, 0),
                reusable=limit in (None, "fuel") and interrupts < _MOST_INTERRUPTS,
            )

        def on_empty() -> None:
            nonlocal interrupts
            interrupts += 1
            if interrupts == _MOST_INTERRUPTS:
                self._answer(answer(None, None))
                os.killpg(0, signal.SIGKILL)

        fuel = None if limits.fuel is None else Fuel(limits.fuel, on_empty)
        self._memory.reset_peak()
        (before,) = self._memory.read(b"VmRSS:")
        try:
            args, kwargs = wire.load(arguments, self._script)
            carried.restore(variables, self._script)
            with ExitStack() as stack:
                runner = asyncio.Runner()
                stack.callback(runner.close)
                if is_async(function):
                    runner.get_loop()  # now, so that its descriptors are not the step's
                stack.enter_context(confinement.confined(limits, self._memory))
                if fuel is not None:
                    stack.enter_context(fuel)
                value = enter(function, args, kwargs)
                if inspect.iscoroutine(value):
                    value = runner.run(value)
            return answer(wire.dump(value, f"The result of step {step!r}"), None)
        except BaseException as error:
            return answer(None, error)


def main(channel: int, lifeline: int) -> None:
    os.set_inheritable(channel, False)
    os.set_inheritable(lifeline, False)
    confinement.die_with_host(lifeline)
    with suppress(ConnectionError):
        _Worker(socket.socket(fileno=channel)).serve()
    os.killpg(0, signal.SIGKILL)
