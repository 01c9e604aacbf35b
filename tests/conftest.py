import pytest

from tests.postgres import postgres_cluster, postgres_url  # noqa: F401

pytest_plugins = ["tests.timeouts"]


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
    """A store of each kind that does not exist yet."""
    return str(request.getfixturevalue("store" if request.param == "sqlite" else "postgres_url"))
