import asyncio
import os
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from regrow.storage import ownership
from regrow.storage.errors import StoreError
from regrow.storage.sqlite.inline import Disk, InlineStore
from regrow.storage.table import SHARDS, Query
from regrow.storage.tables.actors import INBOX, STATES
from tests.storage.helpers import batch_of, in_virtual_time, inbox, member, opened, state
from tests.waiting import until

ALL = set(range(SHARDS))

OWNER = """
import asyncio, os, sys
from regrow.storage.opening import make_store

async def main():
    store = make_store(sys.argv[1])
    await store.open()
    await store.join(client=False)
    await store.claim(range(256))
    if not os.fork():
        print("ready", flush=True)
        sys.stdin.read()
        os._exit(0)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(params=["file", "postgres"])
def location(request, store):
    return store if request.param == "file" else request.getfixturevalue("postgres_url")


@pytest.fixture
def no_polling(monkeypatch):
    monkeypatch.setattr(ownership, "LOOK_SECONDS", 1000)
    monkeypatch.setattr(ownership, "LOOK_ALONE_SECONDS", 1000)


@asynccontextmanager
async def owner_process(location):
    """Another process that owns every shard, and has a forked child that outlives it."""
    command = [sys.executable, "-W", "ignore", "-c", OWNER, str(location)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            with suppress(ProcessLookupError):
                process.kill()


async def test_shards_spread_evenly_and_come_back_on_notices_alone(location, no_polling):
    async with member(location) as a:
        assert (a.held, a.ownership.alone, a.ownership.valid()) == (ALL, True, True)
        async with member(location) as b, member(location) as c:
            await until(lambda: [len(each.held) for each in (a, b, c)] == [86, 85, 85])
            assert a.held | b.held | c.held == ALL
            listed = await a.ownership.members()
            assert [m.shards for m in listed] == [each.ownership.shards for each in (a, b, c)]
            assert (listed[0].pid, a.ownership.alone) == (os.getpid(), False)
        await until(lambda: a.held == ALL and a.ownership.alone)
        assert a.losses == 0


async def test_mail_from_a_process_that_is_no_member_is_noticed(location, no_polling):
    async with member(location) as a, opened(location) as guest:
        await until(lambda: a.polls)
        for _ in range(3):
            polls = a.polls
            await guest.commit(batch_of(INBOX, inbox("a")))
            await until(lambda polls=polls: a.polls > polls)


@pytest.mark.slow
async def test_a_killed_owner_is_replaced_though_its_forked_child_lives(location):
    lease = "&lease=3600" if isinstance(location, str) else ""
    async with owner_process(f"{location}{lease}") as other, member(location) as a:
        assert a.held == set()
        await a.store.commit(batch_of(INBOX, inbox("reply", SHARDS + a.ownership.epoch - 1)))
        other.send_signal(signal.SIGKILL)
        await until(lambda: a.held == ALL)
        assert await a.store.select(Query(INBOX)) == []


async def test_a_restart_has_every_shard_when_start_returns(location):
    async with opened(location) as killed:
        await killed.join(client=False)
        await killed.claim(ALL)
    async with member(location) as a:
        assert a.held == ALL


async def test_a_clean_exit_leaves_no_file_thread_or_task(store):
    before = set(threading.enumerate()), asyncio.all_tasks()
    async with member(store) as a, member(store):
        a.writer.put(STATES, state("a"))
        await a.writer.committed()
    assert os.listdir(store.parent) == [store.name]
    assert set(threading.enumerate()) <= before[0] and asyncio.all_tasks() <= before[1]


async def test_an_idle_member_writes_nothing(store, monkeypatch):
    monkeypatch.setattr(ownership, "LOOK_ALONE_SECONDS", 0.001)
    async with member(store) as a:
        log = Path(f"{store}-wal").read_bytes()
        await until(lambda: a.polls > 10)
        assert Path(f"{store}-wal").read_bytes() == log


def test_a_shard_moves_only_after_its_last_writes_are_committed():
    class Slow(InlineStore):
        async def commit(self, batch):
            await asyncio.sleep(5)
            await super().commit(batch)

    async def main():
        disk = Disk()
        async with member(Slow(disk)) as a:

            async def release(shards):
                await asyncio.sleep(60)
                a.writer.put(STATES, state("last"))

            a.release = release
            async with member(InlineStore(disk)) as b:
                await asyncio.sleep(64)
                assert b.held == set()
                await until(lambda: b.held)
                assert await b.store.select(Query(STATES)) == [state("last")]

    in_virtual_time(main())


def test_a_fenced_member_drops_its_writes_and_starts_afresh():
    async def main():
        disk, calls = Disk(), []
        async with member(InlineStore(disk)) as a, opened(InlineStore(disk)) as other:
            first, lose = a.ownership.epoch, a.lose
            a.lose = lambda: (lose(), a.writer.put(STATES, state("stale")))
            a.writer.put(STATES, state("a"))
            a.writer.after(lambda: calls.append(1))
            await other.evict([first])
            with pytest.raises(StoreError, match="no longer a member"):
                await a.writer.committed()
            await until(lambda: a.held == ALL)
            assert (a.losses, calls) == (1, [])
            assert a.ownership.epoch > first
            a.writer.put(STATES, state("b"))
            assert await a.writer.select(Query(STATES)) == [state("b")]

    in_virtual_time(main())


def test_a_client_takes_no_shards_and_a_crash_needs_no_timer_to_be_noticed():
    async def main():
        disk = Disk()
        async with member(InlineStore(disk), client=True) as client, member(InlineStore(disk)) as a:
            assert (client.held, a.held) == (set(), ALL)
            async with member(InlineStore(disk)) as b:
                await until(lambda: b.held)
                a.ownership.abort()
                a.store.crash()
                await until(lambda: b.held == ALL)
                await asyncio.sleep(1)
                polls = b.polls
                await asyncio.sleep(3600)
                assert b.polls == polls

    in_virtual_time(main())


def test_a_failed_acquire_is_tried_again_from_the_start():
    async def main():
        disk = Disk()
        async with member(InlineStore(disk)) as a:

            async def fail_once(shards):
                del a.acquire
                raise RuntimeError("no luck")

            async with member(InlineStore(disk)) as b:
                await until(lambda: b.held)
                a.acquire = fail_once
            await until(lambda: a.held == ALL)
            assert a.losses == 1

    in_virtual_time(main())
