import pytest

from tests.durable.support import World


@pytest.fixture
def world():
    return World()
