import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from regrow import ActorCrashed, ActorStopped, Child, DefinitionError, Runtime, workflow
from tests.actors.support import No, Probe, begun, forever


@workflow
async def double(flow, n: int) -> int:
    return 2 * n


def test_sync_code_opens_a_runtime_asks_and_starts_runs_and_no_thread_is_left():
    before, notes = set(threading.enumerate()), []
    runtime = Runtime(Child("a", Probe), store=":memory:", workflows=[double])
    with runtime.portal() as portal:
        a = runtime.ref(Probe, "/a")
        with pytest.raises(No):
            portal.ask(a, Probe.fail, No)
        assert portal.ask(portal.call(runtime.spawn, Probe), Probe.ping) == 1
        assert portal.call(runtime.run(double).execute, 21) == 42
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda n: portal.send(a, Probe.note, notes, value=n), range(40)))
    assert sorted(notes) == list(range(40))
    assert set(threading.enumerate()) <= before
    with pytest.raises(ActorStopped, match="closed"):
        portal.ask(a, Probe.ping)


def test_a_failed_start_is_raised_by_the_portal_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(ActorCrashed, match="/a failed to start"):
        with Runtime(Child("a", lambda: 1 / 0)).portal():
            pass
    assert set(threading.enumerate()) <= before


async def test_a_thread_reaches_a_runtime_that_is_open_elsewhere_and_leaves_it_open(runtime):
    ref = await runtime.spawn(Probe)

    def view():
        with runtime.portal() as portal:
            return portal.ask(ref, Probe.ping)

    assert (await asyncio.to_thread(view), await ref.ask(Probe.ping)) == (1, 1)
    with pytest.raises(DefinitionError, match="Await the call instead"):
        view()


async def test_a_ref_used_from_another_thread_or_loop_points_to_the_portal(runtime):
    ref = await runtime.spawn(Probe)
    await ref.ask(Probe.ping)
    for misuse in (
        lambda: ref.tell(Probe.ping),
        ref.kill,
        lambda: asyncio.run(ref.ask(Probe.ping)),
        lambda: asyncio.run(ref.send(Probe.ping)),
        lambda: asyncio.run(ref.stop()),
        lambda: asyncio.run(ref.wait()),
        lambda: asyncio.run(runtime.spawn(Probe)),
    ):
        with pytest.raises(DefinitionError, match=r"runtime\.portal\(\)"):
            await asyncio.to_thread(misuse)
    assert await ref.ask(Probe.ping) == 1


async def test_closing_the_runtime_releases_a_thread_that_waits_in_the_portal():
    inside = asyncio.Event()

    async def wait():
        inside.set()
        await forever()

    async with Runtime() as runtime:
        calling = await begun(asyncio.to_thread(runtime.portal().call, wait))
        await inside.wait()
    with pytest.raises(ActorStopped, match="closed"):
        await calling


def test_a_call_that_the_loop_never_gets_to_does_not_hang_its_thread(monkeypatch):
    loop, runtime, posted = asyncio.new_event_loop(), Runtime(), threading.Event()
    loop.run_until_complete(runtime.__aenter__())
    with ThreadPoolExecutor(1) as threads:
        with monkeypatch.context() as patch:  # as if the call had come just after the last pass
            patch.setattr(loop, "call_soon_threadsafe", lambda *_, **__: posted.set())
            calling = threads.submit(runtime.portal().call, forever)
            posted.wait()
        loop.run_until_complete(runtime.__aexit__(None, None, None))
        loop.close()
        with pytest.raises(ActorStopped, match="closed"):
            calling.result(20)


def test_a_portal_to_a_runtime_that_was_never_opened_says_so():
    with pytest.raises(DefinitionError, match="not open yet"):
        Runtime().portal().call(forever)
