"""Pruning on an operator's word. Live processes prune their own shards; a stopped store, we do."""

import asyncio
import time

from regrow.actors.mail.router import PROCESS
from regrow.runtime.admin.commands import enter
from regrow.runtime.inspection import processes
from regrow.runtime.inspection.inspector import PRUNE
from regrow.runtime.inspection.processes import POLL_SECONDS, look_at, new_id, row_for, workers
from regrow.runtime.pruning import batches
from regrow.storage.errors import StoreError
from regrow.storage.store import Member, Store
from regrow.storage.table import SHARDS, Condition, Query
from regrow.storage.tables.actors import DEAD_LETTERS, INBOX, MAIL, ONCE
from regrow.storage.tables.operations import AUDIT, AuditRow
from regrow.storage.writer import Writer
from regrow.workflows.store.audit import record
from regrow.workflows.store.names import RUN
from regrow.workflows.store.pruning import old_runs
from regrow.workflows.store.wording import quantity


async def old_rows(store: Store, before: float) -> dict[str, int]:
    """How many of the things that an operator would miss are from before `before`."""
    old: list[Condition] = [("created", "<", before)]
    return {
        "run": sum([len(rows) async for rows in old_runs(store, before)]),
        "dead letter": (await store.count(Query(DEAD_LETTERS, old)))[()],
        "once key": (await store.count(Query(ONCE, [*old, ("kind", "!=", RUN)])))[()],
    }


async def prune(writer: Writer, age: float, by: str) -> None:
    """Delete what ended over `age` seconds ago."""
    detail = f"older than {quantity(age)} s"
    if members := await workers(writer.store):
        await _ask(writer, members, age, by, detail)
        return
    await _prune_stopped(writer, age)
    writer.put(AUDIT, AuditRow(new_id(), time.time(), by, "prune", None, detail, "taken", None))
    await writer.committed()
    while await writer.retrying(writer.store.compact):
        pass


async def _prune_stopped(writer: Writer, age: float) -> None:
    addressed = {  # such as a failed run with a retry that waits for the service
        key
        for table in (INBOX, MAIL)
        for (key,) in await writer.count(Query(table, [("kind", "=", RUN)]), ["key"])
    }
    shards, in_use = list(range(SHARDS)), addressed.__contains__
    async for _ in batches(writer, shards, in_use, time.time(), age, histories=False):
        if await workers(writer.store):
            raise StoreError("The service has started, so pruning stopped. Prune again.")


async def _ask(writer: Writer, members: list[Member], age: float, by: str, detail: str) -> None:
    waiting = {}
    for member in members:
        mail = row_for(PROCESS, str(member.epoch), PRUNE, age)
        enter(writer, mail, by, "prune", None, f"{detail}, in process {member.pid}")
        waiting[mail.id] = member
    await writer.committed()
    for id, member in waiting.items():
        if (cause := await _await_pruning(writer, member, id)) is not None:
            record(writer, id, "refused", cause)
            await writer.committed()
            raise StoreError(f"Process {member.pid} did not finish pruning. {cause}")


async def _await_pruning(writer: Writer, member: Member, command: str) -> str | None:
    """Why `member` has not pruned, or None once it has. It may take long, if it still answers."""
    store, answering, heard = writer.store, True, time.monotonic()
    while True:
        alive = any(each.epoch == member.epoch for each in await workers(store))
        [row] = await store.get(AUDIT, [(command,)])
        if row is None or row.outcome == "taken":
            return None
        if row.outcome == "refused" or not alive:
            return row.reason or "It has stopped."
        if not answering:
            return "It does not answer, and may be frozen. If it goes on, it will still prune."
        await asyncio.sleep(POLL_SECONDS)
        if time.monotonic() - heard > processes.ANSWER_SECONDS:
            [process] = await look_at(writer, [member])
            answering, heard = process.snapshot is not None, time.monotonic()
