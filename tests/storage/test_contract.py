"""What every store must do."""

import asyncio
import random

import pytest

from regrow.storage import tables
from regrow.storage.batch import Batch
from regrow.storage.errors import BatchRefused, DefinitionError, Fenced, StoreError
from regrow.storage.sqlite.inline import InlineStore
from regrow.storage.table import SHARDS, Query
from regrow.storage.tables.actors import INBOX, MAIL, ONCE, STATES
from tests.storage.helpers import batch_of, inbox, letter, once, opened, state
from tests.waiting import until


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(
    params=[
        "file",
        "memory",
        "inline",
        "postgres",
        "pooled",
        pytest.param("session_pooled", marks=pytest.mark.slow),
    ]
)
async def db(request, store):
    location = {"file": store, "memory": ":memory:", "inline": InlineStore()}.get(request.param)
    location = location or request.getfixturevalue(f"{request.param}_url")
    async with opened(location, sync="normal") as db:
        yield db


async def test_every_table_gives_back_what_was_put(db):
    samples = {str: "é'\"; --😀", int: 2**63 - 1, float: 0.1, bytes: b"\0\xff"}
    for table in tables.TABLES:
        columns = table.columns.values()
        for row in (
            table.row(*(samples[column.type] for column in columns)),
            table.row(*(None if column.nullable else samples[column.type] for column in columns)),
        ):
            batch = Batch()
            batch.put(table, row)
            await db.commit(batch)
            [found] = await db.get(table, [row[: table.key]])
            assert (found, type(found)) == (row, table.row)


async def test_batches_of_any_size_are_written_and_read_in_the_order_asked(db):
    assert await db.get(STATES, []) == []
    for size in (2, 9, 513, 1100):
        rows = [state(str(n), size) for n in range(size)]
        await db.commit(batch_of(STATES, *rows))
        keys = [("Account", "none"), *(row[:2] for row in reversed(rows))]
        assert await db.get(STATES, keys) == [None, *reversed(rows)]
        assert await db.count(Query(STATES)) == {(): size}


async def test_a_batch_has_the_effect_of_its_writes_one_by_one(db):
    chance, model = random.Random(1), {}
    for _ in range(40):
        batch = Batch()
        for _ in range(chance.randrange(1, 40)):
            key, stamp = tuple(chance.choices("abc", k=3)), chance.random()
            action = chance.choices(["put", "update", "delete"], [5, 3, 2])[0]
            if action == "put":
                model[key] = once(*key, stamp)
                batch.put(ONCE, model[key])
            elif action == "update":
                columns = chance.choice([{"created": stamp}, {"message": str(stamp)}])
                batch.update(ONCE, key, dict(columns))
                if key in model:
                    model[key] = model[key]._replace(**columns)
            else:
                prefix = key[: chance.choice([1, 2, 2, 3, 3, 3])]
                batch.delete(ONCE, prefix)
                model = {k: row for k, row in model.items() if k[: len(prefix)] != prefix}
        await db.commit(batch)
        assert sorted(await db.select(Query(ONCE))) == sorted(model.values())


async def test_queries_filter_sort_and_page_alike(db):
    ids = ["A", "a", "a%", "a_b", "ab", "b", "é", "\ud7ff", "\uffff", "😀"]
    rows = [letter(id, once="k" if id == "b" else None, position=n) for n, id in enumerate(ids)]
    await db.commit(batch_of(MAIL, *reversed(rows)))

    async def found(*where, order=("id",), **options):
        return [row.id for row in await db.select(Query(MAIL, where, order, **options))]

    assert await found() == ids
    assert await found(("id", "prefix", "a")) == ["a", "a%", "a_b", "ab"]
    assert await found(("id", "prefix", "a%")) == ["a%"]
    assert await found(("id", "prefix", "\ud7ff")) == ["\ud7ff"]
    assert await found(("id", "prefix", "")) == ids
    assert await found(("id", "contains", "_")) == ["a_b"]
    assert await found(("id", "in", {"b", "z", "\0"})) == ["b"]
    assert await found(("position", "in", range(2))) == ["A", "a"]
    assert await found(("id", "in", [])) == []
    assert await found(("id", "not in", [])) == ids
    assert await found(("position", "not in", range(2))) == [i for i in ids if i not in ("A", "a")]
    assert await found(("position", ">", 1), ("position", "<=", 3)) == ["a%", "a_b"]
    assert await found(("once", "!=", None)) == ["b"]
    assert await found(("once", "=", None)) == await found(("once", "!=", "k")) != []
    assert await found(order=("once", "id"), descending=True, limit=2) == ["b", "😀"]
    assert await found(after=("a",), limit=2) == ["a%", "a_b"]
    assert await found(order=("due", "id"), after=(0.0, "a%"), descending=True) == ["a", "A"]
    [light] = await db.select(Query(MAIL, [("id", "=", "b")], without=["arguments"]))
    assert light == rows[5]._replace(arguments=None)
    assert await db.count(Query(MAIL), ["once"]) == {(None,): 9, ("k",): 1}
    assert await db.count(Query(MAIL, [("id", "=", "z")])) == {(): 0}
    with pytest.raises(DefinitionError, match="no column 'idd'"):
        await found(("idd", "=", "idd"))


async def test_serial_numbers_follow_the_order_of_appends_and_are_never_used_again(db):
    keys = [str(n) for n in range(11)]
    await db.commit(batch_of(INBOX, *map(inbox, keys)))
    rows = await db.select(Query(INBOX, order=["number"]))
    assert [row.key for row in rows] == keys
    batch = batch_of(INBOX, inbox("later"))
    for row in rows:
        batch.delete(INBOX, (row.number,))
    await db.commit(batch)
    [later] = await db.select(Query(INBOX))
    assert later.number > rows[-1].number


async def test_a_repeated_batch_is_applied_once_before_and_after_joining(db):
    for total in (1, 2):
        batch = batch_of(INBOX, inbox("a"))
        await db.commit(batch)
        await db.commit(batch)
        assert await db.count(Query(INBOX)) == {(): total}
        await db.join(client=False)


async def test_a_batch_with_an_unfit_value_leaves_nothing_and_odd_text_is_kept(db):
    for version in (2**63, None, object()):
        batch = batch_of(INBOX, inbox("a"))
        batch.put(STATES, state("a", version))
        with pytest.raises(BatchRefused):
            await db.commit(batch)
    assert await db.count(Query(INBOX)) == {(): 0}
    for key in ("nul\0", "lone\ud800"):
        await db.commit(batch_of(STATES, state(key)))
        [row] = await db.get(STATES, [("Account", key)])
        assert row.key.startswith(key[:3])


async def test_a_member_that_is_no_longer_listed_commits_and_claims_nothing(db):
    first = await db.join(client=False)
    await db.claim([1, 2, 3])
    await db.free([2])
    await db.commit(batch_of(INBOX, inbox("reply", SHARDS + first), inbox("mail")))
    [me] = await db.members()
    assert (me.epoch, me.shards, me.liveness, db.valid()) == (first, {1, 3}, "alive", True)
    await db.leave()
    with pytest.raises(Fenced):
        await db.commit(batch_of(STATES, state("a")))
    with pytest.raises(Fenced):
        await db.claim([1])
    assert await db.members() == await db.select(Query(STATES)) == []
    assert [row.key for row in await db.select(Query(INBOX))] == ["mail"]
    assert await db.join(client=False) > first
    await db.claim([1])
    assert (await db.members())[0].shards == {1}


async def test_a_member_hears_of_new_mail(db):
    await db.join(client=False)
    heard = []
    db.listen(heard.append)
    await db.commit(batch_of(INBOX, inbox("a")))
    await until(lambda: "mail" in heard)


async def test_a_snapshot_does_not_see_later_commits_and_a_failed_load_leaves_nothing(db):
    await db.commit(batch_of(STATES, state("a")))
    async with db.snapshot() as snapshot:
        await db.commit(batch_of(STATES, state("b")))
        assert await snapshot.select(Query(STATES)) == [state("a")]
    with pytest.raises(ZeroDivisionError):
        async with db.load() as loader:
            await loader.add(MAIL, [letter("a")])
            raise ZeroDivisionError
    assert await db.select(Query(MAIL)) == await db.check() == []


async def test_a_cancelled_commit_is_whole_or_absent_and_a_closed_store_says_so(db):
    batch = batch_of(INBOX, inbox("a"), inbox("b"))
    await db.commit(batch_of(INBOX, inbox("first")))
    task = asyncio.create_task(db.commit(batch))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    await db.commit(batch)
    assert await db.count(Query(INBOX)) == {(): 3}
    await db.close()
    with pytest.raises(StoreError, match="not open"):
        await db.select(Query(INBOX))
