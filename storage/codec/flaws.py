"""Finds the annotations under which no useful value can be stored, without having a value."""

from collections.abc import Iterator
from typing import NamedTuple

from regrow.storage.codec.records import DictRecord, Record
from regrow.storage.codec.shape import Shape, Unstorable
from regrow.storage.codec.unions import Union


class Flaw(NamedTuple):
    problem: str
    path: tuple[str, ...] = ()
    unresolved: bool = False  # a name is missing, which is a mistake wherever it stands


def _search(shape: Shape, seen: set[Shape], in_record: bool) -> Flaw | None:
    """An annotation that takes some useful value has none: `Socket | None` takes None."""
    settled = shape.settled()
    if isinstance(settled, Unstorable):
        return Flaw(settled.problem, (), settled.unresolved)
    if settled in seen:
        return None
    seen.add(settled)
    if isinstance(settled, Record):
        for field in settled.fields:
            if field.required or not isinstance(settled, DictRecord):
                if flaw := _search(field.shape, seen, True):
                    return flaw._replace(path=(field.name, *flaw.path))
        return None
    parts = [*dict.fromkeys(_parts(settled))]
    flaws = [flaw for part in parts if (flaw := _search(part, seen, in_record))]
    if isinstance(settled, Union):
        optional = any(part.settled().types == frozenset({type(None)}) for part in parts)
        if len(flaws) + optional < len(parts):
            return None
        in_record = optional
    # A record's collection of what cannot be stored may always be empty.
    return next((flaw for flaw in flaws if flaw.unresolved or not in_record), None)


def _parts(shape: Shape) -> Iterator[Shape]:
    if isinstance(shape, Union):
        yield from shape._given
        return
    for held in list(vars(shape).values()):
        for part in held if isinstance(held, list | tuple) else (held,):
            if isinstance(part, Shape):
                yield part


def first_flaw(shape: Shape) -> Flaw | None:
    try:
        return _search(shape, set(), False)
    except Exception:  # a class that cannot be examined is judged by its values
        return None
