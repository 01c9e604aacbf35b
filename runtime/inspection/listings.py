"""Pages of what the store holds: entities and their state, dead letters, and runs in trouble."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from regrow.actors.errors import NotFound
from regrow.actors.mail.router import path_of
from regrow.actors.units import suggestion
from regrow.runtime.inspection.finding import similar
from regrow.runtime.inspection.report import shown
from regrow.storage.codec import describe_error
from regrow.storage.paging import read_all
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query, Table
from regrow.storage.tables.actors import DEAD_LETTERS, MAIL, STATES
from regrow.storage.tables.histories import ACTOR_EVENTS, HISTORIES
from regrow.storage.tables.runs import RUNS
from regrow.workflows.store.names import step_states
from regrow.workflows.store.wording import as_datetime

_MOST_MAIL = 100
_LONGEST_ERROR = 1_000


class EntityKind(Struct):
    kind: str
    count: int


class Entity(Struct):
    kind: str
    key: str
    version: int
    updated: datetime


class MailEntry(Struct):
    """A stored message that waits, or with `due` a timer."""

    message: str
    due: datetime | None


class EventEntry(Struct):
    position: int
    type: str
    data: Any


class EntityState(Entity):
    """An event-sourced actor's `state` is a snapshot. Only its code can apply `later_events`."""

    state: Any
    later_events: list[EventEntry]
    mail: list[MailEntry]


class DeadLetterEntry(Struct):
    """One without an `id` is kept only in the memory of a process."""

    id: str | None
    time: datetime
    path: str
    message: str | None
    reason: str
    arguments: Any = None


class RunProblem(Struct):
    id: str
    workflow: str
    status: str
    time: datetime
    error: str


async def tally(store: Store, table: Table[Any], column: str, *where: Condition) -> dict[str, int]:
    counts = await store.count(Query(table, where), [column])
    return {value: count for (value,), count in sorted(counts.items())}


async def kinds(store: Store) -> list[EntityKind]:
    """The entity classes, and "/" for the durable actors that are stored under their paths."""
    steps = step_states("")
    counts = await tally(store, STATES, "kind", ("kind", "<", steps))
    counts |= await tally(store, STATES, "kind", ("kind", ">=", f"{steps[:-1]}0"))
    return [EntityKind(kind, count) for kind, count in counts.items()]


async def _check_kind(store: Store, kind: str) -> None:
    if not await store.select(Query(STATES, [("kind", "=", kind)], limit=1, without=("state",))):
        if kind == "/":
            raise NotFound("No durable actor is stored under a path. For an entity, give KIND KEY.")
        known = [each.kind for each in await kinds(store)]
        listed = f" There are: {', '.join(known[:20])}." if known else ""
        same = [each for each in known if each.lower() == kind.lower()]
        hint = suggestion(same[0] if same else kind, known) or listed
        raise NotFound(f"No entity of the kind {kind!r} has stored state.{hint}")


async def entities(
    store: Store, kind: str, *, search: str | None, after: str | None, limit: int
) -> list[Entity]:
    """In the order of their keys."""
    where: list[Condition] = [("kind", "=", kind)]
    if search:
        where.append(("key", "contains", search))
    if after is not None:
        where.append(("key", ">", after))
    rows = await store.select(Query(STATES, where, ("key",), limit=limit, without=("state",)))
    if not rows:
        await _check_kind(store, kind)
    return [Entity(row.kind, row.key, row.version, as_datetime(row.updated)) for row in rows]


async def _later_events(
    store: Store, address: list[Condition], largest: int | None
) -> list[EventEntry]:
    for head in await store.select(Query(HISTORIES, address)):
        query = Query(ACTOR_EVENTS, [*address, ("number", ">", head.length)], ("number",))
        rows = await read_all(store.select, query)
        return [EventEntry(row.number, row.type, shown(row.payload, largest)) for row in rows]
    return []


async def state(store: Store, kind: str, key: str, largest: int | None) -> EntityState:
    address: list[Condition] = [("kind", "=", kind), ("key", "=", key)]
    for row in await store.select(Query(STATES, address)):
        query = Query(MAIL, address, ("due", "position"), limit=_MOST_MAIL, without=("arguments",))
        mail = [
            MailEntry(mail.message, as_datetime(mail.due) if mail.due else None)
            for mail in await store.select(query)
        ]
        updated, events = as_datetime(row.updated), await _later_events(store, address, largest)
        return EntityState(kind, key, row.version, updated, shown(row.state, largest), events, mail)
    await _check_kind(store, kind)
    hint = await similar(store, STATES, "key", key, address[:1])
    raise NotFound(f"{path_of(kind, key)} has no stored state.{hint}")


async def dead_letters(
    store: Store, *, after: str | None, limit: int, largest: int | None
) -> list[DeadLetterEntry]:
    """The stored ones, newest first. `after` is the id of the last on the page before."""
    position = None
    if after is not None:
        [last] = await store.get(DEAD_LETTERS, [(after,)])
        if last is None:
            raise NotFound(f"There is no stored dead letter {after!r}.")
        position = last.created, last.id
    rows = await store.select(Query(DEAD_LETTERS, (), ("created", "id"), True, position, limit))
    return [
        DeadLetterEntry(
            *(row.id, as_datetime(row.created), path_of(row.kind, row.key), row.message),
            *(row.reason, shown(row.arguments, largest)),
        )
        for row in rows
    ]


async def troubles(store: Store, status: str, limit: int) -> list[RunProblem]:
    """The newest runs that are "stuck", or "failed", with their errors."""
    light = ("input", "detail", "structure", "baggage")
    query = Query(RUNS, [("status", "=", status)], ("created", "id"), True, None, limit, light)
    found = []
    for row in await store.select(query):
        kind, message, _ = describe_error(row.outcome or b"")
        for opening in (f"Run {row.id!r} failed: ", f"Run {row.id!r} is stuck: "):
            message = message.removeprefix(opening)
        error = message if kind in ("RunFailed", "RunStuck") else f"{kind}: {message}"
        time = as_datetime(row.ended or row.updated)
        found.append(RunProblem(row.id, row.workflow, status, time, error[:_LONGEST_ERROR]))
    return found
