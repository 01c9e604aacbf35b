"""The one hook by which metrics, traces, alerts and simulations follow runs and their steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from regrow.workflows.execution.isolation import Usage

RunEventKind: TypeAlias = Literal[
    "run_started", "run_stuck", "run_ended", "step_started", "step_ended"
]


@dataclass(slots=True)
class RunEvent:
    """Reported as it happens, which is before it is committed. Times are seconds since 1970."""

    kind: RunEventKind
    run: str
    workflow: str
    parent: str | None
    baggage: bytes | None
    time: float
    started: float  # of the run, or of the step's attempt
    status: str  # the run's; or for an attempt "running", "completed", "failed" or "cancelled"
    step: str | None = None
    key: str | None = None  # the call's `ctx.key`
    attempt: int = 0
    usage: Usage | None = None
    error: BaseException | None = None


Observer: TypeAlias = Callable[[RunEvent], object]
