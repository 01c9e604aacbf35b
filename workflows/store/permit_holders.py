"""Which runs keep a pending run from its permit, by the store's rows."""

from regrow.storage.paging import read_all
from regrow.storage.table import Query
from regrow.storage.tables.limits import LIMITS, PERMITS, PermitRow
from regrow.storage.writer import Writer


class PermitHolders:
    """It reads the permits once. A run that has let go of one since then has ended."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._held: list[PermitRow] | None = None

    async def blocking(self, id: str, limits: str, group: str) -> tuple[str, list[str]] | None:
        """The name of a limit whose permits other runs hold to the last, and their ids."""
        for name in limits.split("\n"):
            limit = await self._writer.get(LIMITS, name)
            if limit is None or limit.concurrency is None:
                continue
            if self._held is None:
                order = ("limits", "group", "rank", "position", "id")
                query = Query(PERMITS, [("status", "=", "held")], order)
                self._held = await read_all(self._writer.select, query)
            runs = [
                permit.run
                for permit in self._held
                if permit.run is not None
                and (permit.group == group or not limit.per_group)
                and name in permit.limits.split("\n")
            ]
            if len(runs) >= limit.concurrency and id not in runs:
                return name, runs
        return None
