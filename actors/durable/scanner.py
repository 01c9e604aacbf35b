"""Wakes the entities whose mail lies in the store, as fast as there is room for them in memory.

Nothing in memory lists them, for there may be millions. While any may exist, each entity that loads
looks for its own mail first, and the scanner goes through the mail table by address.
"""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING

from regrow.storage.paging import pages
from regrow.storage.retry import FOREVER
from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import MAIL, MailRow

if TYPE_CHECKING:
    from regrow.actors.durable.entities import Entities

_PAGE = 1_000
_WOKEN_AT_ONCE = 50  # then the host's loop gets a pass


class MailScanner:
    def __init__(self, entities: "Entities") -> None:
        self.room = asyncio.Event()  # an entity has come to rest, or left memory
        self._entities = entities
        self._task: asyncio.Task[None] | None = None
        self._again = False

    @property
    def behind(self) -> bool:
        """Whether an entity that is not in memory may have mail."""
        return self._task is not None

    def start(self) -> None:
        self._again = True
        if self._task is None:
            self._task = self._entities.system.task(self._run())

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None

    async def _run(self) -> None:
        router = self._entities.router
        while self._again:
            self._again = False
            for kind in self._entities.groups:
                await self._wake(kind)
            if router.sealed:
                return  # and stay `behind`
        self._task = None

    async def _wake(self, kind: str) -> None:
        entities = self._entities
        router = entities.router
        where: list[Condition] = [("due", "=", 0.0), ("kind", "=", kind)]
        # A page that ends within one key's mail skips the rest of it, which the entity reads.
        query = Query(MAIL, where, ("key",), limit=_PAGE, without=("arguments",))
        async for rows in pages(self._read_ours, query):
            for count, row in enumerate({each.key: each for each in rows}.values(), 1):
                if count % _WOKEN_AT_ONCE == 0:
                    await asyncio.sleep(0)
                while not entities.has_room_for(row):
                    self.room.clear()
                    await self.room.wait()
                wanted = row.shard in router.local and not router.sealed
                if wanted and (kind, row.key) not in entities.cells:
                    entities.cell(kind, row.key)

    async def _read_ours(self, query: Query[MailRow]) -> list[MailRow]:
        router = self._entities.router
        if not router.local or router.sealed:
            return []
        ours = replace(query, where=[*query.where, ("shard", "in", sorted(router.local))])
        return await router.writer.select(ours, retry=FOREVER)
