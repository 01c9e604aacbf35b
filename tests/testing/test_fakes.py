import asyncio
from typing import Protocol

import pytest

from regrow import (
    Actor,
    Child,
    DefinitionError,
    Event,
    Flow,
    Rejected,
    RunFailed,
    Runtime,
    Signal,
    Subscription,
    Topic,
    context,
    step,
    workflow,
)
from regrow.testing import Call, Fake, Probe, simulate, until_idle
from tests.testing.support import Counter, Echo, Effects, order, pay, ship, shop


def simulated(test):
    return lambda: simulate(test)


@simulated
async def test_a_fake_step_plays_its_outcomes_until_its_block_ends():
    runtime = shop(effects := Effects())
    with Fake(runtime, pay, OSError, OSError("again"), lambda amount: f"{amount} faked") as fake:
        async with runtime:
            assert await runtime.run(order).execute() == ["5 faked", "shipped"]
            assert await runtime.run(order).execute() == ["5 faked", "shipped"]
    assert fake.calls == [Call("pay", {"amount": 5, "currency": "EUR"})] * 4
    assert "pay" not in effects
    async with runtime:
        assert await runtime.run(order).execute() == ["paid", "shipped"]


@simulated
async def test_a_fake_result_must_fit_the_step():
    async with shop(Effects()) as runtime:
        Fake(runtime, ship, 7)
        with pytest.raises(RunFailed, match="result of step ship"):
            await runtime.run(order).execute()


class Packer(Actor):
    async def run(self, boxes: int) -> int:
        raise NotImplementedError


def render(text: str) -> int:
    raise NotImplementedError


pack, draw = step(Packer), step(render, isolation="process")


@workflow
async def dispatch(flow: Flow) -> int:
    return await pack(2) + await draw("label")


async def test_a_class_and_a_process_step_can_be_faked(regrow_runtime):
    async def length(text):
        return len(text)

    runtime = await regrow_runtime(workflows=[dispatch])
    packing, _ = Fake(runtime, pack, 10), Fake(runtime, draw, length)
    assert await runtime.run(dispatch).execute() == 15
    assert packing.calls == [Call("Packer", {"boxes": 2})]


class Mailer(Protocol):
    async def mail(self, to: str, urgent: bool = False) -> str: ...
    async def flush(self) -> None: ...


class RealMailer(Actor):
    def __init__(self, server):
        raise NotImplementedError

    async def on_start(self):
        raise NotImplementedError

    async def mail(self, to: str, urgent: bool = False) -> str:
        raise NotImplementedError

    async def flush(self) -> None:
        raise NotImplementedError


@pytest.mark.parametrize("kind", [Mailer, RealMailer])
def test_a_probe_stands_in_for_a_class_or_a_protocol(kind):
    probe = Probe(kind)
    probe.answer(kind.mail, "sent", Rejected("full"))

    async def main():
        async with Runtime(Child("mailer", probe)) as runtime:
            mailer = runtime.ref(kind, "/mailer")
            asyncio.get_running_loop().call_later(5, mailer.tell, kind.flush)
            assert await probe.expect(kind.flush) == Call("flush", {})
            assert await mailer.ask(kind.mail, "a") == "sent"
            mailer.kill()
            with pytest.raises(Rejected, match="full"):
                await mailer.ask(kind.mail, urgent=True, to="b")
            assert (await probe.expect()).arguments == {"to": "a", "urgent": False}
            with pytest.raises(AssertionError, match=r"expected flush, and got .*'b'"):
                await probe.expect(kind.flush)
            with pytest.raises(AssertionError, match="got no mail in 10 s"):
                await probe.expect(kind.mail)

    simulate(main)
    assert len(probe.calls) == 3


@simulated
async def test_a_probe_stands_in_for_a_durable_actor():
    probe = Probe(Counter)
    probe.answer(Counter.add, 42)
    async with Runtime(Child("counter", probe), store=":memory:") as runtime:
        assert await runtime.ref(Counter, "/counter").ask(Counter.add) == 42
    assert probe.calls == [Call("add", {"amount": 1})]


def test_a_stand_in_for_the_wrong_thing_is_refused():
    with pytest.raises(DefinitionError, match="use a Probe"):
        Fake(Runtime(), Echo.say)
    with pytest.raises(DefinitionError, match="no messages"):
        Probe(dict)
    with pytest.raises(TypeError, match="no message 'say'"):
        Probe(Mailer).answer(Echo.say)


news = Topic[int]("news")


@workflow
async def relay(flow: Flow) -> None:
    await ship()
    flow.entity(Counter, "relayed").tell(Counter.add)
    await flow.ref(Echo, "/echo").ask(Echo.nap, 0.01)
    await pay(1)
    await flow.wait(Signal[int]("never"))


async def start_relay(event: Event[int]) -> None:
    await context().run(relay, "relay").start()


async def a_chain_of_work():
    async with Runtime(
        Child("echo", Echo),
        Subscription("starter", news, start_relay),
        store=":memory:",
        workflows=[relay],
        entities=[Counter],
        resources={Effects: (effects := Effects())},
    ) as runtime:
        shipping = Fake(runtime, ship, OSError, "shipped")
        await runtime.topic(news).publish(1)
        await until_idle(runtime)
        assert (len(shipping.calls), effects) == (2, ["pay"])
        assert await runtime.run(relay, "relay").status() == "waiting"


async def test_until_idle_follows_work_through_topics_runs_retries_and_actors():
    await a_chain_of_work()


def test_until_idle_is_not_fooled_by_any_order_or_slow_commit():
    for seed in range(10):
        simulate(a_chain_of_work, seed=seed, faults={"slow_commit": 0.3})


@simulated
async def test_until_idle_takes_no_virtual_time_of_its_own_and_names_what_stays_busy():
    async with Runtime(Child("echo", Echo)) as runtime:
        runtime.ref(Echo, "/echo").tell(Echo.say, "hello")
        await until_idle(runtime)
        assert asyncio.get_running_loop().time() == 0
        runtime.ref(Echo, "/echo").tell(Echo.nap, 100)
        with pytest.raises(TimeoutError, match="after 30 s: /echo handles nap"):
            await until_idle(runtime)
