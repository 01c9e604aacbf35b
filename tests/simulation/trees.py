"""Random supervision trees under random traffic. Promises 1 and 5."""

import asyncio
import itertools
import math
import random
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

from regrow import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Backoff,
    Budget,
    BudgetExceeded,
    Child,
    Conflict,
    Deadlock,
    Mailbox,
    MailboxFull,
    NotFound,
    Pool,
    Rejected,
    Runtime,
    Service,
    Supervisor,
)
from tests.simulation.harness import (
    a_while,
    as_a_guest,
    chance,
    dawdle,
    no_internal_errors,
    some_scheduling,
    within,
)

DEEDS = {
    "reply": 10,
    "sleep": 5,
    "relay": 5,
    "reject": 1,
    "crash": 2,
    "hang": 0.5,
    "resist": 0.3,
    "spawn": 1,
    "task": 0.5,
    "stop": 0.3,
    "defer": 3,
    "hold": 1,
    "fetch": 1,
}
REFUSALS = (
    ActorCrashed,
    ActorStopped,
    BudgetExceeded,
    Deadlock,
    MailboxFull,
    Rejected,
    TimeoutError,
)
SHUTDOWN = 3


class Book:
    """What became of each message, and which instances are alive."""

    def __init__(self):
        self.opened = asyncio.Event()
        self.refs = []
        self.numbers = itertools.count()
        self.accepted, self.refused, self.answered = set(), set(), set()
        self.handled, self.buried = Counter(), Counter()
        self.order = defaultdict(list)
        self.latest = {}
        self.wrongs = []
        self.results, self.taken = set(), Counter()  # of tasks

    async def post(self, sender):
        ref, number = random.choice(self.refs), next(self.numbers)
        [deed] = random.choices(list(DEEDS), DEEDS.values())
        how = random.choice(("tell", "send", "ask", "ask"))
        due = math.inf
        if chance(0.2):
            limit = random.choice((0.01, 1, 8))
            ref, due = ref.within(limit), asyncio.get_running_loop().time() + limit
        arguments = (random.choice((Worker.work, Worker.urgent)), number, deed, sender, due)
        try:
            if how == "tell":
                ref.tell(*arguments)
            elif how == "send":
                await ref.send(*arguments)
            elif await ref.ask(*arguments) == number:
                self.answered.add(number)
            else:
                self.wrongs.append(f"message {number} got the reply to another")
        except REFUSALS as error:
            if (
                how != "ask"
                or isinstance(error, MailboxFull)
                or ("was withdrawn" in str(error) and type(error) is TimeoutError)
            ):
                self.refused.add(number)
        else:
            self.accepted.add(number)


class Worker(Actor, budget=Budget(time=5)):
    def __init__(self, book):
        self.book = book
        self.busy = False

    async def on_start(self):
        self.book.latest[self.ctx.me.path] = self
        await dawdle()
        if self.book.opened.is_set() and chance(0.1):
            raise OSError("cannot start")
        if chance(0.1):
            self.ctx.every(7, Worker.tick)
        if self.book.refs and chance(0.1):
            self.ctx.watch(random.choice(self.book.refs))
        if chance(0.1):
            self._hold()

    def _hold(self):
        self.ctx.hold(Worker.work)
        self.ctx.after(a_while(), Worker.resume)

    async def resume(self):
        self.ctx.release()

    async def _fetch(self, number):
        await dawdle()
        self.book.results.add(number)
        return self, number

    async def fetched(self, result):
        starter, number = result
        self.check(f"result {number}")
        self.book.taken[number] += 1
        if starter is not self:
            self.book.wrongs.append(f"result {number} went to another instance")

    async def answer(self, reply, number):
        reply.set(number)

    async def on_stop(self, error):
        if chance(0.2):
            await dawdle()

    async def tick(self):
        self.check("a tick")

    def check(self, what):
        path = self.ctx.me.path
        if self.busy or self.book.latest[path] is not self:
            self.book.wrongs.append(f"{path} took {what} while busy, or after it was replaced")

    async def work(self, number, deed, sender, due):
        return await self._handle("work", number, deed, sender, due)

    async def urgent(self, number, deed, sender, due):
        """It passes `work` that is held."""
        return await self._handle("urgent", number, deed, sender, due)

    async def _handle(self, name, number, deed, sender, due):
        self.check(f"message {number}")
        if asyncio.get_running_loop().time() > due + 1e-3 and not self.ctx.key.isdigit():
            self.book.wrongs.append(f"message {number} began after its deadline")
        self.book.handled[number] += 1
        if not self.ctx.key.isdigit():  # a pool hands a failing worker's mail to the others
            self.book.order[sender, self.ctx.me.path, name].append(number)
            if name == "work":  # which never passes older mail
                urgent = self.book.order[sender, self.ctx.me.path, "urgent"]
                urgent.append(max([number, *urgent[-1:]]))
        if deed == "defer":
            reply = self.ctx.reply()
            self.ctx.after(a_while(), Worker.answer, reply, number)
            return reply
        self.busy = True
        try:
            await self._do(deed)
        finally:
            self.busy = False
        return number

    async def _do(self, deed):
        match deed:
            case "sleep":
                await asyncio.sleep(a_while())
            case "relay":
                await self.book.post(self)
            case "reject":
                raise Rejected("no")
            case "crash":
                raise random.choice((ValueError, TimeoutError, asyncio.CancelledError))
            case "hang":
                await asyncio.Event().wait()
            case "resist":
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(10)
                await asyncio.sleep(2)
            case "spawn":
                name = f"spawned{next(self.book.numbers)}"
                self.book.refs.append(await self.ctx.spawn(partial(Worker, self.book), name))
            case "task":
                self.ctx.task(partial(self.book.post, object()))
            case "hold":
                self._hold()
            case "fetch":
                self.ctx.task(partial(self._fetch, next(self.book.numbers)), then=Worker.fetched)
            case "stop":
                self.ctx.stop()


async def flaky_service(book):
    await book.opened.wait()
    await asyncio.sleep(random.choice((1, 20, 1e6)))
    raise OSError("the connection dropped")


def grow(book, parent, depth, paths, supervisors):
    """A random child. The paths of its workers and supervisors are added to the lists."""
    name = f"n{next(book.numbers)}"
    path = f"{parent}/{name}"
    options = {"restart": random.choice(["permanent"] * 4 + ["transient", "temporary"])}
    if chance(0.3):
        options["shutdown"] = random.choice((0, 0.1, 1))
    if options["restart"] != "permanent" and chance(0.3):
        options["significant"] = True
    if depth and chance(0.6):
        supervisors.append(path)
        children = [
            grow(book, path, depth - 1, paths, supervisors) for _ in range(random.randint(1, 3))
        ]
        return Supervisor(
            name,
            *children,
            strategy=random.choice(("one_for_one", "one_for_all", "rest_for_one")),
            max_restarts=random.choice((0, 1, 3, None)),
            backoff=random.choice((None, Backoff(0.05, 1))),
            stop_when=random.choice((None, None, "any", "all")),
            **options,
        )
    if paths and chance(0.1):
        return Service(name, partial(flaky_service, book), **options)
    paths.append(path)
    if chance(0.4):
        overflow = random.choice(("raise", "drop_new", "drop_old"))
        options["mailbox"] = Mailbox(random.randint(1, 3), overflow)
    if chance(0.15):
        route = random.choice(("least_busy", "round_robin", "hash"))
        return Pool(name, partial(Worker, book), size=2, route=route, **options)
    return Child(name, partial(Worker, book), **options)


async def meddle(runtime, book, supervisors):
    for _ in range(random.randrange(4)):
        await asyncio.sleep(a_while())
        with suppress(NotFound, Conflict, ActorStopped, ActorCrashed):
            ref = random.choice(book.refs)
            parent, _, name = ref.path.rpartition("/")
            if chance(0.4) or parent not in supervisors:
                await ref.stop()
            elif chance(0.6):
                await runtime.supervisor(parent or "/").stop(name)
                await dawdle()
                await runtime.supervisor(parent or "/").start(name)
            else:
                name = f"added{next(book.numbers)}"
                await runtime.supervisor(parent or "/").add(Child(name, partial(Worker, book)))
                book.refs.append(runtime.ref(Worker, f"{parent}/{name}"))


async def trees():
    book, paths, supervisors = Book(), [], [""]
    children = [grow(book, "", 2, paths, supervisors) for _ in range(random.randint(1, 3))]
    runtime = Runtime(*children, scheduling=some_scheduling(), shutdown=SHUTDOWN)
    loop = asyncio.get_running_loop()

    async def operator():
        await book.opened.wait()
        await meddle(runtime, book, supervisors)

    async def client(name):
        await book.opened.wait()
        for _ in range(random.randint(3, 12)):
            await dawdle()
            await book.post(name)

    tasks = [asyncio.create_task(each) for each in (operator(), *map(client, "abc"))]
    with no_internal_errors():
        async with within(20_000), as_a_guest(runtime):
            book.refs += [runtime.ref(Worker, path) for path in paths]
            book.opened.set()
            await asyncio.wait(tasks, timeout=random.choice((None, None, 1)))
            closing = loop.time()
        assert loop.time() - closing < SHUTDOWN + 10, "the shutdown overran"
        async with within(100):  # every ask ends
            await asyncio.gather(*tasks)
        await asyncio.sleep(100)

    assert not book.wrongs, book.wrongs
    for each in runtime.dead_letters():
        if each.message == "fetched":
            book.taken[each.args[0][1]] += 1
        elif each.message in ("work", "urgent"):
            book.buried[each.args[0]] += 1
    assert book.taken == Counter(book.results), "a task's result vanished, or came twice"
    fates = book.handled + book.buried + Counter(book.refused)
    assert not [number for number, count in fates.items() if count > 1], "one met two fates"
    assert not book.accepted - set(fates), f"vanished: {book.accepted - set(fates)}"
    assert book.answered <= set(book.handled)
    for route, numbers in book.order.items():
        assert numbers == sorted(numbers), f"out of order on {route}"
