"""`regrow_runtime` in a project of its own, under each runner of async tests."""

import os
import subprocess
import sys

import pytest

PROJECT = """
import asyncio
import pytest
import pytest_asyncio
from regrow import Child, DurableActor

stops = []

class Echo(DurableActor[dict[str, int]]):
    async def echo(self, text: str) -> str:
        return text

    async def on_stop(self, error):
        stops.append(error)

async def opened(regrow_runtime):
    return (await regrow_runtime(Child("echo", Echo))).ref(Echo, "/echo")

@pytest_asyncio.fixture
async def echo(regrow_runtime):
    yield (ref := await opened(regrow_runtime))
    assert await ref.ask(Echo.echo, "still open") == "still open"

@pytest.mark.asyncio
async def test_marked(regrow_runtime):
    assert await (await opened(regrow_runtime)).ask(Echo.echo, "a") == "a"

@pytest.mark.asyncio
async def test_through_a_fixture(echo):
    assert await echo.ask(Echo.echo, "a") == "a"

@pytest.mark.asyncio(loop_scope="module")
async def test_on_a_shared_loop(regrow_runtime):
    assert await (await opened(regrow_runtime)).ask(Echo.echo, "a") == "a"

class TestUnmarked:
    @pytest.mark.parametrize("text", ["a"])
    async def test_unmarked(self, regrow_runtime, text):
        assert await (await opened(regrow_runtime)).ask(Echo.echo, text) == text

def test_each_runtime_was_closed(request):
    assert stops == [None] * (request.session.testscollected - 1)
"""


@pytest.mark.parametrize(
    ("mode", "with_anyio"),
    [
        ("strict", True),
        pytest.param("strict", False, marks=pytest.mark.slow),
        pytest.param("auto", True, marks=pytest.mark.slow),
        pytest.param("auto", False, marks=pytest.mark.slow),
    ],
)
def test_the_runtime_fixture_works_under_pytest_asyncio(tmp_path, mode, with_anyio):
    (tmp_path / "test_project.py").write_text(PROJECT)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", f"--asyncio-mode={mode}"]
    command += ["-o", "asyncio_default_fixture_loop_scope=function"]
    command += ["-p", "regrow", "-p", "asyncio", *(["-p", "anyio"] if with_anyio else [])]
    if mode == "strict" and not with_anyio:
        command += ["-k", "not unmarked"]  # nothing would run it
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
