"""One command for all the runs, or dead letters, that match a filter.

`count` comes first, and `advance` then takes one batch at a time, the oldest first. All that a job
must remember is in its `BulkProgress`, so any process can take the next batch.
"""

import asyncio
import json
import time
from abc import abstractmethod
from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias, get_args

from msgspec import Meta, Struct, structs

from regrow.actors.errors import Conflict
from regrow.runtime.admin.commands import confirm, enter
from regrow.runtime.admin.redelivery import put_back
from regrow.runtime.inspection.letters import LetterFilter, count_letters, select_letters
from regrow.runtime.inspection.listings import tally
from regrow.runtime.inspection.processes import POLL_SECONDS, new_id, row_for, workers
from regrow.runtime.inspection.run_lists import RunFilter, run_counts, select_runs
from regrow.storage.errors import DefinitionError, EncodingError
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query, Table
from regrow.storage.tables.actors import DEAD_LETTERS, DeadLetterRow
from regrow.storage.tables.operations import AUDIT, AuditRow
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.storage.writer import Writer
from regrow.workflows.store.commands import facts_of, has_effect
from regrow.workflows.store.names import RUN
from regrow.workflows.store.records import FINAL, CommandOptions, RunStatus
from regrow.workflows.store.wording import moment

RUNS_A_BATCH = 200
LETTERS_A_BATCH = 50  # each is read whole, and may be large
_MOST_REASONS = 5
_LONGEST_FILTER = 2_000  # characters, in an audit record
_STATUSES = {
    "retry": ("failed", "stuck"),
    "cancel": tuple(status for status in get_args(RunStatus) if status not in FINAL),
}
_ORDER = ("created", "id")
_UNNEEDED = ("input", "outcome", "structure", "baggage")
_Count = Annotated[int, Meta(ge=0, le=10**15)]


class BulkProgress(Struct, forbid_unknown_fields=True):
    id: Annotated[str, Meta(pattern="^all-[0-9a-f]{20}$")]  # of the job's own audit record
    total: _Count
    newest: float  # nothing that was created later was counted, so it is left alone
    after: tuple[float, str] | None = None
    given: _Count = 0
    skipped: _Count = 0
    reasons: Annotated[list[str], Meta(max_length=_MOST_REASONS)] = []  # for the first skipped
    done: bool = False

    def skip(self, reason: str) -> None:
        self.skipped += 1
        self.reasons = [*self.reasons, reason][:_MOST_REASONS]

    def new_record(self) -> str:
        """An id for one command's audit record, by which those of a job are found together."""
        return f"{self.id}-{new_id()[:16]}"


class _Job(Struct):
    @abstractmethod
    async def select(self, store: Store, query: Query[Any]) -> list[Any]:
        """The rows of `query`, which has the job's table, that match."""

    @abstractmethod
    async def count(self, store: Store, bound: Condition) -> int: ...

    @abstractmethod
    async def give(self, writer: Writer, rows: list[Any], progress: BulkProgress, by: str) -> None:
        """Reads first, and then writes with no `await` between, so that it is one commit."""


class RunsJob(_Job):
    action: Literal["retry", "cancel"]
    filter: RunFilter
    accept_changes: bool = False

    def _narrowed(self) -> RunFilter:
        self.filter.conditions()  # refuses an unknown status
        able = _STATUSES[self.action]
        if not (statuses := tuple(s for s in self.filter.statuses or able if s in able)):
            raise DefinitionError(
                f"A {self.action} does nothing to a {' or '.join(self.filter.statuses)} run."
                f" Choose among these statuses: {', '.join(able)}."
            )
        return structs.replace(self.filter, statuses=statuses)

    async def select(self, store: Store, query: Query[RunRow]) -> list[RunRow]:
        filter = self._narrowed()
        where = [*filter.conditions(), *query.where]
        narrowed = Query(RUNS, where, _ORDER, query.descending, query.after, query.limit, _UNNEEDED)
        return await select_runs(store, filter, narrowed)

    async def count(self, store: Store, bound: Condition) -> int:
        return sum((await run_counts(store, self._narrowed(), bound)).values())

    async def give(
        self, writer: Writer, rows: list[RunRow], progress: BulkProgress, by: str
    ) -> None:
        action, accepting = self.action, self.accept_changes and self.action == "retry"
        ids: Condition = ("run", "in", [row.id for row in rows])
        untaken: list[Condition] = [ids, ("action", "=", action), ("outcome", "=", "stored")]
        waiting = await tally(writer.store, AUDIT, "run", *untaken)
        for row in rows:
            try:
                if row.id in waiting:
                    raise Conflict(f"Run {row.id!r} has been given a {action} already.")
                has_effect(facts_of(row), action, None)
            except (Conflict, EncodingError) as refusal:
                progress.skip(str(refusal))
                continue
            payload = CommandOptions(accepting, by)
            payload.audit = record = progress.new_record()
            detail = "with all that matched" + (", accepting changes" if accepting else "")
            enter(writer, row_for(RUN, row.id, action, payload, record), by, action, row.id, detail)
            progress.given += 1


class LettersJob(_Job):
    action: Literal["redeliver"]
    filter: LetterFilter

    async def select(self, store: Store, query: Query[DeadLetterRow]) -> list[DeadLetterRow]:
        where = [*self.filter.conditions(), *query.where]
        narrowed = Query(DEAD_LETTERS, where, _ORDER, query.descending, query.after, query.limit)
        return await select_letters(store, self.filter, narrowed)

    async def count(self, store: Store, bound: Condition) -> int:
        return await count_letters(store, self.filter, bound)

    async def give(
        self, writer: Writer, rows: list[DeadLetterRow], progress: BulkProgress, by: str
    ) -> None:
        whole = await writer.store.get(DEAD_LETTERS, [(row.id,) for row in rows])
        for row, letter in zip(rows, whole, strict=True):
            if letter is None:
                progress.skip(f"Dead letter {row.id!r} has been delivered again or pruned.")
            else:
                put_back(writer, letter, by, progress.new_record())
                progress.given += 1


BulkJob: TypeAlias = RunsJob | LettersJob


def _table(job: BulkJob) -> Table[Any]:
    return RUNS if isinstance(job, RunsJob) else DEAD_LETTERS


def in_words(job: BulkJob) -> str:
    """Its filter, for the question before it and for its audit record."""
    parts = []
    for name, value in structs.asdict(job.filter).items():
        if isinstance(value, datetime):
            parts.append(f"{name} {moment(value.timestamp())}")
        elif name == "labels":
            parts += (f"label {json.dumps('='.join(each), ensure_ascii=False)}" for each in value)
        elif name == "statuses":
            parts += [f"status {' or '.join(value)}"] if value else []
        elif value is not None:
            parts.append(f"{name} {json.dumps(value, ensure_ascii=False)}")
    return ", ".join(parts) or "no filter"


async def count(store: Store, job: BulkJob) -> BulkProgress:
    """How many the job would go through. It writes nothing."""
    id = f"all-{new_id()[:20]}"
    newest = await job.select(store, Query(_table(job), descending=True, limit=1))
    if not newest:
        return BulkProgress(id, 0, 0.0, done=True)
    created = newest[0].created
    return BulkProgress(id, await job.count(store, ("created", "<=", created)), created)


async def advance(writer: Writer, job: BulkJob, before: BulkProgress, by: str) -> BulkProgress:
    """Give the next batch its commands, in one commit with the job's own audit record."""
    size = RUNS_A_BATCH if isinstance(job, RunsJob) else LETTERS_A_BATCH
    query = Query(_table(job), [("created", "<=", before.newest)], after=before.after, limit=size)
    rows: list[Any] = await job.select(writer.store, query)
    progress = structs.replace(before, done=len(rows) < size)
    if rows:
        progress.after = rows[-1].created, rows[-1].id
        await job.give(writer, rows, progress, by)
    tale = f"{progress.total:,} matched, {progress.given:,} sent, {progress.skipped:,} skipped."
    tale += "" if progress.done else " It has not finished."
    # Its time moves on, so that it is listed above the records of its commands.
    record = (
        progress.id,
        time.time(),
        by,
        f"{job.action} all",
        None,
        in_words(job)[:_LONGEST_FILTER],
    )
    writer.put(AUDIT, AuditRow(*record, "taken", tale))
    await confirm(writer, f"last batch of the {job.action}")
    return progress


async def conclusion(store: Store, job: BulkJob, progress: BulkProgress, wait: float) -> str:
    """What came of a job's commands, once they have been taken or `wait` seconds have passed."""
    its: list[Condition] = [("id", ">", f"{progress.id}-"), ("id", "<", f"{progress.id}.")]
    until, pause = time.monotonic() + wait, POLL_SECONDS
    while True:
        outcomes, up = await tally(store, AUDIT, "outcome", *its), bool(await workers(store))
        if "stored" not in outcomes or not up or time.monotonic() >= until:
            break
        await asyncio.sleep(pause := min(pause * 1.5, 0.5))
    noun = "run" if isinstance(job, RunsJob) else "dead letter"
    many = f"{progress.given:,} {noun}{'s' * (progress.given != 1)}"
    said = [f"Sent the {job.action} to {many}." if noun == "run" else f"Sent {many} again."]
    if progress.given and not up:
        said.append("That takes effect when the service starts.")
    elif stored := outcomes.get("stored"):
        said.append(f"{stored:,} of them have not taken it yet.")
    if refused := outcomes.get("refused"):
        said.append(f"{refused:,} refused it, and the audit record says why.")
    if progress.skipped:
        some = ", among them" if progress.skipped > len(progress.reasons) else ""
        said.append("\n  ".join([f"Skipped {progress.skipped:,}{some}:", *progress.reasons]))
    return " ".join(said)
