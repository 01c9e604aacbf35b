"""In random histories, each commit leaves in the store the journals that were in memory."""

import random
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

from regrow import StoreError
from regrow.storage.batch import Batch
from regrow.storage.sqlite.inline import InlineStore
from regrow.testing import explore
from regrow.workflows.store import journal
from regrow.workflows.store.call_rows import select_calls
from regrow.workflows.store.journal import OPEN, Journal
from tests.simulation.runs import runs


def comparable(row):
    """Less what a journal leaves for a call's next write, and what a replay would work out."""
    if row.status in OPEN and row.kind == "child":
        return row._replace(detail=None)  # its totals
    if row.status == "pending" and row.kind == "step":
        return row._replace(due=None)  # a back-off that is over
    return row


@pytest.mark.parametrize("seeds", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_what_is_read_back_after_a_commit_is_what_was_in_memory(monkeypatch, seeds):
    touched, expected, wrongs, forms, compared = defaultdict(dict), {}, [], set(), Counter()
    store, close, commit = Journal._store, Batch.close, InlineStore.commit

    def stored(self, change, size):
        touched[self._writer._pending][self._run] = self
        forms.add(len(change))
        store(self, change, size)

    def closed(batch):
        expected[batch] = {
            id: [comparable(call.row(id)) for call in each.calls.values()]
            for id, each in touched.pop(batch, {}).items()
        }
        close(batch)

    async def committed(self, batch):
        await commit(self, batch)
        for id, rows in expected.pop(batch, {}).items():
            with suppress(StoreError):
                found = [comparable(row) for row in await select_calls(self, id)]
                compared.update(row.status for row in rows)
                if found != rows:
                    wrongs.append(sorted({*found} ^ {*rows}, key=lambda row: row.number))

    async def main():
        monkeypatch.setattr(journal, "MOST_RECENT_BYTES", random.choice((150, 400, 1_500, 10**6)))
        await runs()
        assert not wrongs, wrongs[0]

    monkeypatch.setattr(Journal, "_store", stored)
    monkeypatch.setattr(Batch, "close", closed)
    monkeypatch.setattr(InlineStore, "commit", committed)
    explore(main, seeds=seeds)
    assert compared["running"] and compared["completed"]
    assert len(forms) == 3
