"""Every table of the current store format. A change here needs a numbered migration."""

from typing import Any

from regrow.storage.table import Table
from regrow.storage.tables import actors, operations, runs, schedules

TABLES: tuple[Table[Any], ...] = (
    *actors.TABLES,
    *runs.TABLES,
    *schedules.TABLES,
    *operations.TABLES,
)
