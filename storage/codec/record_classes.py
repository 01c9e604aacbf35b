"""How Structs, dataclasses, attrs classes and NamedTuples list their fields, and are built."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import msgspec

from regrow.storage.codec.building import Default, blank, by_alias, defaults_of, run_hook, validated
from regrow.storage.codec.records import (
    CACHED_HASH,
    Declarations,
    Declared,
    DictRecord,
    Field,
    Record,
)
from regrow.storage.codec.subclasses import Classes


class StructRecord(Record):
    def __init__(self, cls: Any, name: str, declarations: Declarations, classes: Classes) -> None:
        super().__init__(cls, name, declarations, classes)
        config = cls.__struct_config__
        self.tag = None if config.tag is None else (config.tag_field, config.tag)
        self.runs_hooks = hasattr(cls, "__post_init__")
        self.is_simple = not self.runs_hooks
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
        if loose:
            return self.cls(**values)
        value = run_hook(self._construct, values, values.values())
        for name, item in values.items():  # what __post_init__ did is in the stored fields already
            msgspec.structs.force_setattr(value, name, item)
        return value

    def _construct(self, values: dict[str, Any]) -> Any:
        return self.cls(**values)

    def default_of(self, value: Any, name: str) -> Any:
        default = self._defaults.get(name, self)
        return default.factory() if type(default).__name__ == "Factory" else default


class DataclassRecord(Record):
    """Built without `__init__`, which need not take every field, and may take others."""

    def __init__(self, cls: Any, name: str, declarations: Declarations, classes: Classes) -> None:
        super().__init__(cls, name, declarations, classes)
        self.hook = getattr(cls, "__post_init__", None) or getattr(cls, "__attrs_post_init__", None)
        if getattr(getattr(self.hook, "__code__", None), "co_argcount", 1) > 1:
            self.hook = None  # it takes InitVars, which are not kept
        self.runs_hooks = self.hook is not None
        special = hasattr(cls, "_sa_class_manager") or issubclass(cls, BaseException)
        self._blank: Any = blank if special else object.__new__
        hashing = getattr(cls.__hash__, "__code__", None)
        self._caches_hash = CACHED_HASH in getattr(hashing, "co_names", ())
        self.starts_empty = not (special or self._caches_hash)
        # A builtin base or a property's setter may be in the way of building it.
        self.is_unusual = any(base.__module__ == "builtins" for base in cls.__mro__[1:-1]) or any(
            isinstance(getattr(cls, name, None), property) for name in self._defaults
        )

    @cached_property
    def _defaults(self) -> dict[str, Default | None]:
        return defaults_of(self.cls)

    def default_of(self, value: Any, name: str) -> Any:
        return default(value) if (default := self._defaults[name]) else self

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
                validate = partial(validator.validate_python, strict=False)
                return validated(lambda given: validate(by_alias(fields, given)), fields, values)
        value = self._blank(self.cls)
        if self._caches_hash:
            object.__setattr__(value, CACHED_HASH, None)
        for name, default in self._defaults.items():
            if name in values:
                object.__setattr__(value, name, values[name])
            elif default is not None:
                object.__setattr__(value, name, default(value))
        if (hook := self.hook) is not None:
            run_hook(hook, value, () if loose else values.values())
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
