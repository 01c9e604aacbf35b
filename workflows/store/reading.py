"""What the store says about runs. It takes no user code and no open runtime, and writes nothing."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, cast, get_args

from regrow.actors.errors import NotFound
from regrow.actors.units import check_choice, check_type, whole
from regrow.storage.codec import describe_error, unpack
from regrow.storage.errors import DefinitionError
from regrow.storage.table import Condition, Query
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.store.call_rows import Reader as Reader
from regrow.workflows.store.call_rows import count_calls, select_calls
from regrow.workflows.store.finding import find_runs
from regrow.workflows.store.journal import OPEN, Call
from regrow.workflows.store.kinds import ATTEMPT, IN_HISTORY
from regrow.workflows.store.labels import labels_of
from regrow.workflows.store.records import ResourceUsage, RunDetail, RunStatus, add_usage, sum_usage
from regrow.workflows.store.wording import as_datetime

MOST_LISTED = 10_000
LARGE = ("input", "outcome", "detail", "structure", "baggage")


@dataclass(frozen=True)
class StepRecord:
    """One call of a step or a child workflow. `name` is a graph node's name, else the step's.

    It is "running" until it has ended, which includes waiting to start and backing off. `error`
    is why it failed, or what ended its latest attempt, and `errors` has each attempt's.
    """

    name: str
    status: Literal["running", "completed", "failed", "skipped", "cancelled"]
    attempts: int
    started: datetime | None
    ended: datetime | None
    error: str | None
    errors: tuple[str, ...] = ()
    usage: ResourceUsage = field(default_factory=ResourceUsage, compare=False)


@dataclass(frozen=True)
class Progress:
    """How many of the steps and child workflows that a run has called stand where."""

    running: int = 0
    completed: int = 0
    failed: int = 0
    skipped: int = 0
    cancelled: int = 0

    @property
    def total(self) -> int:
        """Those called so far. A body may yet call more."""
        return self.running + self.completed + self.failed + self.skipped + self.cancelled


@dataclass(frozen=True)
class RunInfo:
    """One line of `Runtime.runs`. A child run has its `parent`'s id."""

    id: str
    workflow: str
    status: RunStatus
    version: int
    parent: str | None
    created: datetime
    updated: datetime
    ended: datetime | None
    deadline: datetime
    labels: Mapping[str, str] = field(default_factory=dict, kw_only=True, compare=False)
    group: str | None = field(default=None, kw_only=True, compare=False)


def _when(seconds: float | None) -> datetime | None:
    return None if seconds is None else as_datetime(seconds)


def missing(id: str) -> NotFound:
    return NotFound(
        f"There is no run {id!r}. It was never started, its start is not committed yet, it was"
        " deleted, or it ended longer ago than `keep`."
    )


async def read_run(reader: Reader, id: str, without: Sequence[str] = ()) -> RunRow:
    rows = await reader.select(Query(RUNS, [("id", "=", id)], without=without))
    if not rows:
        raise missing(id)
    return rows[0]


def detail_of(row: RunRow) -> RunDetail:
    return cast(RunDetail, unpack(row.detail, f"The record of run {row.id!r}", RunDetail))


async def read_calls(reader: Reader, id: str, *where: Condition) -> list[Call]:
    """The journal, in the order in which the calls were made."""
    return [Call.of(row) for row in await select_calls(reader, id, *where)]


def info_of(row: RunRow) -> RunInfo:
    return RunInfo(
        *(row.id, row.workflow, cast(RunStatus, row.status), row.version, row.parent),
        *(as_datetime(row.created), as_datetime(row.updated), _when(row.ended)),
        as_datetime(row.deadline),
        labels=labels_of(row.labels),
        group=row.group,
    )


async def list_runs(
    reader: Reader,
    *,
    status: str | Collection[str] | None = None,
    workflow: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    after: RunInfo | str | None = None,
    limit: int = 100,
    search: str | None = None,
    labels: Mapping[str, str] | None = None,
    group: str | None = None,
) -> list[RunInfo]:
    """A page of runs, the newest first. `after` is the last of the page before, or its id."""
    if whole(limit, "The limit") > MOST_LISTED:
        raise DefinitionError(f"A page holds {MOST_LISTED:,} runs at most. Go on with `after`.")
    where: list[Condition] = []
    if status is not None:
        wanted = [status] if isinstance(status, str) else list(status)
        for one in wanted:
            check_choice(one, "The status", get_args(RunStatus))
        where.append(("status", "=", wanted[0]) if len(wanted) == 1 else ("status", "in", wanted))
    if workflow is not None:
        where.append(("workflow", "=", workflow))
    if search:
        where.append(("id", "search", search))
    if since is not None:
        check_type(since, "since", datetime)
        where.append(("created", ">=", since.timestamp()))
    if until is not None:
        check_type(until, "until", datetime)
        where.append(("created", "<", until.timestamp()))
    last = None if after is None else await _place_of(reader, after)
    query = Query(RUNS, where, ("created", "id"), True, last, limit, LARGE)
    return [info_of(row) for row in await find_runs(reader.select, query, labels, group)]


async def _place_of(reader: Reader, run: RunInfo | str) -> tuple[float, str]:
    """In the order of creation. A `RunInfo` keeps its place when its run is deleted or pruned."""
    if not isinstance(run, RunInfo):
        return (await read_run(reader, run, LARGE)).created, run
    # A datetime is rounded to a microsecond, and runs of one instant need their exact time.
    time = run.created.timestamp()
    near: list[Condition] = [("created", ">", time - 1e-6), ("created", "<", time + 1e-6)]
    for where in ([("id", "=", run.id), *near], near):
        if rows := await reader.select(Query(RUNS, where, limit=1, without=LARGE)):
            return rows[0].created, run.id
    return time, run.id


def error_text(blob: bytes | None) -> str:
    kind, message, _ = describe_error(blob or b"")
    return f"{kind}: {message}" if message else kind


def record_of(call: Call) -> StepRecord:
    errors = tuple(each.error for each in call.failures)
    error = None
    if call.status == "failed":
        own = call.kind.launch is ATTEMPT and errors and call.started is not None
        error = errors[-1] if own else error_text(call.outcome)
    elif call.status != "completed" and errors:
        error = errors[-1]
    status: Any = "running" if call.status in OPEN else call.status
    times = _when(call.started), _when(call.ended)
    return StepRecord(call.name, status, call.attempts, *times, error, errors, call.usage())


async def history(reader: Reader, id: str) -> list[StepRecord]:
    await read_run(reader, id, LARGE)
    return list(map(record_of, await read_calls(reader, id, IN_HISTORY)))


async def progress(reader: Reader, id: str) -> Progress:
    await read_run(reader, id, LARGE)
    counts: Counter[str] = Counter()
    for (status,), count in (await count_calls(reader, id, IN_HISTORY, by=("status",))).items():
        counts["running" if status in OPEN else status] += count
    return Progress(**counts)


async def usage(reader: Reader, id: str) -> ResourceUsage:
    carried = detail_of(await read_run(reader, id)).carried
    return sum_usage(carried, *(call.usage() for call in await read_calls(reader, id)))


async def usage_over_time(
    reader: Reader, id: str, points: int = 100
) -> list[tuple[datetime, ResourceUsage]]:
    """Its totals as its calls ended, thinned to `points` at most. The last is the latest."""
    whole(points, "The number of points")
    total = sum_usage(detail_of(await read_run(reader, id)).carried)
    ended = [(c.ended, c.number, c) for c in await read_calls(reader, id) if c.ended is not None]
    series = []
    for index, (moment, _, call) in enumerate(sorted(ended)):
        add_usage(total, call.usage())
        if (index + 1) * points // len(ended) > index * points // len(ended):
            series.append((as_datetime(moment), sum_usage(total)))
    return series
