"""Errors, stored so that they look the same on replay and in another process."""

import builtins
import contextlib
import traceback
import types
from typing import Any

import msgspec

from regrow.storage.codec import wire
from regrow.storage.codec.attributes import Attributes, text_of
from regrow.storage.codec.error_classes import named_class, stored_name
from regrow.storage.codec.shape import MAX_BYTES, tolerating
from regrow.storage.errors import EncodingError, RegrowError, Rejected

_MOST_TEXT = 32_000
_MOST_ERRORS = 100  # causes and members of groups, in all
_MOST_NESTED = 12
_NOTE = "It was first raised here:\n"
_CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
_FAMILIES: dict[str, type[Exception]] = {"rejected": Rejected, "regrow": RegrowError}


class ForeignError(Exception):
    """Stands in for a stored error whose class is not rebuilt. It shows that class's name."""

    def __init__(self, type_name: str, message: str) -> None:
        super().__init__(type_name, message)
        self.type_name, self.message = type_name, message

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}" if self.message else self.type_name


class _Stored(msgspec.Struct, omit_defaults=True):
    type: str
    message: str
    traceback: str = ""
    family: str = "foreign"
    module: str = ""
    qualname: str = ""
    args: list[Any] = []
    attributes: dict[str, Any] = {}
    notes: list[str] = []
    cause: "_Stored | None" = None
    bases: list[tuple[str, str]] = []  # nearest first, in case its own class is not loaded


def encode_error(error: BaseException) -> bytes:
    """A sealed blob of any error. What cannot be stored becomes its repr, so it never raises."""
    with tolerating():
        blob = wire.pack(_Writer().store(error))
        if len(blob) <= MAX_BYTES:
            return blob
    stored = _outline(error)
    stored.args = [stored.message]
    return wire.pack(stored)


def decode_error(blob: bytes) -> Exception:
    """The stored error, with its cause, and its traceback as a note. It imports nothing."""
    return _rebuild(wire.unpack(blob, "A stored error", _Stored))


def describe_error(blob: bytes) -> tuple[str, str, str]:
    """The stored error's type name, message and traceback text, without rebuilding it."""
    try:
        stored: _Stored = wire.unpack(blob, "A stored error", _Stored)
    except EncodingError as error:
        return "EncodingError", str(error), ""
    chain = [stored]
    while chain[0].cause is not None:
        chain.insert(0, chain[0].cause)
    texts = [one.traceback or f"{one.type}: {one.message}\n" for one in chain]
    return stored.type, stored.message, _CAUSED.join(texts)


def _outline(error: BaseException) -> _Stored:
    cls = type(error)
    if isinstance(error, ForeignError):
        return _Stored(error.type_name, error.message)
    stored = _Stored(cls.__name__, text_of(error, str, _MOST_TEXT))
    stored.module, stored.qualname = stored_name(cls)
    if getattr(builtins, cls.__name__, None) is cls:
        stored.family = "builtin"
    for key, family in _FAMILIES.items():
        if issubclass(cls, family):
            bases = (base for base in cls.__mro__[1:] if issubclass(base, family))
            stored.family, stored.bases = key, [stored_name(b) for b in bases if b is not family]
            break
    return stored


class _Writer:
    def __init__(self) -> None:
        self._attributes = Attributes(self._nested, decode_error)
        self._open: list[BaseException] = []
        self._count = 0

    def _nested(self, error: BaseException) -> bytes:
        return wire.pack(self.store(error))

    def store(self, error: BaseException) -> _Stored:
        stored = _outline(error)
        self._count += 1
        circular = any(error is other for other in self._open)
        if circular or self._count > _MOST_ERRORS or len(self._open) > _MOST_NESTED:
            stored.args = [stored.message]
            return stored
        self._open.append(error)
        with tolerating():  # an awkward cause must not cost the outer error its attributes
            self._fill(stored, error)
        self._open.pop()
        return stored

    def _fill(self, stored: _Stored, error: BaseException) -> None:
        notes = [text_of(note, str, _MOST_TEXT) for note in vars(error).get("__notes__", ())]
        stored.notes = [note for note in notes if not note.startswith(_NOTE)]
        if error.__traceback__ is not None:
            stored.traceback = text_of(error, _format, _MOST_TEXT)
        elif earlier := [note for note in notes if note.startswith(_NOTE)]:
            stored.traceback = earlier[-1].removeprefix(_NOTE) + "\n"
        if error.__cause__ is not None:
            stored.cause = self.store(error.__cause__)
        if stored.family != "foreign":
            pack = self._attributes.pack
            stored.args = [pack(argument) for argument in error.args]
            stored.attributes = {name: pack(item) for name, item in _attributes_of(error).items()}


def _format(error: BaseException) -> str:
    # A cause is stored by itself. An error that this one interrupted is kept only as text.
    with tolerating():
        return "".join(traceback.format_exception(error, chain=error.__cause__ is None))
    last = f"{type(error).__name__}: {text_of(error, str)}\n"
    return "".join([*traceback.format_tb(error.__traceback__), last])


def _attributes_of(error: BaseException) -> dict[str, Any]:
    found = {}
    for cls in type(error).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(error, name):
                # Setting OSError.filename to None changes the message, and AttributeError.obj is
                # any object at all.
                value = getattr(error, name)
                if cls.__module__ != "builtins" or (value is not None and name != "obj"):
                    found[name] = value
    found.update(vars(error))
    if isinstance(error, BaseExceptionGroup):
        found.pop("exceptions", None)
    return {name: value for name, value in found.items() if not name.startswith("__")}


def _rebuild(stored: _Stored) -> Exception:
    error = None
    with tolerating():
        error = _instance(stored)
    if error is None:
        family = _FAMILIES.get(stored.family)
        error = family(stored.message) if family else ForeignError(stored.type, stored.message)
    # Through object, since the class may be a frozen dataclass.
    if stored.cause is not None:
        object.__setattr__(error, "__cause__", _rebuild(stored.cause))
    notes = stored.notes + ([_NOTE + stored.traceback.rstrip("\n")] if stored.traceback else [])
    if notes:
        object.__setattr__(error, "__notes__", notes)
    return error


def _instance(stored: _Stored) -> Exception:
    family = _FAMILIES.get(stored.family)
    cls: Any = None
    if family is not None:
        names = (stored.module, stored.qualname), *stored.bases
        cls = next(filter(None, (named_class(*name, family) for name in names)), family)
    elif stored.family == "builtin":
        cls = getattr(builtins, stored.type, None)
    # Raising a stored SystemExit or CancelledError again would stop the wrong thing.
    if not (isinstance(cls, type) and issubclass(cls, Exception)):
        return ForeignError(stored.type, stored.message)
    unpack = Attributes(encode_error, decode_error).unpack
    args = tuple(map(unpack, stored.args))
    error: Exception = cls(*args) if family is None else _allocate(cls, args)
    object.__setattr__(error, "args", args)
    for name, data in stored.attributes.items():
        with contextlib.suppress(AttributeError, TypeError):  # it has become a property
            object.__setattr__(error, name, unpack(data))
    if family and cls.__name__ != stored.type and str(error) != stored.message:
        error.args = (stored.message,)  # the class that is gone had its own __str__
    return error


def _allocate(cls: Any, args: tuple[Any, ...]) -> Any:
    """An instance on which none of the user's constructors has run."""
    base = cls
    while base.__module__ != "builtins":
        base = base.__base__
    return base.__new__(cls, *args)
