"""An error in users' code, wherever regrow calls it, ends that one piece of work and is seen."""

import asyncio
import contextvars
import enum
from dataclasses import dataclass, field
from typing import Any

import pytest

from regrow import (
    ActorCrashed,
    Backoff,
    DefinitionError,
    DurableActor,
    EncodingError,
    Event,
    EventSourcedActor,
    Flow,
    Machine,
    Pipeline,
    Rejected,
    Retry,
    Runtime,
    Schedule,
    StoreError,
    Subscription,
    Topic,
    Transition,
    workflow,
)
from tests.waiting import simulated


class Unprintable(Exception):
    def __repr__(self):
        raise RuntimeError

    __str__ = __repr__


class UnprintableRefusal(Unprintable, Rejected):
    pass


class Unusual(BaseException):
    pass


any_error = pytest.mark.parametrize(
    "error", [ValueError, Unprintable, SystemExit, asyncio.CancelledError, StopIteration, Unusual]
)
traps = {}
news = Topic[int]("news")


@pytest.fixture(autouse=True)
def no_traps():
    traps.clear()


def spring(place):
    if place in traps:
        raise traps[place]


@dataclass
class Value:
    name: str = ""

    def __post_init__(self):
        spring(self.name)


@dataclass
class Held:
    value: Value | None = None
    count: int = field(default_factory=lambda: spring("default") or 0)


class Box(DurableActor[Held]):
    async def add(self) -> int:
        self.state.count += 1
        return self.state.count

    async def keep(self, value: Value) -> None:
        self.state.value = value

    async def spoil_state(self, error: str) -> None:
        self.state.value, traps["state"] = Value("state"), traps[error]

    async def spoil_reply(self, error: str) -> Value:
        self.state.count += 100
        reply, traps["reply"] = Value("reply"), traps[error]
        return reply

    async def fail(self, error: str) -> None:
        spring(error)


def boxes(*children, entities=(Box,), **options):
    return Runtime(*children, store="a.db", entities=entities, **options)


async def unharmed(rt):
    async with asyncio.timeout(10):
        assert await rt.entity(Box, "a").ask(Box.add) == 1
    assert rt.health().problems == ()


@any_error
@pytest.mark.parametrize("message", [Box.spoil_state, Box.spoil_reply])
@simulated
async def test_a_state_or_reply_that_raises_fails_only_its_message(message, error):
    traps["error"] = error
    async with boxes() as rt:
        with pytest.raises(EncodingError):
            await rt.entity(Box, "a").ask(message, "error")
        await unharmed(rt)


@any_error
@simulated
async def test_an_argument_that_raises_as_it_is_read_makes_a_dead_letter(error):
    async with boxes(entities=()) as client:
        await client.entity(Box, "a").send(Box.keep, Value("argument"))
    traps["argument"] = error
    async with boxes() as rt:
        await unharmed(rt)
        assert [letter.message for letter in await rt.stored_dead_letters()] == ["keep"]


@any_error
@simulated
async def test_a_default_factory_that_raises_fails_the_start_and_the_next_start_works(error):
    async with boxes() as rt:
        traps["default"] = error
        with pytest.raises((ActorCrashed, EncodingError)):
            await rt.entity(Box, "a").ask(Box.add)
        traps.clear()
        await unharmed(rt)


@any_error
@simulated
async def test_a_state_that_cannot_be_rolled_back_parks_only_its_actor(error):
    async with boxes() as rt:
        await rt.entity(Box, "b").ask(Box.keep, Value("kept"))
        traps.update(kept=error, refusal=Rejected)
        with pytest.raises(Rejected):
            await rt.entity(Box, "b").ask(Box.fail, "refusal")
        with pytest.raises(EncodingError, match="rolled back"):
            await rt.entity(Box, "b").ask(Box.add)
        await unharmed(rt)


@any_error
@simulated
async def test_a_migration_that_raises_parks_only_its_actor(error):
    class Newer(Box, name="Box", version=2):
        @classmethod
        def migrate(cls, version: int, old: Any) -> Any:
            raise error

    async with boxes() as rt:
        await rt.entity(Box, "b").ask(Box.add)
    async with boxes(entities=[Newer]) as rt:
        with pytest.raises(EncodingError, match="failed to migrate"):
            await rt.entity(Newer, "b").ask(Box.add)
        assert await rt.entity(Newer, "a").ask(Box.add) == 1


@simulated
async def test_errors_that_cannot_be_printed_end_their_stored_messages_like_any_other():
    traps.update(crash=Unprintable, refusal=UnprintableRefusal)
    async with boxes() as rt:
        await rt.entity(Box, "a").send(Box.fail, "crash")
        await rt.entity(Box, "a").once("key").send(Box.fail, "refusal")
        await unharmed(rt)
        [letter] = await rt.stored_dead_letters()
        assert "Unprintable" in letter.reason


@dataclass(eq=False)
class Total:
    cents: int = 0

    def __eq__(self, other):
        raise ValueError("The truth value of an array is ambiguous.")


class Till(EventSourcedActor[Total, int], snapshot_every=3):
    @staticmethod
    def apply(state: Total, event: int) -> Total:
        spring(event)
        return Total(state.cents + event)

    async def take(self, cents: int, by_hand: int = 0) -> int:
        self.emit(cents)
        self.state.cents += by_hand
        return self.state.cents


@simulated
async def test_an_event_sourced_state_need_not_be_comparable():
    async with boxes(entities=[Till]) as rt:
        await rt.entity(Till, "t").ask(Till.take, 1, by_hand=100)
        assert [await rt.entity(Till, "t").ask(Till.take, 1) for _ in range(4)] == [2, 3, 4, 5]


@any_error
@simulated
async def test_an_apply_that_raises_on_a_stored_event_parks_only_its_actor(error):
    async with boxes(entities=[Till]) as rt:
        for cents in (1, 2):
            await rt.entity(Till, "t").ask(Till.take, cents)
    traps[2] = error
    async with boxes(entities=[Till, Box]) as rt:
        with pytest.raises(EncodingError, match="on event 2"):
            await rt.entity(Till, "t").ask(Till.take, 1)
        await unharmed(rt)


@any_error
@pytest.mark.parametrize("place", ["guard", "action"])
@simulated
async def test_a_guard_or_action_that_raises_fails_only_its_event(place, error):
    Door, Move = enum.Enum("Door", "shut open"), enum.Enum("Move", "push")

    class Gate(Machine[Door, Move]):
        initial, final = Door.shut, [Door.open]
        transitions = (
            Transition(
                *(Door.shut, Move.push, Door.open),
                guard=lambda *_: spring("guard") or True,
                action=lambda *_: spring("action"),
            ),
        )

    async with boxes(entities=[Gate]) as rt:
        traps[place] = error
        with pytest.raises(ActorCrashed):
            await rt.entity(Gate, "g").ask(Gate.fire, Move.push)
        traps.clear()
        assert await rt.entity(Gate, "g").ask(Gate.fire, Move.push) is Door.open


async def subscribed(tried, place="handler", **options):
    """Publish three events, of which the first meets the trap `place`. Gives the dead letters."""

    def meet(here, number):
        if here == place:
            tried.append(number)
            spring(place if number == 0 else None)
        return True

    async def handler(event: Event[int]) -> None:
        meet("handler", event.payload)

    reader = Subscription("s", news, handler, where=lambda n: meet("where", n), **options)
    async with boxes(reader) as rt, asyncio.timeout(600):
        for number in range(3):
            await rt.topic(news).publish(number)
        await rt.topic(news).drain()
        return await rt.stored_dead_letters()


@any_error
@pytest.mark.parametrize("place", ["handler", "where"])
@simulated
async def test_an_event_that_raises_is_tried_again_and_then_set_aside(place, error):
    traps[place], tried = error, []
    [letter] = await subscribed(tried, place, retry=Retry(12, Backoff(0.01, 0.01)))
    assert tried == [0] * 12 + [1, 2] and letter.kwargs["payload"] == 0


@simulated
async def test_a_definition_error_is_retried_neither_by_a_subscription_nor_by_a_pipeline():
    traps["handler"], tried = DefinitionError, []
    assert len(await subscribed(tried)) == 1 and tried == [0, 1, 2]
    pipeline = Pipeline("p", ["handler"]).map(spring)
    async with Runtime() as rt:
        await pipeline.run(rt)
    assert (pipeline.stats()["spring"].failed, pipeline.stats()["spring"].retries) == (1, 0)


@simulated
async def test_a_store_error_that_is_a_handlers_own_uses_its_attempts():
    traps["handler"], tried = StoreError("another store is away"), []
    [letter] = await subscribed(tried)
    assert "another store is away" in letter.reason and tried.count(0) == 3


@simulated
async def test_a_redelivered_event_carries_the_variables_of_its_publisher():
    tenant, seen = contextvars.ContextVar("tenant", default=""), []

    async def handler(event: Event[int]) -> None:
        seen.append(tenant.get())
        raise Rejected

    async with boxes(Subscription("s", news, handler), carry=[tenant]) as rt:
        tenant.set("publisher")
        await rt.topic(news).publish(1)
        await rt.topic(news).drain()
        tenant.set("operator")
        await rt.redeliver(*await rt.stored_dead_letters())
        await asyncio.sleep(1)
    assert seen == ["publisher", "publisher"]


class Undecided:
    def __bool__(self):
        spring("answer")


@any_error
@pytest.mark.parametrize("place", ["work", "answer"])
@simulated
async def test_a_filter_or_its_answer_that_raises_fails_only_its_item(place, error):
    traps[place], passed = error, []

    def keep(number):
        return number % 2 or spring("work") or Undecided()

    pipeline = Pipeline("p", range(20)).filter(keep).map(passed.append)
    async with Runtime() as rt:
        await pipeline.run(rt)
        assert len(rt.dead_letters()) == 10
    assert passed == list(range(1, 20, 2))


@any_error
@simulated
async def test_a_tick_whose_input_raises_is_skipped_and_the_next_one_runs(error):
    @workflow
    async def job(flow: Flow, value: Value) -> None:
        pass

    async with boxes(schedules=[Schedule("s", job, Value("input"), every=10)]) as rt:
        traps["input"] = error
        await asyncio.sleep(15)
        traps.clear()
        await asyncio.sleep(10)
        skipped, ran = await rt.ticks("s")
        assert "cannot be stored" in skipped.skipped and ran.run
