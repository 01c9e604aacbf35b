"""Values that come back equal or are refused, although their own code is in the way."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import msgspec
import pytest
from pydantic import BaseModel, RootModel
from typing_extensions import TypedDict

from regrow import EncodingError, Rejected, StoredAs
from regrow.storage.codec import Codecs, decode_error, encode_error, pack
from tests.storage.codec.trips import migrated, round_trip, stored


class Box:
    def __init__(self, count):
        self.count = count


@dataclass
class Boxed:
    box: Annotated[Box, StoredAs(int, lambda box: box.count, Box)]

    def __post_init__(self):
        self.box.count += 1


class Tally(BaseModel):
    count: int = 0


class Counting(BaseModel, extra="allow"):
    def model_post_init(self, context):
        self.tally.count += 1


@pytest.mark.parametrize("value", [Boxed(Box(0)), Counting(tally=Tally())])
def test_a_hook_that_changes_any_stored_part_is_refused(value):
    with pytest.raises(EncodingError, match="each time that it is built"):
        stored(type(value), value)


@dataclass
class Link:
    weight: float
    next: "Link | None"

    def __post_init__(self): ...


def test_deeply_nested_records_with_hooks_and_nan_are_stored():
    link = None
    for _ in range(40):
        link = Link(float("nan"), link)
    assert repr(round_trip(Link, link)) == repr(link)


def test_a_zone_in_a_model_is_read_as_format_1_stored_it():
    class User(BaseModel):
        zone: ZoneInfo

    blob = pack({"zone": "Asia/Tokyo"})
    assert Codecs().value(User).decode(blob, "It") == User(zone="Asia/Tokyo")


def test_a_root_model_that_would_lose_its_annotation_is_refused():
    class Ids(RootModel[list[int]]): ...

    with pytest.raises(EncodingError, match="define a subclass"):
        stored(BaseModel, RootModel[list[int]]([1]))
    assert round_trip(BaseModel, Ids([1])) == Ids([1])


def test_a_model_that_allows_extra_fields_keeps_those_of_its_typed_dicts():
    class Usage(TypedDict):
        tokens: int

    class Message(BaseModel, extra="allow"):
        usage: Usage | None

    message = Message(usage={"tokens": 1, "priority": 2})
    assert round_trip(Message, message) == migrated(Message, message) == message


def test_numpys_scalars_fit_a_decimal_and_a_limited_str():
    import numpy as np

    assert round_trip(Decimal, np.int64(1)) == Decimal(1)
    assert round_trip(Annotated[str, msgspec.Meta(min_length=1)], np.str_("a")) == "a"


def test_an_error_keeps_its_attributes_beside_an_awkward_cause_or_attribute():
    class Proxying(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    class Exiting:
        def __repr__(self):
            raise SystemExit

    error = Rejected("no")
    error.code, error.other, error.__cause__ = 7, Exiting(), Proxying("why")
    back = decode_error(encode_error(error))
    assert (back.code, back.other) == (7, "<unprintable Exiting>")
    assert str(back.__cause__) == "Proxying: why"


def test_a_codec_objects_to_an_annotation_that_takes_no_useful_value():
    assert "Box, which cannot be stored" in Codecs().value(list[Box]).objection("It")
    assert "cannot be resolved" in Codecs().value("Missing").objection("It")
    assert Codecs().value(dict[str, Boxed | Any]).objection("It") is None
