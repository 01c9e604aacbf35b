"""Classes that the codec is taught: by a higher layer with `Custom`, by users with `StoredAs`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_origin

from regrow.storage.codec import wire
from regrow.storage.codec.shape import EVERY_KIND, Misfit, NoneType, Room, Shape, described
from regrow.storage.codec.untyped import Untyped
from regrow.storage.errors import DefinitionError, EncodingError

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


@dataclass(frozen=True)
class StoredAs:
    """Says how to store any type: `Annotated[DataFrame, StoredAs(bytes, to_bytes, from_bytes)]`.

    `kind` is any annotation that can be stored. `dump` turns a value into that, and `load` turns
    it back. `load` also runs at each write, so that a value that could not be read is refused.
    """

    kind: object
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not (callable(self.dump) and callable(self.load)):
            raise DefinitionError("StoredAs takes a type and two functions: (kind, dump, load).")


class Dumped(Shape):
    def __init__(self, annotation: Any, how: StoredAs, kind: Shape) -> None:
        self._how, self._kind, self._cls = how, kind, _class_of(annotation)
        self.name = self._cls.__name__ if self._cls else f"StoredAs[{kind.name}]"
        self.types = frozenset({self._cls}) if self._cls else None

    @property
    def kinds(self) -> frozenset[type]:  # type: ignore[override]
        return self._kind.settled().kinds

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if self._cls and not isinstance(value, self._cls):
            raise self.refuse(value)
        dumped = self._how.dump(value)
        try:
            data = self._kind.pack(dumped, depth, room)
        except Misfit as misfit:
            misfit.problem = f"(from the dump of its StoredAs) {misfit.problem}"
            raise
        self.unpack(wire.copy(data), False)
        return data

    def unpack(self, data: Any, loose: bool) -> Any:
        if loose and self._cls and type(data) not in EVERY_KIND and isinstance(data, self._cls):
            return data
        value = self._how.load(self._kind.unpack(data, loose))
        if self._cls and not isinstance(value, self._cls):
            raise Misfit(
                f"comes back from the load of its StoredAs as {described(value)}, but its"
                f" annotation is {self.name}"
            )
        return value


def _class_of(annotation: Any) -> type | None:
    """The class that every value is an instance of, if the annotation names one."""
    origin = get_origin(annotation) or annotation
    if type(origin).__name__ == "TypeAliasType":
        return _class_of(origin.__value__)
    if not isinstance(origin, type) or origin.__module__ in ("typing", "types"):
        return None
    try:
        isinstance(None, origin)
    except TypeError:  # a Protocol or a TypedDict
        return None
    return origin
