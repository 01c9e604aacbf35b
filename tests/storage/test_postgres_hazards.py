"""Settings, sessions, URLs and pasts of a server that a store must not be misled by."""

import asyncio
import socket
import uuid
from urllib.parse import urlsplit

import pytest

from regrow.storage.errors import Fenced, StoreError
from regrow.storage.opening import make_store
from regrow.storage.postgres.address import parse
from regrow.storage.table import SHARDS, Query
from regrow.storage.tables.actors import MAIL, STATES
from tests.postgres import execute, fetch, through
from tests.storage.helpers import batch_of, letter, member, opened, state
from tests.storage.test_postgres_limits import server_and_schema
from tests.waiting import until


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def one_session(start_pooler):
    """A pooler whose clients all get the same session."""
    return start_pooler(default_pool_size=1)


async def test_another_clients_temporary_table_takes_no_commit(postgres_url, one_session):
    _, schema = server_and_schema(postgres_url)
    async with opened(through(one_session, postgres_url)) as pooled, opened(postgres_url) as direct:
        execute(one_session.url, f"CREATE TEMP TABLE states (LIKE {schema}.states INCLUDING ALL)")
        await pooled.commit(batch_of(STATES, state("a")))
        assert await direct.select(Query(STATES)) == [state("a")]


@pytest.mark.parametrize(
    "setting", ["array_nulls = off", "standard_conforming_strings = off", "backslash_quote = off"]
)
async def test_values_do_not_depend_on_how_a_session_reads_constants(
    postgres_url, one_session, setting
):
    execute(one_session.url, f"SET {setting}")
    async with opened(through(one_session, postgres_url)) as db:
        await db.commit(batch_of(MAIL, letter("\\'$1"), letter("NULL")))
        assert await db.select(Query(MAIL, order=["id"])) == [letter("NULL"), letter("\\'$1")]


@pytest.mark.parametrize("location", ["postgres", "pooled"], indirect=True)
async def test_no_spelling_of_client_encoding_changes_text(location):
    row = state("ぁ\\'é")
    async with opened(f"{location}&CLIENT_ENCODING=SJIS") as db:
        await db.commit(batch_of(STATES, row))
        assert await db.select(Query(STATES)) == [row]


async def test_a_batch_that_takes_the_server_too_long_to_read_commits(postgres_url, one_session):
    rows = [state(str(n), payload=bytes(1 << 20)) for n in range(8)]
    async with opened(through(one_session, postgres_url)) as db:
        await db.commit(batch_of(STATES, state("small")))
        execute(one_session.url, "SET statement_timeout = 20")
        await db.commit(batch_of(STATES, *rows))
        execute(one_session.url, "SET LOCAL statement_timeout = 0; RESET statement_timeout")
        assert await db.count(Query(STATES)) == {(): 9}


def forget_the_members(url):
    """As a restore does, or a failover to a standby that lags."""
    server, schema = server_and_schema(url)
    execute(server, f"TRUNCATE {schema}.members, {schema}.owners RESTART IDENTITY")


async def test_a_member_whose_epoch_went_to_another_commits_nothing(pooled_url, monkeypatch):
    async with opened(pooled_url) as former:
        epoch = await former.join(client=False)
        forget_the_members(pooled_url)
        monkeypatch.setattr(socket, "gethostname", lambda: "another's")
        async with opened(pooled_url) as latter:
            assert await latter.join(client=False) == epoch
            await latter.commit(batch_of(STATES, state("latter")))
            with pytest.raises(Fenced):
                await former.commit(batch_of(STATES, state("former")))
            with pytest.raises(Fenced):
                await former.claim([0])
            await former.leave()
            assert [each.host for each in await latter.members()] == ["another's"]


async def test_a_member_whose_epoch_went_to_another_gives_up_its_shards(postgres_url):
    server, schema = server_and_schema(postgres_url)
    # asyncpg reports to the loop when a stop cancels its request for TLS.
    async with member(f"{postgres_url}&sslmode=disable") as former:
        epoch = former.ownership.epoch
        execute(server, f"UPDATE {schema}.members SET host = 'another', renewed = 0")
        await former.store.free(())  # which makes it look
        await until(lambda: former.losses and former.ownership.valid())
        assert not former.held
        owned = fetch(server, f"SELECT count(*) FROM {schema}.owners WHERE epoch = {epoch}")
        assert owned == [(SHARDS,)]


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://127.0.0.1/db&password=hunter2",
        "postgresql://127.0.0.1:1/db&password=a@hunter2",
        "jdbc:postgresql://127.0.0.1/db;user=me;Password=hunter2",
        "postgresql://127.0.0.1/db?sslmode=require;password=hunter2",
        "postgresql://127.0.0.1/db?schema=a?password=hunter2",
        "host=127.0.0.1 dbname= password=hunter2",
        "host=127.0.0.1;password=hunter2",
    ],
)
def test_a_password_that_has_run_into_another_part_is_not_quoted(text):
    with pytest.raises(StoreError, match="password= inside") as caught:
        make_store(text)
    assert "hunter" not in str(caught.value)


def test_the_service_of_the_environment_gives_its_security_and_no_other_place(
    monkeypatch, tmp_path
):
    services = "[tls]\nport=1\ndbname=other\nsslmode=verify-full\n[bound]\nchannel_binding=require"
    (tmp_path / "services").write_text(services)
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.setenv("PGSERVICE", "tls")
    assert parse("postgresql://127.0.0.1").options.asyncpg == {"sslmode": "verify-full"}
    monkeypatch.setenv("PGSERVICE", "bound")
    with pytest.raises(StoreError, match="service asks for channel_binding"):
        parse("postgresql://127.0.0.1")


def test_each_way_to_ask_for_a_verified_server_gets_one(monkeypatch):
    assert make_store("jdbc:postgresql://127.0.0.1?ssl=true")._address.options.asyncpg == {
        "sslmode": "verify-full"
    }
    monkeypatch.setenv("PGSSLMODE", "verify_full")
    assert parse("postgresql://127.0.0.1").options.asyncpg["sslmode"] == "verify-full"


async def refusal(url):
    with pytest.raises(StoreError) as caught:
        await make_store(url).open()
    assert type(caught.value) is StoreError
    return str(caught.value)


async def test_a_certificate_that_cannot_be_used_is_no_outage(postgres_url, tmp_path):
    assert "its sslcert" in await refusal(f"{postgres_url}&sslcert={tmp_path}/missing")
    (tmp_path / "bad").write_text("not a certificate")
    assert "TLS failed" in await refusal(f"{postgres_url}&ssl=require&sslrootcert={tmp_path}/bad")


async def test_a_way_to_log_in_that_the_driver_lacks_is_no_outage():
    async def ask_for_kerberos_5(reader, writer):
        await reader.read(1000)
        writer.write(b"R\0\0\0\x08\0\0\0\x02")
        await reader.read()
        writer.close()

    async with await asyncio.start_server(ask_for_kerberos_5, "127.0.0.1", 0) as server:
        url = f"postgresql://127.0.0.1:{server.sockets[0].getsockname()[1]}/db?sslmode=disable"
        assert "authentication" in await refusal(url)


async def test_a_database_that_is_missing_behind_a_pooler_is_no_outage(postgres_url, start_pooler):
    pooler = start_pooler(urlsplit(postgres_url)._replace(path="/missing").geturl())
    assert "does not exist" in await refusal(pooler.url)


@pytest.mark.parametrize("grant", [None, "USAGE", "CREATE"])
async def test_a_role_that_may_not_make_the_tables_is_told_the_way_out(postgres_url, grant):
    server, schema = server_and_schema(postgres_url)
    role, parts = f"test_{uuid.uuid4().hex}", urlsplit(postgres_url)
    granting = f"CREATE SCHEMA {schema}; GRANT {grant} ON SCHEMA {schema} TO {role}"
    execute(server, f"CREATE ROLE {role} LOGIN PASSWORD 'secret'; {granting if grant else ''}")
    try:
        url = parts._replace(netloc=f"{role}:secret@{parts.netloc.rpartition('@')[2]}").geturl()
        assert "AUTHORIZATION" in await refusal(url)
    finally:
        execute(server, f"DROP OWNED BY {role}; DROP ROLE {role}")
