"""One attempt of a step: its committed start, its actor, and what came of it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple

from regrow.actors.errors import BudgetExceeded
from regrow.actors.interrupt import enter
from regrow.actors.mail.poison import GuardedWork
from regrow.actors.node import ENDED, Killed, Node
from regrow.actors.policies import Budget, Limits, next_delay
from regrow.storage.codec import ForeignError, Signature, encode_error
from regrow.storage.errors import DefinitionError, EncodingError, Rejected, StoreError
from regrow.storage.tables.actors import STATES
from regrow.storage.tables.runs import CacheRow
from regrow.workflows.admission.permits import Permit
from regrow.workflows.decorated import is_wrong_call
from regrow.workflows.errors import RetryAfter, StepFailed
from regrow.workflows.execution.cells import Halted, PlainStepCell, StepActor, StepCell
from regrow.workflows.execution.clearance import Clearance
from regrow.workflows.execution.isolation import Job, Usage, call_wrapper
from regrow.workflows.match import is_marked
from regrow.workflows.replay.endings import Ending, raised_at, summary
from regrow.workflows.replay.request import StepRequest
from regrow.workflows.specs import StepSpec, actor_options
from regrow.workflows.store.journal import Call
from regrow.workflows.store.names import call_key, step_states
from regrow.workflows.store.records import Cause, ResourceUsage
from regrow.workflows.streams.output import OPENING
from regrow.workflows.streams.step_output import StepOutput, attempt_over

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

_LEASE_POLL = 0.1
# The isolator enforces the step's limits. The actor only waits for it, and stores its values.
_WAITING = actor_options(Limits.of(Budget(time=None)))


class Attempt:
    """The parent of the step's actor, and the receipt of its one message."""

    __slots__ = (
        "run", "host", "call", "step", "usage", "cell", "over", "is_usual", "_began", "_clearance",
        "_request", "__dict__",
    )  # fmt: skip

    # What few attempts need is a default of the class.
    killed_by: Cause | None = None
    withdrawn = False
    on_loop = True
    work: Callable[..., Any] | None = None  # what a `StepActor` is to call
    _cache_key: str | None = None
    _cached: CacheRow | None = None  # found, and not yet checked
    _output: StepOutput | None = None
    _job: Limits | None = None  # the limits that the isolator is to enforce
    _misfit: Exception | None = None  # why its result cannot be stored
    _examined: tuple[Exception, bool] | None = None  # and whether `Retry` covers it

    def __init__(self, run: "Execution", call: Call, request: StepRequest) -> None:
        self.run, self.host, self.call = run, run.host, call
        self.step: StepSpec = request.target
        self._request = request
        self.usage = Usage()
        self.cell: StepCell | None = None
        self._clearance: Clearance | None = None
        self.over = False
        self.is_usual = False  # it has started, and so far used nothing but time
        self._began = 0.0

    @property
    def priority(self) -> float:
        return self._request.priority

    @property
    def signature(self) -> Signature:
        return self._request.signature or self.step.signature(self.host.codecs)

    @property
    def key(self) -> str:
        state = self.run.state
        return call_key(state.id, state.nonce, state.generation, self.call.number)

    @property
    def state_key(self) -> str:
        state = self.run.state
        return f"{state.generation}.{self.call.number}" + (f".{state.nonce}" if state.nonce else "")

    @property
    def path(self) -> str:
        return f"{self.run.path}/{self.run.id}"

    def labels(self) -> dict[str, object]:
        return {"run": self.run.id, "workflow": self.run.name, "step": self.call.name}

    def guarded(self, callback: Callable[..., object], *args: Any) -> None:
        try:
            callback(*args)
        except BaseException as error:
            self._break_down(error)

    def _break_down(self, error: BaseException) -> None:
        """An error in regrow's own work ends the attempt, and leaves its run stuck."""
        if isinstance(error, KeyboardInterrupt):
            raise error
        run, call = self.run, self.call
        try:
            self.abort()
            if self.under_way and not run.residency.evicted:
                call.record_failure("kill", summary(error), self.host.wall())
                call.count(interruptions=self.step.at_most_once)
                run.postpone(call, None)
        finally:
            run.break_down(error)

    # Getting to start

    def begin(self) -> None:
        run, call = self.run, self.call
        if self._request.withdrawn:
            self.withdrawn = True
        interruptions = 0 if call.detail is None else call.detail.interruptions
        if self.step.never_waits and not interruptions:
            run.attempts[call.number] = self
            return self.record_start()
        if interruptions >= self.step.retry.interruptions:
            reason = _cut_off_too_often(call, interruptions)
            run.lifecycle.get_stuck(Ending("stuck", reason=reason, stuck_on="poison"))
            return
        if self.step.shared_limits and (clash := self.step.clash(run.limits.held_limits())):
            run.lifecycle.get_stuck(Ending("stuck", error=DefinitionError(clash), reason=clash))
            return
        run.attempts[call.number] = self
        if self.step.cache is not None:
            blob = self._request.arguments if is_marked(call.arguments) else call.arguments
            self._cache_key = self.host.cache.key(self.step, self.signature, blob or b"")
        if self._cache_key is not None and not call.attempts:
            run.journal.write(call)
            looked_up = partial(self.guarded, self._looked_up)
            self.host.cache.look_up(self._cache_key, looked_up)
            return
        self._ask(interruptions)

    @property
    def permit(self) -> Permit | None:
        return None if self._clearance is None else self._clearance.permit

    @property
    def looks_up(self) -> bool:
        """It has yet to hear from the cache whether it is to run at all."""
        return self._cache_key is not None and self.permit is None and not self.call.attempts

    def _looked_up(self, row: CacheRow | None) -> None:
        if row is None:
            self._ask()
        elif not self.over:
            self._cached, body = row, self.run.body
            if body is not None and (request := body.waiting.get(self.call.number)) is not None:
                request.ask_again()
            self.run.poke()

    def use_cached(self) -> None:
        """Called in the run's message, since reading a result runs the user's code."""
        row, self._cached = self._cached, None
        if row is None:
            return
        if not self.host.cache.holds(row, self.step, self.signature):
            self._ask()
            return
        self.call.set_cached(self.host.wall())
        self._release()
        self.run.close(self.call, "completed", row.result)

    def _ask(self, interruptions: int = 0) -> None:
        run, step, host, suspect = self.run, self.step, self.host, None
        if interruptions:
            suspect = GuardedWork(
                interruptions == step.retry.interruptions - 1,
                run.limits.for_step(step).time,
                lambda: self.cell,
                lambda: self.guarded(clearance.ask),
                self._count,
                run.id,
            )
        demand = step.demand if step.isolation == "loop" else host.isolated_demand(step)
        clearance = Clearance(self, run.limits, host.router, step.shared_limits, demand, suspect)
        self._clearance = clearance
        clearance.ask()

    def _count(self, change: int) -> None:
        if not self.over:
            self.call.count(interruptions=change)
            self.run.journal.write(self.call)

    def note_wait(self, what: str | None) -> None:
        self.call.note(what)
        self.run.journal.write(self.call)

    def record_start(self) -> None:
        self.call.start_attempt(self.host.wall())
        if (output := self.run.output) is not None:
            output.void(self.call)
        self.run.journal.write(self.call)
        self.host.writer.after(self.start)

    def start(self) -> None:
        """All that led to it is committed, and so is the fact that it starts."""
        host, step = self.host, self.step
        try:
            if self.over:
                return
            if not host.router.ownership.valid():
                host.clock.call_later(_LEASE_POLL, self.start)
                return
            self._began, system, limits = host.clock.monotonic(), host.system, self.run.limits
            self.is_usual = step.is_plain and step.cache is None and not limits.metered
            if host.observers:
                self.run.observe("step_started", self, "running")
                if self.over:
                    return
            if (
                step.is_plain and self.call.attempts == 1
                and not (host.substitutes or system.tap or system.events.routine)
                and (not limits.metered or limits.for_step(step) is step.limits)
            ):  # fmt: skip
                self.cell = PlainStepCell(self)
            else:
                self._start_cell()
        except BaseException as error:
            self._break_down(error)

    def _start_cell(self) -> None:
        host, step = self.host, self.step
        work = host.substitutes.get(step.name) if host.substitutes else None
        limits, options = step.limits, step.actor_options
        if self.run.limits.metered and (limits := self.run.limits.for_step(step)) != step.limits:
            options = actor_options(limits)
        factory: Any = StepActor
        if work is None and step.is_class:
            factory = step.work
        elif work is None and step.isolation != "loop" and not host.runs_inline(step):
            self.on_loop, self._job, self.work, options = False, limits, host.isolator.run, _WAITING
        elif work is None and step.starts_in_thread and not host.runs_inline(step):
            self._job, self.work = limits, partial(call_wrapper, host.isolator)
        else:
            self.work = step.work if work is None else work
        self.cell = cell = StepCell(self, factory, options)
        cell.set_going(self.call.attempts)

    def started(self, error: BaseException | None) -> None:
        if error is not None and self.cell is not None:
            self.exited(self.cell, error)

    # In the step's message

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those of its `work`, or of the `run` of a step that is a class."""
        request, blob = self._request, self.call.arguments or b""
        if self._clearance is not None and (permit := self._clearance.permit) is not None:
            permit.begin()
        kwargs: dict[str, Any]
        if request.reread is not None and blob is request.arguments:
            args, kwargs = request.given or astuple(request.reread(blob)), {}
        elif request.unstored is not None:
            args, kwargs = request.unstored.for_attempt()
        else:
            if blob != request.arguments and self._lacks_values(blob):
                blob = request.arguments or blob
            args, kwargs = enter(self.signature.decode, (blob, "The call"), {})
        if self._job is not None:
            step, call = self.step, self.call
            job = Job(
                *(step.isolation, step.name, step.work, args, kwargs, self._job),
                *(self.key, call.attempts, self.labels(), self.usage, self.output),
            )
            return (job,), {}
        return args, kwargs

    def _lacks_values(self, recorded: bytes) -> bool:
        """Only the body has fields that were added since, and what an earlier `match` left out."""
        return is_marked(recorded) or bool(enter(self.signature.recorded, (recorded,), {})[1])

    def timed(self, handler: Awaitable[Any]) -> Awaitable[Any]:
        clock = self.host.cpu_clock
        return handler if clock is None else clock.timed(handler, self.usage)

    def spend(self, resource: str, amount: float) -> None:
        self.is_usual = False
        self.usage.spent[resource] = self.usage.spent.get(resource, 0.0) + amount

    def output(self) -> StepOutput:
        """Where it writes to its run's streams."""
        self.is_usual = False
        if self._output is None:
            with OPENING:
                if self._output is None and not self.over:
                    quota = self.run.limits.left("storage")
                    self._output = StepOutput(self.run.open_output(), self.call, quota)
        if self._output is None or self.over:
            raise attempt_over(self.call.name)
        return self._output

    def encode_result(self, result: object) -> bytes | None:
        request = self._request
        if (written := request.results.encode_with_copy(result)) is not None:
            request.written = written
            return written[0]
        what = f"The result of step {self.call.name}"
        try:
            return enter(request.results.encode, (result, what), {})
        except Exception as misfit:
            self._misfit = misfit
            return None

    def examine(self, error: Exception) -> None:
        """Run the hooks of `error` that recording it will, where one that spins is stopped."""
        summary(error)
        self._examined = error, self.step.retry._covers(error)
        enter(encode_error, (error,), {})

    def _is_covered(self, error: BaseException) -> bool:
        examined, self._examined = self._examined, None
        if examined is not None and examined[0] is error:
            return examined[1]
        return self.step.retry._covers(error)

    # As a receipt. Only the scheduler's fast path gets here, since `StepCell.answer` comes first.

    def done(self) -> bool:
        return False

    def set_result(self, result: object, /) -> None:
        assert self.cell is not None
        self.cell.conclude(result, None)

    def set_exception(self, error: BaseException, /) -> None:
        pass

    # Being stopped

    @property
    def under_way(self) -> bool:
        return self.call.status == "running"

    def give_up_waiting(self) -> None:
        """Give up its slot if it has not started. The call stays open."""
        if not self.under_way:
            self._release()

    def withdraw(self) -> None:
        """The body no longer wants it."""
        self.withdrawn = True
        if not self.under_way and (self.step.interruptible or not self.call.was_cut_off):
            self._release()
            self.run.close(self.call, "cancelled", None)
        elif self.step.interruptible:
            self.kill("cancel")

    def kill(self, cause: Cause) -> None:
        if self.killed_by is None:
            self.killed_by = cause
            halted = Halted(f"Step {self.call.name} was stopped by a {cause}.")
            if self.cell is not None:
                self.cell.interrupt(halted)
            elif self.under_way:
                self.guarded(self._ended, None, halted)
            else:
                self._release()

    def prepare_abort(self) -> None:
        """Do nothing more, even if the slot that it waits for comes free."""
        self.over = True

    def abort(self) -> None:
        """End it, and record nothing."""
        cell = self.cell
        self._release()
        if cell is not None:
            cell.kill_at_once(Halted(f"Step {self.call.name} lost its runtime."))

    def _release(self) -> None:
        self.over = True
        if self._output is not None:
            self._output.abort()
        self.run.attempts.pop(self.call.number, None)
        clearance, self._clearance = self._clearance, None
        if clearance is not None:
            clearance.release()

    # Ending

    def returned(self, result: bytes) -> None:
        """It `is_usual`, and its actor has ended. This is all that `_ended` then comes to."""
        run, host, call = self.run, self.host, self.call
        try:
            self.usage.wall = wall = host.clock.monotonic() - self._began
            if host.observers:
                run.observe("step_ended", self, "completed")
                if self.over:
                    return
            host.durations.add(self.step.name, wall)
            self.over, self.cell = True, None
            del run.attempts[call.number]
            run.complete(call, result, wall, self.usage.cpu)
            if self._clearance is not None:
                self._release_after(None)
        except BaseException as fault:
            self._break_down(fault)

    def exited(self, child: Node | None, error: BaseException | None) -> None:
        cell = self.cell
        try:
            assert cell is not None
            if cell.phase is not ENDED:
                cell.abort()
            if self.over:
                return
            if self.is_usual and cell.result is not None and cell.failure is None:
                self.returned(cell.result)
            elif cell.answered:
                self._ended(cell.result, self._misfit if cell.failure is None else cell.failure)
            else:
                self._ended(None, Killed(f"{cell.path} was stopped.") if error is None else error)
        except BaseException as fault:
            self._break_down(fault)

    def _ended(self, outcome: bytes | None, error: BaseException | None) -> None:
        run, call, host, usage = self.run, self.call, self.host, self.usage
        if self._output is not None:
            self._finish_output(self._output)
        if self.cell is not None:
            usage.wall = host.clock.monotonic() - self._began
        if host.observers:
            status = "completed" if error is None else "cancelled" if self.killed_by else "failed"
            run.observe("step_ended", self, status, error)
            if self.over:
                return
        call.end_attempt(usage.wall, usage.cpu, error is None)
        if usage.spent or usage.fuel is not None or usage.peak_memory is not None:
            self._charge(len(outcome or b"") if error is None else 0, rare=True)
        elif run.limits.metered:
            self._charge(len(outcome or b"") if error is None else 0, rare=False)
        run.attempts.pop(call.number, None)
        if error is not None:
            self._failed(error)
        else:
            host.durations.add(self.step.name, usage.wall)
            if self._cache_key is not None and outcome is not None:
                host.cache.keep(self._cache_key, self.step, outcome)
            if self.step.is_class:
                host.writer.delete(STATES, step_states(run.id), self.state_key)
            run.close(call, "completed", outcome, charged=True)
        self._release_after(error)
        self.cell = None

    def _release_after(self, error: BaseException | None) -> None:
        """Its outcome is written, so whatever starts in its slot commits after that."""
        run = self.run
        # What follows from a node may be more urgent than any that waits for its slot. And a
        # failure or a quota may mean that those who wait are not to start at all.
        if self._clearance is not None and run.busy:
            if self.priority or error is not None or run.journal.stops:
                for held in self._clearance.hand_over():
                    run.keep_slot(held)
        self._release()

    def _finish_output(self, output: StepOutput) -> None:
        output.finish()
        self.run.open_output().end_attempt(self.call)
        self.call.add_usage(written := ResourceUsage(storage=output.size))
        self.run.limits.share(written)  # `_charge` checks the quotas

    def _charge(self, size: int, *, rare: bool) -> None:
        """What is `rare` has no column in its call's row."""
        call, usage = self.call, self.usage
        used = ResourceUsage(fuel=usage.fuel, peak_memory=usage.peak_memory, spent=usage.spent)
        if rare:
            call.add_usage(used)
        used.wall, used.cpu, used.storage = usage.wall, usage.cpu, size
        self.run.limits.charge(used)

    def _failed(self, error: BaseException) -> None:
        run, call, host, retry = self.run, self.call, self.host, self.step.retry
        now = host.wall()
        if isinstance(error, Halted) and self.killed_by is not None:
            call.record_failure(self.killed_by, f"stopped by a {self.killed_by}", now)
            if self.killed_by == "cancel":
                run.close(call, "cancelled", None)
                return
            call.count(interruptions=self.step.at_most_once and self.cell is not None)
            run.postpone(call, None)
            return
        if isinstance(error, RetryAfter) and error.limit is not None:
            host.permits.hold_back(error.limit, run.state.group or "", error.delay)
        outage = host.writer.failure is not None
        if outage and isinstance(error, StoreError):
            self._wait_out_outage()
            return
        killed = isinstance(error, Killed)
        call.record_failure("kill" if killed else "error", summary(error), now, raised_at(error))
        if self._was_wrong_call(error):
            # A bug in the body, like a wrong call of any step. Its fix makes another call.
            call.count(interruptions=self.step.at_most_once, spared=True)
            run.journal.loosen(call)
            run.postpone(call, None)
            if run.state.detail.stuck_on is None:
                reason = f"step {call.name} was called wrongly: {summary(error)}"
                run.lifecycle.get_stuck(Ending("stuck", error=error, reason=reason))
            return
        if isinstance(error, Rejected):
            run.close(call, "failed", encode_error(error))
            return
        # Neither a chaos test nor an outage of the store is the step's own failure.
        held_up = outage and isinstance(error, BudgetExceeded)
        spared = (killed or held_up) and not self.step.at_most_once
        # Past the deadline, as in an undo action, only its attempts can end a step's waits.
        spared = spared or (retry._spares(error) and now < run.state.deadline)
        used = call.attempts - call.count(spared=spared).spared
        # Away from the loop, a result that cannot be stored may not even get this far.
        hopeless = error is self._misfit or (not self.on_loop and isinstance(error, EncodingError))
        if not spared and (hopeless or used >= retry.attempts or not self._is_covered(error)):
            run.close(call, "failed", encode_error(step_failed(call, error)))
        elif self.withdrawn and not killed:  # a killed attempt has yet to finish, for its undo
            run.close(call, "cancelled", None)
        elif isinstance(error, RetryAfter):
            run.postpone(call, now + error.delay)
        else:
            delay = 0.0 if killed else next_delay(retry.backoff, max(used, 1), host.random)
            run.postpone(call, now + delay)

    def _was_wrong_call(self, error: BaseException) -> bool:
        """Under a decorator, only the call itself shows whether the arguments fit."""
        refused = partial(is_wrong_call, self.step.function)
        wanted = self.step.is_decorated and not self.withdrawn
        return wanted and (refused(error) or refused(error.__cause__))

    def _wait_out_outage(self) -> None:
        """The store failed under it. That costs no attempt, and is none of the step's errors."""
        call, host = self.call, self.host
        if self.withdrawn:
            self.run.close(call, "cancelled", None)
            return
        # An at-most-once step counts as interrupted, since what it wrote may have landed.
        detail = call.count(interruptions=self.step.at_most_once, spared=not call.resumes)
        used = max(call.attempts - detail.spared, 1)
        delay = next_delay(self.step.retry.backoff, used, host.random)
        self.run.postpone(call, host.wall() + delay)


def _cut_off_too_often(call: Call, interruptions: int) -> str:
    cause = "an outage of the store"
    if call.was_cut_off:
        cause = "the end of its process, and may be the cause"
    times = f"{interruptions} time{'s' * (interruptions > 1)}"
    return (
        f"step {call.name} was cut off {times} by {cause}. "
        "Check what it did, then retry or cancel the run."
    )


def step_failed(call: Call, error: BaseException) -> StepFailed:
    tries = f"{call.attempts} attempt{'s' * (call.attempts != 1)}"
    kind = error.type_name if isinstance(error, ForeignError) else type(error).__name__
    failure = StepFailed(
        f"Step {call.name} failed after {tries}: {summary(error)}", call.name, call.attempts, kind
    )
    try:
        getattr(error, "__notes__", None)
    except Exception:  # its `__getattr__` raises, so it can be neither stored nor printed
        error = ForeignError(kind, summary(error).removeprefix(kind).removeprefix(": "))
    failure.__cause__ = error
    return failure
