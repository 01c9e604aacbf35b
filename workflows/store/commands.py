"""Which commands a run takes, as it stands. Its owner and every sender go by this one rule."""

from typing import NamedTuple

from regrow.actors.errors import Conflict
from regrow.actors.interrupt import enter
from regrow.storage.codec import Signature, unpack
from regrow.storage.tables.actors import MailRow
from regrow.storage.tables.runs import RunRow
from regrow.workflows.store.names import digest
from regrow.workflows.store.reading import detail_of
from regrow.workflows.store.records import FINAL, Signalled, StartCommand

_VERBS = {"pause": "be paused", "resume": "be resumed", "abandon": "be abandoned"}


class RunFacts(NamedTuple):
    """All that decides it, whether from a run in memory or from its row."""

    id: str
    workflow: str
    status: str
    parent: str | None
    undone: bool
    first_input: bytes


def facts_of(row: RunRow) -> RunFacts:
    detail = detail_of(row)
    input = detail.first_input or row.input
    return RunFacts(row.id, row.workflow, row.status, row.parent, detail.undone, input)


def after_commands(id: str, run: RunFacts | None, letters: list[MailRow]) -> RunFacts | None:
    """How it will stand once `letters` are taken, which are to it or to the runs above it."""
    for letter in letters:
        if run is None:
            if letter.message == "start" and letter.key == id:
                start = unpack(letter.arguments, "A stored start", StartCommand)
                run = RunFacts(id, start.workflow, "pending", None, False, start.input)
        elif letter.message == "abandon" and run.status not in FINAL:
            run = run._replace(status="cancelled")
        elif letter.message == "retry" and run.status == "failed" and not run.undone:
            run = run._replace(status="pending")
        elif letter.message == "delete" and run.status in FINAL:
            run = None
    return run


def has_effect(run: RunFacts, command: str, payload: object) -> bool:
    """False if the run has nothing to do about it. Raises `Conflict` if the run refuses it."""
    if command == "retry":
        _check_retry(run)
    elif command == "delete":
        check_ended(run.id, run.status)
    elif run.status in FINAL:
        if command == "cancel" or (command == "abandon" and run.status == "cancelled"):
            return False
        what = f"take the signal {payload.name!r}" if isinstance(payload, Signalled) else None
        raise Conflict(
            f"Run {run.id!r} is {run.status} already, so it cannot {what or _VERBS[command]}."
        )
    return True


def check_ended(id: str, status: str) -> None:
    if status not in FINAL:
        raise Conflict(
            f"Run {id!r} is {status}, and only a run that has ended can be deleted. Wait for it, "
            "or cancel or abandon it first."
        )


def _check_retry(run: RunFacts) -> None:
    if run.status not in ("failed", "stuck"):
        raise Conflict(
            f"Run {run.id!r} is {run.status}. Only a failed or stuck run can be retried."
        )
    if run.status == "failed" and run.undone:
        raise Conflict(
            f"Run {run.id!r} has been undone, so the steps that it completed no longer hold. "
            "Start a new run."
        )
    if run.status == "failed" and run.parent is not None:
        raise Conflict(f"Run {run.id!r} is a child. Retry its parent, {run.parent!r}.")


def other_workflow(id: str, actual: str, expected: str) -> Conflict:
    return Conflict(f"Run {id!r} is a run of {actual}, not of {expected}.")


def check_join(run: RunFacts, start: StartCommand, signature: Signature | None) -> None:
    """Raise `Conflict` unless `start` repeats the one that began the run."""
    if run.workflow != start.workflow:
        raise Conflict(
            f"The id {run.id!r} is taken by a run of {run.workflow}. Give this one another id."
        )
    first, given = run.first_input, start.input
    if first != given and (signature is None or not enter(signature.same, (first, given), {})):
        raise Conflict(
            f"Run {run.id!r} of {run.workflow} was started with other arguments. "
            "Give the same ones to join it, or another id to start a new run."
        )


def signal_keys(id: str, letters: list[MailRow]) -> set[str]:
    """The `once_key` of each signal to run `id` among `letters`."""
    signals = (each for each in letters if each.message == "signal" and each.key == id)
    return {once_key(unpack(each.arguments, "A stored signal", Signalled)) for each in signals}


def once_key(signal: Signalled) -> str:
    """Under which a run remembers that it has had a signal with a `key`."""
    return digest(signal.name, signal.key)
