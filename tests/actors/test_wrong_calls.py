"""A mistake in a call is the sender's to hear of, and never crashes the receiver."""

import functools
from typing import Protocol
from unittest import mock

import pytest

from regrow import (
    Actor,
    Child,
    DefinitionError,
    DurableActor,
    EncodingError,
    Pool,
    Runtime,
    Service,
    Supervisor,
)
from regrow.testing import Probe
from tests.actors.support import rest


@pytest.fixture
def anyio_backend():
    return "asyncio"


def passing_on(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


def supplying(function):
    @functools.wraps(function)
    async def wrapper(self, *args):
        return await function(self, "session", *args)

    return wrapper


def nameless(function):
    async def wrapper(self):
        return await function(self)

    return wrapper


class Till(Actor):
    async def add(self, a, b=1, *, scale=1):
        return (a + b) * scale

    async def attempt(self):
        return self.ctx.attempt

    async def arm(self, how, *args, **kwargs):
        try:
            getattr(self.ctx, how)(60, Till.add, *args, **kwargs)
        except TypeError:
            return "refused"

    @passing_on
    async def wrapped(self, a):
        return len(a)

    @supplying
    async def supplied(self, session, a):
        return session, a

    @nameless
    async def renamed(self):
        return "found"

    @staticmethod
    async def static(a):
        return a

    @classmethod
    async def of_class(cls, a):
        return a

    async def items(self):
        yield 1


WRONG = [((), {}), ((1, 2, 3), {}), ((1,), {"timeout": 1}), ((1,), {"a": 1}), ((), {"b": 1})]


@pytest.mark.parametrize("path", ["/till", "/pool"])
async def test_arguments_that_do_not_fit_are_a_type_error_at_the_sender(path):
    async with Runtime(Child("till", Till), Pool("pool", Till, size=1)) as runtime:
        ref = runtime.ref(Till, path)
        assert [await ref.ask(Till.add, 1), await ref.ask(Till.add, 1, scale=2)] == [2, 4]
        for args, kwargs in WRONG:
            with pytest.raises(TypeError, match=r"Till\.add.* cannot take this call"):
                ref.tell(Till.add, *args, **kwargs)
            for call in (ref.ask, ref.send):
                with pytest.raises(TypeError):
                    await call(Till.add, *args, **kwargs)
            for timer in ("after", "every"):
                assert await ref.ask(Till.arm, timer, *args, **kwargs) == "refused"
        with pytest.raises(TypeError, match=r"asyncio\.timeout"):
            await ref.ask(Till.attempt, timeout=1)
        assert await ref.ask(Till.attempt) == 1


async def test_the_receivers_own_override_decides_what_fits(runtime):
    class Narrow(Till):
        async def add(self, a):
            return a

    assert await (await runtime.spawn(Till)).ask(Till.add, 1, 2) == 3
    with pytest.raises(TypeError, match=r"Narrow\.add"):
        await (await runtime.spawn(Narrow)).ask(Till.add, 1, 2)


async def test_decorated_static_and_class_methods_take_what_they_can(runtime):
    ref = await runtime.spawn(Till)
    assert await ref.ask(Till.supplied, 1) == ("session", 1)
    assert await ref.ask(Till.renamed) == "found"
    for message in (Till.static, Till.of_class):
        assert await ref.ask(message, 1) == 1
        with pytest.raises(TypeError):
            await ref.ask(message, 1, 2)


async def test_a_misfit_under_a_decorator_is_refused_but_the_handlers_own_error_crashes(runtime):
    ref = await runtime.spawn(Till)
    with pytest.raises(TypeError, match="timeout"):
        await ref.ask(Till.wrapped, "a", timeout=1)
    ref.tell(Till.wrapped)
    assert await ref.ask(Till.attempt) == 1
    assert [letter.message for letter in runtime.dead_letters()] == ["wrapped"]
    ref.tell(Till.wrapped, 7)
    assert await ref.ask(Till.attempt) == 2


async def test_a_misfit_sent_before_the_class_was_known_is_a_dead_letter():
    class Early(Actor):
        async def on_start(self):
            self.ctx.ref(Till, "/s/till").tell(Till.add)

    tree = Supervisor("s", Child("early", Early), Child("till", lambda: Till()))
    async with Runtime(tree) as runtime:
        assert await runtime.ref(Till, "/s/till").ask(Till.attempt) == 1
        assert "missing a required argument" in runtime.dead_letters()[0].reason


async def test_a_probe_refuses_what_the_real_handler_would(runtime):
    class Adds(Protocol):
        async def add(self, a): ...

    with pytest.raises(TypeError):
        (await runtime.spawn(Probe(Adds))).tell(Adds.add)


@pytest.mark.parametrize("options", [{}, {"autospec": True}])
async def test_a_handler_can_be_patched_with_a_mock(runtime, options):
    ref = await runtime.spawn(Till)
    with mock.patch.object(Till, "add", return_value=9, **options) as add:
        assert await ref.ask(Till.add, 1) == 9
        add.assert_awaited_once()
    assert await ref.ask(Till.add, 1) == 2


async def test_an_async_generator_is_refused_by_name(runtime):
    with pytest.raises(TypeError, match="has a `yield`"):
        await (await runtime.spawn(Till)).ask(Till.items)
    with pytest.raises(DefinitionError, match="`yield`"):
        Service("items", Till().items)
    with pytest.raises(DefinitionError, match="`yield`"):
        type("Lifespan", (Actor,), {"on_start": Till.items})


def run_cell(source):
    names = {"__name__": "notebook", "Actor": Actor, "DurableActor": DurableActor}
    exec(source, names)
    return names["A"]


async def test_a_class_that_was_defined_again_is_named_as_the_cause(runtime):
    old = run_cell("class A(Actor):\n async def get(self): return 1")
    ref = await runtime.spawn(old, "a")
    new = run_cell("class A(Actor):\n async def get(self): return 2\n async def more(self): ...")
    assert await ref.ask(new.get) == 1
    for mistake in (lambda: runtime.ref(new, "/a"), lambda: ref.tell(new.more)):
        with pytest.raises(TypeError, match="has been defined again"):
            mistake()


async def test_an_entity_that_was_defined_again_runs_the_old_code_with_one_warning(caplog):
    cell = "class A(DurableActor[dict[str, int]]):\n async def get(self) -> int: return {}"
    old, new = run_cell(cell.format(1)), run_cell(cell.format(2))
    async with Runtime(store=":memory:", entities=[old]) as runtime:
        assert [await runtime.entity(new, key).ask(new.get) for key in "ab"] == [1, 1]
        await rest()
    assert caplog.text.count("has been defined again") == 1


class Tally(DurableActor[dict[str, int]]):
    async def add(self) -> None: ...


@pytest.mark.parametrize("key", ["", None, 0, b"", "!redelivery 1"])
async def test_a_once_key_that_would_not_deduplicate_is_refused(key):
    async with Runtime(Child("tally", Tally), store=":memory:", entities=[Tally]) as runtime:
        for ref in (runtime.entity(Tally, "a"), runtime.ref(Tally, "/tally")):
            with pytest.raises(EncodingError, match="once key"):
                ref.once(key)
