"""Values that msgspec can write by itself, with no plain data in between.

Those are scalars, and lists, dicts, optionals, Structs, dataclasses and pydantic models of them,
with no hooks. Under `Any` it writes a scalar, and reads whatever has no mark.
msgspec checks nothing as it writes, so one compiled function checks every class in the value first.
It reads all of them too but dataclasses and models, which the shapes build. No user's code runs.
"""

import itertools
from abc import ABC
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from textwrap import indent
from typing import Any, Generic, TypeAlias

import msgspec

from regrow.storage.codec.compiled.rereading import Maker, call_maker, maker
from regrow.storage.codec.compiled.source import (
    define,
    filled,
    has_plain_names,
    is_plain_name,
    place_of_fields,
)
from regrow.storage.codec.containers import Dict, Items
from regrow.storage.codec.models import UNSET_FIELDS, ModelRecord
from regrow.storage.codec.record_classes import DataclassRecord, StructRecord
from regrow.storage.codec.records import Record
from regrow.storage.codec.seal import PAYLOAD, seal, unseal
from regrow.storage.codec.shape import MAX_BYTES, SCALARS, NoneType, Shape
from regrow.storage.codec.unions import Union
from regrow.storage.codec.untyped import Untyped
from regrow.storage.codec.wire import read_unmarked, unmarked_reader

Reread: TypeAlias = Callable[[bytes], Any]

_MOST_LEVELS = 12  # Python compiles up to 20 nested loops. This also stops at a recursive type
_MOST_PARTS = 500  # a class is written out at each place where it occurs


def _data_of_model(model: Any) -> Any:
    """Of the classes that pass the checks, msgspec knows all but these."""
    fields, given = model.__dict__, model.__pydantic_fields_set__
    if given.issuperset(fields):
        return fields
    return fields | {UNSET_FIELDS: sorted(fields.keys() - given)}


_encode = msgspec.msgpack.Encoder(enc_hook=_data_of_model).encode

# `size` is less than the true size. It is there to stop a huge value before that is written.
_WRITE = """
def write({parameters}, earlier=None{defaults}):
    size = 0
    try:
        {checks}
        if size <= MAX_BYTES and len(blob := seal(encode(value), earlier)) <= MAX_BYTES:
            return blob
    except Exception:  # such as a missing field, a huge int or a lone surrogate
        pass
"""


@dataclass(frozen=True, slots=True)
class Direct:
    write: Callable[..., bytes | None] | None = None
    """Gives the sealed blob, or None for a value that is for the shapes."""

    read: Callable[[bytes], Any] | None = None
    """Gives the value, or raises for a blob that is for the shapes."""

    reread: Reread | None = None
    """As `read`, for a blob that has come straight from `write` and so needs no check."""

    frozen: bool = False
    """Whether what `write` accepts can never change, and so may be shared."""


INDIRECT = Direct()


def direct_value(shape: Shape) -> Direct:
    try:
        checks = _Checks()
        write = checks.writer("value", [*checks.of(shape, "value", 0)])
        direct = _with_readers(write, lambda types: types.of(shape), lambda: maker(shape))
        return replace(direct, frozen=_is_frozen(shape))
    except Exception:  # as well as `_Indirect`, whatever examining a class raises
        return INDIRECT


def direct_call(shapes: Mapping[str, Shape]) -> Direct:
    """For exactly these arguments. It writes `(args, kwargs)`, and reads a Struct of them."""
    if not all(map(is_plain_name, shapes)):
        return INDIRECT

    def call(types: _Types) -> type:
        fields = [(name, types.of(shape)) for name, shape in shapes.items()]
        return msgspec.defstruct("Call", fields, forbid_unknown_fields=True)

    try:
        checks, untyped_call = _Checks(), msgspec.defstruct("Call", [*shapes])
        lines = [f"value = {checks.constant(untyped_call)}(*args, **kwargs)"]
        lines += checks.of_parts({f"value.{name}": shape for name, shape in shapes.items()}, 0)
        write = checks.writer("args, kwargs", lines)
        direct = _with_readers(write, call, lambda: call_maker(untyped_call, shapes))
        return replace(direct, frozen=all(map(_is_frozen, shapes.values())))
    except Exception:
        return INDIRECT


class _Indirect(Exception):
    """msgspec might not treat this part of an annotation as its shape does."""


def _require(condition: object) -> None:
    if not condition:
        raise _Indirect


def _optional(shape: Union) -> Shape:
    """The `X` of `X | None`."""
    others = [one for one in shape._given if one.verbatim is not NoneType]
    _require(len(others) == 1 < len(shape._given))
    _require(not isinstance(others[0].settled(), Untyped | Union))  # those would take None too
    return others[0]


def _is_frozen(shape: Shape) -> bool:
    """Of a shape that has passed `_Checks`: whether they let only scalars through."""
    shape = shape.settled()
    if isinstance(shape, Union):
        return _is_frozen(_optional(shape))
    return shape.verbatim is not None or isinstance(shape, Untyped)


def _is_written_alike(record: Record) -> bool:
    cls = record.cls
    if record.runs_hooks or record.is_unusual or not has_plain_names(record):
        return False
    if isinstance(record, StructRecord):
        return not (cls.__struct_config__.array_like or cls.__struct_config__.omit_defaults)
    if isinstance(record, ModelRecord):
        return record.is_only_fields and not (is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"))
    return (
        isinstance(record, DataclassRecord)
        and all(is_dataclass(base) or base in (object, ABC, Generic) for base in cls.__mro__)
        and not (any(field.name.startswith("_") for field in record.fields))
    )


class _Checks:
    """Writes statements that return unless each part of a value is exactly of its class."""

    def __init__(self) -> None:
        self._constants: dict[str, Any] = {}
        self._numbers = itertools.count()
        self._key_bytes = 0  # of the records in the block that is being written

    def writer(self, parameters: str, lines: list[str]) -> Any:
        # A loop finds a parameter sooner than a global name, but each one costs the call a little.
        loops = any(line.lstrip().startswith("for ") for line in lines)
        names = ["type", "len", "str", "int", "float", *self._constants] if loops else []
        defaults = "".join(f", {name}={name}" for name in names)
        source = filled(_WRITE, parameters=parameters, defaults=defaults, checks=lines)
        return define(
            "write",
            source,
            {"MAX_BYTES": MAX_BYTES, "seal": seal, "encode": _encode} | self._constants,
        )

    def constant(self, value: object) -> str:
        self._constants[name := self._variable()] = value
        return name

    def _variable(self) -> str:
        _require((number := next(self._numbers)) < _MOST_PARTS)
        return f"v{number}"

    def of(self, shape: Shape, value: str, level: int) -> Iterator[str]:
        _require(level < _MOST_LEVELS)
        shape = shape.settled()
        if shape.verbatim:
            yield from self.of_parts({value: shape}, level)
        elif isinstance(shape, Untyped):
            yield f"if type({value}) is str: size += len({value})"
            yield f"elif type({value}) not in {self.constant(SCALARS - {str, bytes})}: return"
        elif isinstance(shape, Union):
            block, key_bytes = self._block(_optional(shape), value, level)
            yield f"if {value} is not None:"
            if key_bytes:
                yield f"    if (size := size + {key_bytes}) > MAX_BYTES: return"
            yield from block
        elif isinstance(shape, Items) and shape.cls in (list, tuple):
            yield f"if type({value}) is not {shape.cls.__name__}: return"
            yield from self._of_each(shape.item, value, level)
        elif isinstance(shape, Dict) and shape.cls is dict and shape.key.verbatim in (str, int):
            yield f"if type({value}) is not dict: return"
            yield from self._of_each(shape.key, value, level)
            yield from self._of_each(shape.item, f"{value}.values()", level)
        elif isinstance(shape, Record) and _is_written_alike(shape):
            yield from self._of_record(shape, value, level)
        else:
            raise _Indirect

    def of_parts(self, parts: Mapping[str, Shape], level: int) -> Iterator[str]:
        """`parts` has the shape of each expression."""
        texts = []
        for part, shape in parts.items():
            if (cls := shape.verbatim) is None:
                yield f"{(name := self._variable())} = {part}"
                yield from self.of(shape, name, level + 1)
            elif cls is str or cls is bytes:
                texts.append(name := self._variable())
                yield f"if type({name} := {part}) is not {cls.__name__}: return"
            else:
                yield f"if type({part}) is not {cls.__name__}: return"
        if texts:
            yield f"size += {' + '.join(f'len({name})' for name in texts)}"

    def _of_each(self, shape: Shape, items: str, level: int) -> Iterator[str]:
        if cls := shape.verbatim:
            yield f"if (size := size + len({items})) > MAX_BYTES: return"
            yield f"if not {self.constant({cls})}.issuperset(map(type, {items})): return"
            if cls is str or cls is bytes:
                yield f"size += sum(map(len, {items}))"
        else:
            block, key_bytes = self._block(shape, item := self._variable(), level)
            yield f"if (size := size + {key_bytes + 1} * len({items})) > MAX_BYTES: return"
            yield f"for {item} in {items}:"
            yield from block

    def _block(self, shape: Shape, value: str, level: int) -> tuple[list[str], int]:
        """The indented checks, and the bytes of the keys that any value which passes them has."""
        outer, self._key_bytes = self._key_bytes, 0
        lines = [indent(line, "    ") for line in self.of(shape, value, level + 1)]
        key_bytes, self._key_bytes = self._key_bytes, outer
        return lines, key_bytes

    def _of_record(self, record: Record, value: str, level: int) -> Iterator[str]:
        yield f"if type({value}) is not {self.constant(record.cls)}: return"
        self._key_bytes += record.key_bytes
        place = place_of_fields(record)
        if place == "slots" and not record.needs_check:
            parts = {f"{value}.{field.name}": field.shape for field in record.fields}
        else:
            _require(place == "__dict__")
            fields = self._variable()
            if isinstance(record, ModelRecord):  # which is written in the order of its `__dict__`
                names = self.constant([field.name for field in record.fields])
                yield f"if [*({fields} := {value}.__dict__)] != {names}: return"
                yield f"if {value}.__pydantic_extra__ or {value}.__pydantic_private__: return"
            else:
                _require(not record.other_slots)
                yield f"if len({fields} := {value}.__dict__) != {len(record.fields)}: return"
            parts = {f"{fields}[{field.name!r}]": field.shape for field in record.fields}
        yield from self.of_parts(parts, level)


class _Types:
    """Gives the annotation for msgspec to read by, of a shape that has passed `_Checks`."""

    is_lenient = False
    """Whether msgspec may round an int to a float, drop a field, or supply one."""

    def of(self, shape: Shape) -> Any:
        shape = shape.settled()
        if shape.verbatim:
            self.is_lenient |= shape.verbatim is float
            return shape.verbatim
        if isinstance(shape, Untyped):
            return Any
        if isinstance(shape, Union):
            return self.of(_optional(shape)) | None
        if isinstance(shape, Items):
            item = self.of(shape.item)
            return list[item] if shape.cls is list else tuple[item, ...]  # type: ignore[valid-type]
        if isinstance(shape, Dict):
            return dict[self.of(shape.key), self.of(shape.item)]  # type: ignore[misc]
        if not isinstance(shape, StructRecord) or type(shape.cls) is not type(msgspec.Struct):
            raise _Indirect
        self.is_lenient = True
        # msgspec reads the class's annotations for itself, and may resolve a name differently.
        for ours, its in zip(shape.fields, msgspec.structs.fields(shape.cls), strict=True):
            _require(self.of(ours.shape) == its.type)
            _require(its.default_factory in (msgspec.NODEFAULT, list, dict))
        return shape.cls


def _with_readers(
    write: Any, annotation: Callable[[_Types], Any], maker: Callable[[], Maker]
) -> Direct:
    """`maker` is for a value that msgspec cannot read by itself."""
    types = _Types()
    try:
        decode = unmarked_reader(annotation(types))
    except Exception:
        make = maker()
        return Direct(write, None, lambda blob: make(read_unmarked(blob[PAYLOAD])))

    def read(blob: bytes) -> Any:
        value = decode(payload := unseal(blob, ""))
        if types.is_lenient and _encode(value) != payload:
            raise _Indirect
        return value

    return Direct(write, read, lambda blob: decode(blob[PAYLOAD]))
