"""A service that both the release and this code can run, with one run of each usual kind."""

import asyncio
import os
from collections import Counter
from contextlib import suppress
from datetime import timedelta

from regrow import Flow, Rejected, Runtime, Signal, context, step, workflow
from regrow.storage.tables.runs import RUNS

AGES = timedelta(days=3_650)
ENDED, LIVE = ("done", "parent", "declined"), ("waiting", "interrupted", "sleeping")

go = Signal[str]("go")
performed = Counter()
hanging = None  # set once a step hangs, in the process that is to be killed


class Declined(Rejected):
    pass


@step
async def prepare(item: str, count: int) -> dict[str, int]:
    performed["prepare"] += 1
    return {item: count}


@step
async def charge(hangs: bool) -> str:
    performed["charge"] += 1
    if hangs and hanging is not None:
        hanging.set()
        await asyncio.Event().wait()
    return context().key


@workflow(deadline=AGES)
async def parcel(flow: Flow) -> int:
    return (await prepare("box", 1))["box"]


@workflow(deadline=AGES)
async def order(flow: Flow, kind: str) -> str:
    """Its result is the idempotency key of its last step, which is its third call."""
    await prepare("tea", 2)
    match kind:
        case "declined":
            raise Declined("no funds")
        case "parent":
            await parcel()
        case "sleeping":
            await flow.sleep(2)
        case "waiting":
            await flow.run(order, "done").result()
            return f"{await flow.wait(go, timeout=AGES)} {await charge(False)}"
        case _:
            await prepare("cup", 1)
    return await charge(kind == "interrupted")


def service(store):
    return Runtime(store=store, workflows=[order, parcel], keep=None)


async def seed(store):
    """Leave one run of each kind, under that kind's name, and die without closing."""
    global hanging
    hanging = asyncio.Event()
    async with service(store) as runtime:
        for kind in ENDED:
            with suppress(Declined):
                await runtime.run(order, kind).execute(kind)
        await runtime.run(order, "waiting").start("waiting")
        writer = runtime._stored().writer
        while (await writer.get(RUNS, "waiting")).awake:  # most waiting runs are out of memory
            await asyncio.sleep(0.05)
        await runtime.run(order, "interrupted").start("interrupted")
        await hanging.wait()
        sleeping = await runtime.run(order, "sleeping").start("sleeping")
        while await sleeping.status() in ("pending", "running"):
            await asyncio.sleep(0.01)
        await writer.committed()
        os._exit(0)
