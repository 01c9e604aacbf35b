"""Events for keyed live subscribers, half of whom are in another process."""

import asyncio
import os
import statistics
import subprocess
import sys
import time

import uvloop

from benchmarks.measure import Stopwatch, check, percentiles
from benchmarks.workloads.durable import Tally
from benchmarks.workloads.processes import on_postgres, on_sqlite
from regrow import Actor, Runtime, Topic

EVENTS = 500
FEW = 100
PAUSE = 0.004  # between events, so that each is timed alone

sent_at = Topic[float]("sent_at")


class Waits(list):
    """From just before each publish to its handler. Both processes share the monotonic clock."""


class Subscriber(Actor):
    async def on_start(self) -> None:
        self.ctx.subscribe(sent_at, Subscriber.hear, key=self.ctx.key)

    async def hear(self, sent: float) -> None:
        self.ctx.resource(Waits).append(time.monotonic() - sent)


def worker(store, waits):
    return Runtime(store=store, entities=[Tally], resources={Waits: waits})


async def subscribe(runtime, keys):
    for key in keys:
        await runtime.spawn(Subscriber, str(key))


async def heard(waits, count):
    while len(waits) < count:
        await asyncio.sleep(0.01)
    check(len(waits), count)
    return waits


async def _measure(store, n):
    """Every event's wait, and the median of the CPU that one takes in the publisher's process."""
    waits, costs = Waits(), []
    async with worker(store, waits) as runtime:
        command = [sys.executable, "-m", __name__, store, str(n)]
        other = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
        await subscribe(runtime, range(0, n, 2))
        await other.stdout.readline()
        for number in range(EVENTS):
            began = time.process_time()
            await runtime.topic(sent_at).publish(time.monotonic(), key=str(number * 7919 % n))
            await asyncio.sleep(PAUSE)
            costs.append(time.process_time() - began)
        theirs = list(map(float, (await other.stdout.readline()).split()))
        await other.wait()
        check(len(theirs), EVENTS // 2)
        return await heard(waits, EVENTS // 2) + theirs, statistics.median(costs)


async def subscribers_on(store, n):
    watch = Stopwatch()
    _, among_few = await _measure(store, FEW)
    waits, among_many = await _measure(store, n)
    return {"seconds": watch.seconds(), **percentiles(waits), "cost": among_many / among_few}


subscribers, subscribers_postgres = on_sqlite(subscribers_on), on_postgres(subscribers_on)


async def _serve(store, n):
    waits = Waits()
    async with worker(store, waits) as runtime:
        await subscribe(runtime, range(1, n, 2))
        print(os.getpid(), flush=True)
        print(*await heard(waits, EVENTS // 2), flush=True)


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1], int(sys.argv[2])))
