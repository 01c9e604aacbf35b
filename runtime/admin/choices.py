"""What an operator can usefully do with a run as it stands."""

from msgspec import Struct

from regrow.actors.errors import Conflict
from regrow.runtime.inspection.finding import find_run
from regrow.storage.errors import EncodingError
from regrow.storage.store import Store
from regrow.workflows.store.call_rows import count_calls
from regrow.workflows.store.commands import RunFacts, has_effect
from regrow.workflows.store.journal import OPEN
from regrow.workflows.store.kinds import STOP, of_kind
from regrow.workflows.store.reading import detail_of
from regrow.workflows.store.records import FINAL, Signalled


class Choices(Struct):
    actions: list[str]
    signals: list[str]  # the names that it waits for
    no_retry: str | None = None  # why a failed or stuck run cannot be retried


async def awaited_signals(store: Store, id: str) -> list[str]:
    signals = of_kind(lambda kind: kind.takes_signal)
    waits = await count_calls(store, id, signals, ("status", "in", OPEN), by=["name"])
    return sorted(name for (name,) in waits)


async def choices(store: Store, id: str) -> Choices:
    """The commands that the run would take, and that would change something."""
    row = await find_run(store, id, ("input", "outcome", "structure", "baggage"))
    try:
        detail = detail_of(row)
    except EncodingError as error:
        return Choices(["delete" if row.status in FINAL else "abandon"], [], str(error))
    is_stop = of_kind(lambda kind: kind.launch is STOP)
    useful = {
        "signal": True,
        "pause": not detail.paused and row.status != "stuck",
        "resume": detail.paused,
        "retry": row.status in ("failed", "stuck"),
        "cancel": not (
            detail.undone or await count_calls(store, id, is_stop, ("name", "=", "cancel"))
        ),
        "abandon": True,
        "delete": True,
    }
    run = RunFacts(id, row.workflow, row.status, row.parent, detail.undone, b"")
    found = Choices([], await awaited_signals(store, id))
    for action in filter(useful.get, useful):
        try:
            if has_effect(run, action, Signalled("", b"") if action == "signal" else None):
                found.actions.append(action)
        except Conflict as refusal:
            if action == "retry":
                found.no_retry = str(refusal)
    return found
