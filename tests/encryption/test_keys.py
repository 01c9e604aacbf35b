"""Which keys open a store, and how one takes another's place."""

import asyncio
import base64
import shutil
import subprocess
import sys
import traceback

import pytest

from regrow import DefinitionError, Encryption, Runtime, StoreError
from regrow.storage.encryption import unlocking
from regrow.storage.tables import TABLES
from tests.cli.support import ROOT, regrow
from tests.encryption import support
from tests.encryption.support import ONE, THREE, TWO, converse, go, note, service, shout, sql
from tests.release import program
from tests.release.test_stores import check_actors, check_runs
from tests.waiting import until

RAW = bytes(range(224, 256))  # its base64 differs between the two alphabets


async def fill(location, *keys):
    async with service(location, *keys) as runtime:
        await note(runtime, "old", "kept")
        await runtime.run(converse, "live").start("hello")
        await runtime.run(shout).execute("cached")


async def refusal(location, *keys):
    with pytest.raises(StoreError) as raised:
        async with service(location, *keys):
            pass
    text = "".join(traceback.format_exception(raised.value))
    assert not any(key in text for key in (ONE, TWO, THREE))
    return str(raised.value)


def contents(location):
    return [set(sql(location, f'SELECT * FROM "{table.name}"')) for table in TABLES]


def copy(source, target, keys=None, new=None, code=0):
    env = {"REGROW_KEY": keys, "REGROW_NEW_KEY": new}
    return asyncio.to_thread(regrow, "copy", source, target, env=env, code=code)


def test_a_key_is_the_same_as_bytes_and_in_each_spelling_of_base64():
    text = base64.b64encode(RAW)
    forms = RAW, text, text.decode() + "\n", base64.urlsafe_b64encode(RAW).decode().rstrip("=")
    (shown,) = {repr(Encryption(form)) for form in forms}
    assert shown != repr(Encryption(ONE))
    assert text.decode()[:6] not in shown and RAW.hex()[:6] not in shown


@pytest.mark.parametrize("key", [None, "", "sesame" * 5 + "ab", RAW.hex(), RAW[:16], "né\ud800", 7])
def test_what_is_no_key_is_refused_and_no_key_is_shown(key):
    with pytest.raises(DefinitionError, match=r"Old key 1 is .*openssl rand") as raised:
        Encryption(ONE, key)
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(raised.tb)][1:]
    assert ONE not in repr([raised.value, frames])
    assert not key or repr(key)[2:10] not in str(raised.value) or key == 7


def test_a_bare_key_in_place_of_encryption_is_refused_without_being_shown():
    with pytest.raises(DefinitionError, match=r"Encryption\(key\)") as raised:
        Runtime(store=":memory:", encryption=ONE)
    assert ONE not in str(raised.value)


async def test_a_wrong_or_missing_key_is_refused_before_any_write(location):
    await fill(location, ONE)
    before = contents(location)
    assert "The key does not fit" in await refusal(location, TWO)
    assert "no key was given" in await refusal(location)
    for keys in ((), (TWO,)):
        with pytest.raises(StoreError, match="untouched"):
            await service(location, *keys).dry_run()
    assert contents(location) == before
    assert await service(location, ONE).dry_run() == []


async def test_a_key_for_a_plain_store_is_refused_with_the_way_out(location):
    async with service(location):
        assert "REGROW_NEW_KEY" in await refusal(location, ONE)
    assert "REGROW_NEW_KEY" in await refusal(location, ONE)
    await fill(location)


async def test_a_store_of_format_1_is_not_upgraded_by_a_runtime_that_it_refuses(store):
    shutil.copy(program.STORES / "format-1.db", store)
    before = store.read_bytes()
    assert "not encrypted" in await refusal(store, ONE)
    assert store.read_bytes() == before


@pytest.mark.slow
async def test_a_backup_needs_the_keys_of_its_store(location, tmp_path):
    async with service(location, ONE) as runtime:
        await note(runtime, "old", "kept")
        await runtime.backup(tmp_path / "backup.db")
    assert "no key was given" in await refusal(tmp_path / "backup.db")
    async with service(tmp_path / "backup.db", ONE) as runtime:
        assert await note(runtime, "old") == "kept"


@pytest.mark.slow
async def test_of_two_that_make_one_store_with_different_keys_one_gets_it(location, monkeypatch):
    both, add = asyncio.Barrier(2), unlocking._add

    async def add_together(*given):
        await both.wait()
        return await add(*given)

    with monkeypatch.context() as patch:
        patch.setattr(unlocking, "_add", add_together)
        outcomes = await asyncio.gather(
            fill(location, ONE), fill(location, TWO), return_exceptions=True
        )
    assert sorted(isinstance(each, StoreError) for each in outcomes) == [False, True]
    async with service(location, (ONE, TWO)[outcomes.index(None)]) as runtime:
        assert await note(runtime, "old") == "kept"


@pytest.mark.slow
@pytest.mark.parametrize(("early", "late"), [((), (ONE,)), ((ONE,), ())])
async def test_of_two_that_make_one_store_with_a_key_and_without_the_later_is_refused(
    location, monkeypatch, early, late
):
    add = unlocking._add

    async def be_overtaken(*given):
        monkeypatch.setattr(unlocking, "_add", add)
        await fill(location, *early)
        return await add(*given)

    monkeypatch.setattr(unlocking, "_add", be_overtaken)
    assert ("not encrypted" if late else "no key was given") in await refusal(location, *late)
    assert len(sql(location, "SELECT * FROM encryption_keys")) == 1
    async with service(location, *early) as runtime:
        assert await note(runtime, "old") == "kept"


@pytest.mark.slow
async def test_a_key_that_a_refused_process_left_behind_locks_no_plain_store(store):
    await fill(store)
    sql(store, "INSERT INTO encryption_keys (fingerprint) VALUES ('abc')")
    async with service(store) as runtime:
        assert await note(runtime, "old") == "kept"


@pytest.mark.slow
async def test_a_store_that_was_only_opened_with_no_key_takes_an_encrypted_copy(location, tmp_path):
    await fill(source := tmp_path / "source.db")
    async with service(location):
        pass
    await copy(source, location, new=ONE)
    async with service(location, ONE) as runtime:
        assert await note(runtime, "old") == "kept"


@pytest.mark.slow
async def test_several_that_make_one_store_with_the_same_key_all_get_it(location):
    async def add_one():
        async with service(location, ONE) as runtime:
            await note(runtime, "shared", "x")

    await asyncio.gather(add_one(), add_one(), add_one())
    async with service(location, ONE) as runtime:
        assert await note(runtime, "shared") == "xxx"


@pytest.mark.slow
async def test_an_old_key_is_needed_until_a_copy_retires_it(location, tmp_path):
    await fill(first := tmp_path / "first.db", ONE)
    support.looked_up.clear()
    async with service(first, TWO, ONE) as runtime:
        assert await note(runtime, "new", "added") == "added"
        assert await runtime.run(shout).execute("cached") == "CACHED"
    for key in (ONE, TWO):
        assert "A key is missing" in await refusal(first, key)
    await copy(first, location, f"{TWO}, {ONE}", TWO)
    assert "does not fit" in await refusal(location, ONE)
    async with service(location, TWO) as runtime:
        assert await runtime.verify() == []
        assert [await note(runtime, key) for key in ("old", "new")] == ["kept", "added"]
        await runtime.run(converse, "live").signal(go, "again")
        assert await runtime.run(converse, "live").result() == "HELLO again"
        assert await runtime.run(shout).execute("cached") == "CACHED"
    assert "cached" not in support.looked_up
    async with service(location, THREE, TWO) as runtime:
        assert await note(runtime, "old", "!") == "kept!"


@pytest.mark.slow
async def test_a_copy_with_no_new_key_keeps_the_keys_and_one_with_a_bad_key_makes_nothing(tmp_path):
    await fill(source := tmp_path / "source.db", ONE)
    target = tmp_path / "target.db"
    for keys, new, code in (
        (None, TWO, 1),
        (TWO, TWO, 1),
        (ONE, "no", 1),
        (ONE, "", 2),  # as from a shell variable that is not set
        (ONE, f"{TWO},{ONE}", 2),
    ):
        assert "REGROW_" in (await copy(source, target, keys, new, code)).output
        assert not target.exists()
    await copy(source, target, ONE)
    assert contents(target) == contents(source)


@pytest.mark.slow
async def test_a_copy_encrypts_a_store_of_the_first_release_and_its_work_goes_on(location):
    await copy(program.STORES / "format-1.db", location, new=ONE)
    assert "no key was given" in await refusal(location)
    world = program.World(frozen=False)
    async with program.runtime_on(location, world, encryption=Encryption(ONE)) as runtime:
        assert await runtime.verify() == []
        await check_actors(runtime)
        await check_runs(runtime)


async def test_a_command_with_a_new_key_does_not_lock_the_service_out(store):
    await fill(store, ONE)
    arguments = "signal", "live", "go", '"there"', "--store", store
    await asyncio.to_thread(regrow, *arguments, env={"REGROW_KEY": f"{TWO},{ONE}"})
    async with service(store, ONE) as runtime:
        assert await runtime.run(converse, "live").result() == "HELLO there"


@pytest.mark.slow
async def test_a_process_that_lacks_a_new_key_says_so_and_loses_nothing(location):
    async with service(location, ONE, shutdown=0.1) as behind:
        await note(behind, "old", "kept")
        async with Runtime(store=location, encryption=Encryption(TWO, ONE)) as client:
            await client.entity(support.Note, "old").send(support.Note.add, " and more")
        await until(lambda: "which this one lacks" in str(behind.health()))
    async with service(location, TWO, ONE) as runtime:
        assert await note(runtime, "old") == "kept and more"
        assert await runtime.stored_dead_letters() == []


WORKER = """
import asyncio, sys
from tests.encryption.support import service

async def main():
    async with service(*sys.argv[1:]):
        print("up", flush=True)
        await asyncio.to_thread(sys.stdin.read)
asyncio.run(main())
"""


@pytest.mark.slow
async def test_workers_take_a_new_key_one_by_one_while_work_goes_on(location):
    async def start(*keys):
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        command = sys.executable, "-c", WORKER, location, *keys
        workers.append(await asyncio.create_subprocess_exec(*command, cwd=ROOT, **pipes))
        assert await workers[-1].stdout.readline() == b"up\n"

    async def write_to_all(runtime, text):
        await asyncio.gather(*(note(runtime, f"n{n}", text) for n in range(16)))

    workers = []
    try:
        await start(ONE)
        await start(ONE)
        async with Runtime(store=location, encryption=Encryption(ONE, TWO)) as client:
            for number, keys in enumerate([(ONE, TWO), (ONE, TWO), (TWO, ONE), (TWO, ONE)]):
                await client.run(converse, f"r{number}").start(f"r{number}")
                await asyncio.gather(start(*keys), write_to_all(client, "a"))
                workers[number].kill() if number % 2 else workers[number].stdin.close()
                await workers[number].wait()
                await write_to_all(client, "b")
            for number in range(4):
                await client.run(converse, f"r{number}").signal(go, "done")
                assert await client.run(converse, f"r{number}").result() == f"R{number} done"
            assert {await note(client, f"n{n}") for n in range(16)} == {"ab" * 4}
            assert await client.verify() == []
    finally:
        for worker in workers:
            if worker.returncode is None:
                worker.kill()
            await worker.communicate()
