"""A whole batch as one statement.

It costs one round trip, and no lock is ever held while the server waits for this process, which
may be paused or cut off.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from regrow.storage.batch import Changes
from regrow.storage.postgres.address import Address
from regrow.storage.sql import POSTGRES, assignments, listed, on_conflict, quoted, same_key
from regrow.storage.table import Key, Table
from regrow.storage.tables.actors import INBOX
from regrow.storage.tables.streams import STREAM_NEWS
from regrow.storage.tables.topics import EVENTS

# A plan is kept, and may have been made when a table was empty. These settings and the LATERAL
# joins below leave the planner no choice but to look each row up by its key.
BY_KEY = (
    "plan_cache_mode = force_generic_plan",
    *(f"enable_{way} = off" for way in ("seqscan", "bitmapscan", "hashjoin", "mergejoin")),
)

# A server that has gone back in time can give an epoch out again, so the process must match too.
OWN_ROW = "(epoch, pid, host) = ($1, $2, $3)"

# Each takes the writer, this batch's receipt, and the last receipt confirmed. A server that has
# lost a confirmed batch, in a crash or a failover, fails the test on the last.
MEMBER_FENCE = f"UPDATE members SET batch = $4 WHERE {OWN_ROW} AND batch < $4 AND batch >= $5"
GUEST_FENCE = (
    "INSERT INTO receipts AS r (writer, batch) VALUES ($1, $2) ON CONFLICT (writer) "
    "DO UPDATE SET batch = $2 WHERE r.batch < $2 AND r.batch >= $3"
)

# For a batch that was applied before. Its receipt shows only that the primary has it, so these
# write again, and their commits wait for the standbys. Each takes the writer and the receipt.
MEMBER_REPEAT = f"UPDATE members SET batch = batch WHERE {OWN_ROW} AND batch >= $4"
GUEST_REPEAT = "UPDATE receipts SET batch = batch WHERE writer = $1 AND batch >= $2"

_PASSED = "EXISTS (SELECT FROM fence)"
_CACHED = 1024  # pieces of text, which would otherwise be put together for each commit


def _rows(table: Table[Any], names: Sequence[str], rows: Sequence[Key], values: list[Any]) -> str:
    """`rows` as the relation `v`, sent as one array for each column."""
    first = len(values) + 1
    values.extend(zip(*rows, strict=True))
    return _unnest(table, tuple(names), first)


@lru_cache(_CACHED)
def _unnest(table: Table[Any], names: tuple[str, ...], first: int) -> str:
    arrays = ", ".join(
        f"${number}::{POSTGRES.types[table.columns[name].type].partition(' COLLATE')[0]}[]"
        for number, name in enumerate(names, first)
    )
    return f"unnest({arrays}) AS v({', '.join(f'column{n + 1}' for n in range(len(names)))})"


@lru_cache(_CACHED)
def _upsert(table: Table[Any], source: str) -> str:
    return (
        f"INSERT INTO {quoted(table.name)} ({listed(table.names)}) SELECT * FROM {source} "
        f"WHERE {_PASSED} {on_conflict(table)}"
    )


@lru_cache(_CACHED)
def _lookup(table: Table[Any], length: int, columns: str) -> str:
    return (
        f"LATERAL (SELECT {columns} FROM {quoted(table.name)} AS t "
        f"WHERE {same_key(table, length)} OFFSET 0) AS found"
    )


def _parts(changes: Changes, values: list[Any]) -> Iterable[str]:
    table = changes.table
    name, key = quoted(table.name), table.names[: table.key]
    puts = changes.puts()
    for keys in changes.deletions():
        length = len(keys[0])
        sql = (
            f"DELETE FROM {name} WHERE {_PASSED} AND ctid = ANY(ARRAY(SELECT found.ctid FROM "
            f"{_rows(table, key[:length], keys, values)}, {_lookup(table, length, 'ctid')}))"
        )
        # The parts of a statement have no order, so a range must spare what is put back in it.
        if length < table.key and (
            spared := [row[: table.key] for row in puts if row[:length] in changes.ranges[length]]
        ):
            sql += (
                f" AND ({listed(key)}) NOT IN (SELECT * FROM {_rows(table, key, spared, values)})"
            )
        yield sql
    if puts:
        yield _upsert(table, _rows(table, table.names, puts, values))
    for names, rows in changes.updates().items():
        yield (
            f"UPDATE {name} AS target SET {assignments(table, names)} FROM "
            f"{_rows(table, (*key, *names), rows, values)}, {_lookup(table, table.key, 'ctid')} "
            f"WHERE {_PASSED} AND target.ctid = found.ctid"
        )
    if changes.appended:
        rows = [row[1:] for row in changes.appended]
        yield (
            f"INSERT INTO {name} ({listed(table.names[1:])}) SELECT * FROM "
            f"{_rows(table, table.names[1:], rows, values)} WHERE {_PASSED}"
        )


def commit(address: Address, fence: str, changed: Iterable[Changes], values: list[Any]) -> str:
    """A statement that gives a row if the fence let it through. It adds its values to `values`."""
    # In a fixed order, so that there are few different statements to plan.
    changed = sorted(changed, key=lambda changes: changes.table.name)
    appended = [changes.table for changes in changed if changes.appended]
    parts = [part for changes in changed for part in _parts(changes, values)]
    # Appenders take turns, so that numbers become visible in order and a reader skips none.
    turn = f"pg_advisory_xact_lock({address.key}, 0)::text" if appended else "1"
    news = INBOX in appended or EVENTS in appended
    notice = f", pg_notify('{address.channel}', 'mail')::text" if news else ""
    if STREAM_NEWS in appended:
        notice += f", pg_notify('{address.channel}', 'streams')::text"
    return (
        f"WITH fence AS ({fence} RETURNING {turn})"
        + "".join(f", part{number} AS ({part})" for number, part in enumerate(parts))
        + f" SELECT true{notice} FROM fence"
    )


def insert(table: Table[Any], rows: Sequence[Key]) -> tuple[str, list[Any]]:
    values: list[Any] = []
    source = _rows(table, table.names, rows, values)
    return (
        f"INSERT INTO {quoted(table.name)} ({listed(table.names)}) SELECT * FROM {source}",
        values,
    )


def get(table: Table[Any], keys: Sequence[Key]) -> tuple[str, list[Any]]:
    values: list[Any] = []
    wanted = _rows(table, table.names[: table.key], keys, values)
    return f"SELECT found.* FROM {wanted}, {_lookup(table, table.key, listed(table.names))}", values
