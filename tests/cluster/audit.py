"""What must be true of the shop after any faults: nothing lost, nothing doubled."""

import asyncio
from collections import Counter, defaultdict

from regrow.storage.table import SHARDS, Query
from regrow.storage.tables.actors import INBOX, MAIL
from regrow.storage.tables.runs import RUNS
from tests.cluster.fleet import until
from tests.cluster.shop import ACCOUNTS, SKUS

GOING = ["pending", "running", "waiting", "undoing"]


async def goes_on(fleet, *workers, orders=4):
    """Wait until each of `workers` has served some more orders, and had replies from the bank."""

    def counts(kind):
        return Counter(pid for pid, *_ in fleet.ledger.notes(kind))

    for kind, before in [(kind, counts(kind)) for kind in ("served", "reply")]:
        await until(
            lambda kind=kind, before=before: all(
                (counts(kind) - before)[worker.pid] >= orders for worker in workers
            )
        )


async def audit(fleet, worker, trades, cut_off=()):
    """End the `trades`, and check the books. Only steps of workers in `cut_off` may run again."""
    fleet.ledger.open("closing time")
    await asyncio.gather(*trades)
    store = await fleet.view()

    async def at_rest():
        async with store.snapshot() as snapshot:
            return not (
                await snapshot.select(Query(INBOX, [("shard", "<", SHARDS)]))
                or await snapshot.select(Query(MAIL, [("due", "=", 0.0)]))
                or await snapshot.select(Query(RUNS, [("status", "in", GOING)]))
            )

    await until(at_rest)
    books = {key: await worker.ask(key, "book") for key in (*ACCOUNTS, *SKUS)}
    for key, book in books.items():
        assert len(set(book.entries)) == len(book.entries), f"{key} took an entry twice"
    _check_orders(fleet.ledger, await worker.orders(), books, {each.pid for each in cut_off})
    _check_bank(books)
    for key in ACCOUNTS:
        replies = [note[2:] for note in fleet.ledger.notes("reply") if note[1] == key]
        check_serial_order(books[key].entries, replies)
    assert await worker.call("stored_dead_letters") == []
    assert await worker.call("verify") == []


def _check_orders(ledger, orders, books, cut_off):
    assert {id for _, id in ledger.notes("ordered")} <= orders.keys()
    declined = {id for id in orders if id.endswith("3")}
    assert orders == {id: "failed" if id in declined else "completed" for id in orders}
    taken = [entry for sku in SKUS for entry in books[sku].entries]
    assert sorted(taken) == sorted([*orders, *(f"back {id}" for id in declined)])
    for step, expected in (("charge", set(orders)), ("ship", set(orders)), ("refund", declined)):
        executions = defaultdict(list)
        for pid, id, key in ledger.notes(step):
            executions[id].append((pid, key))
        assert executions.keys() == expected
        for id, each in executions.items():
            assert len({key for _, key in each}) == 1
            assert sum(pid not in cut_off for pid, _ in each) <= 1, f"{step} ran twice for {id}"


def _check_bank(books):
    entries = [(key, entry) for key in ACCOUNTS for entry in books[key].entries]
    paid = {
        (entry.partition(" to ")[2], f"from {entry}") for _, entry in entries if entry[0] != "f"
    }
    assert paid == {(key, entry) for key, entry in entries if entry[0] == "f"}
    assert sum(books[key].balance for key in ACCOUNTS) == 0


def check_serial_order(entries, replies):
    """Each reply is `(entry, place, began, ended)`, with no entry for a read.

    They must fit the order in which `entries` were stored, and that must agree with the clock.
    """
    for entry, place, began, _ in replies:
        assert place <= len(entries)
        assert entry is None or entries[place - 1] == entry
        seen = max((earlier for _, earlier, _, ended in replies if ended < began), default=0)
        assert place >= seen + (entry is not None), "a reply went back in time"
