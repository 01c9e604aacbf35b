"""What a library that a body calls can rely on."""

import asyncio
import json
import socket
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import httpx
import pytest
from sqlalchemy.util import await_only, greenlet_spawn

from regrow import Flow, RunFailed, RunStuck, step, workflow
from tests.workflows.support import ONCE


async def test_the_current_flow_is_that_of_the_body_and_none_in_a_step(host):
    async def current():
        return Flow.current()

    @step
    async def has_none() -> bool:
        return Flow.current() is None

    @workflow
    async def look(flow: Flow) -> list[bool]:
        return [await asyncio.create_task(current()) is flow, await has_none()]

    assert await (await host.start(look)).result() == [True, True]
    assert Flow.current() is None


async def test_the_generation_rises_with_each_continue_as_new(host):
    @workflow
    async def again(flow: Flow, seen: list[int]) -> list[int]:
        if len(seen) == 3:
            return seen
        flow.continue_as_new([*seen, flow.generation])

    assert await (await host.start(again, [])).result() == [1, 2, 3]


class AtOnce(Executor):
    def submit(self, function, *args):
        future = Future()
        try:
            future.set_result(function(*args))
        except ValueError as error:
            future.set_exception(error)
        return future


class OwnPool(ThreadPoolExecutor):
    pass


async def test_an_executor_that_calls_at_once_works_in_a_body(host):
    @workflow
    async def parse(flow: Flow) -> int:
        loop = asyncio.get_running_loop()
        with pytest.raises(ValueError, match="seven"):
            await loop.run_in_executor(AtOnce(), int, "seven")
        return await loop.run_in_executor(AtOnce(), int, "7")

    assert await (await host.start(parse)).result() == 7


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, OwnPool])
async def test_a_pool_of_threads_is_refused_before_it_runs_the_function(host, kind):
    ran = []

    @workflow
    async def pooled(flow: Flow) -> None:
        await asyncio.get_running_loop().run_in_executor(pool, ran.append, 1)

    with kind(1) as pool, pytest.raises(RunStuck, match="awaits a thread"):
        await (await host.start(pooled)).result()
    assert ran == []


async def fetches(url):
    async with httpx.AsyncClient(trust_env=False) as client:
        await client.get(url)


async def queries(url):
    await greenlet_spawn(await_only, asyncio.Event().wait())  # as a driver waits for its answer


async def parses(url):
    json.loads(url)


@pytest.mark.parametrize(("mistake", "lines_down"), [(fetches, 2), (queries, 1), (parses, 1)])
async def test_a_stuck_run_names_the_users_line_and_not_the_librarys(host, mistake, lines_down):
    @workflow
    async def job(flow: Flow, url: str) -> None:
        await mistake(url)

    line = f"test_libraries_in_a_body.py:{mistake.__code__.co_firstlineno + lines_down}"
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(RunStuck, match=line):
        await (await host.start(job, f"http://127.0.0.1:{server.getsockname()[1]}")).result()


async def test_a_failed_attempt_names_the_users_line_and_not_the_librarys(host):
    @step(retry=ONCE)
    async def parse() -> None:
        await parses("{")

    @workflow
    async def job(flow: Flow) -> None:
        await parse()

    run = await host.start(job)
    with pytest.raises(RunFailed):
        await run.result()
    assert f"{__file__}:{parses.__code__.co_firstlineno + 1}" in await run.explain()
