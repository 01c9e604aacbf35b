"""A pool of spawned worker processes, for steps that must be stoppable whatever they do."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from regrow.actors.errors import BudgetPart
from regrow.actors.policies import Limits
from regrow.runtime.isolation import carried, functions, wire
from regrow.runtime.isolation.functions import FunctionAddress
from regrow.runtime.isolation.waiting import settle, supervise
from regrow.runtime.watchdog.safety import exceeded
from regrow.storage.errors import DefinitionError, RegrowError
from regrow.workflows.execution.isolation import Job

if TYPE_CHECKING:
    from regrow.runtime.isolation.child import ChildProcess

SIZE = max(4, os.cpu_count() or 1)
IMPORT_TIME = 60.0  # to start and import a step's module, which is not charged to the step
IDLE_TIME = 300.0


class WorkerDied(RuntimeError):
    """The process that ran an attempt ended before it answered."""


def check(step: str, function: Callable[..., Any], limits: Limits | None) -> FunctionAddress:
    if os.name != "posix":
        raise DefinitionError(
            f"Step {step!r} has isolation='process', which needs Linux or macOS. Name a"
            " ProcessPoolExecutor in Runtime(executors=...) and use that."
        )
    if limits is not None and limits.memory is not None and sys.platform != "linux":
        raise DefinitionError(
            f"Step {step!r} has a memory budget, which only Linux enforces on a process. Drop it."
        )
    if functions.importing:
        raise DefinitionError(
            f"Importing the program started step {step!r} again. {functions.GUARD_ADVICE}"
        )
    return functions.address_of(step, function)


class Processes:
    def __init__(self, size: int = SIZE) -> None:
        self._slots = asyncio.Semaphore(size)
        self._idle: list[ChildProcess] = []
        self._children: set[ChildProcess] = set()  # all that are not yet reaped

    async def run(self, job: Job) -> object:
        address = check(job.step, job.function, job.limits)
        arguments = wire.dump((job.args, job.kwargs), f"The input of step {job.step!r}")
        async with self._slots:
            child = self._take()
            answer = None
            try:
                if address not in child.loaded:
                    await self._load(child, job, address)
                answer = await self._call(child, job, address, arguments)
            finally:
                if answer is not None and answer.reusable:
                    self._keep(child)
                else:
                    await child.end()
        cause = None if answer.failure is None else wire.unpack_error(answer.failure)
        if answer.limit is not None:
            raise exceeded(f"Step {job.step!r}", answer.limit, job.limits) from cause
        if cause is not None:
            raise cause
        return wire.load_result(job.step, answer.value or b"")

    def _take(self) -> "ChildProcess":
        while self._idle:
            child = self._idle.pop()
            if child.alive():
                if child.retirement is not None:
                    child.retirement.cancel()
                return child
            child.kill()
        from regrow.runtime.isolation.child import ChildProcess

        self._sweep()
        child = ChildProcess()
        self._children.add(child)
        return child

    def _keep(self, child: "ChildProcess") -> None:
        self._idle.append(child)
        child.retirement = asyncio.get_running_loop().call_later(IDLE_TIME, self._retire, child)

    def _retire(self, child: "ChildProcess") -> None:
        self._idle.remove(child)
        child.kill()
        asyncio.get_running_loop().call_later(1, self._sweep)

    def _sweep(self) -> None:
        self._children -= {child for child in self._children if child.killed and child.reap()}

    async def _load(self, child: "ChildProcess", job: Job, address: FunctionAddress) -> None:
        from regrow.runtime.isolation.child import search_path

        await child.connect()
        script = functions.main_script()
        reply = child.request("load", job.step, address, script, search_path(), sys.argv)
        if await supervise(reply, IMPORT_TIME):
            raise DefinitionError(
                f"Step {job.step!r} cannot be imported by a worker process: {address.module} was"
                f" still loading after {IMPORT_TIME:g} s. Move slow work out of its top level."
            )
        if reply.result() is None:
            await child.end()
            raise _died(job, child, f"while it imported {address.module}")
        failure, child.cpu = reply.result()
        if failure is not None:
            raise wire.unpack_error(failure)
        child.loaded.add(address)

    async def _call(
        self, child: "ChildProcess", job: Job, address: FunctionAddress, arguments: bytes
    ) -> wire.WorkerAnswer:
        from regrow.runtime.isolation.confinement import resident

        limits, usage = job.limits, job.usage
        base = None if limits.memory is None else resident(child.pid)

        def inspect() -> BudgetPart | None:
            if not child.alive():  # its socket stays open if it forked
                settle(reply, None)
            elif base is not None and limits.memory is not None:
                # The kernel's limit misses shared mappings.
                grown = (resident(child.pid) or 0) - base
                usage.peak_memory = max(usage.peak_memory or 0, grown)
                if grown > limits.memory + 2 * len(arguments) + 2 * wire.MOST_BYTES:
                    return "memory"
            return None

        refusals: list[RegrowError] = []

        def write(stream: str, blob: bytes) -> None:
            assert job.output is not None
            try:
                (output := job.output()).add(stream, blob)
            except RegrowError as refusal:  # the worker has gone on, and cannot be told
                child.on_write = None
                refusals.append(refusal)
                settle(reply, None)
            else:
                if output.full and child.pause():
                    output.when_room(child.resume)

        child.spent, child.on_write = usage.spent, write
        cpu_before, began = child.cpu, time.monotonic()
        identity = job.step, job.key, job.attempt, wire.plain(job.log_fields)
        reply = child.request("call", address, arguments, limits, identity, carried.gather())
        try:
            limit = await supervise(reply, limits.time, inspect, 0.1 if base is None else 0.02)
            if limit is None and reply.result() is not None:
                answer: wire.WorkerAnswer = reply.result()[0]
                child.cpu, usage.fuel = answer.cpu, answer.fuel
                usage.peak_memory = answer.peak_memory
                return answer
            await child.end()
        except asyncio.CancelledError:
            await child.end()
            raise
        finally:
            child.spent, child.on_write = {}, None
            child.resume()
            usage.wall, usage.cpu = time.monotonic() - began, child.cpu - cpu_before
        if refusals:
            raise refusals[0]
        if limit is None and limits.cpu is not None and child.status == -signal.SIGPROF:
            limit = "cpu"
        if limit is None:
            raise _died(job, child, "in the middle of an attempt")
        raise exceeded(f"Step {job.step!r}", limit, limits)

    async def close(self) -> None:
        self._idle.clear()
        children, self._children = self._children, set()
        for child in children:
            child.kill()
        for child in children:
            await child.end()
        await asyncio.sleep(0)  # transports close on the loop's next pass


def _died(job: Job, child: "ChildProcess", when: str) -> WorkerDied:
    status = child.status or 0
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return WorkerDied(f"The worker process of step {job.step!r} {how} {when}.")
