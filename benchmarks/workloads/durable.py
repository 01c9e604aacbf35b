"""Entities on a SQLite file, at synchronous=FULL."""

import asyncio
import os
import threading
from dataclasses import dataclass, field
from time import perf_counter

import msgspec

from benchmarks.measure import Stopwatch, check, peak_resident, percentiles, scratch_file
from benchmarks.workloads.actors import saturate
from regrow import DurableActor, Runtime

CALLERS = 1_000
ITEMS = 10_000  # of 100 bytes each, as they are stored


class Total(msgspec.Struct):
    seen: int = 0


class Tally(DurableActor[Total]):
    async def add(self, amount: int) -> int:
        self.state.seen += amount
        return self.state.seen

    async def process(self) -> int:
        return os.getpid()


@dataclass
class Item:
    sku: str
    quantity: int
    price: float
    note: str


@dataclass
class Stock:
    items: list[Item] = field(default_factory=list)


class Warehouse(DurableActor[Stock]):
    async def fill(self, items: int) -> None:
        self.state.items = [Item(f"SKU-{i:08}", i, i * 1.5, "n" * 50) for i in range(items)]

    async def quantity(self, index: int) -> int:
        return self.state.items[index].quantity


async def add_up(entity, times, waits=None):
    for i in range(times):
        began = perf_counter()
        check(await entity.ask(Tally.add, 1), i + 1)
        if waits is not None:
            waits.append(perf_counter() - began)


async def durable_ask(n, callers=1):
    with scratch_file() as store:
        async with Runtime(store=store, entities=[Tally]) as runtime:
            entities, watch = [runtime.entity(Tally, str(i)) for i in range(callers)], Stopwatch()
            await asyncio.gather(*(add_up(entity, n // callers) for entity in entities))
            return watch.rate(n)


async def durable_ask_many(n):
    return await durable_ask(n, CALLERS)


async def read_large(n):
    """Asks that change nothing, of an entity whose state is 1 MB of dataclasses."""
    with scratch_file() as store:
        async with Runtime(store=store, entities=[Warehouse]) as runtime:
            entity = runtime.entity(Warehouse, "one")
            await entity.ask(Warehouse.fill, ITEMS)
            watch = Stopwatch()
            for i in range(n):
                check(await entity.ask(Warehouse.quantity, i % ITEMS), i % ITEMS)
            return watch.rate(n)


async def entities(n):
    """Write `n` different entities, and report the peak memory of the whole process."""

    async def write(first):
        for key in range(first, n, CALLERS):
            check(await runtime.entity(Tally, str(key)).ask(Tally.add, key), key)

    with scratch_file() as store:
        async with Runtime(store=store, entities=[Tally]) as runtime:
            watch = Stopwatch()
            await asyncio.gather(*map(write, range(CALLERS)))
            result = watch.rate(n)
            check(await runtime.entity(Tally, "7").ask(Tally.add, 0), 7)
    return result | {"process_mb": peak_resident() / 1e6}


async def commit_under_load(n):
    """Durable asks while ten actors saturate the loop, with the writer on a core of its own."""
    with scratch_file() as store:
        async with Runtime(store=store, entities=[Tally]) as runtime:
            cores = sorted(os.sched_getaffinity(0))
            for thread in threading.enumerate():
                core = cores[0] if thread is threading.main_thread() else cores[-1]
                os.sched_setaffinity(thread.native_id, {core})
            finish, waits, watch = await saturate(runtime), [], Stopwatch()
            await add_up(runtime.entity(Tally, "one"), n, waits)
            result = {"seconds": watch.seconds(), **percentiles(waits)}
            result["first_ms"] = waits[0] * 1e3  # that one has to read the entity too
            await finish()
            return result
