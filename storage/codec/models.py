"""Pydantic's models and types. Nothing here runs until the user's own code has imported it."""

import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from regrow.storage.codec.containers import PLAIN
from regrow.storage.codec.fingerprint import fingerprint
from regrow.storage.codec.records import Declarations, Declared, Field, Record
from regrow.storage.codec.shape import TAG, Misfit, Room, Shape

_UNSET = "$unset"  # the fields left at their defaults, which `exclude_unset` asks about


def is_model(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def _origin(cls: type) -> type:
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


class ModelRecord(Record):
    """Stored field by field: serializers may hide or round, and validators have run already."""

    _needs_check = True

    def __init__(self, cls: Any, name: str, declarations: Declarations) -> None:
        super().__init__(cls, name, declarations)
        self.types = frozenset({cls, _origin(cls)})
        self._takes_extras = cls.model_config.get("extra") == "allow"

    def list_fields(self, declared: dict[str, Declared]) -> Iterable[Field]:
        for name, field in self.cls.model_fields.items():
            yield Field(name, name, declared[name].shape, field.is_required())

    def is_instance(self, value: Any) -> bool:
        return type(value) is _origin(self.cls)  # Page(...) is equal to Page[int](...)

    def check(self, value: Any, data: dict[str, Any]) -> None:
        if unset := sorted(self._names - value.model_fields_set):
            data[_UNSET] = unset
        if value.__pydantic_extra__:
            data.update(PLAIN.pack(value.__pydantic_extra__, 0, [2**62]))
        if value.__pydantic_private__:
            fresh = self.unpack(data, False).__pydantic_private__
            for name, item in value.__pydantic_private__.items():
                if name not in fresh or fingerprint(fresh[name]) != fingerprint(item):
                    raise Misfit("is private, so it would be lost. Make it a field", f".{name}")

    def unpack(self, data: Any, loose: bool) -> Any:
        if self.cls.__pydantic_root_model__ and loose and not _has_root(data, self.cls):
            data = {"root": data}
        if type(data) is not dict:
            return self.otherwise(data, loose)
        data = dict(data)
        unset = data.pop(_UNSET, [])
        if loose:
            data = {self._aliases.get(key, key): item for key, item in data.items()}
        extras = [key for key in data if key not in self._names and key != TAG]
        extra = {key: PLAIN.unpack(data.pop(key), loose) for key in extras if self._takes_extras}
        value = super().unpack(data, loose)
        if extra:
            value.__pydantic_extra__.update(extra)
            value.model_fields_set.update(extra)
        if type(unset) is list:
            value.model_fields_set.difference_update(map(str, unset))
        return value

    @cached_property
    def _aliases(self) -> dict[str, str]:
        fields = self.cls.model_fields
        return {
            field.alias: name
            for name, field in fields.items()
            if field.alias and field.alias not in fields
        }

    def build(self, values: dict[str, Any], loose: bool) -> Any:
        if not loose:
            value = self.cls.model_construct(**values)
            value.__dict__.update(values)  # an alias may be another field's name
            return value
        if self.cls.__pydantic_root_model__:
            return self.cls(**values)
        return self.cls.model_validate(values, by_alias=False, by_name=True)


def _has_root(data: Any, cls: type) -> bool:
    return type(data) is cls or (type(data) is dict and data.keys() - {_UNSET, TAG} == {"root"})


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
            raise Misfit(f"would not come back from {self.name} as it is. Use a plainer type")
        return PLAIN.pack(data, depth, room)

    def unpack(self, data: Any, loose: bool) -> Any:
        try:
            return self._adapter.validate_python(data)
        except Exception as error:
            raise Misfit(f"does not fit {self.name}") from error
