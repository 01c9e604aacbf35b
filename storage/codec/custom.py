"""Classes that a higher layer teaches the codec, such as references to durable actors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from regrow.storage.codec.shape import EVERY_KIND, Misfit, NoneType, Room, Shape
from regrow.storage.codec.untyped import Untyped
from regrow.storage.errors import EncodingError

_DATA = Untyped(lists=(list, tuple))


@dataclass(frozen=True, slots=True)
class Custom:
    """Turns the instances of a class or Protocol into plain data other than None, and back.

    `pack` raises `EncodingError` for an instance that cannot be stored.
    """

    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


class CustomShape(Shape):
    kinds = EVERY_KIND - {NoneType}

    def __init__(self, cls: type, custom: Custom) -> None:
        self.name, self._cls, self._custom = cls.__name__, cls, custom
        self._members = None
        if getattr(cls, "_is_protocol", False):  # isinstance refuses most, and is slow on the rest
            names = [*vars(cls), *getattr(cls, "__annotations__", ())]
            self._members = [name for name in names if not name.startswith("_")]

    def holds(self, value: object) -> bool:
        if self._members is None:
            return isinstance(value, self._cls)
        return type(value) not in EVERY_KIND and all(
            hasattr(type(value), name) or hasattr(value, name) for name in self._members
        )

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if not self.holds(value):
            raise self.refuse(value)
        try:
            data = self._custom.pack(value)
        except EncodingError as error:
            raise Misfit(f"is refused: {error}") from error
        if data is None:
            raise Misfit(f"was packed as None, which {self.name} | None could not tell apart")
        return _DATA.pack(data, depth, room)

    def unpack(self, data: Any, loose: bool) -> Any:
        if loose and self.holds(data):
            return data
        try:
            return self._custom.unpack(data)
        except Exception as error:
            raise Misfit(f"does not fit {self.name}: {error}") from error
