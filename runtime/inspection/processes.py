"""The processes that have a store open, and how to ask one for something from outside."""

import asyncio
import time
import uuid

from msgspec import Struct

from regrow.actors.errors import NotFound
from regrow.actors.mail.router import PROCESS, inbox_row
from regrow.runtime.inspection.inspector import INSPECT, LOOK, MOST_REQUESTS, VISITORS, Opened
from regrow.runtime.inspection.live_actor import InspectRequest, LiveActor
from regrow.runtime.inspection.snapshot import ProcessSnapshot
from regrow.storage.codec import pack, unpack
from regrow.storage.errors import EncodingError
from regrow.storage.store import Member, Store
from regrow.storage.table import SHARDS, Query, shard_of
from regrow.storage.tables.actors import INBOX, MailRow
from regrow.storage.tables.members import SNAPSHOTS
from regrow.storage.writer import Writer

POLL_SECONDS = 0.04
ANSWER_SECONDS = 5.0
_UNCLAIMED_SECONDS = 300.0  # after which the asker of a report has surely gone


class ProcessReport(Struct):
    """One that has the store open. If its event loop is held up, it gives no `snapshot`."""

    pid: int
    host: str
    shards: int
    snapshot: ProcessSnapshot | None = None


class Inspection(Struct):
    """What one process said of an actor. It has no `actor` if it did not answer."""

    pid: int
    host: str
    actor: LiveActor | None = None


async def live_members(store: Store) -> list[Member]:
    while True:
        members = await store.members()
        if all(member.liveness != "unsure" for member in members):
            return [member for member in members if member.liveness == "alive"]
        await asyncio.sleep(POLL_SECONDS)


async def workers(store: Store) -> list[Member]:
    """The live members that do durable work. With none, the service is down."""
    return [member for member in await live_members(store) if not member.client]


def new_id() -> str:
    return uuid.uuid4().hex


def row_for(kind: str, key: str, message: str, payload: object, id: str = "") -> MailRow:
    """Whoever sends it does not join the store, so that no shard moves on its account."""
    shard = SHARDS + int(key) if kind == PROCESS else shard_of(kind, key)
    id, position = id or new_id(), time.time_ns() // 1_000
    return MailRow(
        id, shard, kind, key, message, pack(payload), position, 0.0, None, None, None, 0, None
    )


def send_row(writer: Writer, mail: MailRow) -> None:
    writer.append(INBOX, inbox_row(mail, time.time()))


async def look_at(
    writer: Writer,
    members: list[Member],
    timeout: float | None = None,
    opened: Opened | None = None,
) -> list[ProcessReport]:
    """Ask each member to show itself, and wait up to `timeout` seconds for the answers."""
    found = {each.epoch: ProcessReport(each.pid, each.host, len(each.shards)) for each in members}
    if not found:
        return []
    store, answered = writer.store, Query(SNAPSHOTS, without=("snapshot",))
    before = set(await store.select(answered))
    opened, waiting = opened or {}, set(found)
    deadline = time.monotonic() + (timeout or ANSWER_SECONDS)
    await _ask(writer, waiting, opened)
    while waiting and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)
        latest = set(await store.select(answered))
        fresh, before = waiting.intersection(row.epoch for row in latest - before), latest
        for row in await store.get(SNAPSHOTS, [(epoch,) for epoch in fresh]):
            if row is not None:
                snapshot = unpack(row.snapshot, "A snapshot", ProcessSnapshot)
                found[row.epoch].snapshot = snapshot
                if snapshot.opened in (None, opened):
                    waiting.discard(row.epoch)
        await _ask(writer, fresh & waiting, opened)  # those answered somebody else
    return list(found.values())


async def _ask(writer: Writer, epochs: set[int], opened: Opened) -> None:
    if not epochs:
        return
    # One that is held up would otherwise collect a stored message for every look.
    looks = Query(INBOX, [("kind", "=", PROCESS), ("key", "=", LOOK)])
    unread = await writer.store.count(looks, ["shard"])
    for epoch in epochs:
        if (SHARDS + epoch,) not in unread and writer.failure is None:
            send_row(writer, row_for(PROCESS, str(epoch), LOOK, opened)._replace(key=LOOK))


async def inspect_in(
    writer: Writer, members: list[Member], request: InspectRequest, timeout: float | None = None
) -> list[Inspection]:
    """Ask each member about an actor. Those which say that they have none are left out."""
    store, asked = writer.store, {new_id(): member for member in members}
    found = {id: Inspection(member.pid, member.host) for id, member in asked.items()}
    requests = Query(INBOX, [("kind", "=", PROCESS), ("key", "=", INSPECT)])
    unread, waiting = await store.count(requests, ["shard"]), set()
    for id, member in asked.items():
        if unread.get((SHARDS + member.epoch,), 0) < MOST_REQUESTS and writer.failure is None:
            mail = row_for(PROCESS, str(member.epoch), INSPECT, request, id)
            send_row(writer, mail._replace(key=INSPECT))
            waiting.add(id)
    deadline = time.monotonic() + (timeout or ANSWER_SECONDS)
    while waiting and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)
        for row in await store.select(Query(INBOX, [("shard", "=", VISITORS)])):
            if row.key in asked or row.sent < time.time() - _UNCLAIMED_SECONDS:
                writer.delete(INBOX, row.number)
            if row.key in waiting:
                waiting.remove(row.key)
                answer = unpack(row.letter, "An actor's report", LiveActor | str | None)
                if isinstance(answer, str):
                    raise EncodingError(f"Process {found[row.key].pid} cannot report. {answer}")
                found[row.key].actor = answer
                if answer is None:
                    del found[row.key]
    if writer.failure is None:
        await writer.committed()
    return list(found.values())


def not_in_memory(path: str) -> NotFound:
    return NotFound(
        f"No live process has an actor at {path[:1_024]!r} in memory. The supervision tree lists"
        " those that are. An entity that has left memory has only its stored state."
    )
