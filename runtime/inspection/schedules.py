"""The declared and the stored schedules, from the store alone."""

import re
from datetime import datetime

from msgspec import Struct

from regrow.actors.errors import NotFound
from regrow.actors.units import suggestion
from regrow.storage.table import Condition, Query
from regrow.storage.tables.schedules import SCHEDULES
from regrow.workflows.schedules.runner import read_ticks
from regrow.workflows.schedules.schedule import Tick
from regrow.workflows.schedules.stored import read_stored
from regrow.workflows.store.reading import Reader
from regrow.workflows.store.wording import as_datetime

_UNITS = ((86_400, "d"), (3_600, "h"), (60, "min"), (1, "s"))


class ScheduleListing(Struct):
    name: str
    workflow: str | None  # a store of format 1 has neither this, nor the next two
    times: str | None
    next_tick: datetime | None
    last_run: str | None
    stored: bool  # by `Runtime.schedule`; otherwise the code declares it


async def schedule_page(
    reader: Reader, after: str | None = None, limit: int = 100
) -> list[ScheduleListing]:
    """In the order of their names, from beyond `after`."""
    stored = await read_stored(reader, after, limit)
    where: list[Condition] = [("dropped", "=", None), ("name", ">", after or "")]
    declared = await reader.select(Query(SCHEDULES, where, ("name",), limit=limit))
    found = {
        row.name: ScheduleListing(
            *(row.name, row.workflow, row.times and _in_words(row.times)),
            next_tick=as_datetime(row.due) if row.due else None,
            last_run=row.run,
            stored=rows is stored,
        )
        for rows in (stored, declared)
        for row in rows
    }
    return [found[name] for name in sorted(found)[:limit]]


def _in_words(times: str) -> str:
    """An interval is stored in seconds, and shown in the largest unit that keeps it exact."""
    if (interval := re.fullmatch(r"every (\d+)\.0 s", times)) is None:
        return times
    seconds = int(interval[1])
    return next(f"every {seconds // size:,} {unit}" for size, unit in _UNITS if not seconds % size)


async def latest_ticks(reader: Reader, name: str, limit: int) -> list[Tick]:
    """The newest first. A schedule that has been removed keeps its ticks until they are pruned."""
    if ticks := await read_ticks(reader, name, limit):
        return ticks[::-1]
    near = [each.name for each in await schedule_page(reader, name[:-1], 1_000)]
    if name not in near:
        names = [each.name for each in await schedule_page(reader, None, 1_000)]
        raise NotFound(f"There is no schedule {name[:1_024]!r}.{suggestion(name, names)}")
    return []
