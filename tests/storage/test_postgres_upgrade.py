"""Bringing a PostgreSQL store of format 1 up to date, with and without a pooler."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys

import pytest

from regrow.storage import migrations
from regrow.storage.errors import StoreError
from regrow.storage.opening import make_store
from regrow.storage.sql import POSTGRES
from tests.postgres import execute, fetch
from tests.storage.helpers import opened
from tests.waiting import until


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgres", "pooled"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


class Old:
    """An empty store of format 1, and what its release does to join."""

    def __init__(self, url):
        from regrow.storage.postgres.schema import _OWN_TABLES

        server, _, self.schema = url.rpartition("schema=")
        self.server, self._key = server[:-1], make_store(url)._address.key
        statements = [*migrations.creation(1, POSTGRES), *_OWN_TABLES]
        self._path = f"SET search_path = {self.schema}"
        execute(
            self.server,
            f"CREATE SCHEMA {self.schema}; {self._path}; {';'.join(statements)};"
            "UPDATE regrow_format SET number = 1",
        )

    def joining(self, lease=60):
        now = "extract(epoch FROM now())"
        return (
            f"{self._path}; WITH joined AS (INSERT INTO members (pid, host, client, batch, renewed,"
            f" expires) VALUES (7, 'old', 0, 0, {now}, {now} + {lease}) RETURNING epoch) "
            f"SELECT pg_advisory_lock({self._key}, epoch::int) FROM joined"
        )

    def layout(self):
        return fetch(
            self.server,
            "SELECT table_name::text, column_name::text FROM information_schema.columns "
            f"WHERE table_schema = '{self.schema}' "
            f"UNION SELECT 'format', number::text FROM {self.schema}.regrow_format ORDER BY 1, 2",
        )


@pytest.fixture
def old(postgres_url):
    return Old(postgres_url)


@pytest.fixture
async def session(old):
    """That of an old process."""
    import asyncpg

    connection = await asyncpg.connect(old.server)
    yield connection
    await connection.close()


async def test_an_old_process_that_joins_as_the_upgrade_begins_stops_it(old, url, session):
    before = old.layout()
    await session.execute(f"BEGIN; {old.joining()}")
    opening = asyncio.create_task(make_store(url).open())
    waiting = f"SELECT 1 FROM pg_locks WHERE relation = '{old.schema}.members'::regclass"
    await until(lambda: opening.done() or fetch(old.server, f"{waiting} AND NOT granted"))
    await session.execute("COMMIT")
    with pytest.raises(StoreError, match="process 7 on old"):
        await opening
    assert old.layout() == before


async def test_a_paused_old_process_stops_the_upgrade_until_its_session_ends(old, url, session):
    await session.execute(old.joining(lease=-1))
    way_out = rf"pg_terminate_backend\({session.get_server_pid()}\)"
    with pytest.raises(StoreError, match=way_out):
        await make_store(url).open()
    execute(old.server, f"SELECT pg_terminate_backend({session.get_server_pid()}, 10000)")
    async with opened(url) as db:
        assert (await db.format(), await db.members()) == (migrations.current_format(), [])


async def test_a_killed_old_process_is_removed_and_no_other_can_join_afterwards(old, url):
    execute(old.server, old.joining())
    stores = [make_store(url) for _ in range(3)]

    async def join(store):
        async with opened(store):
            return await store.join(client=True)

    assert sorted(await asyncio.gather(*map(join, stores))) == [2, 3, 4]
    with pytest.raises(Exception, match='column "format"'):
        execute(old.server, old.joining())


async def test_reading_an_old_store_leaves_it_as_it_is(old, url, session):
    await session.execute(old.joining())
    before = old.layout()
    async with opened(url, read_only=True) as db, db.snapshot() as snapshot:
        assert (await db.format(), await db.check()) == (1, [])
        assert [each.liveness for each in await db.members()] == ["alive"]
        assert await snapshot.serials() == {"members": 1}
    assert old.layout() == before


@pytest.mark.slow
def test_an_upgrade_that_is_killed_at_any_statement_is_whole_or_absent(old, url):
    before = old.layout()
    with subprocess.Popen(
        [sys.executable, "-u", "-m", "tests.storage.test_postgres_upgrade", url],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as killer:
        layouts = [before]
        while layouts[-1] == before:
            killer.stdin.write(b"\n")
            assert int(killer.stdout.readline()) == -signal.SIGKILL
            layouts.append(old.layout())
    assert len(layouts) > len(migrations.upgrade(1, POSTGRES))

    async def problems():
        async with opened(url, read_only=True) as db:
            return await db.format(), await db.check()

    assert asyncio.run(problems()) == (migrations.current_format(), [])


def upgrade_and_die(url, statements):
    from regrow.storage.postgres.session import Session

    write, counter = Session.write, itertools.count()

    async def counted(*arguments):
        result = await write(*arguments)
        if next(counter) == statements:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    Session.write = counted
    asyncio.run(make_store(url).open())


if __name__ == "__main__":
    import regrow.storage.postgres.store  # noqa: F401  (else each child would import it)

    for number, _ in enumerate(sys.stdin):
        if os.fork() == 0:
            upgrade_and_die(sys.argv[1], number)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
