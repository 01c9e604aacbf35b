import asyncio
import logging
import sys
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from uuid import UUID

import msgspec
import pytest

from regrow import (
    Actor,
    ActorCrashed,
    DefinitionError,
    DurableActor,
    EncodingError,
    Flow,
    Graph,
    Mailbox,
    Pool,
    Runtime,
    step,
    workflow,
)
from regrow.runtime.isolation.carried import _homes
from regrow.testing import Process
from tests.embedding.steps import in_process, in_thread, request_id
from tests.monitoring.support import go, job, simulated
from tests.storage.codec.samples import Note

private = ContextVar("private", default=None)


@contextmanager
def during(value, variable=request_id):
    token = variable.set(value)
    yield
    variable.reset(token)


class Witness(Actor):
    def __init__(self):
        self.seen = []

    async def note(self, seconds: float = 0) -> None:
        if seconds:
            await asyncio.sleep(seconds)
        self.seen.append(request_id.get())

    async def recall(self) -> list[str | None]:
        return self.seen

    async def both(self):
        return request_id.get(), private.get()

    async def overwrite(self):
        request_id.set("the handler's own")
        private.set("kept")

    async def later(self):
        self.ctx.task(lambda: self.note(1))
        self.ctx.after(2, Witness.note)

    async def fail(self):
        raise ValueError("broken")


class Seen(msgspec.Struct):
    ids: list[str | None] = []


class Diary(DurableActor[Seen]):
    async def note(self, seconds: float = 0) -> None:
        await asyncio.sleep(seconds)
        self.state.ids.append(None if request_id.get() is None else str(request_id.get()))

    async def pass_on(self) -> None:
        self.ctx.entity(Diary, "next").tell(Diary.note)
        self.ctx.ref(Witness, "/witness").tell(Witness.note)
        await self.ctx.run(echo, "started").start()

    async def kind(self) -> str:
        return type(request_id.get()).__name__

    async def recall(self) -> list[str | None]:
        return self.state.ids


@step
async def on_loop() -> str | None:
    return request_id.get()


@workflow
async def echo(flow: Flow) -> str | None:
    return await on_loop()


def service(*workflows, carry=(request_id,), store="app.db"):
    return Runtime(store=store, entities=[Diary], workflows=[echo, *workflows], carry=carry)


async def test_each_message_brings_its_own_sender_s_value_and_no_other_variable():
    async with Runtime(carry=[request_id]) as runtime:
        witness = await runtime.spawn(Witness)
        with during("a"), during("mine", private):
            assert await witness.ask(Witness.both) == ("a", None)
            witness.tell(Witness.note, 0.001)
        witness.tell(Witness.note)
        with during("b"):
            await witness.send(Witness.note)
        assert await witness.ask(Witness.recall) == ["a", None, "b"]


@simulated
async def test_nothing_travels_unless_it_is_named():
    async with service(carry=()) as runtime:
        with during("a"):
            assert await (await runtime.spawn(Witness)).ask(Witness.both) == (None, None)
            assert await runtime.run(echo).execute() is None


@simulated
async def test_senders_who_wait_for_room_in_a_pool_keep_their_values_apart():
    pool = Pool("pool", Witness, size=2, mailbox=Mailbox(1))
    async with Runtime(pool, carry=[request_id]) as runtime:

        async def request(id):
            request_id.set(id)
            return (await runtime.ref(Witness, "/pool").ask(Witness.both))[0]

        assert await asyncio.gather(*map(request, "abcdefgh")) == list("abcdefgh")


@pytest.mark.parametrize("at_start", [None, "boot"])
@pytest.mark.parametrize("sent", [None, "a"])
@simulated
async def test_a_value_that_a_handler_sets_does_not_reach_its_next_message(at_start, sent):
    if at_start:
        request_id.set(at_start)
    async with Runtime(carry=[request_id]) as runtime:
        witness = await runtime.spawn(Witness)
        with during(sent) if sent else nullcontext():
            witness.tell(Witness.overwrite)
        assert await witness.ask(Witness.both) == (at_start, "kept")


@simulated
async def test_a_handler_s_task_keeps_the_value_and_its_timer_does_not():
    async with Runtime(carry=[request_id]) as runtime:
        witness = await runtime.spawn(Witness)
        with during("a"):
            await witness.ask(Witness.later)
        await asyncio.sleep(3)
        assert await witness.ask(Witness.recall) == ["a", None]


@simulated
async def test_the_log_of_a_crash_has_the_value_and_the_next_instance_does_not(caplog):
    def stamp(record):
        record.request_id = request_id.get()
        return True

    caplog.handler.addFilter(stamp)
    try:
        async with Runtime(carry=[request_id]) as runtime:
            witness = await runtime.spawn(Witness)
            with during("a"), pytest.raises(ActorCrashed):
                await witness.ask(Witness.fail)
            assert await witness.ask(Witness.both) == (None, None)
    finally:
        caplog.handler.removeFilter(stamp)
    assert [each.request_id for each in caplog.records if each.levelno == logging.ERROR] == ["a"]


@simulated
async def test_a_durable_actor_passes_it_on_to_entities_actors_and_runs():
    async with service() as runtime:
        witness = await runtime.spawn(Witness, "witness")
        with during("a"):
            await runtime.entity(Diary, "first").ask(Diary.pass_on)
        assert await runtime.run(echo, "started").result() == "a"
        assert await runtime.entity(Diary, "next").ask(Diary.recall) == ["a"]
        assert await witness.ask(Witness.recall) == ["a"]


@simulated
async def test_stored_mail_keeps_it_through_a_crash():
    async def main():
        async with service() as runtime:
            diary = runtime.entity(Diary, "d")
            if not process.crashes:
                for id in "ab":
                    with during(id):
                        await diary.send(Diary.note, 10)
                await diary.send(Diary.note)
                await process.crash()
            return await diary.ask(Diary.recall)

    process = Process(main)
    assert await process == ["a", "b", None]


@simulated
async def test_it_reaches_the_owner_from_a_client_through_the_inbox():
    async with Runtime(store="app.db", carry=[request_id]) as client:
        with during("a"):
            await client.entity(Diary, "d").send(Diary.note)
            await client.run(echo, "r").start()
    async with service() as runtime:
        assert await runtime.entity(Diary, "d").ask(Diary.recall) == ["a"]
        assert await runtime.run(echo, "r").result() == "a"


class Stamper(Actor):
    async def on_start(self) -> None:
        self.at_start = request_id.get()

    async def run(self) -> list[str | None]:
        return [self.at_start, request_id.get()]


@workflow
async def everywhere(flow: Flow) -> list[str | None]:
    before = await on_loop()
    await flow.wait(go)
    diary, witness = flow.entity(Diary, "d"), flow.ref(Witness, "/witness")
    for ref, kind in ((diary, Diary), (witness, Witness)):
        ref.tell(kind.note)
        await ref.send(kind.note)
        await ref.ask(kind.note)
    return [
        *(before, request_id.get(), await on_loop(), *await step(Stamper)()),
        *(await echo(), await flow.run(echo, "other").execute()),
        *await diary.ask(Diary.recall),
        *await witness.ask(Witness.recall),
    ]


@simulated
async def test_a_run_keeps_its_starter_s_value_for_all_that_it_does_after_a_restart():
    async with service(everywhere) as runtime:
        with during("starter"):
            await runtime.run(everywhere, "r").start()
        await asyncio.sleep(1)
    async with service(everywhere) as runtime:
        await runtime.spawn(Witness, "witness")
        with during("signaller"):
            run = await runtime.run(everywhere, "r").start()
            await run.signal(go, True)
            assert await run.result() == ["starter"] * 13


@simulated
async def test_runs_side_by_side_keep_their_values_apart_in_graphs_too():
    graph = Graph[int]("graph")
    graph.add("second", on_loop, after=[graph.add("first", on_loop)])
    async with service(graph) as runtime:

        async def request(id):
            if id:
                request_id.set(id)
            return await runtime.run(graph).execute(0)

        ids = ["a", None, "b", None]
        results = await asyncio.gather(*map(request, ids))
    assert results == [{"first": id, "second": id} for id in ids]


@workflow
async def away(flow: Flow) -> list[str | None]:
    return [await in_thread(), await in_process()]


class NoModule:
    """As the `lib` that cffi, and so cryptography, puts in `sys.modules`."""

    __slots__ = ()
    __class__ = type(sys)


def test_it_reaches_steps_in_threads_and_processes_and_stays_in_neither(monkeypatch):
    monkeypatch.setitem(sys.modules, "no_module", NoModule())
    _homes.cache_clear()

    async def main():
        async with service(away, store=":memory:") as runtime:
            with during("a"):
                assert await runtime.run(away).execute() == ["a", "a"]
            assert await runtime.run(away).execute() == [None, None]

    asyncio.run(main())


@simulated
async def test_a_value_of_your_own_class_is_stored_by_its_declared_type():
    async with service() as runtime:
        with during(UUID(int=1)):
            assert await runtime.entity(Diary, "d").ask(Diary.kind) == "UUID"
        with during(Note("a")), pytest.raises(EncodingError, match=r"\{request_id: Note\}"):
            await runtime.entity(Diary, "d").ask(Diary.kind)
    async with service(carry={request_id: Note}) as runtime:
        with during(Note("a")):
            assert await runtime.entity(Diary, "d").ask(Diary.kind) == "Note"


@simulated
async def test_a_value_too_large_to_store_is_refused_to_the_sender():
    async with service(job) as runtime:
        with during("x" * 9_000), pytest.raises(EncodingError, match="the limit is 8,192"):
            await runtime.run(job).start()
        assert await runtime.runs() == []


@pytest.mark.parametrize(("carry", "warnings"), [({request_id: int}, 1), ((), 0)])
@simulated
async def test_a_stored_value_that_no_longer_fits_holds_up_no_work(carry, warnings, caplog):
    async with Runtime(store="app.db", carry=[request_id]) as client:
        with during("a"):
            await client.run(echo, "r").start()
    async with service(carry=carry) as runtime:
        assert await runtime.run(echo, "r").result() is None
    assert caplog.text.count("a carried variable is left unset") == warnings


@pytest.mark.parametrize(
    ("carry", "says"),
    [
        (request_id, "Give a list"),
        (["request_id"], "the ContextVar itself"),
        ([request_id, ContextVar("request_id")], "Rename one"),
    ],
)
def test_a_bad_carry_is_refused_at_once(carry, says):
    with pytest.raises(DefinitionError, match=says):
        Runtime(carry=carry)
