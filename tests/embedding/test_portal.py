import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from regrow import ActorStopped, Child, DefinitionError, Rejected, Runtime
from tests.embedding.steps import request_id
from tests.embedding.test_carry import Diary, echo, service
from tests.monitoring.support import Worker


def test_a_program_with_no_loop_serves_many_threads_each_with_its_own_variables(store):
    runtime = service(store=store)

    def view(id):
        request_id.set(id)
        portal.send(runtime.entity(Diary, "d"), Diary.note)
        return portal.call(runtime.run(echo).execute)

    with runtime.portal() as portal, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(view, "abcdef")) == list("abcdef")
        assert sorted(portal.ask(runtime.entity(Diary, "d"), Diary.recall)) == list("abcdef")
    with pytest.raises(ActorStopped, match="closed"):
        portal.call(runtime.runs)


async def test_a_thread_gets_errors_as_they_are_and_is_told_to_use_a_portal():
    async with Runtime(Child("w", Worker)) as runtime:
        worker = runtime.ref(Worker, "/w")
        with pytest.raises(Rejected):
            await asyncio.to_thread(runtime.portal().ask, worker, Worker.refuse)
        with pytest.raises(DefinitionError, match=r"runtime\.portal\(\)"):
            await asyncio.to_thread(worker.tell, Worker.work)
        with pytest.raises(DefinitionError, match="Await the call instead"):
            runtime.portal().ask(worker, Worker.work)


async def test_closing_the_runtime_releases_a_thread_that_waits():
    waiting = asyncio.Event()

    async def for_ever():
        waiting.set()
        await asyncio.Event().wait()

    async with Runtime() as runtime:
        thread = asyncio.ensure_future(asyncio.to_thread(runtime.portal().call, for_ever))
        await waiting.wait()
    with pytest.raises(ActorStopped):
        await thread
