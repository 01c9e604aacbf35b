"""Workflow bodies written as nested lists, and the steps that they call.

`Outside` stands for the world beyond the processes: it sees each attempt of each step, and survives
every crash.
"""

import asyncio
import itertools
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from regrow import (
    Budget,
    DurableActor,
    Flow,
    Graph,
    Rejected,
    Signal,
    StepFailed,
    context,
    step,
    workflow,
)
from tests.simulation.harness import RETRY, dawdle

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
        self.mended = set()  # runs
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


@step(retry=RETRY, budget=Budget(time=10), needs={"slot": 1})
async def act(label: str, after: int, manner: str = "well") -> int:
    outside = context().resource(Outside)
    token = outside.attempt(label, after)
    await dawdle()
    if manner == "flaky" and label not in outside.failed_once:
        outside.failed_once.add(label)
        raise OSError("try again")
    if manner == "unmended" and label not in outside.mended:
        raise Rejected(label)
    if manner == "hang":
        await asyncio.Event().wait()
    if manner in ("reject", "break"):
        raise Rejected(label) if manner == "reject" else OSError(label)
    return token


@step(retry=RETRY)
def compute(label: str) -> int:
    return context().resource(Outside).attempt(label, 0)


@step(retry=RETRY)
async def unact(run: str, depth: int, label: str) -> None:
    context().resource(Outside).undone[run][depth] = label
    await dawdle()


class Packed(msgspec.Struct):
    boxes: list[int] = []


class Packer(DurableActor[Packed]):
    async def run(self, label: str) -> int:
        while len(self.state.boxes) < 2:
            self.state.boxes.append(len(self.state.boxes))
            self.ctx.entity(Stock, "told").tell(Stock.take, f"{label} box {self.state.boxes[-1]}")
            await self.ctx.save()
            await dawdle()
        return self.ctx.resource(Outside).attempt(label, 0)


pack = step(Packer, retry=RETRY, concurrency=1)
glance = act.using(name="glance", interruptible=True, rate=(1, 0.1))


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
            case ["poll", how]:
                heard, patience = None, 0.05
                while heard is None:
                    patience *= 4
                    if how == "race":
                        heard = await flow.race(flow.wait(news), flow.sleep(patience))
                    else:
                        with suppress(TimeoutError):
                            heard = await flow.wait(news, patience)
                self.heard.append(heard)
            case ["pack", label]:
                self.tokens.append(await pack(label))
            case ["glance", label]:
                self.tokens.append(await glance(label, self.last))
            case ["tidy", label, body]:
                try:
                    await self.run(body)
                finally:
                    await compute(label)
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


async def carry_out(flow: Flow, generations: list[Any]) -> tuple[list[int], list[int]]:
    interpreter = Interpreter(flow)
    await interpreter.run(generations[0])
    if generations[1:]:
        flow.continue_as_new(generations[1:])
    return interpreter.tokens, interpreter.heard


interpret = workflow(carry_out, name="interpret", deadline=DEADLINE)
in_line = workflow(carry_out, name="in_line", deadline=DEADLINE, concurrency=1)
hasty = workflow(carry_out, name="hasty", deadline=1)
