"""PgBouncer between regrow and PostgreSQL."""

import asyncio
import random
import sys
from contextlib import asynccontextmanager

import pytest

from regrow import DurableActor, Flow, Runtime, StoreError, step, workflow
from regrow.storage.opening import make_store
from regrow.storage.postgres import liveness
from regrow.storage.table import SHARDS, Query
from regrow.storage.tables.actors import INBOX, STATES
from tests.postgres import fetch, through
from tests.storage.helpers import batch_of, inbox, member, opened, state
from tests.waiting import until

SESSION = """SELECT concat_ws(' | ',
    (SELECT string_agg(name || '=' || setting, ' ' ORDER BY name) FROM pg_settings),
    (SELECT count(*) FROM pg_listening_channels()),
    (SELECT count(*) FROM pg_prepared_statements),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
    pg_my_temp_schema())"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Counter(DurableActor[int]):
    async def add(self) -> int:
        self.state += 1
        return self.state


@step
async def double(number: int) -> int:
    return number * 2


@workflow
async def quadruple(flow: Flow, number: int) -> int:
    return await double(await double(number))


@asynccontextmanager
async def watched(pooler):
    """Another client of a pool of one, which gets the session between any two transactions."""
    import asyncpg

    application = await asyncpg.connect(pooler.url, statement_cache_size=0)
    seen, done = {await application.fetchval(SESSION)}, False

    async def look():
        while not done:
            seen.add(await application.fetchval(SESSION))
        seen.add(await application.fetchval(SESSION))

    looking = asyncio.create_task(look())
    try:
        yield
    finally:
        done = True
        await looking
        await application.close()
    assert len(seen) == 1, set.symmetric_difference(*[set(each.split()) for each in seen][:2])


async def test_other_clients_never_find_anything_left_in_a_session(postgres_url, start_pooler):
    pooler = start_pooler(default_pool_size=1)
    url = through(pooler, postgres_url)
    async with watched(pooler):
        async with Runtime(store=url, workflows=[quadruple], entities=[Counter]) as runtime:
            assert await runtime.run(quadruple, "a").execute(1) == 4
            assert await runtime.entity(Counter, "a").ask(Counter.add) == 1
        async with opened(url, read_only=True) as reader:
            assert await reader.members() == await reader.check() == []
            async with reader.snapshot() as snapshot:
                assert len(await snapshot.select(Query(STATES, [("shard", "in", range(256))]))) == 1
        async with opened(url, sync="normal") as guest:
            await guest.commit(batch_of(INBOX, inbox("a")))
            async with guest.load() as loader:
                await loader.add(STATES, [state("loaded")])


@pytest.mark.slow
async def test_killed_processes_leave_nothing_in_a_session(postgres_url, start_pooler):
    pooler = start_pooler(default_pool_size=1)
    url = f"{through(pooler, postgres_url)}&lease=1"
    async with watched(pooler):
        command = [sys.executable, "-m", "tests.durable.bank", url, "3", "0"]
        bank = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)
        try:
            assert await bank.wait() == 0
        finally:
            if bank.returncode is None:
                bank.kill()


async def test_any_text_and_any_number_is_stored_as_it_is_without_a_pooler(
    postgres_url, pooled_url
):
    chance = random.Random(1)
    pieces = ["'", '"', "\\", "$1", "$$", "{", "}", ",", "NULL", " ", "\n", ";--", "é", "😀", "\\x"]
    keys = {"", *("".join(chance.choices(pieces, k=chance.randrange(1, 6))) for _ in range(300))}
    times = [0.1, -0.0, 1e300, 5e-324, float("inf"), 1e22, 3]
    rows = [
        state(key, -(2**63) + n, payload=key.encode())._replace(updated=chance.choice(times))
        for n, key in enumerate(sorted(keys))
    ]
    async with opened(pooled_url) as pooled, opened(postgres_url) as direct:
        await pooled.commit(batch_of(STATES, *rows))
        for store in (pooled, direct):
            assert await store.get(STATES, [row[:2] for row in rows]) == rows


async def test_members_with_and_without_a_pooler_share_the_shards_and_the_mail(
    postgres_url, pooled_url, monkeypatch
):
    monkeypatch.setattr(liveness, "GRACE_SECONDS", 0)  # so that a missing lock would tell at once
    async with member(postgres_url) as direct, member(pooled_url) as pooled:
        await until(lambda: len(direct.held) == len(pooled.held) == SHARDS // 2)
        for process in (direct, pooled):
            assert [each.liveness for each in await process.store.members()] == ["alive"] * 2
        heard = []
        direct.store.listen(heard.append)
        pooled.writer.append(INBOX, inbox("a"))
        await until(lambda: "mail" in heard)
        assert direct.losses == pooled.losses == 0


async def test_a_restart_of_the_pooler_costs_a_member_nothing(postgres_url, start_pooler):
    pooler = start_pooler()
    async with member(through(pooler, postgres_url)) as a:
        pooler.kill()
        a.writer.append(INBOX, inbox("during"))
        await until(lambda: a.writer.failure)
        assert a.ownership.valid()
        pooler.start()
        assert await a.writer.count(Query(INBOX)) == {(): 1}
        assert (a.losses, len(a.held)) == (0, SHARDS)


@pytest.mark.parametrize(("option", "locks"), [("", 0), ("&pooler=session", 1)])
async def test_in_session_mode_a_member_takes_its_lock_only_if_the_url_promises_that_mode(
    postgres_url, start_pooler, option, locks
):
    pooler = start_pooler(mode="session")
    async with opened(through(pooler, postgres_url) + option) as db:
        epoch = await db.join(client=False)
        await db.commit(batch_of(STATES, state("a")))
        holders = fetch(pooler.url, liveness.holder(db._address, str(epoch)))
        assert (len(holders), await db.select(Query(STATES))) == (locks, [state("a")])


async def test_the_options_that_hosted_databases_add_are_understood(pooled_url):
    options = "pgbouncer=true&connection_limit=1&supa=base-pooler.x&prepared_statement_cache_size=0"
    async with opened(f"{pooled_url}&{options}") as db:
        assert await db.select(Query(STATES)) == []


async def test_statement_mode_is_refused_with_the_way_out(postgres_url, start_pooler):
    with pytest.raises(StoreError, match="Use transaction mode"):
        await make_store(through(start_pooler(mode="statement"), postgres_url)).open()


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({}, ("?", "?work_mem=1MB&"), "option work_mem .* remove it"),
        ({}, ("?", "_missing?"), "no such database"),
        ({"auth_type": "scram-sha-256"}, ("@", ":hunter2@"), "authentication failed"),
    ],
)
async def test_a_poolers_refusal_is_final_and_gives_the_cause(
    postgres_url, start_pooler, settings, change, cause
):
    store = make_store(through(start_pooler(**settings), postgres_url).replace(*change))
    with pytest.raises(StoreError, match=cause) as caught:
        await store.open()
    assert type(caught.value) is StoreError and "hunter2" not in str(caught.value)
