"""Three workers ask and answer the same questions, and are killed in turn."""

import asyncio
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest

from regrow import Runtime
from tests.cluster.desks import RUNS, ask, closing, desk, notes
from tests.cluster.fleet import until

KILLS = 3


@pytest.mark.slow
async def test_each_question_is_answered_once_though_workers_are_killed(location, tmp_path):
    command = [sys.executable, "-m", "tests.cluster.desks", location, tmp_path]
    start = partial(subprocess.Popen, command, cwd=Path(__file__).parents[2])

    def has_answers(worker):
        assert worker.poll() is None
        return sum(pid == worker.pid for *_, pid in notes(tmp_path, "answers")) >= 12

    async with Runtime(store=location) as client:
        workers = [start() for _ in range(3)]
        try:
            for turn in range(KILLS):
                await until(lambda: all(map(has_answers, workers)))
                workers[turn % 3].kill()
                workers[turn % 3].wait()
                workers[turn % 3] = start()
            await until(lambda: all(map(has_answers, workers)))
            (tmp_path / "enough").touch()
            await until(lambda: len(notes(tmp_path, "idle")) == 3)
            # A killed worker may have left a question that no other has got to.
            last = max(number for _, number, *_ in notes(tmp_path, "answers")) + 1
            every = [(id, number) for id in RUNS for number in range(last + 1)]
            await asyncio.gather(*(ask(client, tmp_path, *each) for each in every))
            for id in RUNS:
                await client.run(desk, id).signal(closing, None)
            results = {id: await client.run(desk, id).result() for id in RUNS}
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()

    answers, keys = defaultdict(set), defaultdict(set)
    for id, number, answer, _ in notes(tmp_path, "answers"):
        answers[id, number].add(answer)
    for id, number, key in notes(tmp_path, "steps"):
        keys[id, number].add(key)
    assert all(len(answers[each]) == len(keys[each]) == 1 for each in every)
    for id, given in results.items():
        heard = [one for number in range(last + 1) for one in answers[id, number]]
        assert given == [one for one in heard if one.startswith("yes")]
