"""A run's deadline, `max_steps` and quotas, which its child runs share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from regrow.actors.errors import ResourceExhausted
from regrow.workflows.store.records import ResourceUsage, add_usage, used
from regrow.workflows.store.wording import moment, quantity

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

# Calls that are not steps (asks, sleeps, waits) fill the journal too, so they have a bound.
CALLS_PER_STEP = 10
LEAST_CALLS = 1_000


def undoing(run: "Execution") -> bool:
    return run.detail.undone if run.body is None else run.body.phase == "undo"


def _bound(run: "Execution") -> Iterator["Execution"]:
    """`run` and the ancestors whose limits hold for it. None holds for an undo action."""
    one: Execution | None = run
    while one is not None and not undoing(one):
        yield one
        one = one.parent


def check_deadline(run: "Execution") -> None:
    if run.deadline <= run.engine.wall() and not run.journal.stopped_by("deadline"):
        if run.parent is not None:
            check_deadline(run.parent)  # so that it fails for that, and not for its child
        error = TimeoutError(f"Run {run.id!r} passed its deadline of {moment(run.deadline)}.")
        run.stop("deadline", error)


def charge(run: "Execution", usage: ResourceUsage) -> None:
    share(run, usage)
    check_quotas(run)


def share(run: "Execution", usage: ResourceUsage) -> None:
    """Add to the totals of `run` and of its ancestors."""
    add_usage(run.usage, usage)
    if run.parent is not None and run.parent_call is not None:
        detail = run.parent_call.ensure_detail()
        detail.usage = detail.usage or ResourceUsage()
        add_usage(detail.usage, usage)
        share(run.parent, usage)


def check_quotas(run: "Execution") -> None:
    for one in _bound(run):
        for resource, quota in one.workflow.quota.items() if one.workflow else ():
            if (total := used(one.usage, resource)) > quota:
                _exhaust(
                    run,
                    one,
                    f"has used {quantity(total)} of {resource!r}, which is past its quota of "
                    f"{quantity(quota)}. Raise the workflow's quota if it needs more.",
                )
                return


def refusal(run: "Execution", is_work: bool) -> bytes | None:
    """Count one more call. If it is work that may not start, the stored error that says why."""
    for one in _bound(run):
        if one.workflow is None:
            continue
        most = one.workflow.max_steps
        earlier = one.detail.carried.steps if one.detail.carried is not None else 0
        advice = "Raise max_steps, or start afresh now and then with flow.continue_as_new."
        if is_work and one.usage.steps - earlier >= most:
            _exhaust(run, one, f"has reached its max_steps of {most:,}. {advice}")
        elif one is run and len(run.journal.calls) >= max(most * CALLS_PER_STEP, LEAST_CALLS):
            calls = len(run.journal.calls)
            _exhaust(run, one, f"has made {calls:,} calls, the most for its max_steps. {advice}")
    if is_work and run.journal.stops and not undoing(run):
        return next((stop.outcome for stop in run.journal.stops if stop.name == "limit"), None)
    return None


def _exhaust(run: "Execution", owner: "Execution", text: str) -> None:
    for one in _bound(run):
        one.stop("limit", ResourceExhausted(f"Run {owner.id!r} {text}"))
        if one is owner:
            return


def fuel_left(run: "Execution") -> int | None:
    left = [
        one.workflow.quota["fuel"] - used(one.usage, "fuel")
        for one in _bound(run)
        if one.workflow is not None and "fuel" in one.workflow.quota
    ]
    return max(int(min(left)), 0) + 1 if left else None
