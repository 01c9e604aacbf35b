"""Classes with named fields: Structs, dataclasses, attrs classes, NamedTuples and TypedDicts.

Each is stored as a map by field name, so that fields can be reordered, and added with a default.
"""

import dataclasses
import typing
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import msgspec

from regrow.storage.codec.fingerprint import fingerprint
from regrow.storage.codec.shape import (
    MAX_DEPTH,
    TAG,
    Misfit,
    Room,
    Shape,
    brief,
    locate,
    said,
    spend,
    too_deep,
)


class Field(NamedTuple):
    name: str
    key: str  # its name in the store
    shape: Shape
    required: bool


class Declared(NamedTuple):
    annotation: Any
    shape: Shape


Declarations: TypeAlias = Callable[[], dict[str, Declared]]

_ABSENT: Any = object()


class Record(Shape):
    """Its fields are compiled on first use, when the classes that they name all exist."""

    kinds = frozenset({dict})
    tag: tuple[str, Any] | None = None
    """The field and value by which the class itself says what it is."""

    runs_hooks = False
    """Whether building an instance runs the user's code, which may refuse or change it."""

    read: Any = staticmethod(getattr)

    def __init__(self, cls: Any, name: str, declarations: Declarations) -> None:
        self.cls, self.name, self.types = cls, name, frozenset({cls})
        self._class_of_values = cls
        self._declarations = declarations

    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        raise NotImplementedError

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        return self.cls(**values)

    def check(self, value: Any, data: dict[str, Any]) -> None:
        """Refuse a value that has more to it than `data` brings back."""
        back = self.unpack(_copy(data), False) if self.runs_hooks else None
        for name, item in getattr(value, "__dict__", {}).items():
            if name in self._names or name == "__orig_class__":
                continue
            if isinstance(getattr(self.cls, name, None), cached_property):
                continue
            made = getattr(back, name, _ABSENT)
            comparable = any("__eq__" in vars(cls) for cls in type(item).__mro__[:-1])
            if made is _ABSENT or (comparable and _differ(made, item)):
                problem = f"is no field of {self.name}, so it would be lost. Declare it"
                raise Misfit(problem, f".{name}")
        for name in self._names if back is not None else ():
            if _differ(getattr(back, name, None), getattr(value, name, None)):
                raise Misfit(f"is changed by {self.name} each time that it is built", f".{name}")

    @cached_property
    def fields(self) -> list[Field]:
        return list(self.list_fields(self._declarations()))

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(field.name for field in self.fields)

    @cached_property
    def _plan(self) -> list[tuple[str, str, Any, Shape]]:
        return [(name, key, shape.verbatim, shape) for name, key, shape, _ in self.fields]

    @cached_property
    def _key_bytes(self) -> int:
        return sum(len(field.key) + 2 for field in self.fields)

    @cached_property
    def _needs_check(self) -> bool:
        return self.runs_hooks or self.cls.__dictoffset__ != 0

    # pack and unpack run for each durable message, and so handle scalar fields in line.

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) is not self._class_of_values and not self.is_instance(value):
            raise self.refuse(value)
        data = {} if self.tag is None else dict([self.tag])
        read, size = self.read, self._key_bytes
        depth += 1
        if depth > MAX_DEPTH:
            raise too_deep()
        for name, key, verbatim, shape in self._plan:
            try:
                item = read(value, name, _ABSENT)
            except BaseException as error:
                locate(error, f".{name}")
                raise
            if type(item) is verbatim:
                data[key] = item
                if verbatim is str or verbatim is bytes:
                    size += len(item)
            elif item is _ABSENT or (item is msgspec.UNSET and self.defaults_to_unset(name)):
                if item is _ABSENT and self._is_required(name):
                    raise Misfit(f"is missing, and {self.name} requires it", f".{name}")
                size -= len(key) + 2
            else:
                try:
                    data[key] = shape.pack(item, depth, room)
                except BaseException as error:
                    locate(error, f".{name}")
                    raise
        spend(room, size)
        if self._needs_check:
            self.check(value, data)
        return data

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is not dict:
            return self.otherwise(data, loose)
        if self.tag is not None or TAG in data:
            data = self._untagged(data)
        values = {}
        for name, key, verbatim, shape in self._plan:
            item = data.get(key, _ABSENT)
            if type(item) is verbatim:
                values[name] = item
            elif item is not _ABSENT:
                try:
                    values[name] = shape.unpack(item, loose)
                except BaseException as error:
                    locate(error, f".{key}")
                    raise
        if not len(values) == len(data) == len(self._plan):
            self._check_keys(data)
        try:
            return self.build(values, loose)
        except (Misfit, RecursionError):
            raise
        except Exception as error:
            raise Misfit(f"is refused by {self.name}: {said(error)}") from error

    def is_instance(self, value: Any) -> bool:
        return False

    def defaults_to_unset(self, name: str) -> bool:
        return False

    def _is_required(self, name: str) -> bool:
        return any(field.required for field in self.fields if field.name == name)

    def _untagged(self, data: dict[str, Any]) -> dict[str, Any]:
        data = dict(data)
        # A union's tag is left over when `A | B` is narrowed to `A`.
        for key, expected in filter(None, [self.tag, (TAG, self.name)]):
            is_field = any(field.key == key for field in self.fields)
            if not is_field and (tag := data.pop(key, expected)) != expected:
                raise Misfit(f"is tagged {brief(tag)}, but its annotation is {self.name}")
        return data

    def _check_keys(self, data: dict[str, Any]) -> None:
        keys = [field.key for field in self.fields]
        for key in data:
            if key not in keys:
                raise Misfit(
                    f"has a field {brief(key)} that {self.name} does not have"
                    f" (its fields are: {', '.join(keys) or 'none'})"
                )
        for field in self.fields:
            if field.required and field.key not in data:
                raise Misfit(f"lacks the field {field.key!r}, which {self.name} requires")


def _differ(one: object, other: object) -> bool:
    return bool(fingerprint(one) != fingerprint(other))


def _copy(data: Any) -> Any:
    """Unannotated fields share their data with the value, and a hook may change them in place."""
    if type(data) is list:
        return [_copy(item) for item in data]
    return {key: _copy(item) for key, item in data.items()} if type(data) is dict else data


class StructRecord(Record):
    def __init__(self, cls: Any, name: str, declarations: Declarations) -> None:
        super().__init__(cls, name, declarations)
        config = cls.__struct_config__
        self.tag = None if config.tag is None else (config.tag_field, config.tag)
        self.runs_hooks = hasattr(cls, "__post_init__")
        names, defaults = cls.__struct_fields__, cls.__struct_defaults__
        self._defaults = dict(zip(reversed(names), reversed(defaults), strict=False))

    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        cls = self.cls
        for name, key in zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True):
            required = self._defaults.get(name, msgspec.NODEFAULT) is msgspec.NODEFAULT
            yield Field(name, key, declared[name].shape, required)

    def defaults_to_unset(self, name: str) -> bool:
        return self._defaults.get(name) is msgspec.UNSET

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        value = self.cls(**values)
        if self.runs_hooks and not loose:  # what __post_init__ did is in the stored fields already
            for name, item in values.items():
                msgspec.structs.force_setattr(value, name, item)
        return value


class DataclassRecord(Record):
    """Built without `__init__`, which need not take every field, and may take others."""

    def __init__(self, cls: Any, name: str, declarations: Declarations) -> None:
        super().__init__(cls, name, declarations)
        self._hook = getattr(cls, "__post_init__", None) or getattr(
            cls, "__attrs_post_init__", None
        )
        if self._hook is not None and self._hook.__code__.co_argcount > 1:
            self._hook = None  # it takes InitVars, which are not kept
        self.runs_hooks = self._hook is not None

    @cached_property
    def _defaults(self) -> dict[str, Callable[[Any], Any] | None]:
        if dataclasses.is_dataclass(self.cls):
            return {field.name: _dataclass_default(field) for field in dataclasses.fields(self.cls)}
        return {field.name: _attrs_default(field.default) for field in self.cls.__attrs_attrs__}

    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        fields = getattr(self.cls, "__dataclass_fields__", {})
        for name, default in self._defaults.items():
            derived = self.runs_hooks and name in fields and not fields[name].init
            yield Field(name, name, declared[name].shape, default is None and not derived)

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        value = object.__new__(self.cls)
        for name, default in self._defaults.items():
            if name in values:
                object.__setattr__(value, name, values[name])
            elif default is not None:
                object.__setattr__(value, name, default(value))
        if self._hook is not None:
            self._hook(value)
            for name, item in () if loose else values.items():
                object.__setattr__(value, name, item)
        return value


def _dataclass_default(field: dataclasses.Field[Any]) -> Callable[[Any], Any] | None:
    if (factory := field.default_factory) is not dataclasses.MISSING:
        return lambda instance: factory()
    return None if field.default is dataclasses.MISSING else lambda instance: field.default


def _attrs_default(default: Any) -> Callable[[Any], Any] | None:
    if hasattr(default, "takes_self"):
        return default.factory if default.takes_self else lambda instance: default.factory()
    return None if type(default).__name__ == "_Nothing" else lambda instance: default


class TupleRecord(Record):
    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        for name in self.cls._fields:
            yield Field(name, name, declared[name].shape, name not in self.cls._field_defaults)

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        values = self.cls._field_defaults | values
        return tuple.__new__(self.cls, [values[name] for name in self.cls._fields])

    def otherwise(self, data: Any, loose: bool) -> Any:
        if loose and type(data) in (list, tuple) and len(data) <= len(self.cls._fields):
            return self.unpack(dict(zip(self.cls._fields, data, strict=False)), loose)
        return super().otherwise(data, loose)


class DictRecord(Record):
    read = staticmethod(dict.get)
    _needs_check = True

    def __init__(self, cls: Any, name: str, declarations: Declarations) -> None:
        super().__init__(cls, name, declarations)
        self.types, self._class_of_values = frozenset({dict}), dict

    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        for name, (annotation, shape) in declared.items():
            # The class's own sets of keys are wrong where its annotations were quoted.
            marker = getattr(typing.get_origin(annotation), "_name", None)
            required = name in self.cls.__required_keys__ and marker != "NotRequired"
            yield Field(name, name, shape, required or marker == "Required")

    def check(self, value: Any, data: dict[str, Any]) -> None:
        if len(value) != len(data):
            self._check_keys(value)

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        return values


def record_class(cls: type) -> type[Record] | None:
    if issubclass(cls, msgspec.Struct):
        return StructRecord
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"):
        return DataclassRecord
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return TupleRecord
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return DictRecord
    return None
