"""Reads what the store and the shop's database hold, once the workers have stopped."""

import asyncio
import sqlite3
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

from sqlalchemy import text

from tests.chaos.shop import ACCOUNTS, RELAYED, Account, count_rows, news

LIVE = ("pending", "running", "waiting", "paused", "undoing", "stuck")
# These have rows when no work is left and all history is pruned.
LASTING = {
    *("schedules", "topics", "subscriptions", "limits", "step_durations"),
    *("stream_news", "encryption_keys", "sqlite_sequence", "limit_starts", "limit_pauses", RELAYED),
}


@dataclass
class Evidence:
    jobs: dict
    ledger: list
    encrypted: bool
    entries: Counter = field(default_factory=Counter)
    booked: Counter = field(default_factory=Counter)
    live_runs: list = field(default_factory=list)
    dead_letters: list = field(default_factory=list)
    damage: list = field(default_factory=list)
    readable: bool = False  # an entry's text is in a backup
    pruned: int = 0  # runs that went while the workers ran
    unpruned: dict = field(default_factory=dict)  # rows that nothing takes away, by table

    def notes(self, *what):
        return [note for note in self.ledger if note.what in what]


async def _rows(shop, backup):
    """How many each table has."""
    backup.unlink(missing_ok=True)
    await shop.runtime.backup(backup)
    with closing(sqlite3.connect(backup)) as db:
        rows = count_rows(db)
    async with shop.engine.connect() as connection:
        for name in ("regrow_outbox", "regrow_receipts"):
            rows[name] = await connection.scalar(text(f"SELECT count(*) FROM {name}"))
    return {name: count for name, count in rows.items() if count}


async def _until_none(find, patience):
    deadline = time.monotonic() + patience
    while (found := await find()) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    return found


def _was_given_up(letter):
    """A refused request whose caller SIGTERM has cancelled. Its job repeats it.

    A delete is refused if a life that was killed before it heard the answer has made it already.
    """
    repeated = letter.message == "delete" and letter.reason.startswith("There is no run")
    return repeated or letter.reason == "The runtime is shutting down."


async def audit(fleet, folder, patience):
    settings, backup = fleet.settings, folder / "backup.db"
    evidence, shop = Evidence(fleet.jobs, fleet.ledger, bool(settings.key)), settings.shop()

    async def live_runs():
        return [each.id for status in LIVE for each in await shop.runtime.runs(status=status)]

    async def work():
        unread = any((await shop.runtime.topic(news).subscriptions()).values())
        return await live_runs() or unread or {"mail", "inbox"} & set(await _rows(shop, backup))

    async def leftovers():
        rows = await _rows(shop, backup)
        rows["states"] = max(0, rows.get("states", 0) - len(ACCOUNTS))
        return {name: n for name, n in rows.items() if n and name not in LASTING}

    try:
        async with settings.open(shop, ticking=False, keep=None) as runtime:
            for _ in range(2):  # since work may move from one place to another between two looks
                await _until_none(work, patience / 2)
            evidence.live_runs = await live_runs()
            for key in ACCOUNTS:
                evidence.entries.update(await runtime.entity(Account, key).ask(Account.read))
            letters = await runtime.stored_dead_letters()
            evidence.dead_letters = [each for each in letters if not _was_given_up(each)]
            evidence.damage = list(await runtime.verify())
            await runtime.backup(whole := folder / "before pruning.db")
            evidence.readable = b" heard" in whole.read_bytes()
            kept = {each.id for each in await runtime.runs(search="batch-", limit=10_000)}
            evidence.pruned = sum(id.startswith("batch-") and id not in kept for id in fleet.jobs)
        async with settings.open(shop, ticking=False, keep=0.2):
            evidence.unpruned = await _until_none(leftovers, patience / 4)
        async with shop.engine.connect() as connection:
            evidence.booked.update(await connection.scalars(text("SELECT job FROM booked")))
    finally:
        await shop.engine.dispose()
    return evidence
