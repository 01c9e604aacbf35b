"""An error of any class in code that regrow calls ends that one piece of work, and is seen."""

import asyncio
import logging
from contextvars import ContextVar
from dataclasses import dataclass

import pytest

from regrow import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Alerts,
    Child,
    CircuitBreaker,
    DurableActor,
    Pool,
    Rejected,
    Runtime,
    Supervisor,
    Topic,
    Tracing,
)
from tests.actors.support import Probe, begun, crash, occupy, record, rest


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[ValueError, SystemExit, asyncio.CancelledError])
def fail(request):
    def fail(*_, **__):
        raise request.param("on purpose")

    return fail


def unprintable(base, fail):
    return type("Odd", (base,), {"__repr__": fail, "__str__": fail, "__len__": lambda _: 0})


async def test_an_unprintable_error_crashes_only_its_actor(fail, caplog):
    odd = unprintable(Exception, fail)
    async with Runtime(Supervisor("s", Child("a", Probe), max_restarts=1)) as runtime:
        ref, gave_up = runtime.ref(Probe, "/s/a"), record(runtime, "gave_up")
        for _ in range(2):
            with pytest.raises(ActorCrashed, match="unprintable Odd"):
                await ref.ask(Probe.fail, odd)
        assert await ref.ask(Probe.ping) == 3
        assert "unprintable Odd" in str(gave_up[0].error)
    assert "crashed" in caplog.text


async def test_an_unprintable_refusal_that_nobody_awaits_is_logged(runtime, fail, caplog):
    caplog.set_level(logging.INFO, "regrow")
    ref = await runtime.spawn(Probe)
    ref.tell(Probe.fail, unprintable(Rejected, fail))
    assert await ref.ask(Probe.ping) == 1
    assert "unprintable Odd" in caplog.text


async def test_a_factory_that_fails_in_any_way_fails_that_start(runtime, fail):
    def oddly():
        raise unprintable(Exception, fail)

    class Starter(Actor):
        async def on_start(self):
            oddly()

    for factory in (fail, oddly, Starter, unprintable(object, fail)):
        with pytest.raises(ActorCrashed, match="failed to start"):
            await runtime.spawn(factory, "a")
        with pytest.raises(ActorCrashed, match="failed to start"):
            await runtime.supervisor("/").add(Child("a", factory))
    assert runtime.actors() == []


async def test_a_listener_that_fails_is_logged_and_called_again(runtime, fail, caplog):
    runtime.subscribe(fail, "crashed")
    ref = await runtime.spawn(Probe)
    await crash(ref)
    await crash(ref)
    assert caplog.text.count("an event subscriber failed") == 2


async def test_a_where_that_fails_makes_a_dead_letter(runtime, fail):
    news = Topic[int]("news", durable=False)

    class Hearer(Actor):
        async def on_start(self):
            self.ctx.subscribe(news, Hearer.hear, where=fail)

        async def hear(self, number: int): ...

    await runtime.spawn(Hearer)
    await runtime.topic(news).publish(1)
    assert "Its `where` failed" in runtime.dead_letters()[0].reason


async def test_a_key_that_fails_as_mail_is_moved_refuses_that_message(fail):
    class Keyed(Probe):
        async def take(self, key): ...

    class Key:
        __hash__ = staticmethod(lambda: number)

    async with Runtime(Pool("p", Keyed, size=2, route="hash", shutdown=0)) as runtime:
        pool, last = runtime.ref(Probe, "/p"), runtime.ref(Probe, "/p/2")
        await occupy(last)
        for number in range(100):  # noqa: B007
            asking = await begun(pool.ask(Keyed.take, Key()))
            if runtime.actors()[-1].queued:
                break
            await asking
        Key.__hash__ = fail
        await runtime.supervisor("/p").resize(1)
        with pytest.raises(ActorStopped, match="could not be routed again"):
            await asking
        with pytest.raises(BaseException, match="on purpose"):
            pool.tell(Keyed.take, Key())


async def test_an_alert_handler_that_fails_is_logged_and_called_again(fail, caplog):
    async with Runtime(alerts=Alerts(fail, restart_storm=1, loop_lag=None)) as runtime:
        await crash(await runtime.spawn(Probe))
        await crash(await runtime.spawn(Probe))
    assert caplog.text.count("the alert handler failed") == 2


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
async def test_a_span_processor_that_fails_does_not_fail_the_message(fail, hook, caplog):
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(type("Broken", (SpanProcessor,), {hook: fail})())
    outer = TracerProvider(shutdown_on_exit=False).get_tracer("test")
    async with Runtime(tracing=Tracing(provider)) as runtime:
        ref = await runtime.spawn(Probe)
        with outer.start_as_current_span("request"):
            assert await ref.ask(Probe.ping) == 1
    assert "on purpose" in caplog.text


@dataclass
class Tenant:
    name: str


async def test_a_carried_value_that_cannot_be_read_is_left_unset(fail, caplog):
    tenant, broken = ContextVar("tenant"), []

    @dataclass
    class Fussy(Tenant):
        def __post_init__(self):
            if broken:
                fail()

    class Desk(DurableActor[dict[str, int]]):
        async def whose(self) -> str:
            return tenant.get(Tenant("nobody")).name

    async with Runtime(store=":memory:", entities=[Desk], carry={tenant: Fussy}) as runtime:
        tenant.set(Fussy("a"))
        asking = await begun(runtime.entity(Desk, "d").ask(Desk.whose))
        broken.append(True)
        assert await asking == "nobody"
    assert "a carried variable is left unset" in caplog.text


async def test_a_log_filter_that_fails_sends_the_line_to_stderr(runtime, fail, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("regrow.actors"), "filters", [fail])
    ref = await runtime.spawn(Probe)
    await crash(ref)
    assert await ref.ask(Probe.ping) == 2
    assert "regrow could not log: crashed" in capsys.readouterr().err


async def test_a_breaker_that_cannot_judge_an_error_stays_usable(fail):
    judge = type("Meta", (type,), {"__instancecheck__": fail})("Judge", (Exception,), {})
    breaker = CircuitBreaker("b", failures=1, on=(judge,))
    with pytest.raises(BaseException, match="on purpose"), breaker.guard():
        raise KeyError
    await rest()
    with breaker.guard():
        assert breaker.state == "closed"
