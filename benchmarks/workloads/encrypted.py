"""The chain of steps on an encrypted store."""

import os
import statistics
from contextlib import asynccontextmanager

from benchmarks.measure import CHAIN, scratch_file
from benchmarks.workloads.workflows import WORKFLOWS, sequence, sequences, warmed_up


@asynccontextmanager
async def encrypted():
    from regrow import Encryption, Runtime

    with scratch_file() as path:
        encryption = Encryption(os.urandom(32))
        async with Runtime(store=path, workflows=WORKFLOWS, encryption=encryption) as runtime:
            await runtime.run(sequence).execute(3)
            yield runtime


async def chain_encrypted(n):
    async with encrypted() as runtime:
        return await sequences(runtime, n, CHAIN)


async def encryption_cost(n):
    """In turn with the same chain on a plain store, so that both meet the same noise."""
    async with warmed_up() as plain, encrypted() as other:
        rounds = [
            [(await sequences(each, n, CHAIN))["seconds"] for each in (plain, other)]
            for _ in range(5)
        ]
    seconds = statistics.median(slower for _, slower in rounds)
    cost = statistics.median(slower / faster for faster, slower in rounds)
    return {"seconds": seconds, "rate": n * CHAIN / seconds, "cost": cost}
