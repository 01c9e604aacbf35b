"""Pykka: one thread for each actor. Plain tell and ask, which are faster than its proxies."""

import threading

import pykka

from benchmarks.measure import RING, Stopwatch, check, resident


class Counter(pykka.ThreadingActor):
    use_daemon_thread = True
    seen = 0

    def on_receive(self, amount):
        self.seen += amount
        return self.seen


class Node(pykka.ThreadingActor):
    use_daemon_thread = True
    seen = 0

    def on_receive(self, message):
        if type(message) is int:
            self.seen += 1
            if message > 1:
                self.next.tell(message - 1)
            else:
                self.done.set()
        elif message == "seen":
            return self.seen
        else:
            self.next, self.done = message


def count(n):
    actor, watch = Counter.start(), Stopwatch()
    for _ in range(n):
        actor.tell(1)
    check(actor.ask(0), n)
    return watch.rate(n)


def ask(n):
    actor, watch = Counter.start(), Stopwatch()
    for _ in range(n):
        total = actor.ask(1)
    check(total, n)
    return watch.rate(n)


def ring(n, size=RING):
    nodes, done = [Node.start() for _ in range(size)], threading.Event()
    for i, node in enumerate(nodes):
        node.ask((nodes[(i + 1) % size], done))
    watch = Stopwatch()
    nodes[0].tell(n)
    done.wait()
    result = watch.rate(n)
    check(sum(node.ask("seen") for node in nodes), n)
    return result


def pingpong(n):
    return ring(n, 2)


def spawn(n):
    before, watch = resident(), Stopwatch()
    actors = [Counter.start() for _ in range(n)]
    result = watch.rate(n) | {"bytes_each": (resident() - before) / n}
    check(sum(actor.ask(1) for actor in actors), n)
    return result
