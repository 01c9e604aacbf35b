"""Child runs. A child lives on its parent's shard, and its parent is in memory whenever it is.

So a child starts, reports and ends by plain calls, each of which commits with both runs' rows.
"""

from functools import partial
from typing import TYPE_CHECKING

from regrow.actors.errors import ResourceExhausted
from regrow.storage.codec import encode_error
from regrow.workflows.specs import WorkflowSpec
from regrow.workflows.store.journal import Call
from regrow.workflows.store.kinds import CHILD
from regrow.workflows.store.names import call_of_child, child_id
from regrow.workflows.store.records import CommandOptions, ResourceUsage, add_usage, sum_usage

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

MOST_NESTED = 50
PARENT = "its parent"  # who a command is by


class Children:
    """A parent's side of its child runs."""

    __slots__ = ("_run",)

    def __init__(self, run: "Execution") -> None:
        self._run = run

    def launch(self, workflow: WorkflowSpec, call: Call) -> None:
        run = self._run
        if call.status == "running":
            return
        depth, above = 0, run.parent
        while above is not None:
            depth, above = depth + 1, above.parent
        if depth >= MOST_NESTED:
            error = ResourceExhausted(
                f"Child runs nest {MOST_NESTED} deep at most, and {call.name} would be one more. "
                "Use a loop, or flow.continue_as_new."
            )
            run.close(call, "failed", encode_error(error))
        elif (earlier := call.ensure_detail().child) is None:
            self._start(workflow, call)
        else:  # its parent has been retried
            run.residency.pin()
            run.host.loaded.visit(earlier, partial(self._revisit, workflow, call), deep=True)

    def _revisit(self, workflow: WorkflowSpec, call: Call, child: "Execution | None") -> None:
        run = self._run
        run.residency.unpin()
        if (
            call.status == "pending"
            and call.number in run.journal.open
            and not run.residency.evicted
        ):
            if child is None or child.parent is None or not child.lifecycle.resumable:
                self._start(workflow, call)
            else:
                call.start(counted=False)
                run.journal.write(call)
                child.lifecycle.retry(CommandOptions(by=PARENT))
        run.poke()  # in any case, since this visit may be all that has kept it in memory

    def _start(self, workflow: WorkflowSpec, call: Call) -> None:
        run, state, now = self._run, self._run.state, self._run.host.wall()
        call.launch(now)
        call.start()
        id = child_id(run.id, state.generation, call.number, call.attempts)
        call.set_child(id, "running")
        if call.name != workflow.name:
            call.set_work(workflow.name)
        run.journal.write(call)
        left = workflow.deadline if run.undoing else min(workflow.deadline, state.deadline - now)
        start = workflow.start_command(call.arguments or b"", left)
        start.group, start.priority = state.group, state.priority
        run.host.loaded.create(id, start, state.baggage, run)

    def adopt(self, child: "Execution") -> None:
        """Link `child` to the call that waits for it, if one does."""
        run = self._run
        call = run.journal.open.get(call_of_child(child.id) or 0)
        if call is None or call.detail is None or call.detail.child != child.id:
            return
        child.set_parent(run, call)
        run.residency.pin()
        # The parent's copy of the child's totals is only as new as its last write.
        behind = sum_usage(child.limits.usage)
        add_usage(behind, call.detail.usage or ResourceUsage(), -1)
        if behind.steps > 0 or behind.storage > 0:
            call.add_usage(behind)
            run.limits.share(behind)

    def running(self) -> list[Call]:
        calls = self._run.journal.open.values()
        return [call for call in calls if call.kind.launch is CHILD and call.status == "running"]

    def command(self, call: Call, command: str, accept_changes: bool = False) -> None:
        if call.detail is not None and call.detail.child is not None:
            self._run.host.send(call.detail.child, command, CommandOptions(accept_changes, PARENT))

    def call_for(self, child: "Execution") -> Call | None:
        """The call that still waits for `child`. Another may have taken its number since."""
        run, call = self._run, child.parent_call
        if call is None or run.residency.evicted or run.journal.open.get(call.number) is not call:
            return None
        return call if call.ensure_detail().child == child.id else None

    def changed(self, child: "Execution", reason: str | None) -> None:
        """`child` has a new status."""
        run, state = self._run, child.state
        if (call := self.call_for(child)) is None:
            return
        call.set_child(child.id, state.status)
        call.note(reason)
        if not state.final:
            run.journal.write(call)
            run.poke()
            return
        run.limits.check_deadline()
        run.limits.check_quotas()
        if state.status == "cancelled" and self._withdrawn(call):
            run.close(call, "cancelled", None)
        else:
            run.close(call, "completed" if state.status == "completed" else "failed", state.outcome)

    def _withdrawn(self, call: Call) -> bool:
        run = self._run
        request = run.body.waiting.get(call.number) if run.body is not None else None
        return bool(run.journal.stops) if request is None else request.withdrawn
