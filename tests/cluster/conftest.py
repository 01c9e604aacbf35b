import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.fleet import Fleet


@pytest.fixture
def anyio_backend():
    """The runtimes are in other processes, so one kind of loop will do here."""
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="session")
def spawn_parent():
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-W", "ignore:This process", "-m", "tests.cluster.worker"]
    with subprocess.Popen(command, stdin=theirs, cwd=Path(__file__).parents[2]), ours:
        theirs.close()
        yield ours


@pytest.fixture
async def fleet(spawn_parent, location, tmp_path):
    fleet = Fleet(spawn_parent, location, tmp_path)
    yield fleet
    await fleet.close()
