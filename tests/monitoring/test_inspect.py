import asyncio
from dataclasses import dataclass

import pytest

from regrow import (
    Actor,
    ActorReport,
    ActorStopped,
    Backoff,
    Budget,
    Child,
    DefinitionError,
    DurableActor,
    EncodingError,
    Flow,
    Mailbox,
    Metrics,
    Pool,
    Reply,
    RunStuck,
    Runtime,
    Service,
    Supervisor,
    workflow,
)
from tests.test_manual import ROOT, blocks, check_session
from tests.waiting import simulated


async def for_ever():
    await asyncio.Event().wait()


async def rows():
    yield await for_ever()


def calls(report):
    return [line.split(" at ")[0] for line in report.stack]


class Desk(Actor):
    def __init__(self):
        self.served = 0

    async def note(self) -> None:
        self.served += 1

    async def push(self) -> None:
        pass

    async def hang(self) -> None:
        async for _ in rows():
            pass

    async def later(self) -> Reply[int]:
        return self.ctx.reply()

    async def prepare(self) -> None:
        self.ctx.hold(Desk.push)
        self.ctx.every(60, Desk.note)
        self.ctx.after(30, Desk.push)
        self.ctx.after(2, Desk.note)
        self.ctx.after(5, Desk.note).cancel()
        self.ctx.watch(await self.ctx.spawn(Desk, "clerk"))

    async def keep(self, values: dict) -> None:
        vars(self).update(values)

    async def look(self, runtime: Runtime, wait: bool) -> ActorReport:
        if wait:
            await asyncio.sleep(0)
        return runtime.inspect(self.ctx.me)


@dataclass
class Total:
    value: int = 0


class Till(DurableActor[Total], idle=10):
    async def add(self) -> None:
        self.state.value += 1
        self.ctx.after(100, Till.add)

    async def hang(self) -> None:
        await for_ever()


@simulated
async def test_an_actor_that_hangs_is_reported_in_full():
    async with Runtime() as runtime:
        desk = await runtime.spawn(Desk, "desk", mailbox=Mailbox(3))
        await desk.ask(Desk.prepare)
        asks = [asyncio.create_task(desk.ask(Desk.later)) for _ in range(3)]
        await asyncio.sleep(1)
        asks[0].cancel()
        desk.tell(Desk.hang)
        desk.tell(Desk.push)
        asks += [asyncio.create_task(desk.ask(Desk.note)) for _ in range(4)]  # one finds no room
        await asyncio.sleep(9)
        report = runtime.inspect(desk)
        assert calls(report) == ["Desk.hang", "rows", "for_ever", "Event.wait"]
        assert report.stack[0].endswith(f"{__file__}:{Desk.hang.__code__.co_firstlineno + 1}")
        assert report == ActorReport(
            path="/desk",
            class_name="Desk",
            phase="running",
            message="hang",
            stack=report.stack,
            queued={"note": 5},
            held={"push": 1},
            open_replies={"later": 2},
            children=(runtime.ref(Desk, "/desk/clerk"),),
            timers=(("push", 20), ("note", 50)),
            attributes={"served": "0"},
        )
        assert runtime.inspect(desk.within(1)) == report
    await asyncio.gather(*asks, return_exceptions=True)


@pytest.mark.parametrize("wait", [False, True])
async def test_a_handler_can_inspect_its_own_actor(wait):
    async with Runtime() as runtime:
        desk = await runtime.spawn(Desk)
        report = await desk.ask(Desk.look, runtime, wait)
        assert (report.message, calls(report)) == ("look", ["Desk.look"])
        assert (runtime.inspect(desk).message, runtime.inspect(desk).stack) == (None, ())


@simulated
async def test_the_stack_is_the_same_under_a_budget_and_with_metrics():
    async with Runtime(metrics=Metrics()) as runtime:
        desk = await runtime.spawn(Desk, budget=Budget(fuel=10_000))
        assert calls(await desk.ask(Desk.look, runtime, False)) == ["Desk.look"]
        desk.tell(Desk.hang)
        await asyncio.sleep(1)
        assert calls(runtime.inspect(desk)) == ["Desk.hang", "rows", "for_ever", "Event.wait"]


class Shows:
    def __init__(self, show):
        self.show = show

    def __repr__(self):
        return self.show()


def spin():
    while True:
        pass


def leave():
    raise SystemExit


@simulated
async def test_attributes_are_bounded_whatever_their_repr_does():
    class Slotted(Desk):
        __slots__ = ("slot", "unset")

        async def on_start(self):
            self.slot = 1
            self.meddles = Shows(lambda: str(setattr(self, "added", 1)))

    endless = Shows(lambda: repr(endless))
    values = {
        "raises": Shows(leave),
        "no_text": Shows(lambda: 7),
        "recurses": endless,
        "spins": Shows(spin),
        "huge": Shows(lambda: "\x1b\n" * 100_000),
        "long": list(range(100_000)),
    }
    async with Runtime() as runtime:
        desk = await runtime.spawn(Slotted)
        await desk.ask(Desk.keep, values)
        shown = runtime.inspect(desk).attributes
        assert set(shown) == {"served", "slot", "meddles", *values}
        assert shown["raises"] == shown["no_text"] == shown["recurses"] == "<unprintable Shows>"
        assert shown["spins"] == "<Shows whose repr takes too long>"
        assert len(shown["huge"]) < 1_010 and shown["huge"].isprintable()
        assert shown["long"].endswith("98, 99] and 99,900 more")
        await desk.ask(Desk.keep, {"spins": 0} | {f"a{n}": n for n in range(500)})
        assert len(runtime.inspect(desk).attributes) == 100


@simulated
async def test_an_actor_is_reported_in_each_phase():
    class Slow(Desk):
        async def on_start(self):
            await asyncio.sleep(2)
            self.ctx.after(1, Slow.fail)

        async def on_stop(self, error):
            await asyncio.sleep(2)

        async def fail(self) -> None:
            raise ValueError("jammed")

    tree = Supervisor("shop", Child("slow", Slow), backoff=Backoff(100, 100))
    async with Runtime(tree) as runtime:
        slow, seen = runtime.ref(Slow, "/shop/slow"), {}
        for _ in range(300):
            await asyncio.sleep(0.5)
            report = runtime.inspect(slow)
            seen[report.phase] = report
        assert (seen["stopping"].message, seen["starting"].message) == ("on_stop", "on_start")
        assert calls(seen["starting"])[0].endswith("Slow.on_start")
        assert (seen["down"].error, seen["down"].attributes) == ("ValueError('jammed')", {})
        once = await runtime.spawn(Desk, "once", restart="temporary")
        once.kill()
        await once.wait()
        report = runtime.inspect(once)
        assert (report.phase, report.class_name) == ("ended", "Desk")
        assert "was killed" in report.error


@simulated
async def test_supervisors_pools_and_services_are_reported():
    tree = Supervisor("shop", Pool("desks", Desk, size=2), Service("feed", for_ever))
    async with Runtime(tree) as runtime:
        for message in (Desk.hang, Desk.hang, Desk.note, Desk.note, Desk.note):
            runtime.ref(Desk, "/shop/desks").tell(message)
        await asyncio.sleep(1)
        root = runtime.inspect(runtime.supervisor("/"))
        shop = runtime.inspect(*root.children)
        assert (root.path, shop.path, shop.class_name, shop.queued) == ("/", "/shop", None, {})
        pool, feed = map(runtime.inspect, shop.children)
        assert (pool.class_name, pool.queued) == ("Desk", {"note": 3})
        assert [runtime.inspect(worker).message for worker in pool.children] == ["hang", "hang"]
        assert (calls(feed), feed.attributes) == (["for_ever", "Event.wait"], {})


@simulated
async def test_an_entity_is_reported_without_being_loaded():
    async with Runtime(store=":memory:", entities=[Till]) as runtime:
        till = runtime.entity(Till, "a")
        assert runtime.inspect(till) == ActorReport(
            path="/Till/a", class_name="Till", phase="unloaded"
        )
        assert runtime.actors() == []
        await till.ask(Till.add)
        await runtime.entity(Till, "b").ask(Till.add)
        assert runtime.inspect(till).attributes == {"state": "Total(value=1)"}
        await asyncio.sleep(40)
        report = runtime.inspect(till)
        assert (report.phase, report.attributes) == ("unloaded", {})
        assert report.timers == (("add", pytest.approx(60, abs=1)),)


@simulated
async def test_a_durable_child_that_hangs_is_reported():
    async with Runtime(Child("till", Till), store=":memory:") as runtime:
        till = runtime.ref(Till, "/till")
        for message in (Till.add, Till.hang, Till.add):
            await till.send(message)
        await asyncio.sleep(1)
        report = runtime.inspect(till)
        assert (report.message, calls(report)[0], report.queued) == (
            "hang",
            "Till.hang",
            {"add": 1},
        )
        assert [name for name, _ in report.timers] == ["add"]
        assert runtime.inspect(till.once("key")) == report


async def test_a_parked_entity_says_why(tmp_path):
    class Newer(DurableActor[Total], name="Till", version=2):
        async def add(self) -> None:
            pass

    async with Runtime(store=tmp_path / "a.db", entities=[Till]) as runtime:
        await runtime.entity(Till, "a").ask(Till.add)
    async with Runtime(store=tmp_path / "a.db", entities=[Newer]) as runtime:
        with pytest.raises(EncodingError):
            await runtime.entity(Newer, "a").ask(Newer.add)
        report = runtime.inspect(runtime.entity(Newer, "a"))
        assert report.phase == "parked" and "migrate" in report.error


async def test_what_cannot_be_inspected_is_refused_with_the_reason():
    @workflow
    async def peek(flow: Flow) -> None:
        runtime.inspect(desk)

    async with Runtime(store=":memory:", workflows=[peek]) as runtime, Runtime() as other:
        desk = await runtime.spawn(Desk)
        with pytest.raises(TypeError, match="Give a Ref"):
            runtime.inspect("/desk")
        with pytest.raises(DefinitionError, match="does not belong to this runtime"):
            other.inspect(desk)
        with pytest.raises(DefinitionError, match="outside the thread"):
            await asyncio.to_thread(runtime.inspect, desk)
        with pytest.raises(RunStuck, match="Inspect it in a step"):
            await runtime.run(peek).execute()
    with pytest.raises(ActorStopped, match="closed"):
        runtime.inspect(desk)


def test_the_manuals_example_does_what_it_shows(tmp_path):
    (_, program), (_, session) = [
        block for block in blocks(ROOT / "docs/monitoring.md") if "stuck.py" in block[1]
    ]
    (tmp_path / "stuck.py").write_text(program)
    assert list(check_session(session, tmp_path)) == ["python stuck.py"]
