import json
import socket
import subprocess
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address
from pathlib import Path, PurePath, PurePosixPath
from typing import Annotated, Any, Generic, Literal, NewType, Protocol, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from regrow.storage.codec import MAX_BYTES, Codecs, Custom, pack, plain, readable, unpack
from regrow.storage.errors import EncodingError
from tests.storage.codec import samples as s

PARIS = ZoneInfo("Europe/Paris")
T = TypeVar("T")


def round_trip(annotation, value):
    blob = Codecs().value(annotation).encode(value, "It")
    return Codecs().value(annotation).decode(blob, "It")


def reread(value, annotation, written_as=None):
    blob = Codecs().value(written_as or type(value)).encode(value, "It")
    return Codecs().value(annotation).decode(blob, "Stock 'tea'")


KEPT = [
    (None, None),
    (int, -(2**200)),
    (dict[int, str], {2**64: "\udc80"}),
    (list[float], [float("nan"), float("-inf"), -0.0]),
    (tuple[bytes, bytearray, complex], (b"\xff", bytearray(b"a"), 1 + 2j)),
    (list[Decimal], [Decimal("1.10"), Decimal("NaN")]),
    (tuple[UUID, Fraction, IPv4Address], (UUID(int=5), Fraction(1, 3), IPv4Address(1))),
    (datetime, datetime(2025, 10, 26, 2, 30, tzinfo=PARIS, fold=1)),
    (datetime, datetime(2025, 3, 30, 2, 30, tzinfo=PARIS)),
    (list[datetime], [datetime.min, datetime.max.replace(tzinfo=UTC)]),
    (datetime, datetime(2025, 1, 1, tzinfo=timezone(timedelta(hours=1), "C[E]T"))),
    (tuple[date, time], (date.max, time(1, 2, 3, 4, tzinfo=PARIS))),
    (list[timedelta], [timedelta.max, timedelta.min, timedelta(microseconds=-1)]),
    (Path, Path("a b/c")),
    (list[PurePath], [Path("a"), PurePosixPath("a")]),
    (set[tuple[int, s.Colour]], {(1, s.Colour.RED)}),
    (tuple[s.Planet, s.Access], (s.Planet.EARTH, s.Access.READ | s.Access.WRITE)),
    (list[Literal[1, True, "red", s.Colour.RED]], [1, True, "red", s.Colour.RED]),
    (tuple[()], ()),
    (tuple, (1, "a")),
    (list[deque[int]], [deque([1, 2], 2), deque([3]), deque(maxlen=0)]),
    (dict[s.Line, list[int]], {s.Line("tea"): [1]}),
    (dict[s.Colour | None, bool], {s.Colour.BLUE: True, None: False}),
    (OrderedDict[str, int], OrderedDict(b=1, a=2)),
    (Counter[str], Counter("aab")),
    (defaultdict[str, list[int]], defaultdict(list, a=[1])),
    (list[Sequence[int]], [[1], (1,)]),
    (Mapping[str, Decimal], {"$type": Decimal(1)}),
    (list[s.Approve | s.Deny | None], [s.Deny("ann"), s.Approve("ann"), None]),
    (list[s.Cat | s.Dog], [s.Dog(), s.Cat()]),
    (list[s.Line | s.GiftLine], [s.GiftLine("a", 1, "b"), s.Line("a")]),
    (list[str | Decimal | date | float | int], ["1", Decimal(1), date.min, 1.0, 1]),
    (list[dict[str, str] | s.Approve], [{"$type": "Approve", "by": "a"}, s.Approve("a")]),
    (list[dict[str, str] | None], [{"$type": "None", "$value": "a"}]),
    (list[list[int] | list[Decimal]], [[1], [Decimal(1)], []]),
    (s.Order, s.Order([s.Line("tea")], Decimal("2.50"), deque([s.Colour.RED], 3))),
    (s.Tree[date], s.Tree(date.min, [s.Tree(date.max)])),
    (s.Prices, s.Prices(Decimal(1), [s.Tree(Decimal(2))])),
    (list[s.Patch], [s.Patch(version=1), s.Patch(version=1, new_name=None)]),
    (s.Point, s.Point(1.5, frozenset("a"))),
    (s.Scaled, s.Scaled(2)),
    (s.Span, s.Span(1, Decimal(2))),
    (s.Options, {"colour": s.Colour.RED}),
    (s.Nested, s.Nested({"a": [1, {"b": [None, True]}]})),
    (NewType("Price", Decimal), Decimal(1)),
    (Annotated[list[int], msgspec.Meta(max_length=1), []], [1]),
    (socket.socket | None, None),
    (Any, {"a": [1, 2.0, None, True]}),
]


@pytest.mark.parametrize(("annotation", "value"), KEPT, ids=range(len(KEPT)))
def test_a_value_comes_back_as_it_was_from_the_store_and_from_json(annotation, value):
    assert repr(round_trip(annotation, value)) == repr(value)
    codec = Codecs().value(annotation)
    stored = plain(codec.encode(value, "It"), "It")
    assert repr(codec.from_plain(stored, "It")) == repr(value)
    if "udc80" not in repr(value):  # JSON shows a lone surrogate escaped
        text = json.dumps(readable(codec.encode(value, "It")), allow_nan=False)
        assert repr(codec.from_plain(json.loads(text), "It")) == repr(value)


def test_the_rest_of_msgspecs_types_come_back_equal():
    value = (msgspec.msgpack.Ext(-3, b"a"), msgspec.Raw(b"1"), memoryview(b"b"), s.Cents(2))
    assert round_trip(tuple[tuple(map(type, value))], value) == value


def test_an_int_comes_back_as_the_float_that_it_is_annotated_as():
    assert repr(round_trip(list[float | None], [1])) == "[1.0]"


class Summer(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1)


def changed(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def circular():
    value = []
    value.append(value)
    return value


REFUSED = [
    (s.Order, s.Order([s.Line("a"), s.Line("b", "2")]), r"`lines\[1\].count` is a str, but .* int"),
    (list[int], type("Stack", (list,), {})(), "is a Stack.*subclass"),
    (s.Order | None, s.Order([], 1.5), "`total` is a float"),
    (dict[str, int], defaultdict(int), "defaultdict"),
    (dict[str, int], {"a": True}, r"`\[\.\.\.\]` is a bool"),
    (dict[str, int], {1: 1}, r"`\[a key\]` is an int"),
    (defaultdict[str, int], defaultdict(lambda: 5), "default_factory"),
    (list[int], (1,), "tuple"),
    (tuple[int, int], (1,), "has 1 items"),
    (float, 2**60 + 1, "cannot hold exactly"),
    (date, datetime.min, "datetime"),
    (datetime, datetime(2025, 1, 1, tzinfo=Summer()), "time zone"),
    (Literal[1], True, "bool"),
    (Literal["a"], "b", "not one of 'a'"),
    (Annotated[int, msgspec.Meta(ge=0)], -1, ">= 0"),
    (Any, {"a": [object()]}, r"`\[\.\.\.\]\[0\]` is an object, but with no annotation"),
    (object, {object(): 1}, "is an object"),
    (Any, s.Line("a"), "Line"),
    (s.Options, {"limit": 1}, "`colour` is missing"),
    (s.Options, {"colour": s.Colour.RED, "size": 1}, "'size'"),
    (s.Note, changed(s.Note("a"), extra=1), "`extra` is no field"),
    (s.Cents, changed(s.Cents(1), amount=-1), "below zero"),
    (socket.socket, object(), "annotated as socket, which cannot be stored"),
    (Any, circular(), "contains itself"),
    (str, "x" * 20_000_000, "20,000,000 bytes, over the limit of 16 MiB"),
    (str, "é" * 9_000_000, "18,000,009 bytes"),
    (list[list[str]], [["x" * 1000] * 1000] * 10**5, "16 MiB"),
    (list[s.Line], [s.Line("x" * 10**6)] * 10**5, "16 MiB"),
]


@pytest.mark.parametrize(("annotation", "value", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_value_that_would_not_come_back_is_refused_by_its_path(annotation, value, message):
    with pytest.raises(EncodingError, match=f"^The result cannot be stored: .*{message}"):
        Codecs().value(annotation).encode(value, "The result")


def test_values_right_at_the_limits_come_back():
    assert len(round_trip(bytes, bytes(MAX_BYTES - 9))) == MAX_BYTES - 9
    chain = None
    for _ in range(100):
        chain = s.Chain(chain)
    assert round_trip(s.Chain, chain) == chain
    with pytest.raises(EncodingError, match="nested over 100"):
        round_trip(s.Chain, s.Chain(chain))


def test_a_field_that_is_gone_or_newly_required_is_an_error_and_a_new_default_is_not():
    stock = msgspec.defstruct("Stock", [("count", int)])(3)
    with pytest.raises(EncodingError, match=r"Stock 'tea' .* field 'count'"):
        reread(stock, msgspec.defstruct("Stock", [("amount", int, 0)]))
    with pytest.raises(EncodingError, match="lacks the field 'shelf'"):
        reread(stock, msgspec.defstruct("Stock", [("count", int), ("shelf", str)]))
    with pytest.raises(EncodingError, match="`count` is an int"):
        reread(stock, msgspec.defstruct("Stock", [("count", str)]))
    wider = msgspec.defstruct("Stock", [("count", float | None), ("shelf", str, "top")])
    assert repr(reread(stock, wider)) == "Stock(count=3.0, shelf='top')"


def test_a_union_may_gain_and_lose_members_but_never_guesses():
    assert reread(s.Line("a"), s.Line | s.Approve) == s.Line("a")
    assert reread(s.Deny("a"), s.Deny, s.Approve | s.Deny) == s.Deny("a")
    for narrower in (s.Approve, s.Approve | None):
        with pytest.raises(EncodingError, match="tagged 'Deny'"):
            reread(s.Deny("a"), narrower, s.Approve | s.Deny)
    with pytest.raises(EncodingError, match="could be Approve or Deny"):
        reread(s.Deny("a"), s.Approve | s.Deny)


def test_a_migration_may_return_values_that_are_typed_already():
    data = {"lines": (s.Line("a"), {"sku": "b"}), "total": Decimal(1), "recent": deque(["RED"], 2)}
    order = Codecs().value(s.Order).from_plain(data, "It")
    assert order == s.Order([s.Line("a"), s.Line("b")], Decimal(1), deque([s.Colour.RED]))
    assert order.recent.maxlen == 2
    with pytest.raises(EncodingError, match=r"`lines\[0\]` has a field 'skew'"):
        Codecs().value(s.Order).from_plain({"lines": [{"sku": "a", "skew": 1}]}, "It")


def test_quoted_annotations_find_classes_that_are_local_to_a_function():
    inner, outer, function = s.local_classes()
    value = outer(inner(s.Colour.RED), outer(inner(s.Colour.BLUE)))
    assert round_trip(outer, value) == value
    signature = Codecs().signature(function)
    call = (value,), {"inner": value.inner}
    assert signature.decode(signature.encode(*call, "It"), "It") == call


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement needs Python 3.12")
def test_the_type_statement_may_be_generic_and_recursive():
    names = {}
    exec("type Deep[T] = T | list[Deep[T]] | None", names)
    value = [Decimal(1), [[None, Decimal(2)]]]
    assert round_trip(names["Deep"][Decimal], value) == value


def test_attrs_classes_are_stored():
    attrs = pytest.importorskip("attrs")

    @attrs.define
    class Basket:
        _owner: Path
        lines: list[s.Line] = attrs.Factory(list)

    basket = Basket(Path("a"), [s.Line("b")])
    assert round_trip(Basket, basket) == basket
    assert Codecs().value(Basket).from_plain({"_owner": "a"}, "It") == Basket(Path("a"))


def test_a_custom_protocol_is_stored_in_its_subscripted_forms():
    class Link(Protocol, Generic[T]):
        def follow(self) -> T: ...

    class Stored(msgspec.Struct):
        path: str

        def follow(self): ...

    def pack_link(link):
        if not link.path:
            raise EncodingError("It has no path.")
        return ("link", link.path)

    codecs = Codecs({Link: Custom(pack_link, lambda data: Stored(data[1]))})
    codec = codecs.value(list[Link[int] | str | None])
    value = [Stored("/a"), "/a", None]
    assert codec.decode(codec.encode(value, "It"), "It") == value
    with pytest.raises(EncodingError, match=r"`\[0\]` is refused: It has no path\.$"):
        codec.encode([Stored("")], "It")
    with pytest.raises(EncodingError, match="is an int"):
        codec.encode([1], "It")


def test_any_changed_byte_is_noticed():
    blob = pack({"a": 1})
    assert blob[:4] == zlib.crc32(blob[4:]).to_bytes(4, "big")
    flipped = [blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :] for at in range(len(blob))]
    for damaged in [*flipped, b"", blob[:3], blob[:-1], "text"]:
        with pytest.raises(EncodingError, match="The row is damaged"):
            unpack(damaged, "The row")
        assert "damaged" in readable(damaged)


def test_regrows_own_records_hold_any_int_and_any_text():
    line = s.Line("\udc80", 2**100)
    assert unpack(pack(line), "It", s.Line) == line
    json.dumps(readable(pack({1: b"\xff", "1": [float("nan"), 10**5000]})), allow_nan=False)


def test_a_set_gives_the_same_bytes_in_any_order():
    codec = Codecs().value(set[int | None])
    assert codec.encode({0, 8, None}, "It") == codec.encode({None, 8, 0}, "It")


def test_pydantic_is_not_imported_for_those_who_do_not_use_it():
    program = (
        "import sys; from regrow.storage.codec import Codecs; Codecs().value(range | list[int]);"
        "sys.exit('pydantic' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


LEAVES = [
    (None, st.none()),
    (bool, st.booleans()),
    (int, st.integers() | st.just(2**200)),
    (float, st.floats()),
    (str, st.sampled_from(["", "1", "red", "$type", "$value", "\udc80"])),
    (bytes, st.binary(max_size=3)),
    (Decimal, st.decimals(allow_nan=False)),
    (datetime, st.datetimes(timezones=st.sampled_from([None, UTC, PARIS]))),
    (timedelta, st.timedeltas()),
    (s.Colour, st.sampled_from(s.Colour)),
    (s.Line, st.builds(s.Line, st.just("a"), st.integers())),
    (Any, st.sampled_from([1, "1", [], {"$type": "int", "$value": 1}])),
]


def grow(parts):
    def combine(form, key, first, second):
        (a, some_a), (b, some_b) = first, second
        items = st.lists(some_a, max_size=3)
        pair = msgspec.defstruct("Pair", [("a", a), ("b", b)])
        return [
            (list[a], items),
            (deque[a], items.map(lambda values: deque(values, 3))),
            (tuple[a, b], st.tuples(some_a, some_b)),
            (frozenset[key[0]], st.frozensets(key[1], max_size=1)),
            (dict[key[0], a], st.dictionaries(key[1], some_a, max_size=2)),
            (pair, st.builds(pair, some_a, some_b)),
            (Annotated[a, ""] | Annotated[b, ""], some_a | some_b),
        ][min(form, 6)]

    return st.builds(combine, st.integers(0, 9), st.sampled_from(LEAVES[:-1]), parts, parts)


ANNOTATED = st.recursive(st.sampled_from(LEAVES), grow, max_leaves=6)


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
@given(ANNOTATED, ANNOTATED, st.data())
def test_any_value_under_any_annotation_comes_back_equal_or_is_refused(typed, other, data):
    annotation, values = typed
    value = data.draw(values)
    back = round_trip(annotation, value)
    assert repr(back) == repr(value) or back == value
    try:
        blob = Codecs().value(other[0]).encode(value, "It")
    except EncodingError:
        return
    back = Codecs().value(other[0]).decode(blob, "It")
    assert repr(back) == repr(value) or back == value
