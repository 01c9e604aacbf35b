"""A command is taken or refused alike, whether or not a worker is up when it is sent."""

import asyncio

import pytest

from regrow import Conflict, Flow, RegrowError, Runtime, Signal, workflow
from regrow.testing import simulate, until_idle
from tests.workflows.support import ONCE, World, do

go = Signal[int]("go")


@workflow
async def job(flow: Flow, how: str) -> int:
    if how == "undone":
        flow.undo(lambda: do("undo"))
    if how == "parent":
        return await job("failed")
    if how in ("failed", "undone"):
        await do.using(retry=ONCE)("fragile")
    return await flow.wait(go)


COMMANDS = {
    "signal": lambda run, _: run.signal(go, 2),
    "same key": lambda run, _: run.signal(go, 2, key="k"),
    "new key": lambda run, _: run.signal(go, 2, key="other"),
    "same start": lambda run, how: run.start(how),
    "other start": lambda run, _: run.start("other"),
    **{
        name: lambda run, _, name=name: getattr(run, name)()
        for name in ("pause", "resume", "cancel", "abandon", "retry")
    },
}


def outcome(how, commands, *, worker):
    """What each command raised, and where the run stands once a worker has had them all."""

    async def main():
        world = World()
        world.failures["fragile"] = [OSError()]
        options = {"store": "a.db", "resources": {World: world}}
        id = "r~1.1" if how == "child" else "r"
        async with Runtime(workflows=[job], **options) as runtime:
            run = await runtime.run(job, "r").start("parent" if how == "child" else how)
            if how == "completed":
                await run.signal(go, 1, key="k")
            elif how == "cancelled":
                await run.abandon()
            await until_idle(runtime)
        raised = []
        async with Runtime(workflows=[job] * worker, **options) as runtime:
            for command in commands:
                try:
                    await COMMANDS[command](runtime.run(job, id), how)
                except RegrowError as error:
                    raised.append((command, type(error)))
        async with Runtime(workflows=[job], **options) as runtime:
            await asyncio.sleep(1)
            return raised, await runtime.run(job, id).status(), await runtime.stored_dead_letters()

    return simulate(main)


@pytest.mark.parametrize("how", ["waiting", "completed", "cancelled", "failed", "undone", "child"])
@pytest.mark.slow
def test_each_command_has_the_same_outcome_with_no_worker_up(how):
    alone = {name: outcome(how, [name], worker=False) for name in COMMANDS}
    assert alone == {name: outcome(how, [name], worker=True) for name in COMMANDS}


@pytest.mark.parametrize(
    ("how", "commands", "status"),
    [
        ("completed", ["same key"], "completed"),
        ("waiting", ["same key", "same key"], "completed"),
        ("cancelled", ["abandon"], "cancelled"),
        ("failed", ["retry", "signal"], "completed"),
        ("failed", ["retry", "pause"], "paused"),
    ],
)
def test_a_repeat_and_what_follows_a_retry_are_taken_with_no_worker_up(how, commands, status):
    assert outcome(how, commands, worker=False) == ([], status, [])


def test_what_a_worker_is_sure_to_refuse_is_refused_at_once():
    raised, _, dead = outcome("undone", ["retry", "signal", "other start"], worker=False)
    assert ([kind for _, kind in raised], dead) == ([Conflict] * 3, [])
