"""What it means when a body returns, raises or is stopped."""

import asyncio
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from regrow.actors.interrupt import enter
from regrow.storage.errors import DefinitionError, EncodingError, RegrowError, Rejected
from regrow.workflows.replay.request import Request
from regrow.workflows.replay.sites import line_to_show
from regrow.workflows.specs import StepSpec
from regrow.workflows.store.kinds import ATTEMPT
from regrow.workflows.store.records import StuckOn


class ContinueAsNew(BaseException):
    """Raised by `flow.continue_as_new`. No `except Exception` stops it."""

    def __init__(self, input: bytes) -> None:
        super().__init__()
        self.input = input


@dataclass(slots=True)
class Ending:
    kind: Literal["completed", "continued", "failed", "cancelled", "stuck"]
    value: bytes | None = None  # the result, the next generation's input, or a stop's error
    error: BaseException | None = None
    reason: str = ""
    stuck_on: StuckOn = "code"
    culprits: list[int] = field(default_factory=list)


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error


def lineage(error: BaseException) -> Iterator[BaseException]:
    """`error`, its members, and all that they were raised from or while handling."""
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        if (one := stack.pop()) is not None and id(one) not in seen:
            seen.add(id(one))
            yield one
            stack += (one.__cause__, one.__context__)
            if isinstance(one, BaseExceptionGroup):
                stack += one.exceptions


def judge(
    error: BaseException,
    number_of: Callable[[BaseException], int | None],
    fail_on: tuple[type[Exception], ...],
    undone: bool = False,
) -> Ending:
    """`number_of` gives the recorded call that raised an error, if one did.

    A run of store format 1 may have begun to be `undone` for a refusal, and must finish that.
    """
    found = list(leaves(error))
    culprits = [number for one in lineage(error) if (number := number_of(one)) is not None]
    failures = []
    for leaf in found:
        if isinstance(leaf, DefinitionError | EncodingError) and not undone:
            return Ending("stuck", error=leaf, culprits=culprits)
        if isinstance(leaf, (Rejected, RegrowError, *fail_on)) or number_of(leaf) is not None:
            failures.append(leaf)
        elif not isinstance(leaf, asyncio.CancelledError | ContinueAsNew):
            return Ending("stuck", error=leaf, culprits=culprits)
    if failures:
        first = next((leaf for leaf in failures if not isinstance(leaf, Rejected)), failures[0])
        return Ending("failed", error=first, culprits=culprits)
    for leaf in found:
        if isinstance(leaf, ContinueAsNew):
            return Ending("continued", leaf.input)
    # Right after a stop, and a bug otherwise: the body awaited a task that it had cancelled.
    return Ending("stuck", error=found[0])


def refused_step(
    requests: Iterable[Request], objection: Callable[[StepSpec], str | None]
) -> Ending | None:
    """The ending of a body that asks for a step which can never work."""
    for request in requests:
        if request.kind.launch is ATTEMPT and not request.withdrawn:
            open = request.call is None or request.call.outcome is None
            if open and (reason := objection(request.target)) is not None:
                return Ending("stuck", error=DefinitionError(reason), reason=reason)
    return None


def summary(error: BaseException) -> str:
    try:
        text = enter(str, (error,), {}).encode("utf-8", "backslashreplace").decode()
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def raised_at(error: BaseException) -> str | None:
    """`file:line` of the innermost frame of the user's own code in its traceback."""
    return line_to_show(traceback.walk_tb(error.__traceback__))
