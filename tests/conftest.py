import signal

import pytest

from tests.postgres import (  # noqa: F401
    pooled_url,
    postgres_cluster,
    postgres_standby,
    postgres_url,
    session_pooled_url,
    start_pooler,
)

pytest_plugins = ["tests.timeouts"]

# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["stock", "uvloop"])
def anyio_backend(request):
    """Async tests run on both event loops."""
    return "asyncio", {"use_uvloop": request.param == "uvloop"}


@pytest.fixture
def store(tmp_path):
    """The path of a SQLite store that does not exist yet."""
    return tmp_path / "a store.db"


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    """A store of each kind that does not exist yet. A test may also ask for "pooled"."""
    name = "store" if request.param == "sqlite" else f"{request.param}_url"
    return str(request.getfixturevalue(name))
