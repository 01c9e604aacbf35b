from datetime import UTC, datetime
from decimal import Decimal
from typing import Generic, TypeVar

import pytest
from pydantic import (
    AwareDatetime,
    BaseModel,
    Field,
    HttpUrl,
    RootModel,
    SecretStr,
    field_validator,
)

from regrow.storage.codec import Codecs
from regrow.storage.errors import EncodingError
from tests.storage.codec.samples import Colour

T = TypeVar("T")


class Item(BaseModel):
    price: Decimal = Field(alias="unitPrice", gt=0)
    link: HttpUrl | None = None
    seen: AwareDatetime | None = None
    hidden: int = Field(0, exclude=True)
    parts: list["Item"] = []
    token: SecretStr | None = None
    _visits: int = 0

    @field_validator("price")
    @classmethod
    def add_tax(cls, price):
        return price * 2


class Page(BaseModel, Generic[T], extra="allow", use_enum_values=True):
    items: list[T]
    colour: Colour = Colour.RED


def item(**fields):
    return Item(unitPrice=1, **fields)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Item, item(link="https://example.com", hidden=3, parts=[item()])),
        (Item, item(seen="2025-01-01T00:00:00+02:00")),
        (Page[Item], Page[Item](items=[item()], colour=Colour.BLUE, more={"a": 1})),
        (Page[int], Page(items=[1])),
        (Item | Page[datetime], Page[datetime](items=[datetime.min.replace(tzinfo=UTC)])),
        (RootModel[set[int]], RootModel[set[int]]({1})),
    ],
)
def test_a_model_comes_back_equal_without_being_validated_twice(annotation, value):
    codec = Codecs().value(annotation)
    back = codec.decode(codec.encode(value, "It"), "It")
    assert back == value and back.model_fields_set == value.model_fields_set


@pytest.mark.parametrize(
    ("name", "value"), [("hidden", "3"), ("_visits", 1), ("token", SecretStr("a")), ("link", "a")]
)
def test_what_a_model_would_lose_is_refused(name, value):
    model = item()
    setattr(model, name, value)
    with pytest.raises(EncodingError, match=f"`{name}`"):
        Codecs().value(Item).encode(model, "It")


def test_plain_data_is_validated_by_the_model():
    codec = Codecs().value(Item)
    assert codec.from_plain({"unitPrice": 1}, "It") == item()
    with pytest.raises(EncodingError, match="greater than 0"):
        codec.from_plain({"price": -1}, "It")
    with pytest.raises(EncodingError, match="field 'cost'"):
        codec.from_plain({"price": 1, "cost": 1}, "It")
