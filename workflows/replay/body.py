"""One pass through a workflow's body, live and on replay alike.

A body only asks, and is told. Its requests gather in `fresh` and its cancels in `withdrawn`, for
its owner to act on. Outcomes come back one at a time in the journal's order, each until the body
is at rest. Nothing here touches the store or the clock, so a dry run needs no more than this.
"""

import asyncio
import sys
import zlib
from asyncio import current_task
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context, copy_context
from functools import partial
from heapq import heappop, heappush
from typing import Any, Literal, Protocol

from msgspec import Struct

from regrow.actors.compat import running_loop
from regrow.actors.interrupt import Interrupt, enter
from regrow.actors.log import logger
from regrow.storage.codec import Codec, Codecs, Signature, decode_error
from regrow.storage.codec.compiled.direct import INDIRECT
from regrow.storage.codec.fingerprint import made_up
from regrow.storage.codec.signature import Arguments
from regrow.storage.errors import DefinitionError, RegrowError, Rejected
from regrow.workflows.replay.branches import with_step
from regrow.workflows.replay.differences import lost_timeout, mismatch
from regrow.workflows.replay.endings import ContinueAsNew, Ending, judge, leaves, raised_at, summary
from regrow.workflows.replay.loop import BodyLoop
from regrow.workflows.replay.matching import LATER, NO_CALLS, Matcher
from regrow.workflows.replay.request import BODY, Request, StepRequest
from regrow.workflows.replay.sites import short_site, suspended_at, user_site
from regrow.workflows.replay.tasks import BodyTask
from regrow.workflows.replay.timeouts import Timeout, Timeouts, wake_sleeper
from regrow.workflows.specs import StepSpec, WorkflowSpec
from regrow.workflows.store.journal import Call
from regrow.workflows.store.kinds import ATTEMPT, STOP
from regrow.workflows.store.names import digest
from regrow.workflows.store.records import OutputMark
from regrow.workflows.streams.body_writes import BodyWrites

_NO_VARIABLES = Context()


class Header(Struct, frozen=True):
    id: str
    version: int
    generation: int
    created: float
    input: bytes
    nonce: str | None = None
    undone: bool = False  # an undo action had begun when this replay did
    time: float = 0.0  # on its loop's clock, until the first outcome
    mark: OutputMark | None = None  # as it was when this replay began


class BodyHost(Protocol):
    """What a body needs from the engine."""

    @property
    def codecs(self) -> Codecs: ...

    @property
    def usable_steps(self) -> dict[StepSpec, Signature]:
        """Some of the steps that are known to work here."""

    def knows(self, workflow: WorkflowSpec) -> bool: ...

    def check_fit(self, step: StepSpec, within: Iterable[WorkflowSpec]) -> None:
        """Raise `ResourceExhausted` if the step's needs can never fit in those nested runs."""

    def usual_seconds(self, step: str) -> float | None: ...

    def enter(self, body: "Body") -> object:
        """Make the current context that of `body`, and return its Flow."""

    def report(self, body: "Body", error: BaseException) -> None: ...


class Body:
    __slots__ = (
        "host", "codecs", "workflow", "header", "fresh", "has_unchecked_steps", "withdrawn",
        "waiting", "answering", "undos", "filled", "writes", "phase", "ending", "dropped", "flow",
        "loop", "replaying", "outcomes", "timeouts", "lost_timeout", "seen", "_quiet", "_matcher",
        "_recorded_until", "_outstanding", "_raised", "_stop", "_felt", "_forced", "_fault",
        "_derived", "_context", "_main", "__weakref__",
    )  # fmt: skip

    def __init__(
        self,
        host: BodyHost,
        workflow: WorkflowSpec,
        header: Header,
        calls: Iterable[Call],
        *,
        quiet: bool = False,
    ) -> None:
        self.host = host
        self.codecs = host.codecs
        self.workflow = workflow
        self.header = header
        self.fresh: deque[Request] = deque()
        self.has_unchecked_steps = False  # `fresh` may have one that is not among the usable
        self.withdrawn: list[Request] = []
        self.waiting: dict[int, Request] = {}  # by the number of its call
        self.answering: set[str] = set()  # the questions whose handlers are under way
        self.undos: list[Callable[[], Awaitable[object]]] = []
        # Values that lacked a field and got it from a factory, by their call, or None for the
        # input. Its owner stores them before any step sees them, or a replay would make up others.
        self.filled: list[tuple[Call | None, bytes]] = []
        self.writes: BodyWrites | None = None  # once it has written to a stream, or labelled
        self.phase: Literal["body", "drain", "undo", "done"] = "body"
        self.ending: Ending | None = None
        self.dropped = False
        self.flow: object = None  # from its start, until it is dropped
        self._quiet = quiet
        seed = zlib.crc32(header.id.encode(errors="replace"))
        self.loop = BodyLoop(  # type: ignore[abstract]
            self._report, self, seed, header.time, in_actor=not quiet
        )
        recorded = list(calls)
        self.replaying = quiet or bool(recorded)
        self._matcher = Matcher(recorded) if recorded else NO_CALLS
        self._recorded_until = 0
        self.outcomes: list[tuple[int, Call]] = []  # that it has yet to see, as a heap by position
        timeouts = []
        for call in recorded:
            if call.position is not None and call.position > self._recorded_until:
                self._recorded_until = call.position
            if call.kind.launch is STOP and call.position:
                heappush(self.outcomes, (call.position, call))
            elif call.kind.is_timeout:
                timeouts.append(call)
                if call.status == "completed" and call.position:
                    heappush(self.outcomes, (call.position, call))
        self.timeouts = Timeouts(self, timeouts) if timeouts else None  # made on first use
        self.lost_timeout: Call | None = None  # it once fired, and this code has not set it
        self.seen = 0  # the position of the last outcome delivered
        self._outstanding = 0
        self._raised: dict[int, tuple[BaseException, int]] = {}
        self._stop: Call | None = None
        self._felt = False  # whether the last stop has reached the body as a CancelledError
        self._forced = False
        self._fault: Ending | None = None  # no stop gets past it
        self._derived = 0
        self._context = copy_context()
        self._main: BodyTask | None = None

    def start(self) -> None:
        self.flow = flow = self._context.run(self.host.enter, self)
        self._run_loop(self._context.run, self._begin, flow)
        self._at_rest()
        if self.timeouts is not None:
            self.timeouts.match()

    def _run_loop(self, first: Callable[..., object], *args: object) -> None:
        self.loop.run(first, args)
        if self._matcher.undecided:
            for request, call in self._matcher.decide():
                self._matched(request, call)
        if (overrun := self.loop.overrun) is not None:
            self._fault = Ending("stuck", error=overrun, reason=str(overrun))

    def _begin(self, flow: object) -> None:
        BODY.set(self)
        self._main = main = self.loop.create_task(self._run(flow))
        main.has_branch = True

    async def _run(self, flow: object) -> None:
        name = self.workflow.name
        try:
            signature = self.workflow.signature(self.codecs)
            args, kwargs = signature.decode_directly(self.header.input) or self._input(signature)
        except Exception as error:
            self._fault = Ending("stuck", error=error, reason=_bug(error))
            return
        try:
            value = await self.workflow.body(flow, *args, **kwargs)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            if self.dropped:
                raise
            fail_on, undone = self.workflow.fail_on, self.header.undone
            self.ending = self.ending or judge(error, self._number_of, fail_on, undone)
            return
        try:
            ending = Ending("completed", signature.result.encode(value, f"The result of {name}"))
        except Exception as error:
            ending = Ending("stuck", error=error)
        self.ending = self.ending or ending

    def _input(self, signature: Signature) -> Arguments:
        what = f"The input of {self.workflow.name}"
        (args, kwargs), filled = made_up(signature.decode, self.header.input, what)
        if filled:
            self.filled.append((None, signature.encode(args, kwargs, what)))
        return args, kwargs

    def _number_of(self, error: BaseException) -> int | None:
        raised = self._raised.get(id(error))
        return (self.timeouts or Timeouts(self)).behind(error) if raised is None else raised[1]

    def _report(self, error: BaseException) -> None:
        expected = (Rejected, RegrowError, *self.workflow.fail_on)
        if not (self.dropped or self.replaying or isinstance(error, expected)):
            self.host.report(self, error)

    # What the body asks for

    def submit(self, request: Request) -> Request:
        if self.dropped:
            return request  # to wait until it is cancelled
        if running_loop() is not self.loop:
            raise self._used_outside()
        if request.kind.awaited:
            self._outstanding += 1
            if current_task(self.loop) is not self._main:
                request.branch = self.loop.branch()
                if request.kind.launch is ATTEMPT:
                    request.branch = with_step(request.branch, request.target)
        if not self._matcher.unclaimed:
            self.fresh.append(request)
        elif (call := self._matcher.claim(request)) is not LATER:
            self._matched(request, call)
        return request

    def _used_outside(self) -> DefinitionError:
        return DefinitionError(
            f"The flow of run {self.header.id!r} was used outside its body. "
            "A step finds what it needs through context()."
        )

    def set_sleep(self, delay: float, sleeper: "asyncio.Future[Any]", result: object) -> Request:
        """`asyncio.sleep` is the same call as `flow.sleep`."""
        request = Request(self, "sleep", "sleep", user_site(sys._getframe(1)), delay=delay)
        request.add_done_callback(partial(wake_sleeper, sleeper, result))
        return self.submit(request)

    def set_timeout(
        self, when: float, callback: Callable[..., object], args: tuple[Any, ...], context: Context
    ) -> Timeout:
        timeout = Timeout(self, user_site(sys._getframe(1)), when, callback, args, context)
        if self.dropped:
            return timeout
        if running_loop() is not self.loop:
            raise self._used_outside()
        if current_task(self.loop) is not self._main:
            timeout.branch = self.loop.branch()
        self.timeouts = self.timeouts or Timeouts(self)
        self.timeouts.add(timeout)
        return timeout

    def open_writes(self) -> BodyWrites:
        if self.dropped:
            return BodyWrites(None, discard=True)
        if running_loop() is not self.loop:
            raise self._used_outside()
        if self.writes is None:
            self.writes = BodyWrites(self.header.mark, discard=self._quiet)
        return self.writes

    def _matched(self, request: Request, call: Call | None) -> None:
        if call is None:
            self.fresh.append(request)
        elif request.kind.awaited:
            request.bind(call)
            if call.position is None:
                self.fresh.append(request)
            else:
                self.post(call)

    def call_step(
        self,
        step: StepSpec,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: str | None,
        node: str | None = None,
        priority: float = 0.0,
    ) -> Request:
        """With `node`, the call goes by that name and is matched by it alone."""
        if (signature := self.host.usable_steps.get(step)) is None:
            signature, self.has_unchecked_steps = step.signature(self.codecs), True
        request = StepRequest(loop=self.loop)
        direct = INDIRECT if kwargs or step.match is not None else signature.direct(len(args))
        if direct.write is not None and (arguments := direct.write(args, kwargs)):
            request.arguments, request.reread = arguments, direct.reread
            request.given = args if direct.frozen else None
        else:
            request.encode(step, signature, args, kwargs)
        request.body, request.made_after, request.site = self, self.seen, site
        request.target, request.name, request.signature = step, step.name, signature
        request.results = signature.result
        request.call = request.branch = request.written = None
        request.launched = request.withdrawn = False
        if node is not None:
            request.name, request.signature, request.priority = node, None, priority
        return self.submit(request)

    def call_child(
        self,
        workflow: WorkflowSpec,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: str | None,
        node: str | None = None,
    ) -> Request:
        if not self.host.knows(workflow):
            self.loop.refuse(
                f"calls workflow {workflow.name!r}, which is not registered,",
                "Add it to Runtime(workflows=[...]).",
            )
        signature = workflow.signature(self.codecs)
        request = Request(
            self, "child", node or workflow.name, site, workflow,
            arguments=signature.encode(args, kwargs, f"The input of {workflow.name}"),
            signature=signature if node is None else None,
            decode=signature.result.decode,
        )  # fmt: skip
        return self.submit(request)

    def derive_id(self) -> str:
        """An id that is new each time, and the same on replay."""
        self._derived += 1
        header = self.header
        nonce = () if header.nonce is None else (header.nonce,)
        return digest(header.id, header.created, header.generation, self._derived, *nonce)

    # What its owner tells it

    def checked(self, count: int) -> None:
        """The steps among the first `count` of `fresh` are usable."""
        self.has_unchecked_steps = len(self.fresh) > count

    def post(self, call: Call) -> None:
        """`call` has its outcome. If the body has not made it yet, it will find that out itself."""
        if call.position is not None and (call.number in self.waiting or call.kind.launch is STOP):
            heappush(self.outcomes, (call.position, call))

    def deliver(self) -> bool:
        """Hand over the next outcome and run until at rest. False if there is none."""
        if not self.outcomes or self._fault is not None or self.lost_timeout is not None:
            return False
        position, call = self.outcomes[0]
        is_stop = call.kind.launch is STOP
        if is_stop and self._owes_one_before(call):
            return False  # the undo actions are not all rebuilt
        heappop(self.outcomes)
        if position > self.seen:
            self.seen = position
        self.replaying = position <= self._recorded_until
        if (ended := call.ended) is not None and ended > self.loop.now:
            self.loop.now = ended
        if is_stop:
            self._run_loop(self._stopped, call)
        elif self.timeouts is not None and call.kind.is_timeout:
            if (timeout := self.timeouts.take(call)) is None:
                self.lost_timeout = call
                return False
            self._run_loop(timeout.fire)
        else:
            self._outstanding -= 1
            request = self.waiting.pop(call.number)
            written = request.written
            if written is not None and written[0] is call.outcome and not request.withdrawn:
                self._run_loop(request.set_result, written[1])
            else:
                self._run_loop(self._resolve, request, call)
        if self.ending is not None or not self._outstanding or self.loop.misuse or self._forced:
            self._at_rest()
        if self.timeouts is not None:
            self.timeouts.match()
        return True

    def _owes_one_before(self, call: Call) -> bool:
        return any(missing.number < call.number for missing in self._matcher.missing())

    def _resolve(self, request: Request, call: Call) -> None:
        succeeded = call.status in ("completed", "skipped")
        through = request.withdrawn and succeeded and call.kind.has_effect
        if call.status == "cancelled" or (request.withdrawn and not through):
            self._felt = True
            request.end_cancelled()
            return
        try:
            if not succeeded:
                error = decode_error(call.outcome or b"")
                self._raised[id(error)] = error, call.number
                request.set_exception(error)
            elif request.decode is None or call.outcome is None:
                request.set_result(None)
            else:
                request.set_result(self._result(request.decode, call, call.outcome))
        except Exception as misfit:
            self._fault = Ending("stuck", error=misfit, reason=_bug(misfit))
        if through and request.cancelled_by is not None:
            self.loop.call_soon(request.cancelled_by.cancel_again)

    def _result(self, decode: Callable[[bytes, str], Any], call: Call, blob: bytes) -> Any:
        codec = getattr(decode, "__self__", None)
        if type(codec) is Codec and (read := codec.decode_directly(blob)) is not None:
            return read[0]
        what = f"The result of {call.name}"
        if call.kind.launch is ATTEMPT and call.detail is None and not self.replaying:
            return decode(blob, what)  # this very code has just stored it, so it lacks no field
        value, filled = made_up(decode, blob, what)
        if filled and isinstance(codec, Codec):
            self.filled.append((call, codec.encode(value, what)))
        return value

    def _stopped(self, call: Call) -> None:
        if self.phase in ("undo", "done") or (call.name == "cancel" and self._stop is not None):
            return  # a run that is past its deadline or a limit fails, whatever comes after
        if call.name == "force":
            self._forced = True
            self._outstanding = 0
            self._cancel_timeouts()
            self.fresh.clear()
            self.withdrawn.clear()
            return
        if self.phase == "body" or call.name == "limit":
            self._stop, self._felt = call, False
        if self.phase == "body" and self.ending is None and self._main is not None:
            self.loop.stopping = True
            self._main.cancel()
        if call.name != "cancel" and self.phase == "drain":
            self.loop.cancel_tasks(again=True)

    def _cancel_timeouts(self) -> None:
        if self.timeouts is not None:
            self.timeouts.cancel_all()

    def _awaits_timeout(self) -> bool:
        """One that is left when all the tasks have ended holds up nothing."""
        return self.timeouts is not None and bool(self.timeouts.live and self.loop.tasks)

    def _at_rest(self) -> None:
        """Move on through the phases, as far as the body's tasks allow."""
        misuse, self.loop.misuse = self.loop.misuse, None
        if self.phase == "body":
            if misuse is not None:
                self.ending = Ending("stuck", error=misuse)
            elif self.ending is None:
                if self._outstanding or self._awaits_timeout():
                    return
                self.ending = Ending("stuck", error=self._blocked())
            if self.ending.kind == "stuck" and self._stop is None:
                return
            self.phase = "drain"
            if self.loop.tasks and not self._forced:
                self._run_loop(self.loop.cancel_tasks)
        if self.phase == "drain":
            if self._outstanding or self._awaits_timeout():
                return
            self._cancel_timeouts()
            self.ending = self._verdict()
            self.phase = "done"
            if self.undos and self.ending.kind in ("failed", "cancelled"):
                self.phase = "undo"
                self._run_loop(self._context.run, self.loop.create_task, self._undo())
                misuse, self.loop.misuse = self.loop.misuse, None
        if self.phase == "undo" and self._fault is None:
            if misuse is not None or not (self._outstanding or self._awaits_timeout()):
                self._fault = _undo_failed(Ending("stuck", error=misuse or self._blocked()))

    def _verdict(self) -> Ending:
        ending, stop = self.ending, self._stop
        assert ending is not None
        if stop is None:
            return ending
        if stop.name == "cancel":
            return ending if ending.kind in ("completed", "failed") else Ending("cancelled")
        if stop.name == "deadline" and ending.kind == "completed" and not self._felt:
            return ending
        return Ending("failed", stop.outcome)

    async def _undo(self) -> None:
        try:
            while self.undos:
                await enter(self.undos.pop(), (), {})
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            self._fault = _undo_failed(judge(error, self._number_of, self.workflow.fail_on))
        else:
            self.phase = "done"

    def _blocked(self) -> DefinitionError:
        sites = dict.fromkeys(filter(None, map(suspended_at, self.loop.tasks)))
        return DefinitionError(
            f"A workflow's body waits at {', '.join(sites) or 'an unknown line'} for something "
            "that no step, signal or timer will bring about. Wait with flow.wait or flow.sleep, "
            "and do I/O in a step."
        )

    def asks_for_one_step(self) -> bool:
        """Whether to launch one step is all that there is to do for it."""
        return (
            len(self.fresh) == 1 and self.fresh[0].kind.launch is ATTEMPT
            and self.ending is None and self._fault is None
            and not (self.outcomes or self.withdrawn or self.filled or self.has_unchecked_steps)
            and not self._matcher.owed and (self.writes is None or not self.writes.after)
        )  # fmt: skip

    def stuck(self) -> Ending | None:
        """Why nothing that it asks for may be done. Call it once `deliver` has returned False."""
        ending = self.ending
        if self._fault is not None:
            return self._fault
        if ending is not None and ending.kind == "stuck" and self.phase == "body":
            assert ending.error is not None
            ending.reason = _bug(ending.error)
            return ending
        if (lost := self.lost_timeout) is not None:
            if all(call.made_after >= (lost.position or 0) for call in self._matcher.missing()):
                return Ending("stuck", reason=lost_timeout(lost))
        return self._mismatch() if self._matcher.owed else None

    def _mismatch(self) -> Ending:
        old = self._matcher.missing()[0]
        new = next((r for r in self.fresh if r.call is None and not r.kind.is_timeout), None)
        signature = self._matcher.signatures.get((old.kind, old.name))
        return Ending("stuck", reason=mismatch(old, signature, new, ended=self.ending is not None))

    def missing(self) -> list[Call]:
        return self._matcher.missing()

    def drop(self) -> Ending | None:
        """Let go of it. Its `finally` blocks run and start nothing. If they overran, says so."""
        self.dropped = self.replaying = True
        errors = self.loop.unwind()
        self.waiting.clear()
        self.fresh.clear()
        self.undos.clear()
        self._context, self._main, self.flow = _NO_VARIABLES, None, None  # these lead back to it
        if not errors:
            self._raised.clear()
            return None
        overrun = self.loop.overrun if any(one is self.loop.overrun for one in errors) else None
        if not self._quiet and (error := overrun or next(filter(self._is_bug, errors), None)):
            log = logger("regrow.workflows", run=self.header.id, workflow=self.workflow.name)
            log.error("a body's clean-up failed as its run was evicted", exc_info=error)
        self._raised.clear()
        if overrun is None:
            return None
        reason = f"a finally block does not end when the run is evicted. {overrun}"
        return Ending("stuck", error=overrun, reason=reason)

    def _is_bug(self, error: BaseException) -> bool:
        usual = asyncio.CancelledError | Interrupt | Rejected | RegrowError | ContinueAsNew
        expected = (usual, *self.workflow.fail_on)
        return not all(isinstance(one, expected) or self._number_of(one) for one in leaves(error))


def _undo_failed(ending: Ending) -> Ending:
    error = ending.error or DefinitionError("An undo action called flow.continue_as_new.")
    if ending.kind == "failed":
        reason = f"an undo action failed: {summary(error)}"
        return Ending("stuck", None, error, reason, "undo", ending.culprits)
    return Ending("stuck", error=error, reason=f"while undoing, {_bug(error)}")


def _bug(error: BaseException) -> str:
    if isinstance(error, RegrowError):
        return str(error)
    where = f" at {short_site(site)}" if (site := raised_at(error)) else ""
    if isinstance(error, RuntimeError) and "different" in str(error) and "loop" in str(error):
        return (
            f"its body awaits something of the host's event loop{where}. "
            "Move it into a step: a body only decides, and steps do the I/O."
        )
    return f"its body raised {summary(error)}{where}"
