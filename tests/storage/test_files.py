"""What can happen to a SQLite store's files while it is open, and between two openings."""

import asyncio
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from regrow.storage.errors import StoreError, StoreUnavailable
from regrow.storage.maintenance import backup, verify
from regrow.storage.opening import make_store
from regrow.storage.sqlite import database, files, locks
from regrow.storage.table import Query
from regrow.storage.tables.actors import STATES
from tests.storage.helpers import batch_of, opened, state

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs open file description locks")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(files, "SETTLE_SECONDS", 0.02)


def elsewhere(path, sql="SELECT count(*) FROM states"):
    """What another program reads. It closes its connection, as the last one if it thinks it is."""
    program = (
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1], timeout=0);"
        "print(*c.execute(sys.argv[2]).fetchone() or ()); c.close()"
    )
    done = subprocess.run([sys.executable, "-S", "-c", program, path, sql], capture_output=True)
    return (done.stdout or done.stderr).decode().strip()


def hash_everything(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            path.read_bytes()


async def put(db, *keys):
    for key in keys:
        await db.commit(batch_of(STATES, state(key)))


async def keys_in(path):
    async with opened(path) as db:
        assert await verify(db) == []
        return "".join(row.key for row in await db.select(Query(STATES, order=["key"])))


async def run(program, *arguments):
    prelude = (
        "import asyncio, os, signal, sys\n"
        "from regrow.storage.errors import StoreError\n"
        "from regrow.storage.tables.actors import STATES\n"
        "from tests.storage.helpers import batch_of, opened, state\n"
    )
    command = [sys.executable, "-c", prelude + program, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, cwd=root, timeout=60
    )


READS_ITSELF = """
import glob, sqlite3, subprocess
async def main(path):
    async with opened(path) as db:
        await db.join(client=False)
        await db.commit(batch_of(STATES, state("a")))
        names = glob.glob(os.path.dirname(path) + "/**", recursive=True)
        for name in filter(os.path.isfile, names):
            open(name, "rb").close()
        look = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]);"
        look += "c.execute('SELECT * FROM states').fetchall(); c.close()"
        subprocess.run([sys.executable, "-S", "-c", look, path], check=True)
        await db.commit(batch_of(STATES, state("b")))
        os.kill(os.getpid(), signal.SIGKILL)
asyncio.run(main(sys.argv[1]))
"""


@linux
async def test_a_process_that_reads_its_own_files_and_is_killed_loses_no_commit(store):
    assert (await run(READS_ITSELF, store)).returncode == -signal.SIGKILL
    assert await keys_in(store) == "ab"


@linux
async def test_reading_the_files_lets_nobody_rebuild_the_index_or_take_a_member_for_dead(store):
    async with opened(store) as db:
        await db.join(client=False)
        await put(db, "a")
        hash_everything(store.parent)
        index = Path(f"{store}-shm")
        os.truncate(index, size := 2 * index.stat().st_size)  # a rebuilt one is smaller again
        assert elsewhere(store) == "1"
        assert index.stat().st_size == size
        assert [member.liveness for member in await db.members()] == ["alive"]
    assert os.listdir(store.parent) == [store.name]


WRITES = """
from regrow.storage.sqlite import database
database.LOCK_WAIT_SECONDS = 0.01
async def main(path):
    async with opened(path) as db:
        await db.commit(batch_of(STATES, state("b")))
asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.slow
async def test_reading_the_files_in_mid_transaction_lets_no_second_writer_in(store):
    async with opened(store) as db, db.load() as loader:
        await loader.add(STATES, [state("a")])
        hash_everything(store.parent)
        assert "locked by another connection" in (await run(WRITES, store)).stderr
    assert await keys_in(store) == "a"


@linux
async def test_reading_the_files_does_not_change_what_a_backup_under_way_sees(store):
    async with opened(store) as db:
        await put(db, "a")
    async with opened(store) as db, db.snapshot() as snapshot:
        await put(db, "b")
        hash_everything(store.parent)
        elsewhere(store, "PRAGMA wal_checkpoint")
        assert await snapshot.select(Query(STATES)) == [state("a")]


@linux
async def test_a_command_that_outlasts_the_service_leaves_no_log(store):
    visitor = make_store(store, read_only=True)
    async with opened(store) as db:
        await db.join(client=False)
        await visitor.open()
    await visitor.close()
    assert os.listdir(store.parent) == [store.name]


async def test_no_commit_overlaps_another_connections_checkpoint(store, monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.01)
    inside, done = threading.Event(), threading.Event()

    def stall(sql):
        if "wal_checkpoint" in sql:
            inside.set()
            done.wait()

    monkeypatch.setattr(database, "WAL_LIMIT_BYTES", 1)
    async with opened(store) as first, opened(store) as second:
        await first._writing.run(lambda db: db.connection.set_trace_callback(stall))
        checkpointing = asyncio.create_task(put(first, "a"))
        try:
            await asyncio.to_thread(inside.wait)
            with pytest.raises(StoreUnavailable, match="locked"):
                await put(second, "b")
        finally:
            done.set()
            await checkpointing
        await put(second, "b")


@pytest.mark.parametrize(
    ("version", "warned"),
    [("3.44.5", 1), ("3.44.6", 0), ("3.49.9", 1), ("3.50.7", 0), ("3.51.2", 1), ("3.51.3", 0)],
)
async def test_without_the_write_lock_a_second_process_is_warned_of_a_faulty_sqlite(
    store, monkeypatch, caplog, version, warned
):
    monkeypatch.setattr(locks, "HAS_WRITE_LOCK", False)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", tuple(map(int, version.split("."))))
    async with opened(store) as first, opened(store) as second:
        await first.join(client=False)
        await second.join(client=False)
    assert caplog.text.count("3.51.3 or later") == warned


@pytest.mark.parametrize("sync", ["full", "normal"])
async def test_a_checkpoint_asks_macos_for_a_full_sync(store, sync):
    async with opened(store, sync=sync) as db:
        for connection in (db._writing, db._reading):
            assert await connection.run(lambda db: db.value("PRAGMA checkpoint_fullfsync"))


async def test_without_range_locks_nothing_is_confirmed_once_the_log_is_gone(store, monkeypatch):
    monkeypatch.setattr(locks, "HAS_RANGE_LOCKS", False)
    async with opened(store) as db:
        await put(db, "a")
        hash_everything(store.parent)
        assert elsewhere(store) == "1"
        if os.path.exists(f"{store}-wal"):
            pytest.skip("this SQLite noticed the other process by itself")
        with pytest.raises(StoreUnavailable, match=r"-wal was deleted.* Stop every process"):
            await put(db, "b")
    assert await keys_in(store) == "a"


@pytest.mark.slow
async def test_without_range_locks_a_command_leaves_the_log_of_a_live_store(store, monkeypatch):
    monkeypatch.setattr(locks, "HAS_RANGE_LOCKS", False)
    look = "async def main():\n async with opened(sys.argv[1], read_only=True): pass\n"
    async with opened(store) as db:
        await db.join(client=False)
        store.read_bytes()
        assert (await run(look + "asyncio.run(main())", store)).returncode == 0
        await put(db, "a")


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
async def test_once_a_file_is_moved_nothing_is_confirmed_and_the_rest_is_kept(store, suffix):
    away, crashed = store.parent / "away", store.parent / "crashed.db"
    async with opened(store) as db:
        await put(db, "a")
        os.rename(f"{store}{suffix}", away)
        for attempt in (db.members(), put(db, "b"), db.join(client=False)):
            with pytest.raises(StoreUnavailable, match=f"{store.name}{suffix} was deleted"):
                await attempt
        shutil.copy(store if suffix else away, crashed)
        if suffix == "-shm":
            shutil.copy(f"{store}-wal", f"{crashed}-wal")
    assert await keys_in(crashed) == "a"


async def test_a_commit_during_which_the_log_is_removed_is_not_confirmed(store):
    async with opened(store) as db:
        log = Path(f"{store}-wal")
        await db._writing.run(lambda db: db.connection.set_trace_callback(lambda _: log.unlink(1)))
        with pytest.raises(StoreUnavailable, match="-wal was deleted"):
            await put(db, "a")


async def test_a_store_that_is_moved_back_goes_on(store):
    async with opened(store) as db:
        await put(db, "a")
        away, batch = store.rename(store.parent / "away"), batch_of(STATES, state("b"))
        with pytest.raises(StoreUnavailable):
            await db.commit(batch)
        away.rename(store)
        await db.commit(batch)
    assert await keys_in(store) == "ab"


async def test_a_backup_moved_over_an_open_store_is_not_damaged_by_it(store):
    async with opened(store) as db:
        await put(db, "a")
        await backup(db, saved := store.parent / "saved")
        await put(db, "b")
        saved.replace(store)
        with pytest.raises(StoreUnavailable, match="replaced"):
            await put(db, "c")
    assert await keys_in(store) == "a"


@linux
@pytest.mark.parametrize(
    ("gone", "name", "cause"),
    [
        ("", None, "deleted, renamed or replaced"),
        ("", "away", "under another name"),
        ("-wal", None, "-wal was removed"),
        ("-shm", None, "-shm was removed"),
    ],
)
async def test_files_that_were_parted_under_a_live_process_are_not_opened(store, gone, name, cause):
    async with opened(store) as db:
        await put(db, "a")
        os.rename(f"{store}{gone}", store.parent / "away")
        before = sorted(os.listdir(store.parent))
        with pytest.raises(StoreError, match=f"{cause}.* Stop that process"):
            await make_store(store.parent / (name or store.name)).open()
        assert sorted(os.listdir(store.parent)) == before


@linux
@pytest.mark.parametrize("crashed_before", [False, True])
async def test_an_open_store_is_shared_by_a_symbolic_link_and_not_by_a_hard_one(
    store, crashed_before
):
    hard, soft = store.parent / "hard.db", store.parent / "soft.db"
    soft.symlink_to(store)
    async with opened(store) as db, opened(soft) as same:
        await put(db, "a")
        await put(same, "b")
        os.link(store, hard)
        for suffix in ["-wal", "-shm"] * crashed_before:
            Path(f"{hard}{suffix}").touch()
        with pytest.raises(StoreError, match="another name"):
            await make_store(hard).open()
    assert await keys_in(store) == "ab"


async def test_a_store_with_a_hard_link_works_with_one_warning(store, caplog):
    await keys_in(store)
    os.link(store, linked := store.parent / "linked.db")
    async with opened(store) as db:
        await put(db, "a")
    assert caplog.text.count("hard link") == 1
    assert await keys_in(linked) == "a"


@linux
async def test_an_index_that_another_program_made_in_place_of_a_live_one_is_not_used(store):
    async with opened(store) as db:
        await put(db, "a")
        os.unlink(f"{store}-shm")
        assert elsewhere(store) == "1"
        assert "-shm was removed" in (await run(WRITES, store)).stderr


@linux
async def test_a_refused_opening_leaks_no_descriptor(store):
    async with opened(store):
        os.link(store, hard := store.parent / "hard.db")
        counts = []
        for _ in range(4):
            with pytest.raises(StoreError):
                await make_store(hard).open()
            counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] <= counts[0]


@linux
async def test_a_backup_restored_beside_the_log_of_a_crash_is_refused(store):
    saved, restored = store.parent / "saved", store.parent / "restored.db"
    async with opened(store) as db:
        await put(db, "a")
        await backup(db, saved)
        await put(db, "b")
        log = shutil.copy(f"{store}-wal", f"{restored}-wal")
    shutil.copy(saved, restored)
    for options in ({}, {"read_only": True}):
        with pytest.raises(StoreError, match="-wal is left from an earlier database"):
            await make_store(restored, **options).open()
    os.unlink(log)
    assert await keys_in(restored) == "a"


@linux
async def test_closing_a_store_leaves_the_locks_of_the_hosts_own_connection(store):
    before = len(os.listdir("/proc/self/fd"))
    async with opened(store) as db:
        own = sqlite3.connect(store)
        own.execute("SELECT * FROM states").fetchall()
        for _ in range(3):
            await verify(db)
    with closing(own):
        own.execute("BEGIN IMMEDIATE")
        assert "locked" in elsewhere(store, "BEGIN IMMEDIATE")
    assert await keys_in(store) == ""
    assert len(os.listdir("/proc/self/fd")) <= before


FORKS = """
import threading

async def child(path):
    try:
        async with opened(path) as db:
            await db.commit(batch_of(STATES, state("b")))
    except StoreError as error:
        print(error, flush=True)

def fork(path):
    wait, go = os.pipe()
    if (pid := os.fork()) == 0:
        os.close(go)
        os.read(wait, 1)
        (thread := threading.Thread(target=asyncio.run, args=[child(path)])).start()
        thread.join()
        os._exit(0)
    return pid, go

async def main(path, then):
    async with opened(path) as db:
        commit = db.commit(batch_of(STATES, state("a")))
        if then == "commits":
            inside, forking = threading.Event(), threading.Event()
            def stall(sql):
                if sql.startswith("INSERT"):
                    inside.set(), forking.wait()
            os.register_at_fork(before=forking.set)
            await db._writing.run(lambda db: db.connection.set_trace_callback(stall))
            commit = asyncio.create_task(commit)
            await asyncio.to_thread(inside.wait)
        else:
            await commit
        pid, go = fork(path)
        if then in ("stays", "commits"):
            os.close(go), await asyncio.to_thread(os.waitpid, pid, 0)
            await db.commit(batch_of(STATES, state("c")))
        elif then == "dies":
            async with db.load():
                os.kill(os.getpid(), signal.SIGKILL)
    if then == "closes":
        os.close(go), os.waitpid(pid, 0)
asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("parent", "kept", "said"),
    [
        ("stays", "abc", ""),
        ("commits", "abc", ""),
        ("dies", "ab", ""),
        ("closes", "a", "open when this process was fork"),
    ],
)
@pytest.mark.slow
async def test_a_forked_child_opens_the_store_safely_or_is_refused(store, parent, kept, said):
    done = await run(FORKS, store, parent)
    assert said in done.stdout and bool(said) == bool(done.stdout)
    assert await keys_in(store) == kept


async def test_a_network_file_system_is_warned_of(store, monkeypatch, caplog):
    (share := store.parent / "my share").mkdir()
    mounts, escaped = store.parent / "mounts", str(share).replace(" ", r"\040")
    mounts.write_text(f"/dev/sda / ext4 rw 0 0\nfiles:/srv {escaped} nfs4 rw 0 0\n")
    monkeypatch.setattr(files, "MOUNTS", mounts)
    for path, warnings in [(store, 0), (share / "a.db", 1)]:
        async with opened(path):
            assert caplog.text.count("network file system (nfs4)") == warnings


async def test_a_backup_works_where_sqlite_keeps_its_log_on_closing(store, monkeypatch):
    close = database.Database.close

    def keep_log(self):
        path = self.connection.execute("PRAGMA database_list").fetchall()[0][2]
        logged = os.path.exists(f"{path}-wal")
        close(self)
        if logged:
            Path(f"{path}-wal").touch()

    monkeypatch.setattr(database.Database, "close", keep_log)
    async with opened(store) as db:
        await put(db, "a")
        await backup(db, store.parent / "saved")
    assert [path.name for path in store.parent.glob("saved*")] == ["saved"]
    assert await keys_in(store.parent / "saved") == await keys_in(store) == "a"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'TABLE "states"', b'T\xc1BLE "states"'),
        (b"tablestatesstates", b"tablest\xe1tesstates"),
        (b'"state" BLOB', b'"stade" BLOB'),
        (b'"state" BLOB', b'"st\xe1te" BLOB'),
        (b'"state" BLOB', b'"state" BLOC'),
    ],
)
@pytest.mark.parametrize("read_only", [False, True])
async def test_a_changed_bit_in_the_schema_is_reported_as_damage(store, old, new, read_only):
    await keys_in(store)
    store.write_bytes(store.read_bytes().replace(old, new))
    with pytest.raises(StoreError, match=r"is damaged: .* Restore it from a backup"):
        await make_store(store, read_only=read_only).open()


AS_USER = """
async def main(path, user, then):
    async with opened(":memory:"):  # import what the user may not read
        pass
    import ctypes, encodings.idna, regrow.storage.sqlite.threaded
    os.umask(0o077)
    os.setgroups([GROUP]), os.setgid(user), os.setuid(user)
    async with opened(path, read_only=then == "reads") as db:
        if then != "reads":
            await db.join(client=False)
            members = await db.members()
            await db.evict([each.epoch for each in members if each.liveness == "dead"])
            print(*(each.liveness for each in members), flush=True)
            if then == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            await db.leave()
GROUP = os.stat(sys.argv[1]).st_gid
asyncio.run(main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
"""
OWNER, OPERATOR, GROUP = 65534, 65533, 65532


@pytest.fixture
async def shared():
    """A store that is OWNER's, in a folder that its group may write."""
    if os.name != "posix" or os.getuid() != 0:
        pytest.skip("needs root")
    with tempfile.TemporaryDirectory() as folder:
        await keys_in(path := Path(folder, "a.db"))
        for each, mode in [(folder, 0o770), (path, 0o660)]:
            os.chown(each, OWNER, GROUP)
            os.chmod(each, mode)
        yield path


@pytest.mark.parametrize(("user", "owner"), [(0, OWNER), (OPERATOR, OPERATOR)])
@pytest.mark.slow
async def test_what_another_users_killed_process_leaves_lets_the_owner_in(shared, user, owner):
    await run(AS_USER, shared, user, "dies")
    left = [each.stat() for each in shared.parent.rglob("*") if each != shared]
    assert {(each.st_uid, each.st_gid) for each in left} == {(owner, GROUP)}
    assert sorted(stat.S_IMODE(each.st_mode) for each in left) == [0o660] * 4 + [0o770]
    assert (await run(AS_USER, shared, OWNER, "leaves")).stdout == "dead alive\n"
    assert os.listdir(shared.parent) == [shared.name]


@pytest.mark.slow
async def test_a_user_who_may_only_read_leaves_no_file_in_the_owners_way(shared):
    shared.chmod(0o640)
    assert (await run(AS_USER, shared, OPERATOR, "reads")).returncode == 0
    assert os.listdir(shared.parent) == [shared.name]


@pytest.mark.slow
async def test_a_members_folder_that_cannot_be_written_is_named_with_the_way_out(shared):
    (members := Path(f"{shared}-members")).mkdir()
    (members / "1.lock").touch()
    assert "Give it the store's owner" in (await run(AS_USER, shared, OWNER, "leaves")).stderr
