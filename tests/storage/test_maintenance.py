import asyncio
import os

import pytest

from regrow.storage.batch import Batch
from regrow.storage.errors import StoreError
from regrow.storage.maintenance import backup, copy, verify
from regrow.storage.table import Query
from regrow.storage.tables.actors import INBOX, MAIL, STATES
from tests.storage.helpers import batch_of, inbox, letter, member, opened, state


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["file", "postgres"])
def location(request, store):
    return store if request.param == "file" else request.getfixturevalue("postgres_url")


async def test_a_backup_of_a_busy_store_shows_one_instant(location, tmp_path):
    folder = tmp_path / "back ups"
    folder.mkdir()
    async with member(location) as a:

        async def write():
            for n in range(10**9):
                a.writer.put(STATES, state(str(n)))
                a.writer.put(MAIL, letter(str(n)))
                if n > 300:
                    await a.writer.committed()

        task = asyncio.create_task(write())
        await asyncio.sleep(0)
        await a.writer.committed()
        counts = await backup(a.store, folder / "copy.db")
        task.cancel()
        with pytest.raises(StoreError, match="already exists"):
            await backup(a.store, folder / "copy.db")
        with pytest.raises(StoreError, match="No such file"):
            await backup(a.store, folder / "missing" / "copy.db")
    assert os.listdir(folder) == ["copy.db"]
    assert counts["states"] == counts["mail"] > 300
    async with opened(folder / "copy.db") as restored:
        assert await restored.count(Query(MAIL)) == {(): counts["mail"]}
        assert await verify(restored) == await restored.members() == []


async def test_verify_names_each_damaged_value(location):
    async with opened(location) as db:
        await db.commit(batch_of(STATES, *(state(str(n)) for n in range(100))))
        await db.commit(batch_of(STATES, state("77")._replace(state=b"scrambled")))
        [problem] = await verify(db)
    assert (problem.table, problem.key) == ("states", ("Account", "77"))
    assert "checksum" in problem.text


async def test_verify_reports_a_damaged_page(store):
    async with opened(store) as db:
        await db.commit(batch_of(STATES, state("needle")))
    content = bytearray(store.read_bytes())
    page = content.index(b"needle") // 4096 * 4096
    content[page : page + 4096] = bytes(4096)
    store.write_bytes(content)
    async with opened(store) as db:
        assert {problem.table for problem in await verify(db)} == {None, "states"}


async def test_a_copy_there_and_back_keeps_rows_epochs_and_serial_numbers(location, tmp_path):
    rows = [state(str(n), payload=bytes(n)) for n in range(100)]
    async with (
        opened(tmp_path / "first.db") as first,
        opened(location) as second,
        opened(tmp_path / "third.db") as third,
    ):
        epoch = await first.join(client=False)
        await first.commit(batch_of(STATES, *rows))
        await first.commit(batch_of(INBOX, inbox("kept"), inbox("read")))
        batch = Batch()
        batch.delete(INBOX, (2,))
        await first.commit(batch)
        with pytest.raises(StoreError, match=f"in use by process {os.getpid()}"):
            await copy(first, second)
        await first.leave()
        assert (await copy(first, second))["states"] == 100
        await copy(second, third)
        with pytest.raises(StoreError, match="not empty"):
            await copy(first, second)
        for db in (second, third):
            assert sorted(await db.select(Query(STATES))) == sorted(rows)
            assert await db.join(client=False) > epoch
            await db.commit(batch_of(INBOX, inbox("new")))
            assert [row.number for row in await db.select(Query(INBOX, order=["number"]))] == [1, 3]


async def test_the_file_gives_space_back_in_steps(store):
    async with opened(store, sync="normal") as db:
        await db.commit(
            batch_of(STATES, *(state(str(n), payload=bytes(50_000)) for n in range(99)))
        )
        assert store.stat().st_size > 4_000_000
        batch = Batch()
        batch.delete(STATES, ("Account",))
        await db.commit(batch)
        steps = 1
        while await db.compact():
            steps += 1
        assert steps > 1
        assert store.stat().st_size < 500_000
