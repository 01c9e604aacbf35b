"""A run while it is in memory: its journal, its body, and the calls that are under way.

The journal and the attempts do not depend on the body. It is built by replay when something needs
a decision, and can be dropped at any moment: on a pause, a kill, or when the run gets stuck.
"""

import asyncio
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

from regrow.actors.errors import ResourceExhausted
from regrow.actors.log import logger
from regrow.actors.node import ENDED, Killed, Node
from regrow.storage.errors import EncodingError
from regrow.storage.tables.runs import SignalRow
from regrow.storage.tables.streams import StreamRow
from regrow.workflows.admission.accounts import Ticket
from regrow.workflows.admission.permits import Permit
from regrow.workflows.execution.attempts import Attempt
from regrow.workflows.execution.cells import ADVANCE, RunCell
from regrow.workflows.execution.children import Children
from regrow.workflows.execution.host import RunHost
from regrow.workflows.execution.launching import BATCH, Launcher
from regrow.workflows.execution.lifecycle import Lifecycle
from regrow.workflows.execution.limits import RunLimits
from regrow.workflows.execution.observing import RunEvent, RunEventKind
from regrow.workflows.execution.residency import Residency
from regrow.workflows.execution.state import RunState
from regrow.workflows.execution.waits import Waits
from regrow.workflows.replay.body import Body, Header
from regrow.workflows.replay.endings import Ending, refused_step, summary
from regrow.workflows.replay.timeouts import first_time
from regrow.workflows.store.journal import Call, Journal, Status
from regrow.workflows.store.kinds import ATTEMPT
from regrow.workflows.store.records import ResourceUsage
from regrow.workflows.streams.output import OPENING, RunOutput

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

# How often a body may still ask for something after its deadline or a limit: its `finally` blocks
# need a few rounds, and one that swallows every cancel must not go on for ever.
OVERTIME_ROUNDS = 100
_MOST_BREAKDOWNS = 3  # in a row, after which even being stuck in memory seems to fail


class Execution:
    """It drives the body. Each of its parts owns its own fields, and the others only read them."""

    path = "/$runs"  # as the parent of its actor

    # Each step reads these a hundred times, and slots are the quickest to read.
    __slots__ = (
        "host", "id", "name", "workflow", "state", "journal", "residency", "lifecycle", "limits",
        "launcher", "children", "waits", "attempts", "operations", "body", "cell", "parent",
        "parent_call", "busy", "has_pending_work", "_slots", "_rounds", "_breakdowns", "output",
    )  # fmt: skip

    def __init__(
        self,
        host: RunHost,
        state: RunState,
        journal: Journal | None = None,
        signals: Iterable[SignalRow] = (),
    ) -> None:
        self.host, self.state = host, state
        self.id, self.name = state.id, state.workflow
        self.workflow = host.code_for(state.workflow, state.version)
        self.journal = journal or Journal(state.id, host.writer)
        self.residency = Residency(self)
        self.lifecycle = Lifecycle(self)
        self.limits = RunLimits(self)
        self.launcher = Launcher(self)
        self.children = Children(self)
        self.waits = Waits(self, signals)
        # What is under way, by the number of its call.
        self.attempts: dict[int, Attempt] = {}
        self.operations: dict[int, asyncio.Task[None]] = {}
        self.output: RunOutput | None = None  # only if it has written to a stream, or labelled
        self.body: Body | None = None
        self.cell: RunCell | None = None
        self.parent: Execution | None = None
        self.parent_call: Call | None = None
        self.busy = False  # its actor has a message to come, or is in it
        self.has_pending_work = False  # which nothing but a start-up would take up again
        self._slots: tuple[Ticket | Permit, ...] = ()  # of ended attempts, until the body has heard
        self._rounds = 0
        self._breakdowns = 0

    def set_parent(self, parent: "Execution", call: Call) -> None:
        self.parent, self.parent_call = parent, call

    def open_output(self, streams: Iterable[StreamRow] = ()) -> RunOutput:
        """A run whose row has a mark is given its stored `streams` as it is loaded."""
        with OPENING:
            if self.output is None:
                mark = self.state.detail.mark
                calls = () if mark is None else self.journal.calls.values()
                self.output = RunOutput(self.host, self.state, streams, calls)
                if mark is not None:
                    self.journal.continue_after(max((mark.seen, *mark.recent)))
            return self.output

    @property
    def paused(self) -> bool:
        return self.state.detail.paused or (self.parent is not None and self.parent.paused)

    @property
    def held(self) -> bool:
        """Whether its body must stand still."""
        return (
            self.state.held
            or self.workflow is None
            or (self.parent is not None and not self.journal.stops and self.parent.paused)
        )

    @property
    def undoing(self) -> bool:
        return self.state.detail.undone if self.body is None else self.body.phase == "undo"

    @property
    def _overdue(self) -> bool:
        return any(stop.name != "cancel" for stop in self.journal.stops)

    def log(self) -> "FilteringBoundLogger":
        return logger("regrow.workflows", run=self.id, workflow=self.name)

    def observe(
        self,
        kind: RunEventKind,
        attempt: Attempt | None = None,
        status: str | None = None,
        error: BaseException | None = None,
    ) -> None:
        now, state = self.host.wall(), self.state
        event = RunEvent(
            *(kind, self.id, self.name, state.parent, state.baggage),
            *(now, state.created, status or state.status),
            error=error,
        )
        if attempt is not None:
            event.step, event.key = attempt.call.name, attempt.key
            event.attempt, event.usage = attempt.call.attempts, attempt.usage
            event.started = now - attempt.usage.wall
        for observer in self.host.observers:
            try:
                observer(event)
            except Exception:
                self.log().exception("an observer of runs failed")

    # Its actor

    def poke(self) -> None:
        """Something has changed that the body may act on."""
        if self.residency.evicted:
            return
        self.residency.unsettle()
        if not self.state.final:
            self.has_pending_work = True
            if not self.state.awake:
                self.state.set_awake(True)
        if not self.busy:
            self.busy = True
            if self.cell is None:
                self.cell = RunCell(self)
                self.cell.set_going()
            else:
                self.cell.accept(ADVANCE)

    async def advance(self) -> None:
        if self.residency.steady and self._step_on():
            return
        self.residency.unsettle()
        while not self.residency.evicted and self._turn():
            if self.host.clock.ticks() > self.host.system.scheduler.deadline:
                if self.cell is not None:  # it stays `busy`, and goes on when its turn has come
                    self.cell.accept(ADVANCE)
                return
        if self._slots:
            self._release_slots()
        if self.cell is not None and self.cell.fault is None:
            self.busy = False
            self.residency.review()
            self._breakdowns = 0

    def _release_slots(self) -> None:
        slots, self._slots = self._slots, ()
        for ticket in slots:
            ticket.release()

    def exited(self, child: Node, error: BaseException | None) -> None:
        """Its actor went down. A new one replays the journal, unless the body is to blame."""
        self.drop_cell()
        self.drop_body()
        if self.residency.evicted:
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
        if self.residency.evicted or self.state.final:
            self.log().error("the work on a run failed", exc_info=error)
        if self.residency.evicted:
            return
        try:
            if not self.state.final and self.state.detail.stuck_on is None:
                self.lifecycle.get_stuck(
                    Ending("stuck", error=error, reason=f"{what} {summary(error)}")
                )
        finally:
            if self._breakdowns < _MOST_BREAKDOWNS:
                self.poke()
            else:
                self.log().error("a run is evicted until the next start", error=error)
                self.launcher.abort()
                self.residency.evict()

    def drop_cell(self) -> None:
        cell, self.cell, self.busy = self.cell, None, False
        if cell is not None and cell.phase is not ENDED:
            cell.retire()
        self._release_slots()

    def drop_body(self, *, ended: bool = False) -> None:
        """Unless it has `ended`, a body whose `finally` blocks overrun leaves the run stuck."""
        body, self.body = self.body, None
        if body is not None:
            self.waits.forget_body()
            overrun = body.drop()
            over = ended or self.residency.evicted or self.state.final
            if overrun is not None and not over and self.state.detail.stuck_on is None:
                self.lifecycle.get_stuck(overrun)

    def stop_launching(self) -> None:
        """Let what has started finish, and give up the rest until the next replay."""
        before = len(self.attempts) + len(self.operations)
        for attempt in reversed(list(self.attempts.values())):
            attempt.give_up_waiting()
        self.launcher.cancel_operations(only_watching=True)
        self.has_pending_work |= len(self.attempts) + len(self.operations) < before

    def hold(self) -> None:
        self.stop_launching()
        self.drop_body()

    # Driving the body

    def _step_on(self) -> bool:
        """The usual message: a result leads to one more step, and the run stays as it was.

        False as soon as there is more to it. `_turn` then goes on from there.
        """
        body, host = self.body, self.host
        if body is None or not body.deliver():
            return False
        now = host.wall()  # which may have jumped ahead of its timer
        if (
            not (body.asks_for_one_step() and self.residency.steady) or self.residency.due <= now
            or self.cell is None or self.cell.fault is not None or self._slots
            or host.writer.crowded or host.router.handover.draining
        ):  # fmt: skip
            return False
        if not self.launcher.start_step(body, now):
            request = body.fresh[0]
            self.launcher.launch_some(body)
            if request.call is None or request.call.status != "running":
                return False
            if not self.residency.steady or self.body is not body:
                return False
        self.busy = self.has_pending_work = False
        host.loaded.came_to_rest(self)
        return True

    def _turn(self) -> bool:
        """Do the next small thing. False if there is none."""
        state = self.state
        if state.final:
            return False
        # The usual turn has none of these reasons to look further.
        unusual = state.held or self.parent is not None or self.workflow is None
        if (unusual or state.deadline <= self.host.wall()) and not self._may_go_on():
            return False
        body = self.body
        if body is None:
            return self._start_body()
        if body.outcomes and body.deliver():
            if body.outcomes or state.deadline <= self.host.wall():
                return True
        if self.cell is not None and self.cell.fault is not None:
            return False  # it was killed, or its body is over budget: `exited` follows
        if (stuck := body.stuck()) is not None:
            self._differs(body, stuck)
        elif body.writes is not None and body.writes.after:
            self._store_writes(body)
        elif body.withdrawn:
            self.launcher.withdraw_all(body)
        elif body.fresh:
            return self._launch(body)
        else:
            return self._at_rest(body)
        return True

    def _start_body(self) -> bool:
        if self.residency.evicting:
            return False
        assert self.workflow is not None
        state = self.state
        time = first_time(state.detail.first_time, self.journal.calls.values(), self.host.wall())
        header = Header(
            state.id, state.version, state.generation, state.created, state.input, state.nonce,
            state.detail.undone, time, state.detail.mark,
        )  # fmt: skip
        self.body = body = Body(
            self.host.body_host, self.workflow, header, self.journal.calls.values()
        )
        body.start()
        if body.loop.time_was_read and not self.residency.evicted:
            state.set_first_time(time)
        return True

    def _may_go_on(self) -> bool:
        self.limits.check_deadline()
        if self.state.started is None:
            self.lifecycle.seek_slot()
        if self.held or self.state.final:
            self.hold()
            return False
        return True

    def _differs(self, body: Body, stuck: Ending) -> None:
        if self.state.accept_changes and (timeout := body.lost_timeout) is not None:
            self.drop_body()
            self.lifecycle.rewind([timeout.number], stops=False)  # what it cancelled goes on
        elif self.state.accept_changes and (missing := body.missing()):
            for call in missing:
                self.journal.loosen(call)
            self.drop_body()
        else:
            self.lifecycle.get_stuck(stuck)

    def _store_writes(self, body: Body) -> None:
        assert body.writes is not None
        size = sum(len(blob) for _, blob in body.writes.items)
        try:
            self.open_output().store(body.writes, body.seen)
        except (EncodingError, ResourceExhausted) as error:  # a limit of the run as a whole
            if not self.journal.stops:
                self.lifecycle.get_stuck(Ending("stuck", error=error, reason=str(error)))
                return
            # It has been told to end, and must get to its undo actions.
            self.log().warning("a stopped run's writes were dropped", reason=str(error))
            body.writes.clear()
        else:
            if size:
                self.state.add_usage(written := ResourceUsage(storage=size))
                self.limits.charge(written)

    def _launch(self, body: Body) -> bool:
        writer = self.host.writer
        if self.residency.evicting:
            return False
        if self.state.shard in (handover := self.host.router.handover).draining:
            handover.when_open(self.state.shard, self.poke)
            return False
        if writer.crowded:
            writer.after(self.poke)
            return False
        if body.has_unchecked_steps:
            if stuck := refused_step(islice(body.fresh, BATCH), self.host.objection):
                self.lifecycle.get_stuck(stuck)
                return True
            body.checked(BATCH)
        if body.phase == "undo":
            self.state.begin_undo()
        elif self.journal.stops and self._overdue:
            self._rounds += 1
            if self._rounds > OVERTIME_ROUNDS + len(body.fresh) // BATCH:
                if any(request.launched for request in body.waiting.values()):
                    return self.waits.cancel_all()
                self.lifecycle.stop("force", None)
                return True
        if body.filled and any(
            one.call is None or one.kind.launch is ATTEMPT for one in body.fresh
        ):
            self._store_filled(body)
        self.launcher.launch_some(body)
        if self.body is not body or body.fresh or body.outcomes or body.withdrawn:
            return True
        return not self.attempts or self._at_rest(body)

    def _store_filled(self, body: Body) -> None:
        """An attempt or a new call may use a field that a factory filled in, so that must stay."""
        for call, blob in body.filled:
            if call is None:
                self.state.replace_input(blob)
            else:
                self.journal.replace_result(call, blob)
        body.filled.clear()

    def _at_rest(self, body: Body) -> bool:
        """It asks for nothing more. End one of its waits, or the run. False if neither is due."""
        if self.journal.stops and body.phase in ("body", "drain") and self._overdue:
            if self.waits.cancel_all():
                return True
        if self.waits.end_one():
            return True
        if self.state.accept_changes:
            self.state.end_retry()
        if body.phase != "done" or self.attempts:
            self.has_pending_work = self.residency.evicting and self.has_pending_work
            return False
        assert body.ending is not None
        if body.ending.kind == "continued":
            self.lifecycle.continue_as_new(body.ending.value or b"")
        else:
            self.lifecycle.finish(body.ending)
        return True

    # What becomes of its calls

    def close(
        self,
        call: Call,
        status: Status,
        outcome: bytes | None,
        *,
        charged: bool = False,
        now: float | None = None,
    ) -> None:
        if self.limits.metered and outcome is not None and not charged:
            self.limits.charge(ResourceUsage(storage=len(outcome)))
        self.journal.close(call, status, outcome, now or self.host.wall())
        if self.body is not None:
            self.body.post(call)
        self.poke()

    def complete(self, call: Call, result: bytes, wall: float, cpu: float | None) -> None:
        """As `close`, for a step that has used nothing but time."""
        self.journal.complete(call, result, self.host.wall(), wall, cpu)
        if self.body is not None:
            self.body.post(call)
        if self.busy or self.attempts or self.cell is None or not self.state.awake:
            return self.poke()
        # With few others between, its next step's start as a rule shares a row with this result.
        self.busy = self.has_pending_work = True
        self.cell.accept_soon(ADVANCE)

    def postpone(self, call: Call, due: float | None) -> None:
        """A step gets another attempt: at `due`, or with none in the next process."""
        call.postpone(due)
        self.journal.write(call)
        if self.body is not None:
            self.waits.arm(call)
        self.poke()

    def keep_slot(self, ticket: Ticket | Permit) -> None:
        """Release an ended attempt's slot only when the body has heard of its outcome."""
        self._slots += (ticket,)
