"""A server's own time limits and defaults, and its restarts."""

import asyncio
import uuid
from urllib.parse import urlsplit

import pytest

from regrow.storage.errors import StoreUnavailable
from regrow.storage.postgres import store as postgres_store
from regrow.storage.table import Query
from regrow.storage.tables.actors import STATES
from tests.postgres import execute, through
from tests.storage.helpers import batch_of, opened, state, writing

LIMITS = {
    "statement_timeout": "100ms",
    "lock_timeout": "1ms",
    "idle_in_transaction_session_timeout": "100ms",
    "default_transaction_isolation": "serializable",
    "standard_conforming_strings": "off",
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def server_and_schema(url):
    server, _, schema = url.rpartition("schema=")
    return server[:-1], schema


def slow_down_writes(url, seconds):
    server, schema = server_and_schema(url)
    execute(
        server,
        f"CREATE FUNCTION {schema}.dawdle() RETURNS trigger LANGUAGE plpgsql AS "
        f"'BEGIN PERFORM pg_sleep({seconds}); RETURN NEW; END'; CREATE TRIGGER dawdle "
        f"BEFORE INSERT ON {schema}.states FOR EACH ROW EXECUTE FUNCTION {schema}.dawdle()",
    )


@pytest.fixture(params=["direct", "pooled"])
def limited_url(request, postgres_url, start_pooler):
    """The store of `postgres_url`, for a role to which the server gives `LIMITS`."""
    server, schema = server_and_schema(postgres_url)
    role, parts = f"test_{uuid.uuid4().hex}", urlsplit(server)
    execute(
        server,
        f"CREATE ROLE {role} LOGIN PASSWORD 'secret'; CREATE SCHEMA {schema} AUTHORIZATION {role};"
        + "".join(f"ALTER ROLE {role} SET {name} = '{value}';" for name, value in LIMITS.items()),
    )
    url = f"postgresql://{role}:secret@{parts.netloc.rpartition('@')[2]}{parts.path}"
    pooled = request.param == "pooled"
    yield through(start_pooler(url), postgres_url) if pooled else f"{url}?schema={schema}"
    execute(server, f"DROP OWNED BY {role} CASCADE; DROP ROLE {role}")


async def test_a_servers_time_limits_cut_off_no_batch_read_or_snapshot(postgres_url, limited_url):
    import asyncpg

    server, schema = server_and_schema(postgres_url)
    async with opened(limited_url) as db:
        await db.join(client=False)
        slow_down_writes(postgres_url, 0.15)
        async with db.snapshot() as snapshot:
            await db.commit(batch_of(STATES, state("back\\slash")))
            assert await snapshot.select(Query(STATES)) == []

        other = await asyncpg.connect(server)
        await other.execute(f"BEGIN; LOCK TABLE {schema}.states")
        release = other.execute("SELECT pg_sleep(0.25); COMMIT")
        rows, _ = await asyncio.gather(db.select(Query(STATES)), release)
        await other.close()
        assert rows == [state("back\\slash")]


async def test_a_batch_that_takes_longer_than_regrow_waits_is_given_longer(
    postgres_url, monkeypatch
):
    monkeypatch.setattr(postgres_store, "ANSWER_SECONDS", 0.05)
    async with writing(postgres_url) as writer:
        slow_down_writes(postgres_url, 0.15)
        writer.put(STATES, state("a"))
        assert await writer.select(Query(STATES)) == [state("a")]


async def test_a_session_that_the_server_has_ended_is_replaced_unnoticed(postgres_url):
    async with opened(postgres_url) as db:
        async with db._getting.use(None) as session:
            pid = await session.value("SELECT pg_backend_pid()")
        # The event loop stands still, so the connection still looks open.
        execute(server_and_schema(postgres_url)[0], f"SELECT pg_terminate_backend({pid}, 10000)")
        await asyncio.sleep(0)
        assert await db.get(STATES, [("Account", "a")]) == [None]


@pytest.mark.slow
@pytest.mark.parametrize("passes", [0, 2])
async def test_while_the_server_is_down_errors_say_so(postgres_cluster, passes):
    async with opened(postgres_cluster.url) as db:
        await db.select(Query(STATES))
        with pytest.raises(StoreUnavailable, match=r"connection was closed|administrator command"):
            async with db.snapshot() as snapshot:
                postgres_cluster.stop()
                for _ in range(passes):  # asyncpg reads the farewell, and then the close
                    await asyncio.sleep(0)
                with pytest.raises(StoreUnavailable, match=r"cannot be reached.*Connect call"):
                    await asyncio.gather(db.select(Query(STATES)))
                await snapshot.select(Query(STATES))
        postgres_cluster.start()
        assert await db.select(Query(STATES)) == []
