"""One value of each stored form, with its annotation. Old stores hold these: change none."""

import enum
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Network
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    BLUE = 2


class Planet(enum.Enum):
    EARTH = (5.9, 6.3)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Line(msgspec.Struct, frozen=True):
    sku: str
    count: int = 1


class GiftLine(Line, frozen=True):
    note: str = ""


class Approve(msgspec.Struct):
    by: str


class Deny(msgspec.Struct):
    by: str


class Cat(msgspec.Struct, tag=True):
    lives: int = 9


class Dog(msgspec.Struct, tag="dog", tag_field="kind"):
    pass


class Patch(msgspec.Struct, rename="camel"):
    new_name: str | msgspec.UnsetType = msgspec.UNSET
    old_name: str | msgspec.UnsetType = msgspec.UNSET


class Pair(msgspec.Struct, array_like=True):
    left: int
    right: int


class Tree(msgspec.Struct, Generic[T]):
    value: T
    children: "list[Tree[T]]" = []


@dataclass
class Point:
    x: float
    tags: set[str] = field(default_factory=set)


@attrs.define
class Box:
    size: int
    _label: str = "plain"


class Span(NamedTuple):
    start: int
    end: Decimal | None = None


class Options(TypedDict):
    colour: Colour
    limit: NotRequired[int]


class Address(pydantic.BaseModel):
    city: str = pydantic.Field(alias="City")
    site: pydantic.HttpUrl | None = None


class Customer(pydantic.BaseModel, extra="allow"):
    name: str
    address: Address
    joined: datetime | None = None
    notes: dict[str, Any] = {}


class Names(pydantic.RootModel[list[str]]):
    pass


@pydantic.dataclasses.dataclass
class Page:
    number: int
    size: int = 20


class Lesson(pydantic.BaseModel):
    cls: str


PLAIN = {"a": [1, 2.5, None, True, b"\0"], "b": {"c": "é"}}
# Ordinary data that is spelled like the codec's own marks.
LOOKALIKES = [{"$type": "Decimal", "$value": "1.5"}, {"$type": "tuple"}, {"$unset": ["a"]}]
CUSTOMER = Customer(
    name="a customer", address=Address(City="Lyon", site="https://example.com/"), notes=PLAIN, vip=1
)

VALUES = {
    "none": (None, None),
    "bool": (bool, True),
    "int": (int, -7),
    "huge_int": (int, -(10**30)),
    "floats": (list[float], [1.5, -0.0, math.inf]),
    "complex": (complex, 1 - 2j),
    "text": (str, "née \0 \U0001f331"),
    "surrogate": (str, "a\udc80"),
    "bytes": (bytes, b"\0\xff"),
    "bytearray": (bytearray, bytearray(b"ab")),
    "decimal": (Decimal, Decimal("19.90")),
    "fraction": (Fraction, Fraction(1, 3)),
    "uuid": (UUID, UUID(int=7)),
    "paths": (tuple[Path, PurePosixPath], (Path("a b/c"), PurePosixPath("/d"))),
    "addresses": (
        tuple[IPv4Address, IPv6Network],
        (IPv4Address("127.0.0.1"), IPv6Network("::1/128")),
    ),
    "enums": (tuple[Colour, Planet, Access], (Colour.BLUE, Planet.EARTH, Access(3))),
    "date": (date, date(2026, 2, 28)),
    "time": (time, time(1, 2, 3, 4, tzinfo=UTC)),
    "datetimes": (
        list[datetime],
        [
            datetime(2026, 1, 2, 3, 4, 5, 6),
            datetime(2026, 1, 2, tzinfo=timezone(timedelta(hours=-5))),
            datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        ],
    ),
    "timedelta": (timedelta, timedelta(days=-1, microseconds=5)),
    "tuple": (tuple[int, ...], (1, 2)),
    "sets": (tuple[set[int], frozenset[int]], ({1, 2}, frozenset({3}))),
    "deques": (list[deque[int]], [deque([1]), deque([1, 2], maxlen=5)]),
    "keys": (dict[tuple[int, Colour], Decimal], {(1, Colour.RED): Decimal(2)}),
    "int_keys": (dict[int, str], {2: "b", 1: "a"}),
    "ordered": (OrderedDict[str, int], OrderedDict(b=1, a=2)),
    "counter": (Counter[str], Counter("aab")),
    "defaultdict": (defaultdict[str, list[int]], defaultdict(list, a=[1])),
    "abstract": (Mapping[str, Sequence[int]], {"list": [1], "tuple": (2,)}),
    "struct": (Line, Line("tea", 2)),
    "subclass": (list[Line | GiftLine], [Line("tea"), GiftLine("tea", 1, "enjoy")]),
    "alike": (list[Approve | Deny], [Approve("a"), Deny("b")]),
    "scalars_alike": (list[Decimal | str | None], [Decimal("1.5"), "1.5", None]),
    "dict_alike": (list[dict[str, str] | Approve], [{"by": "a"}, Approve("a"), *LOOKALIKES[:2]]),
    "tagged": (list[Cat | Dog], [Cat(), Dog()]),
    "unset": (Patch, Patch(new_name="x")),
    "array_like": (Pair, Pair(1, 2)),
    "generic": (Tree[Decimal], Tree(Decimal(1), [Tree(Decimal(2))])),
    "raw": (msgspec.Raw, msgspec.Raw(b"\x01")),
    "ext": (msgspec.msgpack.Ext, msgspec.msgpack.Ext(9, b"x")),
    "limited": (Annotated[int, msgspec.Meta(ge=0)], 3),
    "literal": (Literal["a", 1], "a"),
    "dataclass": (Point, Point(1.0, {"x"})),
    "attrs": (Box, Box(1, "gift")),
    "named_tuple": (Span, Span(1, Decimal(2))),
    "typed_dict": (Options, {"colour": Colour.RED}),
    "model": (Customer, CUSTOMER),
    "root_model": (Names, Names(["a"])),
    "pydantic_dataclass": (Page, Page(2)),
    "any": (Any, PLAIN),
    "lookalikes": (Any, LOOKALIKES),
    "lookalikes_in_a_dict": (dict[str, Any], {"$type": "set", "$value": LOOKALIKES}),
}


class Reserved(msgspec.Struct):
    """Format 1 wrote these, and its own release could not read them back."""

    counted: Counter[str] | None = None
    lesson: Lesson | None = None


RESERVED = Reserved(Counter({"$type": 1, "a": 2}), Lesson(cls="first"))
