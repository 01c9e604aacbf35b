"""A hashable stand-in for a value, equal when the values are, and with NaN equal to NaN."""

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgspec

Fields: TypeAlias = frozenset[tuple[type, str]]  # each by its class and its name

_T = TypeVar("_T")
_CONSTANT = (None, list, dict, set, frozenset, tuple)  # no factory, or one that cannot vary
_found: ContextVar[list[tuple[type, str]] | None] = ContextVar("regrow_absent", default=None)
_NAN = object()
_STANDARD = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid", "zoneinfo"}
_THEMSELVES = frozenset({type(None), bool, int, str, bytes})


class FieldTraits(NamedTuple):
    """A field of a record."""

    name: str
    compared: bool = True
    shown: bool = True  # in its `repr`


class Opaque(Exception):
    """A value can be compared only by the user's own code, or not at all."""


def fingerprint(
    value: Any,
    foreign: Callable[[Any], Any] = lambda value: None,
    ignoring: Fields = frozenset(),
    strict: bool = False,
) -> Any:
    """`foreign` gives plain data for the instances of custom classes, and None for others.

    With `strict`, a value of a class that it does not know is `Opaque`.
    """

    def mark(value: Any) -> Any:
        cls: Any = type(value)
        if cls in _THEMSELVES or isinstance(value, enum.Enum):
            return value
        if cls is float or cls is complex:
            return value if value == value else _NAN
        if cls is Decimal:
            return _NAN if value.is_nan() else value
        if cls is list or cls is tuple or cls is deque:
            return cls, tuple(map(mark, value))
        if cls is set or cls is frozenset:
            return set, frozenset(map(mark, value))
        if cls is not dict and (data := foreign(value)) is not None:
            return cls, fingerprint(data)
        if isinstance(value, dict):
            return dict, frozenset([(mark(key), mark(value[key])) for key in value])
        if (fields := fields_of(value)) is not None:
            names = [field.name for field in fields if field.compared]
            if ignoring:
                left_out = {name for owner, name in ignoring if _origin(owner) is _origin(cls)}
                names = [name for name in names if name not in left_out]
            return _origin(cls), tuple([mark(getattr(value, name, None)) for name in names])
        if isinstance(value, tuple):
            return cls, tuple(map(mark, value))
        if cls in (bytearray, memoryview, msgspec.Raw):
            return bytes(value)
        if strict and not is_standard(value):
            raise Opaque
        return value if isinstance(value, Hashable) else (cls, repr(value))

    return mark(value)


def _origin(cls: type) -> type:
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def is_standard(value: object) -> bool:
    """Whether it is a value of the standard library's with no parts, which its `repr` describes."""
    cls = type(value)
    return cls in (complex, range) or cls.__module__.partition(".")[0] in _STANDARD


def fields_of(value: object) -> Sequence[FieldTraits] | None:
    """None, unless it is a record."""
    cls: Any = type(value)
    if isinstance(value, msgspec.Struct):
        return list(map(FieldTraits, value.__struct_fields__))
    if isinstance(value, tuple):
        return list(map(FieldTraits, cls._fields)) if hasattr(cls, "_fields") else None
    if cls is msgspec.msgpack.Ext:
        return [FieldTraits("code"), FieldTraits("data")]
    if dataclasses.is_dataclass(cls):
        inner = getattr(cls, "__pydantic_fields__", {})
        return [
            FieldTraits(
                one.name, one.compare, one.repr and getattr(inner.get(one.name), "repr", True)
            )
            for one in dataclasses.fields(cls)
        ]
    if hasattr(cls, "__attrs_attrs__"):
        return [FieldTraits(one.name, one.eq, one.repr is True) for one in cls.__attrs_attrs__]
    if hasattr(cls, "__pydantic_private__"):
        fields = [FieldTraits(name, True, one.repr) for name, one in cls.model_fields.items()]
        return [
            *fields,
            FieldTraits("__pydantic_extra__"),
            FieldTraits("__pydantic_private__", shown=False),
        ]
    return None


def note_absent(cls: type, names: Iterable[str], present: Container[str]) -> None:
    """A record of `cls` is being read, and its data has only the `present` ones of its fields."""
    if (found := _found.get()) is not None:
        found.extend((cls, name) for name in names if name not in present)


def made_up(read: Callable[..., _T], *args: Any) -> tuple[_T, Fields]:
    """What `read(*args)` returns, and the fields in it that came from a factory."""
    found: list[tuple[type, str]] = []
    token = _found.set(found)
    try:
        value = read(*args)
    finally:
        _found.reset(token)
    if not found:
        return value, frozenset()
    return value, frozenset(field for field in set(found) if _factory(*field) not in _CONSTANT)


def _factory(cls: Any, name: str) -> object:
    if issubclass(cls, msgspec.Struct):
        defaults = zip(cls.__struct_fields__[::-1], cls.__struct_defaults__[::-1], strict=False)
        return getattr(dict(defaults).get(name), "factory", None)
    if name in (fields := getattr(cls, "__pydantic_fields__", {})):
        return fields[name].default_factory
    if name in (fields := getattr(cls, "__dataclass_fields__", {})):
        factory = fields[name].default_factory
        return None if factory is dataclasses.MISSING else factory
    field = getattr(getattr(cls, "__attrs_attrs__", None), name, None)
    return getattr(getattr(field, "default", None), "factory", None)
