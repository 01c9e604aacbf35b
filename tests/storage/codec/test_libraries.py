"""Real values of the libraries that users bring. Each is imported by the test that needs it."""

import io
import json
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel

from regrow import EncodingError, StoredAs
from regrow.storage.codec import Codecs
from tests.storage.codec.trips import migrated, round_trip


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Meeting(BaseModel):
    name: str
    day: date


def test_numpys_scalars_come_back_as_the_numbers_that_they_equal():
    import numpy as np

    array = np.array([1, 2])
    for annotation, value, expected in [
        (float, array.mean(), 1.5),
        (float, array.sum(), 3.0),
        (float | int | None, array.sum(), 3),
        (list[int], list(array), [1, 2]),
        (bool | None, (array > 5).any(), False),
        (Literal["a"], np.array(["a"])[0], "a"),
        (dict[str, Any], {"loss": np.float32(0.5), "n": array.max()}, {"loss": 0.5, "n": 2}),
        (np.float32, np.float32(0.1), np.float32(0.1)),
    ]:
        assert repr(round_trip(annotation, value)) == repr(expected)
    for annotation, value in [(int, array.mean()), (int, np.timedelta64(1, "ns")), (Any, array)]:
        with pytest.raises(EncodingError):
            round_trip(annotation, value)


def test_an_array_is_stored_as_its_error_advises_and_calls_match_by_all_of_it():
    import numpy as np
    from numpy.typing import NDArray

    def dump(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    array = np.arange(5_000.0)
    with pytest.raises(EncodingError, match="StoredAs"):
        round_trip(np.ndarray, array)
    how = StoredAs(bytes, dump, lambda data: np.load(io.BytesIO(data)))
    for kind in (np.ndarray, NDArray[np.float64]):
        [back, none, text] = round_trip(list[Annotated[kind, how] | str | None], [array, None, "a"])
        assert (back == array).all() and (none, text) == (None, "a")

    def fit(data: Annotated[np.ndarray, how]): ...

    other = array.copy()
    other[2_500] = 0
    signature = Codecs().signature(fit)
    first, again, changed = (
        signature.fingerprint(signature.encode([each], {}, "It"))
        for each in (array, array.copy(), other)
    )
    assert first == again != changed


@pytest.mark.slow
def test_a_row_of_sqlmodel_is_stored_unless_its_session_has_left_it_expired():
    from sqlalchemy.orm.exc import DetachedInstanceError
    from sqlmodel import Field, Session, SQLModel, create_engine

    class Invoice(SQLModel, table=True):
        id: int | None = Field(None, primary_key=True)
        total: Decimal = 0

    engine = create_engine("sqlite://")
    Invoice.__table__.create(engine)
    assert round_trip(Invoice, Invoice()).total == 0
    with Session(engine) as session:
        session.add_all([live := Invoice(total=Decimal(2)), expired := Invoice()])
        session.commit()
        back = round_trip(Invoice, live)
        assert back.model_dump() == live.model_dump() == {"id": 1, "total": 2}
    with pytest.raises(EncodingError, match="`id` raised DetachedInstanceError") as raised:
        round_trip(Invoice, expired)
    assert isinstance(raised.value.__cause__, DetachedInstanceError)
    assert migrated(Invoice, live).model_dump() == back.model_dump()
    back.total = Decimal(3)
    with Session(engine) as session:
        session.merge(back)
        session.commit()
    with Session(engine) as session:
        assert round_trip(SQLModel, session.get(Invoice, 1)).total == 3
    engine.dispose()


def openai_client(*messages, **more):
    import httpx2
    import openai

    replies = iter(messages)

    def answer(request):
        choice = {"index": 0, "finish_reason": "stop", "message": next(replies)}
        usage = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
        body = {"id": "c", "object": "chat.completion", "created": 1, "model": "gpt-4o"}
        return httpx2.Response(200, json={**body, "choices": [choice], "usage": usage, **more})

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    return openai.AsyncOpenAI(api_key="none", base_url="http://model.invalid", http_client=http)


def says(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.slow
async def test_the_openai_sdks_completions_come_back_parsed_or_not():
    from openai.types.chat import ChatCompletion, ParsedChatCompletion

    text = json.dumps({"name": "launch", "day": "2026-01-02"})
    # Compatible servers add fields, and send values that the SDK's annotations do not list.
    async with openai_client(says("hi"), says(text), service_tier="on_demand", x={}) as client:
        asked = {"model": "gpt-4o", "messages": [{"role": "user", "content": "?"}]}
        plain = await client.chat.completions.create(**asked)
        parsed = await client.chat.completions.parse(**asked, response_format=Meeting)
    assert round_trip(ChatCompletion, plain) == migrated(ChatCompletion, plain) == plain
    for annotation in (ChatCompletion, ParsedChatCompletion, ParsedChatCompletion[Meeting]):
        back = round_trip(annotation, parsed)
        assert back == parsed and isinstance(back, ParsedChatCompletion)
        assert back.choices[0].message.parsed == Meeting(name="launch", day=date(2026, 1, 2))


@pytest.mark.slow
async def test_a_message_history_of_pydantic_ai_comes_back_and_can_be_continued():
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelMessage, ModelResponse
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    async with openai_client(says(None, tool_calls=[call]), says("one"), says("two")) as client:
        agent = Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)))

        @agent.tool_plain
        async def look() -> Meeting:
            return Meeting(name="launch", day=date(2026, 1, 2))

        history = (await agent.run("when?")).all_messages()
        assert round_trip(ModelResponse, history[-1]) == history[-1]
        assert (back := round_trip(list[ModelMessage], history)) == history
        assert (await agent.run("and?", message_history=back)).output == "two"


@pytest.mark.slow
def test_the_messages_of_langchain_come_back_as_their_own_classes():
    from langchain_core import messages as m

    history = [
        m.SystemMessage("be brief"),
        m.HumanMessage([{"type": "text", "text": "when?"}], id="1", colour="red"),
        m.AIMessage(
            "",
            tool_calls=[{"name": "look", "args": {"day": date.min}, "id": "1"}],
            usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3},
            additional_kwargs={"parsed": Meeting(name="launch", day=date.min)},
        ),
        m.ToolMessage("done", tool_call_id="1", artifact=(1, 2)),
        m.AIMessageChunk("a") + m.AIMessageChunk("b"),
    ]
    for annotation in (list[m.BaseMessage], list[m.AnyMessage]):
        for back in (round_trip(annotation, history), migrated(annotation, history)):
            assert back == history and list(map(type, back)) == list(map(type, history))
    assert round_trip(str, history[0].text) == "be brief"
