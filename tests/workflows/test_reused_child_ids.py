"""A parent may be pruned before its child. The next parent of its id gives that child's id anew."""

import asyncio

import pytest

from regrow import Flow, Question, RunFailed, Runtime, Signal, Stream, workflow
from regrow.workflows.store.removal import remove_run
from tests.actors.test_time_limits import simulated
from tests.internals import writer_of

lines, note, word = Stream[str]("lines"), Signal[str]("note"), Question[str, str]("word")


@workflow(fail_on=[KeyError])
async def child(flow: Flow, first: bool) -> str:
    async def shout(text):
        return text.upper()

    if first:
        flow.write(lines, "old")
        flow.label(age="old")
    await flow.answer(word, shout)
    if first:
        raise KeyError  # so that its signals are kept for a retry
    await flow.sleep(86_400)  # and is loaded again
    return await flow.wait(note, timeout=1)


@workflow
async def parent(flow: Flow, first: bool) -> str:
    return await child(first)


@simulated
async def test_a_child_inherits_nothing_from_an_earlier_one_of_its_id():
    async with Runtime(store=":memory:", workflows=[parent, child]) as runtime:
        run, below = await runtime.run(parent, "p").start(True), runtime.run(child, "p~1.1")
        await asyncio.sleep(1)
        await below.signal(note, "old", key="k")
        await below.signal(note, "older")
        assert await below.ask(word, "old", key="k") == "OLD"
        with pytest.raises(RunFailed):
            await run.result()
        remove_run(writer_of(runtime), "p")  # as pruning does, a batch before the child's turn

        await run.start(False)
        await asyncio.sleep(1)
        found = await below.latest(lines), await runtime.runs(labels={"age": "old"})
        assert (*found, await below.ask(word, "new", key="k")) == (None, [], "NEW")
        await below.signal(note, "new", key="k")
        assert await run.result() == "new"
