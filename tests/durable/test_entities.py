import asyncio

import pytest

from regrow import (
    ActorCrashed,
    ActorStopped,
    DefinitionError,
    DurableActor,
    EncodingError,
    Runtime,
)
from regrow.testing import simulate
from tests.durable.support import STORE, Notes, World, loaded, runtime
from tests.waiting import simulated


class Hooked(Notes, idle=10):
    async def on_start(self):
        self.world.seen.append(f"start {self.ctx.key}")

    async def on_stop(self, error):
        self.world.seen.append(f"stop {self.ctx.key}")


def hooked(world, **options):
    return runtime(world, entities=[Hooked], **options)


@simulated
async def test_an_entity_loads_on_its_first_message_and_leaves_when_idle(world):
    async with hooked(world) as rt:
        notes = rt.entity(Hooked, "a")
        assert not loaded(rt)
        for count in (1, 2):
            assert await notes.ask(Notes.add, count) == count
            await asyncio.sleep(9)
        assert list(loaded(rt)) == ["/Hooked/a"]
        await asyncio.sleep(2)
        assert not loaded(rt)
        assert await notes.ask(Notes.read) == [1, 2]
    assert world.seen == ["start a", "stop a"] * 2


@simulated
async def test_start_up_wakes_only_the_entities_that_have_mail(world):
    async with hooked(world) as rt:
        for number in range(20):
            rt.entity(Hooked, str(number)).tell(Notes.later, 1_000, "due")
    async with Runtime(store=STORE) as client:
        await client.entity(Hooked, "7").send(Notes.add, 1)
    world.seen.clear()
    async with hooked(world):
        await asyncio.sleep(100)
    assert world.seen == ["start 7", "stop 7"]


@simulated
async def test_past_the_cap_the_longest_idle_leave_and_the_busy_stay(world):
    async with hooked(world, max_entities=3) as rt:
        await rt.entity(Hooked, "busy").send(Notes.hold)
        for key in "abac":
            await rt.entity(Hooked, key).ask(Notes.add, key)
            await asyncio.sleep(1)
        assert sorted(loaded(rt)) == ["/Hooked/a", "/Hooked/busy", "/Hooked/c"]
        assert await rt.entity(Hooked, "b").ask(Notes.read) == ["b"]
        world.gate.set()


class Fleeting(Notes, idle=0):
    pass


class Lingering(Notes, idle=0.002):
    async def on_stop(self, error):
        await asyncio.sleep(0.002)
        self.state.lines.append("stopped")


@pytest.mark.parametrize("kind", [Fleeting, Lingering])
@pytest.mark.parametrize("seed", range(3))
def test_no_message_is_lost_in_the_race_with_unloading(kind, seed):
    async def sender(notes, stride):
        for number in range(30):
            if number % 3 == 0:
                notes.tell(Notes.add, number)
            else:
                await (notes.ask if number % 3 == 1 else notes.send)(Notes.add, number)
            await asyncio.sleep((number * stride + seed) % 7 / 1_000)

    async def main():
        async with runtime(World(), entities=[kind], max_entities=1) as rt:
            stops = []
            rt.subscribe(stops.append, ["stopped"])
            all_notes = [rt.entity(kind, key) for key in "abc"]
            await asyncio.gather(*map(sender, all_notes, (1, 2, 3)))
            for notes in all_notes:
                lines = await notes.ask(Notes.read)
                assert [line for line in lines if line != "stopped"] == list(range(30))
            assert len(stops) > 10 and rt.dead_letters() == []

    simulate(main, seed=seed, faults={"slow_commit": 0.1})


@simulated
async def test_stop_unloads_an_entity_after_its_queued_mail(world):
    async with hooked(world) as rt:
        notes = rt.entity(Hooked, "a")
        ended = asyncio.create_task(notes.wait())
        await asyncio.sleep(0)
        notes.tell(Notes.announce, 1)
        await notes.stop()
        assert world.seen == ["start a", 1, "stop a"] and not loaded(rt)
        assert (await ended).error is None
        assert await notes.ask(Notes.read) == [1]


@simulated
async def test_delete_removes_state_timers_and_once_keys_and_keeps_later_mail(world):
    async with hooked(world) as rt:
        notes = rt.entity(Hooked, "a")
        await notes.once("k").ask(Notes.add, "old")
        await notes.ask(Notes.repeat, 5)
        await rt.entity(Hooked, "ab").once("k").ask(Notes.add, "neighbour")
        notes.tell(Notes.announce, "before")
        await asyncio.gather(rt.delete(Hooked, "a"), notes.send(Notes.add, "after"))
        assert "before" in world.seen
    async with hooked(world) as rt:
        await asyncio.sleep(100)
        assert await rt.entity(Hooked, "a").once("k").ask(Notes.read) == ["after"]
        assert await rt.entity(Hooked, "ab").once("k").ask(Notes.add, "again") == 1
        for key in ("a", "a", "never made"):
            await rt.delete(Hooked, key)
        assert await rt.keys(Hooked) == ["ab"]
    assert "tick" not in world.seen


@simulated
async def test_an_entity_can_delete_itself_and_on_stop_does_not_bring_it_back(world):
    class Brief(Lingering):
        async def expire(self) -> None:
            self.state.lines.append("last")
            await rt.delete(Brief, self.ctx.key)

    async with runtime(world, entities=[Brief]) as rt:
        await rt.entity(Brief, "a").ask(Brief.expire)
        await asyncio.sleep(1)
        assert await rt.keys(Brief) == []


class Unwilling(Notes):
    async def on_start(self):
        if "fatal" in self.state.lines and not self.world.gate.is_set():
            raise ConnectionError("no database")


async def unable_to_start(rt):
    notes = rt.entity(Unwilling, "a")
    await notes.ask(Notes.add, "fatal")
    await notes.stop()
    await notes.send(Notes.announce, "kept")
    with pytest.raises(ActorCrashed, match="no database"):
        await notes.ask(Notes.read)
    return notes


@simulated
async def test_while_an_entity_cannot_start_askers_are_told_and_stored_mail_waits(world):
    async with runtime(world, entities=[Unwilling]) as rt:
        await unable_to_start(rt)
    async with runtime(world, entities=[Unwilling]) as rt:
        await asyncio.sleep(300)
        world.gate.set()
        await asyncio.sleep(31)
        assert world.seen == ["kept"]


@simulated
async def test_an_entity_that_cannot_start_can_be_deleted(world):
    async with runtime(world, entities=[Unwilling]) as rt:
        notes = await unable_to_start(rt)
        await rt.delete(Unwilling, "a")
        assert await notes.ask(Notes.read) == []
        [letter] = await rt.stored_dead_letters()
        assert letter.kwargs == {"line": "kept"} and "deleted" in letter.reason


@simulated
async def test_keys_come_in_order_in_pages_and_any_text_is_a_key(world):
    keys = ["", "%", "'; DROP TABLE states; --", "A", "a", "a/b", "a~b", "é", "🌱"]
    async with runtime(world, entities=[Notes, Hooked]) as rt:
        for key in reversed(keys):
            await rt.entity(Notes, key).ask(Notes.add, key)
        await rt.entity(Hooked, "of another class").ask(Notes.add, 1)
        found = await rt.keys(Notes, limit=1)
        while page := await rt.keys(Notes, after=found[-1], limit=4):
            found += page
        assert found == keys
        for bad in (7, "a\0", "x" * 513):
            with pytest.raises(EncodingError, match="key"):
                rt.entity(Notes, bad)
        with pytest.raises(EncodingError, match="after"):
            await rt.keys(Notes, after=7)


@simulated
async def test_a_closed_runtime_refuses_its_entities_mail(world):
    async with runtime(world) as rt:
        notes = rt.entity(Notes, "a")
    with pytest.raises(ActorStopped):
        notes.tell(Notes.add, 1)
    with pytest.raises(ActorStopped):
        await notes.ask(Notes.read)


def test_a_class_that_cannot_be_an_entity_is_refused_with_the_way_out(world):
    class Untyped(DurableActor):
        pass

    class Twin(Notes, name="Notes"):
        pass

    for classes, text in (([Untyped], "class of its state"), ([Notes, Twin], "its own name")):
        with pytest.raises(DefinitionError, match=text):
            runtime(world, entities=classes)
    with pytest.raises(DefinitionError, match=r"entities=\[Hooked\]"):
        runtime(world).entity(Hooked, "a")
    with pytest.raises(DefinitionError, match="need a store"):
        runtime(world, store=None)
