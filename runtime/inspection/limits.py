"""How each limit stands, read from the store alone."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from regrow.storage.paging import read_all
from regrow.storage.table import Query
from regrow.storage.tables.limits import LIMITS, PAUSES, PERMITS
from regrow.workflows.store.reading import Reader


@dataclass(frozen=True)
class GroupUse:
    group: str | None
    held: int
    waiting: int  # runs, steps and `acquire` calls. The steps of an evicted run count as one.
    paused_until: float | None  # by a `RetryAfter`, under a limit that counts for each group


@dataclass(frozen=True)
class LimitUse:
    """A limit as it was last declared. `groups` has those with the most waiting first."""

    name: str
    concurrency: int | None
    rate: tuple[int, float] | None
    per_group: bool
    held: int
    waiting: int
    paused_until: float | None
    groups: list[GroupUse]


async def read_limits(reader: Reader, now: float) -> list[LimitUse]:
    """Every limit that has been used, by name. One who waits for several counts under each."""
    read = partial(read_all, reader.select)
    limits = await read(Query(LIMITS, order=("name",)))
    if not limits:
        return []
    held: dict[str, Counter[str]] = {limit.name: Counter() for limit in limits}
    waiting: dict[str, Counter[str]] = {limit.name: Counter() for limit in limits}
    paused: dict[str, dict[str, float]] = {limit.name: {} for limit in limits}
    counts = await reader.count(Query(PERMITS), ("status", "limits", "group"))
    for (status, names, group), count in counts.items():
        for name in held.keys() & names.split("\n"):
            (held if status == "held" else waiting)[name][group] += count
    for pause in await reader.select(Query(PAUSES, [("until", ">", now)])):
        paused.setdefault(pause.name, {})[pause.group] = pause.until
    found = []
    for name, concurrency, starts, period, per_group, *_ in limits:
        until = None if per_group else paused[name].pop("", None)
        groups = [
            GroupUse(each or None, held[name][each], waiting[name][each], paused[name].get(each))
            for each in {*held[name], *waiting[name], *paused[name]}
        ]
        groups.sort(key=lambda use: (-use.waiting, -use.held, use.group or ""))
        rate = None if starts is None or period is None else (starts, period)
        totals = held[name].total(), waiting[name].total()
        found.append(LimitUse(name, concurrency, rate, bool(per_group), *totals, until, groups))
    return found
