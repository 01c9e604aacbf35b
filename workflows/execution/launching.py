"""Records what a body asks for and sets it going, and decides what comes of its cancels."""

import asyncio
from typing import TYPE_CHECKING

from regrow.actors.errors import ResourceExhausted
from regrow.storage.codec import encode_error
from regrow.workflows.execution.attempts import Attempt
from regrow.workflows.replay.body import Body
from regrow.workflows.replay.request import Operation, Request, StepRequest
from regrow.workflows.store.journal import Call
from regrow.workflows.store.kinds import ANSWER, AT_ONCE, ATTEMPT, CHILD, OPERATION, SKIP, WAIT
from regrow.workflows.store.names import reply_token

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

BATCH = 32  # requests between two looks at the slice


class Launcher:
    __slots__ = ("_run",)

    def __init__(self, run: "Execution") -> None:
        self._run = run

    def launch_some(self, body: Body) -> None:
        run = self._run
        left = BATCH
        while body.fresh and left and run.body is body:
            left -= 1
            if self.start_step(body, run.host.wall()):
                continue
            if not (request := body.fresh.popleft()).launch():
                continue
            call, kind, refusal = request.call, request.kind, None
            if call is None:
                arguments = request.arguments
                refusal = run.limits.count_call(arguments, kind.is_work and not request.withdrawn)
                call = run.journal.add(
                    kind, request.name, arguments, request.made_after, request.site
                )
                if body.phase == "undo":
                    call.set_undo()
                if kind.awaited:
                    request.bind(call)
            elif call.loose:
                run.journal.reclaim(call, request.made_after)
                if call.position is not None:
                    body.post(call)
                    continue
            if request.withdrawn and kind.launch is not ANSWER:
                self._withdraw(request, call)
            elif refusal is not None:
                run.close(call, "failed", refusal)
            elif kind.launch is ATTEMPT:
                self._attempt(request, call)
            elif kind.launch is CHILD:
                run.children.launch(request.target, call)
            elif kind.launch is OPERATION:
                self._operate(request.target, call)
            elif kind.launch is WAIT:
                run.waits.begin(request, call)
            elif kind.launch is ANSWER:
                run.waits.open_questions().answer(*request.target)
                run.close(call, "completed", None)
            elif kind.launch is AT_ONCE:
                run.close(call, "completed", request.target(run.host.wall(), run.host.random))
            else:
                assert kind.launch is SKIP
                call.note(request.target or None)
                run.close(call, "skipped", None)

    def start_step(self, body: Body, now: float) -> bool:
        """What launching comes to for a new call of a step that never waits, if that is next."""
        run, request = self._run, body.fresh[0]
        if not isinstance(request, StepRequest) or not request.target.never_waits:
            return False
        # One with no signature goes by a graph node's name.
        if request.call is not None or request.withdrawn or request.signature is None:
            return False
        if body.phase == "undo" or run.output is not None or not run.limits.count_step():
            return False
        del body.fresh[0]
        call = run.journal.add_running(
            request.name, request.arguments, request.made_after, request.site, request.branch, now
        )
        request.launched, request.call, body.waiting[call.number] = True, call, request
        run.attempts[call.number] = attempt = Attempt(run, call, request)
        run.host.writer.after(attempt.start)
        return True

    def _attempt(self, request: Request, call: Call) -> None:
        run, step = self._run, request.target
        if (attempt := run.attempts.get(call.number)) is not None:
            attempt.use_cached()  # or it has outlived the body that first asked for it
            return
        if call.due is not None:
            if call.due > run.host.wall() and not request.withdrawn:
                run.waits.arm(call)
                return
            call.postpone(None)
        try:
            if step.demand.needs:
                run.limits.account().check(step.demand)
        except ResourceExhausted as error:
            run.close(call, "failed", encode_error(error))
        else:
            if call.name != step.name:
                call.set_work(step.name)
            assert isinstance(request, StepRequest)
            Attempt(run, call, request).begin()

    # Operations

    def _token(self, call: Call) -> str:
        state = self._run.state
        return reply_token(state.nonce, state.generation, call.number, call.attempts)

    def _operate(self, operation: Operation, call: Call) -> None:
        run, system = self._run, self._run.host.system
        if call.status == "running" or call.number in run.operations:
            return
        call.launch(run.host.wall(), watching=operation.watches)
        if operation.post is None:
            run.journal.write(call)
            performing = self._perform(operation, call)
            run.operations[call.number] = system.task(performing, system.carrying())
        elif operation.answered:
            call.start()  # first, since a run that is in memory answers before `post` returns
            run.journal.write(call)
            operation.post(self._token(call))
        else:
            operation.post(self._token(call))
            call.start()
            run.close(call, "completed", None)

    def reply(self, token: str, value: bytes | None, error: bytes | None) -> None:
        call = self._run.journal.open.get(int(token.split(".")[1]))
        if call is not None and token == self._token(call):
            self._run.close(call, "completed" if error is None else "failed", error or value)

    async def _perform(self, operation: Operation, call: Call) -> None:
        run, writer = self._run, self._run.host.writer
        outcome, error = None, None

        async def attempt() -> bytes | None:
            assert operation.perform is not None
            if run.residency.evicted:
                return None
            await writer.committed()
            return await operation.perform()

        try:
            # A `StoreError` says nothing about the operation, so it is never recorded.
            outcome = await writer.retry.repeating(attempt)
        except Exception as raised:
            if writer.halted:
                return
            error = raised
        if not run.residency.evicted and run.operations.get(call.number) is asyncio.current_task():
            del run.operations[call.number]
            if error is None:
                run.close(call, "completed", outcome)
            else:
                run.close(call, "failed", encode_error(error))

    # Ending calls early

    def cancel_operations(self, *, only_watching: bool = False) -> None:
        """Their calls stay open."""
        run = self._run
        for number in list(run.operations):
            if not only_watching or run.journal.calls[number].watching:
                run.operations.pop(number).cancel()

    def abort(self) -> None:
        """End all that is under way, and record nothing."""
        self.cancel_operations()
        for attempt in reversed(list(self._run.attempts.values())):
            attempt.abort()

    def withdraw_all(self, body: Body) -> None:
        # A task group cancels in the order of a set, which a simulation could not repeat. The
        # latest go first, so that a freed slot does not go to the next to be cancelled.
        launched = {r.call.number: r for r in body.withdrawn if r.launched and r.call}
        body.withdrawn.clear()
        for number in sorted(launched, reverse=True):
            if (call := self._run.journal.open.get(number)) is not None:
                self._withdraw(launched[number], call)

    def _withdraw(self, request: Request, call: Call) -> None:
        run, launch, running = self._run, call.kind.launch, call.status == "running"
        if (attempt := run.attempts.get(call.number)) is not None:
            attempt.withdraw()
        elif launch is CHILD and running:
            run.children.command(call, "cancel")
        elif launch is OPERATION and (running or call.number in run.operations):
            if request.target.watches:
                if (task := run.operations.pop(call.number, None)) is not None:
                    task.cancel()
                run.close(call, "cancelled", None)
        elif (
            call.was_cut_off
            and not request.target.interruptible
            and call.ensure_detail().interruptions < request.target.retry.interruptions
        ):
            # A started attempt finishes first, across a restart too, or its undo would be lost.
            self._attempt(request, call)
        else:
            run.close(call, "cancelled", None)
