"""Child runs. A child lives on its parent's shard, and its parent is in memory whenever it is.

So a child starts, reports and ends by plain calls, each of which commits with both runs' rows.
"""

from functools import partial
from typing import TYPE_CHECKING

from regrow.actors.errors import ResourceExhausted
from regrow.storage.codec import encode_error
from regrow.workflows.execution import limits
from regrow.workflows.replay.request import Request
from regrow.workflows.store.journal import Call
from regrow.workflows.store.names import call_of_child, child_id
from regrow.workflows.store.records import CommandOptions, ResourceUsage, add_usage

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

MOST_NESTED = 50
PARENT = "its parent"  # who an order is by


def launch(run: "Execution", request: Request, call: Call) -> None:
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
        _start(run, request, call)
    else:  # its parent has been retried
        run.pins += 1
        run.engine.loaded.visit(earlier, partial(_revisit, run, request, call), deep=True)


def _revisit(run: "Execution", request: Request, call: Call, child: "Execution | None") -> None:
    run.pins -= 1
    if call.status != "pending" or call.number not in run.journal.open or run.gone:
        run.poke()  # this visit may be all that has kept it in memory
        return
    if child is None or child.parent is None or not child.resumable:
        _start(run, request, call)
    else:
        call.status = "running"
        run.journal.write(call)
        run.engine.control.take_up(child, CommandOptions(by=PARENT))
    run.poke()


def _start(run: "Execution", request: Request, call: Call) -> None:
    workflow, now = request.target, run.engine.wall()
    call.attempts += 1
    call.status, call.started = "running", call.started or now
    detail = call.ensure_detail()
    detail.child = id = child_id(run.id, run.generation, call.number, call.attempts)
    detail.child_status = "running"
    if call.name != workflow.name:
        detail.step = workflow.name
    run.journal.write(call)
    left = workflow.deadline if limits.undoing(run) else min(workflow.deadline, run.deadline - now)
    start = workflow.start_letter(call.arguments or b"", left)
    run.engine.loaded.create(id, start, run.baggage, run)


def adopt(parent: "Execution", child: "Execution") -> bool:
    """Link `child` to the call that waits for it. False if none does."""
    call = parent.journal.open.get(call_of_child(child.id) or 0)
    if call is None or call.detail is None or call.detail.child != child.id:
        return False
    child.parent, child.parent_call = parent, call
    parent.pins += 1
    # The parent's copy of the child's totals is only as new as its last write.
    behind = ResourceUsage()
    add_usage(behind, child.usage)
    add_usage(behind, call.detail.usage or ResourceUsage(), -1)
    if behind.steps > 0 or behind.storage > 0:
        call.detail.usage = call.detail.usage or ResourceUsage()
        add_usage(call.detail.usage, behind)
        limits.share(parent, behind)
    return True


def tell(run: "Execution", call: Call, order: str, accept_changes: bool = False) -> None:
    if call.detail is not None and call.detail.child is not None:
        run.engine.send(call.detail.child, order, CommandOptions(accept_changes, PARENT))


def running(run: "Execution") -> list[Call]:
    return [c for c in run.journal.open.values() if c.kind == "child" and c.status == "running"]


def report(child: "Execution", reason: str | None = None) -> None:
    """Let its parent know where it stands."""
    parent, call = child.parent, child.parent_call
    if parent is None or call is None or parent.gone or call.number not in parent.journal.open:
        return
    detail = call.ensure_detail()
    detail.child_status, detail.note = child.status, reason
    if not child.final:
        parent.journal.write(call)
        parent.poke()
        return
    limits.check_deadline(parent)
    limits.check_quotas(parent)
    if child.status == "completed":
        parent.close(call, "completed", child.outcome)
    elif child.status == "cancelled" and _withdrawn(parent, call):
        parent.close(call, "cancelled", None)
    else:
        parent.close(call, "failed", child.outcome)


def _withdrawn(parent: "Execution", call: Call) -> bool:
    request = parent.body.waiting.get(call.number) if parent.body is not None else None
    return bool(parent.journal.stops) if request is None else request.withdrawn
