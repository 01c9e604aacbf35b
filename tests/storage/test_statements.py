"""However a batch is cut into statements, it means the same."""

import pytest

from regrow.storage.batch import Batch
from regrow.storage.errors import Fenced
from regrow.storage.sqlite import statements
from regrow.storage.table import Query
from regrow.storage.tables.actors import INBOX, MAIL, STATES
from regrow.storage.tables.runs import CALL_CHANGES, CallChangesRow
from tests.storage.helpers import batch_of, inbox, letter, opened, state

WRITES = {
    "put": lambda batch, key: batch.put(STATES, state(key, 2)),
    "update": lambda batch, key: batch.update(STATES, ("Account", key), {"version": 2}),
    "delete": lambda batch, key: batch.delete(STATES, ("Account", key)),
    "clear": lambda batch, key: batch.delete(STATES, ("Account",)),
    "append": lambda batch, key: batch.append(INBOX, inbox(key)),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def member():
    async with opened(":memory:") as store:
        store.epoch = await store.join(client=False)
        yield store


def batch_with(kinds, count):
    batch = Batch()
    for kind in kinds:
        for key in range(count):
            WRITES[kind](batch, str(key))
    return batch


def test_the_changes_of_a_few_hundred_journals_are_one_statement_on_a_new_connection():
    rows = [CallChangesRow(str(run), 1, b"") for run in range(400)]
    changes = batch_of(CALL_CHANGES, *rows).changes.values()
    assert len([*statements.writing(changes, statements.most_values(0))]) == 1


@pytest.mark.parametrize(
    "kinds", [*([kind] for kind in WRITES), ["update", "append"]], ids="+".join
)
async def test_no_kind_or_number_of_writes_gets_past_the_fence(member, kinds):
    rows = [state(key) for key in sorted(map(str, range(70)))]
    await member.commit(batch_of(STATES, *rows))
    await member.evict([member.epoch])
    for count in (1, 2, 3, 64, 70, 600):
        with pytest.raises(Fenced):
            await member.commit(batch_with(kinds, count))
    assert await member.select(Query(STATES, order=["key"])) == rows
    assert await member.select(Query(INBOX)) == []


async def test_a_member_whose_writes_change_no_row_is_not_fenced(member):
    for kind in ("update", "delete", "clear"):
        for count in (1, 3, 70):
            await member.commit(batch_with([kind], count))
    assert await member.select(Query(STATES)) == []


async def test_the_rows_that_pad_a_statement_touch_nothing(member):
    zero = state("0", kind="0")
    await member.commit(batch_of(STATES, zero))
    for kind in ("put", "update", "delete", "append"):
        await member.commit(batch_with([kind], 5))
    assert await member.select(Query(STATES)) == [zero]
    assert [row.key for row in await member.select(Query(INBOX, order=["number"]))] == [*"01234"]


async def test_none_and_empty_bytes_stay_apart_in_puts_and_updates(member):
    rows = [letter(id)._replace(reply_to=b"", period=1.0) for id in "abc"]
    await member.commit(batch_of(MAIL, *rows))
    batch = Batch()
    for id in "ab":
        batch.update(MAIL, (id,), {"reply_to": None, "period": None, "baggage": b""})
    await member.commit(batch)
    changed = [row._replace(reply_to=None, period=None, baggage=b"") for row in rows[:2]]
    found = await member.select(Query(MAIL, order=["id"]))
    assert (found, type(found[2].reply_to)) == ([*changed, rows[2]], bytes)
    assert await member.count(Query(MAIL, [("reply_to", "=", None)])) == {(): 2}
