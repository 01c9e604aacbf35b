"""The runs that match a filter: a page of them, their counts, and those in trouble."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import get_args

from msgspec import Struct, structs

from regrow.actors.units import check_choice
from regrow.runtime.inspection.listings import tally
from regrow.runtime.inspection.pages import Cursor, Page, created_in, newest_first, searching
from regrow.storage.codec import describe_error
from regrow.storage.paging import pages
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.store.finding import find_runs
from regrow.workflows.store.reading import LARGE, RunInfo, info_of
from regrow.workflows.store.records import RunStatus
from regrow.workflows.store.wording import as_datetime

MOST_GROUPED = 2_000  # runs of one status, shared among their workflows
MOST_WORKFLOWS = 100
_MOST_NAMED = 10  # of the other runs in a group
_LONGEST_ERROR = 1_000
_NUMBER = re.compile(r"\b[\da-f-]{8,}\b|\d+")  # or a long hexadecimal one, such as a UUID


class RunFilter(Struct, frozen=True):
    statuses: tuple[str, ...] = ()
    workflow: str | None = None
    search: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    labels: tuple[tuple[str, str], ...] = ()  # a run must have them all
    group: str | None = None

    def conditions(self) -> list[Condition]:
        """All but the labels and the group, which `select_runs` sees to."""
        for status in self.statuses:
            check_choice(status, "The status", get_args(RunStatus))
        where = searching("id", self.search)
        if len(self.statuses) == 1:  # only then does an index give the order
            where.append(("status", "=", self.statuses[0]))
        elif self.statuses:
            where.append(("status", "in", self.statuses))
        if self.workflow is not None:
            where.append(("workflow", "=", self.workflow))
        return where + created_in(self.since, self.until)


class RunProblem(Struct):
    id: str
    workflow: str
    status: str
    time: datetime
    error: str


class ProblemGroup(RunProblem):
    """The newest of the runs of one workflow whose errors differ only in ids and numbers."""

    count: int = 1
    partial: bool = False  # the workflow has older runs in this status, which were not compared
    others: list[str] = []


async def select_runs(store: Store, filter: RunFilter, query: Query[RunRow]) -> list[RunRow]:
    return await find_runs(store.select, query, dict(filter.labels), filter.group)


async def run_page(store: Store, filter: RunFilter, cursor: Cursor, limit: int) -> Page[RunInfo]:
    select = partial(select_runs, store, filter)
    page = await newest_first(store, RUNS, filter.conditions(), cursor, limit, LARGE, select)
    return Page([info_of(row) for row in page.rows], page.more, page.previous, page.next)


async def run_counts(store: Store, filter: RunFilter, *more: Condition) -> dict[str, int]:
    """How many match, by status."""
    where = [*filter.conditions(), *more]
    if not filter.labels and filter.group is None:
        return await tally(store, RUNS, "status", *where)
    counts, query = Counter[str](), Query(RUNS, where, ("created", "id"), without=LARGE)
    async for rows in pages(partial(select_runs, store, filter), query):
        counts.update(row.status for row in rows)
    return dict(counts)


async def troubles(
    store: Store, status: str, limit: int, where: Sequence[Condition] = ()
) -> list[RunProblem]:
    """The newest runs that are "stuck", or "failed", with their errors."""
    light = ("input", "detail", "structure", "baggage")
    where = [("status", "=", status), *where]
    found = []
    for row in await store.select(Query(RUNS, where, ("created", "id"), True, None, limit, light)):
        kind, message, _ = describe_error(row.outcome or b"")
        for opening in (f"Run {row.id!r} failed: ", f"Run {row.id!r} is stuck: "):
            message = message.removeprefix(opening)
        error = message if kind in ("RunFailed", "RunStuck") else f"{kind}: {message}"
        time = as_datetime(row.ended or row.updated)
        found.append(RunProblem(row.id, row.workflow, status, time, error[:_LONGEST_ERROR]))
    return found


async def trouble_groups(store: Store, status: str, limit: int) -> list[ProblemGroup]:
    """The latest first. Each workflow has its share, so that one cannot hide the others."""
    totals = await tally(store, RUNS, "workflow", ("status", "=", status))
    names = sorted(totals, key=totals.__getitem__)[-MOST_WORKFLOWS:]
    room, ranked = MOST_GROUPED, list[tuple[int, ProblemGroup]]()
    for done, name in enumerate(names):
        runs = await troubles(store, status, room // (len(names) - done), [("workflow", "=", name)])
        room -= len(runs)
        ranked += enumerate(_grouped(runs, partial=len(runs) < totals[name]))
    ranked.sort(key=lambda each: each[0])
    return sorted((group for _, group in ranked[:limit]), key=lambda g: g.time, reverse=True)


def _grouped(runs: list[RunProblem], partial: bool) -> list[ProblemGroup]:
    groups: dict[str, ProblemGroup] = {}
    for run in sorted(runs, key=lambda run: run.time, reverse=True):
        error = run.error.replace(repr(run.id), "")
        cause = _NUMBER.sub("0", error)
        if (group := groups.get(cause)) is None:
            groups[cause] = ProblemGroup(**structs.asdict(run), partial=partial)
        else:
            group.count += 1
            group.others = [*group.others, run.id][:_MOST_NAMED]
    return list(groups.values())
