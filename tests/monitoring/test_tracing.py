import asyncio
from contextlib import suppress

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from opentelemetry.trace import StatusCode

from regrow import (
    ActorCrashed,
    Flow,
    Rejected,
    RunFailed,
    Runtime,
    Tracing,
    context,
    step,
    workflow,
)
from regrow.testing import Process
from tests.monitoring.support import Tally, Worker, attempt, buggy, gated, go, job, simulated


class Traces:
    def __init__(self, **options):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("host").start_as_current_span

    def runtime(self, *workflows, store="app.db"):
        return Runtime(
            store=store,
            workflows=workflows,
            entities=[Tally],
            resources={Traces: self},
            tracing=Tracing(self.provider),
        )

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def paths(self):
        """Each span's name, after those of its ancestors."""
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}

        def path(span):
            if span.parent is None:
                return span.name
            parent = spans[span.parent.span_id]
            assert parent.context.trace_id == span.context.trace_id
            return f"{path(parent)} > {span.name}"

        return sorted(map(path, spans.values()))


@pytest.fixture
def traces():
    return Traces()


@simulated
async def test_a_request_is_joined_to_its_run_and_steps_across_a_crash(traces):
    async def service():
        async with traces.runtime(gated) as runtime:
            run = runtime.run(gated, "r")
            if not process.crashes:
                with traces.span("request"):
                    await run.start()
                await asyncio.sleep(10)
                await process.crash()
            with traces.span("approval"):
                await run.signal(go, True)
            await run.result()

    process = Process(service)
    await process
    assert traces.paths() == [
        "approval",
        "request",
        "request > start gated",
        "request > start gated > run gated",
        "request > start gated > step attempt",
        "request > start gated > step attempt",
    ]
    [whole] = traces.named("run gated")
    assert (whole.end_time - whole.start_time) / 1e9 == pytest.approx(12, abs=0.5)
    assert dict(whole.attributes) == {
        "regrow.run": "r",
        "regrow.workflow": "gated",
        "regrow.outcome": "completed",
    }


@simulated
async def test_a_run_that_a_client_left_in_the_inbox_joins_the_client_s_trace(traces):
    async with Runtime(store="app.db", tracing=Tracing(traces.provider)) as client:
        with traces.span("request"):
            await client.run(job, "r").start()
    async with traces.runtime(job) as runtime:
        await runtime.run(job, "r").result()
    assert "request > start job > step attempt" in traces.paths()


@step
def query() -> None:
    with context().resource(Traces).span("select"):
        pass


@workflow
async def parent(flow: Flow) -> None:
    await flow.entity(Tally, "a").ask(Tally.add)
    await query()
    await job()


async def test_children_messages_and_a_thread_s_own_spans_hang_from_the_run(traces):
    async with traces.runtime(parent, job, store=":memory:") as runtime:
        await runtime.run(parent).execute()
    assert [path.removeprefix("start parent") for path in traces.paths()] == [
        "",
        " > Tally.add",
        " > run parent",
        " > start job",
        " > start job > run job",
        " > start job > step attempt",
        " > step query",
        " > step query > select",
    ]


@workflow(concurrency=1)
async def single(flow: Flow) -> None:
    await attempt(5)


@simulated
async def test_runs_that_wait_for_a_place_keep_their_own_requests(traces):
    async with traces.runtime(single) as runtime:
        for id in "ab":
            with traces.span(id):
                await runtime.run(single, id).start()
        await runtime.run(single, "b").result()
    steps = [path for path in traces.paths() if "step" in path]
    assert steps == [f"{id} > start single > step attempt" for id in "ab"]


@simulated
async def test_each_attempt_is_a_span_and_failures_carry_their_error(traces):
    async with traces.runtime(job) as runtime:
        with pytest.raises(RunFailed):
            await runtime.run(job).execute(0, 3)
    attempts = traces.named("step attempt")
    assert [span.attributes["regrow.attempt"] for span in attempts] == [1, 2, 3]
    assert len({span.attributes["regrow.key"] for span in attempts}) == 1
    assert {span.status.description for span in attempts} == {"ValueError: broken"}
    assert attempts[0].events[0].attributes["exception.type"] == "ValueError"
    assert traces.named("run job")[0].status.status_code is StatusCode.ERROR


@simulated
async def test_a_stuck_run_is_an_error_and_a_refusal_is_not(traces):
    async with traces.runtime(buggy, gated) as runtime:
        await runtime.run(buggy).start()
        run = await runtime.run(gated).start()
        await run.signal(go, False)
        with pytest.raises(Rejected):
            await run.result()
    [stuck], [refused] = traces.named("stuck buggy"), traces.named("run gated")
    assert "KeyError" in stuck.status.description
    assert refused.status.is_unset and refused.attributes["regrow.outcome"] == "rejected"


@simulated
async def test_messages_join_their_sender_s_trace_and_begin_none(traces):
    with traces.span("start-up"):
        runtime = await traces.runtime().__aenter__()
        worker = await runtime.spawn(Worker)
    with traces.span("request"):
        await runtime.entity(Tally, "a").send(Tally.add)
        await worker.ask(Worker.work)
        with suppress(ActorCrashed):
            await worker.ask(Worker.fail)
    await worker.ask(Worker.work)
    await runtime.entity(Tally, "a").ask(Tally.add)
    await runtime.__aexit__(None, None, None)
    joined = [f"request > {name}" for name in ("Tally.add", "Worker.fail", "Worker.work")]
    assert traces.paths() == ["request", *joined, "start-up"]
    assert traces.named("Tally.add")[0].attributes["regrow.actor"] == "/Tally/a"


@simulated
async def test_a_request_that_was_not_sampled_leaves_no_span_after_a_restart(traces):
    unsampled = Traces(sampler=ParentBased(ALWAYS_OFF))
    async with traces.runtime(gated) as runtime:
        with unsampled.span("request"):
            await runtime.run(gated, "r").start()
    async with traces.runtime(gated) as runtime:
        await runtime.run(gated, "r").signal(go, True)
        await runtime.run(gated, "r").result()
    assert traces.paths() == []


@simulated
async def test_with_no_sdk_installed_work_goes_on_unrecorded():
    tracing = Tracing(trace.NoOpTracerProvider())
    async with Runtime(store=":memory:", workflows=[job], tracing=tracing) as runtime:
        run = runtime.run(job)
        await run.execute()
        assert await run.status() == "completed"


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
@simulated
async def test_a_span_processor_that_raises_fails_no_work(traces, hook, caplog):
    def fail(*args, **kwargs):
        raise OSError("the collector is down")

    traces.provider.add_span_processor(type("Broken", (SpanProcessor,), {hook: fail})())
    async with traces.runtime(job) as runtime:
        run = runtime.run(job)
        await run.execute()
        assert [record.attempts for record in await run.history()] == [1]
    assert "the collector is down" in caplog.text
