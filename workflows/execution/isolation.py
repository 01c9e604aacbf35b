"""What a step needs from whoever can run it away from the event loop."""

import inspect
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any, Protocol

from msgspec import Struct

from regrow.actors.interrupt import enter
from regrow.actors.policies import Limits
from regrow.workflows.streams.step_output import StepOutput

# How asyncio refuses a wrapper that makes a task or a future in a thread.
_NEEDS_A_LOOP = ("no running event loop", "There is no current event loop")


class Usage(Struct):
    """What an attempt used. `None` where it was not measured."""

    wall: float = 0.0
    cpu: float | None = None
    fuel: int | None = None
    peak_memory: int | None = None
    spent: dict[str, float] = {}  # by `ctx.spend`


@dataclass(slots=True)
class Job:
    """One attempt of a step, to be run in a thread, a process, a Wasm instance or an executor."""

    isolation: str  # "thread", "process", "wasm", or an executor's name
    step: str
    function: Callable[..., Any]  # as written; its module may hold a Step under the same name
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    limits: Limits
    key: str
    attempt: int
    log_fields: dict[str, object]
    usage: Usage  # filled in by the isolator, whichever way the attempt ends
    output: Callable[[], StepOutput] | None = None  # opens what takes its writes to streams


class Isolator(Protocol):
    def check(
        self, isolation: str, step: str, function: Callable[..., Any], limits: Limits | None = None
    ) -> None:
        """Raise `DefinitionError` if `function` can never run that way."""

    def pool(self, isolation: str) -> tuple[str, int] | None:
        """What runs such steps, in the plural, and how many at once. None if it is not known."""

    async def run(self, job: Job) -> object:
        """Return the function's result, or raise its error or `BudgetExceeded`.

        It enforces all of `job.limits`, `time` included, counted from when a worker takes the job.
        Cancelling it stops the work as far as that isolation can.
        """


async def call_wrapper(isolator: Isolator, job: Job) -> object:
    """Call a plain wrapper of an `async def` in a thread, and await its awaitable on the loop."""

    def call() -> object:
        return enter(job.function, job.args, job.kwargs), copy_context()

    in_thread = replace(job, isolation="thread", function=call, args=(), kwargs={})
    try:
        outcome: Any = await isolator.run(in_thread)
    except RuntimeError as error:
        if not str(error).startswith(_NEEDS_A_LOOP):
            raise
        outcome = call()
    result, variables = outcome
    for variable, value in variables.items():  # the wrapper may have set some for the function
        variable.set(value)
    return await result if inspect.isawaitable(result) else result
