"""Values as text that is the same in every process, which a `repr` or a hash is not."""

import enum
import hashlib
import math
from collections import OrderedDict, deque
from collections.abc import Collection
from typing import Any

from regrow.storage.codec.fingerprint import FieldTraits, fields_of, is_standard

_MOST_DEPTH = 150  # more than stored data has
_LONG = 256  # characters, past which a text gives way to its digest


def parts_of(value: Any) -> Collection[Any] | None:
    """A container itself, or a record's values by their `FieldTraits`. None for anything else."""
    if (fields := fields_of(value)) is not None:
        return {field: getattr(value, field.name, None) for field in fields}
    return value if isinstance(value, dict | set | frozenset | list | tuple | deque) else None


class Speller:
    """Looks at each object once, and at no more than `nodes` parts in all."""

    most_text: int | None = None  # how much of a string counts

    def __init__(self, nodes: float = math.inf) -> None:
        self._left = nodes
        self._depth = 0
        self._met: dict[int, tuple[object, str]] = {}  # each is kept, so that its id stays its own

    def parts(self, value: Any) -> Collection[Any] | None:
        return parts_of(value)

    def other(self, value: object) -> str:
        """For what has no parts, or too many."""
        return type(value).__qualname__

    def spell(self, value: Any) -> str:
        cls = type(value)
        if cls is str or cls is bytes or cls is bytearray:
            return ascii(value[: self.most_text])
        if cls is int:
            return f"{value:#x}"  # Python may refuse to print a long one in decimal
        if cls is FieldTraits:
            return str(value.name)
        if value is None or cls is bool or cls is float or is_standard(value):
            return ascii(value)
        if id(value) not in self._met:
            self._met[id(value)] = value, f"^{self._depth}"  # for a part that leads back to it
            self._met[id(value)] = value, self._whole(value)
        return self._met[id(value)][1]

    def _whole(self, value: Any) -> str:
        parts = self.parts(value)
        if parts is None and isinstance(value, enum.Enum):
            parts = [value.name]
        if parts is None or len(parts) > self._left or self._depth > _MOST_DEPTH:
            return self.other(value)
        self._left -= len(parts)
        self._depth += 1
        if isinstance(parts, dict):
            items = [f"{self.spell(key)}:{self.spell(item)}" for key, item in parts.items()]
        else:
            items = [self.spell(item) for item in parts]
        self._depth -= 1
        if isinstance(parts, dict | set | frozenset) and not isinstance(parts, OrderedDict):
            items.sort()
        text = f"{type(value).__qualname__}({','.join(items)})"
        return text if len(text) <= _LONG else hashlib.sha256(text.encode()).hexdigest()


def spell(value: object) -> str:
    return Speller().spell(value)
