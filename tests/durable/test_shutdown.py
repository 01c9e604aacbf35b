"""What holds for mail while the runtime starts and shuts down."""

import asyncio

import pytest

from regrow import Actor, ActorStopped, Child, DurableActor, Ref, StoreError
from tests.durable.support import Notes, World, runtime
from tests.waiting import simulated


class Teller(Notes):
    async def tell_and_then_ask(self, named: bool) -> None:
        other = self.ctx.ref(Notes, "/other") if named else self.ctx.entity(Teller, "other")
        await asyncio.sleep(1)
        other.tell(Notes.add, "told")
        await self.ctx.save()
        self.world.seen.append(await other.ask(Notes.read))

    async def call_on(self, path: str) -> None:
        await self.ctx.ref(Plain, path).ask(Plain.ping)
        self.state.lines.append("called")


class Plain(Actor):
    async def ping(self): ...


@pytest.mark.parametrize("receiver", ["unloaded", "loaded", "named"])
@simulated
async def test_an_ask_does_not_overtake_a_saved_tell_during_a_shutdown(world, receiver):
    async with runtime(world, Child("other", Notes), entities=[Teller]) as rt:
        if receiver == "loaded":
            await rt.entity(Teller, "other").ask(Notes.read)
        await rt.entity(Teller, "a").send(Teller.tell_and_then_ask, receiver == "named")
    assert world.seen == [["told"]]


@simulated
async def test_mail_that_a_shutdown_puts_off_is_not_overtaken_by_later_mail(world):
    class Sender(Actor):
        async def on_stop(self, error):
            await self.ctx.entity(Teller, "a").send(Teller.call_on, "/plain")
            await asyncio.sleep(1)
            await self.ctx.entity(Teller, "a").send(Notes.add, "later")
            await asyncio.sleep(1)

    plain = Child("plain", Plain)
    async with runtime(world, Child("sender", Sender), plain, entities=[Teller]):
        pass
    async with runtime(world, plain, entities=[Teller]) as rt:
        assert await rt.entity(Teller, "a").ask(Notes.read) == ["called", "later"]
        assert await rt.stored_dead_letters() == []


class Caller(DurableActor[list[Ref[Notes]]]):
    async def remember(self, other: Ref[Notes]) -> None:
        self.state.append(other)

    async def call(self) -> None:
        try:
            await self.state[0].ask(Notes.read)
        except ActorStopped as error:
            self.ctx.resource(World).seen.append(str(error))


@simulated
async def test_an_ask_made_during_the_start_fails_if_no_actor_comes_to_its_path(world):
    class Early(Actor):
        async def on_start(self):
            await self.ctx.entity(Caller, "a").send(Caller.call)
            await asyncio.sleep(1)

    async with runtime(world, Child("gone", Notes), entities=[Caller]) as rt:
        await rt.entity(Caller, "a").ask(Caller.remember, rt.ref(Notes, "/gone"))
    async with runtime(world, Child("early", Early), entities=[Caller]):
        await asyncio.sleep(1)
        assert world.seen == ["No actor runs at /gone."]


@simulated
async def test_a_host_that_cancels_every_task_is_not_kept_waiting_and_loses_no_mail(world):
    async def serve():
        async with runtime(world) as rt:
            await rt.entity(Notes, "a").send(Notes.hold)
            await asyncio.sleep(60)

    before, serving = asyncio.all_tasks(), asyncio.create_task(serve())
    await asyncio.sleep(1)
    for task in asyncio.all_tasks() - before:
        task.cancel()
    with pytest.raises(StoreError, match="Close the runtime before cancelling"):
        await serving
    assert asyncio.get_running_loop().time() < 2
    world.gate.set()
    async with runtime(world) as rt:
        assert await rt.entity(Notes, "a").ask(Notes.read) == ["held"]
