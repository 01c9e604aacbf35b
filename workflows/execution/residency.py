"""What keeps a run in memory, when it is evicted, and the timers that wake it."""

from functools import partial
from typing import TYPE_CHECKING

from regrow.actors.clock import Cancellable
from regrow.workflows.execution.run_permits import RunPermits

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

# With more runs in memory and more permits waited for, a run whose steps all wait for a `Limit`
# is evicted until its turn. A long journal would cost too much to replay at each step.
MOST_WAITING = 1_000
_MOST_CALLS_TO_REPLAY = 1_000


class Residency:
    __slots__ = (
        "evicted", "evicting", "steady", "pins", "due", "_run", "_alarm", "_timer", "_idle_until",
    )  # fmt: skip

    def __init__(self, run: "Execution") -> None:
        self._run = run
        self.evicted = True  # it is not among the loaded runs, so it must write nothing
        self.evicting = False  # it starts nothing more in this process
        # The last review found it running steps, and since then it has only gone from one to the
        # next. So another review would find nothing to change.
        self.steady = False
        self.pins = 0  # its child runs that are in memory or on their way there, and need it here
        self._alarm = False  # there may be a stored timer for it
        self._timer: Cancellable | None = None
        self.due = 0.0  # of that timer; while it is `steady`, no wait or deadline ends sooner
        self._idle_until: float | None = None  # while it is among its host's `idle` runs

    def move_in(self, *, evicting: bool, from_store: bool) -> None:
        self.evicted, self.evicting, self._alarm = False, evicting, from_store

    def begin_evicting(self) -> None:
        self.evicting, self.steady = True, False

    def unsettle(self) -> None:
        self.steady = False

    def pin(self) -> None:
        self.pins += 1

    def unpin(self) -> None:
        """The caller goes on to `review`, or to poke the run."""
        self.pins -= 1

    def cancel_alarm(self) -> None:
        if self._alarm:
            self._run.host.set_alarm(self._run.id, None)

    def review(self) -> None:
        """It has done all that it can for now. Publish that, and arrange for what comes next."""
        run = self._run
        host, state, self.steady = run.host, run.state, False
        if self.evicted or run.busy:
            return
        run.lifecycle.publish()
        host.loaded.came_to_rest(run)
        if self._idle_until is not None:
            self._end_idling()
        if (permits := run.limits.run_permits) is not None:
            if permits.has_unused:
                self._drop_unused(permits)
            if host.permits.waiting > MOST_WAITING and self._wait_in_store(permits):
                return
        if run.attempts or self._in_use():
            if not state.final:
                self._wake_at(self._next_due())
            self.steady = self._only_runs_steps()
        elif run.body is None or self.evicting:
            self._store_and_evict()
        else:
            stay = host.idle.add(run.id, run.journal, run.body.loop.made)
            self._idle_until = host.wall() + stay
            self._wake_at(self._next_due(), self._idle_until)
            for id in host.idle.take_excess():
                host.loaded.runs[id].residency._evict_if_idle()

    def _only_runs_steps(self) -> bool:
        run = self._run
        state, permits = run.state, run.limits.run_permits
        return bool(run.attempts) and state.status == "running" and not (
            self.evicting or run.busy or run.has_pending_work or run.journal.stops
            or state.accept_changes or run.parent or run.waits.questions
            or (permits is not None and permits.has_unused)
        )  # fmt: skip

    def _drop_unused(self, permits: RunPermits) -> None:
        """A step's turn is kept only until the run's body has had the chance to ask for it."""
        run = self._run
        about_to_ask = self._can_go_on() or any(one.looks_up for one in run.attempts.values())
        if run.held or (run.body is not None and not about_to_ask):
            permits.drop_unused()

    def _wait_in_store(self, permits: RunPermits) -> bool:
        run = self._run
        attempts, loaded = run.attempts.values(), run.host.loaded
        if len(loaded.runs) <= MOST_WAITING or len(run.journal.calls) > _MOST_CALLS_TO_REPLAY:
            return False
        if run.operations or self.pins or run.id in loaded.visits or run.has_pending_work:
            return False
        waiting = [one.permit for one in attempts if one.permit and not one.permit.granted]
        if not waiting or len(waiting) < len(attempts):
            return False
        turns = permits.store_turns(waiting)
        for attempt in attempts:
            attempt.prepare_abort()
        for attempt in list(attempts):
            attempt.give_up_waiting()
        permits.ask(turns)
        self._store_and_evict()
        return True

    def _end_idling(self) -> None:
        self._idle_until = None
        self._run.host.idle.discard(self._run.id)

    def _in_use(self) -> bool:
        run = self._run
        return bool(run.attempts or run.operations or self.pins) or run.id in run.host.loaded.visits

    def _can_go_on(self) -> bool:
        run = self._run
        return run.has_pending_work and not run.held and not run.state.final

    def _next_due(self) -> float | None:
        run = self._run
        due = run.state.due if run.held else run.waits.next_due()
        if run.state.damage is not None or run.journal.stopped_by("deadline"):
            return due
        return run.state.deadline if due is None else min(due, run.state.deadline)

    def _wake_at(self, due: float | None, at_latest: float | None = None) -> None:
        if due is None or (at_latest is not None and at_latest < due):
            due = at_latest
        # A timer that is too early only costs a look, so it is left alone.
        if due is not None and (self._timer is None or due < self.due):
            self._cancel_timer()
            host, woken = self._run.host, partial(self._run.guarded, self._woken)
            self._timer, self.due = host.clock.call_later(max(due - host.wall(), 0.0), woken), due

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _woken(self) -> None:
        run, self._timer, self.steady = self._run, None, False
        if self.evicted or run.busy:
            return
        now, due = run.host.wall(), self._next_due()
        if due is not None and due <= now:
            run.poke()
        elif self._idle_until is None:
            self.review()
        elif self._idle_until > now:
            self._wake_at(due, self._idle_until)
        else:
            self._evict_if_idle()

    def _evict_if_idle(self) -> None:
        self._end_idling()
        if not (self.evicted or self._run.busy or self._in_use() or self._can_go_on()):
            self._store_and_evict()

    def _store_and_evict(self) -> None:
        """From here on it costs its rows, and one stored timer."""
        run = self._run
        run.drop_body()  # first, since its `finally` blocks may leave it stuck
        if not run.state.final:
            stuck_on_code = run.state.detail.stuck_on in ("code", "store")
            run.state.set_awake(stuck_on_code or run.workflow is None or self._can_go_on())
            run.host.set_alarm(run.id, self._next_due())
            if run.parent is not None and (call := run.parent.children.call_for(run)) is not None:
                run.parent.journal.write(call)  # with this run's totals
        self.evict()

    def abort(self) -> None:
        """The run is to write nothing more."""
        self.evicted, self.steady = True, False
        self._cancel_timer()

    def evict(self) -> None:
        if self.evicted:
            return
        run = self._run
        self.abort()
        self._end_idling()
        run.host.loaded.remove(run.id)
        run.drop_body()
        run.drop_cell()
        if run.limits.run_permits is not None:
            run.limits.run_permits.drop_reserved()
        if run.parent is not None:
            run.parent.residency.unpin()
            run.parent.residency.review()
