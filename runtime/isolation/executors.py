"""Steps on the user's own `concurrent.futures.Executor`, such as a Dask cluster's."""

import asyncio
import inspect
import os
import socket
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

from regrow.actors.ambient import current
from regrow.runtime.isolation import carried, functions, wire
from regrow.runtime.isolation.functions import FunctionAddress, Script
from regrow.runtime.isolation.remote import RemoteContext
from regrow.runtime.isolation.waiting import settle_from_thread, supervise
from regrow.runtime.watchdog.safety import exceeded
from regrow.storage.errors import DefinitionError
from regrow.workflows.execution.isolation import Job
from regrow.workflows.streams.step_output import StepOutput, attempt_over
from regrow.workflows.streams.stream import MOST_UNSTORED, too_much_unstored, weight

# By the nonce of a call. One that runs in this process finds here where to write to streams.
_outputs: dict[str, Callable[[], StepOutput] | None] = {}


def _here() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@dataclass
class _Returned:
    value: object = None
    pickled: bytes | None = None
    error: BaseException | None = None
    failure: wire.Failure | None = None
    cpu: float = 0.0
    spent: dict[str, float] = field(default_factory=dict)
    written: list[tuple[str, bytes]] = field(default_factory=list)  # in another process
    unstored: int = 0

    def spend(self, resource: str, amount: float) -> None:
        self.spent[resource] = self.spent.get(resource, 0.0) + amount


class _Call:
    """Opaque to the executor, so that Dask does not search the arguments for tasks of its own."""

    def __init__(self, job: Job) -> None:
        self.origin = _here()
        self.identity = job.step, job.key, job.attempt, wire.plain(job.log_fields)
        self.script: Script | None = functions.main_script()
        self.arguments = job.args, job.kwargs
        self.variables = carried.gather()
        self.function: FunctionAddress | Callable[..., Any]
        try:
            self.function = functions.address_of(job.step, job.function)
        except DefinitionError:
            self.function = job.function  # threads need no import, and Dask sends it by value

    def run(self, nonce: str) -> _Returned:
        outcome, step = _Returned(), self.identity[0]
        away = _here() != self.origin

        def write(stream: str, blob: bytes) -> None:
            if not away:
                if (output := _outputs.get(nonce)) is None:
                    raise attempt_over(step)
                output().add(stream, blob)
            elif outcome.unstored >= MOST_UNSTORED:
                way_out = "With isolation='process', items are stored while the step runs."
                raise too_much_unstored(f"Step {step}", way_out)
            else:
                outcome.written.append((stream, blob))
                outcome.unstored += weight(blob)

        context: Any = RemoteContext(*self.identity, outcome.spend, write)  # type: ignore[arg-type]
        current.set(context)
        before = time.thread_time()
        try:
            function = self.function
            if isinstance(function, FunctionAddress):
                function = functions.resolve(step, function, self.script)
            carried.restore(self.variables, self.script)
            value = function(*self.arguments[0], **self.arguments[1])
            if inspect.iscoroutine(value):
                value = asyncio.run(value)
            if away and isinstance(self.function, FunctionAddress):
                outcome.pickled = wire.dump(value, f"The result of step {step!r}")
            else:
                outcome.value = value
        except BaseException as error:
            if away or isinstance(error, KeyboardInterrupt):
                outcome.failure = wire.pack_error(error)
            else:
                outcome.error = error
        outcome.cpu = time.thread_time() - before
        return outcome


def regrow_step(call: _Call, nonce: str) -> _Returned:
    """Dask takes calls with equal arguments for one, which `nonce` prevents."""
    return Context().run(call.run, nonce)


async def run_on(executor: Executor, job: Job) -> object:
    """An executor does not say when work begins, so `time` counts from when it is submitted."""
    done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    began, nonce = time.monotonic(), uuid.uuid4().hex
    _outputs[nonce] = job.output
    try:
        future = executor.submit(regrow_step, _Call(job), nonce)
    except BaseException:
        del _outputs[nonce]
        raise
    future.add_done_callback(lambda _: settle_from_thread(done, None))
    try:
        if limit := await supervise(done, job.limits.time):
            raise exceeded(f"Step {job.step!r}", limit, job.limits)
    finally:
        job.usage.wall = time.monotonic() - began
        del _outputs[nonce]
        future.cancel()
    if future.cancelled():
        raise RuntimeError(f"Executor {job.isolation!r} cancelled step {job.step!r}.")
    outcome = future.result()
    job.usage.cpu = outcome.cpu
    for resource, amount in outcome.spent.items():
        job.usage.spent[resource] = job.usage.spent.get(resource, 0.0) + amount
    for stream, blob in outcome.written:
        assert job.output is not None
        (output := job.output()).add(stream, blob)
        if output.full:
            await output.room()
    if outcome.failure is not None:
        raise wire.unpack_error(outcome.failure)
    if outcome.error is not None:
        raise outcome.error
    return outcome.value if outcome.pickled is None else wire.load_result(job.step, outcome.pickled)
