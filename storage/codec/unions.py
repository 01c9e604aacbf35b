"""Unions. A member is stored bare where its data says which it is, and else with a tag.

Bare data is what lets `int` grow into `int | None` without a migration.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from regrow.storage.codec.records import Record
from regrow.storage.codec.shape import (
    EVERY_KIND,
    TAG,
    Misfit,
    OverLimit,
    Room,
    Shape,
    brief,
    described,
)

_VALUE = "$value"


class Union(Shape):
    """Its tables are built on first use, when the members of a recursive alias all exist."""

    def __init__(self, members: Sequence[Shape], name: str = "") -> None:
        self.name = name or " | ".join(member.name for member in members)
        self._given = members
        self._writers: dict[type, list[Shape]] = {}

    def _flatten(self, seen: set[Shape]) -> Iterator[Shape]:
        for given in self._given:
            if (member := given.settled()) not in seen:
                seen.add(member)
                yield from member._flatten(seen) if isinstance(member, Union) else [member]

    @cached_property
    def _members(self) -> list[Shape]:
        return list(self._flatten({self}))

    @cached_property
    def _labels(self) -> dict[Shape, str]:
        uses = Counter(member.name for member in self._members)
        labels: dict[Shape, str] = {}
        for member in self._members:
            label = member.name
            if uses[label] > 1 and isinstance(member, Record):
                label = f"{member.cls.__module__}.{member.cls.__qualname__}"
            while label in labels.values():
                label += "'"
            labels[member] = label
        return labels

    @cached_property
    def _tagged(self) -> set[Shape]:
        return {
            member
            for member in self._members
            for other in self._members
            if other is not member and member.kinds & other.kinds and not _distinct(member, other)
        }

    @property
    def types(self) -> frozenset[type] | None:  # type: ignore[override]
        known = [member.types for member in self._members if member.types is not None]
        return frozenset().union(*known) if len(known) == len(self._members) else None

    @property
    def kinds(self) -> frozenset[type]:  # type: ignore[override]
        kinds = [{dict} if member in self._tagged else member.kinds for member in self._members]
        return frozenset().union(*kinds)

    def _writers_of(self, cls: type) -> list[Shape]:
        members = self._members
        writers = [member for member in members if cls in (member.types or ())]
        if cls is int:
            writers += [member for member in members if member.verbatim is float]
        writers += [member for member in members if member.types is None]
        self._writers[cls] = writers
        return writers

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        misfits = []
        left = room[0]
        for member in self._writers.get(type(value)) or self._writers_of(type(value)):
            try:
                data = member.pack(value, depth, room)
            except OverLimit:
                raise
            except Misfit as misfit:
                misfits.append(misfit)
                room[0] = left
                continue
            tagged = self._tagged
            if tagged and (member in tagged or (type(data) is dict and TAG in data)):
                if isinstance(member, Record) and TAG not in data:
                    return {TAG: self._labels[member], **data}
                return {TAG: self._labels[member], _VALUE: data}
            return data
        raise _nearest(misfits) if misfits else self.refuse(value)

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is dict and TAG in data:
            member = next((one for one, tag in self._labels.items() if tag == data[TAG]), None)
            # With no tags of its own, a union leaves a dict's "$type" key to the dict.
            if member and (self._tagged or not any(one.natural for one in self._readers[dict])):
                if data.keys() == {TAG, _VALUE}:
                    return member.unpack(data[_VALUE], loose)
                return member.unpack({key: data[key] for key in data if key != TAG}, loose)
            if not any(one.natural for one in self._readers[dict]):
                raise Misfit(f"is tagged {brief(data[TAG])}, which is no member of {self.name}")
        if type(data) not in EVERY_KIND:
            readers = self._writers_of(type(data))
            if readers and readers[0].types is not None:
                return self.unpack(self.pack(data, 0, [2**62]), False)
        readers = self._readers.get(type(data), [])
        if len(readers) == 1 and not loose:
            return readers[0].unpack(data, loose)
        return self._unpack_bare(data, loose, readers)

    @cached_property
    def _readers(self) -> dict[type, list[Shape]]:
        ordered = sorted(self._members, key=lambda member: not member.natural)
        return {kind: [one for one in ordered if kind in one.kinds] for kind in EVERY_KIND}

    def _unpack_bare(self, data: Any, loose: bool, readers: list[Shape]) -> Any:
        misfits = []
        # The other members may take it too: a float takes an int, and bytes take base64.
        for group in (readers, [member for member in self._members if member not in readers]):
            fits = []
            for member in group:
                try:
                    value = member.unpack(data, loose)
                except Misfit as misfit:
                    if group is readers:
                        misfits.append(misfit)
                    continue
                if member.natural:
                    return value
                fits.append((member, value))
            if len(fits) == 1:
                return fits[0][1]
            if fits:
                labels = [self._labels[member] for member, _ in fits]
                value_key = "" if isinstance(fits[0][0], Record) else f', "{_VALUE}": ...'
                raise Misfit(
                    f"could be {' or '.join(labels)}."
                    f' Say which, as in {{"{TAG}": "{labels[0]}"{value_key}}}'
                )
        if misfits:
            raise _nearest(misfits)
        raise Misfit(f"is {described(data)}, which does not fit {self.name}")


def _distinct(member: Shape, other: Shape) -> bool:
    """Whether `member` may stay bare although `other` writes the same kind of data."""
    if isinstance(member, Record) and isinstance(other, Record):
        return bool(member.tag and other.tag and member.tag != other.tag)
    if member.natural and other.natural:  # scalars that look alike are alike
        return not member.kinds & other.kinds & {list, dict}
    return member.natural


def _nearest(misfits: list[Misfit]) -> Misfit:
    """The attempt that got furthest, which is most likely the member that was meant."""
    return max(
        misfits, key=lambda misfit: (not misfit.problem.startswith("is tagged"), len(misfit.steps))
    )
