import sys

import pytest

pytest.importorskip("cryptography")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def undisturbed(monkeypatch):
    for name in ("REGROW_STORE", "REGROW_KEY", "REGROW_NEW_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
