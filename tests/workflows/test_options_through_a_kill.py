"""What a client asks of a run holds on each store, though the worker is killed under it."""

import asyncio
import sys
from pathlib import Path

import anyio
import pytest

from regrow import Flow, Limit, Retry, RunFailed, Runtime, Signal, context, serve, step, workflow
from tests.waiting import until

go = Signal[None]("go")


@step(retry=Retry(when=lambda error: "for good" not in str(error)))
async def work(name: str) -> None:
    with context().resource(Path).open("a") as ledger:
        ledger.write(f"{name}\n")
    if name == "refused":
        raise OSError("refused for good")


@workflow(limits=[Limit("one", concurrency=1)])
async def queued(flow: Flow, name: str) -> bool:
    replayed = flow.replaying
    await work(name)
    await flow.wait(go)
    return replayed


@workflow(fail_on=(KeyError,))
async def ending(flow: Flow, how: str) -> str:
    with anyio.move_on_after(2):
        await flow.wait(go)
    if how == "fail_on":
        raise KeyError(how)
    await (work("refused") if how == "when" else flow.wait(go))
    return how


async def worker(store, ledger):
    async with Runtime(store=store, workflows=[queued, ending], resources={Path: Path(ledger)}):
        await asyncio.Event().wait()


@pytest.mark.slow
async def test_priorities_deadlines_timers_and_rules_for_errors_outlast_a_kill(location, tmp_path):
    (ledger := tmp_path / "ledger").touch()
    command = sys.executable, "-m", "tests.workflows.test_options_through_a_kill", location, ledger

    async def is_at_rest(run):
        return await run.status() not in ("pending", "running")

    async with Runtime(store=location) as client:
        process = await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parents[2])
        try:
            first = await client.run(queued).start("first")
            await until(lambda: is_at_rest(first))
            later = [await client.run(queued, priority=n).start(f"p{n}") for n in (1, 3, 2)]
            endings = {
                "KeyError": await client.run(ending).start("fail_on"),
                "after 1 attempt": await client.run(ending).start("when"),
                "deadline": await client.run(ending, deadline=4).start("never"),
            }
            await until(lambda: is_at_rest(endings["deadline"]))
            process.kill()
            await process.wait()
            process = await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parents[2])
            for words, run in endings.items():
                with pytest.raises(RunFailed, match=words):
                    await run.result()
            for run in *later, first:
                await run.signal(go, None)
            assert [await run.result() for run in (first, *later)] == [True, False, False, False]
        finally:
            process.kill()
            await process.wait()
    assert [*dict.fromkeys(ledger.read_text().split())] == ["first", "refused", "p3", "p2", "p1"]


if __name__ == "__main__":
    serve(lambda: worker(*sys.argv[1:]))
