"""Every table of the current store format. A change here needs a numbered migration."""

from typing import Any

from regrow.storage.table import Table
from regrow.storage.tables import (
    actors,
    histories,
    keys,
    limits,
    operations,
    questions,
    runs,
    schedules,
    streams,
    topics,
)

TABLES: tuple[Table[Any], ...] = (
    *actors.TABLES,
    *runs.TABLES,
    *questions.TABLES,
    *limits.TABLES,
    *streams.TABLES,
    *schedules.TABLES,
    *operations.TABLES,
    *topics.TABLES,
    *histories.TABLES,
    *keys.TABLES,
)
