"""Values that describe themselves, for an error's arguments and attributes.

Those have no annotations, so each is stored with the name of its class, and with its repr in case
the class is gone by the time that it is read.
"""

import collections
import enum
from collections.abc import Callable
from typing import Any

import msgspec

from regrow.storage.codec.compiler import Compiler
from regrow.storage.codec.error_classes import named_class, stored_name
from regrow.storage.codec.scope import Scope
from regrow.storage.codec.shape import SCALARS, Room, spend, tolerating

_MOST_BYTES = 1024 * 1024  # for each value, so that one large attribute costs no other its place
_MOST_REPR = 2_000

_LISTS: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_DICTS: dict[str, Any] = {
    cls.__name__: cls for cls in (dict, collections.OrderedDict, collections.Counter)
}
_BASES: dict[str, type] = {"Struct": msgspec.Struct, "Enum": enum.Enum, "object": object}


def text_of(value: object, show: Callable[[Any], str] = repr, most: int = _MOST_REPR) -> str:
    """`show(value)`, cut to length, valid as UTF-8, and whatever the value's class does."""
    try:
        text = str.__str__(show(value))
    except BaseException:
        text = f"<unprintable {type(value).__name__}>"
        with tolerating():  # only here, since entering it costs more than most texts do
            raise
    if len(text) > most:
        text = f"{text[: most // 2]} … {text[-most // 2 :]}"
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


class Attributes:
    """Scalars are stored as they are, and all else as a list that starts with its form."""

    def __init__(
        self, pack_error: Callable[[BaseException], Any], unpack_error: Callable[[Any], Exception]
    ) -> None:
        self._compiler = Compiler({})
        self._pack_error, self._unpack_error = pack_error, unpack_error

    def pack(self, value: Any) -> Any:
        with tolerating():
            return self._pack(value, 0, [_MOST_BYTES])
        return text_of(value, str if type(value) is str else repr)

    def _pack(self, value: Any, depth: int, room: Room) -> Any:
        cls = type(value)
        spend(room, len(value) if cls is str or cls is bytes else 8, depth)
        if cls in SCALARS:
            return value
        if cls in _LISTS.values():
            return [cls.__name__, [self._pack(item, depth + 2, room) for item in value]]
        if cls in _DICTS.values():
            return [cls.__name__, [self._pack(pair, depth + 2, room) for pair in value.items()]]
        if isinstance(value, BaseException):
            return ["error", self._pack_error(value)]
        shown = text_of(value)
        spend(room, len(shown))
        with tolerating():
            data = self._compiler.shape(cls, Scope()).pack(value, depth, room)
            base = next(name for name, base in _BASES.items() if issubclass(cls, base))
            return ["typed", data, *stored_name(cls), base, shown]
        return shown

    def unpack(self, data: Any) -> Any:
        match data:
            case ["error", error]:
                return self._unpack_error(error)
            case ["typed", fields, module, qualname, base, shown]:
                with tolerating():
                    if cls := named_class(module, qualname, _BASES[base]):
                        return self._compiler.shape(cls, Scope()).unpack(fields, False)
                return shown
            case [form, items]:
                values = [self.unpack(item) for item in items]
                return _DICTS[form](dict(values)) if form in _DICTS else _LISTS[form](values)
        return data
