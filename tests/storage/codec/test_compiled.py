"""The compiled code against the shapes' own methods, on random annotations and spoiled values."""

import collections
import dataclasses
import enum
import inspect
import random
import re
import traceback
import tracemalloc
from contextlib import ExitStack, contextmanager
from datetime import date
from decimal import Decimal
from typing import Any, ClassVar, Generic, NamedTuple, NotRequired, TypeVar
from unittest import mock

import attrs
import msgspec
import pydantic
import pytest
from typing_extensions import TypedDict

from regrow import EncodingError
from regrow.storage.codec import MAX_BYTES, Codecs, pack, unpack

T = TypeVar("T")
UNCHANGING = (type(None), bool, int, float, str, bytes)


class Text(str): ...


class Items(list): ...


class Level(enum.IntEnum):
    LOW = 1


SCALARS = {
    int: [0, -1, 300, 2**63, 2**64, -(2**70)],
    float: [1.5, -0.0, 2.0, float("nan"), float("inf")],
    str: ["", "tea", "é" * 40, "$type", "a", "\ud800"],
    bytes: [b"", b"\xff"],
    bool: [True, False],
    None: [None],
}
OTHERS = {date: [date(2025, 1, 2)], Level: [Level.LOW], Any: [1, "a", [None], {"a": (1,)}]}
ODD_DATA = [None, True, 1, 2**53 + 1, 2**64, 1.0, float("nan"), "a", "\ud800", b"a", [], [1], {}]
ODD = [*ODD_DATA, Text("a"), Level.LOW, Items(), (), set(), Decimal(1), bytearray(1), msgspec.UNSET]
ODD += [collections.OrderedDict(), {True: 1}, {Text("a"): 1}]
HOOK_CALLS = []


def hook(self, context=None):
    HOOK_CALLS.append(type(self).__name__)
    for name in ("a", "b"):
        item = getattr(self, name, None)
        if type(item) is list:
            item.append(None)
        elif type(item) is int and item == 300:
            raise ValueError("not 300")


def record_class(rng, fields):
    """A class of a random kind. Its last field may have a default, which may not fit."""

    def maybe(chance=0.2):
        return rng.random() < chance

    name = f"Record{rng.randrange(1000)}"
    kind = rng.choice("struct struct struct data data data model model attrs tuple dict".split())
    last = list(fields)[-1:] if maybe(0.4) else []
    defaults = dict.fromkeys(last, msgspec.UNSET if kind == "struct" and maybe() else None)
    listed = [
        (key, one, defaults[key]) if key in last else (key, one) for key, one in fields.items()
    ]
    hooks = {"__post_init__": hook} if maybe() else {}
    if kind == "struct":
        flags = {flag: maybe(0.15) for flag in ("omit_defaults", "array_like", "dict", "frozen")}
        rename = "upper" if maybe() else None
        return msgspec.defstruct(name, listed, namespace=hooks, tag=maybe(), rename=rename, **flags)
    if kind == "data":
        return dataclasses.make_dataclass(
            name, listed, namespace=hooks, slots=maybe(), frozen=maybe()
        )
    if kind == "tuple":
        return NamedTuple(name, list(fields.items()))
    if kind == "dict":
        return TypedDict(name, fields | {key: NotRequired[fields[key]] for key in last})
    body = {"__annotations__": fields, "__module__": __name__, **defaults}
    if kind == "attrs":
        return attrs.define(type(name, (), body), slots=maybe(0.5))
    body["model_config"] = {"extra": "allow" if maybe() else "ignore", "defer_build": True}
    return type(name, (pydantic.BaseModel,), body | ({"model_post_init": hook} if hooks else {}))


def annotation(rng, depth):
    """An annotation, and a function that makes a value for it with a given chance of faults."""

    def spoiled(make):
        return lambda faults: rng.choice(ODD) if rng.random() < faults else make(faults)

    form = rng.choice(["scalar"] * 4 + ["list", "tuple", "dict", "optional"] + ["record"] * 3)
    if depth == 0 or form == "scalar":
        known = OTHERS if rng.random() < 0.15 else SCALARS
        cls = rng.choice(list(known))
        values = known[cls]
        return cls or type(None), spoiled(
            lambda faults: rng.choice(values if faults else values[:3])
        )
    if form == "record":
        cls, make = record(rng, depth)
        return cls, spoiled(make)
    inner, item = annotation(rng, depth - 1)
    if form == "optional":
        return inner | None, lambda faults: item(faults) if rng.random() < 0.7 else None

    def items(faults):
        return [item(faults) for _ in range(rng.randrange(4))]

    if form == "dict":
        key = rng.choice([str, int])
        return dict[key, inner], spoiled(
            lambda faults: {
                rng.choice(SCALARS[key][: 6 if faults else 4]): one for one in items(faults)
            }
        )
    if form == "tuple":
        return tuple[inner, ...], spoiled(lambda faults: tuple(items(faults)))
    return list[inner], spoiled(items)


def record(rng, depth):
    parts = {name: annotation(rng, depth - 1) for name in "abc"[: rng.randrange(4)]}
    base = record_class(rng, {name: part[0] for name, part in parts.items()})
    subclass = base if issubclass(base, dict) else type(f"Sub{base.__name__}", (base,), {})

    def make(faults):
        fields = {name: part[1](faults) for name, part in parts.items()}
        cls = subclass if rng.random() < faults else base
        if issubclass(cls, dict | tuple):
            value = cls(**fields)
        else:  # with no hook and no validation
            blank = dict.fromkeys(fields)
            value = getattr(cls, "model_construct", cls)(**blank)
            assign = object.__setattr__
            if isinstance(value, msgspec.Struct):
                assign = msgspec.structs.force_setattr
            for name, item in fields.items():
                assign(value, name, item)
        held = value if type(value) is dict else getattr(value, "__dict__", {})
        if held and rng.random() < 2 * faults:  # lose a field, or move it to the end
            item = held.pop(name := rng.choice(sorted(held)))
            held.update({name: item} if rng.random() < 0.5 else {})
        if rng.random() < 2 * faults:
            held["other"] = 1
        if isinstance(value, pydantic.BaseModel) and rng.random() < 0.3:
            value.model_fields_set.discard("a")
            if value.model_extra is not None:
                value.model_extra["more"] = 1
        return value

    return base, make


def changed(rng, data):
    """Stored data as another version of its class might have left it."""
    if rng.random() < 0.1:
        return rng.choice(ODD_DATA)
    if type(data) is list:
        return [changed(rng, item) for item in data]
    if type(data) is not dict:
        return data
    pairs = [(key, changed(rng, item)) for key, item in data.items() if rng.random() > 0.1]
    pairs += [("other", 1)] if rng.random() < 0.1 else []
    return dict(pairs[:: rng.choice([1, 1, -1])])


def described(value):
    """Differs for values that differ in anything, even where they are equal."""
    if isinstance(value, dict):
        parts = list(map(described, value.items()))
    elif isinstance(value, list | tuple):
        parts = list(map(described, value))
    elif isinstance(value, pydantic.BaseModel):
        hidden = sorted(value.model_fields_set), value.model_extra, value.__pydantic_private__
        parts = described([vars(value), hidden])
    elif type(value).__name__.startswith(("Record", "Sub")):
        parts = described([getattr(value, name, ...) for name in ("a", "b", "c", "__dict__")])
    else:
        parts = repr(value)
    return type(value).__name__, parts


def outcome(function, *args):
    HOOK_CALLS.clear()
    try:
        result = function(*args, "It")
    except (EncodingError, TypeError) as error:
        return None, (type(error), re.sub("0x[0-9a-f]+", "", str(error)), HOOK_CALLS[:])
    return result, (described(result), HOOK_CALLS[:])


@contextmanager
def nothing_compiled():
    from regrow.storage.codec.compiled.direct import INDIRECT

    with ExitStack() as stack:
        for name in ("compiler.unroll", "values.direct_value", "signature.direct_call"):
            stack.enter_context(mock.patch(f"regrow.storage.codec.{name}", lambda _: INDIRECT))
        yield


def trial(seed):
    """A function that gives what happens to some values of one annotation, alone and in calls."""
    rng = random.Random(seed)
    cls, make = record(rng, 3) if seed % 2 else annotation(rng, 3)
    values = [make(faults) for faults in (0, 0, 0, 0.03, 0.03, 0.1, 0.1, 0.3)]

    def function(first: cls, second: float = 0.0, third: str = "", *, last=None): ...

    def run():
        rng, codecs, seen = random.Random(seed), Codecs(), []
        codec, signature = codecs.value(cls), codecs.signature(function)
        for value in values:
            other = rng.choice([1.5, 1.5, *ODD[:4], msgspec.UNSET])
            call = rng.choice(
                [
                    ((value,), {}),
                    ((value, other), {}),
                    ((), {"second": other, "first": value}),
                    ((value,), {"third": "a"}),
                    ((value,), {"first": value}),
                    ((value,), {"last": other, "second": 2.0}),
                    ((value, 1.0, "a", other), {}),
                    ((), {"third": "a"}),
                ]
            )
            for coder, given in ((codec, [value]), (signature, call)):
                blob, written = outcome(coder.encode, *given)
                seen.append(written)
                if blob:
                    blobs = [pack(changed(rng, unpack(blob, "It"))) for _ in range(2)]
                    seen += [outcome(coder.decode, one)[1] for one in (blob, blob[:-1], *blobs)]
        return seen

    return run


def test_compiled_code_gives_the_bytes_values_errors_and_hook_calls_of_the_shapes():
    for seed in range(150):
        run = trial(seed)
        with nothing_compiled():
            expected = run()
        assert run() == expected, seed


def test_the_quick_reader_of_a_new_blob_gives_what_decoding_it_would():
    quick = frozen = 0
    for seed in range(300):
        rng = random.Random(seed)
        cls, make = record(rng, 2) if seed % 2 else annotation(rng, 2)

        def function(first: cls, second: float = 0.0): ...

        codec, signature = Codecs().value(cls), Codecs().signature(function)
        for value in (make(faults) for faults in (0, 0, 0.1)):
            if written := codec.encode_with_copy(value):
                blob, copy = written
                quick += 1
                assert described(copy) == described(codec.decode(blob, "It")), seed
                assert copy is not value or type(value) in UNCHANGING or value == (), seed
            direct = signature.direct(2)
            if direct.write and (blob := direct.write((value, 1.5), {})):
                decoded = described(signature.decode(blob, "It")[0])
                assert described(msgspec.structs.astuple(direct.reread(blob))) == decoded, seed
                if direct.frozen:
                    frozen += 1
                    assert type(value) in UNCHANGING and described((value, 1.5)) == decoded, seed
    assert quick > 100 and frozen > 20


class Line(pydantic.BaseModel):
    sku: str
    note: str = ""


class Order(pydantic.BaseModel):
    lines: list[Line]


def test_a_model_is_reread_with_its_own_lists_and_the_fields_that_were_left_unset():
    order = Order(lines=[Line(sku="a"), Line(sku="b", note="")])
    _, back = Codecs().value(Order).encode_with_copy(order)
    assert back == order
    assert back.lines is not order.lines
    assert [line.model_fields_set for line in back.lines] == [{"sku"}, {"sku", "note"}]


@dataclasses.dataclass
class Page:
    text: str
    marks: list[str] = dataclasses.field(default_factory=list)


class Link(msgspec.Struct):
    next: "Link | None"


def chain(length):
    link = None
    for _ in range(length):
        link = Link(link)
    return link


LARGE = "x" * 2**20
AT_THE_LIMITS = {
    "one text many times": (list[Page], lambda: [Page(LARGE)] * 100_000),
    "one list many times": (list[list[list[str]]], lambda: [[[LARGE]] * 10**5] * 10**5),
    "keys": (list[dict[str, Page]], lambda: [{LARGE: Page("")}] * 100_000),
    "bytes and not letters": (Page, lambda: Page("é" * (MAX_BYTES // 2))),
    "a byte too many": (bytes, lambda: bytes(MAX_BYTES - 8)),
    "a level too many": (Link, lambda: chain(101)),
}


@pytest.mark.parametrize("name", AT_THE_LIMITS)
def test_compiled_code_refuses_what_is_over_a_limit_as_the_shapes_do(name):
    cls, make = AT_THE_LIMITS[name]
    with nothing_compiled():
        expected = outcome(Codecs().value(cls).encode, make())
    assert expected[0] is None
    assert outcome(Codecs().value(cls).encode, make()) == expected


Wordy = msgspec.defstruct("Wordy", [("a", int)], rename=lambda name: LARGE)


@dataclasses.dataclass
class Holder:
    wordy: Wordy


@pytest.mark.parametrize(
    ("cls", "item"),
    [(Wordy | None, Wordy(1)), (Holder, Holder(Wordy(1))), (Holder | None, Holder(Wordy(1)))],
)
def test_records_whose_keys_are_over_the_limit_are_refused_before_they_are_written(cls, item):
    tracemalloc.start()
    try:
        with pytest.raises(EncodingError, match="over the limit"):
            Codecs().value(list[cls]).encode([item] * 100, "It")
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()


def test_a_record_may_have_thousands_of_fields():
    value = {f"field{at}": "a" for at in range(4_000)}
    codec = Codecs().value(TypedDict("Wide", dict.fromkeys(value, str)))
    assert codec.decode(codec.encode(value, "It"), "It") == value


def test_class_variables_and_init_variables_are_not_stored():
    @dataclasses.dataclass
    class Cup:
        grams: int
        scale: dataclasses.InitVar[int] = 2
        unit: ClassVar[str] = "g"

    assert Codecs().value(Cup).encode(Cup(1), "It") == pack({"grams": 1})


class Box(msgspec.Struct, Generic[T]):
    content: T


def test_a_generic_struct_is_read_by_its_type_argument():
    class Tea(msgspec.Struct):
        grams: int

    codec = Codecs().value(Box[Tea])
    assert codec.decode(codec.encode(Box(Tea(1)), "It"), "It") == Box(Tea(1))


def test_a_factory_runs_once_for_a_field_that_was_not_stored():
    class Ticket(msgspec.Struct):
        number: int = msgspec.field(default_factory=iter(range(9)).__next__)

    assert Codecs().value(Ticket).decode(pack({}), "It") == Ticket(0)


def test_a_key_that_is_no_python_name_is_stored_as_text():
    fields = {"class": 1, "a'] or {b}\n": 2, "ﬁ": 3}
    renamed = msgspec.defstruct("Renamed", [("a", int)], rename=lambda name: "'{x}")
    for cls, value in (TypedDict("Odd", dict.fromkeys(fields, int)), fields), (renamed, renamed(1)):
        codec = Codecs().value(cls | None)
        assert codec.decode(codec.encode(value, "It"), "It") == value
        assert Codecs().value(tuple[cls]).encode((value,), "It") == pack([value])


@pytest.mark.parametrize("count", range(5))
@pytest.mark.parametrize("keywords", ["", "b", "c", "d", "dc", "a", "e"])
def test_a_call_binds_as_it_does_with_nothing_compiled(count, keywords):
    def plain(a: int, b: int = 0, c: int = 0, *, d: int = 0): ...
    def by_place(a: int = 0, /, b: int = 0, c: int = 0): ...
    def open_ended(a: int, b: int = 0, *c: int, d: int = 0, **e: int): ...

    def run(function):
        signature = Codecs().signature(function)
        blob, written = outcome(signature.encode, range(count), dict.fromkeys(keywords, 9))
        return written, blob and outcome(signature.decode, blob)

    for function in plain, by_place, open_ended:
        with nothing_compiled():
            expected = run(function)
        assert run(function) == expected


def test_compiled_code_does_not_pass_for_the_users_own():
    modules = set()

    @dataclasses.dataclass
    class Watched:
        def __post_init__(self):
            for frame, _ in traceback.walk_stack(inspect.currentframe()):
                modules.add(frame.f_globals.get("__name__"))

    Codecs().value(Watched).encode(Watched(), "It")
    assert "regrow.storage.codec.compiled.source" in modules
    assert None not in modules


def test_an_earlier_blob_is_given_again_only_for_the_same_bytes():
    codec = Codecs().value(bytes)
    earlier = codec.encode(b"\xc4\x00", "It")  # it ends as the blob of b"" does
    assert codec.encode(b"\xc4\x00", "It", earlier) is earlier
    for other in b"", b"\xc4\x01":
        assert codec.encode(other, "It", earlier) == pack(other)
