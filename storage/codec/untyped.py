"""Values under `Any`. Lists, dicts and scalars are their own data. The rest name their class."""

import ipaddress
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, Protocol
from uuid import UUID
from zoneinfo import ZoneInfo

from regrow.storage.codec import wire
from regrow.storage.codec.scalars import as_builtin, scalar_shape
from regrow.storage.codec.shape import (
    ANY_KEY,
    EVERY_KIND,
    SCALARS,
    UNMARKED,
    Misfit,
    Room,
    Shape,
    brief,
    described,
    locate,
    spend,
)
from regrow.storage.codec.wire import CLASS, VALUE, JsonNumber, marked

# The names of these classes are part of the store's format.
_LEAVES = {
    cls: shape
    for cls in (
        *(bytearray, memoryview, complex, range, Decimal, Fraction, UUID),
        *(date, time, datetime, timedelta, timezone, ZoneInfo),
        *(type(pathlib.Path()), pathlib.PurePosixPath, pathlib.PureWindowsPath),
        *(
            getattr(ipaddress, f"IPv{version}{kind}")
            for version in (4, 6)
            for kind in ("Address", "Network", "Interface")
        ),
    )
    if (shape := scalar_shape(cls))
}
_LEAVES_BY_NAME = {cls.__name__: shape for cls, shape in _LEAVES.items()}
_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
_FACTORIES = {
    f"defaultdict({getattr(factory, '__name__', None)})": factory
    for factory in (None, list, dict, set, int, float, str, bool, deque, Counter, Decimal)
}
_NUMBERS = SCALARS - {str, bytes}


class ByName(Protocol):
    """Stores records and enum members with the names of their classes."""

    def takes(self, value: Any) -> bool: ...
    def pack(self, value: Any, base: type, depth: int, room: Room) -> Any: ...
    def unpack(self, data: Any, base: type, loose: bool) -> Any: ...


class Untyped(Shape):
    name = "Any"
    types = EVERY_KIND
    natural = True

    def __init__(self, classes: ByName | None = None, lists: tuple[type, ...] = (list,)) -> None:
        self._classes, self._lists = classes, lists

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        kind = type(value)
        if kind in SCALARS:
            if kind is str or kind is bytes:
                spend(room, len(value))
            return value
        if kind is dict:
            spend(room, 2 * len(value), depth + 1)
            packed = {}
            for key, item in value.items():
                if type(key) is str or type(key) is bytes:
                    spend(room, len(key))
                elif type(key) not in SCALARS:
                    return self._pack_named(value, depth + 1, room)
                try:
                    packed[key] = (
                        item if type(item) in _NUMBERS else self.pack(item, depth + 1, room)
                    )
                except BaseException as error:
                    locate(error, ANY_KEY)
                    raise
            return packed
        if kind in self._lists:
            spend(room, len(value), depth + 1)
            if _NUMBERS.issuperset(map(type, value)):
                return list(value)
            return pack_each(self, value, depth + 1, room)
        return self._pack_named(value, depth + 1, room)

    def _pack_named(self, value: Any, depth: int, room: Room) -> Any:
        kind = type(value)
        name = kind.__name__
        if kind in _LEAVES:
            data = _LEAVES[kind].pack(value, depth, room)
        elif _COLLECTIONS.get(name) is kind:
            data = self.pack(list(value), depth, room)
            if kind is set or kind is frozenset:
                data.sort(key=any_order)
            elif kind is deque and value.maxlen is not None:
                data = {"maxlen": value.maxlen, "items": data}
        elif kind is SimpleNamespace:
            data = self.pack(vars(value), depth, room)
        elif _MAPPINGS.get(name) is kind or kind is defaultdict:
            if kind is defaultdict:
                name = _defaultdict_name(value)
            bare = SCALARS.issuperset(map(type, value))
            entries = dict(value.items()) if bare else list(map(list, value.items()))
            data = self.pack(entries, depth, room)
        elif self._classes is not None and self._classes.takes(value):
            return self._classes.pack(value, object, depth, room)
        elif (builtin := as_builtin(value, enums=False)) is not None:
            return self.pack(builtin, depth, room)
        else:
            raise Misfit(
                f"is {described(value)}, but with no annotation, or Any, only the standard"
                " library's values come back as they were. Annotate it with its type"
            )
        return {CLASS: name, VALUE: data}

    def unpack(self, data: Any, loose: bool) -> Any:
        if loose is UNMARKED:
            return data
        if loose:
            value = self._read(data, True)
            self.pack(value, 0, [2**62])  # what was typed already must be storable too
            return value
        return data if type(data) in SCALARS or not wire.has_marks(data) else self._read(data)

    def _read(self, data: Any, loose: bool = False) -> Any:
        if type(data) is list:
            return [self._read(item, loose) for item in data]
        if type(data) is not dict:
            return float(data) if type(data) is JsonNumber else data
        if marked(data, CLASS):
            return self._read_named(data, loose)
        return {key: self._read(item, loose) for key, item in data.items()}

    def _read_named(self, data: dict[Any, Any], loose: bool) -> Any:
        name = data[CLASS]
        if ":" in name:
            if self._classes is None:
                raise Misfit(f"was stored as {name}. Annotate it with that type")
            return self._classes.unpack(data, object, loose)
        if name in _LEAVES_BY_NAME:
            return _LEAVES_BY_NAME[name].unpack(data[VALUE], loose)
        parts = self._read(data[VALUE], loose)
        if type(parts) is not list and type(parts) is not dict:
            raise Misfit(f"is {described(parts)}, which does not fit {brief(name)}")
        if name == "deque" and type(parts) is dict:
            return deque(parts["items"], parts["maxlen"])
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        if name in _MAPPINGS:
            return _MAPPINGS[name](dict(parts))
        if name in _FACTORIES:
            return defaultdict(_FACTORIES[name], parts)
        if name == "SimpleNamespace":
            return SimpleNamespace(**dict(parts))
        raise Misfit(f"was stored as {brief(name)}, which this version of regrow does not know")


PLAIN = Untyped()


def plain(blob: bytes, what: str) -> Any:
    """A stored value's plain form, which takes none of the user's classes."""
    data = wire.read(blob, what)
    try:
        return _revived(data) if wire.has_marks(data) else data
    except RecursionError:
        return data


def _revived(data: Any) -> Any:
    if type(data) is list:
        return [_revived(item) for item in data]
    if type(data) is not dict:
        return data
    if marked(data, VALUE):
        try:
            return PLAIN.unpack(data, False)
        except Exception:  # it holds a record, which `from_plain` will build
            return data
    return {key: _revived(item) for key, item in data.items()}


def _defaultdict_name(value: defaultdict[Any, Any]) -> str:
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return name
    raise Misfit("has a default_factory that would not come back. Use a plain dict")


def any_order(data: object) -> str:
    """A key that sorts the data of a set's items, whatever they are."""
    try:
        return repr(data)
    except ValueError:  # an int too long to print
        return ""


def all_verbatim(shape: Shape, items: Collection[Any]) -> bool:
    """Checks a whole collection of scalars without leaving C."""
    return shape.verbatim is not None and {shape.verbatim}.issuperset(map(type, items))


def spend_on_text(shape: Shape, items: Collection[Any], room: Room) -> None:
    if shape.verbatim is str or shape.verbatim is bytes:
        spend(room, sum(map(len, items)))


def pack_each(shape: Shape, items: Collection[Any], depth: int, room: Room) -> list[Any]:
    if all_verbatim(shape, items):
        spend_on_text(shape, items, room)
        return list(items)
    packed: list[Any] = []
    pack = shape.pack
    try:
        for item in items:
            packed.append(pack(item, depth, room))
    except BaseException as error:
        locate(error, f"[{len(packed)}]")
        raise
    return packed
