"""The SQL that SQLite and PostgreSQL share, made from the tables' declarations."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from regrow.storage.errors import DefinitionError
from regrow.storage.table import SHARDS, Condition, Query, Table, storable

# Whatever belongs to a process that is no longer a member.
SWEEP = (
    "DELETE FROM owners WHERE epoch NOT IN (SELECT epoch FROM members)",
    "DELETE FROM snapshots WHERE epoch NOT IN (SELECT epoch FROM members)",
    f"DELETE FROM inbox WHERE shard >= {SHARDS} "
    f"AND shard - {SHARDS} NOT IN (SELECT epoch FROM members)",
)


def enlisting(epoch: int, if_needed: bool) -> str:
    nobody_else = " AND NOT EXISTS (SELECT 1 FROM members WHERE client = 0)" if if_needed else ""
    return f"UPDATE members SET client = 0 WHERE epoch = {epoch:d}{nobody_else}"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))


def on_conflict(table: Table[Any]) -> str:
    """The clause that makes an INSERT replace the row with the same key."""
    others = ", ".join(
        f"{name} = excluded.{name}" for name in map(quoted, table.names[table.key :])
    )
    action = f"UPDATE SET {others}" if others else "NOTHING"
    return f"ON CONFLICT ({listed(table.names[: table.key])}) DO {action}"


def same_key(table: Table[Any], length: int) -> str:
    """Matches the first columns of the table `t` with those of the given rows `v`."""
    names = enumerate(table.names[:length], 1)
    return " AND ".join(f"t.{quoted(name)} = v.column{number}" for number, name in names)


def assignments(table: Table[Any], names: Sequence[str]) -> str:
    """Sets `names` from the columns of `v` that follow the key."""
    return ", ".join(f"{quoted(name)} = v.column{n}" for n, name in enumerate(names, table.key + 1))


def _successor(prefix: str) -> str | None:
    """The least text above all that starts with `prefix`."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    if not stem:
        return None
    point = ord(stem[-1]) + 1
    return stem[:-1] + chr(0xE000 if point == 0xD800 else point)


@cache
def _cases() -> dict[str, list[str]]:
    """All the forms of each letter. Some have more than two, such as the Greek sigma."""
    forms: dict[str, list[str]] = {}
    for letter in map(chr, range(0x20000)):  # no later plane has letters with cases
        if letter.lower() != letter.upper():
            # Folding leaves the dot of the Turkish capital I as a mark of its own.
            forms.setdefault(letter.upper().casefold().removesuffix("\u0307"), []).append(letter)
    return {letter: group for group in forms.values() for letter in group}


def _in_any_case(text: str, regex: bool) -> str:
    """A pattern that finds `text`. The databases' own lower() knows only ASCII letters here."""
    parts = []
    for letter in text:
        if cases := _cases().get(letter):
            parts.append(f"(?:{'|'.join(cases)})" if regex else f"[{''.join(cases)}]")
        elif regex:
            parts.append(re.escape(letter))
        else:
            parts.append(f"[{letter}]" if letter in "*?[" else letter)
    return "".join(parts) if regex else f"*{''.join(parts)}*"


@dataclass(frozen=True)
class Dialect:
    """The few words in which the databases differ."""

    types: Mapping[type, str]
    serial: str
    parameter: str  # formatted with its number
    limit: str  # formatted with its parameter
    differs: str
    position: str
    regex: bool  # otherwise patterns are GLOB's
    arrays: bool
    nulls_first: bool  # whether NULL sorts lowest without being told

    def create(self, table: Table[Any]) -> list[str]:
        parts = [
            f"{quoted(name)} {self.types[kind]}{'' if nullable else ' NOT NULL'}"
            for name, kind, nullable in table.columns.values()
        ]
        if table.serial:
            parts[0] = f"{quoted(table.names[0])} {self.serial}"
        else:
            parts.append(f"PRIMARY KEY ({listed(table.names[: table.key])})")
        return [f"CREATE TABLE {quoted(table.name)} ({', '.join(parts)})"] + [
            f"CREATE INDEX {quoted('_'.join((table.name, 'by', *index)))} "
            f"ON {quoted(table.name)} ({self._order(table, index, descending=False)})"
            for index in table.indexes
        ]

    def select(self, query: Query[Any]) -> tuple[str, list[Any]]:
        table = query.table
        _check(table, (*query.order, *query.without))
        values: list[Any] = []
        columns = ", ".join("NULL" if n in query.without else quoted(n) for n in table.names)
        sql = f"SELECT {columns} FROM {quoted(table.name)}{self._where(query, values)}"
        if query.order:
            sql += f" ORDER BY {self._order(table, query.order, query.descending)}"
        if query.limit is not None:
            sql += self.limit.format(self._bind(max(0, min(query.limit, sys.maxsize)), values))
        return sql, values

    def count(self, query: Query[Any], by: Sequence[str]) -> tuple[str, list[Any]]:
        _check(query.table, (*by, *query.order))
        values: list[Any] = []
        source = f"FROM {quoted(query.table.name)}{self._where(query, values)}"
        if by:
            return f"SELECT {listed(by)}, count(*) {source} GROUP BY {listed(by)}", values
        return f"SELECT count(*) {source}", values

    def _order(self, table: Table[Any], names: Sequence[str], descending: bool) -> str:
        direction = " DESC" if descending else ""
        nulls = "" if self.nulls_first else " NULLS LAST" if descending else " NULLS FIRST"
        return ", ".join(
            quoted(name) + direction + (nulls if table.columns[name].nullable else "")
            for name in names
        )

    def _bind(self, value: Any, values: list[Any]) -> str:
        values.append(storable(value))
        return self.parameter.format(len(values))

    def _where(self, query: Query[Any], values: list[Any]) -> str:
        _check(query.table, [name for name, _, _ in query.where])
        tests = [self._test(condition, values) for condition in query.where]
        if query.after is not None:
            last = ", ".join(self._bind(value, values) for value in query.after)
            tests.append(f"({listed(query.order)}) {'<' if query.descending else '>'} ({last})")
        return f" WHERE {' AND '.join(tests)}" if tests else ""

    def _test(self, condition: Condition, values: list[Any]) -> str:
        name, operator, value = condition
        column = quoted(name)
        match operator:
            case "=" | "!=" if value is None:
                return f"{column} IS {'NULL' if operator == '=' else 'NOT NULL'}"
            case "!=":
                return f"{column} {self.differs} {self._bind(value, values)}"
            case "=" | "<" | "<=" | ">" | ">=":
                return f"{column} {operator} {self._bind(value, values)}"
            case "in" if self.arrays:
                return f"{column} = ANY({self._bind(list(map(storable, value)), values)})"
            case "in" if set(map(type, value)) == {int}:  # such as shards, which are slow to bind
                return f"{column} IN ({','.join(map(str, value))})"
            case "in":
                return f"{column} IN ({', '.join(self._bind(each, values) for each in value)})"
            case "not in":
                among = self._test((name, "in", value), values)
                return f"({column} IS NOT NULL AND NOT ({among}))"
            case "contains":
                return f"{self.position}({column}, {self._bind(value, values)}) > 0"
            case "search":
                pattern = self._bind(_in_any_case(storable(value), self.regex), values)
                return f"{column} {'~' if self.regex else 'GLOB'} {pattern}"
            case "prefix":
                test = f"{column} >= {self._bind(value, values)}"
                end = _successor(storable(value))
                return test if end is None else f"{test} AND {column} < {self._bind(end, values)}"
        raise DefinitionError(f"A query has the unknown operator {operator!r}.")


def _check(table: Table[Any], names: Iterable[str]) -> None:
    # SQLite would take an unknown quoted name for a string, and answer wrongly.
    for name in names:
        if name not in table.columns:
            raise DefinitionError(
                f"Table {table.name} has no column {name!r}. It has {', '.join(table.names)}."
            )


SQLITE = Dialect(
    types={str: "TEXT", int: "INTEGER", float: "REAL", bytes: "BLOB"},
    serial="INTEGER PRIMARY KEY AUTOINCREMENT",
    parameter="?",
    limit=" LIMIT {} + 0",  # recent versions compile a statement again whenever a bare one is bound
    differs="IS NOT",
    position="instr",
    regex=False,
    arrays=False,
    nulls_first=True,
)
POSTGRES = Dialect(
    types={str: 'text COLLATE "C"', int: "bigint", float: "double precision", bytes: "bytea"},
    serial="bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY",
    parameter="${}",
    limit=" LIMIT {}",
    differs="IS DISTINCT FROM",
    position="strpos",
    regex=True,
    arrays=True,
    nulls_first=False,
)
