"""How each limit stands, read from the store alone."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from msgspec import Struct

from regrow.storage.paging import read_all
from regrow.storage.table import Query
from regrow.storage.tables.limits import LIMITS, PAUSES, PERMITS
from regrow.workflows.store.reading import Reader
from regrow.workflows.store.wording import as_datetime, quantity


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


class GroupListing(Struct):
    group: str | None
    held: int
    waiting: int
    paused_until: datetime | None


class LimitListing(Struct):
    """A `LimitUse` as an operator sees it, with the first of its groups."""

    name: str
    allows: str  # the next three, in words
    concurrency: int | None
    rate: tuple[int, float] | None
    per_group: bool
    held: int
    waiting: int
    paused_until: datetime | None
    total_groups: int
    groups: list[GroupListing]


async def limit_page(
    reader: Reader, now: float, after: str | None, limit: int, most_groups: int
) -> list[LimitListing]:
    """By name, from beyond `after`."""
    later = [use for use in await read_limits(reader, now) if use.name > (after or "")]
    return [
        LimitListing(
            *(use.name, _allows(use), use.concurrency, use.rate, use.per_group),
            *(use.held, use.waiting, _when(use.paused_until), len(use.groups)),
            groups=[
                GroupListing(each.group, each.held, each.waiting, _when(each.paused_until))
                for each in use.groups[:most_groups]
            ],
        )
        for use in later[:limit]
    ]


def _when(seconds: float | None) -> datetime | None:
    return None if seconds is None else as_datetime(seconds)


def _allows(use: LimitUse) -> str:
    parts = [] if use.concurrency is None else [f"{use.concurrency:,} at once"]
    if use.rate is not None:
        parts.append(f"{use.rate[0]:,} in {quantity(use.rate[1])} s")
    return (" and ".join(parts) or "any number") + (", for each group" if use.per_group else "")
