"""How a table is declared, and how its rows are asked for, in terms that every database shares."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar

SHARDS = 256

Row = TypeVar("Row", bound=tuple[Any, ...])
Key: TypeAlias = tuple[Any, ...]
Operator: TypeAlias = Literal["=", "!=", "<", "<=", ">", ">=", "in", "prefix", "contains"]
Condition: TypeAlias = tuple[str, Operator, Any]  # "=" and "!=" take None as well


def shard_of(kind: str, key: str) -> int:
    """Part of the store's format. What follows a `~` is left out, so a child joins its parent."""
    return zlib.crc32(f"{kind}/{key.partition('~')[0]}".encode()) % SHARDS


@dataclass(frozen=True, eq=False)
class Table(Generic[Row]):
    """A table whose rows are the NamedTuple `row`, and whose first `key` columns identify one.

    A column is `str`, `int`, `float` or `bytes`, or one of these `| None`. Text sorts by code
    point. Every `bytes` value is sealed with a checksum, by the codec.
    """

    name: str
    row: type[Row]
    key: int = 1
    indexes: tuple[tuple[str, ...], ...] = ()
    serial: bool = False  # the database numbers the first column, in the order of `append`


@dataclass(frozen=True)
class Query(Generic[Row]):
    """The rows of `table` that meet every condition."""

    table: Table[Row]
    where: Sequence[Condition] = ()
    order: Sequence[str] = ()
    descending: bool = False
    after: Key | None = None  # for paging: the `order` columns of the last row seen
    limit: int | None = None
    without: Sequence[str] = ()  # large columns that are not needed, and come back as None
