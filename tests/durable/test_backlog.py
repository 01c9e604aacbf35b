"""Stored mail waits in the store, and not in memory. Pages are made small here, to have many."""

import asyncio
import random

import pytest

from regrow import Child, Deadlock, Mailbox, Runtime
from regrow.actors.durable import backlog, cell, entities, scanner
from regrow.actors.mail import inbox, timers
from regrow.testing import Process, simulate
from tests.durable.support import STORE, Notes, World, loaded, runtime
from tests.waiting import simulated

PAGE = 16
WOKEN = 8


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(backlog, "PAGE_MESSAGES", PAGE)
    monkeypatch.setattr(cell, "PAGE_MESSAGES", PAGE)
    monkeypatch.setattr(inbox, "_PAGE", PAGE)
    monkeypatch.setattr(scanner, "_PAGE", PAGE)
    monkeypatch.setattr(entities, "_FEWEST_WOKEN", WOKEN)


class Gauge(Notes):
    async def measure(self, number: int) -> None:
        [me] = [each for each in self.world.runtime.actors() if each.ref == self.ctx.me]
        self.world.seen.append((number, me.queued))

    async def flood(self, count: int, named: bool) -> None:
        target = self.ctx.ref(Gauge, "/sink") if named else self.ctx.entity(Gauge, "sink")
        target.tell(Notes.hold)
        for number in range(count):
            target.tell(Gauge.measure, number)

    async def fan_out(self, count: int) -> None:
        for number in range(count):
            self.ctx.entity(Gauge, f"k{number}").tell(Gauge.linger, number)

    async def linger(self, number: int) -> None:
        self.world.seen.append((number, len(loaded(self.world.runtime))))
        await asyncio.sleep(1)

    async def set_alarm(self, number: int) -> None:
        self.ctx.after(10, Gauge.linger, number)

    async def ask_myself(self) -> None:
        await self.world.gate.wait()
        with pytest.raises(Deadlock):
            await self.ctx.me.ask(Notes.read)
        self.world.seen.append("found")


def gauged(world, **options):
    world.runtime = runtime(world, Child("sink", Gauge), entities=[Gauge], **options)
    return world.runtime


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_a_flood_from_a_durable_sender_is_read_in_as_the_mailbox_drains(
    world, named, restart
):
    async def finish(rt):
        sink = rt.ref(Gauge, "/sink") if named else rt.entity(Gauge, "sink")
        world.gate.set()
        await sink.ask(Gauge.measure, 150)  # which must not overtake what is in the store

    async with gauged(world, shutdown=1) as rt:
        await rt.entity(Gauge, "source").ask(Gauge.flood, 150, named)
        if not restart:
            await finish(rt)
    if restart:
        async with gauged(world) as rt:
            await finish(rt)
    numbers, queued = zip(*(each for each in world.seen if each != "hold"), strict=True)
    assert numbers == tuple(range(151))
    assert max(queued) <= PAGE + 1


@simulated
async def test_large_letters_come_in_smaller_pages(world, monkeypatch):
    monkeypatch.setattr(cell, "PAGE_BYTES", 4_000)
    async with gauged(world) as rt:
        await rt.entity(Gauge, "sink").send(Notes.hold)
        lines = [f"{number:1000}" for number in range(12)]
        await rt.entity(Gauge, "source").ask(Notes.pass_on, "sink", lines)
        assert loaded(rt)["/Gauge/sink"].queued <= 5
        world.gate.set()
        assert await rt.entity(Gauge, "sink").ask(Notes.read) == ["held", *lines]


@pytest.mark.parametrize("sender", ["entity", "host", "client"])
@simulated
async def test_mail_for_many_entities_wakes_only_so_many_at_a_time(world, sender):
    if sender == "client":
        async with Runtime(store=STORE) as client:
            for number in range(60):
                client.entity(Gauge, f"k{number}").tell(Gauge.linger, number)
    async with gauged(world, max_entities=4) as rt:
        if sender == "entity":
            await rt.entity(Gauge, "source").ask(Gauge.fan_out, 60)
        for number in range(60 if sender == "host" else 0):
            await rt.entity(Gauge, f"k{number}").send(Gauge.linger, number)
        await rt.entity(Gauge, "k59").ask(Notes.read)
        assert 59 in dict(world.seen)  # an asker need not wait for its turn, and overtakes nothing
        await asyncio.sleep(30)
    numbers, in_memory = zip(*world.seen, strict=True)
    assert sorted(numbers) == list(range(60))
    assert max(in_memory) <= 2 * WOKEN + 1  # those at rest leave a moment later


@simulated
async def test_timers_that_are_all_overdue_fire_only_so_many_at_a_time(world, monkeypatch):
    monkeypatch.setattr(timers, "_MOST_FIRED", WOKEN)
    monkeypatch.setattr(timers, "_WINDOW", PAGE)
    async with gauged(world) as rt:
        for number in range(60):
            rt.entity(Gauge, f"k{number}").tell(Gauge.set_alarm, number)
    await asyncio.sleep(60)
    async with gauged(world, max_entities=4):
        await asyncio.sleep(30)
    numbers, in_memory = zip(*world.seen, strict=True)
    assert sorted(numbers) == list(range(60))
    assert max(in_memory) <= 2 * WOKEN


@simulated
async def test_a_deadlock_is_found_behind_a_backlog(world):
    async with gauged(world) as rt:
        await rt.entity(Gauge, "sink").send(Gauge.ask_myself)
        await rt.entity(Gauge, "source").ask(Notes.pass_on, "sink", list(range(40)))
        world.gate.set()
        await asyncio.sleep(5)
    assert world.seen == ["found", *range(40)]


@pytest.mark.parametrize("seed", range(4))
def test_each_letter_is_handled_or_dropped_once_while_a_backlog_is_read(seed):
    class Lossy(Notes, mailbox=Mailbox(2, "drop_old")):
        pass

    async def main():
        async with runtime(World(), entities=[Lossy]) as rt:
            sink = rt.entity(Lossy, "sink")
            await rt.entity(Lossy, "source").ask(Notes.pass_on, "sink", list(range(80)))
            for number in range(80, 140):
                sink.tell(Notes.announce, number)
                await asyncio.sleep(0)
            await asyncio.sleep(1)
            dropped = [each.kwargs["line"] for each in await rt.stored_dead_letters()]
            assert dropped
            assert sorted(await sink.ask(Notes.read) + dropped) == list(range(140))

    simulate(main, seed=seed)


class Relay(Notes, idle=0.01):
    async def burst(self, first: int, count: int, pause: float) -> None:
        for number in range(first, first + count):
            for key in ("sink", f"leaf{number % 12}"):
                self.ctx.entity(Relay, key).tell(Relay.take, f"{self.ctx.key} {number}")
        await asyncio.sleep(pause)  # so that newer letters of others are stored first

    async def take(self, line: str) -> None:
        self.state.lines.append(line)
        await asyncio.sleep(0.001)


@pytest.mark.parametrize("seed", range(6))
def test_each_senders_order_holds_and_nothing_is_doubled_under_faults(seed):
    async def sender(rt, name):
        chance = random.Random(f"{seed} {name}")
        for first in range(0, 30, 10):
            relay = rt.entity(Relay, name).once(str(first))
            await relay.send(Relay.burst, first, 10, chance.random() / 20)

    async def service():
        async with runtime(World(), entities=[Relay], max_entities=2) as rt:
            await asyncio.gather(*(sender(rt, name) for name in "abc"))
            await asyncio.sleep(500)
            for key, numbers in [("sink", range(30))] + [
                (f"leaf{first}", range(first, 30, 12)) for first in range(12)
            ]:
                lines = await rt.entity(Relay, key).ask(Notes.read)
                by_sender = sorted(lines, key=lambda line: line[0])
                assert by_sender == [f"{name} {number}" for name in "abc" for number in numbers]

    async def main():
        await Process(service)

    simulate(main, seed=seed, faults="all")
