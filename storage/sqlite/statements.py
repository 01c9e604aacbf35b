"""Many rows in few statements.

Each statement gives up the GIL and must win it back from a busy event loop, which costs more
than the work itself. So rows travel as one VALUES list, padded to one of a few lengths so that
the compiled statement can be used again.

A statement that is made for an epoch changes no row unless that epoch is a member.
"""

import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from math import nan
from typing import Any, TypeAlias

from regrow.storage.batch import Changes
from regrow.storage.sql import SQLITE, assignments, listed, on_conflict, quoted, same_key
from regrow.storage.table import Key, Row, Table

MOST_VALUES = 32_765  # a default build takes 32,766 variables, and LIMIT needs one
_FEW_VALUES = 1_600
_MOST_ROWS = 512  # beyond this, a statement's memory grows and its speed does not
_NEVER_PADDED = 2  # rows

# There, each None or bytes that is bound raises and drops an AttributeError in the search for an
# adapter, which is most of what a row costs. A bytearray does not, nor NaN, which binds as NULL.
_SLOW_TO_ADAPT = sys.version_info < (3, 12)

Statement: TypeAlias = tuple[str, list[Any]]
Template: TypeAlias = Callable[[Table[Any], Any, str], str]


def _put(table: Table[Any], _: None, rows: str) -> str:
    # OR ROLLBACK spares SQLite a journal for undoing the statement alone.
    return f"INSERT OR ROLLBACK INTO {quoted(table.name)} {rows} {on_conflict(table)}"


def _append(table: Table[Any], _: None, rows: str) -> str:
    return f"INSERT OR ROLLBACK INTO {quoted(table.name)} ({listed(table.names[1:])}) {rows}"


def _update(table: Table[Any], names: tuple[str, ...], rows: str) -> str:
    return (
        f"UPDATE OR ROLLBACK {quoted(table.name)} AS t SET {assignments(table, names)} "
        f"FROM ({rows}) AS v WHERE {same_key(table, table.key)}"
    )


def _matching(table: Table[Any], length: int, rows: str) -> str:
    # CROSS JOIN fixes the order, so that the table is searched by its key and never scanned.
    return f"FROM ({rows}) AS v CROSS JOIN {quoted(table.name)} AS t ON {same_key(table, length)}"


def _delete(table: Table[Any], length: int, rows: str) -> str:
    found = f"SELECT t.rowid {_matching(table, length, rows)}"
    return f"DELETE FROM {quoted(table.name)} WHERE rowid IN ({found})"


def _get(table: Table[Any], _: None, rows: str) -> str:
    columns = ", ".join(f"t.{quoted(name)}" for name in table.names)
    return f"SELECT {columns} {_matching(table, table.key, rows)}"


def _is_member(epoch: int) -> str:
    return f"EXISTS (SELECT 1 FROM members WHERE epoch = {epoch:d})" if epoch else "true"


def _update_one(table: Table[Any], names: tuple[str, ...], epoch: int) -> str:
    """Spares a lone commit the temporary table that UPDATE ... FROM makes."""
    columns = enumerate(table.names[: table.key] + names, 1)
    terms = [f"{quoted(name)} = ?{number}" for number, name in columns]
    key, changed = " AND ".join(terms[: table.key]), ", ".join(terms[table.key :])
    return f"UPDATE {quoted(table.name)} SET {changed} WHERE {key} AND {_is_member(epoch)}"


@lru_cache(maxsize=512)
def _sql(
    template: Template, table: Table[Any], detail: Any, width: int, count: int, epoch: int
) -> str:
    if count == 1 and template is _update:
        return _update_one(table, detail, epoch)
    rows = ",".join([f"({','.join('?' * width)})"] * count)
    limit = SQLITE.limit.format("?") if count > _NEVER_PADDED else ""
    return template(
        table, detail, f"SELECT * FROM (VALUES {rows}) WHERE {_is_member(epoch)}{limit}"
    )


def _statements(
    template: Template, table: Table[Any], detail: Any, rows: Sequence[Key], room: int, epoch: int
) -> Iterator[Statement]:
    width, most = len(rows[0]), _MOST_ROWS
    while most > 1 and most * width > room:
        most //= 2
    for start in range(0, len(rows), most):
        part = rows[start : start + most]
        if _SLOW_TO_ADAPT and most > 1:  # rows that go one by one are too heavy to copy
            values = [
                nan if value is None else bytearray(value) if type(value) is bytes else value
                for row in part
                for value in row
            ]
        else:
            values = list(chain.from_iterable(part))
        count = given = len(part)
        if given > _NEVER_PADDED:
            count = 1 << (given - 1).bit_length()
            values += [0] * ((count - given) * width)
            values.append(given)
        yield _sql(template, table, detail, width, count, epoch), values


def most_values(written: int) -> int:
    """The values for one statement, on a connection that has written so many rows.

    To compile a statement costs twice as much as to run it, so a long one must be used often.
    """
    return _FEW_VALUES if written < 10_000 else MOST_VALUES


def writing(changed: Iterable[Changes], most: int, epoch: int = 0) -> Iterator[Statement]:
    """The statements that apply the changes. Each has up to `most` values, or else one row."""
    for changes in changed:
        table = changes.table
        if changes.ranges or changes.deletes:
            for keys in changes.deletions():
                yield from _statements(_delete, table, len(keys[0]), keys, most, epoch)
        if rows := changes.puts():
            yield from _statements(_put, table, None, rows, most, epoch)
        if changes.patches:
            for names, rows in changes.updates().items():
                yield from _statements(_update, table, names, rows, most, epoch)
        if changes.appended:
            rows = [row[1:] for row in changes.appended]
            yield from _statements(_append, table, None, rows, most, epoch)


def read(
    connection: sqlite3.Connection, table: Table[Row], keys: Sequence[Key]
) -> list[Row | None]:
    found = {
        row[: table.key]: table.make(row)
        for sql, values in _statements(_get, table, None, keys, MOST_VALUES, 0)
        for row in connection.execute(sql, values).fetchall()
    }
    return [found.get(key) for key in keys]
