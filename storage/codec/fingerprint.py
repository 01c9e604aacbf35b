"""A hashable stand-in for a value, equal when the values are, and with NaN equal to NaN."""

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Any

import msgspec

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
