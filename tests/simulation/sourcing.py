"""Event-sourced actors, whose state, events, snapshots and topic must agree. Promises 1 and 3."""

import asyncio
import itertools
import random
from contextlib import suppress
from functools import partial

import msgspec

from regrow import EventSourcedActor, Rejected, Runtime, Topic
from tests.simulation.harness import (
    UNSURE,
    audit,
    chance,
    dawdle,
    insist,
    no_internal_errors,
    serve,
    some_encryption,
    some_scheduling,
)
from tests.simulation.topics import Texts

KEYS = ("a", "b")
DELETED = "deleted"  # a key that is deleted while it is in use


class Line(msgspec.Struct):
    text: str


lines = Topic[Line]("lines")


class Log(EventSourcedActor[Texts, Line], topic=lines, snapshot_every=3, idle=1):
    @staticmethod
    def apply(state: Texts, event: Line) -> Texts:
        state.texts.append(event.text)  # in place, which a rollback must take back
        return state

    async def write(self, texts: list[str], manner: str) -> list[str]:
        for text in texts:
            if manner != "save" or text not in self.state.texts:  # it may be a repeat
                self.emit(Line(text))
            if manner == "save":
                await self.ctx.save()
            if chance(0.15):
                await dawdle()
        if manner in ("reject", "crash"):
            raise Rejected(manner) if manner == "reject" else ValueError(manner)
        return self.state.texts

    async def read(self) -> list[str]:
        return self.state.texts


class LoudLog(Log, name="Log", version=2):
    """A later deploy, which must make no use of the snapshots."""

    @staticmethod
    def apply(state: Texts, event: Line) -> Texts:
        return Texts([*state.texts, event.text.upper()])


class Writing:
    def __init__(self, number):
        self.key = random.choice((*KEYS, *KEYS, DELETED))
        self.texts = [f"w{number}.{part}" for part in range(random.randint(1, 4))]
        self.manner = random.choice(["well"] * 5 + ["save", "reject", "crash"])
        self.confirmed, self.seen = False, []

    async def __call__(self, runtime):
        ref, message = runtime.entity(Log, self.key), (Log.write, self.texts, self.manner)
        with suppress(Rejected, *UNSURE):
            if chance(0.3):
                await ref.send(*message)
            else:
                self.seen = await (ref.once(self.texts[0]) if chance(0.5) else ref).ask(*message)
            self.confirmed = True
            if self.key == DELETED and chance(0.6):
                await runtime.delete(Log, DELETED)

    def check(self, published):
        landed = [text for text in published if text in self.texts]
        if self.manner in ("reject", "crash"):
            assert not landed, f"{landed} were not rolled back"
        elif self.key != DELETED:
            assert published[: len(self.seen)] == self.seen, f"{self.seen} was never committed"
            assert landed == self.texts or not self.confirmed, f"of {self.texts} came {landed}"
        if landed and self.manner == "well":
            start = published.index(landed[0])
            together = landed == published[start : start + len(landed)]
            assert landed == self.texts and together, f"{self.texts} are scattered in {published}"


async def check(runtime, kind, key, writings):
    ask = partial(partial, runtime.entity(kind, key).ask)
    events, state = await insist(ask(kind.history)), await insist(ask(kind.read))
    assert [each.position for each in events] == list(range(1, len(events) + 1)), events
    texts = [each.payload.text.upper() if kind is LoudLog else each.payload.text for each in events]
    assert state == texts, f"the state is {state}, and the events are {texts}"
    position = random.randint(0, len(events))
    assert await insist(ask(kind.state_at, position)) == Texts(texts[:position])
    published = [each for each in await runtime.topic(lines).read() if each.key == key]
    own, copies = ([(each.id, each.payload) for each in some] for some in (events, published))
    assert own == (copies[len(copies) - len(own) :] if key == DELETED else copies), (own, copies)
    for each in writings:
        if each.key == key:
            each.check([event.payload.text for event in published])


async def sourcing():
    numbers = itertools.count()
    clients = [
        [Writing(next(numbers)) for _ in range(random.randint(2, 7))]
        for _ in range(random.randint(1, 3))
    ]
    make_runtime = partial(
        Runtime,
        store="logs.db",
        entities=[Log],
        max_entities=random.choice((1, 100)),
        encryption=some_encryption(),
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )
    with no_internal_errors():
        await serve(make_runtime, clients, lambda runtime: dawdle())
        for kind in (Log, LoudLog) if chance(0.3) else (Log,):
            async with audit(partial(make_runtime, entities=[kind]), kind) as runtime:
                await asyncio.sleep(200)
                for key in (*KEYS, DELETED):
                    await check(runtime, kind, key, itertools.chain(*clients))
