"""Classes with named fields: Structs, dataclasses, attrs classes, NamedTuples and TypedDicts.

Each is stored as a map by field name, so that fields can be reordered, and added with a default.
"""

import dataclasses
import types
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import msgspec

from regrow.storage.codec import wire
from regrow.storage.codec.building import Default, blank, by_alias, defaults_of, run_hook
from regrow.storage.codec.fingerprint import fingerprint, note_absent
from regrow.storage.codec.marks import CLASS, UNCHECKED, VALUE, JsonNumber, marked
from regrow.storage.codec.shape import (
    EVERY_KIND,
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
from regrow.storage.codec.subclasses import Classes, generic_origin
from regrow.storage.codec.untyped import Untyped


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
_CACHED_HASH = "_attrs_cached_hash"


class Record(Shape):
    """Its fields are compiled on first use, when the classes that they name all exist."""

    kinds = frozenset({dict})
    tag: tuple[str, Any] | None = None
    """The field and value by which the class itself says what it is."""

    runs_hooks = False
    """Whether building an instance runs the user's code, which may refuse or change it."""

    takes_extras = False
    read: Any = staticmethod(getattr)

    def __init__(self, cls: Any, name: str, declarations: Declarations, classes: Classes) -> None:
        self.cls, self.name, self.types = cls, name, frozenset({cls})
        self._class_of_values = cls
        self._declarations, self._classes = declarations, classes
        self.untyped = Untyped(classes)

    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        raise NotImplementedError

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        return self.cls(**values)

    def build_unchecked(self, values: dict[str, Any], keys: Iterable[str]) -> Any:
        """From plain data in which the fields at `keys` need not fit."""
        return self.build(values, False)

    def check(self, value: Any, data: dict[Any, Any], depth: int, room: Room) -> None:
        """Refuse a value that has more to it than `data` brings back."""
        back = self.rebuilt(data) if self.runs_hooks else None
        for name, item in self._attributes(value):
            if name in self._names or name in (
                "__orig_class__",
                "_sa_instance_state",
                _CACHED_HASH,
            ):
                continue
            if isinstance(getattr(self.cls, name, None), cached_property):
                continue
            made = getattr(back, name, _ABSENT)
            comparable = any("__eq__" in vars(cls) for cls in type(item).__mro__[:-1])
            if made is _ABSENT or (comparable and _differ(made, item)):
                problem = f"is no field of {self.name}, so it would be lost. Declare it"
                raise Misfit(problem, f".{name}")

    def _attributes(self, value: Any) -> list[tuple[str, Any]]:
        slots = [(name, getattr(value, name)) for name in self._other_slots if hasattr(value, name)]
        return [*getattr(value, "__dict__", {}).items(), *slots]

    def rebuilt(self, data: dict[Any, Any]) -> Any:
        """What reading `data` will give. It is refused if building it changes a field."""
        before: dict[str, Any] = {}
        back = self.unpack_own(wire.copy(data), False, before)
        for name in self._names & before.keys():
            if fingerprint(getattr(back, name, None)) != before[name]:
                raise Misfit(
                    f"is changed by {self.name} each time that it is built. Make that change"
                    " only where it has not been made",
                    f".{name}",
                )
        return back

    @cached_property
    def _other_slots(self) -> list[str]:
        if hasattr(self.cls, "__attrs_attrs__"):  # it keeps its caches in slots
            return []
        return [
            name
            for base in self.cls.__mro__
            for name, slot in vars(base).items()
            if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(base)
            if name not in self._names and not name.startswith("__")
        ]

    @cached_property
    def fields(self) -> list[Field]:
        return list(self.list_fields(self._declarations()))

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(field.name for field in self.fields)

    @cached_property
    def _keys(self) -> frozenset[str]:
        return frozenset(field.key for field in self.fields)

    def may_hold(self, key: str) -> bool:
        return self.takes_extras or key in self._keys

    @cached_property
    def _plan(self) -> list[tuple[str, str, Any, Shape]]:
        return [(name, key, shape.verbatim, shape) for name, key, shape, _ in self.fields]

    @cached_property
    def _key_bytes(self) -> int:
        return sum(len(field.key) + 2 for field in self.fields)

    @cached_property
    def _needs_check(self) -> bool:
        return self.runs_hooks or self.cls.__dictoffset__ != 0 or bool(self._other_slots)

    # pack and unpack run for each durable message, and so handle scalar fields in line.

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) is not self._class_of_values and not self.is_instance(value):
            if self._class_of_values is dict or generic_origin(self.cls) not in type(value).__mro__:
                raise self.refuse(value)
            return self._pack_subclass(value, depth, room)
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
                    if not self._pack_unchecked(error, value, name, key, data, depth, room):
                        locate(error, f".{name}")
                        raise
        spend(room, size)
        if self._needs_check:
            self.check(value, data, depth, room)
        return data

    def _pack_subclass(self, value: Any, depth: int, room: Room) -> Any:
        if not self._classes.takes(value):
            raise self.refuse(value)
        return self._classes.pack(value, self.cls, depth + 1, room)

    def _pack_unchecked(
        self,
        error: BaseException,
        value: Any,
        name: str,
        key: str,
        data: Any,
        depth: int,
        room: Room,
    ) -> bool:
        """Store a field as under Any, if its class is what put a misfit there."""
        if type(error) is not Misfit or UNCHECKED in self._keys:
            return False
        try:
            if not self.may_misfit(value, name, item := self.read(value, name)):
                return False
            data[key] = self.untyped.pack(item, depth, room)
        except Exception:
            return False
        data.setdefault(UNCHECKED, []).append(key)
        return True

    def may_misfit(self, value: Any, name: str, item: Any) -> bool:
        """Nothing checks a default, as in `note: str = None`."""
        default = self.default_of(value, name)
        return type(default) is type(item) and not _differ(default, item)

    def default_of(self, value: Any, name: str) -> Any:
        """The shape itself stands for no default."""
        return self

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is dict and CLASS.text in data and self._names_a_class(data, loose):
            return self._classes.unpack(data, self.cls, loose)
        return self.unpack_own(data, loose)

    def _names_a_class(self, data: dict[Any, Any], loose: bool) -> bool:
        if self._class_of_values is dict or type(name := data[CLASS]) is not str or ":" not in name:
            return False
        return marked(data, CLASS) or (loose and CLASS not in self._keys)

    def unpack_own(self, data: Any, loose: bool, before: dict[str, Any] | None = None) -> Any:
        """An instance of this very class. `before` takes the fingerprints of its fields."""
        if type(data) is not dict or (VALUE.text in data and marked(data, VALUE)):
            return self.otherwise(data, loose)
        return self.from_fields(data, loose, {}, before)

    def from_fields(
        self, data: Any, loose: bool, more: dict[str, Any], before: dict[str, Any] | None
    ) -> Any:
        plan, unchecked = self._plan, ()
        if (
            UNCHECKED.text in data
            and UNCHECKED not in self._keys
            and (loose or marked(data, UNCHECKED))
        ):
            data = dict(data)
            unchecked = data.pop(UNCHECKED)
            plan = [
                (name, key, None, _Either(shape, self.untyped) if loose else self.untyped)
                if key in unchecked
                else (name, key, verbatim, shape)
                for name, key, verbatim, shape in plan
            ]
        if self.tag is not None or TAG in data:
            data = self._untagged(data)
        values = {}
        for name, key, verbatim, shape in plan:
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
            note_absent(self.cls, self._names - values.keys())
        if before is not None:
            before.update({name: fingerprint(item) for name, item in values.items()})
        try:
            if loose and unchecked:
                return self.build_unchecked(values | more, unchecked)
            return self.build(values | more if more else values, loose)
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

    def _untagged(self, data: dict[Any, Any]) -> dict[str, Any]:
        data = dict(data)
        # A union's tag is left over when `A | B` is narrowed to `A`.
        for key, expected in filter(None, [self.tag, (TAG, self.name)]):
            is_field = any(field.key == key for field in self.fields)
            if not is_field and (tag := data.pop(key, expected)) != expected:
                raise Misfit(f"is tagged {brief(tag)}, but its annotation is {self.name}")
        return data

    def _check_keys(self, data: dict[Any, Any]) -> None:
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


class _Either(Shape):
    """For an unchecked field, which a `migrate` may have mended."""

    def __init__(self, declared: Shape, untyped: Shape) -> None:
        self._declared, self._untyped = declared, untyped

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) in EVERY_KIND or type(data) is JsonNumber:
            with suppress(Misfit):
                return self._declared.unpack(data, loose)
        return self._untyped.unpack(data, loose)


class StructRecord(Record):
    def __init__(self, cls: Any, name: str, declarations: Declarations, classes: Classes) -> None:
        super().__init__(cls, name, declarations, classes)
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
        if loose or not self.runs_hooks:
            return self.cls(**values)
        made: list[Any] = []
        run_hook(lambda: made.append(self.cls(**values)), values.values())
        for name, item in values.items():  # what __post_init__ did is in the stored fields already
            msgspec.structs.force_setattr(made[0], name, item)
        return made[0]

    def default_of(self, value: Any, name: str) -> Any:
        default = self._defaults.get(name, self)
        return default.factory() if type(default).__name__ == "Factory" else default


class DataclassRecord(Record):
    """Built without `__init__`, which need not take every field, and may take others."""

    def __init__(self, cls: Any, name: str, declarations: Declarations, classes: Classes) -> None:
        super().__init__(cls, name, declarations, classes)
        self._hook = getattr(cls, "__post_init__", None) or getattr(
            cls, "__attrs_post_init__", None
        )
        if getattr(getattr(self._hook, "__code__", None), "co_argcount", 1) > 1:
            self._hook = None  # it takes InitVars, which are not kept
        self.runs_hooks = self._hook is not None
        hashing = getattr(cls.__hash__, "__code__", None)
        self._caches_hash = _CACHED_HASH in getattr(hashing, "co_names", ())
        # A builtin base or a property's setter may be in the way of building it.
        self._is_unusual = any(base.__module__ == "builtins" for base in cls.__mro__[1:-1]) or any(
            isinstance(getattr(cls, name, None), property) for name in self._defaults
        )

    @cached_property
    def _defaults(self) -> dict[str, Default | None]:
        return defaults_of(self.cls)

    def default_of(self, value: Any, name: str) -> Any:
        return default(value) if (default := self._defaults[name]) else self

    def check(self, value: Any, data: dict[Any, Any], depth: int, room: Room) -> None:
        super().check(value, data, depth, room)
        if self._is_unusual:
            self.rebuilt(data)

    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        fields = getattr(self.cls, "__dataclass_fields__", {})
        for name, default in self._defaults.items():
            derived = self.runs_hooks and name in fields and not fields[name].init
            yield Field(name, name, declared[name].shape, default is None and not derived)

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        if loose and (validator := vars(self.cls).get("__pydantic_validator__")):
            fields = self.cls.__pydantic_fields__
            if fields.keys() == self._names and all(
                one.init is not False for one in fields.values()
            ):
                return validator.validate_python(by_alias(fields, values), strict=False)
        value = blank(self.cls)
        if self._caches_hash:
            object.__setattr__(value, _CACHED_HASH, None)
        for name, default in self._defaults.items():
            if name in values:
                object.__setattr__(value, name, values[name])
            elif default is not None:
                object.__setattr__(value, name, default(value))
        if (hook := self._hook) is not None:
            run_hook(lambda: hook(value), () if loose else values.values())
            for name, item in () if loose else values.items():
                object.__setattr__(value, name, item)
        return value


class TupleRecord(Record):
    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        for name in self.cls._fields:
            yield Field(name, name, declared[name].shape, name not in self.cls._field_defaults)

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        values = self.cls._field_defaults | values
        return tuple.__new__(self.cls, [values[name] for name in self.cls._fields])

    def default_of(self, value: Any, name: str) -> Any:
        return self.cls._field_defaults.get(name, self)

    def otherwise(self, data: Any, loose: bool) -> Any:
        if loose and type(data) in (list, tuple) and len(data) <= len(self.cls._fields):
            return self.unpack(dict(zip(self.cls._fields, data, strict=False)), loose)
        return super().otherwise(data, loose)


class DictRecord(Record):
    read = staticmethod(dict.get)
    _needs_check = True

    def __init__(self, cls: Any, name: str, declarations: Declarations, classes: Classes) -> None:
        super().__init__(cls, name, declarations, classes)
        self.types, self._class_of_values = frozenset({dict}), dict

    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        for name, (annotation, shape) in declared.items():
            # The class's own sets of keys are wrong where its annotations were quoted.
            marker = getattr(typing.get_origin(annotation), "_name", None)
            required = name in self.cls.__required_keys__ and marker != "NotRequired"
            yield Field(name, name, shape, required or marker == "Required")

    def check(self, value: Any, data: dict[Any, Any], depth: int, room: Room) -> None:
        if not self._keys.issuperset(value):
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
