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


def _to_format_2(text: str, integer: str, position: str) -> list[str]:
    return [
        f"ALTER TABLE runs ADD COLUMN nonce {text}",
        f"ALTER TABLE schedules ADD COLUMN times {text}",
        f"CREATE TABLE run_holds (run {text} NOT NULL, holder {text} NOT NULL, "
        f"generation {integer} NOT NULL, PRIMARY KEY (run, holder))",
        # An operation on a run is recorded under a name such as "start run ID".
        f"INSERT INTO run_holds SELECT DISTINCT substr(name, {position}(name, ' run ') + 5), id, "
        "generation FROM runs JOIN calls ON run = id WHERE runs.status != 'completed' "
        "AND kind = 'op' AND name LIKE '% run %' AND length(name) < 1024",
    ]


# The first leads from format 1 to format 2. Add to the end, and never change a released one.
MIGRATIONS: list[Migration] = [
    Migration(
        sqlite=[
            *_to_format_2("TEXT", "INTEGER", "instr"),
            # SQLite adds a required column only with a default, so the table is made anew.
            "ALTER TABLE members RENAME TO former",
            "CREATE TABLE members (epoch INTEGER PRIMARY KEY AUTOINCREMENT, pid INTEGER NOT NULL, "
            "host TEXT NOT NULL, client INTEGER NOT NULL, batch INTEGER NOT NULL, "
            "renewed REAL NOT NULL, expires REAL NOT NULL, format INTEGER NOT NULL)",
            "UPDATE sqlite_sequence SET name = 'members' WHERE name = 'former'",
            "INSERT INTO members SELECT *, 1 FROM former",
            "DROP TABLE former",
        ],
        postgres=[
            *_to_format_2('text COLLATE "C"', "bigint", "strpos"),
            "ALTER TABLE members ADD COLUMN format bigint NOT NULL DEFAULT 1",
            "ALTER TABLE members ALTER COLUMN format DROP DEFAULT",
        ],
    ),
]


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
