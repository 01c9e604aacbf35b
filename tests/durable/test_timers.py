import asyncio
import time

import pytest

from regrow import EncodingError
from regrow.actors.mail import timers
from regrow.testing import Process
from tests.durable.support import Notes, Refused, loaded, runtime, sql
from tests.waiting import simulated, until


@simulated
async def test_a_timer_fires_unprompted_and_on_time_after_a_crash(world):
    async def main():
        async with runtime(world) as rt:
            if not process.crashes:
                await rt.entity(Notes, "a").ask(Notes.later, 3_600, "due")
                await process.crash()
            await asyncio.sleep(3_598)
            assert world.seen == [] and not loaded(rt)
            await asyncio.sleep(2)
            assert world.seen == ["due"]

    await (process := Process(main))
    async with runtime(world):
        await asyncio.sleep(10_000)
    assert world.seen == ["due"]


@simulated
async def test_ticks_missed_while_down_count_as_one_and_the_beat_is_kept(world):
    async with runtime(world) as rt:
        await rt.entity(Notes, "a").ask(Notes.repeat, 10)
        await asyncio.sleep(25)
    assert len(world.seen) == 2
    await asyncio.sleep(100)
    async with runtime(world) as rt:
        await asyncio.sleep(4)
        assert len(world.seen) == 3
        await asyncio.sleep(2)
        assert len(world.seen) == 4
        await rt.entity(Notes, "a").ask(Notes.cancel)  # by the handle that its state kept
        await asyncio.sleep(100)
    assert len(world.seen) == 4


@pytest.mark.parametrize("closing", [False, True])
@simulated
async def test_a_timer_that_is_cancelled_with_its_tick_queued_never_runs(world, closing):
    async with runtime(world) as rt:
        notes = rt.entity(Notes, "a")
        for call in ((Notes.repeat, 1), (Notes.hold,), (Notes.cancel,)):
            await notes.send(*call)
        asyncio.get_running_loop().call_later(6, world.gate.set)
        await asyncio.sleep(5 if closing else 10)
    async with runtime(world):
        await asyncio.sleep(10)
    assert world.seen == ["hold"]


@simulated
async def test_a_cancel_is_rolled_back_with_its_message(world):
    class Undecided(Notes):
        async def almost_cancel(self) -> None:
            await self.cancel()
            raise Refused("no")

    async with runtime(world, entities=[Undecided]) as rt:
        await rt.entity(Undecided, "a").ask(Notes.later, 5, "due")
        with pytest.raises(Refused):
            await rt.entity(Undecided, "a").ask(Undecided.almost_cancel)
        await asyncio.sleep(10)
    assert world.seen == ["due"]


@simulated
async def test_a_tick_that_crashes_is_a_dead_letter_and_the_timer_goes_on(world):
    class Flaky(Notes):
        async def begin(self) -> None:
            self.ctx.every(10, Notes.fail, "crash")

    async with runtime(world, entities=[Flaky]) as rt:
        await rt.entity(Flaky, "a").ask(Flaky.begin)
        await asyncio.sleep(25)
        world.gate.set()
        await asyncio.sleep(10)
        assert len(await rt.stored_dead_letters()) == 2
        assert await rt.entity(Flaky, "a").ask(Notes.read) == ["crash"]


@simulated
async def test_a_timer_armed_in_on_start_is_not_stored_and_keeps_nothing_loaded(world):
    class Ticking(Notes, idle=35):
        async def on_start(self):
            self.handle = self.ctx.every(10, Notes.announce, "tick")

        async def keep_handle(self) -> None:
            self.state.timer = self.handle

    for _ in range(2):
        async with runtime(world, entities=[Ticking]) as rt:
            await asyncio.sleep(100)
            with pytest.raises(EncodingError, match="on_start"):
                await rt.entity(Ticking, "a").ask(Ticking.keep_handle)
            await asyncio.sleep(100)
    async with runtime(world, entities=[Ticking]) as rt:
        assert await rt.entity(Ticking, "a").ask(Notes.read) == world.seen == ["tick"] * 6


class Alarms(Notes):
    async def set(self, numbers: list[int]) -> None:
        for number in numbers:
            delay = 0.05 + number * 7 % 250 / 1_000
            self.ctx.after(delay, Alarms.ring, number, time.time() + delay)

    async def ring(self, number: int, due: float) -> None:
        self.world.seen.append((number, time.time() - due))


@pytest.mark.parametrize("anyio_backend", [("asyncio", {"use_uvloop": True})], ids=["uvloop"])
async def test_no_timer_is_early_lost_or_doubled_when_the_clock_is_set_back(
    world, store, monkeypatch, anyio_backend
):
    real, offset = time.time, 0.0
    monkeypatch.setattr(time, "time", lambda: real() + offset)
    monkeypatch.setattr(timers, "_WINDOW", 100)
    monkeypatch.setattr("regrow.actors.clock._LONGEST_NAP", 0.05)

    async def set_alarms(rt, numbers):
        calls = [rt.entity(Alarms, f"k{n}").ask(Alarms.set, numbers[n::10]) for n in range(10)]
        await asyncio.gather(*calls)

    def rang(numbers):
        return set(numbers) <= dict(world.seen).keys()

    before, after = list(range(700)), list(range(700, 1_000))
    async with runtime(world, store=store, entities=[Alarms]) as rt:
        await set_alarms(rt, before)
        await until(lambda: world.seen)
        await rt.entity(Alarms, "far").ask(Notes.later, 600, "not for ten minutes")
        offset = -3_600.0
        await set_alarms(rt, after)
        await until(lambda: rang(after))
    async with runtime(world, store=store, entities=[Alarms]):
        offset = 0.0
        await until(lambda: rang(before))
    assert sorted(number for number, _ in world.seen) == before + after
    # One that had fired already may be handled just after the clock's jump.
    assert all(late >= 0 or -3_600 <= late < -3_000 for _, late in world.seen)
    assert sql(store, "SELECT key FROM mail") == [("far",)]


@simulated
async def test_a_timer_waits_for_the_wall_clock_after_that_is_set_back(world):
    async with runtime(world) as rt:
        clock = rt._open_system().clock
        await rt.entity(Notes, "a").ask(Notes.later, 60, "due")
        wall = clock.wall
        clock.wall = lambda: wall() - 3_600
        await asyncio.sleep(3_659)
        assert world.seen == []
        await asyncio.sleep(2)
        assert world.seen == ["due"]
