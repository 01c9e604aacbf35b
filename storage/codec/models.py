"""Pydantic's models and types. Nothing here runs until the user's own code has imported it."""

import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from regrow.storage.codec.building import blank, by_alias, model_default, run_hook, takes, validated
from regrow.storage.codec.fingerprint import fingerprint
from regrow.storage.codec.records import Declarations, Declared, Field, Record
from regrow.storage.codec.shape import (
    ANY_KEY,
    TAG,
    UNMARKED,
    Misfit,
    Room,
    Shape,
    Trial,
    locate,
)
from regrow.storage.codec.subclasses import Classes, generic_origin, type_arguments
from regrow.storage.codec.untyped import PLAIN
from regrow.storage.codec.wire import CLASS, EXTRA, UNCHECKED, VALUE, marked

UNSET_FIELDS = "$unset"  # the fields left at their defaults, which `exclude_unset` asks about
_EXTRAS = "__pydantic_extra__"  # no field can have this name
_RESERVED = frozenset({TAG, UNSET_FIELDS, *map(str, (CLASS, VALUE, EXTRA, UNCHECKED))})


def is_model(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


class ModelRecord(Record):
    """Stored field by field: serializers may hide or round, and validators have run already."""

    needs_check = True

    def __init__(self, cls: Any, name: str, declarations: Declarations, classes: Classes) -> None:
        super().__init__(cls, name, declarations, classes)
        self.types = frozenset({cls, generic_origin(cls)})
        self.takes_extras = cls.model_config.get("extra") == "allow"
        self._has_post_init = bool(getattr(cls, "__pydantic_post_init__", None))
        only_private = getattr(cls.model_post_init, "__name__", "") == "init_private_attributes"
        self.runs_hooks = self._has_post_init and not only_private
        self._fields = getattr(cls, "__pydantic_fields__", {})
        self.is_only_fields = not (
            self._has_post_init or cls.__pydantic_root_model__ or hasattr(cls, "_sa_class_manager")
        )
        # The SDKs of OpenAI and others fill their models with whatever the server has sent.
        self._never_validated = not cls.model_construct.__module__.startswith("pydantic.")

    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        self._fields = getattr(self.cls, "__pydantic_fields__", {})  # a rebuild replaces them
        for name, field in self._fields.items():
            yield Field(name, name, declared[name].shape, field.is_required())

    def is_instance(self, value: Any) -> bool:
        """`Page(...)` is equal to `Page[int](...)`."""
        origin = generic_origin(self.cls)
        if self.cls.__pydantic_root_model__:  # its equality includes its annotation
            return type(value) is origin
        if generic_origin(type(value)) is not origin:
            return False
        return origin is not self.cls or not type_arguments(type(value))

    def may_misfit(self, value: Any, name: str, item: Any) -> bool:
        return self._never_validated or super().may_misfit(value, name, item)

    def default_of(self, value: Any, name: str) -> Any:
        return default(value) if (default := model_default(self._fields[name])) else self

    def check(self, value: Any, data: dict[Any, Any], depth: int, room: Room) -> None:
        if unset := sorted(self._names - value.__pydantic_fields_set__):
            data[UNSET_FIELDS] = unset
        if extra := value.__pydantic_extra__:
            if not self.takes_extras:
                raise Misfit(f'has extra fields. Give {self.name} extra="allow", or declare them')
            packed = self.untyped.pack(dict(extra), depth - 1, room)
            if self._taken.isdisjoint(packed):
                data.update(packed)
            else:
                data[EXTRA] = packed
        if (self.runs_hooks or value.__pydantic_private__) and type(room) is not Trial:
            back = self.rebuilt(data) if self.runs_hooks else self.unpack(data, False)
            fresh = back.__pydantic_private__ or {}
            for name, item in (value.__pydantic_private__ or {}).items():
                if name not in fresh or fingerprint(fresh[name]) != fingerprint(item):
                    raise Misfit("is private, so it would be lost. Make it a field", f".{name}")

    @cached_property
    def _taken(self) -> frozenset[str]:
        return _RESERVED | self._names | frozenset(self._aliases)

    def unpack(self, data: Any, loose: bool, extra: dict[str, Any] | None = None) -> Any:
        if loose is not UNMARKED and self.names_a_class(data, loose):
            return self._classes.unpack(data, self.cls, loose)
        if self.cls.__pydantic_root_model__ and loose and not _has_root(data, self.cls):
            data = {"root": data}
        if type(data) is not dict or marked(data, VALUE):
            return self.otherwise(data, loose)
        data = dict(data)
        unset = data.pop(UNSET_FIELDS) if type(data.get(UNSET_FIELDS)) is list else []
        extra = {}
        if self.takes_extras and (marked(data, EXTRA) or (loose and type(data.get(EXTRA)) is dict)):
            extra = dict(self.untyped.unpack(data.pop(EXTRA), loose))
        if loose:
            for alias, name in self._aliases.items():
                if alias in data and name not in data:
                    data[name] = data.pop(alias)
        for key in list(data) if self.takes_extras else ():
            own = (key == TAG and data[key] == self.name) or (
                key == UNCHECKED and (loose or marked(data, UNCHECKED))
            )
            if key not in self._names and not own:
                try:
                    extra[key] = self.untyped.unpack(data.pop(key), loose)
                except BaseException as error:
                    locate(error, ANY_KEY)
                    raise
        value = super().unpack(data, loose, {_EXTRAS: extra} if extra else {})
        value.model_fields_set.difference_update(map(str, unset))
        return value

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {
            alias: name
            for name in self._names
            for alias in (self._fields[name].alias, self._fields[name].validation_alias)
            if isinstance(alias, str) and alias not in self._names
        }

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        extra = values.pop(_EXTRAS, {})
        if loose:
            free = {key: item for key, item in extra.items() if key not in self._taken}
            value = validated(self._validate, self._fields, free | values)
            if extra:
                checked = {key: value.__pydantic_extra__.get(key, free[key]) for key in free}
                object.__setattr__(value, _EXTRAS, extra | checked)
                value.model_fields_set.update(extra)
            return value
        # Not by `model_construct`, which takes a name for an alias, and which classes override.
        value = blank(self.cls)
        object.__setattr__(value, "__pydantic_fields_set__", {*values, *extra})
        if not self.cls.__pydantic_root_model__:
            object.__setattr__(value, _EXTRAS, extra if self.takes_extras else None)
            object.__setattr__(value, "__pydantic_private__", None)
        fields = value.__dict__
        for name, field in self._fields.items():
            if name in values:
                fields[name] = values[name]
            elif default := model_default(field):
                fields[name] = default(value)
        if self.runs_hooks:
            run_hook(value.model_post_init, None, [extra, *values.values()])
            fields.update(values)
            if extra:
                value.__pydantic_extra__.update(extra)
        elif self._has_post_init:
            value.model_post_init(None)
        return value

    def build_unchecked(self, values: dict[str, Any], keys: Iterable[str]) -> Any:
        if self._never_validated:
            return self.build(values, False)
        # Validation would refuse a default that does not fit, but supplies it if it is left out.
        defaults = [
            key for key in keys if key in values and self.may_misfit(None, key, values[key])
        ]
        return self.build({key: values[key] for key in values if key not in defaults}, True)

    def _validate(self, values: dict[str, Any]) -> Any:
        if self.cls.__pydantic_root_model__:
            return self.cls(**values)
        if self._validates_by_name:
            return self.cls.model_validate(values, by_alias=False, by_name=True)
        return self.cls.model_validate(by_alias(self._fields, values))

    @cached_property
    def _validates_by_name(self) -> bool:
        return takes(self.cls.model_validate, "by_name")  # not in pydantic 2.10, nor in SQLModel


def _has_root(data: Any, cls: type) -> bool:
    return isinstance(data, cls) or (
        type(data) is dict and data.keys() - {UNSET_FIELDS, TAG, UNCHECKED} == {"root"}
    )


class Adapted(Shape):
    """A type that only pydantic knows, such as a URL. Each write proves that it comes back."""

    kinds = PLAIN.kinds - {type(None)}

    def __init__(self, annotation: Any, name: str) -> None:
        import pydantic

        self.name = name
        self._adapter: Any = pydantic.TypeAdapter(annotation)

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        try:
            data = self._adapter.dump_python(value, mode="json", round_trip=True, warnings="error")
        except Exception as error:
            raise self.refuse(value) from error
        back = self.unpack(data, False)
        if type(back) is not type(value) or fingerprint(back) != fingerprint(value):
            raise Misfit(f"would not come back from {self.name} as it is. Use regrow.StoredAs")
        return PLAIN.pack(data, depth, room)

    def unpack(self, data: Any, loose: bool) -> Any:
        try:
            return self._adapter.validate_python(PLAIN.unpack(data, loose))
        except Exception as error:
            raise Misfit(f"does not fit {self.name}") from error
