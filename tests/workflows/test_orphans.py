"""Child runs that outlive the call that started them."""

import pytest

from regrow import Flow, RunStuck, Signal, workflow
from tests.workflows.support import do

go = Signal[str]("go")


async def test_a_child_of_an_earlier_generation_does_not_end_a_call_of_the_next(host):
    calls_child = True

    @workflow
    async def child(flow: Flow) -> None:
        await do("slow")

    @workflow
    async def job(flow: Flow, continued: bool = False) -> str:
        if continued:
            return await flow.wait(go)
        if calls_child:
            await child()
        flow.continue_as_new(True)

    host.world.hold("slow")
    run = await host.start(job, also=[child])
    await host.world.begun("slow")
    [orphan] = await host.runtime.runs(workflow=child)
    await run.pause()
    calls_child = False
    await run.resume()
    with pytest.raises(RunStuck):
        await run.result()
    await run.retry(accept_changes=True)
    await host.reaches("waiting")
    host.world.release()
    await host.run(orphan.id, child).result()
    assert await run.history() == []
    await run.signal(go, "done")
    assert await run.result() == "done"
