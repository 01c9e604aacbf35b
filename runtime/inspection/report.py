"""One run in full, from its rows: its calls, their attempts, and the commands that it was given."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from regrow.actors.errors import NotFound
from regrow.runtime.admin.commands import AuditRecord, audit_trail
from regrow.runtime.inspection.dag import DrawnNode, draw
from regrow.runtime.inspection.finding import find_run
from regrow.storage.codec import describe_error, readable, unpack
from regrow.storage.store import Store
from regrow.storage.table import Condition
from regrow.storage.tables.runs import RunRow
from regrow.workflows.graphs.layout import UNDO, StoredNode
from regrow.workflows.store.call_rows import count_calls, select_calls
from regrow.workflows.store.journal import OPEN, Call
from regrow.workflows.store.kinds import ATTEMPT, STOP
from regrow.workflows.store.labels import labels_of
from regrow.workflows.store.reading import error_text
from regrow.workflows.store.wording import as_datetime

_VALUES = ("arguments", "outcome")
_OUR_FRAME = re.compile(
    r'^  File ".*[/\\]regrow[/\\](storage|actors|supervision|workflows|runtime)[/\\].*\n'
    r"(    .*\n)*",
    re.MULTILINE,
)


class AttemptReport(Struct):
    number: int
    status: str  # as its call's; "interrupted" if the process stopped under it
    started: datetime
    ended: datetime | None
    error: str | None = None
    site: str | None = None  # the line that raised the error


class CallReport(Struct):
    number: int
    kind: str
    name: str
    status: str
    site: str | None
    started: datetime | None
    ended: datetime | None
    due: datetime | None
    attempts: list[AttemptReport]
    error: str | None
    note: str | None
    child: str | None
    undo: bool  # an undo action made it
    arguments: Any | UnsetType = UNSET
    result: Any | UnsetType = UNSET
    traceback: str | UnsetType = UNSET


class RunReport(Struct):
    id: str
    workflow: str
    status: str
    version: int
    generation: int
    parent: str | None
    created: datetime
    updated: datetime
    ended: datetime | None
    deadline: datetime
    labels: dict[str, str]
    group: str | None
    input: Any
    result: Any
    error: str | None
    total_calls: int
    calls: list[CallReport]
    graph: list[DrawnNode] | None
    audit: list[AuditRecord]


def _when(seconds: float | None) -> datetime | None:
    return None if seconds is None else as_datetime(seconds)


def shown(blob: bytes | None, largest: int | None) -> Any:
    """A stored value as JSON can hold it, or a note if it has over `largest` bytes."""
    if blob is None:
        return None
    if largest is not None and len(blob) > largest:
        return f"<{len(blob):,} bytes. With --json, the regrow command prints it all.>"
    return readable(blob)


def without_our_frames(traceback: str) -> str:
    return _OUR_FRAME.sub("", traceback)


def status_of(call: Call) -> str:
    if call.status not in OPEN:
        return call.status
    if call.kind.launch is ATTEMPT:
        return "retrying" if call.due is not None else call.status
    return (call.detail and call.detail.child_status) or "waiting"


def _attempts(call: Call) -> list[AttemptReport]:
    setbacks = call.failures
    statuses = {"error": "failed", "cancel": "cancelled"}
    attempts = [
        AttemptReport(
            each.attempt,
            statuses.get(each.cause, "interrupted"),
            *(as_datetime(each.started), as_datetime(each.ended), each.error, each.site),
        )
        for each in setbacks
    ]
    began = (call.detail and call.detail.began) or call.started
    if (
        call.kind.launch is ATTEMPT
        and began
        and call.attempts > (setbacks[-1].attempt if setbacks else 0)
    ):
        attempts.append(
            AttemptReport(call.attempts, call.status, as_datetime(began), _when(call.ended))
        )
    return attempts


def _describe(call: Call) -> CallReport:
    attempts, detail = _attempts(call), call.detail
    error = attempts[-1].error if attempts and call.status != "completed" else None
    if error is None and call.status == "failed" and call.outcome is not None:
        error = error_text(call.outcome)
    return CallReport(
        *(call.number, call.kind.name, call.name, status_of(call), call.site),
        *(_when(call.started), _when(call.ended), _when(call.due), attempts, error),
        note=None if detail is None else "cached" if detail.cached else detail.note,
        child=None if detail is None else detail.child,
        undo=(detail is not None and detail.undo) or call.name.endswith(UNDO),
    )


def _with_values(call: Call, largest: int | None) -> CallReport:
    report = _describe(call)
    report.arguments = shown(call.arguments, largest)
    if call.status == "failed" and call.outcome is not None:
        report.traceback = without_our_frames(describe_error(call.outcome)[2])
    elif call.status == "completed" and call.kind.launch is not STOP:
        report.result = shown(call.outcome, largest)
    return report


async def _calls(
    store: Store, id: str, *where: Condition, limit: int | None, without: Sequence[str] = ()
) -> list[Call]:
    return [*map(Call.of, await select_calls(store, id, *where, limit=limit, without=without))]


async def call_report(store: Store, id: str, number: int, largest: int | None) -> CallReport:
    for call in await _calls(store, id, ("number", "=", number), limit=1):
        return _with_values(call, largest)
    raise NotFound(f"Run {id!r} has no call {number}.")


def structure_of(row: RunRow) -> list[StoredNode] | None:
    if row.structure is None:
        return None
    nodes: list[StoredNode] = unpack(row.structure, f"The graph of {row.id!r}", list[StoredNode])
    return nodes


async def run_report(
    store: Store, id: str, *, after: int, limit: int, largest: int | None, call_values: bool
) -> RunReport:
    """The run, with up to `limit` calls from beyond the number `after`."""
    row = await find_run(store, id, ("detail", "baggage"))
    page: Condition = ("number", ">", after)
    if call_values:
        calls = [_with_values(call, largest) for call in await _calls(store, id, page, limit=limit)]
    else:
        has_failed: Condition = ("status", "=", "failed")
        failed = await _calls(store, id, page, has_failed, limit=limit, without=["arguments"])
        errors = {call.number: call for call in failed}
        light = await _calls(store, id, page, limit=limit, without=_VALUES)
        calls = [_describe(errors.get(call.number, call)) for call in light]
    graph = None
    if (nodes := structure_of(row)) is not None:
        journal = await _calls(store, id, limit=None, without=_VALUES)
        graph = draw(nodes, [(call, status_of(call)) for call in journal])
    completed = row.status == "completed"
    return RunReport(
        *(row.id, row.workflow, row.status, row.version, row.generation, row.parent),
        *(as_datetime(row.created), as_datetime(row.updated), _when(row.ended)),
        as_datetime(row.deadline),
        labels=labels_of(row.labels),
        group=row.group,
        input=shown(row.input, largest),
        result=shown(row.outcome, largest) if completed else None,
        error=None if completed or row.outcome is None else error_text(row.outcome),
        total_calls=(await count_calls(store, id)).total(),
        calls=calls,
        graph=graph,
        audit=await audit_trail(store, id),
    )
