"""Many rows in few statements.

Each statement gives up the GIL and must win it back from a busy event loop, which costs more
than the work itself. So rows travel as one VALUES list, padded to one of a few lengths so that
the compiled statement can be used again.
"""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, TypeAlias

from regrow.storage.batch import Changes
from regrow.storage.sql import assignments, listed, on_conflict, quoted, same_key
from regrow.storage.table import Key, Row, Table

MOST_ROWS = 512  # beyond this, a statement's memory grows and its speed does not

Template: TypeAlias = Callable[[Table[Any], Any, str], str]


def _put(table: Table[Any], _: None, rows: str) -> str:
    # OR ROLLBACK spares SQLite a journal for undoing the statement alone.
    return f"INSERT OR ROLLBACK INTO {quoted(table.name)} {rows} {on_conflict(table)}"


def _put_as_member(table: Table[Any], epoch: int, rows: str) -> str:
    member = f"SELECT 1 FROM members WHERE epoch = {epoch:d}"
    return _put(table, None, f"SELECT * FROM ({rows}) WHERE EXISTS ({member})")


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


@lru_cache(maxsize=512)
def _update_one(table: Table[Any], names: tuple[str, ...]) -> str:
    """Spares a lone commit the temporary table that UPDATE ... FROM makes."""
    terms = [f"{quoted(name)} = ?" for name in table.names[: table.key] + names]
    key, changed = " AND ".join(terms[: table.key]), ", ".join(terms[table.key :])
    return f"UPDATE {quoted(table.name)} SET {changed} WHERE {key}"


@lru_cache(maxsize=512)
def _sql(
    template: Template, table: Table[Any], detail: Any, width: int, count: int, pad: bool
) -> str:
    rows = "VALUES " + ",".join([f"({','.join('?' * width)})"] * count)
    return template(table, detail, f"SELECT * FROM ({rows}) WHERE true LIMIT ?" if pad else rows)


def _statements(
    template: Template, table: Table[Any], detail: Any, rows: Sequence[Key], most: int
) -> Iterator[tuple[str, Sequence[Any]]]:
    width = len(rows[0])
    if len(rows) == 1 and template is _update:
        yield _update_one(table, detail), (*rows[0][table.key :], *rows[0][: table.key])
        return
    if len(rows) == 1:
        yield _sql(template, table, detail, width, 1, False), rows[0]
        return
    while most * width >= 32766:  # the limit on variables in a default build
        most //= 2
    for start in range(0, len(rows), most):
        part = rows[start : start + most]
        values = list(chain.from_iterable(part))
        step = 1 << max(0, len(part).bit_length() - 3)
        padding = -len(part) % step
        if padding:
            values += [0] * (padding * width)
            values.append(len(part))
        yield _sql(template, table, detail, width, len(part) + padding, padding > 0), values


def write(connection: sqlite3.Connection, changed: Iterable[Changes], most: int) -> None:
    """Apply changes inside a transaction, at `most` rows to a statement."""
    for changes in changed:
        work: list[tuple[Template, Any, Sequence[Key]]] = []
        if changes.rows or changes.ranges:
            work += [(_delete, len(keys[0]), keys) for keys in changes.deletions()]
            work.append((_put, None, changes.puts()))
        if changes.patches:
            work += [(_update, names, rows) for names, rows in changes.updates().items()]
        if changes.appended:
            work.append((_append, None, [row[1:] for row in changes.appended]))
        for template, detail, rows in work:
            if rows:
                for sql, values in _statements(template, changes.table, detail, rows, most):
                    connection.execute(sql, values)


def as_one(changed: Collection[Changes], epoch: int, most: int) -> tuple[str, Sequence[Any]] | None:
    """One statement for all the changes, if there is one. It changes no row for a non-member."""
    if len(changed) != 1:
        return None
    (changes,) = changed
    if changes.ranges or changes.patches or changes.appended or not 0 < len(changes.rows) <= most:
        return None
    table, rows = changes.table, changes.puts()
    if len(rows) < len(changes.rows) or len(table.names) == table.key:  # that might change none
        return None
    first, *rest = _statements(_put_as_member, table, epoch, rows, most)
    return None if rest else first


def read(
    connection: sqlite3.Connection, table: Table[Row], keys: Sequence[Key]
) -> list[Row | None]:
    found = {
        row[: table.key]: table.make(row)
        for sql, values in _statements(_get, table, None, keys, MOST_ROWS)
        for row in connection.execute(sql, values).fetchall()
    }
    return [found.get(key) for key in keys]
