"""A random body, restarted at random points, has the result and effects of an undisturbed run."""

import asyncio
from collections import Counter
from dataclasses import replace
from random import Random

import msgspec
import pytest

from regrow import DurableActor, Flow, Rejected, Signal, context, step, workflow
from tests.workflows.support import QUICK, Declined, Host, World

go = Signal[int]("go")
RUNS = 12
LEAVES = ("step", "step", "same", "flaky", "declined", "ask", "sleep", "wait", "now")
BRANCHES = ("sequence", "gather", "group", "map", "child", "race")


def random_tree(random, name, depth):
    if depth == 0 or random.random() < 0.15:
        return [random.choice(LEAVES), name]
    below = [random_tree(random, f"{name}.{n}", depth - 1) for n in range(random.randint(2, 3))]
    return [random.choice(BRANCHES), name, *below]


class Count(msgspec.Struct):
    names: list[str] = []


class Book(DurableActor[Count]):
    async def add(self, name: str) -> str:
        self.state.names.append(name)
        return name

    async def names(self) -> list[str]:
        return self.state.names


@step(retry=replace(QUICK, interruptions=100))
async def act(name: str, kind: str = "step") -> str:
    await asyncio.sleep(0.001 * (len(name) % 3))
    if kind == "declined":
        raise Declined(name)
    if kind == "flaky" and context().attempt == 1:
        raise OSError
    if context().resource(World).failures.pop(name, None):
        raise Rejected("out of order")
    return await context().resource(World).do(name)


def undo(flow, name):
    if not flow.id.startswith("no undo"):
        flow.undo(lambda: act(name))


async def evaluate(flow, tree):
    kind, name, *below = tree
    branches = (evaluate(flow, each) for each in below)
    match kind:
        case "step" | "flaky":
            await act(name, kind)
            undo(flow, f"undo {name}")
        case "same":
            await act("same")
        case "declined":
            with pytest.raises(Declined):
                await act(name, kind)
        case "ask":
            await flow.entity(Book, "book").ask(Book.add, name)
        case "sleep":
            await flow.sleep(0.003)
        case "wait":
            await flow.run(program, flow.id).signal(go, 1)
            await flow.wait(go)
        case "for ever":
            await flow.sleep(3600)
        case "now":
            await flow.now()
        case "sequence":
            return [await branch for branch in branches]
        case "gather":
            return list(await asyncio.gather(*branches))
        case "group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(branch) for branch in branches]
            return [task.result() for task in tasks]
        case "map":
            return await flow.map(lambda each: evaluate(flow, each), below, limit=2)
        case "child":
            result = await program(["sequence", name, *below], False)
            undo(flow, f"undo all of {name}")
            return result
        case "race":
            return await flow.race(evaluate(flow, below[0]), flow.sleep(3600))
    return name


@workflow
async def program(flow: Flow, tree: list, fails: bool):
    result = await evaluate(flow, tree)
    if fails:
        raise Rejected(result)
    return result


async def outcome(store, seed, disturbances, cancels=False):
    random, host = Random(seed), Host(store)
    programs = [(random_tree(random, str(n), 3), random.random() < 0.3) for n in range(RUNS)]
    if cancels:
        programs = [(["sequence", tree[1], tree, ["for ever", ""]], False) for tree, _ in programs]
    await host.open(program, entities=[Book], shutdown=0.001)
    try:
        await asyncio.gather(*(host.run(str(n)).start(*each) for n, each in enumerate(programs)))
        for number in range(disturbances):
            if cancels:
                await host.run(str(number % RUNS)).cancel()
            target = len(host.world.events) + random.randint(0, 12)
            for _ in range(20):
                if len(host.world.events) < target:
                    await asyncio.sleep(0.001)
            match random.choice(["crash", "crash", "restart", "kill", "pause"]):
                case "kill":
                    for info in host.runtime.actors():
                        if random.random() < 0.5:
                            info.ref.kill()
                case "pause":
                    runs = [host.run(str(n)) for n in range(RUNS)]
                    await asyncio.gather(*(run.pause() for run in runs), return_exceptions=True)
                    await asyncio.gather(*(run.resume() for run in runs), return_exceptions=True)
                case how:
                    await getattr(host, how)()
        ends = (host.run(str(n)).result() for n in range(RUNS))
        results = await asyncio.gather(*ends, return_exceptions=True)
        asked = await host.runtime.entity(Book, "book").ask(Book.names)
    finally:
        await host.close()
    return list(map(repr, results)), Counter(host.world.done), Counter(asked)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]


@pytest.mark.parametrize("seed", SEEDS)
async def test_restarts_change_neither_the_result_nor_the_effects(tmp_path, seed):
    calm = await outcome(":memory:", seed, 0)
    assert not any(result.startswith("Run") for result in calm[0])
    assert await outcome(tmp_path / "store.db", seed, 12) == calm


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_cancel_among_restarts_leaves_no_effect_that_is_not_undone(tmp_path, seed):
    results, effects, _ = await outcome(tmp_path / "store.db", seed, 12, cancels=True)
    assert all(result.startswith("RunCancelled") for result in results)
    assert all(count == 1 for name, count in effects.items() if name != "same")
    for name in (name for name in effects if name[0].isdigit()):
        parts = name.split(".")
        undos = [f"undo all of {'.'.join(parts[:n])}" for n in range(1, len(parts))]
        assert sum(undo in effects for undo in [f"undo {name}", *undos]) == 1, name


def steps_of(tree):
    kind, name, *below = tree
    below = below[:1] if kind == "race" else below
    return [name] * (kind == "step") + [step for each in below for step in steps_of(each)]


@pytest.mark.parametrize("seed", range(2))
async def test_failures_and_retries_change_neither_the_result_nor_the_effects(host, seed):
    random = Random(seed)
    trees = [random_tree(random, str(n), 3) for n in range(RUNS)]
    await host.open(program, entities=[Book])

    async def play(label):
        before, ids = Counter(host.world.done), [f"no undo, {label} {n}" for n in range(RUNS)]
        await asyncio.gather(*(host.run(ids[n]).start(trees[n], False) for n in range(RUNS)))
        while True:
            ends = (host.run(id).result() for id in ids)
            results = await asyncio.gather(*ends, return_exceptions=True)
            failed = [ids[n] for n in range(RUNS) if isinstance(results[n], Rejected)]
            if not failed:
                return results, Counter(host.world.done) - before
            await asyncio.gather(*(host.run(id).retry() for id in failed))
            if random.random() < 0.5:
                await host.crash()

    calm = await play("calm")
    names = [name for tree in trees for name in steps_of(tree)]
    host.world.failures = dict.fromkeys(random.sample(names, len(names) // 2), True)
    assert await play("rough") == calm and not host.world.failures
    asked = Counter(await host.runtime.entity(Book, "book").ask(Book.names))
    assert set(asked.values()) == {2}
