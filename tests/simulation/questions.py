"""Random bodies that sleep, time out and answer questions, under crashes and deploys.

Every replay of a body must see the same times and the same timeouts, and every question must be
answered once. Each process has code of its own, which may add timeouts that are never reached.
"""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from functools import partial

import anyio

from regrow import Conflict, Flow, Question, Rejected, Runtime, context, step, workflow
from tests.simulation.harness import (
    RETRY,
    audit,
    chance,
    dawdle,
    insist,
    legal_transitions,
    no_internal_errors,
    serve,
    some_scheduling,
)
from tests.simulation.programs import Stock

NEVER = 50_000  # seconds, which is longer than a scenario
request = Question[int, str]("request")


def a_length():
    return random.choice((0.001, 0.1, 1, 5, 30)) * random.uniform(0.5, 1)


def a_node(depth=0):
    """A part of a body: its kind, its label, a length of time, and its parts."""
    leaves = ("sleep", "step", "step", "answer", "answer")
    limits = ("timeout", "wait_for", "wait", "scope")
    kind = random.choice(leaves if depth == 3 else (*leaves, *limits, *limits, "all", "each"))
    count = 0 if kind in leaves else 1 if kind in limits else random.randint(2, 3)
    label = f"{kind} {random.getrandbits(32):x}"
    return kind, label, a_length(), [a_node(depth + 1) for _ in range(count)]


class Record:
    """What lies outside the processes."""

    def __init__(self):
        self.calls = defaultdict(set)  # by run and question: the keys of its handler's step
        self.answers = defaultdict(set)  # by run and question: what its askers were told


@step(retry=RETRY)
async def toil(label: str, seconds: float, seen: list[str]) -> None:
    """A replay that has `seen` anything else leaves the run stuck."""
    await asyncio.sleep(seconds / 10)


@step(retry=RETRY)
async def decide(number: int) -> str:
    ctx = context()
    ctx.resource(Record).calls[ctx.run_id, number].add(ctx.key)
    await dawdle()
    if number % 3 == 2:
        raise Rejected(f"no {random.random()}")
    return f"yes {random.random()}"


async def limited(kind, seconds, call):
    """Whether `call` ended in time."""
    if kind == "scope":
        with anyio.move_on_after(seconds) as scope:
            await call
        return not scope.cancelled_caught
    if kind == "wait":
        _, late = await asyncio.wait([task := asyncio.create_task(call)], timeout=seconds)
        task.cancel()
        await asyncio.wait([task])
        return not late
    try:
        if kind == "wait_for":
            await asyncio.wait_for(call, seconds)
        else:
            async with asyncio.timeout(seconds):
                await call
    except TimeoutError:
        return False
    return True


def deploy(generations):
    padded = {kind for kind in ("sleep", "step", "answer", "each") if chance(0.3)}

    @workflow(name="clerk")
    async def clerk(flow: Flow, generation: int = 0, given: tuple[str, ...] = ()) -> list[str]:
        clock, answers, seen = asyncio.get_running_loop().time, list(given), []

        async def act(kind, label, seconds, parts):
            if kind == "sleep":
                began = clock()
                await asyncio.sleep(seconds)
                assert clock() - began > seconds - 1e-5, "a sleep ended early"
            elif kind == "step":
                await toil.using(interruptible=seconds < 1)(label, seconds, seen)
            elif kind == "answer":
                with suppress(TimeoutError):
                    answers.append(await flow.answer(request, decide, seconds))
            elif kind == "all":
                async with asyncio.TaskGroup() as group:
                    for part in parts:
                        group.create_task(perform(part))
            elif kind == "each":
                for part in parts:
                    await perform(part)
            else:
                return await limited(kind, seconds, perform(parts[0]))

        async def perform(node):
            async with asyncio.timeout(NEVER) if node[0] in padded else nullcontext():
                outcome = await act(*node)
            seen.append(f"{node[1]}: {outcome} at {clock()}")

        for node in generations[flow.id][generation]:
            await perform(node)
        # A cancelled `wait` leaves its task behind, which may yet answer.
        while left := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(left)
        await toil("end", 0, seen)
        await asyncio.sleep(1)  # long enough to be evicted, and so replayed
        if generation + 1 < len(generations[flow.id]):
            flow.continue_as_new(generation + 1, tuple(answers))
        return answers

    return clerk


async def questions():
    record = Record()
    generations = {
        f"r{number}": [[a_node() for _ in range(3)] for _ in range(random.randint(1, 2))]
        for number in range(random.randint(1, 2))
    }
    scheduling, code = some_scheduling(), {}
    asked = [(id, number) for id in generations for number in range(random.randint(1, 5))]

    def make_runtime(shutdown=None):
        runtime = Runtime(
            store="questions.db",
            workflows=[clerk := deploy(generations)],
            entities=[Stock],
            resources={Record: record},
            scheduling=scheduling,
            shutdown=shutdown or random.choice((0.01, 20)),
        )
        code[runtime] = clerk
        return runtime

    async def ask(id, number, patience, runtime):
        run = runtime.run(code[runtime], id)
        await insist(run.start)
        try:
            async with asyncio.timeout(patience):
                answer = await insist(partial(run.ask, request, number, key=str(number)))
        except TimeoutError:
            return
        except Conflict:
            answer = "none"
        except Rejected as error:
            answer = str(error)
        record.answers[id, number].add(answer)

    async def finish(runtime):
        await asyncio.sleep(a_length())

    def a_client():
        some = random.sample(asked, random.randint(1, len(asked)))
        return [partial(ask, *each, random.choice((None, None, 0.01, 1))) for each in some]

    with legal_transitions(), no_internal_errors():
        await serve(make_runtime, [a_client() for _ in range(3)], finish)
        async with audit(make_runtime, Stock) as runtime:
            for each in asked:
                await ask(*each, None, runtime)
            runs = [runtime.run(code[runtime], id) for id in generations]
            results = {run.id: await insist(run.result) for run in runs}

    for each in asked:
        assert len(record.answers[each]) == 1, f"{each} was told {record.answers[each]}"
        assert len(record.calls[each]) <= 1, f"{each} was handled as {record.calls[each]}"
    for id, given in results.items():
        told = [one for each in asked if each[0] == id for one in record.answers[each]]
        yes = Counter(one for one in told if one.startswith("yes"))
        assert Counter(given) == yes, f"run {id} returned {given}, and told its askers {told}"
