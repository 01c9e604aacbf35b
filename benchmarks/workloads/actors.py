"""Plain actors."""

import asyncio
import logging
import statistics
from time import perf_counter

from benchmarks.measure import RING, Stopwatch, check, percentiles, resident
from regrow import Actor, ActorCrashed, Mailbox, Runtime, Scheduling

BURST = 100  # messages for each ask from outside, so that none comes near a time limit


class Counter(Actor, mailbox=Mailbox(capacity=None)):  # unbounded, like those of the peers
    def __init__(self):
        self.seen = 0

    async def add(self, amount):
        self.seen += amount
        return self.seen

    async def add_later(self, amount):
        await asyncio.sleep(0)
        self.seen += amount
        return self.seen

    async def crash(self):
        raise ValueError("on purpose")

    async def attempt(self):
        return self.ctx.attempt


class Asker(Actor):
    async def add_to(self, other, times):
        for _ in range(times):
            total = await other.ask(Counter.add, 1)
        return total


class Node(Actor):
    def __init__(self):
        self.seen = 0

    async def link(self, following, done):
        self.next, self.done = following, done

    async def hop(self, left):
        self.seen += 1
        if left > 1:
            self.next.tell(Node.hop, left - 1)
        else:
            self.done.set()

    async def total(self):
        return self.seen


class Spinner(Actor):
    """Always has mail."""

    async def on_start(self):
        self.me, self.seen = self.ctx.me, 0
        self.me.tell(Spinner.spin)

    async def spin(self):
        self.seen += 1
        if self.me is not None:
            self.me.tell(Spinner.spin)

    async def finish(self):
        self.me = None
        return self.seen


async def saturate(runtime):
    """Start ten actors that never rest. Await the result's call to end them."""
    spinners = [await runtime.spawn(Spinner) for _ in range(10)]

    async def finish():
        turns = [await spinner.ask(Spinner.finish) for spinner in spinners]
        check(min(turns) > 0.9 * statistics.mean(turns) > 0, True)  # all had their share

    return finish


async def count(n):
    async with Runtime() as runtime:
        actor, watch = await runtime.spawn(Counter), Stopwatch()
        for _ in range(n):
            actor.tell(Counter.add, 1)
        check(await actor.ask(Counter.add, 0), n)
        return watch.rate(n)


async def ask(n):
    async with Runtime() as runtime:
        actor, watch = await runtime.spawn(Counter), Stopwatch()
        for _ in range(n):
            total = await actor.ask(Counter.add, 1)
        check(total, n)
        return watch.rate(n)


async def awaiting(n):
    """Messages whose handler awaits once."""
    async with Runtime() as runtime:
        actor, watch = await runtime.spawn(Counter), Stopwatch()
        for _ in range(n // BURST):
            for _ in range(BURST - 1):
                actor.tell(Counter.add_later, 1)
            total = await actor.ask(Counter.add_later, 1)
        check(total, n)
        return watch.rate(n)


async def actor_ask(n, **scheduling):
    """One actor asks another."""
    async with Runtime(scheduling=Scheduling(**scheduling)) as runtime:
        asker, other = await runtime.spawn(Asker), await runtime.spawn(Counter)
        watch = Stopwatch()
        for _ in range(n // BURST):
            total = await asker.ask(Asker.add_to, other, BURST)
        check(total, n)
        return watch.rate(n)


async def actor_ask_eager(n):
    """A commit that lacks `eager` runs without it."""
    return await actor_ask(n, **{"eager": True} if hasattr(Scheduling(), "eager") else {})


async def ring(n, size=RING):
    async with Runtime() as runtime:
        nodes, done = [await runtime.spawn(Node) for _ in range(size)], asyncio.Event()
        for i, node in enumerate(nodes):
            await node.ask(Node.link, nodes[(i + 1) % size], done)
        watch = Stopwatch()
        nodes[0].tell(Node.hop, n)
        await done.wait()
        result = watch.rate(n)
        check(sum([await node.ask(Node.total) for node in nodes]), n)
        return result


async def pingpong(n):
    return await ring(n, 2)


async def spawn(n):
    async with Runtime() as runtime:
        before, watch = resident(), Stopwatch()
        actors = [await runtime.spawn(Counter) for _ in range(n)]
        result = watch.rate(n)
        check(sum([await actor.ask(Counter.add, 1) for actor in actors]), n)
        return result | {"bytes_each": (resident() - before) / n}  # after each has had a message


async def ask_under_load(n):
    """The latency of asks while ten other actors saturate the runtime."""
    async with Runtime() as runtime:
        actor, finish, waits = await runtime.spawn(Counter), await saturate(runtime), []
        watch = Stopwatch()
        for i in range(n):
            began = perf_counter()
            check(await actor.ask(Counter.add, 1), i + 1)
            waits.append(perf_counter() - began)
        result = {"seconds": watch.seconds(), **percentiles(waits)}
        await finish()
        return result


async def host_ticker(n):
    """How late the host's own 1 ms sleep is while ten actors saturate the runtime."""
    async with Runtime() as runtime:
        finish, lateness, watch = await saturate(runtime), [], Stopwatch()
        for _ in range(n):
            began = perf_counter()
            await asyncio.sleep(0.001)
            lateness.append(max(0.0, perf_counter() - began - 0.001))
        result = {"seconds": watch.seconds(), **percentiles(lateness)}
        await finish()
        return result


async def restarts(n):
    logging.getLogger("regrow").addHandler(logging.NullHandler())
    async with Runtime() as runtime:
        actor, watch, crashes = await runtime.spawn(Counter), Stopwatch(), 0
        for _ in range(n):
            try:
                await actor.ask(Counter.crash)
            except ActorCrashed:
                crashes += 1
        check((crashes, await actor.ask(Counter.attempt)), (n, n + 1))
        return watch.rate(n)


async def churn(n):
    """Short-lived actors: memory after all of them, less that after the first tenth."""
    async with Runtime() as runtime:
        watch = Stopwatch()
        for i in range(n):
            if i == n // 10:
                early = resident()
            actor = await runtime.spawn(Counter)
            check(await actor.ask(Counter.add, 1), 1)
            await actor.stop()
        check(runtime.actors(), [])
        return watch.rate(n) | {"grown_mb": (resident() - early) / 1e6}
