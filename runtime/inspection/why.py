"""Why a run stands where it does: its own rows, the runs it waits for, and who is there to act."""

from regrow.runtime.admin.commands import audit_trail
from regrow.runtime.inspection.finding import NotStarted, find_run
from regrow.runtime.inspection.processes import workers
from regrow.runtime.inspection.report import without_our_frames
from regrow.storage.errors import EncodingError
from regrow.storage.store import Store
from regrow.storage.table import Condition
from regrow.storage.tables.runs import RunRow
from regrow.workflows.store.call_rows import select_calls
from regrow.workflows.store.explain import explain
from regrow.workflows.store.journal import OPEN, Call
from regrow.workflows.store.kinds import CHILDREN
from regrow.workflows.store.records import FINAL
from regrow.workflows.store.wording import moment

_MOST_CHILDREN = 3  # explained under one run
_DEEPEST = 4
_COMPARED = 1_000
_STUCK = (
    "Once the cause is mended, `regrow retry` carries it on. `regrow abandon` ends it as it is."
)
_DOWN = "No process is working on this store, so nothing moves until the service starts."


async def why(store: Store, id: str) -> str:
    row: RunRow | None = None
    try:
        row = await find_run(store, id)
        lines = await _story(store, id, _DEEPEST)
    except NotStarted as error:
        lines = [str(error)]
    if row is not None and row.status == "stuck":
        lines.append(_STUCK)
    waiting = [each for each in await audit_trail(store, id) if each.outcome == "stored"]
    for each in reversed(waiting):
        command = f"{each.action} {each.detail}".strip()
        lines.append(f"Not taken yet: {command}, by {each.by} at {moment(each.time.timestamp())}.")
    if row is None or row.status not in FINAL or waiting:
        members = await workers(store)
        if not members:
            lines.append(_DOWN)
        elif row is not None:
            owners = [each for each in members if row.shard in each.shards]
            lines += [f"It belongs to process {each.pid} on {each.host}." for each in owners]
    return "\n".join(lines)


async def _story(store: Store, id: str, depth: int) -> list[str]:
    text = without_our_frames(await explain(store, id))
    lines = text.replace("Traceback (most recent call last):", "It was raised at:").split("\n")
    for child in await _children(store, id) if depth else []:
        lines += ["", *(f"    {line}" for line in await _story(store, child, depth - 1)), ""]
    return [line for at, line in enumerate(lines) if line or lines[at - 1]]


async def _children(store: Store, id: str) -> list[str]:
    """A few of those that it waits for, the stuck ones first."""
    open: Condition = ("status", "in", OPEN)
    try:
        rows = await select_calls(store, id, CHILDREN, open, limit=_COMPARED, without=["arguments"])
        details = [Call.of(row).ensure_detail() for row in rows]
    except EncodingError:  # `explain` has said so
        return []
    details.sort(key=lambda detail: detail.child_status != "stuck")
    return [detail.child for detail in details if detail.child is not None][:_MOST_CHILDREN]
