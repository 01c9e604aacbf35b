import pytest

from tests.workflows.support import host  # noqa: F401


def pytest_ignore_collect(config):
    """All of these are slow, and so is importing pydantic-ai."""
    return config.getoption("markexpr") == "not slow" or None


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def provider():
    from tests.agents.support import Provider

    with Provider() as provider:
        yield provider
