"""Records and enum members whose annotation does not give their class, so the data names it."""

import enum
import sys
from collections.abc import Callable
from typing import Any

from regrow.storage.codec.error_classes import named_class, stored_name
from regrow.storage.codec.shape import Misfit, Room, Shape, brief
from regrow.storage.codec.wire import CLASS, VALUE, marked


class Classes:
    """`shape_of` gives the shape of a record or enum class, and None for any other class."""

    def __init__(self, shape_of: Callable[[type], Shape | None]) -> None:
        self._shape_of = shape_of
        self._shapes: dict[type, Shape | None] = {}
        self._names: dict[type, str] = {}
        self._found: dict[tuple[str, type], type] = {}

    def _shape(self, cls: type) -> Shape | None:
        if cls not in self._shapes:
            self._shapes[cls] = self._shape_of(cls)
        return self._shapes[cls]

    def takes(self, value: Any) -> bool:
        return self._shape(type(value)) is not None

    def pack(self, value: Any, base: type, depth: int, room: Room) -> Any:
        if (name := self._names.get(type(value))) is None:
            name = self._names[type(value)] = self._name(type(value))
        cls = self._find(name, base)
        if generic_origin(cls) is not generic_origin(type(value)):
            raise Misfit(
                f"is of one of two classes named {name}, which reading could not tell apart."
                " Give each a name of its own, at the top level of its module"
            )
        if cls is not type(value) and getattr(cls, "__pydantic_root_model__", False):
            raise Misfit(
                f"is a {type(value).__name__}, which reading could not find by name."
                " Annotate it with that type, or define a subclass of it"
            )
        shape = self._shape(cls)
        assert shape is not None
        data = shape.pack(value, depth, room)
        if isinstance(value, enum.Enum) or type(data) is not dict or CLASS in data:
            return {CLASS: name, VALUE: data}
        return {CLASS: name, **data}

    def unpack(self, data: Any, base: type, loose: bool) -> Any:
        cls = self._find(data[CLASS], base)
        if (shape := self._shape(cls)) is None:
            raise Misfit(f"was stored as {data[CLASS]}, which is not a class with fields")
        if marked(data, VALUE):
            return shape.unpack(data[VALUE], loose)
        return shape.unpack({key: item for key, item in data.items() if key != CLASS}, loose)

    def _name(self, cls: type) -> str:
        """`module:Class`. Pydantic makes `Page[Item]` on demand, so that is named by its parts."""
        parts = generic_origin(cls), *type_arguments(cls)
        return " ".join(":".join(stored_name(part)) for part in parts)

    def _find(self, name: str, base: type) -> type:
        known = self._found.get((name, base))
        # Only a class that is local to a function is kept when another takes its name.
        if known is None or not ("<locals>" in name or _at_top_level(generic_origin(known))):
            own, *given = name.split(" ")
            found: Any = _loaded(own, generic_origin(base))
            if given and hasattr(found, "__pydantic_generic_metadata__"):
                found = found[tuple(_loaded(each, object) for each in given)]
            known = self._found[name, base] = found
        return known


class StandardClasses:
    """Only the standard library's: for other classes an annotation is safer, where one can go."""

    def __init__(self, classes: Classes) -> None:
        self._classes, self.pack, self.unpack = classes, classes.pack, classes.unpack

    def takes(self, value: Any) -> bool:
        package = type(value).__module__.partition(".")[0]
        standard = package in sys.stdlib_module_names and _at_top_level(type(value))
        return standard and self._classes.takes(value)


class Abstract(Shape):
    """A base class with no fields of its own, under which its subclasses are records."""

    kinds = frozenset({dict})

    def __init__(self, cls: type, classes: Classes) -> None:
        self.name, self.types = cls.__name__, frozenset({cls})
        self._cls, self._classes = cls, classes

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if self._cls not in type(value).__mro__:
            raise self.refuse(value)
        if not self._classes.takes(value):
            raise Misfit(f"is of the class {type(value).__name__}, {NO_FIELDS}")
        return self._classes.pack(value, self._cls, depth + 1, room)

    def unpack(self, data: Any, loose: bool) -> Any:
        if marked(data, CLASS) or (loose and type(data) is dict and CLASS in data):
            return self._classes.unpack(data, self._cls, loose)
        return self.otherwise(data, loose)


NO_FIELDS = (
    "which cannot be stored. Use a msgspec Struct, a dataclass or a pydantic model, or say how to"
    " store it with Annotated[..., regrow.StoredAs(kind, dump, load)]"
)


def generic_origin(cls: type) -> type:
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def type_arguments(cls: type) -> tuple[type, ...]:
    """Those of a generic model, if each can be found again by its name."""
    given = getattr(cls, "__pydantic_generic_metadata__", {}).get("args", ())
    return given if all(isinstance(each, type) and _at_top_level(each) for each in given) else ()


def _at_top_level(cls: type) -> bool:
    found: object = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found is cls and generic_origin(cls) is cls


def _loaded(name: str, base: type) -> type:
    module, _, qualname = name.partition(":")
    cls = named_class(module, qualname, base)
    # Under so wide a base, a class of the same name in another module is likely a stranger.
    wide = base is object or base.__name__ in ("BaseModel", "Struct", "SQLModel")
    if cls is not None and wide and module not in sys.modules:
        cls = cls if stored_name(cls)[0] in (module, "__main__") else None
    if cls is None:
        kind = "class" if base is object else f"subclass of {base.__name__}"
        raise Misfit(
            f"was stored as {brief(qualname)} of the module {module[:200]!r}, and no such {kind}"
            " is loaded. Import it before the runtime starts"
        )
    return cls
