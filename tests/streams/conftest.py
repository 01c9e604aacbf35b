import zlib

import pytest

from tests.workflows.support import host  # noqa: F401


@pytest.fixture
def anyio_backend(request):
    """Bodies have a loop of their own, so each test takes just one of the host's two."""
    return "asyncio", {"use_uvloop": zlib.crc32(request.node.name.encode()) % 2 == 0}
