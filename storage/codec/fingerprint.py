"""A hashable stand-in for a value, equal when the values are, and with NaN equal to NaN."""

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, TypeAlias, TypeVar

import msgspec

Fields: TypeAlias = frozenset[tuple[type, str]]  # each by its class and its name

_T = TypeVar("_T")
_CONSTANT = (None, list, dict, set, frozenset, tuple)  # no factory, or one that cannot vary
_found: ContextVar[list[tuple[type, str]] | None] = ContextVar("regrow_absent", default=None)
_NAN = object()
_THEMSELVES = frozenset({type(None), bool, int, str, bytes})


def fingerprint(value: Any, foreign: Callable[[Any], Any] = lambda value: None) -> Any:
    """`foreign` gives plain data for the instances of custom classes, and None for others."""
    cls: Any = type(value)
    if cls in _THEMSELVES or isinstance(value, enum.Enum):
        return value
    if cls is float or cls is complex:
        return value if value == value else _NAN
    if cls is Decimal:
        return _NAN if value.is_nan() else value
    if cls is list or cls is tuple or cls is deque:
        return cls, tuple([fingerprint(item, foreign) for item in value])
    if cls is set or cls is frozenset:
        return set, frozenset([fingerprint(item, foreign) for item in value])
    if cls is not dict and (data := foreign(value)) is not None:
        return cls, fingerprint(data)
    if isinstance(value, dict):
        pairs = [(fingerprint(key, foreign), fingerprint(value[key], foreign)) for key in value]
        return dict, frozenset(pairs)
    if (parts := _parts(value)) is not None:
        return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls, tuple(
            [fingerprint(part, foreign) for part in parts]
        )
    if cls in (bytearray, memoryview, msgspec.Raw):
        return bytes(value)
    return value if isinstance(value, Hashable) else (cls, repr(value))


def _parts(value: Any) -> list[Any] | None:
    cls = type(value)
    if isinstance(value, msgspec.Struct):
        names = list(value.__struct_fields__)
    elif isinstance(value, tuple):
        return list(value)
    elif cls is msgspec.msgpack.Ext:
        return [value.code, value.data]
    elif dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if field.compare]
    elif hasattr(cls, "__attrs_attrs__"):
        names = [field.name for field in cls.__attrs_attrs__ if field.eq]
    elif hasattr(cls, "__pydantic_private__"):
        names = [*cls.model_fields, "__pydantic_extra__", "__pydantic_private__"]
    else:
        return None
    return [getattr(value, name, None) for name in names]


def note_absent(cls: type, names: Iterable[str]) -> None:
    """A record of `cls` is being read, and its data lacks these fields."""
    if (found := _found.get()) is not None:
        found.extend((cls, name) for name in names)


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
    return value, frozenset(
        field for field in set(found) if _factory(*field) not in _CONSTANT
    )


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
