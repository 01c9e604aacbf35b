"""A plain function that regrow calls for an actor or a body meets that one's `block` budget."""

import asyncio
import enum
import time

import pytest

from regrow import (
    Actor,
    ActorCrashed,
    Budget,
    BudgetExceeded,
    Event,
    Machine,
    Pipeline,
    Pool,
    Retry,
    Runtime,
    Subscription,
    Topic,
    Transition,
    step,
)

BRIEF = Budget(block=0.05)
news = Topic[int]("news")
prices = Topic[int]("prices", durable=False)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def spin():
    """It gives up in the end, so that a fault fails the test and does not freeze the suite."""
    gave_up = []

    def spin(*args):
        until = time.thread_time() + 5
        while time.thread_time() < until:
            pass
        gave_up.append(args)

    yield spin
    assert not gave_up


class Door(enum.Enum):
    SHUT = "shut"
    OPEN = "open"


class Push(enum.Enum):
    HARD = "hard"


@pytest.mark.parametrize("option", ["guard", "action"])
async def test_a_transition_that_spins_is_stopped_and_not_taken(option, spin):
    class Gate(Machine[Door, Push], budget=BRIEF):
        initial, final = Door.SHUT, (Door.OPEN,)
        transitions = (Transition(Door.SHUT, Push.HARD, Door.OPEN, **{option: spin}),)

    async with Runtime(store=":memory:", entities=[Gate]) as runtime:
        gate = runtime.entity(Gate, "a")
        with pytest.raises(BudgetExceeded):
            await gate.ask(Gate.fire, Push.HARD)
        assert await gate.ask(Gate.current) is Door.SHUT


async def test_an_event_whose_where_spins_is_a_dead_letter_and_the_next_is_handled(spin):
    heard = []

    async def hear(event: Event[int]) -> None:
        heard.append(event.payload)

    options = {"where": lambda n: n or spin(), "budget": BRIEF, "retry": Retry(attempts=1)}
    async with Runtime(Subscription("s", news, hear, **options), store=":memory:") as runtime:
        await runtime.topic(news).publish(0)
        await runtime.topic(news).publish(1)
        await runtime.topic(news).drain()
        [letter] = await runtime.stored_dead_letters()
    assert heard == [1] and "block budget" in letter.reason


class Caller(Actor, budget=BRIEF):
    async def run(self, work):
        await work(self.ctx)

    async def take(self, n: int): ...


async def stopped(work, *children):
    async with Runtime(*children) as runtime:
        with pytest.raises(BudgetExceeded):
            await (await runtime.spawn(Caller)).ask(Caller.run, work)


async def test_a_pools_key_that_spins_stops_its_sender(spin):
    pool = Pool("p", Caller, size=2, route="hash", key=spin)
    await stopped(lambda ctx: ctx.ref(Caller, "/p").send(Caller.take, 1), pool)


async def test_a_plain_step_that_spins_outside_a_body_stops_its_caller(spin):
    await stopped(lambda ctx: step(spin)())


@pytest.mark.slow  # it takes the default block budget
async def test_a_pipeline_whose_source_spins_is_stopped():
    gave_up = []

    def source():
        yield 1
        until = time.thread_time() + 30
        while time.thread_time() < until:
            pass
        gave_up.append(True)

    async with Runtime() as runtime:
        with pytest.raises(ActorCrashed):
            await Pipeline("p", source()).map(str).run(runtime)
    assert not gave_up


async def test_a_where_in_memory_that_spins_stops_its_publisher(spin):
    async def work(ctx):
        ctx.subscribe(prices, Caller.take, where=spin)
        await ctx.topic(prices).publish(1)

    await stopped(work)


async def test_a_tasks_plain_function_that_spins_crashes_its_actor(spin):
    async def work(ctx):
        ctx.task(spin)
        await asyncio.Event().wait()

    await stopped(work)
