"""What a body and its steps can tell about the run that they belong to."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from regrow import Actor, Flow, Runtime, Signal, context, step, workflow
from tests.workflows.support import do

go = Signal[None]("go")


def whose() -> str | None:
    return context().run_id


@pytest.mark.parametrize(
    "isolation", ["loop", "thread", "pool", pytest.param("process", marks=pytest.mark.slow)]
)
async def test_a_step_knows_its_runs_id_wherever_it_runs(isolation):
    asked = step(whose, isolation=isolation)

    @workflow
    async def job(flow: Flow) -> str | None:
        return await asked()

    with ThreadPoolExecutor(1) as pool:
        async with Runtime(store=":memory:", workflows=[job], executors={"pool": pool}) as runtime:
            assert await runtime.run(job, "order-7").execute() == "order-7"


async def test_an_actor_has_no_run_id():
    class Plain(Actor):
        async def whose(self) -> str | None:
            return self.ctx.run_id

    async with Runtime() as runtime:
        assert await (await runtime.spawn(Plain)).ask(Plain.whose) is None


async def test_a_body_is_replaying_while_it_is_evicted_and_until_it_hears_something_new(host):
    seen = []

    @workflow
    async def job(flow: Flow) -> None:
        try:
            await do("a")
            seen.append(("after the step", flow.replaying))
            await flow.wait(go)
        finally:
            seen.append(("leaving", flow.replaying))

    await host.start(job)
    await host.reaches("waiting")
    await host.restart()
    await host.run().signal(go, None)
    await host.run().result()
    assert seen == [
        *[("after the step", False), ("leaving", True)],
        *[("after the step", True), ("leaving", False)],
    ]
