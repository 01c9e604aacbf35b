"""A run's usage, and the deadline, `max_steps`, quotas and limits that its child runs share."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from regrow.actors.errors import ResourceExhausted
from regrow.actors.policies import Limit, Limits
from regrow.workflows.admission.accounts import Account
from regrow.workflows.admission.messages import names_in
from regrow.workflows.execution.run_permits import RunPermits
from regrow.workflows.specs import StepSpec
from regrow.workflows.store.records import ResourceUsage, add_usage, used
from regrow.workflows.store.wording import moment, quantity

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

# Calls that are not steps (asks, sleeps, waits) fill the journal too, so they have a bound.
CALLS_PER_STEP = 10
LEAST_CALLS = 1_000
_COUNT_FUEL = ("loop", "thread", "process", "wasm")
_MORE_STEPS = "Raise max_steps, or start afresh now and then with flow.continue_as_new."


class RunLimits:
    __slots__ = ("usage", "metered", "run_permits", "_run", "_account", "_most")

    def __init__(self, run: "Execution") -> None:
        self._run = run
        self._account: Account | None = None
        self._most = 0 if run.workflow is None else run.workflow.max_steps
        # Whether a quota may need more than its count of steps.
        self.metered = run.state.parent is not None or bool(run.workflow and run.workflow.quota)
        self.run_permits: RunPermits | None = None  # only if it has to do with a `Limit`
        if run.state.permit is not None or run.state.detail.turns:
            self.permits()
        self.recount()

    def recount(self) -> None:
        self.usage = self._run.journal.usage()
        if (carried := self._run.state.detail.carried) is not None:
            add_usage(self.usage, carried)

    def account(self) -> Account:
        if self._account is None:
            run = self._run
            above = None if run.parent is None else run.parent.limits.account()
            capacity = run.workflow.capacity if run.workflow is not None else {}
            standing = run.state.group, run.state.priority
            self._account = run.host.admission.account(capacity, above, *standing)
        return self._account

    def permits(self) -> RunPermits:
        if self.run_permits is None:
            self.run_permits = RunPermits(self._run.host.permits, self._run.state)
        return self.run_permits

    def held_limits(self) -> tuple[Limit, ...]:
        """Those of its workflow, and of the workflows above it."""
        run = self._run
        own = () if run.workflow is None else run.workflow.shared_limits
        return own if run.parent is None else own + run.parent.limits.held_limits()

    def seek_permit(self) -> bool:
        """True if its workflow's `limits` let it start. Its ancestors' permits cover it."""
        run = self._run
        wanted = () if run.workflow is None else run.workflow.shared_limits
        above = run.parent
        while wanted and above is not None:
            covered, above = names_in(above.state.detail.holds), above.parent
            wanted = tuple(limit for limit in wanted if limit.name not in covered)
        return (not wanted and self.run_permits is None) or self.permits().seek(wanted)

    def _bound_by(self) -> Iterator["Execution"]:
        """The run and the ancestors whose limits hold for it. None holds for an undo action."""
        one: Execution | None = self._run
        while one is not None and not one.undoing:
            yield one
            one = one.parent

    def check_deadline(self) -> None:
        run, deadline = self._run, self._run.state.deadline
        if deadline <= run.host.wall() and not run.journal.stopped_by("deadline"):
            if run.parent is not None:
                run.parent.limits.check_deadline()  # so that it fails for that, and not its child
            error = TimeoutError(f"Run {run.id!r} passed its deadline of {moment(deadline)}.")
            run.lifecycle.stop("deadline", error)

    def charge(self, usage: ResourceUsage) -> None:
        self.share(usage)
        self.check_quotas()

    def share(self, usage: ResourceUsage) -> None:
        """Add to the totals of the run and of its ancestors."""
        add_usage(self.usage, usage)
        run = self._run
        if run.parent is not None and run.parent_call is not None:
            run.parent_call.add_usage(usage)
            run.parent.limits.share(usage)

    def check_quotas(self) -> None:
        for one in self._bound_by():
            for resource, quota in one.workflow.quota.items() if one.workflow else ():
                if (total := used(one.limits.usage, resource)) > quota:
                    self._exhaust(
                        one,
                        f"has used {quantity(total)} of {resource!r}, which is past its quota of "
                        f"{quantity(quota)}. Raise the workflow's quota if it needs more.",
                    )
                    return

    def count_step(self) -> bool:
        """As `count_call`, if no limit is near and no quota applies. Else it counts nothing."""
        run, usage = self._run, self.usage
        journal, most = run.journal, self._most
        if self.metered or journal.stops or len(journal.calls) >= most or usage.steps >= most:
            return False
        usage.steps += 1
        return True

    def count_call(self, arguments: bytes | None, is_work: bool) -> bytes | None:
        """If it is work that may not start, returns the stored error that says why."""
        run = self._run
        if self.metered and arguments is not None:
            self.charge(ResourceUsage(storage=len(arguments)))
        # No limit is near for a run on its own that has made fewer calls than it may make steps.
        most = self._most
        if run.parent is not None or len(run.journal.calls) >= most or self.usage.steps >= most:
            self._check_counts(is_work)
        if not is_work:
            return None
        if run.journal.stops and not run.undoing:
            for stop in run.journal.stops:
                if stop.name == "limit":
                    return stop.outcome
        if run.parent is None:
            self.usage.steps += 1
        else:
            self.share(ResourceUsage(steps=1))
        return None

    def _check_counts(self, is_work: bool) -> None:
        calls = len(self._run.journal.calls)
        for one in self._bound_by():
            if one.workflow is None:
                continue
            most, carried = one.workflow.max_steps, one.state.detail.carried
            if is_work and one.limits.usage.steps - (carried.steps if carried else 0) >= most:
                self._exhaust(one, f"has reached its max_steps of {most:,}. {_MORE_STEPS}")
            elif one is self._run and calls >= max(most * CALLS_PER_STEP, LEAST_CALLS):
                text = f"has made {calls:,} calls, the most for its max_steps. {_MORE_STEPS}"
                self._exhaust(one, text)

    def _exhaust(self, owner: "Execution", text: str) -> None:
        for one in self._bound_by():
            one.lifecycle.stop("limit", ResourceExhausted(f"Run {owner.id!r} {text}"))
            if one is owner:
                return

    def for_step(self, step: StepSpec) -> Limits:
        """Fuel is counted only under a limit, so a quota of it becomes the step's."""
        if not self.metered or step.limits.fuel is not None or step.isolation not in _COUNT_FUEL:
            return step.limits
        left = self.left("fuel")
        return step.limits if left is None else replace(step.limits, fuel=max(int(left), 0) + 1)

    def left(self, resource: str) -> float | None:
        """Of the tightest quota that holds for the run, if one does."""
        rests = [
            one.workflow.quota[resource] - used(one.limits.usage, resource)
            for one in self._bound_by()
            if one.workflow is not None and resource in one.workflow.quota
        ]
        return min(rests, default=None)
