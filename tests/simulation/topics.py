"""Events from four kinds of publisher, with stored and live subscriptions. Promises 1, 3 and 5."""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

import msgspec

from regrow import (
    Actor,
    Child,
    DurableActor,
    Event,
    EventSourcedActor,
    Flow,
    Rejected,
    Runtime,
    Subscription,
    Supervisor,
    Topic,
    context,
    workflow,
)
from tests.simulation.harness import (
    RETRY,
    UNSURE,
    audit,
    chance,
    dawdle,
    insist,
    no_internal_errors,
    serve,
    some_scheduling,
)

READERS = ("first", "second")


class Note(msgspec.Struct):
    text: str
    manner: str


notes = Topic[Note]("notes")


class Texts(msgspec.Struct):
    texts: list[str] = []


class Desk(DurableActor[Texts], idle=1):
    async def keep(self, text: str) -> None:
        self.state.texts.append(text)

    async def announce(self, note: Note, regret: bool) -> None:
        self.state.texts.append(note.text)
        await self.ctx.topic(notes).publish(note)
        if regret:
            raise Rejected(note.text)

    async def read(self) -> list[str]:
        return self.state.texts


class Diary(EventSourcedActor[Texts, Note], topic=notes, snapshot_every=2, idle=1):
    @staticmethod
    def apply(state: Texts, event: Note) -> Texts:
        return Texts([*state.texts, event.text])

    async def announce(self, note: Note, regret: bool) -> None:
        self.emit(note)
        if regret:
            raise Rejected(note.text)

    async def read(self) -> list[str]:
        return self.state.texts


@workflow
async def herald(flow: Flow, note: Note) -> None:
    await flow.topic(notes).publish(note)
    await flow.sleep(1)


class Seen(defaultdict):
    """The ids under which the outside world was shown each note, by reader."""


async def take(name, event: Event[Note]) -> None:
    ctx, note = context(), event.payload
    ids = ctx.resource(Seen)[name, note.text]
    ids.append(event.id)
    ctx.entity(Desk, name).tell(Desk.keep, note.text)
    if chance(0.3):
        await dawdle()
    if note.manner == "poison" or (note.manner == "flaky" and len(ids) == 1):
        raise OSError(note.text)


async def first(event: Event[Note]) -> None:
    await take("first", event)


async def second(event: Event[Note]) -> None:
    await take("second", event)


class Heard(list):
    """For each instance of a live subscriber: its key, and the notes that it was told."""


class Ear(Actor):
    def __init__(self, key):
        self.key, self.texts = key, []

    async def on_start(self) -> None:
        self.ctx.resource(Heard).append((self.key, self.texts))
        self.ctx.subscribe(notes, Ear.hear, key=self.key)

    async def hear(self, note: Note) -> None:
        self.texts.append(note.text)


def check_live(heard, events, runtimes):
    """Each heard a stretch of its events in order and once, less only its dead letters.

    A new instance gets the mail of the old one, and so can have a gap where it was down.
    """
    letters = [each for runtime in runtimes for each in runtime.dead_letters()]
    for key, texts in heard:
        its_own = [event.payload.text for event in events if key in (None, event.key)]
        missed = {each.args[0].text for each in letters if each.path == f"/{key or 'all'}"}
        if texts:
            stretch = its_own[its_own.index(texts[0]) : its_own.index(texts[-1]) + 1]
            expected = [text for text in stretch if text in texts or text not in missed]
            assert texts == expected, f"{key} heard {texts} of {its_own}, and missed {missed}"


class Publication:
    def __init__(self, text):
        self.note = Note(text, random.choice(["well"] * 6 + ["flaky", "poison"]))
        self.by = random.choice(("host", "host", Desk, Diary, herald))
        self.regret = self.by in (Desk, Diary) and chance(0.2)
        self.confirmed = False

    async def __call__(self, runtime):
        with suppress(Rejected, *UNSURE):
            if self.by == "host":
                await runtime.topic(notes).publish(self.note, key=random.choice(("own", "other")))
            elif self.by is herald:
                await runtime.run(herald, self.note.text).start(self.note)
            else:
                await runtime.entity(self.by, "own").ask(self.by.announce, self.note, self.regret)
            self.confirmed = True


async def topics():
    numbers, seen, heard = itertools.count(), Seen(list), Heard()
    clients = [
        [Publication(f"n{next(numbers)}") for _ in range(random.randint(1, 5))]
        for _ in range(random.randint(1, 2))
    ]
    new_runtime = partial(
        Runtime,
        Subscription("first", notes, first, retry=RETRY),
        Supervisor("tree", Subscription("second", notes, second, retry=RETRY)),
        Child("all", partial(Ear, None)),
        Child("own", partial(Ear, "own")),
        store="notes.db",
        entities=[Desk, Diary],
        workflows=[herald],
        resources={Seen: seen, Heard: heard},
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )
    runtimes = []

    def make_runtime(**options):
        runtimes.append(new_runtime(**options))
        return runtimes[-1]

    with no_internal_errors():
        await serve(make_runtime, clients, lambda runtime: dawdle())
        async with audit(make_runtime, Desk) as runtime:
            await asyncio.sleep(1_000)
            events = await runtime.topic(notes).read()
            kept = {
                (kind, key): await insist(partial(runtime.entity(kind, key).ask, kind.read))
                for kind, key in [(Desk, "own"), (Diary, "own"), *((Desk, n) for n in READERS)]
            }
            letters = await runtime.stored_dead_letters()

    log = [event.payload.text for event in events]
    assert len(set(log)) == len(log), f"published twice: {log}"
    check_live(heard, events, runtimes)
    for client in clients:
        for each in client:
            text = each.note.text
            assert text in log or not each.confirmed, f"{text} was confirmed, and is lost"
            assert text not in log or not each.regret, f"{text} was not rolled back"
            if each.by in (Desk, Diary):
                assert (text in log) == (text in kept[each.by, "own"]), f"{text} is half committed"
        ours = [each.note.text for each in client if each.confirmed and each.by is not herald]
        assert ours == sorted(ours, key=log.index), f"out of order: {log}"
    sound = [event.payload.text for event in events if event.payload.manner != "poison"]
    for name in READERS:
        buried = [each.kwargs["payload"]["text"] for each in letters if each.path.endswith(name)]
        assert Counter(buried) == Counter(log) - Counter(sound), f"{name} buried {letters}"
        assert kept[Desk, name] == sound, f"{name} passed on {kept[Desk, name]} of {sound}"
        for event in events:
            assert set(seen[name, event.payload.text]) == {event.id}
    assert {text for _, text in seen} <= set(log), "an event was seen, and never committed"
