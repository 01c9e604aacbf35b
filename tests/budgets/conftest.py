import pytest

from regrow.runtime.isolation import Isolation


@pytest.fixture
def anyio_backend():
    """These tests spend real time, so they run on one loop unless they ask for both."""
    return "asyncio"


@pytest.fixture
async def isolation():
    made = Isolation({})
    yield made
    await made.close()
