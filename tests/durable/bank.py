"""Accounts that pay each other by `tell`, in a process that is killed again and again.

    python -m tests.durable.bank STORE KILLS SEED

Each life is forked from this process, which spares it the imports. The last line is the audit.
"""

import asyncio
import itertools
import json
import os
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import uvloop

import regrow.storage.sqlite.threaded  # noqa: F401  (else each life would import it)
from regrow import DurableActor, Rejected, Runtime
from regrow.actors.durable.cell import DurableCell
from regrow.storage.sqlite.database import Database
from regrow.storage.table import SHARDS, Query
from regrow.storage.tables.actors import INBOX, MAIL
from regrow.storage.writer import Writer
from tests.storage.helpers import opened
from tests.waiting import until

ACCOUNTS = 40
OPENING_BALANCE = 1_000
TELLERS = 12

# Where a life may end: before or after some call of one of these.
POINTS = {
    "handed to the writer": (DurableCell, "finish", "after"),
    "before the transaction": (Database, "begin", "before"),
    "before the commit": (Database, "finish", "before"),
    "after the commit": (Database, "finish", "after"),
    "after the confirmation": (Writer, "_confirm", "after"),
}
RANDOM, OPENING = "at a random instant", "while opening"
ENDINGS = [RANDOM, OPENING, RANDOM, RANDOM, RANDOM, *POINTS]


def use_the_points_of_postgres():
    """There a transaction is one statement, which the server finishes even if its sender dies."""
    from regrow.storage.postgres.store import PostgresStore

    POINTS["before the transaction"] = (PostgresStore, "_commit", "before")
    POINTS["before the commit"] = (PostgresStore, "_commit", "during")
    POINTS["after the commit"] = (PostgresStore, "_commit", "after")


@dataclass
class Book:
    balance: int = OPENING_BALANCE
    paid: list[int] = field(default_factory=list)
    received: list[int] = field(default_factory=list)


def amount_of(transfer):
    return 1 + transfer % 97


def is_refused(transfer):
    return transfer % 11 == 0


class Account(DurableActor[Book], idle=0.005):
    async def pay(self, transfer: int, to: str) -> None:
        self.state.balance -= amount_of(transfer)
        self.state.paid.append(transfer)
        if transfer % 5 == 0:
            self.ctx.after(0.003, Account.pay_out, transfer, to)
        else:
            await self.pay_out(transfer, to)
        if is_refused(transfer):
            raise Rejected("Nothing of this may last.")

    async def pay_out(self, transfer: int, to: str) -> None:
        self.ctx.entity(Account, to).tell(Account.receive, transfer)

    async def receive(self, transfer: int) -> None:
        self.state.balance += amount_of(transfer)
        self.state.received.append(transfer)

    async def book(self) -> Book:
        return self.state


def bank(store):
    return Runtime(store=store, entities=[Account], max_entities=ACCOUNTS // 2)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at(point, calls):
    owner, name, side = POINTS[point]
    original, counter = getattr(owner, name), itertools.count(1)

    def passing(where):
        if where == side and next(counter) == calls:
            die()

    def plain(*args):
        passing("before")
        result = original(*args)
        passing("after")
        return result

    async def awaited(*args):
        passing("before")
        asyncio.get_running_loop().call_soon(passing, "during")
        result = await original(*args)
        passing("after")
        return result

    setattr(owner, name, awaited if asyncio.iscoroutinefunction(original) else plain)


async def trade(store, life, report):
    """Writes each transfer to `report` once it is confirmed."""

    async def transfer(number):
        chance = Random(number)
        payer = runtime.entity(Account, str(chance.randrange(ACCOUNTS)))
        payer = payer.once(str(number)) if number % 3 == 0 else payer
        with suppress(Rejected):
            call = payer.send if number % 2 else payer.ask
            await call(Account.pay, number, str(chance.randrange(ACCOUNTS)))
        os.write(report, b"%d\n" % number)

    async def teller():
        for number in numbers:
            await transfer(number)

    # It first repeats some of the last life's transfers, as a client that got no answer would.
    first = life * 3_000_000
    repeated = range(first - 3_000_000, first - 3_000_000 + 60, 3)
    numbers = itertools.chain(repeated, itertools.count(first))
    async with bank(store) as runtime:
        await asyncio.gather(*(teller() for _ in range(TELLERS)))


def live_and_die(store, life, ending, chance):
    """Returns the transfers that were confirmed."""
    reading, writing = os.pipe()
    calls = chance.randint(1, 300 if ending == "handed to the writer" else 25)
    if (pid := os.fork()) == 0:
        try:
            if ending in POINTS:
                die_at(ending, calls)
            (asyncio if life % 2 else uvloop).run(trade(store, life, writing))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        confirmed = pipe.readline() if ending == RANDOM else b""
        if ending not in POINTS:
            time.sleep(chance.uniform(0, 0.08 if ending == RANDOM else 0.02))
            os.kill(pid, signal.SIGKILL)
        confirmed += pipe.read()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    return set(map(int, confirmed.split()))


async def audit(store, confirmed):
    async with bank(store) as runtime, opened(store, read_only=True) as view:

        async def settled():
            async with view.snapshot() as snapshot:
                on_its_way = await snapshot.select(Query(INBOX, [("shard", "<", SHARDS)], limit=1))
                return not (on_its_way or await snapshot.select(Query(MAIL, limit=1)))

        await until(settled)
        buried = await runtime.stored_dead_letters()
        for letter in buried:  # the process may well die five times while one letter waits
            assert "died 5 times" in letter.reason, letter
            await runtime.redeliver(letter)
        await until(settled)
        books = [await runtime.entity(Account, str(n)).ask(Account.book) for n in range(ACCOUNTS)]
        problems = await runtime.verify()
    paid = Counter(transfer for book in books for transfer in book.paid)
    received = Counter(transfer for book in books for transfer in book.received)
    return {
        "confirmed": len(confirmed),
        "paid": len(paid),
        "redelivered": len(buried),
        "faults": {
            "money made": sum(book.balance for book in books) - ACCOUNTS * OPENING_BALANCE,
            "lost": sorted(each for each in confirmed - paid.keys() if not is_refused(each)),
            "doubled": sorted(each for each, count in (paid | received).items() if count > 1),
            "half done": sorted(paid.keys() ^ received.keys()),
            "refused and paid": sorted(filter(is_refused, paid)),
            "damage": problems,
        },
    }


if __name__ == "__main__":
    store, kills, seed = sys.argv[1:]
    if store.startswith("postgres"):
        use_the_points_of_postgres()
    chance, confirmed, endings = Random(seed), set(), []
    for life in range(1, int(kills) + 1):
        endings = endings or chance.sample(ENDINGS, len(ENDINGS))
        confirmed |= live_and_die(store, life, endings.pop(), chance)
    print(json.dumps(asyncio.run(audit(store, confirmed))))
