import asyncio
import uuid
from dataclasses import dataclass, field

import pytest

from regrow import (
    Actor,
    ActorCrashed,
    Budget,
    BudgetExceeded,
    Child,
    Conflict,
    Deadlock,
    DefinitionError,
    DurableActor,
    EncodingError,
    Flow,
    NotFound,
    Ref,
    Signal,
    workflow,
)
from regrow.testing import Process, inject
from tests.durable.support import Notes, Refused, World, runtime
from tests.waiting import simulated

go = Signal[str]("go")


@workflow
async def waiter(flow: Flow) -> str:
    return await flow.wait(go)


class Bell(Actor):
    async def ring(self, line: str) -> None:
        self.ctx.resource(World).seen.append(f"rang {line}")


class Busy(Notes, budget=Budget(time=100)):
    async def everything(self, ending: str, save: bool = False) -> None:
        await self._effects("first")
        if save:
            await self.ctx.save()
            await self._effects("second")
        if ending == "reject":
            raise Refused("no")
        if ending == "crash":
            raise ValueError("broken")
        if ending == "overrun":
            await asyncio.sleep(1_000)
        if ending == "unstorable":
            self.state.lines.append(object())
        if ending == "wait":
            await self.world.gate.wait()

    async def _effects(self, line):
        self.state.lines.append(line)
        other = self.ctx.entity(Busy, "other")
        other.tell(Notes.add, f"told {line}")
        await other.send(Notes.add, f"sent {line}")
        self.ctx.after(1, Notes.add, f"timer {line}")
        self.ctx.ref(Bell, "/bell").tell(Bell.ring, line)

    async def start_a_run(self, id: str | None, refuse: bool) -> str:
        run = await self.ctx.run(waiter, id).start()
        await run.signal(go, "value")
        if refuse:
            raise Refused("no")
        return run.id

    async def start_and_hold(self) -> None:
        self.world.seen.append((await self.ctx.run(waiter).start()).id)
        await self.world.gate.wait()

    async def wait_for_a_run(self) -> None:
        await self.ctx.run(waiter).execute()

    async def ask_then_refuse(self) -> None:
        await self.ctx.entity(Busy, "other").ask(Notes.add, "asked")
        raise Refused("no")

    async def tell_save_ask(self) -> list[int | str]:
        other = self.ctx.entity(Busy, "other")
        other.tell(Notes.add, "told")
        await self.ctx.save()
        return await other.ask(Notes.read)

    async def ask_myself(self) -> None:
        with pytest.raises(Deadlock, match="/Busy/a"):
            await self.ctx.me.ask(Notes.read)

    async def bad_reply(self) -> int:
        self.state.lines.append("lost")
        return "text"


def busy(world):
    return runtime(world, Child("bell", Bell), entities=[Busy], workflows=[waiter])


async def outcome(rt):
    await asyncio.sleep(5)
    return [await rt.entity(Busy, key).ask(Notes.read) for key in ("a", "other")]


FIRST = [["first", "timer first"], ["told first", "sent first"]]
FAILURES = {
    "reject": Refused,
    "crash": ActorCrashed,
    "overrun": BudgetExceeded,
    "unstorable": EncodingError,
}


@simulated
async def test_state_mail_and_timers_commit_with_the_message(world):
    async with busy(world) as rt:
        await rt.entity(Busy, "a").ask(Busy.everything, "well")
        assert await outcome(rt) == FIRST
    assert world.seen == ["rang first"]


@pytest.mark.parametrize("ending", FAILURES)
@simulated
async def test_a_failed_message_leaves_no_state_mail_or_timer(world, ending):
    async with busy(world) as rt:
        with pytest.raises(FAILURES[ending]):
            await rt.entity(Busy, "a").ask(Busy.everything, ending)
        assert await outcome(rt) == [[], []]
        assert await rt.stored_dead_letters() == []
    assert world.seen == []


@pytest.mark.parametrize("ending", FAILURES)
@simulated
async def test_a_failed_message_rolls_back_to_its_last_save(world, ending):
    async with busy(world) as rt:
        with pytest.raises(FAILURES[ending]):
            await rt.entity(Busy, "a").ask(Busy.everything, ending, save=True)
        assert await outcome(rt) == FIRST
    assert world.seen == ["rang first"]


@simulated
async def test_after_a_crash_a_handler_runs_from_the_top_on_the_saved_state(world):
    async def main():
        async with busy(world) as rt:
            if not process.crashes:
                await rt.entity(Busy, "a").send(Busy.everything, "wait", save=True)
                await asyncio.sleep(0.5)
                world.gate.set()
                await process.crash()
            return await outcome(rt)

    process = Process(main, downtime=0)
    own, other = await process
    assert own[:3] == ["first", "first", "second"]
    assert [line for line in other if "told" in line] == ["told first", "told first", "told second"]


@simulated
async def test_a_restart_begins_from_what_was_handed_to_the_writer(world):
    async with runtime(world) as rt:
        notes = rt.entity(Notes, "a")
        await notes.ask(Notes.add, 0)
        inject("failed_commit", times=8)
        calls = [notes.ask(Notes.add, 1), notes.ask(Notes.fail, "crash"), notes.stop()]
        results = await asyncio.gather(*calls, notes.ask(Notes.read), return_exceptions=True)
        assert results[-1] == [0, 1]


@simulated
async def test_no_reply_is_seen_before_its_commit_and_the_actor_goes_on(world):
    async with runtime(world) as rt:
        notes = rt.entity(Notes, "a")
        await notes.ask(Notes.read)
        inject("failed_commit", times=20)
        calls = [
            notes.ask(Notes.announce, "x"),
            notes.ask(Notes.read),
            notes.ask(Notes.fail, "reject"),
            notes.send(Notes.announce, "y"),
        ]
        tasks = [asyncio.create_task(call) for call in calls]
        await asyncio.sleep(2)
        assert world.seen == ["x", "reject"]  # and not "y", whose letter is not stored yet
        assert not any(task.done() for task in tasks)
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert results[1] == ["x"] and isinstance(results[2], Refused)


@simulated
async def test_mail_for_a_plain_actor_waits_for_the_commit(world):
    async with busy(world) as rt:
        inject("failed_commit", times=20)
        asking = asyncio.create_task(rt.entity(Busy, "a").ask(Busy.everything, "well"))
        await asyncio.sleep(2)
        assert world.seen == []
        await asking
        await asyncio.sleep(1)
        assert world.seen == ["rang first"]


@pytest.mark.parametrize("write", ["mail", "once"])
@simulated
async def test_a_message_that_changes_no_state_is_held_until_its_other_writes_commit(world, write):
    class Forwarder(Notes):
        async def forward(self, mail: bool) -> None:
            self.ctx.ref(Bell, "/bell").tell(Bell.ring, "early")
            await self.pass_on("b", ["passed on"] * mail)

    async with runtime(world, Child("bell", Bell), entities=[Forwarder]) as rt:
        forwarder = rt.entity(Forwarder, "a")
        forwarder = forwarder.once("k") if write == "once" else forwarder
        inject("failed_commit", times=20)
        asking = asyncio.create_task(forwarder.ask(Forwarder.forward, write == "mail"))
        await asyncio.sleep(2)
        assert world.seen == [] and not asking.done()
        await asking
    assert "rang early" in world.seen


@simulated
async def test_a_read_writes_nothing(world):
    async with runtime(world) as rt:
        await rt.entity(Notes, "a").ask(Notes.add, 1)
    async with runtime(world) as rt:
        inject("failed_commit", times=20)
        async with asyncio.timeout(1):
            assert await rt.entity(Notes, "a").ask(Notes.read) == [1]
            assert await rt.entity(Notes, "new").ask(Notes.read) == []
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(rt.entity(Notes, "a").ask(Notes.add, 2), 1)
        assert await rt.keys(Notes) == ["a"]


@dataclass
class Token:
    value: uuid.UUID = field(default_factory=uuid.uuid4)


class Session(DurableActor[Token]):
    async def token(self) -> uuid.UUID:
        return self.state.value


@simulated
async def test_a_random_default_that_was_read_is_the_same_after_a_restart(world):
    async def token():
        async with runtime(world, entities=[Session]) as rt:
            return await rt.entity(Session, "a").ask(Session.token)

    assert await token() == await token()


@simulated
async def test_neither_side_of_an_ask_shares_an_object_with_the_other(world):
    async with runtime(world) as rt:
        notes = rt.entity(Notes, "a")
        (await notes.ask(Notes.read)).append("stray")
        lines = ["kept"]
        notes.tell(Notes.pass_on, "a", lines)
        lines.append("stray")
        await asyncio.sleep(1)
        assert await notes.ask(Notes.read) == ["kept"]


@simulated
async def test_what_cannot_be_stored_is_refused_by_name_and_changes_nothing(world):
    async with busy(world) as rt:
        notes = rt.entity(Busy, "a")
        with pytest.raises(EncodingError, match="line"):
            notes.tell(Notes.add, 1.5)
        with pytest.raises(EncodingError, match="16 MiB"):
            await notes.send(Notes.add, "x" * (17 << 20))
        with pytest.raises(EncodingError, match="reply of /Busy/a to bad_reply"):
            await notes.ask(Busy.bad_reply)
        with pytest.raises(EncodingError, match=r"lines\[1\]"):
            await notes.ask(Busy.everything, "unstorable")
        assert await outcome(rt) == [[], []]


@simulated
async def test_an_ask_from_a_handler_goes_out_at_once(world):
    async with busy(world) as rt:
        notes = rt.entity(Busy, "a")
        with pytest.raises(Refused):
            await notes.ask(Busy.ask_then_refuse)
        assert await notes.ask(Busy.tell_save_ask) == ["asked", "told"]
        await notes.ask(Busy.ask_myself)


@simulated
async def test_a_runs_start_and_signal_commit_with_the_message(world):
    async with busy(world) as rt:
        notes = rt.entity(Busy, "a")
        with pytest.raises(Refused):
            await notes.ask(Busy.start_a_run, "dropped", True)
        with pytest.raises(NotFound):
            await rt.run(waiter, "dropped").status()
        id = await notes.ask(Busy.start_a_run, None, False)
        assert await rt.run(waiter, id).result() == "value"
        with pytest.raises(ActorCrashed) as crash:
            await notes.ask(Busy.wait_for_a_run)
        assert isinstance(crash.value.__cause__, DefinitionError)


@simulated
async def test_a_message_that_is_delivered_again_derives_the_same_run_id(world):
    async with busy(world) as rt:
        notes = rt.entity(Busy, "a")
        await notes.send(Busy.start_and_hold)
        await asyncio.sleep(1)
        notes.kill()
        world.gate.set()
        await asyncio.sleep(1)
        [run] = await rt.runs()
        assert world.seen == [run.id, run.id]


@simulated
async def test_once_repeats_the_first_reply_even_at_the_same_time_or_after_a_restart(world):
    async with runtime(world) as rt:
        once = rt.entity(Notes, "a").once("k")
        assert await asyncio.gather(*(once.ask(Notes.add, n) for n in range(3))) == [1, 1, 1]
    async with runtime(world) as rt:
        notes = rt.entity(Notes, "a")
        notes.once("k").tell(Notes.add, 3)
        await notes.once("k").send(Notes.add, 4)
        assert await notes.once("k").ask(Notes.add, 5) == 1
        assert await notes.once("another").ask(Notes.add, 6) == 2
        assert await rt.entity(Notes, "b").once("k").ask(Notes.read) == []
        with pytest.raises(Conflict, match="'k' for add"):
            await notes.once("k").ask(Notes.read)


@pytest.mark.parametrize(("how", "runs"), [("reject", 1), ("crash", 2)])
@simulated
async def test_once_remembers_a_refusal_and_not_a_crash(world, how, runs):
    async with runtime(world) as rt:
        for _ in range(2):
            with pytest.raises(FAILURES[how]):
                await rt.entity(Notes, "a").once("k").ask(Notes.fail, how)
    assert len(world.seen) == runs


@dataclass
class Friend:
    ref: Ref[Notes] | None = None


class Fan(DurableActor[Friend]):
    async def follow(self, ref: Ref[Notes]) -> None:
        self.state.ref = ref

    async def greet(self) -> Ref[Notes]:
        self.state.ref.tell(Notes.add, "hello")
        return self.state.ref


@pytest.mark.parametrize("named", [False, True])
@simulated
async def test_only_a_durable_actors_ref_can_be_stored(world, named):
    def friend(rt):
        return rt.ref(Notes, "/notes") if named else rt.entity(Notes, "a")

    children = Child("bell", Bell), Child("notes", Notes)
    async with runtime(world, *children, entities=[Fan, Notes]) as rt:
        await rt.entity(Fan, "f").ask(Fan.follow, friend(rt))
        with pytest.raises(EncodingError, match="/bell"):
            await rt.entity(Fan, "f").ask(Fan.follow, rt.ref(Bell, "/bell"))
    async with runtime(world, *children, entities=[Fan, Notes]) as rt:
        ref = await rt.entity(Fan, "f").ask(Fan.greet)
        assert ref == friend(rt)
        assert await ref.ask(Notes.read) == ["hello"]
