"""Hands each attempt to the pool that its isolation names, making the pool on first use."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from regrow.actors.policies import Limits
from regrow.actors.units import suggestion
from regrow.storage.errors import DefinitionError
from regrow.workflows.execution.isolation import Job

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from regrow.runtime.isolation.processes import Processes
    from regrow.runtime.isolation.threads import Threads

_ENFORCED = {
    "thread": ("cpu", "fuel"),
    "process": ("cpu", "fuel", "memory", "files"),
    "wasm": ("cpu", "fuel", "memory", "files"),
}


class Isolation:
    """The runtime's `Isolator`. The executors stay their owner's to shut down."""

    def __init__(self, executors: "Mapping[str, Executor] | None" = None) -> None:
        self._executors = dict(executors or {})
        self._threads: Threads | None = None
        self._processes: Processes | None = None
        for name, executor in self._executors.items():
            if name == "loop" or name in _ENFORCED:
                raise DefinitionError(
                    f"An executor is named {name!r}, as a built-in isolation is. Rename it."
                )
            if not callable(getattr(executor, "submit", None)):
                raise DefinitionError(
                    f"executors[{name!r}] is {executor!r}. Give a concurrent.futures.Executor."
                )

    def check(
        self, isolation: str, step: str, function: Callable[..., Any], limits: Limits | None = None
    ) -> None:
        self._check_options(isolation, step, function, limits)
        if isolation == "process":
            from regrow.runtime.isolation.processes import check

            check(step, function, limits)
        elif isolation == "wasm":
            function.__regrow_wasm__.check(limits)  # type: ignore[attr-defined]

    def pool(self, isolation: str) -> tuple[str, int] | None:
        if isolation == "process":
            from regrow.runtime.isolation import processes

            return "worker processes", processes.SIZE
        if isolation in self._executors:
            return None
        from regrow.runtime.isolation import threads

        return "threads", threads.SIZE

    async def run(self, job: Job) -> object:
        self._check_options(job.isolation, job.step, job.function, job.limits)
        if job.isolation == "process":
            if self._processes is None:
                from regrow.runtime.isolation.processes import Processes

                self._processes = Processes()
            return await self._processes.run(job)
        if job.isolation in self._executors:
            from regrow.runtime.isolation.executors import run_on

            return await run_on(self._executors[job.isolation], job)
        if self._threads is None:
            from regrow.runtime.isolation.threads import Threads

            self._threads = Threads()
        return await self._threads.run(job)

    async def close(self) -> None:
        """End every worker process, and every thread that can be ended."""
        processes, threads = self._processes, self._threads
        self._processes = self._threads = None
        try:
            if processes is not None:
                await processes.close()
        finally:
            if threads is not None:
                await threads.close()

    def _check_options(
        self, isolation: str, step: str, function: Callable[..., Any], limits: Limits | None
    ) -> None:
        if isolation not in _ENFORCED and isolation not in self._executors:
            known = ["loop", *_ENFORCED, *self._executors]
            raise DefinitionError(
                f"Step {step!r} has isolation={isolation!r}, which is not one of"
                f" {', '.join(map(repr, known))}.{suggestion(isolation, known)}"
                " An executor gets its name in Runtime(executors=...)."
            )
        if (isolation == "wasm") != hasattr(function, "__regrow_wasm__"):
            raise DefinitionError(
                f"Step {step!r} has isolation={isolation!r}, but 'wasm' goes with wasm_function()"
                " and wasm_command(), and they with nothing else. Leave the option out."
            )
        enforced = _ENFORCED.get(isolation, ())
        for limit in ("cpu", "fuel", "memory", "files"):
            if getattr(limits, limit, None) is not None and limit not in enforced:
                raise DefinitionError(
                    f"Step {step!r} has a {limit} budget, which isolation={isolation!r} cannot"
                    " enforce. Use isolation='process', or drop that limit."
                )
