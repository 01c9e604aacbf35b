"""Durable actors that pass work to each other, in processes that crash. Promises 1, 3 and 5."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import msgspec

from regrow import Cancellable, Child, DurableActor, Mailbox, Rejected, Runtime, Supervisor
from tests.simulation.harness import (
    UNSURE,
    a_while,
    audit,
    chance,
    dawdle,
    insist,
    no_internal_errors,
    serve,
    some_scheduling,
)

KEYS = ("a", "b", "c", "/tree/named")
DEEDS = {
    "keep": 6,
    "pass on": 4,
    "later": 2,
    "ask": 1,
    "tick": 1,
    "save": 1,
    "reject": 1,
    "crash": 1,
}


class Entries(msgspec.Struct):
    entries: list[str] = []
    timers: dict[str, Cancellable] = {}


class Ledger(DurableActor[Entries], idle=1, mailbox=Mailbox(3)):
    async def enter(self, entry: str, deed: str = "keep", other: str = "a") -> list[str]:
        if deed == "save":  # what comes before a save may be repeated
            if f"{entry} saved" not in self.state.entries:
                self.state.entries.append(f"{entry} saved")
                ledger(self.ctx, other).tell(Ledger.enter, f"{entry} echo")
                await self.ctx.save()
        elif deed == "later":
            self.ctx.after(a_while() * 10, Ledger.enter, f"{entry} echo")
        elif deed == "tick":
            self.state.timers[entry] = self.ctx.every(0.01 + a_while(), Ledger.tick, entry)
        elif deed == "ask":  # of one that asks nobody, so that there is no cycle
            await self.ctx.entity(Ledger, "last").once(entry).ask(Ledger.enter, f"{entry} echo")
        elif deed != "keep":
            ledger(self.ctx, other).tell(Ledger.enter, f"{entry} echo")
        self.state.entries.append(entry)
        if chance(0.2):
            await dawdle()
        if deed in ("reject", "crash"):
            raise Rejected(entry) if deed == "reject" else ValueError(entry)
        return self.state.entries

    async def tick(self, entry: str) -> None:
        if f"{entry} ticked" in self.state.entries:
            self.state.timers.pop(entry).cancel()
            self.state.entries.append(f"{entry} echo")
        else:
            self.state.entries.append(f"{entry} ticked")

    async def read(self) -> list[str]:
        return self.state.entries


def ledger(directory, key):
    return directory.ref(Ledger, key) if key in KEYS[3:] else directory.entity(Ledger, key)


class Request:
    def __init__(self, entry):
        self.entry = entry
        self.key, self.other = random.choice(KEYS), random.choice(KEYS)
        [self.deed] = random.choices(list(DEEDS), DEEDS.values())
        self.other = {"later": self.key, "tick": self.key, "ask": "last"}.get(self.deed, self.other)
        self.how = random.choice(("ask", "ask", "send", "send", "once", "read"))
        self.confirmed = False
        self.seen = []

    async def __call__(self, runtime):
        ref = ledger(runtime, self.key)
        message = (Ledger.enter, self.entry, self.deed, self.other)
        with suppress(Rejected, *UNSURE):
            if self.how == "read":
                self.seen = await ref.ask(Ledger.read)
            elif self.how == "send":
                await ref.send(*message)
            elif self.how == "ask":
                self.seen = await ref.ask(*message)
            else:
                ask = partial(ref.once(self.entry).ask, *message)
                self.seen = await ask()
                self.confirmed = True
                assert await ask() == self.seen, "a repeat got another reply"
            self.confirmed = self.how != "read"

    def check(self, books, buried):
        entry, book = self.entry, books[self.key]
        landed = entry in book
        assert book[: len(self.seen)] == self.seen, f"{entry} saw state that was never committed"
        if self.deed in ("reject", "crash"):
            assert not landed, f"{entry} was not rolled back"
        elif buried[entry]:  # the one that it asked was killed
            assert not landed, f"{entry} is a dead letter, and took effect"
        elif self.confirmed:
            assert landed, f"{entry} was confirmed, and is lost"
        if self.deed == "crash" and self.how == "send" and self.confirmed:
            assert buried[entry] == 1, f"{entry} became {buried[entry]} dead letters"
        sent = f"{entry} saved" in book or (landed and self.deed != "keep")
        echoed = f"{entry} echo" in books[self.other]
        if self.deed == "ask":  # which goes out before the commit
            sent |= echoed
        assert echoed == sent, f"the mail of {entry} did not commit with its state"


async def entities():
    numbers = itertools.count()
    clients = [
        [Request(f"e{next(numbers)}") for _ in range(random.randint(2, 7))]
        for _ in range(random.randint(1, 3))
    ]
    make_runtime = partial(
        Runtime,
        Supervisor("tree", Child("named", Ledger), backoff=None),
        store="ledgers.db",
        entities=[Ledger],
        max_entities=random.choice((1, 100)),
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )
    with no_internal_errors():
        await serve(make_runtime, clients, lambda runtime: dawdle())
        async with audit(make_runtime, Ledger) as runtime:
            await asyncio.sleep(1_000)
            books = {
                key: await insist(partial(ledger(runtime, key).ask, Ledger.read))
                for key in (*KEYS, "last")
            }
            letters = await runtime.stored_dead_letters()

    buried = Counter(letter.kwargs["entry"] for letter in letters if letter.message != "read")
    counts = Counter(itertools.chain(*books.values()))
    assert not [entry for entry, count in counts.items() if count > 1], f"twice: {counts}"
    # An ask is buried if the one who was asked is killed, and so is one whose asker has gone.
    excused = [
        each.entry
        for each in itertools.chain(*clients)
        if each.deed in ("crash", "ask") or (each.how != "send" and not each.confirmed)
    ]
    assert all(entry.split()[0] in excused for entry in buried), f"buried: {letters}"
    for client in clients:
        for request in client:
            request.check(books, buried)
        for key, book in books.items():
            ours = [each.entry for each in client if each.confirmed and each.entry in book]
            assert ours == sorted(ours, key=book.index), f"out of order at {key}: {book}"
