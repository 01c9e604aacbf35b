"""A store on a virtual disk, whose calls take turns with other work and whose commits can fail."""

import asyncio
from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING, TypeVar

from regrow.storage.batch import Batch
from regrow.storage.sqlite.database import Database
from regrow.storage.sqlite.inline import Disk, InlineStore
from regrow.storage.sqlite.store import Runner

if TYPE_CHECKING:
    from regrow.testing.faults import Injector

T = TypeVar("T")

# A real store answers from a thread, so that other work goes on before and after each call.
_PASSES = (0, 0, 0, 1, 1, 2, 4)


class SimulatedStore(InlineStore):
    def __init__(self, disk: Disk | None, random: Random, faults: "Injector") -> None:
        super().__init__(disk)
        self._random = random
        self._faults = faults

    async def commit(self, batch: Batch) -> None:
        await self._faults.before_commit()
        await super().commit(batch)
        await self._faults.after_commit(batch)

    async def _run(self, runner: Runner | None, job: Callable[[Database], T]) -> T:
        await self._dawdle()
        result = await super()._run(runner if self._writing is not None else None, job)
        await self._dawdle()
        return result

    async def _dawdle(self) -> None:
        for _ in range(self._random.choice(_PASSES)):
            await asyncio.sleep(0)
