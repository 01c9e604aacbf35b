"""An operator's commands. Each goes into the inbox in one commit with its audit record."""

import asyncio
import json
import time
from datetime import datetime
from typing import Literal, TypeAlias

from msgspec import Struct

from regrow.actors.errors import Conflict, NotFound
from regrow.actors.settings import check_key
from regrow.actors.units import suggestion
from regrow.runtime.admin.choices import awaited_signals
from regrow.runtime.admin.jobs import NOT_IN_A_JOB, members_of
from regrow.runtime.inspection.finding import NotStarted, find_run
from regrow.runtime.inspection.processes import POLL_SECONDS, new_id, row_for, send_row, workers
from regrow.storage.codec import MAX_BYTES, MAX_DEPTH, json_number
from regrow.storage.errors import EncodingError, StoreError
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import MailRow
from regrow.storage.tables.operations import AUDIT, AuditRow, CommandStatus
from regrow.storage.writer import Writer
from regrow.workflows.store.names import RUN, check_name
from regrow.workflows.store.records import CommandOptions, Signalled
from regrow.workflows.store.sending import foresee, json_signal
from regrow.workflows.store.wording import as_datetime

Action: TypeAlias = Literal["pause", "resume", "cancel", "retry", "abandon", "delete"]

_LONGEST_DETAIL = 500


class AuditRecord(Struct):
    """A command, and what has come of it so far."""

    id: str
    time: datetime
    by: str
    action: str
    run: str | None
    detail: str
    outcome: CommandStatus
    reason: str | None


class CommandResult(Struct):
    """What to tell whoever gave a command."""

    outcome: CommandStatus
    text: str


def parse_json(data: bytes, what: str) -> object:
    """`data` may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    if len(data) > MAX_BYTES:
        raise EncodingError(f"{what} is over the limit of {MAX_BYTES >> 20} MiB.")
    if not data.strip():
        raise EncodingError(f"{what} is empty. Give JSON, such as null.")
    too_deep = EncodingError(f"{what} is nested more than {MAX_DEPTH} deep.")
    try:
        value = json.loads(data, parse_float=json_number)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise EncodingError(
            f"{what} is not JSON: {error}. Text goes in double quotes, as in '\"yes\"', and true,"
            " false and null are in lower case."
        ) from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = (each for each in level if isinstance(each, list | dict))
        level = [x for each in nests for x in (each.values() if type(each) is dict else each)]
    if level:
        raise too_deep
    return value


async def audit_trail(store: Store, run: str | None = None, limit: int = 100) -> list[AuditRecord]:
    """The newest first. Without a `run`, a job is one record, so that it hides no others."""
    where: list[Condition] = [NOT_IN_A_JOB if run is None else ("run", "=", run)]
    return _records(await store.select(Query(AUDIT, where, ("time", "id"), True, limit=limit)))


async def job_trail(store: Store, job: str, limit: int) -> list[AuditRecord]:
    """The commands that a job gave, in their order, but with the refused ones first."""
    rows: list[AuditRow] = []
    refused: tuple[Condition, ...] = ("outcome", "=", "refused"), ("outcome", "!=", "refused")
    for outcome in refused:
        rows += await store.select(Query(AUDIT, [*members_of(job), outcome], ("id",), limit=limit))
    if not rows and not await store.select(Query(AUDIT, [("id", "=", job)])):
        raise NotFound(f"The audit record has no command to all with the id {job[:200]!r}.")
    return _records(rows[:limit])


def _records(rows: list[AuditRow]) -> list[AuditRecord]:
    return [AuditRecord(row.id, as_datetime(row.time), *row[2:]) for row in rows]


def enter(
    writer: Writer,
    mail: MailRow,
    by: str,
    action: str,
    run: str | None,
    detail: str,
    outcome: CommandStatus = "stored",
) -> None:
    """Add `mail`, and an audit record under the same id."""
    if len(detail) > _LONGEST_DETAIL:
        detail = f"{detail[:_LONGEST_DETAIL]}..."
    send_row(writer, mail)
    writer.put(AUDIT, AuditRow(mail.id, time.time(), by, action, run, detail, outcome, None))


async def confirm(writer: Writer, what: str) -> None:
    try:
        await writer.committed()
    except StoreError as error:
        raise StoreError(
            f"The store did not confirm the {what}, but it may have gone through. Look at the"
            f" audit record before you give it again. {error}"
        ) from error


async def steer(
    writer: Writer, id: str, action: Action, by: str, wait: float, *, accept_changes: bool = False
) -> CommandResult:
    """Raises `NotFound` or `Conflict`, and stores nothing, if the refusal is certain."""
    detail = "accepting changes" if accept_changes else ""
    return await _give(writer, id, action, CommandOptions(accept_changes, by), by, detail, wait)


async def signal(
    writer: Writer, id: str, name: str, value: object, by: str, wait: float, key: str | None = None
) -> CommandResult:
    check_name(name, "signal")
    if key is not None:
        check_key(key, "A signal's key")
    payload = json_signal(name, value, key)
    if len(payload.value) > MAX_BYTES:
        raise EncodingError(f"The signal is over the limit of {MAX_BYTES >> 20} MiB.")
    detail = f"{name} {json.dumps(value, ensure_ascii=False)}"
    return await _give(writer, id, "signal", payload, by, detail, wait)


async def _give(
    writer: Writer,
    id: str,
    action: str,
    payload: CommandOptions | Signalled,
    by: str,
    detail: str,
    wait: float,
) -> CommandResult:
    store = writer.store
    try:
        row = await find_run(store, id)
    except NotStarted:
        pass
    else:
        # One that has no effect is stored all the same, for its audit record.
        if not await foresee(store, id, action, payload) and action == "cancel":
            raise Conflict(f"Run {id!r} is {row.status} already, so it cannot be cancelled.")
    payload.audit = record = new_id()
    enter(writer, row_for(RUN, id, action, payload, record), by, action, id, detail)
    await confirm(writer, action)
    name = payload.name if isinstance(payload, Signalled) else None
    try:
        return await _follow(store, record, id, name, time.monotonic() + wait)
    except StoreError as error:
        text = f"Stored the {action} for run {id!r}, but what came of it cannot be read. {error}"
        return CommandResult("stored", text)


async def _follow(
    store: Store, record: str, id: str, name: str | None, until: float
) -> CommandResult:
    """Wait for the command's outcome, for as long as a process can be expected to give it one."""
    while True:
        awaited = [] if name is None else await awaited_signals(store, id)
        up = bool(await workers(store))
        [row] = await store.get(AUDIT, [(record,)])
        if row is None:  # under a very short `keep`
            return CommandResult(
                "taken", f"Run {id!r} has dealt with it, and its record is pruned."
            )
        what = f"the {row.action}" if name is None else f"the signal {name!r}"
        if row.outcome == "taken" and row.action == "delete":
            return CommandResult("taken", f"Run {id!r} has been deleted.")
        if row.outcome == "taken":
            return CommandResult("taken", f"Run {id!r} has taken {what}.")
        if row.outcome == "refused":
            return CommandResult("refused", f"Run {id!r} refused {what}. {row.reason}")
        over = not up or time.monotonic() >= until
        if row.outcome == "queued" and (over or name not in awaited or await _halted(store, id)):
            text = f"Run {id!r} has queued {what}, and checks its type when it next waits for it."
            return CommandResult("queued", text + _mismatch(name, awaited))
        if over:
            when = (
                "No process has taken it yet" if up else "It takes effect when the service starts"
            )
            text = f"Stored {what} for run {id!r}. {when}."
            return CommandResult("stored", text + _mismatch(name, awaited))
        await asyncio.sleep(POLL_SECONDS)


async def _halted(store: Store, id: str) -> bool:
    return (await find_run(store, id)).status in ("paused", "stuck")


def _mismatch(name: str | None, awaited: list[str]) -> str:
    if not awaited or name in awaited:
        return ""
    return suggestion(name, awaited) or f" It now waits for {', '.join(map(repr, awaited))}."
