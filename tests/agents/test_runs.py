"""An agent in a body, through replays, crashes and deploys."""

import asyncio
import sys
import threading
from contextvars import ContextVar

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai import Agent, ModelRetry, RunContext, Tool
from pydantic_ai.capabilities import Instrumentation, ProcessHistory
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import DynamicToolset, FunctionToolset
from pydantic_ai.usage import UsageLimits

from examples.agent_service.mock_model import Answer
from regrow import DefinitionError, Flow, Retry, RunStuck, Runtime, context, step, workflow
from regrow.pydantic_ai import RegrowDurability
from tests.agents.support import asking, calls, go, result_after_replay, result_of
from tests.waiting import simulated, until
from tests.workflows.support import do

pytestmark = pytest.mark.slow
MODEL = "bot__model.request"


async def act(what: str) -> str:
    return await do(what)


async def test_a_crash_under_a_tool_repeats_no_request_and_no_finished_tool(host, provider):
    provider.script = [Answer(calls=[("act", {"what": "a"}), ("act", {"what": "b"})])]
    host.world.hold("b")
    await host.start(asking(provider.agent(tools=[act]), "hi"))
    await host.world.begun("b")

    async def one_tool_has_finished():
        return [status for _, status in await host.outline()].count("completed") == 2

    await until(one_tool_has_finished)
    await host.crash()
    host.world.release()
    assert await host.run().result() == ["B"]
    assert (host.world.starts("a"), host.world.starts("b"), len(provider.asked)) == (1, 2, 2)
    tool = "bot__function_toolset__<agent>.call_tool:act"
    assert [name for name, _ in await host.outline()] == [MODEL, tool, tool, MODEL]


async def test_an_agents_step_is_placed_at_the_users_line(host, provider):
    provider.script = [calls("act", what="a")]
    agent, lines = provider.agent(tools=[act]), []

    @workflow
    async def ask(flow: Flow) -> None:
        lines.append(sys._getframe().f_lineno + 1)
        await agent.run("hi")

    host.world.hold("a")
    await host.start(ask)
    await host.world.begun("a")
    assert f"call_tool:act at {__file__}:{lines[0]} " in await host.run().explain()


async def test_outside_a_body_the_agent_is_an_ordinary_one(provider):
    provider.script = [calls("shout", text="hi")]
    agent = provider.agent(tools=[Tool(lambda text: f"{text}!", name="shout")])
    assert (await agent.run("go")).output == "HI!"


async def test_a_model_that_is_given_by_name_works(host, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agent = Agent("openai-chat:gpt-4o", name="bot", capabilities=[RegrowDurability()])
    assert await result_after_replay(host, asking(agent, "a", "b", waits=True)) == ["A", "B"]


async def test_def_tools_run_in_a_thread_and_other_def_functions_in_the_body(host, provider):
    provider.script = [calls("where")]
    agent = provider.agent(ProcessHistory(lambda messages: messages))

    @agent.instructions
    def in_the_body() -> str:
        return f"Serve run {Flow.current().id}."

    @agent.output_validator
    def mark(output: str) -> str:
        return f"{output}."

    @agent.tool_plain
    def where() -> str:
        return f"{context().run_id} {threading.current_thread() is threading.main_thread()}"

    assert await result_after_replay(host, asking(agent, "hi", waits=True)) == ["R FALSE."]
    assert provider.asked[0][0]["content"] == "Serve run r."


async def test_model_retry_goes_to_the_model_and_is_no_failed_attempt(host, provider):
    provider.script = [calls("half", number=3), calls("half", number=4)]

    async def half(number: int) -> str:
        if number % 2:
            raise ModelRetry("Give an even number.")
        return f"is {number // 2}"

    ask = asking(provider.agent(tools=[half]), "hi", waits=True)
    assert await result_after_replay(host, ask) == ["IS 2"]
    assert "Give an even number." in provider.asked[1][-1]["content"]
    assert {(each.status, each.attempts) for each in await host.run().history()} == {
        ("completed", 1)
    }


async def test_a_tool_past_its_timeout_is_reported_to_the_model(host, provider):
    provider.script = [calls("hang")]

    async def hang() -> None:
        await asyncio.Event().wait()

    (answer,) = await result_of(host, asking(provider.agent(tools=[hang], tool_timeout=0.01), "hi"))
    assert "TIMED OUT" in answer


async def test_a_tool_has_its_own_options_over_those_of_all_tools(host, provider):
    provider.script = [calls("flaky")]

    async def flaky() -> int:
        if context().attempt < 2:
            raise OSError
        return context().attempt

    tool = Tool(flaky, metadata={"regrow": {"retry": Retry(attempts=2)}})
    agent = provider.agent(tools=[tool], durability={"tools": {"retry": Retry(attempts=1)}})
    assert await result_of(host, asking(agent, "hi")) == ["2"]


async def test_a_tool_that_is_not_durable_is_part_of_the_body_and_may_wait(host, provider):
    provider.script = [calls("publish")]

    async def publish() -> str:
        await Flow.current().wait(go)
        return await do("published")

    agent = provider.agent(tools=[Tool(publish, durable=False)])
    assert await result_after_replay(host, asking(agent, "hi")) == ["PUBLISHED"]
    assert len(provider.asked) == 2


async def test_a_dynamic_toolset_is_opened_and_closed_only_in_steps(host, provider):
    provider.script, places = [calls("act", what="a")], []

    class Connected(FunctionToolset):
        async def __aenter__(self):
            places.append(Flow.current())
            return self

        async def __aexit__(self, *exc_info):
            places.append(Flow.current())

    tools = DynamicToolset(lambda ctx: Connected([act]), per_run_step=False, id="remote")
    ask = asking(provider.agent(toolsets=[tools]), "hi", waits=True)
    assert await result_after_replay(host, ask) == ["A"]
    assert set(places) == {None}


tenant, mood = ContextVar("tenant"), ContextVar("mood")


async def test_a_tool_sees_carried_variables_and_those_that_the_body_set(host, provider):
    provider.script = [calls("look"), calls("look_in_a_thread")]

    async def look() -> str:
        return await do(f"{tenant.get()} is {mood.get()}")

    def look_in_a_thread() -> str:
        return f"{tenant.get()} is {mood.get()}"

    agent = provider.agent(tools=[look, look_in_a_thread])

    @workflow
    async def ask(flow: Flow) -> str:
        mood.set("calm")
        await flow.wait(go)
        return (await agent.run("hi")).output

    await host.open(ask, carry=[tenant])
    token = tenant.set("acme")
    await host.run().start()
    tenant.reset(token)
    await host.restart()
    await host.run().signal(go, None)
    assert await host.run().result() == "ACME IS CALM"
    assert host.world.done == ["acme is calm"]


async def test_what_a_delegate_uses_in_a_tool_is_counted_once_and_on_replay(host, provider):
    provider.script, counts = [calls("delegate")], []
    helper = provider.agent()

    async def delegate(ctx: RunContext) -> str:
        return (await helper.run("inner", usage=ctx.usage)).output

    agent = provider.agent(tools=[delegate])

    @workflow
    async def ask(flow: Flow) -> None:
        usage = (await agent.run("hi", usage_limits=UsageLimits(request_limit=3))).usage
        counts.append((usage.requests, usage.tool_calls, usage.output_tokens))
        await flow.wait(go)

    await result_after_replay(host, ask)
    assert counts == [(3, 1, 15)] * 3
    assert len(await host.outline()) == 3


async def test_the_messages_of_a_run_are_the_same_on_replay_so_a_step_can_take_them(host, provider):
    provider.script = [calls("act", what="a")]
    agent = provider.agent(tools=[act], system_prompt="Be brief.")

    @step
    async def save(messages: list[ModelMessage]) -> int:
        return len(messages)

    @workflow
    async def ask(flow: Flow) -> int:
        first = await agent.run("hi")
        second = await agent.run("again", message_history=first.all_messages())
        saved = await save(second.all_messages())
        await flow.wait(go)
        return saved

    assert await result_after_replay(host, ask) == 6


@simulated
async def test_a_conversation_goes_on_through_continue_as_new_under_simulate():
    agent = Agent(TestModel(), name="bot", capabilities=[RegrowDurability()])

    @workflow
    async def chat(flow: Flow, history: list[ModelMessage]) -> int:
        if len(history) == 6:
            return len({message.run_id for message in history})
        flow.continue_as_new((await agent.run("hi", message_history=history)).all_messages())

    async with Runtime(store=":memory:", workflows=[chat]) as runtime:
        assert await runtime.run(chat).execute([]) == 3


@pytest.mark.parametrize(
    ("prompts", "options", "own", "differs_at"),
    [
        (["b", "a"], {}, "Be brief.", "prompt"),
        (["a", "c"], {}, "Be brief.", "prompt"),
        (["a", "b"], {"instructions": "In French."}, "Be brief.", "prompt"),
        (["a", "b"], {"model_settings": {"temperature": 0}}, "Be kind.", None),
    ],
)
async def test_a_check_notices_other_prompts_but_not_the_agents_own_instructions(
    host, provider, prompts, options, own, differs_at
):
    await host.start(asking(provider.agent(instructions="Be brief."), "a", "b", waits=True))
    await host.says("'go'")
    await host.close()
    changed = asking(provider.agent(instructions=own), *prompts, waits=True, **options)
    stuck = await Runtime(store=host.store, workflows=[changed]).dry_run()
    assert [f"['{differs_at}']" in each.reason for each in stuck] == [True] * bool(differs_at)
    assert len(provider.asked) == 2


async def test_runs_side_by_side_keep_their_answers_when_they_start_in_another_order(
    host, provider
):
    agent = provider.agent()

    def asking_all(prompts):
        @workflow
        async def ask(flow: Flow) -> dict[str, str]:
            results = await asyncio.gather(*map(agent.run, prompts))
            await flow.wait(go)
            return {prompt: one.output for prompt, one in zip(prompts, results, strict=True)}

        return ask

    await host.start(asking_all("abc"))
    await host.says("'go'")
    await host.restart(asking_all("cab"))
    await host.run().signal(go, None)
    assert await host.run().result() == {"a": "A", "b": "B", "c": "C"}
    assert len(provider.asked) == 3


async def test_each_turn_of_a_conversation_stores_only_its_answer(host):
    model = TestModel(custom_output_text="x" * 2_000)
    agent = Agent(model, name="bot", capabilities=[RegrowDurability()])

    @workflow
    async def chat(flow: Flow) -> int:
        history = []
        for _ in range(20):
            history = (await agent.run("more", message_history=history)).all_messages()
        return len(history)

    assert await result_of(host, chat) == 40
    assert 20 * 2_000 < (await host.run().usage()).storage < 20 * 3_000


@pytest.mark.parametrize("for_all_agents", [False, True])
async def test_evictions_and_replays_make_no_repeated_or_failed_spans(
    host, provider, for_all_agents
):
    provider.script = [calls("act", what="a"), calls("pause"), calls("act", what="b")]
    exporter, tracing = InMemorySpanExporter(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))
    settings = InstrumentationSettings(tracer_provider=tracing)

    async def pause() -> None:
        await Flow.current().wait(go)

    own = [] if for_all_agents else [Instrumentation(settings)]
    agent = provider.agent(*own, tools=[act, Tool(pause, durable=False)])
    Agent.instrument_all(for_all_agents and settings)
    try:
        assert await result_after_replay(host, asking(agent, "hi")) == ["B"]
    finally:
        Agent.instrument_all(False)
    spans = exporter.get_finished_spans()
    tools = ["execute_tool act", "execute_tool act", "execute_tool pause"]
    assert sorted(span.name for span in spans) == [*["chat gpt-4o"] * 4, *tools, "invoke_agent bot"]
    assert all(span.status.is_ok for span in spans)


async def test_a_toolset_that_comes_with_a_run_is_refused_before_any_request(host, provider):
    ask = asking(provider.agent(), "hi", toolsets=[FunctionToolset([act], id="late")])
    with pytest.raises(RunStuck, match="UserError"):
        await result_of(host, ask)
    assert provider.asked == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": {"retries": 3}}, "Did you mean 'retry'"),
        ({"model": "openai:gpt-4o"}, "dict of a step's options"),
        ({"tools": {"isolation": "process"}}, "which the agent decides"),
        ({"stream": "tokens"}, "Give a Stream"),
    ],
)
def test_wrong_options_are_refused_at_once(options, reason):
    with pytest.raises(DefinitionError, match=reason):
        RegrowDurability(**options)
