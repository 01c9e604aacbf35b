import pytest


@pytest.fixture(autouse=True)
def own_seeds(monkeypatch):
    """These tests count trials, so `--regrow-seeds` must not reach them."""
    monkeypatch.setattr("_regrow_pytest.seeds", None)
