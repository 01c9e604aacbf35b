"""Which line a run's calls are placed at, when a library stands between the body and the call."""

import sys
import types

import pytest

LIBRARY = """
import asyncio

async def call(step):
    await step("a")

async def call_in_a_task(step):
    await asyncio.gather(call(step))
"""
APPLICATION = """
import library
from regrow import workflow
from tests.workflows.support import do

@workflow
async def body(flow, way: str) -> None:
    await getattr(library, way)(do)
"""


@pytest.mark.parametrize("way", ["call", "call_in_a_task"])
@pytest.mark.parametrize("folder", ["/source", "/site-packages"])
async def test_a_step_that_a_library_calls_is_placed_in_the_application(
    host, monkeypatch, folder, way
):
    for place, name, source in ("/site-packages", "library", LIBRARY), (folder, "app", APPLICATION):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        module.__file__ = f"{place}/{name}.py"
        exec(compile(source, module.__file__, "exec"), vars(module))
    host.world.hold("a")
    run = await host.start(module.body, way)
    await host.world.begun("a")
    assert f"Step do at {folder}/app.py:8 " in await run.explain()
