"""The SQLite store with no thread, file or timer, for simulations in virtual time."""

import weakref
from collections.abc import Callable
from typing import TypeVar

from regrow.storage.sqlite.connecting import open_in_memory
from regrow.storage.sqlite.database import Database
from regrow.storage.sqlite.presence import SharedPresence
from regrow.storage.sqlite.store import Runner, SQLiteStore
from regrow.storage.store import StoreNotice

T = TypeVar("T")


class Disk:
    """The data, which outlives the stores that are opened on it."""

    def __init__(self) -> None:
        self.database = open_in_memory("(simulated)")
        self.present: dict[int, Callable[[StoreNotice], None] | None] = {}
        weakref.finalize(self, self.database.close)


class _Inline:
    def __init__(self, database: Database, *, owned: bool) -> None:
        self._database = database
        self._owned = owned

    async def run(self, job: Callable[[Database], T]) -> T:
        return job(self._database)

    async def end(self) -> None:
        if self._owned:
            self._database.close()


class InlineStore(SQLiteStore):
    """One process's view of a `Disk`. Several may share one, together or in turn."""

    def __init__(self, disk: Disk | None = None) -> None:
        self.disk = disk or Disk()
        super().__init__(self.disk.database.name, SharedPresence(self.disk.present))

    def crash(self) -> None:
        """Die without leaving: every later call fails, and other members find this one dead."""
        self._writing = self._reading = None
        self._presence.unregister()
        self._presence.notify("members")

    async def _connect(self) -> None:
        self._writing = self._reading = _Inline(self.disk.database, owned=False)

    async def _connect_reader(self) -> Runner:
        return _Inline(open_in_memory(self.name, self.disk.database), owned=True)
