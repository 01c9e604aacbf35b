"""Every table of the current store format. A change here needs a numbered migration."""

from typing import Any

from regrow.storage.table import Table
from regrow.storage.tables import actors, runs

TABLES: tuple[Table[Any], ...] = (*actors.TABLES, *runs.TABLES)
