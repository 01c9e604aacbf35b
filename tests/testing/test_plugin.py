"""pytest in a user's project, with the plugin loaded by its entry point."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "chaos_test.py"
TESTS = """
import random, sys

def test_a_project_that_does_not_use_it_never_imports_it(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("regrow")
    assert not [name for name in sys.modules if name.split(".")[0] == "regrow"]

def test_seeded(regrow_seed):
    assert regrow_seed in (5, 6, 7)

def test_the_explorer_takes_the_same_seeds():
    from regrow.testing import explore, simulate

    async def draw():
        drawn.append(random.random())

    drawn = []
    explore(draw, seeds=100)
    for seed in (5, 6, 7):
        simulate(draw, seed=seed)
    assert drawn[:3] == drawn[3:]
"""


def pytest_in(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-p", "regrow", "-p", "anyio", *arguments],
        cwd=folder,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},  # the others are slow to load
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_it_imports_nothing_unasked_and_passes_on_the_seeds(tmp_path):
    (tmp_path / "test_mine.py").write_text(TESTS)
    output = pytest_in(tmp_path, "--regrow-seed=5", "--regrow-seeds=3")
    assert "test_seeded[seed7] PASSED" in output
    assert "5 passed" in output


@pytest.mark.slow
def test_the_example_passes_in_a_project_with_no_settings(tmp_path):
    (tmp_path / EXAMPLE.name).write_text(EXAMPLE.read_text())
    assert "5 passed" in pytest_in(tmp_path, "-W", "error")
    assert not list(tmp_path.glob("*.db"))
