import asyncio

import pytest

from regrow import Actor, ActorCrashed, ActorStopped, Child, DefinitionError, Runtime, Supervisor
from regrow.testing import Process
from tests.durable.support import STORE, Notes, World, runtime
from tests.waiting import simulated


def shop(world, *children, **options):
    children = children or (Child("a", Notes), Child("b", Notes))
    tree = Supervisor("shop", *children, strategy="one_for_all")
    return runtime(world, tree, entities=(), **options)


@simulated
async def test_a_durable_child_is_stored_under_its_path_and_outlives_restarts(world):
    async with shop(world) as rt:
        a, b = rt.ref(Notes, "/shop/a"), rt.ref(Notes, "/shop/b")
        await a.ask(Notes.add, "a")
        await b.ask(Notes.later, 100, "due")
        with pytest.raises(ActorCrashed):
            await a.ask(Notes.fail, "crash")
        assert await b.once("k").ask(Notes.add, "b") == 1
    async with shop(world) as rt:
        await asyncio.sleep(101)
        assert await rt.ref(Notes, "/shop/a").ask(Notes.read) == ["a"]
        assert await rt.ref(Notes, "/shop/b").ask(Notes.read) == ["b", "due"]


@simulated
async def test_a_childs_stored_mail_outlasts_its_siblings_crash_and_a_shutdown(world):
    async with shop(world, shutdown=1) as rt:
        await rt.ref(Notes, "/shop/b").send(Notes.hold)
        await rt.ref(Notes, "/shop/b").send(Notes.add, "behind")
        await asyncio.sleep(1)
        rt.ref(Notes, "/shop/a").kill()
        await asyncio.sleep(10)
    world.gate.set()
    async with shop(world) as rt:
        assert await rt.ref(Notes, "/shop/b").ask(Notes.read) == ["held", "behind"]
    assert world.seen == ["hold"] * 3


@simulated
async def test_a_send_to_a_child_that_has_yet_to_start_is_stored(world):
    class Early(Actor):
        async def on_start(self):
            if not process.crashes:
                await self.ctx.ref(Notes, "/shop/late").send(Notes.add, "sent")
                await self.ctx.ref(Notes, "/shop/late").once("k").send(Notes.add, "once")
                await process.crash()

    async def main():
        async with shop(world, Child("early", Early), Child("late", Notes)) as rt:
            return await rt.ref(Notes, "/shop/late").ask(Notes.read)

    process = Process(main)
    assert await process == ["sent", "once"]


@simulated
async def test_an_ended_child_refuses_mail_and_its_timers_wait_for_the_next_one(world):
    async with runtime(world) as rt:
        notes = await rt.spawn(Notes, "mine")
        await notes.ask(Notes.later, 5, "due")
        once = notes.once("k")
        await notes.stop()
        with pytest.raises(ActorStopped):
            notes.tell(Notes.add, 1)
        for call in (notes.send, notes.ask, once.ask):
            with pytest.raises(ActorStopped):
                await call(Notes.add, 1)
        await asyncio.sleep(10)
        assert world.seen == []
        assert await (await rt.spawn(Notes, "mine")).ask(Notes.read) == ["due"]


@simulated
async def test_a_child_that_its_supervisor_stops_and_starts_keeps_its_state(world):
    async with shop(world) as rt:
        notes = rt.ref(Notes, "/shop/a")
        notes.tell(Notes.add, 1)
        await rt.supervisor("/shop").stop("a")
        with pytest.raises(ActorStopped):
            await notes.ask(Notes.read)
        await rt.supervisor("/shop").start("a")
        assert await notes.ask(Notes.add, 2) == 2


@simulated
async def test_a_durable_actor_needs_a_name_and_a_store(world):
    async with runtime(world) as rt:
        with pytest.raises(DefinitionError, match="with a name"):
            await rt.spawn(Notes)
    async with Runtime() as rt:
        with pytest.raises(DefinitionError, match="no store"):
            await rt.spawn(Notes, "mine")


class Started(Notes):
    async def on_start(self):
        self.state.lines.append("started")


async def spawn_from_a_client(world, store):
    for starts in (1, 2):
        async with Runtime(store=store, resources={World: world}) as rt:
            both = await asyncio.gather(rt.spawn(Started, "a"), rt.spawn(Started, "b"))
            for notes in both:
                assert await notes.ask(Notes.read) == ["started"] * starts


@simulated
async def test_a_runtime_that_registered_nothing_can_spawn_durable_actors(world):
    await spawn_from_a_client(world, STORE)


def test_it_can_do_so_on_postgresql(world, postgres_url):
    asyncio.run(spawn_from_a_client(world, postgres_url))


@simulated
async def test_a_clients_requests_survive_its_spawning_a_durable_actor(world):
    class Slow(Notes):
        async def answer(self) -> str:
            await asyncio.sleep(10)
            return "answered"

    async with runtime(world, entities=[Slow]), Runtime(store=STORE) as client:
        asking = asyncio.create_task(client.entity(Slow, "a").ask(Slow.answer))
        await asyncio.sleep(1)
        await client.spawn(Notes, "mine")
        assert await asking == "answered"
