"""What people give as a store: it is understood or refused, and never becomes a stray file."""

import os
from pathlib import Path

import pytest

from regrow.storage.errors import StoreError
from regrow.storage.opening import make_store
from tests.storage.helpers import opened


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("location", "file"),
    [
        ("sqlite:///a.db?check_same_thread=false", "a.db"),
        ("sqlite+aiosqlite:///./a.db?timeout=20&check_same_thread=False", "a.db"),
        ("sqlite:///file:a.db?mode=rwc&uri=true", "a.db"),
        ("sqlite:///{}/a.db?timeout=1", "a.db"),
        ("sqlite:a.db", "a.db"),
        ("sqlite3:///a.db", "a.db"),
        ("file:a.db", "a.db"),
        ("file:{}/a.db", "a.db"),
        ("file://{}/a%20b.db", "a b.db"),
        ("file://localhost{}/a.db", "a.db"),
        ("year=2025.db", "year=2025.db"),
        ("./host=a.db", "host=a.db"),
        ("me@example.org.db", "me@example.org.db"),
        ("12:30.db", "12:30.db"),
        ("user=42", "user=42"),
        ("service=billing.db", "service=billing.db"),
        ("lr=0.1 seed=3", "lr=0.1 seed=3"),
        ("shop:v2@prod.sqlite3", "shop:v2@prod.sqlite3"),
        ("postgres:16.db", "postgres:16.db"),
        ("reset_password=1.db", "reset_password=1.db"),
        ("file::memory:", None),
        ("sqlite::memory:", None),
        ("sqlite:///:memory:?check_same_thread=false", None),
        ("file:name?mode=memory", None),
    ],
)
async def test_a_sqlite_url_or_an_odd_name_means_what_it_says(location, file, tmp_path):
    store = make_store(location.format(tmp_path))
    assert not store.name.startswith("postgresql://")
    async with opened(store):
        pass
    assert os.listdir() == ([file] if file else [])


@pytest.mark.parametrize("folder", ["service=billing", "host=a port=1", "shop:v2@prod", "$HOME"])
async def test_a_folder_that_exists_may_have_any_name(folder):
    os.mkdir(folder)
    store = make_store(f"{folder}/store")
    assert store.name == f"{folder}/store"
    async with opened(store):
        assert "store" in os.listdir(folder)


@pytest.mark.parametrize(
    "location",
    [
        "dbname=shop host=127.0.0.1.db",
        "host=127.0.0.1",
        "host=127.0.0.1 dbname=shop user=me password=secret",
        " dbname=shop password = 'a secret/ b' host=127.0.0.1 user=me",
        "jdbc:postgresql://127.0.0.1/shop?user=me&password=secret",
    ],
)
def test_other_spellings_of_a_postgresql_address_are_understood(location):
    name = make_store(location).name
    assert name.startswith("postgresql://") and "127.0.0.1" in name and "secret" not in name


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "location",
    [
        "Host=127.0.0.1;Database=shop;Username=me;Password=secret",
        "Server=127.0.0.1;Database=shop",
        "Driver={PostgreSQL};Server=127.0.0.1;Pwd=secret",
        "hots=127.0.0.1 password=secret",
        "host=127.0.0.1 password='secret",
        "me:secret@127.0.0.1:5432/shop",
        "me:a/secret@127.0.0.1/shop",
        '"postgresql://me:secret@127.0.0.1/shop"',
        "DATABASE_URL=postgres://me:secret@127.0.0.1/shop",
        "postgresql:shop",
        "/srv/postgresql://me:secret@127.0.0.1/shop",
        "/srv/mysql://me:secret@127.0.0.1/shop",
        "/tmp/host=127.0.0.1 password=secret",
        "hots=127.0.0.1 sslpassword=secret",
        "jdbc:mysql://127.0.0.1/shop?password=secret",
        "jdbc:sqlite:a.db",
        "mysql://me:secret@127.0.0.1/shop",
        "sqlite+pysqlcipher://:secret@/a.db",
        "sqlite:///a.db?key=secret",
        "sqlite:///a.db?mode=ro",
        "file:a.db?nolock=1",
        "file::memory:?cache=shared",
        ":memory",
        ":MEMORY:",
        "$DATABASE_URL",
        "${STORE}",
        "a.db\n",
    ],
)
def test_what_is_not_understood_is_refused_with_the_way_out_and_no_password(location, kind):
    with pytest.raises(StoreError) as caught:
        make_store(kind(location))
    assert "secret" not in repr(caught.value)
    assert os.listdir() == []


async def test_a_file_that_an_earlier_release_named_literally_is_not_left_behind(caplog):
    async with opened("a.db"):
        pass
    os.rename("a.db", name := "a.db?check_same_thread=false")
    async with opened(f"SQLite:///{name}", create=False):
        pass
    os.rename(name, name := "host=127.0.0.1 dbname=shop")
    assert make_store(name).name == name and "taken for the SQLite file" in caplog.text
    os.rename(name, name := "host=127.0.0.1 password=secret")
    with pytest.raises(StoreError, match="may hold your data") as caught:
        make_store(name)
    assert "secret" not in str(caught.value)
