"""Records what a body asks for and sets it going, and decides what comes of its cancels."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from regrow.actors.errors import ResourceExhausted
from regrow.storage.codec import encode_error, pack
from regrow.storage.errors import DefinitionError
from regrow.workflows.execution import children, limits
from regrow.workflows.execution.attempts import Attempt, was_cut_off
from regrow.workflows.replay.body import Body
from regrow.workflows.replay.request import Operation, Request
from regrow.workflows.store.journal import WATCHING, WORK, Call
from regrow.workflows.store.names import reply_token
from regrow.workflows.store.records import ResourceUsage

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

BATCH = 32  # requests between two looks at the slice


def launch_some(run: "Execution", body: Body) -> None:
    for _ in range(min(len(body.fresh), BATCH)):
        if run.body is not body:
            return
        request = body.fresh.popleft()
        call = request.call
        if call is not None and (call.position is not None or request.launched):
            continue  # it ended while the body was catching up
        request.launched = True
        refusal = None
        if call is None:
            call, refusal = _record(run, body, request)
        elif call.loose:
            call.ensure_detail().loose = False
            call.made_after = request.made_after
            if call.number not in run.journal.open:
                run.journal.place(call)
                body.post(call)
                continue
            run.journal.write(call)
        if request.withdrawn:
            _withdraw(run, request, call)
        elif refusal is not None:
            run.close(call, "failed", refusal)
        else:
            _LAUNCH[call.kind](run, request, call)


def _record(run: "Execution", body: Body, request: Request) -> tuple[Call, bytes | None]:
    is_work = request.kind in WORK and not request.withdrawn
    if run.metered and request.arguments is not None:
        run.charge(ResourceUsage(storage=len(request.arguments)))
    refusal = limits.refusal(run, is_work)
    if is_work and refusal is None:
        if run.parent is None:
            run.usage.steps += 1
        else:
            limits.share(run, ResourceUsage(steps=1))
    call = run.journal.add(request.kind, request.name, request.arguments, request.made_after)
    call.site = request.site
    if request.kind != "tell":
        body.bind(request, call)
    return call, refusal


def _step(run: "Execution", request: Request, call: Call) -> None:
    step = request.target
    if call.number in run.attempts:
        return  # it outlived the body that first asked for it
    if call.due is not None and call.due > run.engine.wall():
        run.waits.arm(call)
        return
    call.due = None
    try:
        if step.isolation != "loop":
            run.engine.check_step(step)
        if step.demand.needs:
            run.account().check(step.demand)
    except (ResourceExhausted, DefinitionError) as error:
        run.close(call, "failed", encode_error(error))
    else:
        if call.name != step.name:
            call.ensure_detail().step = step.name
        Attempt(run, call, step, request.priority).begin()


def _skip(run: "Execution", request: Request, call: Call) -> None:
    call.ensure_detail().note = request.target or None
    run.close(call, "skipped", None)


def _value(run: "Execution", request: Request, call: Call) -> None:
    engine = run.engine
    value = engine.wall() if call.name == "now" else engine.random.randbytes(16)
    run.close(call, "completed", pack(value))


def _wait(run: "Execution", request: Request, call: Call) -> None:
    timed = request.delay is not None or request.until is not None
    retried = call.detail is not None and (timed or call.detail.branch is None)
    if call.started is None or (call.due is None and retried):
        call.started = now = run.engine.wall()
        call.due = request.until if request.delay is None else now + request.delay
        call.site = request.site
        run.journal.write(call)
    elif call.site != request.site:  # a deploy has moved the line
        call.site = request.site
        run.journal.write(call)
    run.waits.arm(call)
    if call.kind == "wait":
        run.waits.listen(request)


def _tell(run: "Execution", request: Request, call: Call) -> None:
    request.target()
    run.close(call, "completed", None)


def token_of(run: "Execution", call: Call) -> str:
    return reply_token(run.nonce, run.generation, call.number, call.attempts)


def _operate(run: "Execution", request: Request, call: Call) -> None:
    operation: Operation = request.target
    if call.status == "running" or call.number in run.operations:
        return
    call.started = call.started or run.engine.wall()
    if operation.watches:
        call.ensure_detail().note = WATCHING
    if operation.post is None:
        run.journal.write(call)
        system = run.engine.system
        run.operations[call.number] = system.task(_perform(run, call, operation), system.carrying())
        return
    call.attempts += 1
    if operation.answered:  # first, since a run that is in memory answers before `post` returns
        call.status = "running"
        run.journal.write(call)
    operation.post(token_of(run, call))
    if not operation.answered:
        run.close(call, "completed", None)


async def _perform(run: "Execution", call: Call, operation: Operation) -> None:
    writer, outcome, error = run.engine.writer, None, None

    async def attempt() -> bytes | None:
        assert operation.perform is not None
        if run.gone:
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
    if not run.gone and run.operations.get(call.number) is asyncio.current_task():
        del run.operations[call.number]
        if error is None:
            run.close(call, "completed", outcome)
        else:
            run.close(call, "failed", encode_error(error))


def stop_watching(run: "Execution", every: bool = False) -> None:
    """Stop the operations that only wait for something, or `every` one. Their calls stay open."""
    for number in list(run.operations):
        if every or run.journal.calls[number].watching:
            run.operations.pop(number).cancel()


def withdraw_all(run: "Execution", body: Body) -> None:
    # A task group cancels in the order of a set, which a simulation could not repeat. The latest
    # go first, so that the place that one gives up is not handed to the next to be cancelled.
    launched = {r.call.number: r for r in body.withdrawn if r.launched and r.call}
    body.withdrawn.clear()
    for number in sorted(launched, reverse=True):
        if (call := run.journal.open.get(number)) is not None:
            _withdraw(run, launched[number], call)


def _withdraw(run: "Execution", request: Request, call: Call) -> None:
    if (attempt := run.attempts.get(call.number)) is not None:
        attempt.withdraw()
    elif call.kind == "child" and call.status == "running":
        children.tell(run, call, "cancel")
    elif call.kind == "op" and (call.status == "running" or call.number in run.operations):
        if request.target.watches:
            if (task := run.operations.pop(call.number, None)) is not None:
                task.cancel()
            run.close(call, "cancelled", None)
    elif call.kind == "step" and was_cut_off(call) and not request.target.interruptible:
        _finish_cut_off(run, request, call)
    else:
        run.close(call, "cancelled", None)


def _finish_cut_off(run: "Execution", request: Request, call: Call) -> None:
    """A started attempt finishes first, across a restart too, or its undo would be lost."""
    if call.ensure_detail().interruptions >= request.target.retry.interruptions:
        run.close(call, "cancelled", None)
        return
    call.due = None
    _step(run, request, call)
    if (attempt := run.attempts.get(call.number)) is not None:
        attempt.withdrawn = True


_LAUNCH: dict[str, Callable[["Execution", Request, Call], None]] = {
    "step": _step,
    "child": children.launch,
    "skip": _skip,
    "op": _operate,
    "tell": _tell,
    "sleep": _wait,
    "wait": _wait,
    "value": _value,
}
