"""A service that puts one text into every kind of value and error."""

import asyncio
import enum
import json
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta

import msgspec

from regrow import (
    Actor,
    Backoff,
    Child,
    DurableActor,
    EncodingError,
    Event,
    EventSourcedActor,
    Flow,
    Graph,
    Machine,
    Question,
    RegrowError,
    Rejected,
    Retry,
    RunStuck,
    Runtime,
    Schedule,
    Signal,
    Stream,
    Subscription,
    Topic,
    Transition,
    context,
    step,
    workflow,
)
from tests.cli.support import regrow
from tests.waiting import until

MARKER = "Zx9" + "personal" + "Qw7"  # in pieces, since a traceback quotes this file
AGES = timedelta(days=3_650)
user = ContextVar("user", default="")


class Said(msgspec.Struct):
    text: str


class Refusal(Rejected):
    pass


def fail(text):
    try:
        raise ExceptionGroup(text, [KeyError(text)])
    except Exception as cause:
        error = ValueError(text)
        error.add_note(text)
        raise error from cause


class Clerk(Actor):
    async def crash(self, text: str) -> None:
        self.last = text
        fail(text)

    async def refuse(self, text: str) -> None:
        raise Refusal(text)


class Diary(DurableActor[str]):
    async def write(self, text: str) -> str:
        self.state = text
        self.ctx.after(AGES, Diary.write, text)
        return text

    async def crash(self, text: str) -> None:
        fail(text)

    async def refuse(self, text: str) -> None:
        raise Refusal(text)


class Mood(enum.Enum):
    QUIET = "quiet"
    LOUD = "loud"


class Speaker(Machine[Mood, Said]):
    initial = Mood.QUIET
    final = (Mood.LOUD,)
    transitions = (Transition(Mood.QUIET, Said, Mood.LOUD),)


sayings = Topic[Said]("sayings")


class Minutes(EventSourcedActor[str, Said], topic=sayings, snapshot_every=1):
    @staticmethod
    def apply(state: str, event: Said) -> str:
        return state + event.text

    async def take(self, text: str) -> None:
        self.emit(Said(text))


async def listen(event: Event[Said]) -> None:
    heard = context().resource(list)
    heard.append(event)
    if len(heard) == 1:
        fail(event.payload.text)


lines = Stream[str]("lines")


@step
async def narrate(text: str) -> None:
    await context().write(lines, text)


@step(cache=AGES)
async def echo(text: str) -> str:
    return text


@step(retry=Retry(attempts=2, backoff=Backoff(0.001)))
async def broken(text: str) -> str:
    fail(text)


@step(retry=Retry(attempts=1))
def broken_in_a_thread(text: str) -> str:
    fail(text)


@step(retry=Retry(attempts=1), isolation="process")
def broken_in_a_process(text: str) -> str:
    fail(text)


early, count = Signal[str]("early"), Signal[int]("count")
heard, unheard = Question[str, str]("heard"), Question[str, str]("unheard")


async def hear(text):
    if text.startswith("no "):
        raise Refusal(text)
    return text


@workflow
async def errand(flow: Flow, how: str, text: str) -> str:
    await echo(text)
    match how:
        case "refused":
            raise Refusal(text)
        case "stuck":
            fail(text)
        case "failed":
            flow.undo(lambda: echo(text))
            await broken(text)
        case "thread":
            await broken_in_a_thread(text)
        case "process":
            await broken_in_a_process(text)
        case "waiting":
            flow.write(lines, text)
            await narrate(text)
            await errand("done", text)
            await flow.entity(Diary, "of a run").ask(Diary.write, text)
            await flow.answer(heard, hear)
            await flow.wait(count)
    return text


plan = Graph[str]("plan")
plan.add("first", echo, plan.input)


def runtime_on(store, encryption):
    return Runtime(
        Child("clerk", Clerk),
        Subscription("listener", sayings, listen, retry=Retry(backoff=Backoff(0.001))),
        store=store,
        workflows=[errand, plan],
        entities=[Diary, Speaker, Minutes],
        schedules=[Schedule("decade", errand, "done", MARKER, every=AGES)],
        resources={list: []},
        carry=[user],
        encryption=encryption,
    )


async def fill(runtime, store, key):
    """Returns what the command line printed, which has every right to the text."""
    user.set(MARKER)
    clerk, diary = runtime.ref(Clerk, "/clerk"), runtime.entity(Diary, "mine")
    clerk.tell(Clerk.refuse, MARKER)
    with suppress(RegrowError):
        await clerk.ask(Clerk.crash, MARKER)
    await diary.once("first").ask(Diary.write, MARKER)
    with suppress(Refusal):
        await diary.once("second").ask(Diary.refuse, MARKER)
    await diary.send(Diary.refuse, MARKER)
    await runtime.entity(Diary, "torn").send(Diary.crash, MARKER)
    await runtime.entity(Speaker, "mine").ask(Speaker.fire, Said(MARKER))
    await runtime.entity(Minutes, "mine").ask(Minutes.take, MARKER)
    await runtime.schedule(Schedule("stored", errand, "done", MARKER, every=AGES))
    await runtime.run(plan, "graph").execute(MARKER)
    for how in ("done", "refused", "stuck", "failed", "thread"):
        with suppress(RegrowError, Refusal):
            await runtime.run(errand, how).execute(how, MARKER)
    waiting = await runtime.run(errand, "waiting").start("waiting", MARKER)
    await waiting.signal(early, MARKER)
    with suppress(Refusal):
        await waiting.ask(heard, f"no {MARKER}", key=MARKER)
    with suppress(EncodingError):
        await waiting.ask(Question[list[str], str]("heard"), [MARKER])
    assert await waiting.ask(heard, MARKER, key="second") == MARKER
    with suppress(RunStuck):  # and the question stays queued
        await runtime.run(errand, "stuck").ask(unheard, MARKER)
    async with Runtime(store=store, encryption=runtime._plan.encryption, carry=[user]) as client:
        assert await client.entity(Diary, "remote").ask(Diary.write, MARKER) == MARKER

    async def settled():
        return "count" in await waiting.explain() and await runtime.stored_dead_letters()

    await until(settled)
    await runtime.topic(sayings).drain()

    def command(*arguments, code=0):
        env = {"REGROW_KEY": key, "REGROW_STORE": str(store)}
        return regrow(*arguments, code=code, env=env).output

    await asyncio.to_thread(command, "signal", "waiting", "count", json.dumps(MARKER), code=1)
    await asyncio.to_thread(command, "tree")
    return {
        name: await asyncio.to_thread(command, name, *more)
        for name, *more in (
            ["audit"],
            ["dead-letters"],
            ["state", "Diary", "mine"],
            ["why", "stuck"],
        )
    }
