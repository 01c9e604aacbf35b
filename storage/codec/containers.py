"""The shapes of lists, tuples, sets, deques and dicts."""

import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from regrow.storage.codec.shape import (
    ANY_KEY,
    MAX_BYTES,
    SCALARS,
    UNMARKED,
    Misfit,
    Room,
    Shape,
    brief,
    locate,
    spend,
    too_large,
)
from regrow.storage.codec.untyped import Untyped, all_verbatim, any_order, pack_each, spend_on_text
from regrow.storage.codec.wire import CLASS, VALUE, marked


def _unpack_each(shape: Shape, items: Collection[Any], loose: bool) -> list[Any]:
    if all_verbatim(shape, items):
        return list(items)
    values: list[Any] = []
    unpack = shape.unpack
    try:
        for item in items:
            values.append(unpack(item, loose))
    except BaseException as error:
        locate(error, f"[{len(values)}]")
        raise
    return values


_LOOSE_LISTS = (tuple, set, frozenset, deque)


class Items(Shape):
    """A list, tuple, set or frozenset with one type of item."""

    kinds = frozenset({list})

    def __init__(self, cls: type, item: Shape) -> None:
        self.name = f"{cls.__name__}[{item.name}{', ...' if cls is tuple else ''}]"
        self.types = frozenset({cls})
        self.natural = cls is list
        self.cls: Any = cls
        self.item = item

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) is not self.cls:
            raise self.refuse(value)
        spend(room, len(value), depth + 1)
        packed = pack_each(self.item, value, depth + 1, room)
        if self.cls is set or self.cls is frozenset:
            # The same set then gives the same bytes, so that unchanged state is not written.
            packed.sort(key=None if self.item.verbatim in (int, str, bytes) else any_order)
        return packed

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is not list and not (loose and type(data) in _LOOSE_LISTS):
            return self.otherwise(data, loose)
        values = _unpack_each(self.item, data, loose)
        try:
            return values if self.cls is list else self.cls(values)
        except TypeError as error:
            raise Misfit(f"does not fit {self.name}: {error}") from None


class Deque(Items):
    """A list, or with a bound `{"maxlen": 5, "items": [...]}`."""

    kinds = frozenset({list, dict})

    def __init__(self, item: Shape) -> None:
        super().__init__(deque, item)

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        items = super().pack(value, depth, room)
        return items if value.maxlen is None else {"maxlen": value.maxlen, "items": items}

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is deque:
            return deque(super().unpack(data, loose), data.maxlen)
        if type(data) is dict and data.keys() == {"maxlen", "items"}:
            items, bound = super().unpack(data["items"], loose), data["maxlen"]
            if type(bound) is not int or not len(items) <= bound < 2**63:
                raise Misfit(f"has {len(items)} items and a maxlen of {brief(bound)}")
            return deque(items, bound)
        return super().unpack(data, loose)


class Row(Shape):
    """A tuple with a type for each place."""

    types = frozenset({tuple})
    kinds = frozenset({list})

    def __init__(self, places: Sequence[Shape]) -> None:
        self.name = f"tuple[{', '.join(place.name for place in places) or '()'}]"
        self._places = places

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) is not tuple:
            raise self.refuse(value)
        spend(room, len(value), depth + 1)
        self._check_length(value)
        packed: list[Any] = []
        try:
            for place, item in zip(self._places, value, strict=True):
                packed.append(place.pack(item, depth + 1, room))
        except BaseException as error:
            locate(error, f"[{len(packed)}]")
            raise
        return packed

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is not list and type(data) is not tuple:
            return self.otherwise(data, loose)
        self._check_length(data)
        values: list[Any] = []
        try:
            for place, item in zip(self._places, data, strict=True):
                values.append(place.unpack(item, loose))
        except BaseException as error:
            locate(error, f"[{len(values)}]")
            raise
        return tuple(values)

    def _check_length(self, items: Sequence[Any]) -> None:
        if len(items) != len(self._places):
            raise Misfit(f"has {len(items)} items, but {self.name} has {len(self._places)}")


class Dict(Shape):
    """A dict, OrderedDict, Counter or defaultdict: a map, or pairs where its keys have parts."""

    def __init__(self, cls: type, key: Shape, item: Shape) -> None:
        self.name = f"{cls.__name__}[{key.name}, {item.name}]"
        self.types = frozenset({cls})
        self.cls: Any = cls
        self.key, self.item = key, item

    @cached_property
    def _is_map(self) -> bool:
        key = self.key.settled()
        return isinstance(key, Untyped) or key.kinds <= SCALARS

    @property
    def kinds(self) -> frozenset[type]:  # type: ignore[override]
        return frozenset({dict if self._is_map else list})

    @property
    def natural(self) -> bool:  # type: ignore[override]
        return self.cls is dict and self._is_map

    @cached_property
    def _factory(self) -> type | None:
        """What a defaultdict comes back with: the class of its values."""
        types = self.item.settled().types or ()
        return next(iter(types)) if len(types) == 1 else None

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) is not self.cls:
            raise self.refuse(value)
        if self.cls is defaultdict and value.default_factory is not self._factory:
            raise Misfit(
                f"has a default_factory that {self.name} would not bring back. Annotate the"
                " class of its values and use that as the factory, or use a plain dict"
            )
        depth += 1
        spend(room, 2 * len(value), depth)
        keys, items = self.key, self.item
        if all_verbatim(keys, value):
            if not all_verbatim(items, value.values()):
                return self._pack_items(value, depth, room)
            spend_on_text(keys, value, room)
            spend_on_text(items, value.values(), room)
            return dict(value)
        pairs = []
        for key, item in value.items():
            in_key = True
            try:
                packed_key = keys.pack(key, depth, room)
                in_key = False
                pairs.append([packed_key, items.pack(item, depth, room)])
            except BaseException as error:
                locate(error, "[a key]" if in_key else ANY_KEY)
                raise
        if not self._is_map:
            return pairs
        if any(type(key) is dict for key, _ in pairs):  # under Any, a key that names its class
            return {CLASS: "dict", VALUE: pairs}
        return self._whole(dict(pairs), pairs)

    def _pack_items(self, value: Any, depth: int, room: Room) -> dict[Any, Any]:
        """For keys that are their own data."""
        packed, pack, are_text = {}, self.item.pack, self.key.verbatim in (str, bytes)
        for key, item in value.items():
            if are_text:
                room[0] = left = room[0] - len(key)
                if left < 0:
                    raise too_large(MAX_BYTES - left).at("[a key]")
            try:
                packed[key] = pack(item, depth, room)
            except BaseException as error:
                locate(error, ANY_KEY)
                raise
        return packed

    def unpack(self, data: Any, loose: bool) -> Any:
        keys, items = self.key, self.item
        pairs: Iterable[Any]
        if loose is not UNMARKED and marked(data, VALUE):
            data = data[VALUE]
            pairs = data.items() if type(data) is dict else data
        elif loose is not UNMARKED and marked(data, CLASS):
            raise Misfit(f"was stored as {data[CLASS]}, which does not fit {self.name}")
        elif isinstance(data, dict):
            if all_verbatim(keys, data):
                return self._build(self._unpack_items(data, loose))
            pairs = data.items()
        elif type(data) is list and (loose or not self._is_map) and all(map(_is_pair, data)):
            pairs = data
        else:
            return self.otherwise(data, loose)
        values = {}
        for key, item in pairs:
            try:
                values[self._unpack_key(key, loose)] = items.unpack(item, loose)
            except BaseException as error:
                locate(error, ANY_KEY)
                raise
        return self._build(self._whole(values, data))

    def _unpack_items(self, data: dict[Any, Any], loose: bool) -> dict[Any, Any]:
        if all_verbatim(self.item, data.values()):
            return dict(data)
        values, unpack = {}, self.item.unpack
        for key, item in data.items():
            try:
                values[key] = unpack(item, loose)
            except BaseException as error:
                locate(error, ANY_KEY)
                raise
        return values

    def _unpack_key(self, key: Any, loose: bool) -> Any:
        try:
            return self.key.unpack(key, loose)
        except Misfit as misfit:
            if not loose or type(key) is not str:
                raise
            try:  # JSON has only text for keys
                return self.key.unpack(json.loads(key), loose)
            except (ValueError, Misfit):
                raise misfit from None

    def _whole(self, merged: dict[Any, Any], given: Collection[Any]) -> dict[Any, Any]:
        if len(merged) != len(given):
            raise Misfit(f"has keys that become one and the same as {self.key.name}")
        return merged

    def _build(self, values: dict[Any, Any]) -> Any:
        if self.cls is defaultdict:
            return defaultdict(self._factory, values)
        return values if self.cls is dict else self.cls(values)


def _is_pair(data: object) -> bool:
    return isinstance(data, list | tuple) and len(data) == 2
