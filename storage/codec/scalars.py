"""The shapes of values that have no parts."""

import base64
import enum
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from regrow.storage.codec.shape import (
    SCALARS,
    Misfit,
    NoneType,
    Room,
    Shape,
    brief,
    described,
    spend,
)
from regrow.storage.codec.wire import JsonNumber

_BUILTINS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: lambda value: bytes(memoryview(value)),
}


def as_builtin(value: Any, enums: bool = True) -> Any:
    """The builtin scalar that is equal to a numpy scalar or to a subclass's instance, or None."""
    cls = type(value)
    if cls in SCALARS or (not enums if isinstance(value, enum.Enum) else _has_state(value)):
        return None
    if _is_numpy_scalar(cls):
        builtin = value.item()
    else:
        builtin = next(
            (make(value) for base, make in _BUILTINS.items() if base in cls.__mro__), None
        )
    if builtin is None or type(builtin) not in SCALARS:
        return None
    return builtin if builtin == value or builtin != builtin else None


def _has_state(value: object) -> bool:
    return bool(getattr(value, "__dict__", None))


def _is_numpy_scalar(cls: type) -> bool:
    """Times are left out: `item()` gives some of them as bare numbers."""
    bases = {base.__name__ for base in cls.__mro__ if base.__module__ == "numpy"}
    return "timedelta64" not in bases and bool(bases & {"integer", "floating", "bool", "bool_"})


class Exact(Shape):
    """None, bool, int, float, str or bytes."""

    natural = True

    def __init__(self, cls: type) -> None:
        self.name = "None" if cls is NoneType else cls.__name__
        self.types = self.kinds = frozenset({cls})
        self.verbatim = cls

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        cls: Any = self.verbatim
        if type(value) is cls:
            if cls is str or cls is bytes:
                spend(room, len(value))
            return value
        if cls is float and type(value) is int:
            return _as_float(value)
        if type(builtin := as_builtin(value)) is cls is not NoneType or (
            cls is float and type(builtin) is int
        ):
            return self.pack(builtin, depth, room)
        raise self.refuse(value)

    def unpack(self, data: Any, loose: bool) -> Any:
        cls: Any = self.verbatim
        if type(data) is cls:
            return data
        if cls is float and type(data) is int:
            return _as_float(data)
        if loose and type(data) is str:
            try:
                if cls is bytes:
                    return base64.b64decode(data, validate=True)
                if cls is float and not math.isfinite(float(data)):
                    return float(data)
                if cls is int and data.startswith(("0x", "-0x")):
                    return int(data, 16)
            except ValueError:
                if cls is bytes:
                    raise Misfit("is not base64, which is how text gives bytes") from None
        return self.otherwise(data, loose)


def _as_float(number: int) -> float:
    if number.bit_length() < 1024 and float(number) == number:
        return float(number)
    raise Misfit("is an int that a float cannot hold exactly. Annotate it as int | float")


class Converted(Shape):
    """A value that a pair of functions turns into a str or bytes, and back."""

    def __init__(
        self,
        cls: type,
        write: Callable[[Any], Any],
        read: Callable[[Any], Any],
        *,
        kind: type = str,
        from_number: Callable[[Any], Any] | None = None,
    ) -> None:
        self.name = cls.__name__
        self.types, self.kinds = frozenset({cls}), frozenset({kind})
        self._cls, self._write, self._read, self._from_number = cls, write, read, from_number
        self._data = Exact(kind)

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) is not self._cls:
            value = self._equal_instance(value)
        try:
            data = self._write(value)
        except ValueError as error:
            raise Misfit(f"cannot be written: {error}") from error
        room[0] -= len(data)
        if room[0] < 0:
            spend(room, 0)
        return data

    def _equal_instance(self, value: Any) -> Any:
        """For a narrower number, as `sum([])` is, or a subclass, as asyncpg's UUID is."""
        cls: Any = self._cls
        made = None
        if isinstance(value, cls) and not _has_state(value):
            with suppress(ValueError, ArithmeticError):
                made = self._read(self._write(value))
        elif cls in (Decimal, Fraction, complex):
            number = value if type(value) in SCALARS else as_builtin(value)
            if type(number) is int or (cls is complex and type(number) is float):
                made, value = cls(number), number
        if made is None or made != value:
            raise self.refuse(value)
        return made

    def unpack(self, data: Any, loose: bool) -> Any:
        try:
            if type(data) in self.kinds or (loose and type(data) is str):
                return self._read(self._data.unpack(data, loose))
            if loose and self._from_number and type(data) in (int, float, JsonNumber):
                return self._from_number(data)
        except (ValueError, ArithmeticError, LookupError, OSError, msgspec.DecodeError) as error:
            raise Misfit(f"is {_shown(data, loose)}, which is not a valid {self.name}") from error
        return self.otherwise(data, loose)


def _shown(data: object, loose: bool) -> str:
    """What somebody typed may be quoted back. A program's values stay out of errors and logs."""
    return brief(data) if loose else described(data)


def _digits(number: float) -> str:
    return number.text if type(number) is JsonNumber else str(number)


def _read_fraction(text: str) -> Fraction:
    if "e" in text.lower() and abs(Decimal(text).adjusted()) > 4_300:
        raise ValueError("its exponent is too large")  # the power alone could take minutes
    return Fraction(text)


class Choice(Shape):
    """A Literal or an Enum: each value has its own scalar."""

    def __init__(self, name: str, pairs: Iterable[tuple[Any, Any]]) -> None:
        self.name = name
        listed = list(pairs)
        # The class is part of each key because 1 == 1.0 == True.
        self._data = {(type(value), value): data for value, data in listed}
        self._values = {(type(data), data): value for value, data in listed}
        self._names = {value.name: value for value, _ in listed if isinstance(value, enum.Enum)}
        self.types: frozenset[type] = frozenset(type(value) for value, _ in listed)
        self.kinds = frozenset(type(data) for _, data in listed)
        self.natural = not self._names

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) not in self.types:
            if (builtin := as_builtin(value)) is None or type(builtin) not in self.types:
                raise self.refuse(value)
            value = builtin
        try:
            return self._data[type(value), value]
        except KeyError:
            raise self._unknown(value) from None

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is JsonNumber:
            data = float(data)
        if type(data) not in SCALARS:
            return self.otherwise(data, loose)
        try:
            return self._values[type(data), data]
        except KeyError:
            if loose and data in self._names:
                return self._names[data]
            raise self._unknown(data, loose) from None

    def _unknown(self, given: object, loose: bool = False) -> Misfit:
        known = ", ".join(brief(data) for _, data in list(self._values)[:20])
        return Misfit(f"is {_shown(given, loose)}, not one of {known}")


class Flags(Shape):
    kinds = frozenset({int})

    def __init__(self, cls: type[enum.Flag]) -> None:
        self.name, self.types, self._cls = cls.__name__, frozenset({cls}), cls

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) is not self._cls:
            raise self.refuse(value)
        return value.value

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is not int:
            return self.otherwise(data, loose)
        try:
            return self._cls(data)
        except ValueError:
            raise Misfit(f"is {_shown(data, loose)}, with a flag that {self.name} lacks") from None


def enum_shape(cls: type[enum.Enum]) -> Shape:
    if issubclass(cls, enum.Flag):
        return Flags(cls)
    members = list(cls)
    by_value = all(type(one.value) in SCALARS and one.value == one.value for one in members)
    return Choice(cls.__name__, [(one, one.value if by_value else one.name) for one in members])


def _write_clock(value: datetime | time) -> str:
    """ISO 8601, then in brackets what that leaves out: the zone's name and the fold."""
    text, zone = value.isoformat(), value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        text += f"[{_zone_key(zone)}]"
    elif zone is not None and zone.utcoffset(None) is None:
        raise ValueError(
            f"its time zone is a {type(zone).__name__} that cannot be found again by name."
            " Use zoneinfo.ZoneInfo('Area/City') or datetime.timezone"
        )
    elif type(zone) is timezone and len(arguments := zone.__getinitargs__()) > 1:  # type: ignore[attr-defined]
        text += f"[name={arguments[1].replace('%', '%25').replace('[', '%5B')}]"
    return text + "[fold]" if value.fold else text


def _zone_key(zone: ZoneInfo) -> str:
    with suppress(LookupError, OSError, TypeError, ValueError):
        return ZoneInfo(zone.key).key
    raise ValueError("its time zone cannot be found by its key. Use zoneinfo.ZoneInfo('Area/City')")


def _write_zone(zone: timezone) -> str:
    return _write_clock(time(tzinfo=zone)).removeprefix("00:00:00")


def _read_clock(cls: type[datetime] | type[time], text: str) -> datetime | time:
    stamp, *notes = text.split("[")
    value = cls.fromisoformat(stamp)
    if stamp[-16:-6] in ("+00:00:00.", "-00:00:00."):  # `fromisoformat` takes it for UTC
        offset = timedelta(microseconds=int(stamp[-16] + stamp[-6:]))
        value = value.replace(tzinfo=timezone(offset))
    for note in notes:
        if note == "fold]":
            value = value.replace(fold=1)
        elif note.startswith("name="):
            name = note[5:-1].replace("%5B", "[").replace("%25", "%")
            value = value.replace(tzinfo=timezone(value.utcoffset() or timedelta(), name))
        else:
            value = value.replace(tzinfo=ZoneInfo(note.removesuffix("]")))
    return value


def scalar_shape(cls: type) -> Shape | None:
    """The shape of `cls`, if it is one of the scalars that the codec knows."""
    if cls in SCALARS:
        return Exact(cls)
    if issubclass(cls, enum.Enum):
        return enum_shape(cls)
    if cls is datetime:
        return Converted(cls, _write_clock, lambda text: _read_clock(datetime, text))
    if cls is time:
        return Converted(cls, _write_clock, lambda text: _read_clock(time, text))
    if cls is date:
        return Converted(cls, date.isoformat, date.fromisoformat)
    if cls is timedelta:
        return Converted(
            cls,
            msgspec.to_builtins,
            lambda text: msgspec.convert(text, timedelta),
            from_number=lambda number: timedelta(seconds=number),
        )
    if cls is Decimal:
        return Converted(cls, str, Decimal, from_number=lambda number: Decimal(_digits(number)))
    if cls is Fraction:
        return Converted(
            cls, str, _read_fraction, from_number=lambda number: _read_fraction(_digits(number))
        )
    if cls is complex:
        return Converted(cls, str, cls, from_number=complex)
    if cls is range:
        return Converted(
            cls,
            lambda steps: f"{steps.start}:{steps.stop}:{steps.step}",
            lambda text: range(*map(int, text.split(":", 2))),
        )
    if cls is ZoneInfo:  # by its key, which is how format 1 has it in a pydantic model
        return Converted(cls, _zone_key, ZoneInfo)
    if cls is timezone:
        return Converted(cls, _write_zone, lambda text: _read_clock(time, f"00:00{text}").tzinfo)
    if _is_numpy_scalar(cls) and cls.__name__.endswith(("8", "16", "32", "64")):
        kind: Any = float if "float" in cls.__name__ else int
        make: Any = cls
        return Converted(cls, lambda number: repr(number.item()), lambda text: make(kind(text)))
    if cls in (bytearray, msgspec.Raw):
        return Converted(cls, bytes, cls, kind=bytes)
    if cls is memoryview:
        return Converted(cls, _view_bytes, cls, kind=bytes)
    if cls is msgspec.msgpack.Ext:
        return Converted(cls, _ext_bytes, _read_ext, kind=bytes)
    if cls is msgspec.UnsetType:
        return Choice("UnsetType", [(msgspec.UNSET, "$unset")])
    if cls is UUID or issubclass(cls, PurePath) or _is_textual(cls):
        return Converted(cls, str, cls)
    return None


def _is_textual(cls: type) -> bool:
    return cls.__module__ == "ipaddress" and not cls.__name__.startswith("_")


def _view_bytes(view: memoryview) -> bytes:
    if view.format != "B" or view.ndim != 1:
        raise ValueError("only a flat view of bytes comes back equal. Use view.cast('B')")
    return bytes(view)


def _ext_bytes(ext: msgspec.msgpack.Ext) -> bytes:
    return ext.code.to_bytes(1, "big", signed=True) + bytes(ext.data)


def _read_ext(data: bytes) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(int.from_bytes(data[:1], "big", signed=True), data[1:])
