"""What a stored value is, and what comes of one that was changed or moved."""

import enum
from contextlib import asynccontextmanager

import pytest

from regrow import DefinitionError, EncodingError, Encryption, RegrowError
from regrow.runtime.inspection.visiting import opened
from regrow.storage.batch import Batch
from regrow.storage.codec import pack, unpack
from regrow.storage.codec.seal import seal, unseal
from regrow.storage.encryption import cipher
from regrow.storage.encryption.store import ROWS_AT_ONCE
from regrow.storage.encryption.unlocking import unlocked
from regrow.storage.maintenance import verify
from regrow.storage.opening import make_store
from regrow.storage.table import Query
from regrow.storage.tables import TABLES
from regrow.storage.tables.actors import INBOX, STATES, InboxRow, StateRow
from regrow.storage.tables.operations import AUDIT, AuditRow
from regrow.storage.tables.private import DAMAGED_TEXT
from regrow.storage.tables.runs import CACHE, CacheRow
from regrow.storage.tables.schedules import TICKS, TickRow
from tests.encryption.support import ONE, literal, note, service, shout, sql


@asynccontextmanager
async def encrypted(location):
    async with opened(make_store(location)) as store:
        yield await unlocked(store, Encryption(ONE), add_key=True)


async def put(store, table, *rows):
    batch = Batch()
    for row in rows:
        (batch.append if table.serial else batch.put)(table, row)
    await store.commit(batch)
    return batch


def state(key, value="value"):
    return StateRow("Note", key, 0, 1, pack(value), 0.0)


def flipped(blob, index):
    return blob[:index] + bytes([blob[index] ^ 1]) + blob[index + 1 :]


async def test_a_row_of_every_table_comes_back_as_it_went_in(location):
    values = {str: "née", int: 256, float: 1.5, bytes: pack("a secret")}
    async with encrypted(location) as store:
        for table in (each for each in TABLES if each.name != "encryption_keys"):
            row = table.make([values[column.type] for column in table.columns.values()])
            await put(store, table, row)
            (found,) = await store.select(Query(table))
            assert found[table.serial :] == row[table.serial :]
            assert await store.get(table, [found[: table.key]]) == [found]
            keyless = Query(table, without=table.names[: table.key])
            assert (await store.select(keyless))[0][table.key :] == row[table.key :]
            async with store.snapshot() as snapshot:
                assert "a secret" not in repr(await snapshot.select(Query(table)))
            (batch := Batch()).delete(table, found[:1])
            await store.commit(batch)
            assert await store.count(Query(table)) == {(): 0}


async def test_a_key_is_the_same_place_however_it_is_spelled(location):
    class Colour(str, enum.Enum):  # noqa: UP042
        RED = "red"

    class Name(str):
        pass

    async with encrypted(location) as store:
        await put(store, STATES, state(Colour.RED), state(Name("blue")), state("nul\0"))
        await put(store, STATES, state("half\ud800"))
        await put(store, TICKS, TickRow("daily", 5, 0, None, "why\0\ud800"))
        assert [unpack(row.state, "") for row in await store.select(Query(STATES))] == ["value"] * 4
        assert (await store.select(Query(TICKS)))[0].skipped == r"why\x00\ud800"


async def test_a_large_batch_is_stored_whole_and_once_and_is_left_as_it_was(location):
    rows = [state(f"{n:05}", n) for n in range(2 * ROWS_AT_ONCE + 1)]
    async with encrypted(location) as store:
        batch = await put(store, STATES, *rows)
        assert batch.changes[STATES].puts() == rows
        assert await store.select(Query(STATES, order=("key",))) == rows
        batch = await put(store, INBOX, *[InboxRow(0, 1, "k", "k", pack(1), 0.0)] * len(rows))
        await store.commit(batch)
        assert await store.count(Query(INBOX)) == {(): len(rows)}


async def test_no_nonce_repeats_and_a_subkey_is_replaced_before_its_limit(store, monkeypatch):
    monkeypatch.setattr(cipher, "MOST_BLOBS", 100)
    for process in "ab":
        async with encrypted(store) as one:
            for commit in range(20):
                await put(one, STATES, *(state(f"{process}{commit}.{n}") for n in range(10)))
    blobs = [blob for (blob,) in sql(store, "SELECT state FROM states")]
    salts = [blob[9:21] for blob in blobs]
    assert len({blob[21:33] for blob in blobs}) == len(blobs) == 400
    assert max(map(salts.count, salts)) <= 100
    assert all(unseal(blob, "") for blob in blobs)  # the checksum covers the ciphertext
    async with encrypted(store) as one:
        assert await verify(one) == []


async def test_a_change_to_any_byte_is_noticed_even_with_a_checksum_to_match(store):
    async with encrypted(store) as one:
        await put(one, STATES, state("a"), state("b"))
        ((blob,),) = sql(store, "SELECT state FROM states WHERE key = 'a'")
        changed = [flipped(blob, index) for index in range(len(blob))]
        forged = [seal(each[4:]) for each in changed[4:]]
        for each in (*changed, *forged, seal(blob[4:30]), b"", pack("not encrypted")):
            sql(store, f"UPDATE states SET state = {literal(store, each)} WHERE key = 'a'")
            bad, good = await one.select(Query(STATES, order=("key",)))
            assert good == state("b")
            with pytest.raises(EncodingError, match="damaged"):
                unpack(bad.state, "It")


@pytest.mark.slow
async def test_a_changed_or_moved_value_fails_only_its_own_actor_or_run(location):
    async with service(location, ONE) as runtime:
        for key in ("sound", "changed", "moved"):
            await note(runtime, key, key)
            await runtime.run(shout, key).execute(key)
    ((blob,),) = sql(location, "SELECT state FROM states WHERE key = 'changed'")
    for statement in (
        f"states SET state = {literal(location, flipped(blob, 40))} WHERE key = 'changed'",
        "states SET state = (SELECT state FROM states WHERE key = 'sound') WHERE key = 'moved'",
        "runs SET outcome = input WHERE id = 'moved'",
    ):
        sql(location, f"UPDATE {statement}")
    async with service(location, ONE) as runtime:
        for attempt in (
            note(runtime, "changed"),
            note(runtime, "moved"),
            runtime.run(shout, "moved").result(),
        ):
            with pytest.raises(RegrowError, match="damaged"):
                await attempt
        assert await note(runtime, "sound") == "sound"
        assert await runtime.run(shout, "sound").result() == "SOUND"
        assert len(await runtime.runs()) == len(await runtime.verify()) == 3


async def test_damaged_text_says_so_and_its_row_can_still_be_deleted(store):
    async with encrypted(store) as one:
        await put(one, AUDIT, AuditRow("a", 0.0, "me", "signal", None, "detail", "stored", None))
        (batch := Batch()).update(AUDIT, ("a",), {"reason": "because"})
        batch.put(CACHE, CacheRow("digest", "step", pack(1), 0.0, 0.0))
        await one.commit(batch)
        assert len(await one.select(Query(CACHE, [("digest", "in", ["digest"])]))) == 1
        sql(store, "UPDATE audit SET detail = 'é' || detail")
        sql(store, "UPDATE step_cache SET digest = 'é' || digest")
        (record,), (cached,) = await one.select(Query(AUDIT)), await one.select(Query(CACHE))
        assert (record.detail, record.reason) == (DAMAGED_TEXT, "because")
        assert [problem.table for problem in await verify(one)] == ["step_cache", "audit"]
        (batch := Batch()).delete(CACHE, (cached.digest,))
        await one.commit(batch)
        assert await one.select(Query(CACHE)) == []
        with pytest.raises(DefinitionError, match="cannot search"):
            await one.select(Query(AUDIT, [("reason", "search", "because")]))
