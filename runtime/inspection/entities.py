"""The entities in a store. One is there if it has state, a timer or a stored message."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct

from regrow.actors.errors import NotFound
from regrow.actors.mail.delivery import path_of
from regrow.actors.mail.router import PROCESS
from regrow.actors.units import suggestion
from regrow.runtime.inspection.finding import similar
from regrow.runtime.inspection.listings import tally
from regrow.runtime.inspection.pages import Cursor, Page, searching
from regrow.runtime.inspection.report import shown
from regrow.storage.codec import unpack
from regrow.storage.errors import EncodingError
from regrow.storage.paging import read_all
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query, Table
from regrow.storage.tables.actors import INBOX, MAIL, STATES, MailRow
from regrow.storage.tables.histories import ACTOR_EVENTS, HISTORIES
from regrow.workflows.store.names import RUN, step_states
from regrow.workflows.store.wording import as_datetime

MOST_MAIL = 100  # timers of one entity, and as many waiting messages
MOST_COMPARED = 10_000  # keys of one kind that have mail, in a count
_KEYS_AT_ONCE = 500
_WAITING = (INBOX, MAIL)  # in the order in which a message moves, so that none is missed


class EntityKind(Struct):
    kind: str
    count: int


class Entity(Struct):
    """One whose state has never changed has none stored, and so no `version` or `updated`."""

    kind: str
    key: str
    version: int | None
    updated: datetime | None


class MailEntry(Struct):
    """A stored message that waits, or with `due` a timer. `period` is in seconds."""

    message: str
    due: datetime | None
    period: float | None
    arguments: Any


class EventEntry(Struct):
    position: int
    type: str
    data: Any


class EntityState(Entity):
    """An event-sourced actor's `state` is a snapshot. Only its code can apply `later_events`."""

    state: Any
    later_events: list[EventEntry]
    mail: list[MailEntry]
    total_mail: int


async def kinds(store: Store) -> list[EntityKind]:
    """The entity classes, and "/" for the durable actors that are stored under their paths."""
    steps, names = step_states(""), set[str]()
    for table in (*_WAITING, STATES):
        names.update(await _distinct(store, table, "kind", [("kind", "<", steps)]))
        names.update(await _distinct(store, table, "kind", [("kind", ">=", f"{steps[:-1]}0")]))
    return [EntityKind(kind, await count(store, kind)) for kind in sorted(names - {RUN, PROCESS})]


async def count(store: Store, kind: str, search: str | None = None) -> int:
    where: list[Condition] = [("kind", "=", kind), *searching("key", search)]
    waiting = await _keys(store, _WAITING, where, MOST_COMPARED)
    total = sum((await tally(store, STATES, "kind", *where)).values()) + len(waiting)
    for start in range(0, len(waiting), _KEYS_AT_ONCE):
        both: Condition = ("key", "in", waiting[start : start + _KEYS_AT_ONCE])
        total -= (await store.count(Query(STATES, [where[0], both])))[()]
    return total


async def _distinct(
    store: Store,
    table: Table[Any],
    column: str,
    where: Sequence[Condition],
    limit: int = MOST_COMPARED,
    descending: bool = False,
) -> list[str]:
    """Up to `limit` values in order. It skips over a value that many rows have."""
    others = [name for name in table.names if name != column]
    found: dict[str, None] = {}
    size, last = min(limit, _KEYS_AT_ONCE), None
    while len(found) < limit:
        rows = await store.select(Query(table, where, (column,), descending, last, size, others))
        found |= dict.fromkeys(getattr(row, column) for row in rows)
        if len(rows) < size:
            break
        last = (getattr(rows[-1], column),)
    return list(found)[:limit]


async def _keys(
    store: Store,
    tables: Sequence[Table[Any]],
    where: Sequence[Condition],
    limit: int,
    descending: bool = False,
) -> list[str]:
    keys: set[str] = set()
    for table in tables:
        keys.update(await _distinct(store, table, "key", where, limit, descending))
    return sorted(keys, reverse=descending)[:limit]


async def _check_kind(store: Store, kind: str) -> None:
    if not await _keys(store, (*_WAITING, STATES), [("kind", "=", kind)], 1):
        if kind == "/":
            raise NotFound("No durable actor is stored under a path. For an entity, give KIND KEY.")
        known = [each.kind for each in await kinds(store)]
        listed = f" There are: {', '.join(known[:20])}." if known else ""
        same = [each for each in known if each.lower() == kind.strip().lower()]
        hint = suggestion(same[0] if same else kind, known) or listed
        raise NotFound(f"No entity of the kind {kind!r} has stored state.{hint}")


async def entity_page(
    store: Store, kind: str, search: str | None, cursor: Cursor, limit: int
) -> Page[Entity]:
    """In the order of their keys."""
    where: list[Condition] = [("kind", "=", kind), *searching("key", search)]
    tables, after = (*_WAITING, STATES), cursor.after
    if cursor.before is not None:
        earlier = await _keys(store, tables, [*where, ("key", "<", cursor.before)], limit + 1, True)
        after = earlier[limit] if len(earlier) > limit else None
    onward: list[Condition] = [] if after is None else [("key", ">", after)]
    keys = await _keys(store, tables, [*where, *onward], limit + 1)
    rows = {key: Entity(kind, key, None, None) for key in keys[:limit]}
    if keys:
        span: list[Condition] = [*where, *onward, ("key", "<=", keys[:limit][-1])]
        for row in await store.select(Query(STATES, span, without=("state",))):
            if row.key in rows:
                rows[row.key] = Entity(kind, row.key, row.version, as_datetime(row.updated))
    else:
        await _check_kind(store, kind)
    page = Page(list(rows.values()), len(keys) > limit)
    if after is not None:
        page.previous = Cursor(before=keys[0] if keys else after)
    if page.more:
        page.next = Cursor(after=keys[limit - 1])
    return page


async def _later_events(
    store: Store, address: list[Condition], largest: int | None
) -> list[EventEntry]:
    for head in await store.select(Query(HISTORIES, address)):
        query = Query(ACTOR_EVENTS, [*address, ("number", ">", head.length)], ("number",))
        rows = await read_all(store.select, query)
        return [EventEntry(row.number, row.type, shown(row.payload, largest)) for row in rows]
    return []


async def _mail(store: Store, address: list[Condition], largest: int | None) -> list[MailEntry]:
    """Waiting messages, then timers. Those that no process has taken yet are in the inbox."""
    rows: dict[str, MailRow] = {}
    damaged = []
    for sent in await store.select(Query(INBOX, address, ("number",), limit=MOST_MAIL)):
        try:
            row = MailRow(*unpack(sent.letter, "A stored message"))
            rows[row.id] = row
        except EncodingError as error:
            damaged.append(MailEntry("(unreadable)", None, None, str(error)))
    parts: list[Condition] = [("due", "=", 0.0), ("due", ">", 0.0)]
    for part in parts:
        query = Query(MAIL, [*address, part], ("due", "position"), limit=MOST_MAIL)
        rows |= {row.id: row for row in await store.select(query)}
    return damaged + [
        MailEntry(
            row.message,
            as_datetime(row.due) if row.due else None,
            row.period,
            shown(row.arguments, largest),
        )
        for row in sorted(rows.values(), key=lambda row: (row.due, row.position))
    ]


async def state(store: Store, kind: str, key: str, largest: int | None) -> EntityState:
    address: list[Condition] = [("kind", "=", kind), ("key", "=", key)]
    mail = await _mail(store, address, largest and largest // 8)
    total = sum([(await store.count(Query(table, address)))[()] for table in _WAITING])
    found = EntityState(kind, key, None, None, None, [], mail, max(total, len(mail)))
    for row in await store.select(Query(STATES, address)):
        found.version, found.updated = row.version, as_datetime(row.updated)
        found.state = shown(row.state, largest)
        found.later_events = await _later_events(store, address, largest)
    if mail or found.version is not None:
        return found
    await _check_kind(store, kind)
    hint = await similar(store, STATES, "key", key, address[:1])
    hint = hint or await similar(store, MAIL, "key", key, address[:1])
    raise NotFound(f"{path_of(kind, key)} has no stored state.{hint}")
