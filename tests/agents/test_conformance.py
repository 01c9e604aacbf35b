"""pydantic-ai's own suite for durable engines, with no cell excused."""

import asyncio
import itertools
import sqlite3
from contextlib import closing

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from regrow import Flow, Runtime, Signal, workflow
from regrow.pydantic_ai import RegrowDurability
from tests.internals import engine_of
from tests.waiting import until

pytestmark = pytest.mark.slow
finish = Signal[None]("finish")


class Engine:
    """It copies the store as each step starts and at the end, and recovers from those copies."""

    name = "regrow"

    def __init__(self, folder):
        self._paths = (folder / f"{number}.db" for number in itertools.count())
        self._copies = {}  # by the steps that had completed, and by None at the end

    def durability(self):
        return RegrowDurability()

    async def run(self, agent, prompt):
        @workflow
        async def converse(flow: Flow, prompt: str) -> str:
            output = (await agent.run(prompt)).output
            await flow.wait(finish)
            return output

        self._workflow, store, completed = converse, next(self._paths), []

        def observe(event):
            if event.kind == "step_started":
                self._copies.setdefault(len(completed), self._copy(store))
            elif event.kind == "step_ended":
                completed.append(event.step)

        async with Runtime(store=store, workflows=[converse], sync="normal") as runtime:
            engine_of(runtime).observers.append(observe)
            run = await runtime.run(converse, "r").start(prompt)

            async def has_answered():
                return "'finish'" in await run.explain() or await run.status() == "stuck"

            await until(has_answered)
            self._copies[None] = self._copy(store)
            return await self._finish(run)

    async def recover(self, run, *, after=None):
        store = self._copy(self._copies[after])
        async with Runtime(store=store, workflows=[self._workflow], sync="normal") as runtime:
            return await self._finish(runtime.run(self._workflow, run.id))

    def _copy(self, store):
        path = next(self._paths)
        with closing(sqlite3.connect(store)) as source, closing(sqlite3.connect(path)) as copy:
            source.backup(copy)
        return path

    async def _finish(self, run):
        await run.signal(finish, None)
        (output,) = await asyncio.gather(run.result(), return_exceptions=True)
        history = await run.history()
        units, failed = (
            [each.name for each in history if each.status == status]
            for status in ("completed", "failed")
        )
        return EngineRun(run.id, output, units, failed=failed)


class TestRegrow(DurableEngineSuite):
    @pytest.fixture
    def engine(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine(tmp_path)
