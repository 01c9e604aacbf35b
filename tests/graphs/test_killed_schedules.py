"""Stored schedules, delays and deletes on real workers, which are killed."""

import asyncio
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from regrow import Flow, Runtime, Schedule, context, step, workflow

PERIOD = 0.25
NAMES = [f"customer {number}" for number in range(8)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@step
def record(path: str) -> None:
    with Path(path).open("a") as file:
        file.write(f"{context().run_id}|{context().key}\n")


@workflow
async def job(flow: Flow, path: str) -> None:
    await record(path)


async def work(store):
    async with Runtime(store=store, workflows=[job]):
        print("up", flush=True)
        await asyncio.to_thread(sys.stdin.read)


@pytest.mark.slow
async def test_each_tick_starts_one_run_while_workers_are_killed(location, tmp_path):
    path, workers = tmp_path / "effects", []

    async def start_worker():
        command = [sys.executable, "-m", "tests.graphs.test_killed_schedules", location]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        root = Path(__file__).parents[2]
        workers.append(await asyncio.create_subprocess_exec(*command, cwd=root, **pipes))
        assert await workers[-1].stdout.readline() == b"up\n"

    async def all_tick_again():
        for name, count in [(name, len(await client.ticks(name, limit=999))) for name in NAMES]:
            while len(await client.ticks(name, limit=999)) == count:
                await asyncio.sleep(PERIOD / 2)

    try:
        await start_worker()
        async with Runtime(store=location) as client:
            options = {"every": PERIOD, "missed": "all", "overlap": "allow"}
            for name in NAMES:
                await client.schedule(Schedule(name, job, str(path), **options))
            delayed = await client.run(job, "delayed", delay=1, group="acme").start(str(path))
            for victim in range(3):
                await start_worker()
                await all_tick_again()
                workers[victim].kill()
                await workers[victim].wait()
            await all_tick_again()
            for name in NAMES:
                await client.unschedule(name)
            series = [await client.ticks(name, limit=999) for name in NAMES]
            runs = [delayed, *(client.run(job, tick.run) for ticks in series for tick in ticks)]
            for run in runs:
                await run.result()
            await asyncio.gather(*(run.delete() for run in runs))
            assert await client.runs() == []
    finally:
        for worker in workers:
            worker.stdin.close()
            await worker.communicate()
    for ticks in series:
        gaps = {(b.due - a.due).total_seconds() for a, b in itertools.pairwise(ticks)}
        assert gaps == {PERIOD}
    effects = {tuple(line.split("|")) for line in path.read_text().splitlines()}
    assert sorted(id for id, _ in effects) == sorted(run.id for run in runs)


if __name__ == "__main__":
    asyncio.run(work(sys.argv[1]))
