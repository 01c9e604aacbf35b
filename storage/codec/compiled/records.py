"""A record's `pack` and `unpack`, written out field by field and compiled, as dataclasses are.

A loop over a record's fields costs several times as much as the checks that it makes. So the usual
value, which has every field and the exact class in each scalar one, gets straight code:

    def pack(value, depth, room):
        if type(value) is cls and depth < MAX_DEPTH:
            try:
                v0 = value.sku
                v1 = value.count
            except (AttributeError, KeyError):
                pass
            else:
                if type(v0) is str and type(v1) is int:
                    data = {'sku': v0, 'count': v1}
                    room[0] = left = room[0] - 12 - len(v0)
                    if left < 0:
                        spend(room, 0)
                    return data
        return general(record, value, depth, room)

Any other value goes to the record's own method, which has the rules and the errors. That is decided
before anything is packed and before any code of the user's runs, so nothing happens twice.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from regrow.storage.codec.building import run_hook
from regrow.storage.codec.compiled.source import define, filled, has_plain_names, place_of_fields
from regrow.storage.codec.models import UNSET_FIELDS, ModelRecord
from regrow.storage.codec.record_classes import DataclassRecord, StructRecord
from regrow.storage.codec.records import Record
from regrow.storage.codec.shape import MAX_DEPTH, Misfit, Room, locate, spend
from regrow.storage.codec.wire import CLASS

_MOST_FIELDS = 500  # Python's compiler recurses for each term of a sum

_PACK = """
def pack(value, depth, room):
    if type(value) is cls and depth < MAX_DEPTH:
        try:
            {reads}
        except (AttributeError, KeyError):
            pass
        else:
            if {usual}:
                {fills}
                room[0] = left = room[0] - {size}
                if left < 0:
                    spend(room, 0)
                if {needs_check}:
                    record.check(value, data, depth + 1, room)
                return data
    return general(record, value, depth, room)
"""
_PACK_FIELD = """\
try:
    data[{key!r}] = shape{at}.pack(v{at}, depth + 1, room)
except BaseException as error:
    if not record.pack_unchecked(error, value, {name!r}, {key!r}, data, depth + 1, room):
        locate(error, {step!r})
        raise"""

_UNPACK = """
def unpack(data, loose):
    if not loose and type(data) is dict and {complete}:
        try:
            {reads}
        except KeyError:
            pass
        else:
            if {usual}:
                {fills}
                try:
                    {build}
                except (Misfit, RecursionError):
                    raise
                except Exception as error:
                    raise record.refused_by_class(error) from error
                return value
    return general(record, data, loose)
"""
_UNPACK_FIELD = """\
try:
    v{at} = shape{at}.unpack(v{at}, loose)
except BaseException as error:
    locate(error, {step!r})
    raise"""


def unroll(record: Record) -> None:
    """Give `record` its own two methods, each at the first value that needs its fields."""
    kind = type(record)

    @functools.cache
    def install(name: str, source: Callable[[Record], str | None]) -> Any:
        general = getattr(kind, name)
        method = types.MethodType(general, record)
        fits = len(record.fields) <= _MOST_FIELDS and has_plain_names(record)
        if fits and (text := source(record)):
            method = define(name, text, _namespace(record) | {"general": general})
        setattr(record, name, method)
        return method

    def pack(value: Any, depth: int, room: Room) -> Any:
        if type(value) is not record.class_of_values:
            return kind.pack(record, value, depth, room)
        return install("pack", _pack_source)(value, depth, room)

    def unpack(data: Any, loose: bool) -> Any:
        if loose or type(data) is not dict or CLASS.text in data:
            return kind.unpack(record, data, loose)
        return install("unpack", _unpack_source)(data, loose)

    vars(record).update(pack=pack, unpack=unpack)


def _namespace(record: Record) -> dict[str, Any]:
    return {
        **{each.__name__: each for each in (Misfit, locate, run_hook, spend, _widened)},
        **{f"shape{at}": field.shape for at, field in enumerate(record.fields)},
        "MAX_DEPTH": MAX_DEPTH,
        "UNSET": msgspec.UNSET,
        "new": object.__new__,
        "assign": object.__setattr__,
        "force": msgspec.structs.force_setattr,
        "record": record,
        "cls": record.class_of_values,
        "names": {field.name for field in record.fields},
        "tag": record.tag and record.tag[1],
    }


def _widened(item: object) -> object:
    """An int under `float`, if it is so small that the float is surely equal."""
    return float(item) if type(item) is int and abs(item) <= 2**53 else item


def _pack_source(record: Record) -> str | None:
    place = place_of_fields(record)
    # Where keys are often left out, the attempt would only add to the cost.
    if place is None or (place == "items" and not all(one.required for one in record.fields)):
        return None
    reads = {"slots": [], "items": ["fields = value"], "__dict__": ["fields = value.__dict__"]}[
        place
    ]
    usual, fills, size = [], list[str](), [str(record.key_bytes)]
    leading = [f"{record.tag[0]!r}: tag"] if record.tag else []
    for at, (name, key, verbatim, _) in enumerate(record.plan):
        reads.append(f"v{at} = value.{name}" if place == "slots" else f"v{at} = fields[{name!r}]")
        if verbatim is None:
            fills.append(_PACK_FIELD.format(at=at, name=name, key=key, step=f".{name}"))
            if record.defaults_to_unset(name):
                usual.append(f"v{at} is not UNSET")
            continue
        if fills:
            fills.append(f"data[{key!r}] = v{at}")
        else:
            leading.append(f"{key!r}: v{at}")
        if verbatim is float:
            usual.append(f"(type(v{at}) is float or type(v{at} := _widened(v{at})) is float)")
        else:
            usual.append(f"type(v{at}) is {verbatim.__name__}")
        if verbatim is str or verbatim is bytes:
            size.append(f"len(v{at})")
    return filled(
        _PACK,
        reads=reads,
        usual=" and ".join(usual) or "True",
        fills=[f"data = {{{', '.join(leading)}}}", *fills],
        size=" - ".join(size),
        needs_check=_needs_check(record, place),
    )


def _needs_check(record: Record, place: str) -> str:
    """A condition that is false only where `record.check` would do nothing."""
    if record.runs_hooks or record.is_unusual or place == "slots":
        return str(record.needs_check)
    if isinstance(record, ModelRecord):
        return (
            "not names <= value.__pydantic_fields_set__"
            " or value.__pydantic_extra__ or value.__pydantic_private__"
        )
    return "True" if record.other_slots else f"len(fields) != {len(record.fields)}"


def _unpack_source(record: Record) -> str:
    reads, usual, fills = [], [], []
    for at, (_, key, verbatim, _) in enumerate(record.plan):
        reads.append(f"v{at} = data[{key!r}]")
        if verbatim is None:
            fills.append(_UNPACK_FIELD.format(at=at, step=f".{key}"))
        else:
            usual.append(f"type(v{at}) is {verbatim.__name__}")
    count, build = len(reads), list(_build(record))
    complete = f"len(data) == {count}"
    if record.tag:
        complete = f"len(data) == {count + 1} and data.get({record.tag[0]!r}) == tag"
    elif isinstance(record, ModelRecord):
        complete = f"len(data) == {count} + (type(unset := data.get({UNSET_FIELDS!r})) is list)"
        build += ["if unset:", "    value.model_fields_set.difference_update(map(str, unset))"]
    return filled(
        _UNPACK,
        complete=complete,
        reads=reads,
        usual=" and ".join(usual) or "True",
        fills=fills,
        build=build,
    )


def _build(record: Record) -> Iterator[str]:
    """What `record.build` does when it has every field."""
    fields = {field.name: f"v{at}" for at, field in enumerate(record.fields)}
    values = f"{{{', '.join(f'{name!r}: {item}' for name, item in fields.items())}}}"
    parts = ", ".join(fields[name] for name, _, verbatim, _ in record.plan if verbatim is None)
    if isinstance(record, StructRecord):
        call = f"cls({', '.join(f'{name}={item}' for name, item in fields.items())})"
        if record.runs_hooks:
            yield f"value = run_hook(lambda _: {call}, None, [{parts}])"
            yield from (f"force(value, {name!r}, {item})" for name, item in fields.items())
        else:
            yield f"value = {call}"
    elif isinstance(record, DataclassRecord) and record.starts_empty:
        direct = record.cls.__setattr__ is object.__setattr__
        assignments = [
            f"value.{name} = {item}" if direct else f"assign(value, {name!r}, {item})"
            for name, item in fields.items()
        ]
        yield from ["value = new(cls)", *assignments]
        if record.runs_hooks:
            yield from [f"run_hook(record.hook, value, [{parts}])", *assignments]
    elif isinstance(record, ModelRecord) and record.is_only_fields:
        yield "value = new(cls)"
        yield f"assign(value, '__dict__', {values})"
        yield "assign(value, '__pydantic_fields_set__', names.copy())"
        yield f"assign(value, '__pydantic_extra__', {'{}' if record.takes_extras else None})"
        yield "assign(value, '__pydantic_private__', None)"
    else:
        yield f"value = record.build({values}, False)"
