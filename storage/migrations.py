"""The store's numbered formats, and the way from each to the next."""

from collections.abc import Sequence
from typing import NamedTuple

from regrow.storage import tables
from regrow.storage.errors import StoreError
from regrow.storage.sql import SQLITE, Dialect
from regrow.storage.tables import members


class Migration(NamedTuple):
    """The statements that turn one format into the next."""

    sqlite: Sequence[str]
    postgres: Sequence[str]


# The first leads from format 1 to format 2. Add to the end, and never change a released one.
MIGRATIONS: list[Migration] = []


def current_format() -> int:
    return len(MIGRATIONS) + 1


def check_format(name: str, found: int, *, read_only: bool = False) -> None:
    """Refuse a store that this version could misread."""
    current = current_format()
    if found > current:
        raise StoreError(
            f"The store {name} has format {found}, and this version of regrow knows formats up to "
            f"{current}. Upgrade regrow; the store is untouched."
        )
    if read_only and found < current:
        raise StoreError(
            f"The store {name} has format {found}, and must be brought to format {current} before "
            "it is read. Start a runtime on it once."
        )


def upgrade(found: int, dialect: Dialect) -> list[str]:
    """What brings a store of format `found` up to date. 0 stands for an empty database."""
    if found == 0:
        return [sql for table in (*members.TABLES, *tables.TABLES) for sql in dialect.create(table)]
    return [
        sql
        for migration in MIGRATIONS[found - 1 :]
        for sql in (migration.sqlite if dialect is SQLITE else migration.postgres)
    ]
