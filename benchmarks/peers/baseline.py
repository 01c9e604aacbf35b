"""The baseline: one Task and one unbounded asyncio.Queue for each actor, on uvloop."""

import asyncio

from benchmarks.measure import RING, Stopwatch, check, resident


class Actor:
    def __init__(self):
        self.seen = 0
        self.inbox = asyncio.Queue()
        self.tell = self.inbox.put_nowait
        self.task = asyncio.create_task(self.run())

    async def run(self):
        while True:
            self.receive(await self.inbox.get())


class Counter(Actor):
    def receive(self, message):
        amount, reply = message
        self.seen += amount
        if reply is not None:
            reply.set_result(self.seen)

    def ask(self, amount):
        reply = asyncio.get_running_loop().create_future()
        self.tell((amount, reply))
        return reply


class Node(Actor):
    def receive(self, left):
        self.seen += 1
        if left > 1:
            self.next.tell(left - 1)
        else:
            self.done.set()


async def count(n):
    actor, watch = Counter(), Stopwatch()
    for _ in range(n):
        actor.tell((1, None))
    check(await actor.ask(0), n)
    return watch.rate(n)


async def ask(n):
    actor, watch = Counter(), Stopwatch()
    for _ in range(n):
        total = await actor.ask(1)
    check(total, n)
    return watch.rate(n)


async def ring(n, size=RING):
    nodes, done = [Node() for _ in range(size)], asyncio.Event()
    for i, node in enumerate(nodes):
        node.next, node.done = nodes[(i + 1) % size], done
    await asyncio.sleep(0)
    watch = Stopwatch()
    nodes[0].tell(n)
    await done.wait()
    result = watch.rate(n)
    check(sum(node.seen for node in nodes), n)
    return result


async def pingpong(n):
    return await ring(n, 2)


async def spawn(n):
    before, watch = resident(), Stopwatch()
    actors = [Counter() for _ in range(n)]
    await asyncio.sleep(0)  # every task runs to its first get()
    result = watch.rate(n) | {"bytes_each": (resident() - before) / n}
    check(sum([await reply for reply in [actor.ask(1) for actor in actors]]), n)
    return result
