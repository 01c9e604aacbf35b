"""Three real workers under `kill -9`, judged by a record outside the store."""

import asyncio
import random
import sys
from collections import Counter
from pathlib import Path

import pytest

from regrow import Runtime
from regrow.runtime.inspection.limits import read_limits
from regrow.workflows.admission.messages import SHARD
from tests.cluster.ledger import Ledger
from tests.internals import writer_of
from tests.limits.worker import CALLS, RUNS, TENANT, job
from tests.waiting import until

KILLS = 5


async def start_worker(location, folder):
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.limits.worker", location, folder),
        stdout=asyncio.subprocess.PIPE,
        cwd=Path(__file__).parents[2],
    )
    await worker.stdout.readline()
    return worker


def most_at_once(ledger):
    """By limit or tenant. A kill is noted just before it is sent, and ends the victim's work."""
    running, dead, most = {}, set(), Counter()
    for pid, what, token, *details in ledger.notes("work", "kill"):
        if what == "kill":
            dead.add(token)
        elif what == "begins":
            running[token] = pid, details[0]
        else:
            del running[token]
        most |= Counter(
            name for pid, names in running.values() if pid not in dead for name in names
        )
    return most


def most_runs_at_once(ledger):
    running, most = set(), 0
    for _, what, id in ledger.notes("run"):
        (running.add if what == "begins" else running.discard)(id)
        most = max(most, len(running))
    return most


@pytest.mark.slow
@pytest.mark.timeout(120)
async def test_no_limit_is_passed_and_no_permit_leaks_while_workers_are_killed(location, tmp_path):
    ledger, rng, runs = Ledger(tmp_path), random.Random(0), []
    workers = [await start_worker(location, tmp_path) for _ in range(3)]
    try:
        async with Runtime(store=location) as client:
            store = writer_of(client).store
            for kill in range(KILLS):
                tenants = [f"tenant {rng.randrange(3)}" for _ in range(15)]
                starts = (client.run(job, group=tenant).start(tenant) for tenant in tenants)
                runs += await asyncio.gather(*starts)
                await runs[-15].result()
                allocating = [each.pid for each in await store.members() if SHARD in each.shards]
                # Every other victim is the one that has the allocator.
                victim = min(workers, key=lambda one: (one.pid in allocating) == kill % 2)
                ledger.note("kill", "kill", victim.pid)
                victim.kill()
                await victim.wait()
                workers.remove(victim)
                workers.append(await start_worker(location, tmp_path))
            for run in runs:
                await run.result()
            ledger.open("rest")

            async def all_are_back():
                return not any(limit.groups for limit in await read_limits(store, 0))

            await until(all_are_back, every=0.05)
    finally:
        for worker in workers:
            worker.kill()
            await worker.wait()

    most = most_at_once(ledger)
    assert most.pop("calls") == CALLS.concurrency
    assert max(most.values()) == TENANT.concurrency
    assert most_runs_at_once(ledger) <= RUNS.concurrency
    count, period = CALLS.rate
    starts = sorted(note[-1] for note in ledger.notes("work") if note[1] == "begins")
    # A process may lose the processor between its start and its note of it.
    assert min(b - a for a, b in zip(starts, starts[count:], strict=False)) > period * 0.9
