"""A pytest plugin under which every runtime is eager. `test_eager.py` runs other tests with it."""

import dataclasses

import pytest

from regrow import Runtime, Scheduling


@pytest.fixture(autouse=True)
def eager_runtimes(monkeypatch):
    initialise = Runtime.__init__

    def eagerly(self, *args, scheduling=None, **options):
        scheduling = dataclasses.replace(scheduling or Scheduling(), eager=True)
        initialise(self, *args, scheduling=scheduling, **options)

    monkeypatch.setattr(Runtime, "__init__", eagerly)
