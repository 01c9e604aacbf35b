import pytest

from tests.postgres import postgres_cluster, postgres_url  # noqa: F401


@pytest.fixture(params=["stock", "uvloop"])
def anyio_backend(request):
    """Async tests run on both event loops."""
    return "asyncio", {"use_uvloop": request.param == "uvloop"}


@pytest.fixture
def store(tmp_path):
    """The path of a SQLite store that does not exist yet."""
    return tmp_path / "a store.db"
