"""What random histories have found, each staged by hand."""

import asyncio
from contextlib import suppress

import pytest

from regrow import (
    Actor,
    Child,
    CircuitBreaker,
    Event,
    Flow,
    RunCancelled,
    Runtime,
    StoreError,
    Subscription,
    Supervisor,
    Topic,
    context,
    step,
    workflow,
)
from regrow.testing import Process, explore, inject, simulate
from tests.simulation.entities import Ledger
from tests.simulation.harness import no_internal_errors


class Effects(list):
    pass


@step(needs={"slot": 1})
async def book(what: str) -> None:
    context().resource(Effects).append(what)
    await asyncio.sleep(5)


@step
async def unbook() -> None:
    context().resource(Effects).append("undone")


@workflow
async def trip(flow: Flow) -> None:
    await book("booked")
    flow.undo(unbook)
    await flow.sleep(1_000)


@workflow
async def bystander(flow: Flow) -> None:
    await book("other")


def agency(effects):
    return Runtime(
        store="trips.db",
        workflows=[trip, bystander],
        resources={Effects: effects},
        capacity={"slot": 1},
        shutdown=1,
    )


@pytest.mark.parametrize(
    "events",
    ["cancel kill", "cancel shutdown", "cancel crash", "queue kill cancel", "kill cancel"],
)
def test_an_effect_is_undone_however_a_cancel_and_a_cut_off_step_meet(events):
    effects, left = Effects(), events.split()

    async def service():
        while True:
            async with agency(effects) as runtime:
                run = await runtime.run(trip, "trip").start()
                while left:
                    await asyncio.sleep(0.5)
                    match left.pop(0):
                        case "cancel":
                            await run.cancel()
                        case "kill":
                            inject("kill", "/$runs/trip/book*")
                        case "queue":  # it takes the slot as soon as that is free
                            await runtime.run(bystander).start()
                        case "crash":
                            await process[0].crash()
                        case "shutdown":
                            break
                else:
                    with pytest.raises(RunCancelled):
                        await run.result()
                    return

    async def main():
        process.append(Process(service))
        await process[0]

    process = []
    simulate(main)
    assert [each for each in effects if each != "other"] == ["booked", "booked", "undone"]


class Parent(Actor):
    async def on_start(self):
        await self.ctx.spawn(Actor)

    async def hang(self):
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.sleep(0.5)


def test_an_actor_with_children_can_outlast_its_shutdown():
    async def main():
        with no_internal_errors():
            async with Runtime(Child("parent", Parent, shutdown=1)) as runtime:
                runtime.ref(Parent, "/parent").tell(Parent.hang)
                await asyncio.sleep(1)
        return asyncio.get_running_loop().time()

    assert simulate(main) == 2.5


def test_a_supervisor_can_give_up_on_a_restart_that_fails():
    starts = []

    class Fragile(Actor):
        async def on_start(self):
            starts.append(self)
            if len(starts) == 2:
                raise OSError

    async def main():
        with no_internal_errors():
            async with Runtime(Supervisor("top", Child("a", Fragile), max_restarts=1)):
                inject("kill", "/top/a")
                await asyncio.sleep(5)

    simulate(main)
    assert len(starts) == 3


news = Topic[int]("news")


async def note(event: Event[int]) -> None:
    context().resource(Effects).append(event.payload)


def test_shutdowns_that_run_out_of_time_do_not_count_as_deaths_of_an_event():
    effects = Effects()
    options = {"store": "news.db", "resources": {Effects: effects}}

    async def main():
        async with Runtime(**options) as runtime:
            await runtime.topic(news).publish(1)
        for _ in range(6):
            with suppress(StoreError):
                async with Runtime(Subscription("reader", news, note), shutdown=1e-3, **options):
                    inject("slow_commit", times=2)
                    await asyncio.sleep(1e-3)
        async with Runtime(Subscription("reader", news, note), **options) as runtime:
            await runtime.topic(news).drain()
            assert not await runtime.stored_dead_letters()

    explore(main, seeds=3, faults=())
    assert set(effects) == {1}


def test_mail_keeps_its_order_when_its_senders_come_and_go_in_one_instant():
    async def main():
        for entries in ("abc", "d"):
            async with Runtime(store="app.db") as client:
                for entry in entries:
                    await client.entity(Ledger, "one").send(Ledger.enter, entry)
        async with Runtime(store="app.db", entities=[Ledger]) as runtime:
            return await runtime.entity(Ledger, "one").ask(Ledger.read)

    assert simulate(main) == list("abcd")


def test_a_process_that_crashes_in_a_trial_call_comes_back_with_a_closed_circuit():
    breaker, states = CircuitBreaker("bank", failures=1, reset=1), []

    async def service():
        states.append(breaker.state)
        if len(states) == 1:
            with suppress(OSError), breaker.guard():
                raise OSError
            await asyncio.sleep(2)
            with breaker.guard():
                await asyncio.Event().wait()

    async def main():
        process = Process(service)
        await asyncio.sleep(5)
        await process.crash()
        await process

    simulate(main)
    assert states == ["closed", "closed"]
