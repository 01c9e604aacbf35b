"""Wakes the entities whose mail lies in the store, as fast as there is room for them in memory.

Nothing in memory lists them, for there may be millions. While any may exist, each entity that loads
looks for its own mail first, and the waker goes through the mail table by address.
"""

import asyncio
from typing import TYPE_CHECKING

from regrow.actors.log import logger
from regrow.storage.errors import StoreError
from regrow.storage.table import Condition, Key, Query
from regrow.storage.tables.actors import MAIL

if TYPE_CHECKING:
    from regrow.actors.durable.entities import Entities

_PAGE = 1_000
_WOKEN_AT_ONCE = 50  # then the host's loop gets a pass
_RETRY = 1.0


class Waker:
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
        post = self._entities.post
        while self._again:
            self._again = False
            try:
                await self._wake_all()
            except StoreError as error:
                logger("regrow.store").warning("stored mail cannot be read", reason=str(error))
                self._again = True
                await post.system.clock.sleep(_RETRY)
            if post.sealed:
                return  # and stay `behind`
        self._task = None

    async def _wake_all(self) -> None:
        entities = self._entities
        post = entities.post
        for kind in entities.families:
            after: Key | None = None
            while post.local and not post.sealed:
                where: list[Condition] = [("due", "=", 0.0), ("kind", "=", kind)]
                where.append(("shard", "in", sorted(post.local)))
                query = Query(
                    MAIL, where, ("key",), after=after, limit=_PAGE, without=("arguments",)
                )
                letters = await post.writer.select(query, patient=True)
                for count, letter in enumerate({each.key: each for each in letters}.values(), 1):
                    if count % _WOKEN_AT_ONCE == 0:
                        await asyncio.sleep(0)
                    while not entities.has_room_for(letter):
                        self.room.clear()
                        await self.room.wait()
                    wanted = letter.shard in post.local and not post.sealed
                    if wanted and (kind, letter.key) not in entities.cells:
                        entities.cell(kind, letter.key)
                if len(letters) < _PAGE:
                    break
                after = (letters[-1].key,)
