"""A run while it is in memory: its journal, its body, and the calls that are under way.

The journal and the attempts do not depend on the body. It is built by replay when something needs
a decision, and can be dropped at any moment: on a pause, a kill, or when the run gets stuck.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from regrow.actors.clock import Cancellable
from regrow.actors.log import logger
from regrow.actors.node import ENDED, Killed, Node
from regrow.actors.policies import Limits
from regrow.storage.codec import encode_error, pack
from regrow.storage.errors import EncodingError
from regrow.storage.tables.runs import RUNS, RunRow, SignalRow
from regrow.workflows.admission.accounts import Account, Ticket
from regrow.workflows.engine import residency
from regrow.workflows.execution import launching, limits, state
from regrow.workflows.execution.attempts import Attempt, note_death
from regrow.workflows.execution.cells import ADVANCE, RunCell
from regrow.workflows.execution.observing import RunEvent, RunEventKind
from regrow.workflows.execution.waits import Waits
from regrow.workflows.replay.body import Body, Header
from regrow.workflows.replay.endings import Ending, refused_step, summary
from regrow.workflows.specs import StepSpec
from regrow.workflows.store.journal import Call, Journal, Status, StopReason
from regrow.workflows.store.records import (
    FINAL,
    Note,
    ResourceUsage,
    RunDetail,
    RunStatus,
    add_usage,
)

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from regrow.workflows.engine.engine import Engine

KEPT_NOTES = 100
# How often a body may still ask for something after its deadline or a limit: its `finally` blocks
# need a few rounds, and one that swallows every cancel must not go on for ever.
OVERTIME_ROUNDS = 100
_MOST_BREAKDOWNS = 3  # in a row, after which even being stuck in memory seems to fail


class Execution:
    path = "/$runs"  # as the parent of its actor

    # Each step reads these a hundred times, and slots are the quickest to read.
    __slots__ = (
        "engine", "id", "name", "shard", "workflow", "version", "generation", "input", "created",
        "started", "deadline", "status", "awake", "outcome", "baggage", "parent_id", "detail",
        "journal", "waits", "attempts", "operations", "metered", "usage", "body", "cell", "parent",
        "parent_call", "damage", "pins", "busy", "owes", "leaving", "gone", "accepting",
        "has_timer", "timer", "timer_due", "idle_since", "places", "_account", "_rounds",
        "nonce", "_breakdowns",
    )  # fmt: skip

    def __init__(
        self,
        engine: "Engine",
        row: RunRow,
        detail: RunDetail,
        calls: Iterable[Call] = (),
        signals: Iterable[SignalRow] = (),
    ) -> None:
        self.engine = engine
        self.id, self.name, self.shard = row.id, row.workflow, row.shard
        self.nonce = row.nonce
        self.workflow = engine.code_for(row.workflow, row.version)
        self.version, self.generation, self.input = row.version, row.generation, row.input
        self.created, self.started, self.deadline = row.created, row.started, row.deadline
        self.status = cast(RunStatus, row.status)
        self.awake = bool(row.awake)
        self.outcome, self.baggage, self.parent_id = row.outcome, row.baggage, row.parent
        self.detail = detail
        self.journal = Journal(row.id, engine.writer, calls)
        self.waits = Waits(self, signals)
        self.attempts: dict[int, Attempt] = {}
        self.operations: dict[int, asyncio.Task[None]] = {}
        self.metered = row.parent is not None or bool(self.workflow and self.workflow.quota)
        self.usage = self.journal.usage()
        if detail.carried is not None:
            add_usage(self.usage, detail.carried)
        self.body: Body | None = None
        self.cell: RunCell | None = None
        self.parent: Execution | None = None
        self.parent_call: Call | None = None
        self.damage: EncodingError | None = None  # its rows cannot be read
        self.pins = 0  # its child runs that are in memory or on their way there, and need it here
        self.busy = False  # its actor has a message to come, or is in it
        self.owes = False  # there is work that nothing but a start-up would take up again
        self.leaving = False  # it starts nothing more in this process
        self.gone = False  # it has left memory, so this object must write nothing more
        self.accepting = False  # the next replay may differ from the journal
        self.has_timer = False  # there may be a stored timer for it
        self.timer: Cancellable | None = None
        self.timer_due = 0.0
        self.idle_since: float | None = None
        self.places: tuple[Ticket, ...] = ()  # of ended attempts, until the body has heard
        self._account: Account | None = None
        self._rounds = 0
        self._breakdowns = 0

    def recover(self) -> None:
        """It has been read from the store, so no attempt that it calls running is."""
        for call in self.journal.open.values():
            if call.kind == "step" and call.status == "running":
                note_death(call, self.engine.wall())
                self.journal.write(call)
        if self.damage is None and self.detail.stuck_on in ("code", "store"):
            self.detail.stuck_on = None
            self.save()

    @property
    def final(self) -> bool:
        return self.status in FINAL

    @property
    def resumable(self) -> bool:
        """It has ended, but what it completed still holds, so a retry goes on from there.

        That includes a child that was cancelled because another branch of its parent failed.
        """
        cancelled = self.parent_id is not None and self.journal.stopped_by("cancel")
        ended = self.status == "failed" or (self.status == "cancelled" and cancelled)
        return ended and not self.detail.undone

    @property
    def paused(self) -> bool:
        return self.detail.paused or (self.parent is not None and self.parent.paused)

    @property
    def overdue(self) -> bool:
        return any(stop.name != "cancel" for stop in self.journal.stops)

    @property
    def halted(self) -> bool:
        """Whether its body must stand still."""
        return (
            self.detail.stuck_on is not None
            or self.started is None
            or self.workflow is None
            or self.detail.paused
            or (self.parent is not None and not self.journal.stops and self.parent.paused)
        )

    def log(self) -> "FilteringBoundLogger":
        return logger("regrow.workflows", run=self.id, workflow=self.name)

    def save(self, **columns: object) -> None:
        """Write its detail, and these columns."""
        if self.damage is None:
            columns["detail"] = pack(self.detail)
        self.engine.writer.update(RUNS, (self.id,), updated=self.engine.wall(), **columns)

    def note(self, action: str, text: str = "") -> None:
        self.detail.notes.append(Note(self.engine.wall(), action, text))
        del self.detail.notes[:-KEPT_NOTES]
        self.save()

    def observe(
        self,
        kind: RunEventKind,
        attempt: Attempt | None = None,
        status: str | None = None,
        error: BaseException | None = None,
    ) -> None:
        now = self.engine.wall()
        event = RunEvent(
            *(kind, self.id, self.name, self.parent_id, self.baggage),
            *(now, self.created, status or self.status),
            error=error,
        )
        if attempt is not None:
            event.step, event.key = attempt.call.name, attempt.key
            event.attempt, event.usage = attempt.call.attempts, attempt.usage
            event.started = now - attempt.usage.wall
        for observer in self.engine.observers:
            try:
                observer(event)
            except Exception:
                self.log().exception("an observer of runs failed")

    # Its actor

    def poke(self) -> None:
        """Something has changed that the body may act on."""
        if self.gone:
            return
        if not self.final:
            self.owes = True
            if not self.awake:
                self.awake = True
                self.engine.writer.update(RUNS, (self.id,), awake=1)
        if not self.busy:
            self.busy = True
            if self.cell is None:
                self.cell = RunCell(self)
                self.cell.start()
            self.cell.accept(ADVANCE)

    async def advance(self) -> None:
        scheduler, ticks = self.engine.system.scheduler, self.engine.clock.ticks
        while not self.gone and self._turn():
            if ticks() > scheduler.deadline:
                await scheduler.pause()
        if self.places:
            self._give_up_places()
        if self.cell is not None and self.cell.fault is None:
            self.busy = False
            residency.review(self)
            self._breakdowns = 0

    def _give_up_places(self) -> None:
        places, self.places = self.places, ()
        for ticket in places:
            ticket.release()

    def exited(self, child: Node, error: BaseException | None) -> None:
        """Its actor went down. A new one replays the journal, unless the body is to blame."""
        self.drop_cell()
        self.drop_body()
        if self.gone:
            return
        if error is None or isinstance(error, Killed):
            self.poke()
        else:
            self.break_down(error, "its body met")

    def guarded(self, callback: Callable[..., object], *args: Any) -> None:
        """Do work for the run outside its actor, where nothing else would hear of an error."""
        try:
            callback(*args)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.break_down(error)

    def break_down(self, error: BaseException, what: str = "regrow's own work on it met") -> None:
        """Leave it stuck for an error that nothing was ready for."""
        self._breakdowns += 1
        if self.gone or self.final:
            self.log().error("the work on a run failed", exc_info=error)
        if self.gone:
            return
        try:
            if not self.final and self.detail.stuck_on is None:
                self.get_stuck(Ending("stuck", error=error, reason=f"{what} {summary(error)}"))
        finally:
            if self._breakdowns < _MOST_BREAKDOWNS:
                self.poke()
            else:
                self.log().error("a run is taken out of memory until the next start", error=error)
                for attempt in list(self.attempts.values()):
                    attempt.drop()
                launching.stop_watching(self, every=True)
                self.engine.loaded.settled(self)
                self.engine.loaded.evict(self)

    def drop_cell(self) -> None:
        cell, self.cell, self.busy = self.cell, None, False
        if cell is not None and cell.phase is not ENDED:
            cell.retire()
        self._give_up_places()

    def drop_body(self, *, ended: bool = False) -> None:
        """Unless it has `ended`, a body whose `finally` blocks overrun leaves the run stuck."""
        body, self.body = self.body, None
        if body is not None:
            self.waits.forget_body()
            overrun = body.drop()
            if overrun is not None and not (
                ended or self.gone or self.final or self.detail.stuck_on
            ):
                self.get_stuck(overrun)

    def step_back(self) -> None:
        """Let what has started finish, and give up the rest until the next replay."""
        before = len(self.attempts) + len(self.operations)
        for attempt in reversed(list(self.attempts.values())):
            attempt.hold()
        launching.stop_watching(self)
        self.owes = self.owes or len(self.attempts) + len(self.operations) < before

    def halt(self) -> None:
        self.step_back()
        self.drop_body()

    # Driving the body

    def _turn(self) -> bool:
        """Do the next small thing. False if there is none."""
        if self.status in FINAL:
            return False
        limits.check_deadline(self)
        if self.started is None:
            state.seek_place(self)
        if self.halted or self.status in FINAL:
            self.halt()
            return False
        body = self.body
        if body is None:
            if self.leaving:
                return False
            self._replay()
        elif body.deliver():
            pass
        elif self.cell is not None and self.cell.fault is not None:
            return False  # it was killed, or its body is over budget: `exited` follows
        elif (stuck := body.stuck()) is not None:
            self._differs(body, stuck)
        elif body.withdrawn:
            launching.withdraw_all(self, body)
        elif body.fresh:
            return self._launch(body)
        elif not self._end_a_wait(body):
            self.accepting = False
            if body.phase == "done" and not self.attempts:
                state.conclude(self, body)
                return True
            self.owes = self.leaving and self.owes
            return False
        return True

    def _replay(self) -> None:
        assert self.workflow is not None
        header = Header(
            *(self.id, self.version, self.generation, self.created, self.input),
            *(self.nonce, self.detail.undone),
        )
        self.body = Body(self.engine.setting, self.workflow, header, self.journal.calls.values())
        self.body.start()

    def _differs(self, body: Body, stuck: Ending) -> None:
        if self.accepting and (missing := body.missing()):
            for call in missing:
                self.journal.loosen(call)
            self.drop_body()
        else:
            self.get_stuck(stuck)

    def _launch(self, body: Body) -> bool:
        writer = self.engine.writer
        if self.leaving:
            return False
        if self.shard in (handover := self.engine.router.handover).draining:
            handover.when_open(self.shard, self.poke)
            return False
        if writer.crowded:
            writer.after(self.poke)
            return False
        if stuck := refused_step(islice(body.fresh, launching.BATCH), self.engine.objection):
            self.get_stuck(stuck)
            return True
        if body.phase == "undo":
            if not self.detail.undone:
                self.detail.undone = True
                self.save()
        elif self.journal.stops and self.overdue:
            self._rounds += 1
            if self._rounds > OVERTIME_ROUNDS + len(body.fresh) // launching.BATCH:
                if any(request.launched for request in body.waiting.values()):
                    return self.waits.cancel_all()
                self.stop("force", None)
                return True
        if body.filled and any(request.call is None for request in body.fresh):
            self._store_filled(body)
        launching.launch_some(self, body)
        return True

    def _store_filled(self, body: Body) -> None:
        """A new call may use a field that a default factory filled in, so that must stay."""
        for call, blob in body.filled:
            if call is None:
                self.detail.first_input = self.detail.first_input or self.input
                self.input = blob
                self.save(input=blob)
            else:
                call.outcome = blob
                self.journal.write(call)
        body.filled.clear()

    def _end_a_wait(self, body: Body) -> bool:
        waits = self.waits
        if self.journal.stops and body.phase in ("body", "drain") and self.overdue:
            if waits.cancel_all():
                return True
        return waits.take_signal() or waits.fire_timer()

    # What becomes of its calls

    def close(
        self, call: Call, status: Status, outcome: bytes | None, *, charged: bool = False
    ) -> None:
        if self.metered and outcome is not None and not charged:
            self.charge(ResourceUsage(storage=len(outcome)))
        self.journal.close(call, status, outcome, self.engine.wall())
        if self.body is not None:
            self.body.post(call)
        self.poke()

    def postpone(self, call: Call, due: float | None) -> None:
        """A step gets another attempt: at `due`, or with none in the next process."""
        call.status, call.due = "pending", due
        self.journal.write(call)
        if self.body is not None:
            self.waits.arm(call)
        self.poke()

    def try_again(self, call: Call) -> None:
        call.due = None
        if self.body is not None and (request := self.body.waiting.get(call.number)) is not None:
            request.launched = False
            self.body.fresh.append(request)

    def charge(self, used: ResourceUsage) -> None:
        limits.charge(self, used)

    def account(self) -> Account:
        if self._account is None:
            above = None if self.parent is None else self.parent.account()
            capacity = self.workflow.capacity if self.workflow is not None else {}
            self._account = self.engine.admission.account(capacity, above)
        return self._account

    def limits_for(self, step: StepSpec) -> Limits:
        """Fuel is counted only under a limit, so a quota of it becomes the step's."""
        if self.metered and step.limits.fuel is None and self.engine.counts_fuel(step):
            if (left := limits.fuel_left(self)) is not None:
                return replace(step.limits, fuel=left)
        return step.limits

    def stop(self, reason: StopReason, error: BaseException | None) -> None:
        """Put a cancel, the deadline or a limit next among the outcomes that the body sees."""
        if self.damage is not None or self.final or self.journal.stopped_by(reason):
            return
        blob = None if error is None else encode_error(error)
        if not self.journal.calls and self.body is None and self.generation == 1:
            state.finish(self, Ending("cancelled") if error is None else Ending("failed", blob))
            return
        call = self.journal.stop(reason, blob, self.engine.wall())
        if self.body is not None:
            self.body.post(call)
        # Undoing is work too, and must wait neither for a resume nor for a place.
        if self.detail.paused or self.detail.stuck_on is not None or self.started is None:
            self.detail.paused, self.detail.stuck_on = False, None
            self.started = self.started or self.engine.wall()
            self.save(started=self.started)
        self.poke()

    def get_stuck(self, ending: Ending) -> None:
        state.get_stuck(self, ending)
