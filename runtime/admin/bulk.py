"""One command for all the runs, or dead letters, that match a filter.

`count` comes first, and `advance` then takes one batch at a time, the oldest first. All that a job
must remember is in its `BulkProgress`, so any process can take the next batch. The operator has
agreed to the count, so a job never goes through more than that, whatever has come to match since.
"""

import asyncio
import json
import time
from abc import abstractmethod
from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias, get_args

from msgspec import Meta, Struct, structs

from regrow.actors.errors import Conflict
from regrow.runtime.admin import jobs
from regrow.runtime.admin.commands import confirm, enter
from regrow.runtime.admin.redelivery import put_back
from regrow.runtime.inspection.letters import LetterFilter, count_letters, select_letters
from regrow.runtime.inspection.listings import tally
from regrow.runtime.inspection.processes import POLL_SECONDS, row_for, workers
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
_MORE = "More match now than were counted, and the rest were left alone."
_ORDER = ("created", "id")
_UNNEEDED = ("input", "outcome", "structure", "baggage")
_Count = Annotated[int, Meta(ge=0, le=10**15)]


class BulkProgress(Struct, forbid_unknown_fields=True):
    id: Annotated[str, Meta(pattern=jobs.JOB_ID)]  # of the job's own audit record
    total: _Count
    newest: float  # nothing that was created later was counted, so it is left alone
    latest_change: float | None = None  # the same for runs that were changed later
    after: tuple[float, str] | None = None
    given: _Count = 0
    skipped: _Count = 0
    reasons: Annotated[list[str], Meta(max_length=_MOST_REASONS)] = []  # for the first skipped
    done: bool = False
    more: bool = False  # it ended at its total, though more matched

    def bounds(self) -> list[Condition]:
        where: list[Condition] = [("created", "<=", self.newest)]
        if self.latest_change is not None:
            where.append(("updated", "<=", self.latest_change))
        return where

    @property
    def left(self) -> int:
        return max(self.total - self.given - self.skipped, 0)

    def skip(self, reason: str) -> None:
        self.skipped += 1
        self.reasons = [*self.reasons, reason][:_MOST_REASONS]

    def give(self) -> str:
        """Count a command, and return an id for its audit record."""
        self.given += 1
        return jobs.member_id(self.id, self.given)

    def admit(self) -> bool:
        """Whether one more is within the count. If not, the job is over."""
        if not self.left:
            self.done = self.more = True
        return not self.more


class _Job(Struct):
    @abstractmethod
    async def select(self, store: Store, query: Query[Any]) -> list[Any]:
        """The rows of `query`, which has the job's table, that match."""

    @abstractmethod
    async def count(self, store: Store, bounds: list[Condition]) -> int: ...

    async def latest_change(self, store: Store) -> float | None:
        return None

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

    async def count(self, store: Store, bounds: list[Condition]) -> int:
        return sum((await run_counts(store, self._narrowed(), *bounds)).values())

    async def latest_change(self, store: Store) -> float | None:
        """A run that changed later may not have had its status at the count.

        The time is read from the runs, since the operator's clock may differ from the service's.
        """
        statuses = self._narrowed().statuses
        if set(statuses) == set(_STATUSES["cancel"]):  # any live run will do, however it moves
            return None
        others = [name for name in RUNS.names if name != "updated"]
        query = Query(RUNS, [("status", "in", statuses)], ("updated",), True, None, 1, others)
        return max((row.updated for row in await store.select(query)), default=None)

    async def give(
        self, writer: Writer, rows: list[RunRow], progress: BulkProgress, by: str
    ) -> None:
        action, accepting = self.action, self.accept_changes and self.action == "retry"
        ids: Condition = ("run", "in", [row.id for row in rows])
        query = Query(AUDIT, [ids, ("action", "=", action)], without=("detail", "reason"))
        records = await writer.store.select(query)
        waiting = {each.run for each in records if each.outcome == "stored"}
        ours = {each.run for each in records if jobs.is_member(each.id, progress.id)}
        for row in rows:
            if row.id in ours or not progress.admit():
                continue
            try:
                if row.id in waiting:
                    raise Conflict(f"Run {row.id!r} has been given a {action} already.")
                has_effect(facts_of(row), action, None)
            except (Conflict, EncodingError) as refusal:
                progress.skip(str(refusal))
                continue
            payload = CommandOptions(accepting, by)
            payload.audit = record = progress.give()
            detail = "with all that matched" + (", accepting changes" if accepting else "")
            enter(writer, row_for(RUN, row.id, action, payload, record), by, action, row.id, detail)


class LettersJob(_Job):
    action: Literal["redeliver"]
    filter: LetterFilter

    async def select(self, store: Store, query: Query[DeadLetterRow]) -> list[DeadLetterRow]:
        where = [*self.filter.conditions(), *query.where]
        narrowed = Query(DEAD_LETTERS, where, _ORDER, query.descending, query.after, query.limit)
        return await select_letters(store, self.filter, narrowed)

    async def count(self, store: Store, bounds: list[Condition]) -> int:
        return await count_letters(store, self.filter, *bounds)

    async def give(
        self, writer: Writer, rows: list[DeadLetterRow], progress: BulkProgress, by: str
    ) -> None:
        whole = await writer.store.get(DEAD_LETTERS, [(row.id,) for row in rows])
        for row, letter in zip(rows, whole, strict=True):
            if not progress.admit():
                break
            if letter is None:
                progress.skip(f"Dead letter {row.id!r} has been delivered again or pruned.")
            else:
                put_back(writer, letter, by, progress.give())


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
    id = jobs.new_job_id()
    newest = await job.select(store, Query(_table(job), descending=True, limit=1))
    if not newest:
        return BulkProgress(id, 0, 0.0, done=True)
    progress = BulkProgress(id, 0, newest[0].created, await job.latest_change(store))
    progress.total = await job.count(store, progress.bounds())
    progress.done = not progress.total
    return progress


async def advance(writer: Writer, job: BulkJob, before: BulkProgress, by: str) -> BulkProgress:
    """Give the next batch its commands, in one commit with the job's own audit record."""
    size = RUNS_A_BATCH if isinstance(job, RunsJob) else LETTERS_A_BATCH
    query = Query(_table(job), before.bounds(), after=before.after, limit=size)
    rows: list[Any] = await job.select(writer.store, query)
    # The store is ahead if the answer to the last batch was lost.
    given = max(before.given, await jobs.last_number(writer.store, before.id))
    progress = structs.replace(before, given=given, done=len(rows) < size)
    if rows:
        progress.after = rows[-1].created, rows[-1].id
        await job.give(writer, rows, progress, by)
    tale = f"{progress.total:,} matched, {progress.given:,} sent, {progress.skipped:,} skipped."
    tale += f" {_MORE}" if progress.more else "" if progress.done else " It has not finished."
    action, detail = f"{job.action} all", in_words(job)[:_LONGEST_FILTER]
    writer.put(AUDIT, AuditRow(progress.id, time.time(), by, action, None, detail, "taken", tale))
    await confirm(writer, f"last batch of the {job.action}")
    return progress


async def conclusion(store: Store, job: BulkJob, progress: BulkProgress, wait: float) -> str:
    """What came of a job's commands, once they have been taken or `wait` seconds have passed."""
    its = jobs.members_of(progress.id)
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
    if progress.more:
        said.append(_MORE)
    elif progress.left:
        said.append(f"It left out {progress.left:,} that changed after the count.")
    if progress.skipped:
        some = ", among them" if progress.skipped > len(progress.reasons) else ""
        said.append("\n  ".join([f"Skipped {progress.skipped:,}{some}:", *progress.reasons]))
    return " ".join(said)
