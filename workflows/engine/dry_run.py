"""Replays a store's live runs against today's code, executing and writing nothing."""

import asyncio
from dataclasses import dataclass
from functools import partial

from regrow.storage.errors import EncodingError
from regrow.storage.paging import pages
from regrow.storage.table import Query
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.engine.body_host import EngineBodyHost
from regrow.workflows.replay.body import Body, Header
from regrow.workflows.replay.endings import refused_step
from regrow.workflows.replay.timeouts import first_time
from regrow.workflows.store.reading import Reader, detail_of, read_calls
from regrow.workflows.usable import unusable_annotations, unusable_result

_LIVE = ("pending", "running", "waiting", "paused", "undoing", "stuck")
_PAGE = 200
_EVENTS_A_TURN = 200


@dataclass(frozen=True)
class StuckRun:
    """A run that this code could not carry on, and why.

    An empty `id` stands for any run of the workflow, as when a step's annotation cannot be used.
    """

    id: str
    workflow: str
    reason: str


def unusable(host: EngineBodyHost) -> list[StuckRun]:
    return [
        StuckRun("", name, reason)
        for name, workflow in host.workflows.items()
        for reason in unusable_annotations(workflow, host.codecs)
    ]


async def dry_run(reader: Reader, host: EngineBodyHost) -> list[StuckRun]:
    found: dict[str, StuckRun] = {}
    for status in _LIVE:
        query = Query(RUNS, [("status", "=", status)], ("created", "id"), limit=_PAGE)
        async for rows in pages(reader.select, query):
            for row in rows:
                if (reason := await _objection(reader, host, row)) is not None:
                    found[row.id] = StuckRun(row.id, row.workflow, reason)
    said = {(run.workflow, run.reason) for run in found.values()}
    others = [each for each in unusable(host) if (each.workflow, each.reason) not in said]
    return [*found.values(), *others]


async def _objection(reader: Reader, host: EngineBodyHost, row: RunRow) -> str | None:
    if (workflow := host.workflows.get(row.workflow)) is None:
        return f"no workflow named {row.workflow!r} is registered."
    if workflow.version < row.version:
        return f"it began at version {row.version}, and this code is at {workflow.version}."
    try:
        calls = await read_calls(reader, row.id)
        detail = detail_of(row)
    except EncodingError as error:
        return str(error)
    header = Header(
        row.id, row.version, row.generation, row.created, row.input, row.nonce, detail.undone,
        first_time(detail.first_time, calls, row.updated),
    )  # fmt: skip
    body = Body(host, workflow, header, calls, quiet=True)
    try:
        body.start()
        delivered = 0
        while body.deliver():
            if (delivered := delivered + 1) % _EVENTS_A_TURN == 0:
                await asyncio.sleep(0)
        stuck = body.stuck() or refused_step(body.fresh, partial(unusable_result, host.codecs))
    finally:
        overrun = body.drop()
    stuck = stuck or overrun
    if stuck is None or stuck.stuck_on != "code":
        return None
    # A live service may have moved it on to a journal that this input does not belong to.
    now = await reader.select(Query(RUNS, [("id", "=", row.id)], without=("input",)))
    same = now and now[0].generation == row.generation and now[0].ended is None
    return stuck.reason if same else None
