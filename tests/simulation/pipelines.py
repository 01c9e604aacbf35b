"""Random pipelines, whose workers fail, hang and are killed. Promises 1 and 5."""

import asyncio
import random
from collections import Counter
from functools import partial

from regrow import ActorCrashed, Budget, Pipeline, Rejected, Runtime, StepFailed
from tests.simulation.harness import (
    RETRY,
    a_while,
    as_a_guest,
    chance,
    dawdle,
    no_internal_errors,
    some_scheduling,
    within,
)

FATAL = ("reject", "break", "hang")


class Stage:
    """What a map or a filter does to each number, and what it has seen."""

    def __init__(self, name, numbers):
        self.name, self.workers = name, random.choice((1, 1, 2, 4))
        self.kind = random.choice(("map", "map", "filter"))
        manners = ["well"] * 30 + ["flaky"] * 4 + [*FATAL] + ["drop"] * 8 * (self.kind == "filter")
        self.manners = {number: random.choice(manners) for number in numbers}
        self.attempts, self.inside, self.most_inside = Counter(), 0, 0

    def add_to(self, pipeline):
        options = {"concurrency": self.workers, "retry": RETRY, "budget": Budget(time=10)}
        return getattr(pipeline, self.kind)(self.work, name=self.name, **options)

    async def work(self, item):
        number, trail = item
        manner = self.manners[number]
        self.attempts[number] += 1
        self.inside += 1
        self.most_inside = max(self.most_inside, self.inside)
        try:
            await (asyncio.Event().wait() if manner == "hang" else dawdle())
        finally:
            self.inside -= 1
        if manner == "reject":
            raise Rejected(self.name)
        if manner == "break" or (manner == "flaky" and self.attempts[number] == 1):
            raise OSError(self.name)
        return manner != "drop" if self.kind == "filter" else (number, trail + self.name)

    def check(self, arriving, stats, letters):
        """Of a pipeline that went to its end. Returns the numbers that it passed on."""
        failing = [number for number in arriving if self.manners[number] in FATAL]
        dropped = [number for number in arriving if self.manners[number] == "drop"]
        passing = [number for number in arriving if number not in failing + dropped]
        counted = stats.received, stats.passed, stats.dropped, stats.failed
        assert counted == tuple(map(len, (arriving, passing, dropped, failing))), stats
        assert sorted(self.attempts) == arriving, f"{self.name} saw {self.attempts}"
        assert self.attempts.total() <= stats.received + stats.retries, stats
        buried = sorted(each.args[0][0] for each in letters if each.message == self.name)
        assert buried == failing, f"{self.name} buried {buried}, and not {failing}"
        for number in failing:
            assert self.manners[number] == "reject" or self.attempts[number] >= RETRY.attempts
        return passing


async def pipelines():
    numbers, queue = list(range(random.randint(0, 24))), random.choice((1, 2, 64))
    stages = [Stage(name, numbers) for name in "abc"[: random.randint(1, 3)]]
    ordered, raises, source_fails, size = (
        chance(0.5),
        chance(0.2),
        chance(0.1),
        random.randint(1, 4),
    )
    batches, closed = [], []

    async def source():
        try:
            for number in numbers:
                if chance(0.2):
                    await dawdle()
                yield number, ""
                # Each stage holds its queue, and its workers' items with their places.
                ahead = number + 1 - len(stages[0].attempts)
                assert ahead <= queue + stages[0].workers + 1, f"the source is {ahead} ahead"
            if source_fails:
                raise LookupError("the source")
        finally:
            closed.append(True)

    pipeline = Pipeline(
        "line", source(), queue=queue, ordered=ordered, errors="raise" if raises else "skip"
    )
    for stage in stages:
        pipeline = stage.add_to(pipeline)
    pipeline = pipeline.batch(size, within=random.choice((None, 0.1)))
    pipeline = pipeline.map(partial(list.append, batches), name="out")
    patience, error, killed = a_while() if chance(0.1) else None, None, []
    with no_internal_errors():
        async with within(20_000), as_a_guest(Runtime(scheduling=some_scheduling())) as runtime:
            runtime.subscribe(killed.append, "crashed")
            try:
                async with asyncio.timeout(patience):
                    await pipeline.run(runtime)
            except (ActorCrashed, LookupError, Rejected, StepFailed, TimeoutError) as raised:
                error = raised
            assert not any(stage.inside for stage in stages), "a worker outlasted the run"
            letters = runtime.dead_letters()

    out = [number for batch in batches for number, _ in batch]
    trail = "".join(stage.name for stage in stages if stage.kind == "map")
    assert all(1 <= len(batch) <= size for batch in batches), batches
    assert all(its == trail for batch in batches for _, its in batch), batches
    assert len(set(out)) == len(out), f"twice: {out}"
    assert all(stage.most_inside <= stage.workers for stage in stages)
    assert all(stage.manners[number] in ("well", "flaky") for stage in stages for number in out)
    assert closed or not stages[0].attempts, "the source was left open"
    if ordered or all(stage.workers == 1 for stage in stages):
        assert out == sorted(out), f"out of order: {out}"
    match error:
        case ActorCrashed():
            assert any(each.path == "/line" for each in killed), error
        case TimeoutError():
            assert patience is not None
        case Rejected() | StepFailed():
            assert raises and any(s.manners[n] in FATAL for s in stages for n in s.attempts), error
        case _:
            assert (error is not None) == source_fails, error
            for stage in stages:
                numbers = stage.check(numbers, pipeline.stats()[stage.name], letters)
                assert not (raises and pipeline.stats()[stage.name].failed), "it went on"
            assert sorted(out) == numbers, f"{out} came out, and not {numbers}"
