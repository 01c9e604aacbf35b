"""Whether the keys that were given fit a store. It is settled before anything else is written."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from os import PathLike
from typing import TYPE_CHECKING, cast

from regrow.storage.batch import Batch
from regrow.storage.encryption.keys import Encryption, short
from regrow.storage.errors import KeyRefused, StoreError
from regrow.storage.migrations import current_format
from regrow.storage.opening import make_store
from regrow.storage.retry import StoreRetry
from regrow.storage.store import Store
from regrow.storage.table import Query, Row, Table
from regrow.storage.tables.keys import KEYS, PLAIN, KeyRow
from regrow.storage.tables.members import MEMBERS
from regrow.storage.writer import Writer

if TYPE_CHECKING:
    from regrow.storage.encryption.store import EncryptedStore


async def unlocked(
    store: Store, encryption: Encryption | None, *, add_key: bool = False, shared: bool = True
) -> Store:
    """The open `store` as the layers above use it, or `KeyRefused`.

    With `add_key` the first key encrypts, and the store needs it from then on. With no key, a
    store that is `shared` with other processes is marked as plain. Without `add_key`, only a key
    that the store needs already is used, so that a command cannot lock the service out.
    """
    read: Callable[[], Awaitable[list[str]]] = partial(_needed, store)
    if add_key:  # a runtime's start outlasts a read that is refused once
        read = partial(StoreRetry(store.name).repeating, read, briefly=True)
    needed = await read()
    # A store of format 1 has no mark. A process that makes a new one adds its row before it joins.
    if encryption is not None and not needed and await _was_joined(store):
        needed = await read() or [PLAIN]
    _require(store, encryption, needed)
    own = PLAIN if encryption is None else next(iter(encryption._secrets))
    if add_key and own not in needed and (shared or own != PLAIN):
        needed = await _add(store, encryption, own)
    if encryption is None:
        return store
    if not needed:  # it is empty, and a runtime has yet to say whether it is encrypted
        raise KeyRefused(f"The store {store.name} has no key yet. Start a runtime on it first.")
    return cast(Store, wrapped(store, encryption, own if own in needed else needed[-1], needed[0]))


def wrapped(store: Store, encryption: Encryption, writing: str, first: str) -> "EncryptedStore":
    from regrow.storage.encryption.cipher import Cipher
    from regrow.storage.encryption.store import EncryptedStore

    return EncryptedStore(store, Cipher(encryption._secrets, writing, first))


async def as_plain(store: Store, table: Table[Row], rows: list[Row]) -> list[Row]:
    """Rows from a snapshot of `store`, decrypted if it is encrypted."""
    decrypted = getattr(store, "decrypted", None)
    return rows if decrypted is None else await decrypted(table, rows)


async def check_before_upgrade(location: str | PathLike[str], encryption: Encryption) -> None:
    """Opening a store for a runtime upgrades it, which a refused one must be spared."""
    store = make_store(location, read_only=True)
    try:
        await store.open()
        if await store.format() < current_format():
            await unlocked(store, encryption)
    except KeyRefused:
        raise
    except StoreError:
        pass  # it is new, or opening it will say what is wrong
    finally:
        await store.close()


async def _needed(store: Store) -> list[str]:
    return _fingerprints(await store.select(Query(KEYS, order=("number",))))


def _fingerprints(rows: Sequence[KeyRow]) -> list[str]:
    """Those of the keys that have written, oldest first, or only `PLAIN`. The first row decides."""
    if rows and rows[0].fingerprint == PLAIN:
        return [PLAIN]
    return list(dict.fromkeys(row.fingerprint for row in rows if row.fingerprint != PLAIN))


async def _was_joined(store: Store) -> bool:
    """Every runtime joins before it writes, and a copy or a backup keeps the count."""
    async with store.snapshot() as snapshot:
        return (await snapshot.serials()).get(MEMBERS.name, 0) > 0


def _require(store: Store, encryption: Encryption | None, needed: list[str]) -> None:
    if encryption is None:
        if needed in ([], [PLAIN]):
            return
        raise KeyRefused(
            f"The store {store.name} is encrypted, and no key was given. Pass "
            "Runtime(encryption=Encryption(key)), or set REGROW_KEY for a command or a "
            "dashboard. The store is untouched."
        )
    if needed == [PLAIN]:
        raise KeyRefused(
            f"The store {store.name} is not encrypted, but a key was given. Leave out "
            "`encryption` and REGROW_KEY, or stop the service and make an encrypted copy: "
            "REGROW_NEW_KEY=... regrow copy SOURCE TARGET. The store is untouched."
        )
    if not (missing := [each for each in needed if each not in encryption._secrets]):
        return
    problem = "The key does not fit" if len(missing) == len(needed) else "A key is missing for"
    raise KeyRefused(
        f"{problem} the store {store.name}. It needs the keys with the fingerprints "
        f"{', '.join(map(short, needed))}, and got {', '.join(map(short, encryption._secrets))}. "
        "Give each key that has written to it, as Encryption(key, *old_keys) or "
        "REGROW_KEY=key,old_key. An old key is needed until `regrow copy` with REGROW_NEW_KEY "
        "retires it. The store is untouched."
    )


async def _add(store: Store, encryption: Encryption | None, own: str) -> list[str]:
    """Of two processes that add different keys or a key and `PLAIN`, the later one is refused."""
    writer = Writer(store)
    writer.start()
    writer.retry.opening = True
    try:
        # Not by `append`, which would keep trying a store that refuses every write.
        batch = Batch(1)
        batch.append(KEYS, KeyRow(0, own))
        await writer.retrying(partial(store.commit, batch))
        rows = await writer.select(Query(KEYS, order=("number",)))
        earlier = _fingerprints([*takewhile(lambda row: row.fingerprint != own, rows)])
        try:
            _require(store, encryption, earlier)
        except KeyRefused:
            for row in rows:
                if row.fingerprint == own:
                    writer.delete(KEYS, row.number)
            with suppress(StoreError):
                await writer.committed()
            raise
        return [*earlier, own]
    finally:
        writer.abort()
        await writer.close()
