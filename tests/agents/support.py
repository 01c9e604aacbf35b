"""The real OpenAI model class, on a mock server that answers from a script."""

import time

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from examples.agent_service.mock_model import Answer, MockModel
from regrow import Flow, Signal, workflow
from regrow.pydantic_ai import RegrowDurability

go = Signal[None]("go")


class Provider(MockModel):
    """Once its `script` has run out, it repeats the last message in capitals."""

    def __init__(self):
        super().__init__(self._respond)
        self.script, self.asked, self.times = [], [], []
        self.hung_up = 0

    def _respond(self, messages):
        self.asked.append(messages)
        self.times.append(time.time())
        return self.script.pop(0) if self.script else Answer(messages[-1]["content"].upper())

    def endless(self):
        """An answer that goes on until the client hangs up."""

        def pieces():
            try:
                for _ in range(3_000):
                    yield "la "
                    time.sleep(0.01)
            except GeneratorExit:
                self.hung_up += 1

        return Answer(pieces())

    def model(self):
        provider = OpenAIProvider(base_url=self.url, api_key="none")
        provider.client.max_retries = 0
        return OpenAIChatModel("gpt-4o", provider=provider)

    def agent(self, *capabilities, durability=None, **options):
        capabilities = [*capabilities, RegrowDurability(**durability or {})]
        return Agent(self.model(), name="bot", capabilities=capabilities, **options)


def calls(name, **arguments):
    return Answer(calls=[(name, arguments)])


def asking(agent, *prompts, waits=False, fail_on=(), **options):
    """A workflow that puts each prompt to `agent`, and then `waits` for `go`."""

    @workflow(fail_on=fail_on)
    async def ask(flow: Flow) -> list[str]:
        answers = [(await agent.run(prompt, **options)).output for prompt in prompts]
        if waits:
            await flow.wait(go)
        return answers

    return ask


async def result_of(host, ask, **options):
    return await (await host.start(ask, **options)).result()


async def result_after_replay(host, ask, **options):
    """Of a workflow that waits for `go`."""
    await host.start(ask, **options)
    await host.says("'go'")
    assert await host.runtime.dry_run() == []
    await host.restart()
    await host.run().signal(go, None)
    return await host.run().result()
