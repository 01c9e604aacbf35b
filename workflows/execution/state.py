"""Where a run stands: its status, and how it gets stuck, continues as new or ends."""

from functools import partial
from typing import TYPE_CHECKING

from regrow.storage.codec import decode_error, describe_error, encode_error
from regrow.storage.errors import Rejected
from regrow.storage.tables.runs import CALLS, RUNS
from regrow.workflows.errors import RunCancelled, RunFailed, RunStuck
from regrow.workflows.execution import children, launching
from regrow.workflows.replay.body import Body
from regrow.workflows.replay.endings import Ending, summary
from regrow.workflows.store.journal import Journal
from regrow.workflows.store.records import ResourceUsage, RunStatus, add_usage
from regrow.workflows.store.wording import without_values

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution


def seek_place(run: "Execution") -> None:
    """Start it, if its workflow's `concurrency` allows."""
    if run.workflow is None or run.detail.paused:
        return
    gate = run.engine.gates.get(run.name) if run.parent_id is None else None
    # One that is leaving would keep its place here for ever. It lines up where it is taken up.
    if gate is None or (not run.leaving and gate.enter(run.id)):
        run.started = run.engine.wall()
        run.engine.writer.update(RUNS, (run.id,), started=run.started)


def _status(run: "Execution") -> tuple[RunStatus, str | None]:
    """Also why it is stuck, if that is because of a child."""
    if run.detail.stuck_on is not None:
        return "stuck", None
    if run.detail.paused or (run.paused and not run.journal.stops):
        return "paused", None
    if run.started is None:
        return "pending", None
    active: RunStatus = "undoing" if run.detail.undone else "running"
    if run.workflow is None:
        return ("waiting" if active == "running" else active), None
    if run.owes or run.attempts:
        return active, None
    stuck = None
    for call in run.journal.open.values():
        detail = call.detail
        if call.kind in ("sleep", "wait") or call.loose:
            continue
        if detail is None or not (detail.child_status or call.watching):
            return active, None
        if detail.child_status == "stuck":
            stuck = stuck or f"its child is stuck. {detail.note}"
        elif detail.child_status in ("running", "undoing"):
            return active, None
    if stuck is not None:
        return "stuck", stuck
    return ("undoing" if run.detail.undone else "waiting"), None


def publish(run: "Execution") -> None:
    """Bring its row up to date."""
    if run.final:
        return
    status, reason = _status(run)
    if status == run.status:
        return
    run.status = status
    if reason is not None:
        run.outcome = encode_error(RunStuck(f"Run {run.id!r} is stuck: {reason}"))
    elif status != "stuck":
        run.outcome = None
    now = run.engine.wall()
    run.engine.writer.update(RUNS, (run.id,), status=status, outcome=run.outcome, updated=now)
    if status == "stuck":
        _announce_stuck(run)
    else:
        children.report(run)


def _announce_stuck(run: "Execution") -> None:
    children.report(run, describe_error(run.outcome or b"")[1])
    run.engine.outcomes.announce(run)


def get_stuck(run: "Execution", ending: Ending) -> None:
    error = RunStuck(f"Run {run.id!r} is stuck: {ending.reason}")
    error.__cause__ = ending.error
    run.detail.stuck_on, run.detail.culprits = ending.stuck_on, ending.culprits
    run.status, run.outcome, run.accepting = "stuck", encode_error(error), False
    run.save(status="stuck", outcome=run.outcome)
    run.halt()
    log = partial(run.log().error, "a run is stuck", reason=without_values(ending.reason))
    try:
        log(exc_info=ending.error)
    except Exception:  # the user's error cannot be formatted
        log()
    if run.engine.observers:
        observed = RunStuck(without_values(str(error)))
        observed.__cause__ = ending.error
        run.observe("run_stuck", error=observed)
    _announce_stuck(run)


def conclude(run: "Execution", body: Body) -> None:
    """Its body has ended, and so have its undo actions."""
    ending = body.ending
    assert ending is not None and run.workflow is not None
    if ending.kind != "continued":
        finish(run, ending)
        return
    assert ending.value is not None
    _close_leftovers(run, "cancel")
    run.drop_body(ended=True)
    detail = run.detail
    carried = run.journal.usage()
    add_usage(carried, detail.carried or ResourceUsage())
    detail.carried, detail.first_input = carried, detail.first_input or run.input
    run.usage = ResourceUsage()
    add_usage(run.usage, carried)
    cancelled = run.journal.stopped_by("cancel")  # too late for the body that has just ended
    run.engine.writer.delete(CALLS, run.id)
    run.journal = Journal(run.id, run.engine.writer)
    run.generation, run.input, run.version = run.generation + 1, ending.value, run.workflow.version
    run.save(generation=run.generation, input=run.input, version=run.version)
    if cancelled:
        run.stop("cancel", None)


def _close_leftovers(run: "Execution", order: str) -> None:
    """Calls that no body waits for: those of older code, or of a run that is abandoned."""
    orphans = children.running(run)
    launching.stop_watching(run, every=True)
    for attempt in reversed(list(run.attempts.values())):
        attempt.drop()
    for call in list(run.journal.open.values()):
        run.journal.close(call, "cancelled", None, run.engine.wall())
    for call in orphans:  # last, since a child in memory reports back at once
        children.tell(run, call, order)


def finish(run: "Execution", ending: Ending, order: str = "cancel") -> None:
    engine, error = run.engine, None
    if run.journal.open:
        _close_leftovers(run, order)
    run.drop_body(ended=True)
    if ending.kind == "completed":
        run.status, run.outcome = "completed", ending.value
    else:
        error = _error_of(run, ending)
        run.outcome = encode_error(error)
        # Last, since reading the user's error may fail, which must leave the run stuck.
        run.status = "failed" if ending.kind == "failed" else "cancelled"
    if not run.resumable:  # else a retry may yet wait for them
        run.waits.discard_signals()
    detail, watchers = run.detail, run.detail.watchers
    detail.culprits, detail.watchers = ending.culprits, []
    detail.paused, detail.stuck_on, detail.waits_for = False, None, None
    run.awake = run.owes = False
    run.save(status=run.status, outcome=run.outcome, ended=engine.wall(), awake=0)
    if run.has_timer:
        engine.set_alarm(run, None)
    for watcher in watchers:
        engine.answer_watcher(watcher, run)
    children.report(run)
    if (gate := engine.gates.get(run.name)) is not None:
        gate.leave(run.id)
    engine.outcomes.announce(run)
    engine.durations.save()
    if isinstance(error, RunFailed):
        run.log().warning("a run failed", reason=str(error))
    if engine.observers:
        run.observe("run_ended", error=error)


def _error_of(run: "Execution", ending: Ending) -> BaseException:
    if ending.kind == "cancelled":
        return RunCancelled(f"Run {run.id!r} was {ending.reason or 'cancelled'}.")
    cause = ending.error or decode_error(ending.value or b"")
    if isinstance(cause, Rejected):
        return cause
    error = RunFailed(f"Run {run.id!r} failed: {summary(cause)}")
    error.__cause__ = cause
    return error
