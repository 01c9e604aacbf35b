"""Values whose annotations do not say all about them: subclasses, Any, hooks, reserved words."""

import abc
import enum
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from http import HTTPStatus
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Generic, TypedDict, TypeVar
from urllib.parse import urlsplit
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from regrow import DefinitionError, EncodingError, StoredAs
from regrow.storage.codec import Codecs, plain
from tests.storage.codec import samples as s
from tests.storage.codec.trips import migrated, round_trip, shown, stored, typed

T = TypeVar("T")


def comes_back(annotation, value):
    for back in (round_trip(annotation, value), migrated(annotation, value)):
        assert repr(back) == repr(value) and back == value


STANDARD = [
    *((1, (2, [3])), {1}, frozenset({(1, 2)}), deque([1]), deque([(1,)], 2), range(1, 9, 2)),
    *(OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), {(1, 2): 3, UUID(int=1): 4}),
    *(Decimal("19.90"), Fraction(1, 3), 1j, bytearray(b"a"), Path("a"), IPv4Address(1)),
    *(date.min, time(1), timedelta(1), UTC, datetime(2026, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))),
    *(ZoneInfo("Asia/Tokyo"), HTTPStatus.OK, urlsplit("a://b"), types.SimpleNamespace(a=(1,))),
    *((2**99, "\udc80"), {"$class": "Decimal", "$value": "1"}, ({"$class": "set", "$value": []},)),
]


@pytest.mark.parametrize("value", STANDARD, ids=range(len(STANDARD)))
def test_under_any_the_standard_librarys_values_come_back_as_themselves(value):
    comes_back(Any, value)
    comes_back(dict[str, Any] | None, {"a": [value]})
    comes_back(list[Any | int], [value])
    assert shown(Any, value)


def test_a_value_under_any_is_itself_for_a_migrate_and_text_for_a_person():
    value = {"paid": (Decimal("1.50"), date(2026, 1, 2))}
    assert plain(stored(Any, value), "It") == value
    assert shown(Any, value) == '{"paid": ["1.50", "2026-01-02"]}'
    comes_back(dict, {(1, 2): 3, "a": 4})


def test_what_was_stored_under_any_can_be_annotated_later():
    value = {date.min: (Decimal(1), None, {2})}
    assert round_trip(Any, value, dict[date, tuple[Decimal | str, None, set[int]]]) == value


@dataclass
class Reply:
    content: Any


class Page(BaseModel, Generic[T]):
    items: list[T]


class Figure(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


@dataclass
class Square(Figure):
    side: Decimal

    def area(self): ...


class Kitten(s.Cat):
    toy: s.Colour = s.Colour.RED


SUBCLASSES = [
    (s.Order, s.Order([s.GiftLine("a", 1, "b"), s.Line("c")])),
    (dict[s.Line, s.Line | s.Approve | None], {s.GiftLine("a"): s.GiftLine("b")}),
    (list[s.Dog | s.Cat], [Kitten(), s.Cat()]),
    (list[Figure | None], [Square(Decimal(1)), None]),
    (msgspec.Struct, s.Line("a")),
    (list[BaseModel], [Page[Decimal](items=[1]), Page(items=[date.min])]),
    (Page, Page[Decimal](items=[1])),
    (Reply, Reply({"lines": {s.Line("a")}, "colour": s.Colour.RED, "span": s.Span(1)})),
]


@pytest.mark.parametrize(("annotation", "value"), SUBCLASSES, ids=range(len(SUBCLASSES)))
def test_a_record_comes_back_as_its_own_class(annotation, value):
    comes_back(annotation, value)


def test_json_may_name_a_subclass_but_no_other_class():
    text = shown(s.Line, s.GiftLine("a"))
    assert typed(s.Line, text) == s.GiftLine("a")
    with pytest.raises(EncodingError, match="no such subclass of Approve"):
        typed(s.Approve, text)
    assert type(typed(Reply, f'{{"content": {text}}}').content) is dict


def test_a_subclass_is_read_once_it_is_imported_and_reading_never_imports_it(tmp_path, monkeypatch):
    (tmp_path / "gifts.py").write_text(f"from {s.__name__} import Line\nclass Rose(Line): ...")
    monkeypatch.syspath_prepend(tmp_path)
    blob = stored(s.Line, __import__("gifts").Rose("a"))
    sys.modules.pop("gifts").Rose.__qualname__ = "Gone"
    with pytest.raises(EncodingError, match=r"'Rose' of the module 'gifts'.*Import it"):
        Codecs().value(s.Line).decode(blob, "It")
    assert "gifts" not in sys.modules
    rose = __import__("gifts").Rose
    assert Codecs().value(s.Line).decode(blob, "It") == rose("a")
    del sys.modules["gifts"]


def test_a_renamed_subclass_is_found_under_its_old_name(monkeypatch):
    blob = stored(s.Line, s.GiftLine("a"))
    present = msgspec.defstruct("Present", [("note", str, "")], bases=(s.Line,), frozen=True)
    monkeypatch.setattr(s, "GiftLine", present)
    assert Codecs().value(s.Line).decode(blob, "It") == present("a")


def test_json_that_fits_two_members_is_taken_with_the_tag_that_its_error_shows():
    with pytest.raises(EncodingError, match=r'as in \{"\$type": "Approve"\}'):
        typed(s.Approve | s.Deny, '{"by": "a"}')
    assert typed(s.Approve | s.Deny, '{"$type": "Approve", "by": "a"}') == s.Approve("a")


class Open(BaseModel, extra="allow"):
    id: int = Field(0, alias="ID")
    cls: str = ""


class Logged(BaseModel):
    log: list[str] = []
    counts: dict[str, list[int]] = {"made": []}

    def model_post_init(self, context):
        self.log.append("made")
        self.counts["made"].append(1)


@dataclass
class Noted:
    log: list[str]
    seen: Counter[str] = field(default_factory=Counter)

    def __post_init__(self):
        self.log.append("made")
        self.seen["made"] += 1


class Stamped(msgspec.Struct):
    log: list[str]

    def __post_init__(self):
        self.log.append("made")


@pytest.mark.parametrize("value", [Logged(), Noted([]), Stamped([])], ids=repr)
def test_a_hook_does_not_add_to_what_was_stored(value):
    assert round_trip(type(value), value) == value


def test_a_root_model_comes_back_with_nothing_but_its_root():
    names = pydantic.RootModel[list[str]]
    assert vars(round_trip(names, names(["a"]))) == {"root": ["a"]}


def test_an_extra_field_may_be_named_like_a_field():
    comes_back(Open, value := Open(ID=1, id=2, cls="a", when=date.min))
    assert (round_trip(Open, value).id, typed(Open, shown(Open, value)).id) == (1, 1)


def test_a_field_that_a_class_has_gained_takes_its_real_default():
    @pydantic.dataclasses.dataclass
    class Query:
        text: str
        limit: int = Field(5, gt=0)
        tags: list[str] = Field(default_factory=list)

    @attrs.frozen(cache_hash=True)
    class Search:
        text: str
        tags: tuple[str, ...] = attrs.field(default="a", converter=tuple)

    assert round_trip(s.Note, s.Note("a"), Query) == Query("a", 5, [])
    assert {round_trip(s.Note, s.Note("a"), Search)} == {Search("a")}
    with pytest.raises(EncodingError, match="limit: Input should be greater than 0"):
        typed(Query, '{"text": "a", "limit": 0}')


class Cart(BaseModel):
    total: Decimal = 0
    note: str = None
    tags: list[str] = ()


class Size(enum.StrEnum):
    LARGE = "large"


def test_a_default_or_a_narrower_value_is_stored_although_nothing_has_converted_it():
    plain_cart = make_dataclass("Cart", [("note", str, None)])
    for annotation, value in [
        (Cart, Cart()),
        (plain_cart, plain_cart()),
        (Decimal | None, sum([])),
        (tuple[str, int], (Size.LARGE, HTTPStatus.OK)),
        (UUID, type("DriversUUID", (UUID,), {"__slots__": ()})(int=1)),
    ]:
        assert round_trip(annotation, value) == migrated(annotation, value) == value
    with pytest.raises(EncodingError, match="note: Input should be a valid string"):
        typed(Cart, '{"note": 1, "$unchecked": ["note"]}')
    with pytest.raises(EncodingError, match="`note` is an int"):
        round_trip(Cart, Cart().model_copy(update={"note": 1}))


@pytest.mark.parametrize("text", ["19.90", "0.1234567890123456789012345678901", "1E+400", "1.5"])
def test_a_json_number_keeps_its_digits_where_the_annotation_can_hold_them(text):
    assert str(typed(dict[str, Decimal | None], f'{{"a": {text}}}')["a"]) == text
    assert str(typed(Cart, f'{{"total": {text}}}').total) == text
    assert typed(Fraction, text) == Fraction(text)
    for annotation in (float, Any, Decimal | float):
        assert type(number := typed(annotation, text)) is float and number == float(text)


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self):
        return f"Money({self.cents})"


Cents = Annotated[Money, StoredAs(int, lambda money: money.cents, Money)]


class Bill(BaseModel, arbitrary_types_allowed=True):
    total: Cents
    tips: list[Cents | None] = []


def test_stored_as_works_wherever_an_annotation_does():
    comes_back(Bill, bill := Bill(total=Money(1), tips=[Money(2), None]))
    comes_back(dict[str, Cents | int], {"a": Money(1), "b": 1})
    comes_back(s.Tree[Cents], s.Tree(Money(1)))
    assert typed(Bill, '{"total": 1, "tips": [2, null]}') == bill
    assert Codecs().value(Bill).from_plain({"total": Money(1)}, "It").total == Money(1)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (StoredAs(int, str, Money), "dump of its StoredAs. is a str"),
        (StoredAs(int, len, Money), "raised TypeError"),
        (StoredAs(str, str, int), "raised ValueError"),
        (StoredAs(str, str, str), "comes back from the load of its StoredAs as a str"),
    ],
)
def test_a_stored_as_that_would_not_read_back_is_refused_on_writing(how, message):
    with pytest.raises(EncodingError, match=rf"`\[0\]`.*{message}"):
        stored(list[Annotated[Money, how]], [Money(1)])
    with pytest.raises(DefinitionError, match="two functions"):
        StoredAs(how.dump, how.load, None)


class Seasonal(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1)


class Stack(list):
    pass


def twins():
    def make():
        class Twin(s.Line): ...

        return Twin("a")

    return [make(), make()]


def note_with(cls, **attributes):
    vars(note := cls("a")).update(attributes)
    return note


@dataclass
class Outer:
    note: s.Note
    once: bool

    def __post_init__(self):
        if not (self.once and self.note.text.endswith("!")):
            self.note.text += "!"


class Private(BaseModel):
    _seen: int = 0


def private():
    (model := Private())._seen = 1
    return model


SECRET = pydantic.SecretStr("a")
Revealed = Annotated[type(SECRET), StoredAs(str, type(SECRET).get_secret_value, type(SECRET))]
Sized = make_dataclass("Sized", [("size", int, 0)], bases=(s.Note,))
Public = pydantic.create_model("Public", seen=(int, 0))
SMUGGLED = Cart()
object.__setattr__(SMUGGLED, "__pydantic_extra__", {"a": 1})
WAYS_OUT = [
    ("StoredAs", Money, Money(1), Cents, Money(1)),
    ("a dataclass", Money, Money(1), s.Note, s.Note("1")),
    ("StoredAs", type(SECRET), SECRET, Revealed, SECRET),
    ("convert the value", list, Stack(), list, list(Stack())),
    ("StoredAs", list, Stack(), Annotated[Stack, StoredAs(list, list, Stack)], Stack()),
    ("Annotate it with its type", Any, s.Line("a"), s.Line, s.Line("a")),
    ("int . float", float, 2**60 + 1, int | float, 2**60 + 1),
    ("plain dict", Any, defaultdict(lambda: 1), Any, {}),
    (
        "class of its values",
        defaultdict[str, int],
        defaultdict(),
        defaultdict[str, int],
        defaultdict(int),
    ),
    ("view.cast", memoryview, memoryview(b"ab").cast("H"), memoryview, memoryview(b"ab").cast("B")),
    ("ZoneInfo", time, time(tzinfo=Seasonal()), time, time(tzinfo=ZoneInfo("Asia/Tokyo"))),
    ("Flatten it", Any, reduce(lambda inner, _: [inner], range(101), []), Any, [[]] * 101),
    ("at the top level", "Missing", 1, "int", 1),
    ("Declare it", s.Note, note_with(s.Note, size=1), Sized, Sized("a", 1)),
    ("Make it a field", Private, private(), Public, Public(seen=1)),
    ('extra="allow"', Cart, SMUGGLED, Open, Open(a=1)),
    ("only where", Outer, Outer(s.Note("a"), False), Outer, Outer(s.Note("a"), True)),
    ("name of its own", list[s.Line], twins(), list[s.Line], [s.GiftLine("a")]),
]


@pytest.mark.parametrize("way", WAYS_OUT, ids=range(len(WAYS_OUT)))
def test_the_way_out_that_an_error_names_works(way):
    advice, annotation, value, better_annotation, better_value = way
    with pytest.raises(EncodingError, match=advice):
        stored(annotation, value)
    assert round_trip(better_annotation, better_value) == better_value


RESERVED = ["$type", "$value", "$unset", "$class", "$extra", "$unchecked", "maxlen", "items"]
NAMES = ["cls", "self", "root", "values", "_fields_set", "id", "ID"]
WORDS = st.sampled_from([*RESERVED, *NAMES, "None", "Open", "Approve", "Row", "tuple", "a:b"])
SAID = WORDS | st.none() | st.lists(WORDS, max_size=2) | st.dictionaries(WORDS, WORDS, max_size=2)


@st.composite
def reserved(draw, depth=2):
    """An annotation and a value, with the codec's own words as keys, names and text."""
    if depth == 0:
        return draw(
            st.sampled_from(SUBCLASSES)
            | st.tuples(st.just(Any), SAID | SAID.map(lambda said: (said,)))
        )
    inner, item = draw(reserved(draw(st.integers(0, depth - 1))))
    keys = draw(st.lists(WORDS, min_size=1, max_size=2, unique=True))
    entries, names = dict.fromkeys(keys, item), [f"f{at}" for at in range(len(keys))]
    form = draw(st.integers(0, 6))
    if form == 0:
        annotation, value = Open, Open.model_validate({})
        value.__pydantic_extra__.update({key: draw(SAID) for key in keys})
        value.model_fields_set.update(keys)
    elif form == 1:
        annotation, value = TypedDict("Row", dict.fromkeys(keys, inner)), entries
    elif form == 2:
        hook = {"__post_init__": lambda self: self.log.append(1)}
        fields = [("log", list[int]), *((name, inner) for name in names)]
        rename = dict(zip(names, keys, strict=True))
        annotation = msgspec.defstruct("Row", fields, rename=rename, namespace=hook)
        value = annotation([], *entries.values())
    elif form == 3:
        name = draw(st.sampled_from(["cls", "self", "root", "values"]))
        annotation = pydantic.create_model("Row", **{name: (Any, ...)})
        value = annotation.model_validate({name: draw(SAID)})
    else:
        cls = draw(st.sampled_from([dict, OrderedDict]))
        annotation, value = (Mapping if form == 4 else cls)[str, inner], cls(entries)
    others = draw(st.sampled_from([(), (None,), (s.Approve,), (Decimal, str), (dict[str, int],)]))
    for other in others:
        annotation = Annotated[annotation, ""] | other
    return annotation, value


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
@given(reserved())
@pytest.mark.slow
def test_the_codecs_own_words_may_be_keys_and_names(case):
    assert round_trip(*case) == case[1]
