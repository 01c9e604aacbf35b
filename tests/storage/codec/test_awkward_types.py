"""Types that their own library reads back differently, or keeps more in than their fields."""

import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any

import pydantic
import pytest
from pydantic import Base64Bytes, Base64Str, Base64UrlStr, BaseModel, Json, RootModel
from typing_extensions import TypedDict

from regrow import EncodingError, StoredAs
from regrow.storage.codec import pack
from tests.storage.codec.trips import migrated, round_trip, stored, typed


@pytest.mark.parametrize("microseconds", [5, -5, 999_999, 1_000_005])
@pytest.mark.parametrize("name", [(), ("drift",)])
def test_an_offset_from_utc_keeps_its_microseconds(microseconds, name):
    zone = timezone(timedelta(microseconds=microseconds), *name)
    for value in zone, time(1, tzinfo=zone), datetime(2025, 1, 1, tzinfo=zone, fold=1):
        assert repr(round_trip(type(value), value)) == repr(round_trip(Any, value)) == repr(value)


class Login(BaseModel):
    password: str = pydantic.Field("", exclude=True)


class Part(TypedDict):
    text: Base64Str


@pytest.mark.parametrize(
    ("annotation", "given"),
    [
        (Json[list[int]], "[1]"),
        (Json, '"1"'),
        (Json[Any], '{"a": null}'),
        (Json[Login], '{"password": "kept"}'),
        (Json[list[int]] | None, "[1]"),
        (Json[list[int]] | None, None),
        (Base64Bytes, "/w=="),
        (Base64Str, "YUdrPQ=="),  # what it decodes to is base64 too
        (dict[str, list[Base64UrlStr]], {"a": ["aGk="]}),
        (Part, {"text": "aGk="}),
    ],
)
def test_a_field_that_pydantic_decodes_is_not_decoded_again_by_a_migration(annotation, given):
    model = pydantic.create_model("Upload", body=(annotation, ...))
    for value in model(body=given), RootModel[annotation](given):
        assert migrated(type(value), value) == value


def test_a_pydantic_dataclass_with_a_decoded_field_is_migrated_and_still_validated():
    @pydantic.dataclasses.dataclass
    class Upload:
        sizes: Json[list[pydantic.PositiveInt]]

    assert migrated(Upload, Upload("[1]")) == Upload("[1]")
    with pytest.raises(EncodingError, match="greater than 0"):
        typed(Upload, '{"sizes": [0]}')


@pytest.mark.parametrize("pattern", [re.compile("a+"), re.compile("é", re.I), re.compile(b"\xff")])
def test_a_regular_expression_comes_back_with_its_flags(pattern):
    @dataclass
    class Rule:
        pattern: re.Pattern[str] | str

    assert round_trip(re.Pattern, pattern) == migrated(re.Pattern, pattern) == pattern
    assert round_trip(Rule, Rule(pattern)) == Rule(pattern)


def test_a_regular_expression_in_a_model_is_stored_as_format_1_has_it():
    class Rule(BaseModel):
        pattern: re.Pattern

    assert stored(Rule, Rule(pattern="a+")) == pack({"pattern": "a+"})


def test_a_dataclass_row_of_sqlalchemy_comes_back_and_can_be_merged():
    from sqlalchemy import create_engine
    from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, Session, mapped_column

    class Base(MappedAsDataclass, DeclarativeBase): ...

    class Invoice(Base):
        __tablename__ = "invoices"
        id: Mapped[int] = mapped_column(primary_key=True, init=False)
        total: Mapped[Decimal]
        note: Mapped[str | None] = mapped_column(default=None)

    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(row := Invoice(Decimal(2)))
        session.commit()
        back = round_trip(Invoice, row)
        assert back == migrated(Invoice, row) == row
    back.note = "paid"
    with Session(engine) as session:
        session.merge(back)
        session.commit()
        assert session.get(Invoice, 1).note == "paid"
    engine.dispose()


@pytest.mark.slow
async def test_the_result_of_an_agent_is_refused_with_a_way_out_that_works():
    from pydantic_ai import Agent, AgentRunResult

    result = await Agent("test").run("hello")
    with pytest.raises(EncodingError, match="annotate the whole class"):
        stored(AgentRunResult[str], result)
    adapter = pydantic.TypeAdapter(AgentRunResult[str])
    how = StoredAs(bytes, adapter.dump_json, adapter.validate_json)
    back = round_trip(Annotated[AgentRunResult[str], how], result)
    assert (back, back.all_messages()) == (result, result.all_messages())
