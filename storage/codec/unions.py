"""Unions. A member is stored bare where its data says which it is, and else with a tag.

Bare data is what lets `int` grow into `int | None` without a migration.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from regrow.storage.codec.records import Record
from regrow.storage.codec.scalars import as_builtin
from regrow.storage.codec.shape import (
    EVERY_KIND,
    TAG,
    UNMARKED,
    Misfit,
    OverLimit,
    Room,
    Shape,
    as_misfit,
    brief,
    described,
)
from regrow.storage.codec.untyped import Untyped
from regrow.storage.codec.wire import CLASS, VALUE, JsonNumber, marked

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
    def _by_label(self) -> dict[str, Shape]:
        return {label: member for member, label in self._labels.items()}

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

    @cached_property
    def _scalars(self) -> dict[type, Shape]:
        """The members that alone write their kind of scalar, as those of `int | None` do."""
        return {
            kind: one
            for one in self._members
            if (kind := one.verbatim) and self._readers[kind] == [one]
            if self._writers_of(kind)[0] is one
        }

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if scalar := self._scalars.get(type(value)):
            return scalar.pack(value, depth, room)
        misfits = []
        left = room[0]
        writers = self._writers.get(type(value)) or self._writers_of(type(value))
        for member in writers:
            try:
                data = member.pack(value, depth, room)
            except BaseException as error:
                misfits.append(_mendable(error))
                room[0] = left
            else:
                bare = not self._tagged and (type(data) is not dict or TAG not in data)
                return data if bare else self._tag(member, data)
        # A member may take what is not of its own class: a subclass, or a numpy scalar.
        builtin = type(value if (equal := as_builtin(value)) is None else equal)
        others = [member for member in self._members if member not in writers]
        for member in sorted(others, key=lambda member: builtin not in (member.types or ())):
            try:
                return self._tag(member, member.pack(value, depth, room))
            except BaseException as error:
                misfit = _mendable(error)
                room[0] = left
                if isinstance(member, Untyped) or isinstance(value, tuple(member.types or ())):
                    misfits.append(misfit)
        raise _nearest(misfits) if misfits else self.refuse(value)

    def _tag(self, member: Shape, data: Any) -> Any:
        if member not in self._tagged:
            if type(data) is not dict or TAG not in data:
                return data
            if not self._tagged:
                named = self._named_in(data)
                own = isinstance(member, Record) and member.tag == (TAG, data[TAG])
                if named is None or (named is member and own):
                    return data
        inline = isinstance(member, Record) and TAG not in data and _VALUE not in data
        return {TAG: self._labels[member], **(data if inline else {_VALUE: data})}

    def _named_in(self, data: dict[Any, Any]) -> Shape | None:
        """The member that the "$type" in `data` names, if it is a tag and not a user's key."""
        member = self._by_label.get(data[TAG]) if type(data[TAG]) is str else None
        if member is None or self._tagged:
            return member
        # With no tags of its own, a union leaves a dict's "$type" key to the dict.
        if any(one.natural for one in self._readers[dict]):
            return None
        return None if member.verbatim and self._readers[dict] else member

    def unpack(self, data: Any, loose: bool) -> Any:
        kind = type(data)
        if kind in self._scalars:
            return data
        if kind is dict and TAG in data:
            if member := self._named_in(data):
                try:
                    return _unpack_tagged(member, data, loose)
                except Misfit:
                    if self._tagged or not self._readers[dict]:
                        raise
            elif not any(one.natural for one in self._readers[dict]) and (
                self._tagged or not self._readers[dict]
            ):
                raise Misfit(f"is tagged {brief(data[TAG])}, which is no member of {self.name}")
        if kind is JsonNumber:
            kind = float
        elif kind not in EVERY_KIND:
            readers = self._writers_of(kind)
            if readers and readers[0].types is not None:
                return self.unpack(self.pack(data, 0, [2**62]), False)
        readers = self._readers.get(kind, [])
        if loose is not UNMARKED and kind is dict and marked(data, CLASS):
            return self._unpack_named(data, loose)
        if len(readers) == 1 and not loose:
            return readers[0].unpack(data, loose)
        return self._unpack_bare(data, loose, readers)

    def _unpack_named(self, data: dict[Any, Any], loose: bool) -> Any:
        """The data says its class, so the first member that takes it is as good as any."""

        def is_meant(member: Shape) -> bool:
            name = member.name.partition("[")[0]
            return isinstance(member, Untyped) or name == data[CLASS]

        misfits = []
        members = self._members if marked(data, VALUE) else self._readers[dict]
        for member in sorted(members, key=lambda one: (not is_meant(one), dict not in one.kinds)):
            try:
                return member.unpack(data, loose)
            except BaseException as error:
                misfits.append(_mendable(error))
        if misfits:
            raise _nearest(misfits)
        raise Misfit(f"was stored as {data[CLASS]}, which does not fit {self.name}")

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
                except BaseException as error:
                    misfit = _mendable(error)
                    if group is readers:
                        misfits.append(misfit)
                    continue
                if member.natural or _has_own_tag(member, data):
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


def _mendable(error: BaseException) -> Misfit:
    """A member's failure, unless no other member could do better."""
    if isinstance(misfit := as_misfit(error), OverLimit):
        raise misfit
    return misfit


def _has_own_tag(member: Shape, data: Any) -> bool:
    tag = member.tag if isinstance(member, Record) else None
    return tag is not None and type(data) is dict and data.get(tag[0]) == tag[1]


def _unpack_tagged(member: Shape, data: dict[Any, Any], loose: bool) -> Any:
    if len(data) == 2 and _VALUE in data:
        inner = data[_VALUE]
        wrapped = type(inner) is dict and (TAG in inner or _VALUE in inner)
        # Format 1 put the tag beside a record's only field, even if that was named "$value".
        if wrapped or not (isinstance(member, Record) and member.may_hold(_VALUE)):
            return member.unpack(inner, loose)
    untagged = data.copy()
    del untagged[TAG]
    return member.unpack(untagged, loose)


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
