"""Classes of every kind that the codec stores, written with quoted annotations."""

from __future__ import annotations

import enum
from collections import deque
from dataclasses import InitVar, dataclass, field
from decimal import Decimal
from typing import ClassVar, Final, Generic, NamedTuple, NotRequired, TypedDict, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    BLUE = 2


class Planet(enum.Enum):
    EARTH = (5.9, 6.3)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Line(Struct, frozen=True):
    sku: str
    count: int = 1


class GiftLine(Line, frozen=True):
    note: str = ""


class Order(Struct):
    lines: list[Line]
    total: Decimal = Decimal(0)
    recent: deque[Colour] = msgspec.field(default_factory=deque)


class Approve(Struct):
    by: str


class Deny(Struct):
    by: str


class Cat(Struct, tag=True):
    lives: int = 9


class Dog(Struct, tag=True):
    pass


class Tree(Struct, Generic[T]):
    value: T
    children: list[Tree[T]] = []


class Prices(Tree[Decimal]):
    pass


class Chain(Struct):
    next: Chain | None = None


class Patch(Struct, rename="camel", kw_only=True):
    new_name: str | msgspec.UnsetType | None = msgspec.UNSET
    version: Final[int]


class Cents(Struct):
    amount: int

    def __post_init__(self):
        if self.amount < 0:
            raise ValueError("below zero")
        self.amount *= 100


@dataclass(frozen=True, slots=True)
class Point:
    origin: ClassVar[Point]
    x: float
    tags: frozenset[str] = frozenset()


@dataclass
class Scaled:
    factor: InitVar[int]
    size: int = field(init=False)

    def __post_init__(self, factor):
        self.size = 2 * factor


@dataclass
class Note:
    text: str


class Span(NamedTuple):
    start: int
    end: Decimal | None = None


class Options(TypedDict):
    colour: Colour
    limit: NotRequired[int]


Json = None | bool | int | str | list["Json"] | dict[str, "Json"]


class Nested(Struct):
    body: Json


def local_classes():
    class Inner(Struct):
        colour: Colour

    class Outer(Struct):
        inner: Inner
        again: Outer | None = None

    def function(outer: Outer, *, inner: Inner) -> list[Inner]: ...

    return Inner, Outer, function


def half_typed(count: int, missing: Undefined = None) -> None: ...  # noqa: F821
