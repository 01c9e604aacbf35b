"""What only a database behind a network can get wrong."""

import asyncio
import socket
import traceback

import pytest

from regrow.storage.errors import Fenced, StoreError, StoreUnavailable
from regrow.storage.opening import make_store
from regrow.storage.postgres import liveness
from regrow.storage.postgres.address import parse
from regrow.storage.retry import FOREVER
from regrow.storage.table import SHARDS, Query
from regrow.storage.tables.actors import INBOX, STATES
from tests.postgres import execute
from tests.storage.helpers import Proxy, batch_of, inbox, member, opened, state, writing
from tests.waiting import until


@pytest.fixture
def anyio_backend():
    return "asyncio"


def run_sql(url, sql):
    address = parse(url)
    execute(url.rpartition("schema=")[0][:-1], sql.format(schema=address.schema))


@pytest.mark.parametrize(
    ("form", "password"),
    [
        ("postgres://me:hunter2@{}/db", "hunter2"),
        ("postgresql+asyncpg://me:hunter%402@{}/db", "hunter@2"),
        ("postgresql://me:a/hunter@2#?@{}/db?sslmode=disable", "a/hunter@2#?"),
        ("postgresql://me@{}/db?password=hunter@2", "hunter@2"),
    ],
)
async def test_the_password_is_understood_and_never_shown(form, password):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unheard.getsockname()[1]}"
        store = make_store(form.format(place))
        with pytest.raises(StoreUnavailable, match="cannot be reached") as caught:
            await store.open()
    assert (store.name, store._address.password) == (f"postgresql://me@{place}/db", password)
    assert "hunter" not in "".join(traceback.format_exception(caught.value)) + repr(store._address)


@pytest.mark.parametrize("url", ["me:hunter2/db", "me:hunter2@host/db?lease=soon"])
def test_a_malformed_url_is_refused_without_quoting_it(url):
    with pytest.raises(StoreError) as caught:
        make_store(f"postgresql://{url}")
    assert "hunter" not in str(caught.value)


async def test_a_missing_store_is_not_created_and_a_foreign_schema_is_refused(postgres_url):
    with pytest.raises(StoreError, match="no store at"):
        await make_store(postgres_url, create=False).open()
    run_sql(postgres_url, "CREATE SCHEMA {schema}; CREATE TABLE {schema}.theirs (x int)")
    with pytest.raises(StoreError, match="another application's tables"):
        await make_store(postgres_url).open()


@pytest.mark.parametrize(("sync", "setting"), [("full", "on"), ("normal", "off")])
async def test_sync_overrides_the_servers_setting(postgres_url, sync, setting):
    opposite = "off" if setting == "on" else "on"
    async with opened(f"{postgres_url}&synchronous_commit={opposite}", sync=sync) as db:
        async with db._writing.use(None) as session:
            assert await session.value("SHOW synchronous_commit") == setting


@pytest.mark.parametrize("joined", [True, False])
async def test_a_commit_whose_answer_was_lost_is_not_applied_twice(postgres_url, joined):
    async with Proxy(postgres_url) as proxy, writing(proxy.url) as writer:
        if joined:
            await writer.store.join(client=False)
        proxy.lose_answer_to = b"only once"
        writer.append(INBOX, inbox("only once"))
        assert await writer.count(Query(INBOX)) == {(): 1}
        assert proxy.lost == 1


async def test_a_cut_connection_costs_a_member_nothing(postgres_url, monkeypatch):
    monkeypatch.setattr(liveness, "GRACE_SECONDS", 60)  # however slow this machine is
    async with Proxy(postgres_url) as proxy, member(proxy.url) as a, member(postgres_url) as b:
        await until(lambda: b.held)
        proxy.flowing.clear()
        proxy.cut()
        await until(lambda: not a.ownership.valid())
        proxy.flowing.set()
        await until(a.ownership.valid)
        a.writer.put(STATES, state("a"))
        await a.writer.committed()
        assert [each.liveness for each in await b.store.members()] == ["alive", "alive"]
        assert (a.losses, len(a.held)) == (0, SHARDS // 2)


async def test_a_member_that_is_silent_past_its_lease_commits_nothing(postgres_url):
    async with Proxy(postgres_url) as proxy, member(f"{proxy.url}&lease=1") as a:
        proxy.flowing.clear()
        a.writer.put(STATES, state("too late"))
        waiting = asyncio.create_task(a.writer.committed())
        async with member(postgres_url) as b:
            await until(lambda: len(b.held) == SHARDS)
            assert not a.ownership.valid()
            proxy.flowing.set()
            with pytest.raises(StoreError, match="epoch"):
                await waiting
            await until(lambda: len(a.held) == SHARDS // 2)
            assert a.losses
            assert await b.store.select(Query(STATES)) == []


async def test_a_server_that_forgot_a_confirmed_commit_fences_its_writer(postgres_url):
    async with opened(postgres_url) as db:
        await db.join(client=False)
        await db.commit(batch_of(STATES, state("a")))
        run_sql(postgres_url, "UPDATE {schema}.members SET batch = batch - 1")
        with pytest.raises(Fenced, match="lost commits"):
            await db.commit(batch_of(STATES, state("b")))


async def test_writes_wait_out_a_crash_of_the_server(postgres_cluster):
    async with member(postgres_cluster.url) as a:
        a.writer.append(INBOX, inbox("before"))
        await a.writer.committed()
        await asyncio.to_thread(postgres_cluster.stop, "immediate")
        a.writer.append(INBOX, inbox("during"))
        await until(lambda: a.writer.failure and not a.ownership.valid())
        await asyncio.to_thread(postgres_cluster.start)
        rows = await a.writer.select(Query(INBOX, order=["number"]), retry=FOREVER)
        assert [row.key for row in rows] == ["before", "during"]
        await until(a.ownership.valid)
        assert (a.losses, len(a.held)) == (0, SHARDS)
