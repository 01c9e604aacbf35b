"""regrow leaves its host's process as it found it, and lets it exit."""

import asyncio
import gc
import os
import signal
import threading
import weakref

import anyio
import pytest

from regrow import ActorStopped, Child, DefinitionError, Pool, Runtime, Service, context, serve
from tests.actors.support import Boom, Probe, begun, finish, forever, launch, occupy, rest

PRELUDE = """
        import asyncio, os, signal, sys, time, regrow

        class Greeter(regrow.Actor):
            async def on_start(self):
                self.ctx.every(0.01, Greeter.nap, 0)
                self.ctx.task(asyncio.Event().wait)
            async def nap(self, seconds): await asyncio.sleep(seconds)
            async def spin(self):
                print("ready")
                time.sleep(100)
            async def on_stop(self, error):
                print("stopping")
                await asyncio.sleep(LINGER)
                print("stopped")

        LINGER = 0
        runtime = regrow.Runtime(regrow.Child("a", Greeter, shutdown=100), store=":memory:")
"""


def traces():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGURG)]
    files = len(os.listdir("/dev/fd"))
    return asyncio.all_tasks(), set(threading.enumerate()), handlers, files


async def test_two_runtimes_share_a_process_and_close_in_either_order():
    before = traces()
    first, second = Runtime(Child("a", Probe)), Runtime(Child("a", Probe))
    await first.__aenter__()
    async with second:
        a, b = first.ref(Probe, "/a"), second.ref(Probe, "/a")
        b.kill()
        assert (await a.ask(Probe.ping), await a.ask(Probe.do, b.ask, Probe.ping)) == (1, 2)
        await first.__aexit__(None, None, None)
        with pytest.raises(ActorStopped):
            await a.ask(Probe.ping)
        assert await b.ask(Probe.ping) == 2
    assert traces() == before


async def test_a_runtime_can_live_inside_an_actor_of_another(runtime):
    async def host():
        inner = await context().enter(Runtime(Child("inner", Probe)))
        return await inner.ref(Probe, "/inner").ask(Probe.within, lambda ctx: context().key)

    ref = await runtime.spawn(Probe)
    assert await ref.ask(Probe.do, host) == "inner"
    await ref.stop()


async def test_nothing_is_left_after_a_block_that_raised_and_the_runtime_opens_again(store):
    runtime = Runtime(Service("s", forever), Pool("p", Probe, size=2, shutdown=0), store=store)
    async with runtime:  # the first opening imports things, which may keep files open
        with pytest.raises(DefinitionError, match="open already"):
            await runtime.__aenter__()
    before = traces()
    with pytest.raises(Boom):
        async with runtime:
            assert traces()[2][:2] == before[2][:2]
            await occupy(runtime.ref(Probe, "/p"))
            raise Boom
    assert traces() == before


@pytest.mark.parametrize("passes", [0, 1, 3, None])
async def test_cancelling_a_runtime_as_it_opens_leaves_nothing(script, store, passes):
    inside = asyncio.Event()

    async def hang(ctx):
        inside.set()
        await forever()

    script.cues["start b"] = hang
    before = traces()
    opening = await begun(Runtime(*script.children("abc"), store=store).__aenter__())
    for _ in range(passes or 0):
        await asyncio.sleep(0)
    if passes is None:
        await inside.wait()
    opening.cancel()
    await asyncio.wait([opening])
    assert opening.cancelled() and "start c" not in script.log
    assert traces() == before


async def test_a_cancelled_scope_still_gets_a_clean_stop(script):
    script.cues["stop a"] = lambda ctx: rest()
    with anyio.CancelScope() as scope:
        async with Runtime(*script.children("ab")):
            scope.cancel()
            await forever()
    assert script.take() == "start a, start b, stop b, stop a"


@pytest.mark.parametrize("passes", range(8))
async def test_a_host_that_cancels_every_task_cannot_hang_the_shutdown(script, passes):
    async def main():
        async with runtime:
            asks.append(await begun(runtime.ref(Probe, "/a").ask(Probe.fail)))
            opened.set()

    runtime = Runtime(*script.children("ab"), Service("s", forever))
    before, opened, asks = asyncio.all_tasks(), asyncio.Event(), []
    task = await begun(main())
    await opened.wait()
    for _ in range(passes):
        await asyncio.sleep(0)
    for each in asyncio.all_tasks() - before:
        each.cancel()
    async with asyncio.timeout(10):
        await asyncio.gather(task, *asks, return_exceptions=True)
    assert asyncio.all_tasks() == before


async def test_an_actor_that_has_ended_is_freed_without_the_collector(runtime):
    instances = weakref.WeakSet()

    def make():
        instances.add(actor := Probe())
        return actor

    gc.disable()
    try:
        for _ in range(20):
            ref = await runtime.spawn(make)
            await ref.ask(Probe.do, asyncio.sleep, 0)
            await ref.ask(Probe.within, lambda ctx: ctx.every(60, Probe.ping) and None)
            await ref.stop()
        await rest()
        assert not instances
    finally:
        gc.enable()


def test_a_runtime_that_is_never_closed_does_not_keep_the_process_alive():
    program = """
        regrow.Runtime(regrow.Child("a", Greeter), store=":memory:").portal().__enter__()

        async def main():
            await runtime.__aenter__()
            runtime.ref(Greeter, "/a").tell(Greeter.nap, 100)
            await asyncio.sleep(0.01)
            raise LookupError("the host's own")

        asyncio.run(main())
    """
    code, _, err = finish(launch(PRELUDE + program))
    assert code == 1 and "LookupError: the host's own" in err
    assert "CancelledError" not in err


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.slow
def test_ctrl_c_ends_a_plain_asyncio_program(presses):
    program = f"""
        async def main():
            signal.signal(signal.SIGINT, signal.default_int_handler) if {presses} == 2 else None
            async with runtime:
                if {presses} == 2:  # as on a second press, it is raised in the handler that blocks
                    runtime.ref(Greeter, "/a").tell(Greeter.spin)
                else:
                    print("ready")
                await asyncio.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        asyncio.run(main())
    """
    process = launch(PRELUDE + program)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    code, out, _ = finish(process)
    assert code == -signal.SIGINT
    assert presses == 2 or out == "stopping\nstopped\n"


def test_the_hosts_sigterm_handler_runs_at_any_point_from_start_up_on():
    program = """
        async def main(passes):
            loop, stop = asyncio.get_running_loop(), asyncio.Event()
            loop.add_signal_handler(signal.SIGTERM, stop.set)

            async def strike():
                for _ in range(passes):
                    await asyncio.sleep(0.0002)
                os.kill(os.getpid(), signal.SIGTERM)

            striking = asyncio.create_task(strike())
            async with runtime:
                await stop.wait()

        import uvloop
        for passes in range(0, 12, 2):
            asyncio.run(main(passes))
            uvloop.run(main(passes))
    """
    assert finish(launch(PRELUDE + program)) == (0, "stopping\nstopped\n" * 12, "")


SERVE = """
        async def main():
            async with runtime:
                print(type(asyncio.get_running_loop()).__module__)
                await asyncio.Event().wait()

        regrow.serve(main)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_serve_stops_cleanly_on_a_signal(number):
    process = launch(PRELUDE + SERVE)
    assert process.stdout.readline() == "uvloop\n"
    process.send_signal(number)
    assert finish(process) == (0, "stopping\nstopped\n", "")


def test_serve_stops_at_once_on_a_second_signal():
    process = launch(PRELUDE.replace("LINGER = 0", "LINGER = 100") + SERVE)
    for line in ("uvloop\n", "stopping\n"):
        assert process.stdout.readline() == line
        process.send_signal(signal.SIGTERM)
    assert finish(process) == (128 + signal.SIGTERM, "", "")


def test_serve_returns_mains_outcome_and_gives_the_signals_back():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    assert serve(lambda: asyncio.sleep(0, "done")) == "done"
    with pytest.raises(Boom):
        serve(Probe().fail)
    with pytest.raises(TypeError, match=r"not serve\(main\(\)\)"):
        serve(forever())
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
