"""Whatever its steps do, a run ends within its bound, leaves nothing running, and fits capacity."""

import asyncio
import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass
from random import Random

import pytest

from regrow import Backoff, Budget, Flow, Retry, RunFailed, Runtime, StepFailed, step, workflow
from tests.budgets import work
from tests.waiting import until

TIME, BACKOFF = 0.02, 0.005
STOPPING = 1.0  # what the guarantee allows for stopping an attempt that resists
RUNS, RUN_CAPACITY, CAPACITY = 6, 3, 5
ON_THE_LOOP = ["succeed", "raise", "hang", "spin", "swallow cancels", "swallow interrupts"]
IN_A_THREAD = ["succeed", "raise", "poll", "spin", "swallow interrupts"]


@dataclass(frozen=True)
class Call:
    run: int
    thread: bool
    does: str
    attempts: int
    need: int
    caught: bool


def random_stages(random, run):
    def call():
        thread = random.random() < 0.3
        does = random.choice(IN_A_THREAD if thread else ON_THE_LOOP)
        attempts, need = random.randint(1, 2), random.randint(0, RUN_CAPACITY)
        return Call(run, thread, does, attempts, need, caught=random.random() < 0.8)

    return [[call() for _ in range(random.randint(1, 3))] for _ in range(random.randint(1, 2))]


class Ledger:
    """What the steps' own code holds, which is not what admission believes but what is so."""

    def __init__(self):
        self.held, self.most, self.inside = Counter(), Counter(), 0
        self._lock = threading.Lock()

    def change(self, call, sign):
        with self._lock:
            self.inside += sign
            self.held[call.run] += sign * call.need
            self.held["all"] += sign * call.need
            self.most[call.run] = max(self.most[call.run], self.held[call.run])
            self.most["all"] = max(self.most["all"], self.held["all"])


def act(does):
    if does == "raise":
        raise ValueError(does)
    while does == "poll":
        time.sleep(0.001)
    if does == "swallow interrupts":
        try:
            work.spin()
        except BaseException:
            work.spin()
    if does == "spin":
        work.spin()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
async def test_a_random_workflow_ends_within_its_bound(seed, caplog):
    caplog.set_level(logging.WARNING, "regrow")
    random, ledger, threads = Random(seed), Ledger(), set(threading.enumerate())
    plans = [random_stages(random, run) for run in range(RUNS)]

    @step
    def in_a_thread(call: Call) -> None:
        ledger.change(call, 1)
        try:
            act(call.does)
        finally:
            ledger.change(call, -1)

    @step
    async def on_the_loop(call: Call) -> None:
        ledger.change(call, 1)
        try:
            await asyncio.sleep(0)
            if call.does == "swallow cancels":
                try:
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    await asyncio.sleep(TIME)
            if call.does == "hang":
                await asyncio.Event().wait()
            act(call.does)
        finally:
            ledger.change(call, -1)

    async def perform(call):
        try:
            await (in_a_thread if call.thread else on_the_loop).using(
                retry=Retry(call.attempts, Backoff(first=BACKOFF)),
                budget=Budget(time=TIME),
                needs={"slot": call.need},
            )(call)
        except StepFailed:
            if not call.caught:
                raise

    @workflow(capacity={"slot": RUN_CAPACITY})
    async def job(flow: Flow, stages: list[list[Call]]) -> None:
        for stage in stages:
            await asyncio.gather(*map(perform, stage))

    async def timed(run, stages):
        began = time.monotonic()
        try:
            await run.execute(stages)
        except RunFailed:
            assert not all(call.caught for stage in stages for call in stage)
        return time.monotonic() - began

    async with Runtime(store=":memory:", workflows=[job], capacity={"slot": CAPACITY}) as runtime:
        runs = [runtime.run(job) for _ in plans]
        took = await asyncio.gather(*map(timed, runs, plans))
        walls = [(await run.usage()).wall for run in runs]
        for run, stages, seconds, own in zip(runs, plans, took, walls, strict=True):
            attempts = sum(call.attempts for stage in stages for call in stage)
            assert seconds <= attempts * (TIME + STOPPING + BACKOFF) + sum(walls) - own
            history = await run.history()
            assert sum(record.attempts for record in history) <= attempts
            assert all(record.status != "running" for record in history)
        assert not [actor for actor in runtime.actors() if actor.kind == "step"]
    await until(lambda: set(threading.enumerate()) <= threads)
    assert ledger.inside == 0
    if "abandoned" not in caplog.text:  # on a starved machine, a thread can be slow to stop
        assert RUN_CAPACITY <= ledger.most.pop("all") <= CAPACITY
        assert max(ledger.most.values()) <= RUN_CAPACITY


async def test_a_step_that_swallows_every_cancel_is_abandoned_and_its_run_ends():
    released = asyncio.Event()

    @step(retry=Retry(attempts=1), budget=Budget(time=TIME))
    async def stubborn() -> None:
        while not released.is_set():
            try:
                await released.wait()
            except asyncio.CancelledError:
                pass

    @workflow
    async def job(flow: Flow) -> None:
        await stubborn()

    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        with pytest.raises(RunFailed, match="time budget"):
            await runtime.run(job).execute()
        released.set()
