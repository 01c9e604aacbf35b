import asyncio
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from regrow.storage import migrations
from regrow.storage.errors import StoreError
from regrow.storage.opening import make_store
from regrow.storage.sqlite import database
from regrow.storage.table import Query
from regrow.storage.tables.actors import STATES
from tests.storage.helpers import batch_of, member, opened, state


@pytest.fixture
def anyio_backend():
    return "asyncio"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def refused(location, message, **options):
    with pytest.raises(StoreError, match=message) as caught:
        await make_store(location, **options).open()
    assert str(location) in str(caught.value)


@pytest.mark.parametrize(
    "spelling", ["~/a b?#.db", "a b?#.db", "sqlite:///a b?#.db", "sqlite:///{}/a%20b?#.db"]
)
async def test_ordinary_spellings_name_the_same_file(spelling, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    async with opened(spelling.format(tmp_path)):
        pass
    assert os.listdir(tmp_path) == ["a b?#.db"]


@pytest.mark.parametrize("content", [b"x", b"Dear diary, " * 1000])
async def test_a_file_that_is_no_database_is_refused_and_untouched(store, content):
    store.write_bytes(content)
    await refused(store, "not a regrow store")
    assert files(store.parent) == {store.name: content}


@pytest.mark.parametrize("mode", ["delete", "wal"])
async def test_another_applications_database_is_refused_and_untouched(store, mode):
    script = f"PRAGMA journal_mode = {mode}; CREATE TABLE theirs (x)"
    crash = f"import os, sqlite3; c = sqlite3.connect({str(store)!r}); c.executescript({script!r})"
    subprocess.run([sys.executable, "-S", "-c", f"{crash}; os._exit(0)"], check=True)
    before = files(store.parent)
    await refused(store, "another application's database")
    assert files(store.parent) == before


async def test_a_path_that_will_not_do_gives_the_cause_and_creates_nothing(store):
    await refused(store / "deeper.db", "folder .* does not exist")
    await refused(store.parent, "is a folder")
    await refused(store, "no store at", create=False)
    await refused(store, "no store at", read_only=True)
    with pytest.raises(StoreError, match="no store for mysql://"):
        make_store("mysql://me:secret@127.0.0.1/db")
    assert files(store.parent) == {}


async def test_a_read_only_store_reads_refuses_writes_and_leaves_no_file(store):
    async with opened(store) as db:
        await db.commit(batch_of(STATES, state("a")))
    before = files(store.parent)
    async with opened(store, read_only=True) as db:
        assert await db.select(Query(STATES)) == [state("a")]
        with pytest.raises(StoreError, match="read-only"):
            await db.commit(batch_of(STATES, state("b")))
    assert files(store.parent) == before


@pytest.mark.parametrize("backend", ["file", "postgres"])
async def test_migrations_run_once_in_order_and_a_newer_format_is_refused(
    backend, store, request, monkeypatch
):
    location = store if backend == "file" else request.getfixturevalue("postgres_url")
    async with opened(location) as db:
        await db.commit(batch_of(STATES, state("a", 1)))
    released = migrations.MIGRATIONS

    def release(*statements):
        added = [migrations.Migration([sql], [sql]) for sql in statements]
        monkeypatch.setattr(migrations, "MIGRATIONS", released + added)

    add, double = "UPDATE states SET version = version + 1", "UPDATE states SET version = version*2"
    release(add, "UPDATE missing SET x = 1")
    await refused(location, "missing")
    release(add, double)
    await refused(location, "Start a runtime on it once", read_only=True)
    for _ in range(2):
        async with opened(location) as db:
            assert await db.select(Query(STATES)) == [state("a", 4)]
    release()
    before = files(store.parent)
    await refused(location, "Upgrade regrow")
    assert files(store.parent) == before


@pytest.mark.parametrize("backend", ["file", "postgres"])
async def test_several_that_create_one_store_at_once_all_get_it(backend, tmp_path, request):
    async def join(location):
        async with member(location, client=True) as process:
            return process.ownership.epoch

    locations = [tmp_path / f"{n}.db" for n in range(4)]
    for location in locations if backend == "file" else [request.getfixturevalue("postgres_url")]:
        assert sorted(await asyncio.gather(*(join(location) for _ in range(4)))) == [1, 2, 3, 4]


@pytest.mark.parametrize(("options", "level"), [({}, 2), ({"sync": "normal"}, 1)])
async def test_commits_are_synced_unless_asked_otherwise(store, options, level):
    async with opened(store, **options) as db:
        assert await db._writing.run(lambda db: db.value("PRAGMA synchronous")) == level
        assert await db._writing.run(lambda db: db.value("PRAGMA journal_mode")) == "wal"


async def test_the_log_shrinks_again_after_a_long_reader(store, monkeypatch):
    monkeypatch.setattr(database, "WAL_LIMIT_BYTES", 200_000)
    log = Path(f"{store}-wal")
    async with opened(store, sync="normal") as db:
        with closing(sqlite3.connect(store)) as reader:
            reader.executescript("BEGIN; SELECT * FROM states")
            await db.commit(batch_of(STATES, state("a", payload=bytes(500_000))))
            assert log.stat().st_size > 500_000
        await db.commit(batch_of(STATES, state("b", payload=bytes(60_000))))
        assert log.stat().st_size < 200_000


def test_a_store_that_is_never_closed_does_not_hold_up_the_exit(store):
    program = (
        "import asyncio, sys; from regrow.storage.opening import make_store;"
        "store = make_store(sys.argv[1]); asyncio.run(store.open())"
    )
    subprocess.run([sys.executable, "-c", program, store], check=True, timeout=60)


UNPRIVILEGED = """
import asyncio, os, sys
from regrow.storage.errors import StoreError
from regrow.storage.opening import make_store

async def attempt(name, **options):
    store = make_store(name, **options)
    try:
        await store.open()
        print("opened")
    except StoreError as error:
        print(error)
    await store.close()

async def main():
    os.chdir(sys.argv[1])
    await attempt("a.db")
    os.chmod("a.db", 0o444)
    os.chmod(".", 0o555)
    if os.getuid() == 0:  # root may write anything
        os.setuid(65534)
    await attempt("a.db")
    await attempt("b.db")
    await attempt("a.db", read_only=True)

asyncio.run(main())
"""


def test_a_file_or_folder_without_write_permission_is_named_and_can_still_be_read():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", UNPRIVILEGED, folder]
        _, file, new, reading = subprocess.check_output(command, text=True).splitlines()
        assert os.listdir(folder) == ["a.db"]
    assert "a.db is read-only" in file
    assert "b.db cannot be created" in new
    assert reading == "opened"
