"""A worker whose limited work is noted in a ledger. Usage: worker.py STORE FOLDER"""

import asyncio
import sys
import time
import uuid

from regrow import Limit, Retry, Runtime, StoreError, context, step, workflow
from tests.cluster.ledger import Ledger

CALLS = Limit("calls", concurrency=3, rate=(25, 0.25))
TENANT = Limit("tenant", concurrency=2, per_group=True)
RUNS = Limit("runs", concurrency=8)
PATIENT = Retry(interruptions=50)


async def occupy(ledger, *limits):
    token = uuid.uuid4().hex
    ledger.note("work", "begins", token, limits, time.time())
    await asyncio.sleep(0.02)
    ledger.note("work", "ends", token, limits, time.time())


@step(limits=[CALLS, TENANT], retry=PATIENT)
async def call(tenant: str) -> None:
    await occupy(context().resource(Ledger), "calls", tenant)


@step(retry=PATIENT)
async def mark(what: str) -> None:
    context().resource(Ledger).note("run", what, context().run_id)


@workflow(limits=[RUNS])
async def job(flow, tenant: str) -> None:
    await mark("begins")
    await asyncio.gather(call(tenant), call(tenant))
    await call(tenant)
    await mark("ends")


async def main(store, ledger):
    async with Runtime(store=store, workflows=[job], resources={Ledger: ledger}) as runtime:
        print(flush=True)
        while not ledger.is_open("rest"):
            try:
                async with runtime.acquire(CALLS):
                    await occupy(ledger, "calls")
            except StoreError:
                pass
            await asyncio.sleep(0.05)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Ledger(sys.argv[2])))
