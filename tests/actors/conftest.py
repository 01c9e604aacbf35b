import pytest

from regrow import Runtime
from tests.actors.support import no_internal_failures, script  # noqa: F401


@pytest.fixture
async def runtime():
    async with Runtime() as opened:
        yield opened
