"""When a run that has nothing to do leaves memory, and the timers that wake it."""

from functools import partial
from typing import TYPE_CHECKING

from regrow.storage.tables.runs import RUNS
from regrow.workflows.execution import state

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

# An idle run stays in memory for a moment, since the next signal is often close behind. The longer
# its journal, the more a replay costs, and the longer it stays.
LINGER = 0.2
LINGER_PER_CALL = 0.001
MOST_IDLE = 1_000


def review(run: "Execution") -> None:
    """It has done all that it can for now. Publish that, and arrange for what comes next."""
    loaded = run.engine.loaded
    if run.gone or run.busy:
        return
    state.publish(run)
    loaded.settled(run)
    run.engine.deadlocks.review(run)
    if _in_use(run):
        run.idle_since = None
        loaded.idle.pop(run.id, None)
        if not run.final:
            _wake_at(run, _next_due(run))
        return
    if run.body is None or run.leaving:
        park(run)
        return
    run.idle_since = run.engine.wall()
    loaded.idle.pop(run.id, None)
    loaded.idle[run.id] = run
    until = run.idle_since + _linger(run)
    due = _next_due(run)
    _wake_at(run, until if due is None else min(due, until))
    while len(loaded.idle) > MOST_IDLE:
        _park_if_idle(loaded.idle.popitem(last=False)[1])


def _in_use(run: "Execution") -> bool:
    return bool(run.attempts or run.operations or run.pins) or run.id in run.engine.loaded.visits


def _can_go_on(run: "Execution") -> bool:
    return run.owes and not run.halted


def _linger(run: "Execution") -> float:
    return LINGER + LINGER_PER_CALL * len(run.journal.calls)


def _next_due(run: "Execution") -> float | None:
    due = None if run.halted else run.waits.next_due()
    if run.damage is not None or run.journal.stopped_by("deadline"):
        return due
    return run.deadline if due is None else min(due, run.deadline)


def _wake_at(run: "Execution", due: float | None) -> None:
    # A timer that is too early only costs a look, so it is left alone.
    if due is not None and (run.timer is None or due < run.timer_due):
        if run.timer is not None:
            run.timer.cancel()
        delay = max(due - run.engine.wall(), 0.0)
        woken = partial(run.guarded, _woken, run)
        run.timer, run.timer_due = run.engine.clock.call_later(delay, woken), due


def _woken(run: "Execution") -> None:
    run.timer = None
    if run.gone or run.busy:
        return
    now, due = run.engine.wall(), _next_due(run)
    if due is not None and due <= now:
        run.poke()
    elif run.idle_since is None:
        review(run)
    elif (until := run.idle_since + _linger(run)) > now:
        _wake_at(run, until if due is None else min(due, until))
    else:
        _park_if_idle(run)


def _park_if_idle(run: "Execution") -> None:
    run.idle_since = None
    if not (run.gone or run.busy or _in_use(run) or _can_go_on(run)):
        park(run)


def park(run: "Execution") -> None:
    """Leave memory. From here on it costs its rows, and one stored timer."""
    engine = run.engine
    run.drop_body()  # first, since its `finally` blocks may leave it stuck
    if not run.final:
        stuck_on_code = run.detail.stuck_on in ("code", "store")
        awake = stuck_on_code or run.workflow is None or _can_go_on(run)
        if awake != run.awake:
            engine.writer.update(RUNS, (run.id,), awake=int(awake))
        engine.set_alarm(run, _next_due(run))
        if run.parent is not None and run.parent_call is not None and not run.parent.gone:
            if run.parent_call.number in run.parent.journal.open:
                run.parent.journal.write(run.parent_call)  # with this run's totals
    engine.loaded.evict(run)
