"""Making an instance from stored fields, without its constructor and despite its hooks."""

import dataclasses
import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, get_args

Default: TypeAlias = Callable[[Any], Any]
"""Gives a field's default for the instance that is being built."""

_CONTAINERS = {list, tuple, set, deque, bytearray, dict, OrderedDict, Counter, defaultdict}


def blank(cls: Any) -> Any:
    """An instance with no fields. A row of SQLAlchemy's cannot take any without its state."""
    if (manager := vars(cls).get("_sa_class_manager")) is not None:
        manager.mapper.registry.configure(cascade=True)
        return manager.new_instance()
    if issubclass(cls, BaseException):
        return cls.__new__(cls)
    return object.__new__(cls)


def run_hook(hook: Callable[[Any], Any], argument: Any, values: Iterable[Any]) -> Any:
    """Return `hook(argument)`, and undo what it did to the lists, dicts and sets in `values`.

    They were stored after it had run once. They are put back in place, since the hook may have
    kept a reference to one.
    """
    saved: list[tuple[Any, Any]] = []
    pending, seen = [*values], set()
    while pending:
        value = pending.pop()
        if type(value) not in _CONTAINERS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            saved.append((value, dict(value.items())))
            if not _CONTAINERS.isdisjoint(map(type, value.values())):
                pending += value.values()
        elif type(value) is bytearray:
            saved.append((value, bytes(value)))
        else:
            if not _CONTAINERS.isdisjoint(map(type, value)):
                pending += value
            if type(value) is not tuple:
                saved.append((value, list(value)))
    result = hook(argument)
    for value, contents in saved:
        if type(value) is list:
            value[:] = contents
            continue
        if isinstance(value, set) and value == set(contents):
            continue  # filling it again could change its order
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(contents)
    return result


def model_default(field: Any) -> Default | None:
    """`field` is pydantic's `FieldInfo`."""
    if field.is_required():
        return None
    return lambda instance: field.get_default(
        call_default_factory=True, validated_data=dict(getattr(instance, "__dict__", {}))
    )


def defaults_of(cls: Any) -> dict[str, Default | None]:
    """For each field of a dataclass or an attrs class. None where it is required."""
    if not dataclasses.is_dataclass(cls):
        return {field.name: _attrs_default(field) for field in cls.__attrs_attrs__}
    known = getattr(cls, "__pydantic_fields__", {})
    return {
        field.name: model_default(known[field.name])
        if field.name in known
        else _dataclass_default(field)
        for field in dataclasses.fields(cls)
    }


def _dataclass_default(field: dataclasses.Field[Any]) -> Default | None:
    if (factory := field.default_factory) is not dataclasses.MISSING:
        return lambda instance: factory()
    if type(field.default).__name__ == "FieldInfo":
        return model_default(field.default)
    return None if field.default is dataclasses.MISSING else lambda instance: field.default


def _attrs_default(field: Any) -> Default | None:
    default = field.default
    if type(default).__name__ == "_Nothing":
        return None

    def make(instance: Any) -> Any:
        value = default
        if hasattr(default, "takes_self"):
            value = default.factory(instance) if default.takes_self else default.factory()
        return field.converter(value) if callable(field.converter) else value

    return make


def validated(
    validate: Callable[[dict[str, Any]], Any], fields: Any, values: dict[str, Any]
) -> Any:
    """What pydantic's `validate` makes of `values`, although they have been decoded already.

    It takes a `Json` or `Base64` field only as text. Writing that runs serializers, which may leave
    something out, so the field then gets the value that was given.
    """
    texts = {
        name: adapter.dump_python(item, round_trip=True, by_alias=True, warnings=False)
        for name, item in values.items()
        if name in fields and (adapter := _encoder_of(fields[name]))
    }
    value = validate(values | texts)
    for name in texts:
        object.__setattr__(value, name, values[name])
    return value


def _encoder_of(field: Any) -> Any:
    """A `TypeAdapter` for pydantic's `FieldInfo`, if validation decodes a part of the field."""
    import pydantic

    decoders: Any = (pydantic.Json, pydantic.EncodedBytes, pydantic.EncodedStr)
    parts = [field.annotation, *field.metadata]
    for part in parts:
        if part is pydantic.Json or isinstance(part, decoders):
            return pydantic.TypeAdapter(field.rebuild_annotation())
        inner = (
            part.__annotations__.values() if hasattr(part, "__required_keys__") else get_args(part)
        )
        parts += [one for one in inner if not any(one is seen for seen in parts)]
    return None


def by_alias(fields: Any, values: dict[str, Any]) -> dict[str, Any]:
    """`values` under the keys at which pydantic's validation looks for them."""
    data: dict[Any, Any] = {}
    for name, value in values.items():
        alias = getattr(fields.get(name), "validation_alias", None) or name
        alias = getattr(alias, "choices", [alias])[0]
        *outer, last = getattr(alias, "path", [alias])
        place = data
        for key in outer:
            place = place.setdefault(key, {})
        place[last] = value
    return data


def takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters
