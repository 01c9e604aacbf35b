"""Making a value again from data that `direct` has only just written, which needs no check."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from regrow.storage.codec.containers import Items
from regrow.storage.codec.models import UNSET_FIELDS, ModelRecord
from regrow.storage.codec.shape import UNMARKED, Shape

Maker: TypeAlias = Callable[[Any], Any]

_new = object.__new__
_MODEL_SLOTS = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


def maker(shape: Shape) -> Maker:
    """It takes over the data that it is given."""
    shape = shape.settled()
    if isinstance(shape, ModelRecord):
        return _model_maker(shape)
    if isinstance(shape, Items) and shape.item.verbatim is None:
        cls, make = shape.cls, maker(shape.item)
        if cls is list:  # a comprehension's calls stay in the interpreter's loop
            return lambda items: [make(item) for item in items]
        return lambda items: cls(map(make, items))
    return lambda data: shape.unpack(data, UNMARKED)


def call_maker(call: type, shapes: Mapping[str, Shape]) -> Maker:
    makers = _of_parts(shapes)

    def make_call(arguments: dict[str, Any]) -> Any:
        for name, make in makers:
            arguments[name] = make(arguments[name])
        return call(*arguments.values())

    return make_call


def _of_parts(shapes: Mapping[str, Shape]) -> list[tuple[str, Maker]]:
    """For those that are not their own data."""
    return [(name, maker(shape)) for name, shape in shapes.items() if shape.verbatim is None]


def _model_maker(record: ModelRecord) -> Maker:
    cls, takes_extras = record.cls, record.takes_extras
    names = {field.name for field in record.fields}
    makers = _of_parts({field.name: field.shape for field in record.fields})
    set_fields, set_given, set_extra, set_private = (_setter(cls, name) for name in _MODEL_SLOTS)

    def make_model(fields: dict[str, Any]) -> Any:
        for name, make in makers:
            fields[name] = make(fields[name])
        model = _new(cls)
        set_given(model, given := names.copy())
        if UNSET_FIELDS in fields:
            given.difference_update(fields.pop(UNSET_FIELDS))
        set_fields(model, fields)
        set_extra(model, {} if takes_extras else None)
        set_private(model, None)
        return model

    return make_model


def _setter(cls: type, slot: str) -> Any:
    """It takes half the time of `object.__setattr__`."""
    return next(vars(base)[slot] for base in cls.__mro__ if slot in vars(base)).__set__
