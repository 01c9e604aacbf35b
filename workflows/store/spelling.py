"""Values as text that is the same in every process, which a `repr` or a hash is not."""

import enum
from collections import OrderedDict, deque
from collections.abc import Callable

from regrow.storage.codec.fingerprint import fields_of, is_standard

MOST_DEPTH = 100


def _class_name(value: object) -> str:
    return type(value).__qualname__


def spell(
    value: object, other: Callable[[object], str] = _class_name, depth: int = MOST_DEPTH
) -> str:
    """Containers and records are spelt down to `depth`, and what is neither plain by `other`."""
    cls = type(value)
    if cls is int:
        return f"{value:#x}"  # Python may refuse to print a long one in decimal
    if value is None or cls in (bool, float, str, bytes):
        return ascii(value)
    if isinstance(value, enum.Enum):
        return f"{cls.__qualname__}.{value.name}"
    if is_standard(value):
        return ascii(value)
    if depth <= 0:
        return other(value)

    def inner(item: object) -> str:
        return spell(item, other, depth - 1)

    if (fields := fields_of(value)) is not None:
        items = [f"{field.name}={inner(getattr(value, field.name, None))}" for field in fields]
    elif isinstance(value, dict):
        items = [f"{inner(key)}:{inner(item)}" for key, item in value.items()]
        items = items if isinstance(value, OrderedDict) else sorted(items)
    elif isinstance(value, set | frozenset):
        items = sorted(map(inner, value))
    elif isinstance(value, list | tuple | deque | bytearray):
        items = list(map(inner, value))
    else:
        return other(value)
    return f"{cls.__qualname__}({','.join(items)})"
