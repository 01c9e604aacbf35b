import sys

import pytest


@pytest.fixture(autouse=True)
def undisturbed(monkeypatch):
    monkeypatch.delenv("REGROW_STORE", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
