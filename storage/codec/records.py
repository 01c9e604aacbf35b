"""The stored form of a class with named fields, and of a TypedDict.

Each is stored as a map by field name, so that fields can be reordered, and added with a default.
"""

import types
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import msgspec

from regrow.storage.codec import wire
from regrow.storage.codec.fingerprint import fingerprint, note_absent
from regrow.storage.codec.shape import (
    EVERY_KIND,
    MAX_DEPTH,
    TAG,
    UNMARKED,
    Misfit,
    Room,
    Shape,
    Trial,
    UnknownField,
    brief,
    locate,
    said,
    spend,
    too_deep,
)
from regrow.storage.codec.subclasses import Classes, generic_origin
from regrow.storage.codec.untyped import Untyped
from regrow.storage.codec.wire import CLASS, UNCHECKED, VALUE, JsonNumber, marked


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
CACHED_HASH = "_attrs_cached_hash"
_BOOKKEEPING = frozenset({"__orig_class__", "_sa_instance_state", CACHED_HASH})


class Record(Shape):
    """Its fields are compiled on first use, when the classes that they name all exist."""

    kinds = frozenset({dict})
    tag: tuple[str, Any] | None = None
    """The field and value by which the class itself says what it is."""

    runs_hooks = False
    """Whether building an instance runs the user's code, which may refuse or change it."""

    is_simple = False
    """Whether its constructor takes the fields as they are, which spares a call of `build`."""

    is_unusual = False
    """Whether building an instance may fail although it runs no hook."""

    takes_extras = False
    read: Any = staticmethod(getattr)

    def __init__(self, cls: Any, name: str, declarations: Declarations, classes: Classes) -> None:
        self.cls, self.name, self.types = cls, name, frozenset({cls})
        self.class_of_values = cls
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
        if type(room) is Trial:
            return
        back = self.rebuilt(data) if self.runs_hooks or self.is_unusual else None
        attributes = getattr(value, "__dict__", {})
        if self.other_slots:
            slots = [name for name in self.other_slots if hasattr(value, name)]
            attributes = attributes | {name: getattr(value, name) for name in slots}
        for name, item in () if self._names.issuperset(attributes) else attributes.items():
            if name in self._names or name in _BOOKKEEPING:
                continue
            if isinstance(getattr(self.cls, name, None), cached_property):
                continue
            made = getattr(back, name, _ABSENT)
            comparable = any("__eq__" in vars(cls) for cls in type(item).__mro__[:-1])
            if made is _ABSENT or (comparable and _differ(made, item)):
                problem = f"is no field of {self.name}, so it would be lost. Declare it"
                raise Misfit(problem, f".{name}")

    def rebuilt(self, data: dict[Any, Any]) -> Any:
        """What reading `data` will give. It is refused unless that is stored as the same data."""
        back = self.unpack(wire.copy(data), False)
        again = self.pack(back, 0, Trial([2**62]))
        for key in () if again == data else data:
            if _differ(again.get(key, _ABSENT), data[key]):  # unlike ==, it allows for NaN
                raise Misfit(
                    f"is changed by {self.name} each time that it is built. Make that change"
                    " only where it has not been made",
                    f".{key}",
                )
        return back

    @cached_property
    def other_slots(self) -> list[str]:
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

    @cached_property
    def _required(self) -> frozenset[str]:
        return frozenset(field.key for field in self.fields if field.required)

    def may_hold(self, key: str) -> bool:
        return self.takes_extras or key in self._keys

    @cached_property
    def plan(self) -> list[tuple[str, str, Any, Shape]]:
        return [(name, key, shape.verbatim, shape) for name, key, shape, _ in self.fields]

    @cached_property
    def key_bytes(self) -> int:
        return sum(len(field.key) + 2 for field in self.fields)

    @cached_property
    def needs_check(self) -> bool:
        return self.runs_hooks or self.cls.__dictoffset__ != 0 or bool(self.other_slots)

    # `compiled.records` has the steps of pack and unpack as straight code, for the usual value.

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) is not self.class_of_values and not self.is_instance(value):
            if self.class_of_values is dict or generic_origin(self.cls) not in type(value).__mro__:
                raise self.refuse(value)
            return self._pack_subclass(value, depth, room)
        data = {} if self.tag is None else dict([self.tag])
        read, size = self.read, self.key_bytes
        depth += 1
        if depth > MAX_DEPTH:
            raise too_deep()
        for name, key, verbatim, shape in self.plan:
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
                    if not self.pack_unchecked(error, value, name, key, data, depth, room):
                        locate(error, f".{name}")
                        raise
        room[0] -= size
        if room[0] < 0:
            spend(room, 0)
        if self.needs_check:
            self.check(value, data, depth, room)
        return data

    def _pack_subclass(self, value: Any, depth: int, room: Room) -> Any:
        if not self._classes.takes(value):
            raise self.refuse(value)
        return self._classes.pack(value, self.cls, depth + 1, room)

    def pack_unchecked(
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
        if type(error) not in (Misfit, UnknownField) or UNCHECKED in self._keys:
            return False
        try:
            item = self.read(value, name)
            # A model that allows extra fields allows them in its TypedDicts too.
            allowed = self.takes_extras and type(error) is UnknownField
            if not (allowed or self.may_misfit(value, name, item)):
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

    def names_a_class(self, data: Any, loose: bool) -> bool:
        if self.class_of_values is dict or type(data) is not dict:
            return False
        if type(name := data.get(CLASS.text)) is not str or ":" not in name:
            return False
        return marked(data, CLASS) or (loose and CLASS not in self._keys)

    def unpack(self, data: Any, loose: bool, extra: dict[str, Any] | None = None) -> Any:
        """`extra` is for `build` as it is. A model gives it, having dealt with the class's name."""
        if type(data) is not dict:
            return self.otherwise(data, loose)
        plan, unchecked = self.plan, ()
        if loose is not UNMARKED:
            if extra is None and self.names_a_class(data, loose):
                return self._classes.unpack(data, self.cls, loose)
            if marked(data, VALUE):
                return self.otherwise(data, loose)
            listed = UNCHECKED.text in data and UNCHECKED not in self._keys
            if listed and (loose or marked(data, UNCHECKED)):
                data = dict(data)
                plan = self._plan_for(unchecked := data.pop(UNCHECKED), loose)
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
        if not len(values) == len(data) == len(plan):
            self._check_keys(data)
            note_absent(self.cls, self._names, values)
        if extra:
            values.update(extra)
        try:
            if unchecked and loose:
                return self.build_unchecked(values, unchecked)
            return self.cls(**values) if self.is_simple else self.build(values, loose)
        except (Misfit, RecursionError):
            raise
        except Exception as error:
            raise self.refused_by_class(error) from error

    def refused_by_class(self, error: Exception) -> Misfit:
        return Misfit(f"is refused by {self.name}: {said(error)}")

    def _plan_for(self, unchecked: Any, loose: bool) -> list[tuple[str, str, Any, Shape]]:
        return [
            (name, key, None, _Either(shape, self.untyped) if loose else self.untyped)
            if key in unchecked
            else (name, key, verbatim, shape)
            for name, key, verbatim, shape in self.plan
        ]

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
        if self._required <= data.keys() <= self._keys:
            return
        keys = [field.key for field in self.fields]
        for key in data:
            if key not in keys:
                raise UnknownField(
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


class DictRecord(Record):
    read = staticmethod(dict.get)
    needs_check = True

    def __init__(self, cls: Any, name: str, declarations: Declarations, classes: Classes) -> None:
        super().__init__(cls, name, declarations, classes)
        self.types, self.class_of_values = frozenset({dict}), dict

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
