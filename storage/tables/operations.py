"""Operators' commands, from the command line or the dashboard, and what came of each."""

from typing import Literal, NamedTuple, TypeAlias

from regrow.storage.table import Table

# A command is "stored" until a process has "taken" or "refused" it. A signal is "queued" at its run
# in between, until the run waits for it, since only then is its type known.
CommandStatus: TypeAlias = Literal["stored", "queued", "taken", "refused"]


class AuditRow(NamedTuple):
    id: str
    time: float
    by: str
    action: str
    run: str | None
    detail: str
    outcome: CommandStatus
    reason: str | None  # why it was refused


AUDIT = Table("audit", AuditRow, indexes=(("run", "time"), ("time", "id")))

TABLES = (AUDIT,)
