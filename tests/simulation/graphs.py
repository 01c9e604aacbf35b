"""Random graphs with joins, conditions, fallbacks and undo. Promises 3 and 4."""

import asyncio
import random
from collections import defaultdict
from contextlib import suppress
from functools import partial

from regrow import Flow, Graph, Rejected, RunCancelled, RunFailed, Runtime, context, step, workflow
from tests.simulation.harness import (
    RETRY,
    UNSURE,
    audit,
    chance,
    dawdle,
    insist,
    legal_transitions,
    no_internal_errors,
    serve,
    some_encryption,
    some_scheduling,
    within,
)
from tests.simulation.topics import Desk


class Calls(defaultdict):
    """By what was done and to which node, in the order of first attempts: its keys and inputs."""

    def note(self, what, name, inputs=()):
        self[what, name].add((context().key, tuple(inputs)))


@step(retry=RETRY, needs={"slot": 1})
async def work(name: str, manner: str, inputs: list[str | None]) -> str:
    calls = context().resource(Calls)
    is_first = ("work", name) not in calls
    calls.note("work", name, inputs)
    await dawdle()
    if manner == "reject":
        raise Rejected(name)
    if manner == "break" or (manner == "flaky" and is_first):
        raise OSError(name)
    return "" if manner == "false" else name


@step(retry=RETRY)
async def make_do(name: str, manner: str, inputs: list[str | None]) -> str:
    context().resource(Calls).note("fallback", name, inputs)
    await dawdle()
    return name


@step(retry=RETRY)
async def take_back(name: str) -> None:
    context().resource(Calls).note("undo", name)
    await dawdle()


@workflow
async def delegate(flow: Flow, name: str, manner: str, inputs: list[str | None]) -> str:
    return await work(name, manner, inputs)


class Plan:
    """One node, and what it would do if nothing failed or was cancelled."""

    def __init__(self, graph, earlier):
        self.name = f"n{len(earlier)}"
        self.parents = random.sample(earlier, random.randint(0, min(3, len(earlier))))
        self.join = random.choice(("all", "all", "any", len(self.parents) // 2 + 1))
        self.join = self.join if self.parents else "all"
        self.gate = random.choice(earlier) if earlier and chance(0.3) else None
        self.manner = random.choice(["well"] * 7 + ["false", "false", "flaky", "reject", "break"])
        self.falls_back = self.manner in ("reject", "break") and chance(0.6)
        self.fails = self.manner in ("reject", "break") and not self.falls_back
        self.value = "" if self.manner == "false" else self.name
        self.has_undo = bool(self.value) and chance(0.6)
        self.is_child = chance(0.15)
        self.node = graph.add(
            self.name,
            delegate if self.is_child else work,
            *(self.name, self.manner, [each.node for each in self.parents]),
            when=self.gate and self.gate.node,
            join=self.join,
            fallback=make_do if self.falls_back or (chance(0.2) and not self.fails) else None,
            undo=take_back if self.has_undo else None,
        )
        able = sum(each.runs for each in self.parents)
        self.needed = {"all": max(able, 1), "any": 1}.get(self.join, self.join)
        opened = self.gate is None or (self.gate.runs and bool(self.gate.value))
        self.runs = opened and (not self.parents or able >= self.needed)

    def check(self, calls, status):
        name, order = self.name, list(calls)
        worked, fell_back, undone = ((what, name) in calls for what in ("work", "fallback", "undo"))
        assert self.runs or not worked, f"{name} ran, and was to be skipped"
        assert self.falls_back or not fell_back, f"{name} fell back, and had not failed"
        if status == "completed":
            assert (worked, fell_back) == (self.runs, self.runs and self.falls_back), name
            assert not undone, f"{name} was undone in a run that completed"
        elif self.has_undo and (fell_back or (worked and self.manner == "well")):
            # A child run that is cancelled has no result, and undoes its own work.
            assert undone or (self.is_child and not fell_back), f"{name} was not undone"
        assert not undone or (worked and not self.fails), f"{name} was undone, and never done"
        for _, inputs in calls.get(("work", name), ()):
            given = [e for e, value in zip(self.parents, inputs, strict=True) if value is not None]
            assert [value for value in inputs if value is not None] == [e.value for e in given]
            assert not self.parents or len(given) >= self.needed, f"{name} began with {inputs}"
            for each in (*given, *filter(None, [self.gate])):
                assert not each.fails and order.index(("work", each.name)) < order.index(
                    ("work", name)
                )
                if undone and each.has_undo:
                    assert ("undo", each.name) in order[order.index(("undo", name)) :], order


async def graphs():
    graph, plans, calls = Graph[None]("random"), [], Calls(set)
    for _ in range(random.randint(3, 9)):
        plans.append(Plan(graph, plans))
    make_runtime = partial(
        Runtime,
        store="graphs.db",
        workflows=[graph],
        entities=[Desk],
        resources={Calls: calls},
        capacity={"slot": random.choice((1, 2, 100))},
        encryption=some_encryption(),
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )
    cancels = chance(0.2)

    async def start(runtime):
        await insist(runtime.run(graph, "run").start)

    async def cancel(runtime):
        await start(runtime)
        await dawdle()
        with suppress(*UNSURE):
            await runtime.run(graph, "run").cancel()

    with legal_transitions(), no_internal_errors():
        client = [start, cancel if cancels else start, start]
        await serve(make_runtime, [client], lambda _: asyncio.sleep(random.choice((0, 1, 10))))
        async with audit(make_runtime, Desk) as runtime, within(1_000):
            await start(runtime)
            with suppress(Rejected, RunFailed, RunCancelled):
                result = await insist(runtime.run(graph, "run").result)
            await asyncio.sleep(100)
            statuses = {run.id: run.status for run in await runtime.runs()}

    status, doomed = statuses["run"], any(each.runs and each.fails for each in plans)
    assert status in ("failed" if doomed else "completed", *["cancelled"] * cancels), status
    assert set(statuses.values()) <= {"completed", "failed", "cancelled"}, statuses
    if status == "completed":
        assert result == {each.name: each.value for each in plans if each.runs}, result
    assert all(len(ways) == 1 for ways in calls.values()), f"a node was called twice: {calls}"
    for each in plans:
        each.check(calls, status)
