"""Random workflow bodies, with an operator who interferes. Promises 3, 4 and 5.

A body is a program of nested lists, which `Interpreter` carries out. `Outside` stands for the world
beyond the processes: it sees each attempt of each step, and survives every crash.
"""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from regrow import (
    Backoff,
    Budget,
    Conflict,
    DurableActor,
    Flow,
    Graph,
    NotFound,
    Rejected,
    Retry,
    RunCancelled,
    RunFailed,
    Runtime,
    Signal,
    StepFailed,
    context,
    step,
    workflow,
)
from tests.simulation.harness import (
    UNSURE,
    a_while,
    audit,
    chance,
    dawdle,
    insist,
    no_internal_errors,
    serve,
    some_scheduling,
    within,
)

DEADLINE = 2_000
news = Signal[int]("news")


class Outside:
    def __init__(self):
        self.tokens = itertools.count(1)
        self.key_of = {}  # by token
        self.latest = {}  # the token of each key's latest attempt
        self.settled = set()  # keys whose result a later step has been given
        self.keys = defaultdict(set)  # by label
        self.failed_once = set()
        self.undone = defaultdict(dict)  # for each run, its undos in the order they first ran
        self.wrongs = []

    def attempt(self, label, after):
        key = context().key
        if key in self.settled:
            self.wrongs.append(f"{label} ran again, after its result had been used")
        if after:
            if self.latest[self.key_of[after]] != after:
                self.wrongs.append(f"{label} was given a result that is not the last")
            self.settled.add(self.key_of[after])
        token = self.latest[key] = next(self.tokens)
        self.key_of[token] = key
        self.keys[label].add(key)
        return token


@step(retry=Retry(3, Backoff(0.1, 1)), budget=Budget(time=10), needs={"slot": 1})
async def act(label: str, after: int, manner: str = "well") -> int:
    outside = context().resource(Outside)
    token = outside.attempt(label, after)
    await dawdle()
    if manner == "flaky" and label not in outside.failed_once:
        outside.failed_once.add(label)
        raise OSError("try again")
    if manner == "hang":
        await asyncio.Event().wait()
    if manner in ("reject", "break"):
        raise Rejected(label) if manner == "reject" else OSError(label)
    return token


@step
def compute(label: str) -> int:
    return context().resource(Outside).attempt(label, 0)


@step
async def unact(run: str, depth: int, label: str) -> None:
    context().resource(Outside).undone[run][depth] = label
    await dawdle()


class Held(msgspec.Struct):
    taken: list[str] = []
    returned: list[str] = []


class Stock(DurableActor[Held], idle=1):
    async def take(self, label: str) -> None:
        self.state.taken.append(label)

    async def give_back(self, label: str) -> None:
        self.state.returned.append(label)

    async def read(self) -> Held:
        return self.state


diamond = Graph[str]("diamond")
_top = diamond.add("top", compute, diamond.input)
_sides = [diamond.add(side, act, diamond.input, _top) for side in ("left", "right")]
diamond.add("bottom", act, diamond.input, _sides[0], after=_sides)


class Interpreter:
    def __init__(self, flow):
        self.flow = flow
        self.last = 0
        self.depth = 0
        self.tokens, self.heard = [], []

    async def run(self, node):
        flow = self.flow
        match node:
            case ["act", label, manner]:
                self.last = await act(label, self.last, manner)
                self.tokens.append(self.last)
                flow.undo(partial(unact, flow.id, self.depth, label))
                self.depth += 1
            case ["twins", label]:
                self.tokens += [await compute(label), await compute(label)]
            case ["take", label]:
                stock = flow.entity(Stock, "stock")
                await stock.ask(Stock.take, label)
                flow.undo(partial(stock.ask, Stock.give_back, label))
            case ["tell", label]:
                flow.entity(Stock, "told").tell(Stock.take, label)
            case ["sleep", seconds]:
                await flow.sleep(seconds)
            case ["hear"]:
                self.heard.append(await flow.wait(news))
            case ["values", label]:
                await compute(f"{label} {await flow.uuid()} {await flow.now()}")
            case ["graph", label]:
                self.tokens += (await diamond(label)).values()
            case ["child", body]:
                self.tokens += (await interpret([body]))[0]
            case ["catch", body]:
                with suppress(StepFailed, Rejected):
                    await self.run(body)
            case ["in turn", *parts]:
                for part in parts:
                    await self.run(part)
            case ["gather", *parts]:
                await asyncio.gather(*map(self.run, parts))
            case ["map", *parts]:
                await flow.map(self.run, parts, limit=2)
            case ["group", *parts]:
                async with asyncio.TaskGroup() as group:
                    for part in parts:
                        group.create_task(self.run(part))
            case ["race", *parts]:
                await flow.race(*map(self.run, parts))
            case ["for ever"]:
                await flow.wait(Signal[int]("silence"))
            case _:
                raise AssertionError(node)


@workflow(deadline=DEADLINE)
async def interpret(flow: Flow, generations: list[Any]) -> tuple[list[int], list[int]]:
    interpreter = Interpreter(flow)
    await interpreter.run(generations[0])
    if generations[1:]:
        flow.continue_as_new(generations[1:])
    return interpreter.tokens, interpreter.heard


class Case:
    """One run: its random program, what an operator does to it, and what must come of both."""

    def __init__(self, id):
        self.id = id
        self.numbers = itertools.count()
        self.doomed = False
        self.signals = 0
        self.expected = {}  # how many calls a run that completes has made, by label
        self.undoable, self.takes, self.tells = [], [], []
        self.program = [self.grow(2, own=False)] if chance(0.1) else []
        self.program.append(["in turn", *(self.grow(2) for _ in range(random.randint(1, 3)))])
        if chance(0.25):
            self.doomed = True
            self.program[-1].append(random.choice((self.failure(), self.failure(), ["for ever"])))
        self.started = self.cancelled = self.paused = False
        self.sent = []
        self.seen = set()

    def label(self):
        return f"{self.id}.{next(self.numbers)}"

    def failure(self):
        return ["act", self.label(), random.choice(("reject", "break", "hang"))]

    def grow(self, depth, own=True):
        """`own` is whether its undo actions and signals are those of the run's last generation."""
        label, roll = self.label(), random.random()
        if depth and roll < 0.3:
            parts = [self.grow(depth - 1, own) for _ in range(2)]
            if own and chance(0.1):
                self.doomed = True
                parts.insert(random.randrange(3), self.failure())
            return [random.choice(("in turn", "gather", "map", "group")), *parts]
        if depth and roll < 0.38:
            return ["child", self.grow(depth - 1, own=False)]
        match random.choice(["act"] * 4 + ["twins", "take", "tell", "sleep", "hear", "rare"]):
            case "twins":
                self.expected[label] = 2
                return ["twins", label]
            case "take" if own:
                self.takes.append(label)
                return ["take", label]
            case "tell":
                self.tells.append(label)
                return ["tell", label]
            case "sleep":
                return ["sleep", a_while() * 10]
            case "hear" if own:
                self.signals += 1
                return ["hear"]
            case "rare":
                return self.rarity(label, own)
        self.expected[label] = 1
        manner = random.choice(("well", "well", "flaky"))
        if own and manner == "well":
            self.undoable.append(label)
        return ["act", label, manner]

    def rarity(self, label, own):
        match random.choice(("values", "graph", "catch", "race")):
            case "graph":
                self.expected[label] = 4
                return ["graph", label]
            case "catch":
                return ["catch", self.failure()]
            case "race":
                self.undoable += [label] if own else []
                return ["race", ["act", label, "well"], ["sleep", a_while()]]
        return ["values", label]

    def script(self):
        orders = [partial(self.signal, number) for number in range(self.signals)]
        if chance(0.2):
            orders.insert(random.randint(0, len(orders)), self.pause)
        if chance(0.2):
            orders.insert(random.randint(0, len(orders)), self.cancel)
        return [self.start, *orders]

    async def start(self, runtime):
        """Each request is repeated until it is confirmed, and then never again."""
        if not self.started:
            await insist(partial(runtime.run(interpret, self.id).start, self.program))
            self.started = True

    async def signal(self, number, runtime):
        await self.start(runtime)
        run = runtime.run(interpret, self.id)
        with suppress(Conflict):
            for each in range(len(self.sent), number + 1):
                await insist(partial(run.signal, news, each, key=str(each)))
                self.sent.append(each)

    async def pause(self, runtime):
        await self.start(runtime)
        self.paused = True
        with suppress(Conflict, *UNSURE):
            await runtime.run(interpret, self.id).pause()
            await dawdle()
            await self.resume(runtime)

    async def resume(self, runtime):
        if self.paused:
            with suppress(Conflict):
                await insist(runtime.run(interpret, self.id).resume)
            self.paused = False

    async def cancel(self, runtime):
        await self.start(runtime)
        self.cancelled = True
        with suppress(*UNSURE):
            await runtime.run(interpret, self.id).cancel()

    async def catch_up(self, runtime):
        """Make the requests that a crash cut off."""
        await self.signal(self.signals - 1, runtime)
        await self.resume(runtime)

    async def outcome(self, runtime):
        try:
            result = await insist(runtime.run(interpret, self.id).result)
        except (Rejected, RunFailed, RunCancelled) as error:
            self.seen.add(type(error).__name__)
            return None
        self.seen.add(repr(result))
        return result

    def check(self, status, result, outside, stock, told):
        allowed = {"failed" if self.doomed else "completed", *["cancelled"] * self.cancelled}
        assert status in allowed, f"run {self.id} is {status}: {self.seen} {self.program}"
        assert len(self.seen) == 1, f"run {self.id} had several outcomes: {self.seen}"
        undone = outside.undone[self.id]
        taken = [label for label in self.takes if label in stock.taken]
        returned = [label for label in self.takes if label in stock.returned]
        if status != "completed":
            assert list(undone) == list(range(len(undone)))[::-1], f"undone as {undone}"
            acted = {label for label in self.undoable if outside.keys[label]}
            assert acted <= set(undone.values()), f"undid only {undone} of {self.program}"
            assert taken == returned, f"took {taken}, and gave back {returned}"
            return
        tokens, heard = result
        assert not undone and not returned and taken == self.takes
        assert set(self.tells) <= set(told.taken), "a body's tell is lost"
        assert heard == list(range(self.signals)), f"heard {heard}"
        assert len(set(tokens)) == len(tokens), "two calls share a result"
        assert all(outside.latest[outside.key_of[token]] == token for token in tokens)
        for label, calls in self.expected.items():
            assert len(outside.keys[label]) == calls, f"{label} ran under {outside.keys[label]}"


async def runs():
    outside = Outside()
    cases = [Case(f"r{number}") for number in range(random.randint(1, 2))]
    make_runtime = partial(
        Runtime,
        store="runs.db",
        workflows=[interpret, diamond],
        entities=[Stock],
        resources={Outside: outside},
        capacity={"slot": random.choice((1, 2, 100))},
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )

    async def finish(runtime):
        with suppress(TimeoutError, NotFound):
            async with asyncio.timeout(random.choice((0, 1, 10))):
                await random.choice(cases).outcome(runtime)

    with no_internal_errors():
        await serve(make_runtime, [case.script() for case in cases], finish)
        async with audit(make_runtime, Stock) as runtime, within(DEADLINE + 1_000):
            for case in cases:
                await case.catch_up(runtime)
            results = [await case.outcome(runtime) for case in cases]
            await asyncio.sleep(100)
            statuses = {run.id: run.status for run in await runtime.runs()}
            stock, told = [
                await insist(partial(runtime.entity(Stock, key).ask, Stock.read))
                for key in ("stock", "told")
            ]

    assert not outside.wrongs, outside.wrongs
    assert set(statuses.values()) <= {"completed", "failed", "cancelled"}, statuses
    for labels in (stock.taken, stock.returned, told.taken):
        assert max(Counter(labels).values(), default=1) == 1, f"twice: {labels}"
    for case, result in zip(cases, results, strict=True):
        case.check(statuses[case.id], result, outside, stock, told)
