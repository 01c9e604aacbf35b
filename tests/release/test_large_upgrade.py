import shutil
import subprocess

import pytest

from tests.release.large_upgrade import RELEASE, ROOT, prove


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_store_of_many_released_runs_migrates_under_kills_and_its_runs_finish(location):
    known = ["git", "cat-file", "-e", RELEASE]
    if not shutil.which("git") or subprocess.run(known, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the repository's history")
    await prove(location, 1_000)
