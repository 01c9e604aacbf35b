"""How a table is declared, and how its rows are asked for, in terms that every database shares."""

import operator
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import (
    Any,
    Generic,
    Literal,
    NamedTuple,
    TypeAlias,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

from regrow.storage.errors import DefinitionError, EncodingError

SHARDS = 256

Row = TypeVar("Row", bound=tuple[Any, ...])
Key: TypeAlias = tuple[Any, ...]
Operator: TypeAlias = Literal[
    "=", "!=", "<", "<=", ">", ">=", "in", "not in", "prefix", "contains", "search"
]
Condition: TypeAlias = tuple[str, Operator, Any]  # "=" and "!=" take None as well
"""The test "search" is "contains" in any letter case."""

_TESTS: dict[Operator, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, choices: value in choices,
    "not in": lambda value, choices: value not in choices,
    "prefix": str.startswith,
    "contains": operator.contains,
    "search": lambda value, text: text.lower() in value.lower(),
}


def meets(value: Any, test: Operator, given: Any) -> bool:
    """What a database would say of a condition, for a column that holds `value`."""
    return (value is not None or test in ("=", "!=")) and _TESTS[test](value, given)


new_row = tuple.__new__  # of a row's class and all its values; quicker than its constructor


@lru_cache(maxsize=4096)  # each message to an address asks again
def shard_of(kind: str, key: str) -> int:
    """Part of the store's format. What follows a `~` is left out, so a child joins its parent."""
    return zlib.crc32(f"{kind}/{key.partition('~')[0]}".encode()) % SHARDS


_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def check_text(value: str, what: str, limit: int = 1024) -> str:
    """Return `value` if every database can index it, in `limit` bytes. Else `EncodingError`."""
    if not isinstance(value, str):
        raise EncodingError(f"{what} must be a str, not {type(value).__name__}.")
    if found := _UNSTORABLE.search(value):
        raise EncodingError(
            f"{what} {value[:40]!r} holds the character {found[0]!r}, which a database cannot "
            "keep in text. Remove or escape it."
        )
    if (size := len(value.encode())) > limit:
        raise EncodingError(
            f"{what} {value[:40]!r}... is {size:,} bytes long, and the limit is {limit:,}. "
            "Use a shorter one, such as its hash."
        )
    return value


def storable(value: Any) -> Any:
    """`value`, with any NUL or lone surrogate in text spelled as its backslash escape."""
    if isinstance(value, str):
        return _UNSTORABLE.sub(lambda found: ascii(found[0])[1:-1], value)
    return value


class Column(NamedTuple):
    name: str
    type: type
    nullable: bool


def _column(table: str, name: str, annotation: Any) -> Column:
    options = get_args(annotation)
    nullable = type(None) in options
    if nullable and len(options) == 2:
        annotation = next(option for option in options if option is not type(None))
    if get_origin(annotation) is Literal:
        annotation = type(get_args(annotation)[0])
    if annotation not in (str, int, float, bytes):
        raise DefinitionError(
            f"Column {table}.{name} is {annotation!r}. Make it str, int, float or bytes."
        )
    return Column(name, annotation, nullable)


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

    @cached_property
    def columns(self) -> dict[str, Column]:
        hints = get_type_hints(self.row)
        return {name: _column(self.name, name, hint) for name, hint in hints.items()}

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.columns)

    @cached_property
    def blobs(self) -> tuple[int, ...]:
        """The positions of the `bytes` columns."""
        return tuple(i for i, column in enumerate(self.columns.values()) if column.type is bytes)

    def make(self, values: Sequence[Any]) -> Row:
        return tuple.__new__(self.row, values)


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
