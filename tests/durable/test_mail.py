import asyncio
from contextvars import ContextVar

import pytest

from regrow import (
    ActorCrashed,
    DefinitionError,
    Flow,
    Mailbox,
    MailboxFull,
    NotFound,
    Runtime,
    workflow,
)
from regrow.testing import Process, inject
from tests.durable.support import STORE, Notes, runtime
from tests.waiting import simulated


@pytest.mark.parametrize("cut", ["kill", "crash", "shutdown"])
@simulated
async def test_stored_mail_that_is_cut_off_is_delivered_again_in_order(world, cut):
    async def first_life():
        if process.crashes:
            return
        async with runtime(world, shutdown=1) as rt:
            notes = rt.entity(Notes, "a")
            for call in ((Notes.hold,), (Notes.announce, 1), (Notes.announce, 2)):
                await notes.send(*call)
            await asyncio.sleep(1)
            if cut == "kill":
                notes.kill()
                world.gate.set()
            elif cut == "crash":
                await process.crash()

    await (process := Process(first_life))
    world.gate.set()
    async with runtime(world) as rt:
        await asyncio.sleep(1)
        assert world.seen == ["hold", "hold", 1, 2]
        assert await rt.entity(Notes, "a").ask(Notes.read) == ["held", 1, 2]
        assert await rt.stored_dead_letters() == []


@simulated
async def test_an_ask_that_is_cut_off_fails_and_is_not_repeated(world):
    async with runtime(world) as rt:
        notes = rt.entity(Notes, "a")
        asking = asyncio.create_task(notes.ask(Notes.hold))
        await asyncio.sleep(1)
        notes.kill()
        with pytest.raises(ActorCrashed):
            await asking
        assert await notes.ask(Notes.read) == []
    assert world.seen == ["hold"]


@simulated
async def test_clean_shutdowns_never_make_a_dead_letter(world):
    async with runtime(world, shutdown=1) as rt:
        await rt.entity(Notes, "a").send(Notes.hold)
    for _ in range(7):
        async with runtime(world, shutdown=1) as rt:
            await asyncio.sleep(1)
            assert await rt.stored_dead_letters() == []
    assert world.seen == ["hold"] * 8


@simulated
async def test_starts_and_stops_are_not_counted_as_deaths(world):
    async with runtime(world, shutdown=0) as rt:
        await rt.entity(Notes, "a").send(Notes.hold)
    for _ in range(7):
        async with runtime(world, shutdown=0):
            inject("slow_commit")  # so that its turn goes on record, and never comes
            await asyncio.sleep(0.001)
    world.gate.set()
    async with runtime(world) as rt:
        assert await rt.entity(Notes, "a").ask(Notes.read) == ["held"]


@simulated
async def test_mail_that_kills_the_process_five_times_is_buried_and_a_bystander_is_not(world):
    class Deadly(Notes):
        async def poison(self) -> None:
            world.seen.append("poison")
            await asyncio.sleep(0.1)
            await process.crash()

        async def slow(self) -> None:
            await asyncio.sleep(1)
            self.state.lines.append("done")

    async def main():
        async with runtime(world, entities=[Deadly]) as rt:
            if not process.crashes:
                await rt.entity(Deadly, "bystander").send(Deadly.slow)
                await rt.entity(Deadly, "a").send(Deadly.poison)
                await rt.entity(Deadly, "a").send(Notes.add, "behind")
            await asyncio.sleep(60)
            assert await rt.entity(Deadly, "bystander").ask(Notes.read) == ["done"]
            assert await rt.entity(Deadly, "a").ask(Notes.read) == ["behind"]
            return await rt.stored_dead_letters()

    [letter] = await (process := Process(main))
    assert world.seen == ["poison"] * 5
    assert (letter.path, letter.message) == ("/Deadly/a", "poison")
    assert "died 5 times" in letter.reason


@simulated
async def test_mail_whose_handler_crashes_is_kept_and_can_be_delivered_again(world):
    async with runtime(world) as rt:
        await rt.entity(Notes, "a").send(Notes.fail, "crash")
        await rt.entity(Notes, "a").send(Notes.fail, "reject")
    async with runtime(world) as rt:
        [letter] = await rt.stored_dead_letters()
        assert (letter.path, letter.message) == ("/Notes/a", "fail")
        assert letter.kwargs == {"how": "crash"} and "ValueError('broken')" in letter.reason
        await rt.redeliver(letter)
        await asyncio.sleep(1)
        [again] = await rt.stored_dead_letters()
        world.gate.set()
        twice = [rt.redeliver(again), rt.redeliver(again.id)]
        first, second = await asyncio.gather(*twice, return_exceptions=True)
        assert first is None and isinstance(second, NotFound)
        assert await rt.entity(Notes, "a").ask(Notes.read) == ["crash"]
        assert await rt.stored_dead_letters() == []


@simulated
async def test_a_dead_letter_that_two_processes_deliver_again_takes_effect_once(world):
    class Careless(Notes):
        async def fail(self, how: str):
            await super().fail(how)
            return object()  # nobody waits for it, so it need not be storable

    one, other = (runtime(world, entities=[Careless]) for _ in range(2))
    async with one, other:
        await one.entity(Careless, "a").send(Careless.fail, "crash")
        await asyncio.sleep(5)
        [letter] = await one.stored_dead_letters()
        world.gate.set()
        await asyncio.gather(one.redeliver(letter), other.redeliver(letter))
        await asyncio.sleep(5)
        assert await one.entity(Careless, "a").ask(Notes.read) == ["crash"]
        assert await one.stored_dead_letters() == []


tenant = ContextVar("tenant", default="nobody")


@simulated
async def test_a_dead_letter_keeps_its_once_key_and_carried_variables(world):
    class Tenanted(Notes):
        async def note_tenant(self) -> None:
            await self.fail(tenant.get())

    async with runtime(world, entities=[Tenanted], carry=[tenant]) as rt:
        notes = rt.entity(Tenanted, "a")
        tenant.set("first")
        await notes.once("retried").send(Tenanted.note_tenant)
        await notes.once("left").send(Tenanted.note_tenant)
        await asyncio.sleep(1)
        world.gate.set()
        tenant.set("second")
        await notes.once("retried").ask(Tenanted.note_tenant)
        for letter in await rt.stored_dead_letters():
            await rt.redeliver(letter)
        assert await notes.ask(Notes.read) == ["second", "first"]


@simulated
async def test_dead_letters_come_in_pages(world):
    async with runtime(world) as rt:
        for number in range(5):
            rt.entity(Notes, "a").tell(Notes.fail, str(number))
        await asyncio.sleep(1)
        pages = [await rt.stored_dead_letters(limit=2)]
        while pages[-1]:
            pages.append(await rt.stored_dead_letters(after=pages[-1][-1], limit=2))
        assert ["".join(each.kwargs["how"] for each in page) for page in pages] == [
            *("01", "23", "4", "")
        ]
        with pytest.raises(DefinitionError, match="at most 10,000"):
            await rt.stored_dead_letters(limit=10_001)
        with pytest.raises(DefinitionError, match="after"):
            await rt.stored_dead_letters(after="an id")


@simulated
async def test_mail_that_the_new_code_cannot_take_is_buried_and_the_rest_goes_on(world):
    class Changed(Notes, name="Notes"):
        hold = None

        async def announce(self, text: str) -> None: ...

    async with runtime(world, shutdown=1) as rt:
        for call in ((Notes.hold,), (Notes.announce, 1), (Notes.add, 2)):
            await rt.entity(Notes, "a").send(*call)
    async with runtime(world, entities=[Changed]) as rt:
        assert await rt.entity(Changed, "a").ask(Notes.read) == [2]
        gone, unfit = await rt.stored_dead_letters()
        assert "no message 'hold'" in gone.reason and "line" in unfit.reason


@simulated
async def test_a_workflows_ask_takes_effect_once_across_a_crash(world):
    @workflow
    async def visit(flow: Flow) -> int:
        await flow.entity(Notes, "a").ask(Notes.hold)
        return await flow.entity(Notes, "a").ask(Notes.add, "after")

    async def main():
        async with runtime(world, workflows=[visit]) as rt:
            run = await rt.run(visit, "r").start()
            if not process.crashes:
                await asyncio.sleep(1)
                world.gate.set()
                await process.crash()
            return await run.result()

    process = Process(main)
    assert await process == 2


@simulated
async def test_outside_senders_follow_the_mailbox_limit(world):
    class Small(Notes, mailbox=Mailbox(2)):
        pass

    async with runtime(world, entities=[Small]) as rt:
        notes = rt.entity(Small, "a")
        await notes.send(Notes.hold)
        await asyncio.sleep(1)
        notes.tell(Notes.add, 1)
        notes.tell(Notes.add, 2)
        with pytest.raises(MailboxFull):
            notes.tell(Notes.add, "refused")
        sending = asyncio.create_task(notes.send(Notes.add, 3))
        await rt.entity(Small, "b").ask(Notes.pass_on, "a", ["needs no room"])
        await asyncio.sleep(1)
        assert not sending.done()
        world.gate.set()
        await sending
        assert await notes.ask(Notes.read) == ["held", 1, 2, "needs no room", 3]


@simulated
async def test_mail_from_a_client_waits_for_a_process_with_the_code(world):
    async with Runtime(store=STORE) as client:
        for number in range(3):
            await client.entity(Notes, "a").send(Notes.announce, number)
    async with runtime(world):
        await asyncio.sleep(1)
    assert world.seen == [0, 1, 2]
