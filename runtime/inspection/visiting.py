"""Opens a store as a visitor, which creates nothing, migrates nothing, and joins nothing."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike
from typing import Literal, TypeAlias

from regrow.storage.encryption.keys import Encryption, from_environment
from regrow.storage.encryption.unlocking import unlocked
from regrow.storage.errors import StoreError
from regrow.storage.migrations import require_current
from regrow.storage.opening import make_store
from regrow.storage.store import Store
from regrow.storage.writer import Writer

# Those of a runtime, or those in the environment.
VisitorKeys: TypeAlias = Encryption | Literal["REGROW_KEY"] | None


def _given(keys: VisitorKeys) -> Encryption | None:
    return from_environment(keys) if isinstance(keys, str) else keys


@asynccontextmanager
async def opened(store: Store) -> AsyncIterator[Store]:
    try:
        await store.open()
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def reading(
    location: str | PathLike[str], keys: VisitorKeys = "REGROW_KEY"
) -> AsyncIterator[Store]:
    store = make_store(location, read_only=True)
    if store.name == ":memory:":
        raise StoreError("A store in memory is seen only by its own process. Give a file or a URL.")
    async with opened(store):
        yield await unlocked(store, _given(keys))


@asynccontextmanager
async def writing(location: str | PathLike[str]) -> AsyncIterator[Writer]:
    """What has not been awaited with `committed` is dropped on leaving."""
    async with asking(location) as writer:
        await require_writable(writer.store)
        yield writer


async def require_writable(store: Store) -> None:
    """Refuse an older format, which a running service may need as it is."""
    require_current(store.name, await store.format())


@asynccontextmanager
async def asking(
    location: str | PathLike[str], keys: VisitorKeys = "REGROW_KEY"
) -> AsyncIterator[Writer]:
    """A writer on a store of any format, for asking its processes to show themselves."""
    async with reading(location, keys):  # refuses what cannot even be read
        pass
    async with opened(make_store(location, create=False)) as store:
        writer = Writer(await unlocked(store, _given(keys)))
        writer.start()
        try:
            yield writer
        finally:
            writer.abort()
            await writer.close()
