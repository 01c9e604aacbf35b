import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted(
    path
    for path in (Path(__file__).parents[1] / "examples").glob("*.py")
    if not path.name.endswith("_test.py")  # those are run by pytest, not as scripts
)
# For examples whose outcome no other test checks.
LAST_LINES = {
    "approval.py": "'the budget, with travel' was approved by finance",
    "checkout.py": "8 tea in stock, and orders 17 and 20 are paid",
    "chat_room.py": "* blue left",
    "crawler.py": "Fetched 30 of 30 pages, with 2 restarts",
    "supervised_tree.py": "8 / 4 = 2.0, says instance 2",
}


def test_the_examples_are_found():
    assert LAST_LINES.keys() <= {path.name for path in EXAMPLES}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.slow
def test_an_example_runs_as_a_script_from_any_folder(example, tmp_path):
    done = subprocess.run(
        [sys.executable, example],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.strip()
    if example.name in LAST_LINES:
        assert done.stdout.splitlines()[-1] == LAST_LINES[example.name]
