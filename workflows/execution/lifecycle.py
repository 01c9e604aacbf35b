"""Decides a run's status, and does all that follows when it is stopped, gets stuck or ends."""

from functools import partial
from typing import TYPE_CHECKING

from regrow.storage.codec import decode_error, describe_error, encode_error
from regrow.storage.errors import Rejected
from regrow.workflows.errors import RunCancelled, RunFailed, RunStuck
from regrow.workflows.replay.endings import Ending, summary
from regrow.workflows.store.journal import StopReason
from regrow.workflows.store.kinds import WAIT
from regrow.workflows.store.records import CommandOptions, RunStatus, sum_usage
from regrow.workflows.store.wording import without_values

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution


class Lifecycle:
    __slots__ = ("_run", "_state")

    def __init__(self, run: "Execution") -> None:
        self._run, self._state = run, run.state

    @property
    def resumable(self) -> bool:
        """It has ended, but what it completed still holds, so a retry goes on from there.

        That includes a child that was cancelled because another branch of its parent failed.
        """
        state = self._state
        cancelled = state.parent is not None and self._run.journal.stopped_by("cancel")
        ended = state.status == "failed" or (state.status == "cancelled" and cancelled)
        return ended and not state.detail.undone

    def seek_slot(self) -> None:
        """Start it, if its delay is over and its workflow's `limits` and `concurrency` allow."""
        run, state = self._run, self._state
        if state.due is not None:
            if state.due > run.host.wall():
                return
            state.end_delay()
        if run.workflow is None or state.final:
            return
        if run.paused:  # perhaps through its parent, so that only its turn has told it
            self.leave_gate()
            return
        gate = run.host.gates.get(run.name) if state.parent is None else None
        if not run.limits.seek_permit():
            if gate is not None:  # a deploy has added the limit, and those that hold it need slots
                gate.leave(run.id)
            return
        # One that is being evicted would keep its slot for ever. It lines up where it is taken up.
        if gate is None or (
            not run.residency.evicting and gate.enter(run.id, state.group, state.priority)
        ):
            state.start()
            if (permits := run.limits.run_permits) is not None:
                permits.begin()

    def leave_gate(self) -> None:
        """Give up its slot and its permits, or its turn for them."""
        if (permits := self._run.limits.run_permits) is not None:
            permits.leave()
        if (gate := self._run.host.gates.get(self._run.name)) is not None:
            gate.leave(self._run.id)

    def publish(self) -> None:
        """Bring its status up to date."""
        state = self._state
        if state.final:
            return
        status, reason = self._status()
        if status == state.status:
            if status == "stuck":
                self._run.waits.tell_stuck()
            return
        outcome = state.outcome if status == "stuck" else None
        if reason is not None:
            outcome = encode_error(RunStuck(f"Run {state.id!r} is stuck: {reason}"))
        state.publish(status, outcome)
        self._report()

    def _status(self) -> tuple[RunStatus, str | None]:
        """Also why it is stuck, if that is because of a child."""
        run, state = self._run, self._state
        if state.held or run.parent is not None:
            if state.detail.stuck_on is not None:
                return "stuck", None
            if state.detail.paused or (run.paused and not run.journal.stops):
                return "paused", None
            if state.started is None:
                return "pending", None
        active: RunStatus = "undoing" if state.detail.undone else "running"
        if (run.attempts or run.has_pending_work) and run.workflow is not None:
            return active, None
        at_rest: RunStatus = "undoing" if state.detail.undone else "waiting"
        if run.workflow is None:
            return at_rest, None
        stuck = None
        for call in run.journal.astir.values():
            detail = call.detail
            if call.kind.launch is WAIT or call.loose:
                continue
            if detail is None or not (detail.child_status or call.watching):
                return active, None
            if detail.child_status == "stuck":
                stuck = stuck or f"its child is stuck. {detail.note}"
            elif detail.child_status in ("running", "undoing"):
                return active, None
        return (at_rest, None) if stuck is None else ("stuck", stuck)

    def _report(self) -> None:
        """Tell its parent of its new status, and those who wait for its result if that is one."""
        run, state = self._run, self._state
        stuck = state.status == "stuck"
        if run.parent is not None:
            reason = describe_error(state.outcome or b"")[1] if stuck else None
            run.parent.children.changed(run, reason)
        if state.final:
            self.leave_gate()
        if stuck:
            run.waits.tell_stuck()
        if stuck or state.final:
            run.host.loaded.announce(state)

    def stop(self, reason: StopReason, error: BaseException | None) -> None:
        """Put a cancel, the deadline or a limit next among the outcomes that the body sees."""
        run, state = self._run, self._state
        if state.damage is not None or state.final or run.journal.stopped_by(reason):
            return
        blob = None if error is None else encode_error(error)
        if not run.journal.calls and run.body is None and state.generation == 1:
            self.finish(Ending("cancelled") if error is None else Ending("failed", blob))
            return
        call = run.journal.stop(reason, blob, run.host.wall())
        if run.body is not None:
            run.body.post(call)
        state.release()  # undoing is work too, and must wait neither for a resume nor for a slot
        run.poke()

    def get_stuck(self, ending: Ending) -> None:
        run = self._run
        error = RunStuck(f"Run {run.id!r} is stuck: {ending.reason}")
        error.__cause__ = ending.error
        before, blob = self._state.outcome, encode_error(error)
        # Each start of a process tries it again. A mended deploy may leave it stuck elsewhere.
        again = before is not None and describe_error(before)[:2] == describe_error(blob)[:2]
        self._state.get_stuck(blob, ending.stuck_on, ending.culprits)
        run.hold()
        self._log("a run is stuck", without_values(ending.reason), ending.error, news=not again)
        if run.host.observers:
            observed = RunStuck(without_values(str(error)))
            observed.__cause__ = ending.error
            run.observe("run_stuck", error=observed)
        self._report()

    def _log(self, event: str, reason: str, error: BaseException | None, *, news: bool) -> None:
        """Only `news` is an error, so that an error tracker hears of each fault once."""
        logger, host = self._run.log(), self._run.host
        log = partial(logger.error if news else logger.warning, event, reason=reason)

        def write() -> None:
            try:
                log(exc_info=error)
            except Exception:  # the user's error cannot be formatted
                log()

        if host.router.active():
            write()
        else:  # a new owner may have written between its reads, and then this never commits
            host.writer.after(write)

    def retry(self, options: CommandOptions) -> None:
        run, state = self._run, self._state
        if ended := state.final:
            state.reopen(self._new_deadline())
            self.seek_slot()
        run.drop_body()
        self.rewind(state.detail.culprits, stops=ended)
        for call in list(run.journal.open.values()):
            if (detail := call.detail) is None:
                continue
            if detail.interruptions:
                call.count(interruptions=-detail.interruptions)
                run.journal.write(call)
            if detail.child is not None and detail.child_status == "stuck":
                call.set_child(detail.child, "running")
                run.journal.write(call)
                run.children.command(call, "retry", options.accept_changes)
        state.retry(options.accept_changes, options.by)
        run.poke()

    def rewind(self, culprits: list[int], *, stops: bool) -> None:
        run = self._run
        first = run.journal.rewind(culprits, stops=stops)
        if first is not None and run.output is not None:
            run.output.lower_mark(first)

    def _new_deadline(self) -> float:
        run, state, now = self._run, self._state, self._run.host.wall()
        if run.parent is not None:
            return run.parent.state.deadline
        if state.deadline > now:
            return state.deadline
        if state.detail.own_deadline is not None:
            return now + state.detail.own_deadline
        return now + (run.workflow.deadline if run.workflow else state.deadline - state.created)

    def continue_as_new(self, input: bytes) -> None:
        run = self._run
        assert run.workflow is not None
        self._end_body("cancel")
        carried = sum_usage(run.journal.usage(), self._state.detail.carried)
        cancelled = run.journal.stopped_by("cancel")  # too late for the body that has just ended
        if run.output is not None:
            run.output.continue_as_new(max(run.journal.calls, default=0))
        run.journal.clear()
        self._state.continue_as_new(input, run.workflow.version, carried)
        run.limits.recount()
        if cancelled:
            self.stop("cancel", None)

    def finish(self, ending: Ending, to_children: str = "cancel") -> None:
        run, state, host = self._run, self._state, self._run.host
        self._end_body(to_children)
        error, watchers = None, state.detail.watchers
        if ending.kind == "completed":
            state.finish("completed", ending.value, ending.culprits)
        else:
            # First, since reading the user's error may fail, which must leave the run stuck.
            blob = encode_error(error := _error_of(run.id, ending))
            state.finish(
                "failed" if ending.kind == "failed" else "cancelled", blob, ending.culprits
            )
        if not self.resumable:  # else a retry may yet wait for them
            run.waits.discard_signals()
        if run.output is not None:
            run.output.end()
        if run.waits.questions is not None:
            run.waits.questions.end(resumable=self.resumable)
        run.residency.cancel_alarm()
        for watcher in watchers:
            host.answer_watcher(watcher, state)
        self._report()
        host.durations.save()
        if isinstance(error, RunFailed):
            # A child's failure is its parent's to handle, or to fail with.
            self._log("a run failed", str(error), error, news=state.parent is None)
        if host.observers:
            run.observe("run_ended", error=error)

    def _end_body(self, to_children: str) -> None:
        """Also ends the calls that are left open, by older code or by an abandoned run."""
        run = self._run
        if run.journal.open:
            orphans = run.children.running()
            run.launcher.abort()
            for call in list(run.journal.open.values()):
                run.journal.close(call, "cancelled", None, run.host.wall())
            for call in orphans:  # last, since a child in memory reports back at once
                run.children.command(call, to_children)
        run.drop_body(ended=True)


def _error_of(id: str, ending: Ending) -> BaseException:
    if ending.kind == "cancelled":
        return RunCancelled(f"Run {id!r} was {ending.reason or 'cancelled'}.")
    cause = ending.error or decode_error(ending.value or b"")
    if isinstance(cause, Rejected):
        return cause
    error = RunFailed(f"Run {id!r} failed: {summary(cause)}")
    error.__cause__ = cause
    return error
