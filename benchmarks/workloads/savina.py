"""The programs of Imam and Sarkar, "Savina: an actor benchmark suite" (2014), at its sizes."""

import asyncio
from collections import deque
from functools import partial
from random import Random

from benchmarks.measure import Stopwatch, check
from benchmarks.workloads import actors
from benchmarks.workloads.actors import Counter
from regrow import Actor, Runtime


async def ping_pong(n):
    return await actors.ring(2 * n, 2)


async def counting(n):
    return await actors.count(n)


async def thread_ring(n):
    return await actors.ring(n, 100)


async def fork_join_throughput(n, width=60):
    async with Runtime() as runtime:
        workers, watch = [await runtime.spawn(Counter) for _ in range(width)], Stopwatch()
        for _ in range(n):
            for worker in workers:
                worker.tell(Counter.add, 1)
        check([await worker.ask(Counter.add, 0) for worker in workers], [n] * width)
        return watch.rate(n * width)


class Tally:
    def __init__(self, expected):
        self.left, self.total, self.done = expected, 0, asyncio.Event()

    def add(self, amount):
        self.total += amount
        self.left -= 1
        if not self.left:
            self.done.set()


class OneShot(Actor):
    async def work(self, tally):
        tally.add(1)
        self.ctx.stop()


async def fork_join_create(n):
    async with Runtime() as runtime:
        tally, watch = Tally(n), Stopwatch()
        for _ in range(n):
            await (await runtime.spawn(OneShot)).send(OneShot.work, tally)
        await tally.done.wait()
        check(tally.total, n)
        return watch.rate(n)


class Mall(Actor):
    def __init__(self, meetings):
        self.left, self.waiting = meetings, None

    async def visit(self, visitor, colour):
        if not self.left:
            visitor.tell(Chameneo.fade)
        elif self.waiting is None:
            self.waiting = visitor
        else:
            self.left -= 1
            self.waiting.tell(Chameneo.meet, visitor, colour)
            self.waiting = None


class Chameneo(Actor):
    def __init__(self, mall, colour, tally):
        self.mall, self.colour, self.tally, self.met = mall, colour, tally, 0

    async def on_start(self):
        self.me = self.ctx.me

    async def change(self, colour, meetings=1):
        self.colour = colour
        self.met += meetings
        self.mall.tell(Mall.visit, self.me, colour)

    async def meet(self, other, colour):
        changed = colour if colour == self.colour else 3 - colour - self.colour
        other.tell(Chameneo.change, changed)
        await self.change(changed)

    async def fade(self):
        self.tally.add(self.met)


async def chameneos(n, width=100):
    async with Runtime() as runtime:
        mall, tally = await runtime.spawn(partial(Mall, n)), Tally(width)
        all_ = [await runtime.spawn(partial(Chameneo, mall, i % 3, tally)) for i in range(width)]
        watch = Stopwatch()
        for i, chameneo in enumerate(all_):
            chameneo.tell(Chameneo.change, i % 3, 0)
        await tally.done.wait()
        check(tally.total, 2 * n)
        return watch.rate(n)


class Neighbour(Actor):
    async def begin(self, everyone, pings, tally, seed):
        self.everyone, self.left, self.tally, self.pongs = everyone, pings, tally, -1
        self.me, self.random = self.ctx.me, Random(seed).random

    async def ping(self, sender):
        sender.tell(Neighbour.pong)

    async def pong(self):
        self.pongs += 1
        if self.pongs == self.left:
            self.tally.add(self.pongs)
        else:
            self.everyone[int(self.random() * len(self.everyone))].tell(Neighbour.ping, self.me)


async def big(n, width=120):
    async with Runtime() as runtime:
        everyone, tally = [await runtime.spawn(Neighbour) for _ in range(width)], Tally(width)
        for seed, one in enumerate(everyone):
            await one.ask(Neighbour.begin, everyone, n, tally, seed)
        watch = Stopwatch()
        for one in everyone:
            one.tell(Neighbour.pong)
        await tally.done.wait()
        check(tally.total, n * width)
        return watch.rate(2 * n * width)


class Fibonacci(Actor):
    async def compute(self, n, parent):
        self.parent, self.parts = parent, []
        if n <= 2:
            return self._report(1)
        for smaller in (n - 1, n - 2):
            (await self.ctx.spawn(Fibonacci)).tell(Fibonacci.compute, smaller, self.ctx.me)

    async def part(self, value):
        self.parts.append(value)
        if len(self.parts) == 2:
            self._report(sum(self.parts))

    def _report(self, value):
        if isinstance(self.parent, Tally):
            self.parent.add(value)
        else:
            self.parent.tell(Fibonacci.part, value)
        self.ctx.stop()


async def fibonacci(n):
    """The first Fibonacci number from `n` up: 75,025 is the 25th."""
    index, previous, wanted = 2, 1, 1
    while wanted < n:
        index, previous, wanted = index + 1, wanted, previous + wanted
    async with Runtime() as runtime:
        tally, watch = Tally(1), Stopwatch()
        (await runtime.spawn(Fibonacci)).tell(Fibonacci.compute, index, tally)
        await tally.done.wait()
        check(tally.total, wanted)
        return watch.rate(2 * wanted - 1)


class Buffer(Actor):
    def __init__(self, slots):
        self.slots, self.items, self.producers, self.consumers = slots, deque(), deque(), deque()

    async def put(self, item, producer):
        self.items.append(item)
        self.producers.append(producer)
        self._match()

    async def take(self, consumer):
        self.consumers.append(consumer)
        self._match()

    def _match(self):
        while self.items and self.consumers:
            self.consumers.popleft().tell(Consumer.consume, self.items.popleft())
        if self.producers and len(self.items) < self.slots:
            self.producers.popleft().tell(Producer.produce)


class Producer(Actor):
    def __init__(self, buffer, items):
        self.buffer, self.left = buffer, items

    async def produce(self):
        if self.left:
            self.buffer.tell(Buffer.put, self.left, self.ctx.me)
            self.left -= 1


class Consumer(Actor):
    def __init__(self, buffer, tally):
        self.buffer, self.tally = buffer, tally

    async def on_start(self):
        self.buffer.tell(Buffer.take, self.ctx.me)

    async def consume(self, item):
        self.tally.add(item)
        self.buffer.tell(Buffer.take, self.ctx.me)


async def bounded_buffer(n, width=40):
    async with Runtime() as runtime:
        buffer, tally = await runtime.spawn(partial(Buffer, 50)), Tally(n * width)
        for _ in range(width):
            await runtime.spawn(partial(Consumer, buffer, tally))
        producers = [await runtime.spawn(partial(Producer, buffer, n)) for _ in range(width)]
        watch = Stopwatch()
        for producer in producers:
            producer.tell(Producer.produce)
        await tally.done.wait()
        result = watch.rate(n * width)
        check(tally.total, width * n * (n + 1) // 2)
        while any(actor.queued for actor in runtime.actors()):  # the last requests for more
            await asyncio.sleep(0)
        return result


class Account(Counter):
    async def pay(self, other, amount, tally):
        self.seen -= amount
        await other.ask(Account.add, amount)
        tally.add(1)


async def bank_transactions(n, width=1_000):
    random, expected = Random(0), [0] * width
    async with Runtime() as runtime:
        accounts, tally = [await runtime.spawn(Account) for _ in range(width)], Tally(n)
        watch = Stopwatch()
        for _ in range(n):
            source, target = sorted(random.sample(range(width), 2))  # one way, so no cycles
            amount = random.randrange(1_000)
            expected[source] -= amount
            expected[target] += amount
            accounts[source].tell(Account.pay, accounts[target], amount, tally)
        await tally.done.wait()
        result = watch.rate(n)
        check([await account.ask(Account.add, 0) for account in accounts], expected)
        return result
