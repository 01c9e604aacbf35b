import pytest


@pytest.fixture
def anyio_backend():
    """Most of these tests are simulated, and the rest are about the store."""
    return "asyncio", {"use_uvloop": True}
