"""Compares what the store says with what the bank's ledger says."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from regrow import Runtime
from regrow.cli.demo import ledger, shop


@dataclass(frozen=True)
class Finding:
    claim: str
    problems: list[str]


@dataclass(frozen=True)
class Audit:
    story: str
    findings: list[Finding]


async def audit(folder: Path, orders: int) -> Audit:
    book, entries = shop.order_book(orders), ledger.read(shop.ledger_in(folder))
    # With no workflow registered, an order that was left unfinished stays so.
    async with Runtime(store=shop.store_in(folder), entities=[shop.Inventory]) as runtime:
        statuses: dict[str, str] = {}
        page = await runtime.runs(limit=1_000)
        while page:
            statuses |= {run.id: run.status for run in page}
            page = await runtime.runs(limit=1_000, after=page[-1])
        stock = {
            sku: await runtime.entity(shop.Inventory, sku).ask(shop.Inventory.add, 0)
            for sku in shop.SKUS
        }
        damage = await runtime.verify()
    status = {order: statuses.get(f"order-{order.number}", "missing") for order in book}
    shipped = {order for order in book if status[order] == "completed"}
    unended = [
        f"order {order.number} is {found}"
        for order, found in status.items()
        if found not in ("completed", "failed")
    ]
    left = dict.fromkeys(shop.SKUS, shop.opening_stock(orders))
    for order in shipped:
        left[order.sku] -= order.quantity
    miscounted = [
        f"{sku}: {stock[sku]}, not {left[sku]}" for sku in left if stock[sku] != left[sku]
    ]
    charges = Counter(entry.order for entry in entries if entry.kind == "charge")
    twice = [f"order {number}: {count} charges" for number, count in charges.items() if count > 1]
    paid = ledger.balances(entries)
    mispaid = [
        f"order {order.number} is {status[order]}, and paid {paid[order.number]} cents"
        for order in book
        if paid[order.number] != order.cents * (order in shipped)
    ]
    kinds = Counter(entry.kind for entry in entries)
    story = (
        f"{len(shipped):,} shipped, {orders - len(shipped) - len(unended):,} declined and undone"
        f" ({kinds['refund']} of them refunded). {kinds['outage']} charges failed and were retried."
        f" {kinds['hang']} step hung until its budget ended it."
    )
    findings = [
        Finding("every order ended", unended),
        Finding("stock is conserved", miscounted),
        Finding("nobody paid twice", twice),
        Finding("each shipped order is paid for, and no other", mispaid),
        Finding("every checksum in the store holds", damage),
    ]
    return Audit(story, findings)
