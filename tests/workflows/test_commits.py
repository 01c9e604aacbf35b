"""Each commit costs an fsync, so what one event sets off must share one."""

import asyncio

import pytest

from regrow import Actor, DurableActor, Flow, Runtime, context, step, workflow
from tests.internals import writer_of

CALLS = 30


@step
async def returns() -> None:
    pass


@step
async def awaits() -> None:
    await asyncio.sleep(0.001)


@step
def in_a_thread() -> None:
    pass


class Helper(Actor):
    async def help(self) -> None:
        pass


@step
async def asks_a_child() -> None:
    await (await context().spawn(Helper)).ask(Helper.help)


@workflow
async def child_run(flow: Flow) -> None:
    await awaits()


class Tally(DurableActor[int]):
    async def add(self) -> None:
        await asyncio.sleep(0.001)
        self.state += 1


def asks_an_entity():
    return Flow.current().entity(Tally, "a").ask(Tally.add)


KINDS = {
    "returns": returns,
    "awaits": awaits,
    "in a thread": in_a_thread,
    "asks a child": asks_a_child,
    "child run": child_run,
    "asks an entity": asks_an_entity,
}


@workflow
async def sequence(flow: Flow, kind: str) -> None:
    for _ in range(CALLS):
        await KINDS[kind]()


@pytest.mark.parametrize("kind", KINDS)
async def test_a_calls_result_shares_a_commit_with_the_start_of_the_next(kind, tmp_path):
    known = {"workflows": [sequence, child_run], "entities": [Tally]}
    async with Runtime(store=tmp_path / "store.db", **known) as runtime:
        commits = []
        writer_of(runtime).on_commit.append(lambda *_: commits.append(None))
        await runtime.run(sequence).execute(kind)
        # On a busy machine a slice may end between the two, which costs one more.
        assert CALLS <= len(commits) < 1.5 * CALLS
