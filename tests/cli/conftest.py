import sys

import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    """A store of each kind that does not exist yet."""
    return str(request.getfixturevalue("store" if request.param == "sqlite" else "postgres_url"))


@pytest.fixture(autouse=True)
def undisturbed(monkeypatch):
    monkeypatch.delenv("REGROW_STORE", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
