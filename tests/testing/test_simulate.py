import asyncio
import gc
import os
import random
import threading
import weakref
from datetime import timedelta
from functools import partial

import anyio
import pytest

from regrow import (
    Actor,
    Budget,
    Child,
    DefinitionError,
    Flow,
    Graph,
    Runtime,
    Signal,
    step,
    workflow,
)
from regrow.testing import Process, Standstill, simulate
from tests.testing.support import Counter, Echo, Effects, notes, order, ship, shop


@workflow
async def approval(flow: Flow) -> float:
    began = await flow.now()
    await flow.sleep(timedelta(days=19))
    with pytest.raises(TimeoutError):
        await flow.wait(Signal[bool]("approval"), timeout=timedelta(hours=24))
    return (await flow.now() - began) / timedelta(days=1)


def test_twenty_days_pass_and_no_file_is_made(tmp_path):
    async def main():
        async with Runtime(store=tmp_path / "app.db", workflows=[approval]) as runtime:
            return await runtime.run(approval).execute()

    assert simulate(main) == pytest.approx(20)
    assert not list(tmp_path.iterdir())


async def a_race():
    turns = []

    class Runner(Actor):
        async def go(self):
            turns.append(self.ctx.key)

    async with Runtime(*(Child(name, Runner) for name in "abcd"), store=":memory:") as runtime:
        for name in "abcd":
            runtime.ref(Runner, f"/{name}").tell(Runner.go)
        return turns, runtime._assembly.system.random.random(), random.random()


def test_one_seed_gives_one_history_and_other_seeds_give_others():
    histories = [simulate(a_race, seed=seed) for seed in range(8)]
    assert histories == [simulate(a_race, seed=seed) for seed in range(8)]
    for part in zip(*histories, strict=True):
        assert len(set(map(repr, part))) > 4


def test_the_seed_fixes_the_ids_of_runs():
    async def main():
        async with shop(Effects()) as runtime:
            return runtime.run(order).id

    assert simulate(main, seed=1) == simulate(main, seed=1) != simulate(main, seed=2)


def test_the_random_module_is_put_back():
    before = random.getstate()
    simulate(a_race)
    assert random.getstate() == before


def where() -> list[int]:
    return [os.getpid(), threading.get_ident()]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_step_for_a_thread_or_a_process_runs_inline(isolation):
    @workflow
    async def locate(flow: Flow) -> list[int]:
        return await step(where, isolation=isolation)()

    async def main():
        async with Runtime(store=":memory:", workflows=[locate]) as runtime:
            return await runtime.run(locate).execute(), await asyncio.to_thread(where)

    assert simulate(main) == (where(), where())


def test_asyncio_and_anyio_keep_virtual_time():
    async def main():
        with anyio.move_on_after(3_600):
            async with anyio.create_task_group() as group:
                group.start_soon(anyio.sleep_forever)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 400)
        return asyncio.get_running_loop().time()

    assert simulate(main) == 4_000


def test_a_timer_comes_due_beside_a_task_that_never_rests():
    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                while True:
                    await asyncio.sleep(0)

    simulate(main)


class Clerk(Actor, budget=Budget(time=None)):
    async def consult(self):
        await self.ctx.ref(Clerk, "/oracle").ask(Clerk.ponder)

    async def ponder(self):
        await asyncio.Event().wait()


def test_a_standstill_fails_at_once_and_says_who_waits_for_whom():
    async def main():
        children = Child("clerk", Clerk), Child("oracle", Clerk)
        async with Runtime(*children, store=":memory:") as runtime:
            await runtime.ref(Clerk, "/clerk").ask(Clerk.consult)

    with pytest.raises(Standstill) as raised:
        simulate(main)
    text = str(raised.value)
    assert "a task waits in main() on Ref.ask()" in text
    assert "/clerk waits for /oracle to answer ponder" in text
    assert f"/oracle waits in ponder() on Event.wait() at {__file__}:" in text


def test_an_error_comes_with_its_timeline_and_the_line_that_repeats_it():
    async def scenario():
        async with shop(Effects()) as runtime:
            await asyncio.sleep(90_061)
            await runtime.run(order, "one\x1b[2J").execute()
            await runtime.entity(Counter, "a").send(Counter.add)
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine") as raised:
        simulate(scenario, seed=7, faults={"slow_commit": 0})
    text = notes(raised.value)
    assert "1d 01:01:01.000  run one\\x1b[2J: step pay completed (attempt 1)" in text
    assert "commit: mail for /Counter/a\n" in text
    assert "commit: state of /Counter/a\n" in text
    assert "simulate(scenario, seed=7, faults={'slow_commit': 0})" in text


def test_tasks_that_are_left_over_are_cancelled():
    ended = []

    async def linger():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(1)
            ended.append(True)

    async def main():
        ended.append(asyncio.create_task(linger()))
        await asyncio.sleep(0)

    simulate(main)
    assert ended[1:] == [True]


parcel = Graph[None]("parcel")
parcel.add("ship", ship)


def test_nothing_is_kept_of_a_simulation_even_one_that_crashed_while_closing():
    loops = []

    async def service():
        loops.append(weakref.ref(asyncio.get_running_loop()))
        async with Runtime(store="a.db", workflows=[parcel], resources={Effects: []}) as runtime:
            await runtime.run(parcel, "1").execute()
            await runtime.spawn(Echo)

    async def main():
        await Process(service)

    for point in range(1, 9):
        simulate(main, crash_at=point)
    gc.collect()
    assert len(loops) > 8
    assert not any(loop() for loop in loops)


def test_nothing_is_kept_of_a_simulation_whose_body_held_on_to_a_traceback():
    @workflow
    async def job(flow: Flow) -> None:
        try:
            async with asyncio.timeout(1):
                await flow.sleep(2)
        except TimeoutError as error:
            _kept = error  # with its traceback, which has this frame

    async def main():
        async with Runtime(store="a.db", workflows=[job]) as runtime:
            await runtime.run(job).execute()
        return weakref.ref(asyncio.get_running_loop())

    loop = simulate(main)
    gc.collect()
    assert loop() is None


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: simulate(a_race()), "not a call of it"),
        (lambda: simulate(None), "takes an async function"),
        (lambda: simulate(a_race, seed="1"), "whole number"),
        (lambda: simulate(a_race, faults="crush"), "Did you mean 'crash'"),
        (lambda: simulate(a_race, faults={"kill": 2}), "from 0 to 1"),
        (lambda: simulate(partial(asyncio.open_connection, "localhost", 1)), "no sockets"),
        (lambda: Process(a_race), "only in a simulation"),
    ],
)
def test_a_mistake_is_named(call, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        call()


async def test_it_cannot_start_inside_an_event_loop():
    with pytest.raises(DefinitionError, match="plain `def` test"):
        simulate(a_race)
