"""Budgets beside debuggers, profilers, gevent and signal handlers, and on other systems."""

import ctypes
import json
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from regrow import Budget, Runtime
from regrow.storage.errors import DefinitionError
from tests.budgets import work
from tests.budgets.support import job, overrun
from tests.budgets.test_watchdog import Worker, burn, launch
from tests.waiting import until

SPIN = """
import logging
logging.basicConfig(stream=sys.stdout, format="%(message).30s")
logging.root.handlers[0].addFilter(lambda record: "debugger" in record.getMessage()[:60])

async def spin():
    burn(20)

def report():
    limits = [{"block": 0.02}, {"cpu": 0.02}, {"fuel": 100}]
    print(*(asyncio.run(outcome(spin, **limit)) for limit in limits), flush=True)
"""
PAUSE = "import time; time.sleep(1.2)\ncontinue\n"
SAID = "Budgets are off for as long as"


@contextmanager
def running(tmp_path, text, *options):
    with launch(tmp_path, SPIN + textwrap.dedent(text), *options) as program:
        try:
            yield program
        finally:
            program.kill()


def output(tmp_path, text, *options, typed=""):
    with running(tmp_path, text, *options) as program:
        return program.communicate(typed, timeout=100)[0]


@pytest.mark.slow
def test_a_pause_in_pdb_is_charged_to_nobody_and_budgets_hold_after_it(tmp_path):
    text = """
        async def main():
            resumed = asyncio.Event()
            async def pause():
                breakpoint()
                await asyncio.sleep(0.01)
                resumed.set()
            async with Runtime() as runtime:
                one, two = [await runtime.spawn(Worker, budget=Budget(time=1)) for _ in "12"]
                await asyncio.gather(one.ask(Worker.run, resumed.wait), two.ask(Worker.run, pause))
        asyncio.run(main())
        report()
    """
    printed = output(tmp_path, text, typed=PAUSE)
    assert printed.endswith("block cpu fuel\n") and printed.count(SAID) == 1


@pytest.mark.slow
def test_a_pause_in_a_steps_thread_is_charged_to_nobody(tmp_path):
    text = """
        import threading
        from regrow import Flow, Retry, step, workflow
        resumed, limited = threading.Event(), step(budget=Budget(time=1), retry=Retry(attempts=1))

        @limited
        def pause() -> None:
            breakpoint()
            time.sleep(0.2)
            resumed.set()
        @limited
        def wait_in_thread() -> None:
            resumed.wait()
        @limited
        async def wait_on_loop() -> None:
            await asyncio.to_thread(resumed.wait)
        @workflow
        async def job(flow: Flow) -> str:
            await asyncio.gather(pause(), wait_in_thread(), wait_on_loop())
            return "finished"
        async def main():
            async with Runtime(store=":memory:", workflows=[job]) as runtime:
                print(await runtime.run(job).execute())
        asyncio.run(main())
    """
    assert output(tmp_path, text, typed=PAUSE.replace("1.2", "1.9")).endswith("finished\n")


@pytest.mark.slow
def test_cpu_that_is_used_at_the_prompt_is_not_charged_to_a_steps_thread(tmp_path):
    text = """
        import pdb
        from regrow import Flow, Retry, step, workflow

        @step(budget=Budget(cpu=0.3), retry=Retry(attempts=1))
        def pause() -> str:
            breakpoint()
            time.sleep(0.3)
            return "finished"
        @workflow
        async def job(flow: Flow) -> str:
            return await pause()
        async def main():
            async with Runtime(store=":memory:", workflows=[job]) as runtime:
                print(await runtime.run(job).execute())
        asyncio.run(main())
    """
    assert output(tmp_path, text, typed="burn(0.6)\ncontinue\n").endswith("finished\n")


@pytest.mark.slow
def test_a_steps_thread_is_not_charged_while_the_loop_is_at_the_prompt(tmp_path):
    text = """
        import pdb, threading
        from regrow import Flow, Retry, step, workflow
        begun, halted, burnt = threading.Event(), threading.Event(), threading.Event()

        @step(budget=Budget(cpu=0.3), retry=Retry(attempts=1))
        def work() -> None:
            begun.set()
            halted.wait()
            burn(0.5)
            burnt.set()
            time.sleep(0.5)
        @step
        async def pause() -> None:
            await asyncio.to_thread(begun.wait)
            breakpoint()
            time.sleep(0.1)  # so that the loop's next look finds no debugger
        @workflow
        async def job(flow: Flow) -> str:
            await asyncio.gather(work(), pause())
            return "finished"
        async def main():
            async with Runtime(store=":memory:", workflows=[job]) as runtime:
                print(await runtime.run(job).execute())
        asyncio.run(main())
    """
    typed = "halted.set(); burnt.wait()\ncontinue\n"
    assert output(tmp_path, text, typed=typed).endswith("finished\n")


@pytest.mark.slow
def test_a_pause_in_a_dry_run_is_not_charged_to_the_body(tmp_path):
    text = """
        import pdb
        from regrow import Flow, Signal, workflow
        from regrow.workflows.replay import loop
        dry = False

        @workflow
        async def job(flow: Flow) -> None:
            if dry:
                breakpoint()
                burn(0.1)
            await flow.wait(Signal[None]("go"))
        async def main():
            global dry
            async with Runtime(store="store.db", workflows=[job]) as runtime:
                run = await runtime.run(job).start()
                assert await run.status() == "waiting"
            dry, loop.BLOCK = True, 0.8
            print(await Runtime(store="store.db", workflows=[job]).dry_run())
        asyncio.run(main())
    """
    assert output(tmp_path, text, typed=PAUSE).endswith("[]\n")


@pytest.mark.slow
@pytest.mark.parametrize("tool", [["pdb", "-c", "continue"], ["cProfile", "-o", "profile"]])
def test_budgets_hold_under_a_profiler_and_under_a_pdb_with_no_breakpoints(tmp_path, tool):
    assert "block cpu fuel\n" in output(tmp_path, "report()", "-m", *tool, typed="quit\n")


def request(connection, command, **arguments):
    body = json.dumps({"seq": 1, "type": "request", "command": command, "arguments": arguments})
    connection.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
    connection.flush()


def receive(connection, name):
    while True:
        length = int(connection.readline().split()[1])
        connection.readline()
        message = json.loads(connection.read(length))
        if name in (message.get("event"), message.get("command")):
            return message


@contextmanager
def attached(program):
    """A client of the debugpy whose port `program` prints next."""
    address = "127.0.0.1", int(program.stdout.readline())
    with socket.create_connection(address, 60) as raw, raw.makefile("rwb") as client:
        request(client, "initialize", adapterID="test")
        request(client, "attach", justMyCode=True)
        receive(client, "initialized")
        request(client, "configurationDone")
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("halted", [None, "stopped", "done"])
def test_debugpy_turns_budgets_off_only_while_a_client_is_attached(tmp_path, halted):
    """A debugger halts the watchdog too, which may so learn of it late, or not at all."""
    text = f"""
        import debugpy, threading
        _, port = debugpy.listen(("127.0.0.1", 0))
        report()
        print(port, flush=True)
        debugpy.wait_for_client()
        passed = {{"stopped": threading.Event(), "done": threading.Event()}}
        def halt(*_):
            sys.setprofile(None)
            if {halted!r} and threading.current_thread().name == "regrow-watchdog":
                passed[{halted!r}].wait(20)
        async def pause():
            try:
                debugpy.breakpoint()
                passed["stopped"].set()
                burn(0.3)
                await asyncio.sleep(0.01)
            finally:
                passed["done"].set()
            while not said.is_set():
                await asyncio.sleep(0.01)
        said = threading.Event()
        logging.root.handlers[0].addFilter(lambda _: said.set() or True)
        threading.setprofile(halt)
        print(asyncio.run(outcome(pause, block=0.02, time=0.2, cpu=0.2, fuel=100)), flush=True)
        threading.setprofile(None)
        while debugpy.is_client_connected():
            time.sleep(0.01)
        report()
    """
    with running(tmp_path, text, "-Xfrozen_modules=off") as program:
        assert program.stdout.readline() == "block cpu fuel\n"
        with attached(program) as client:
            thread = receive(client, "stopped")["body"]["threadId"]
            time.sleep(0.5)
            request(client, "continue", threadId=thread)
            assert [program.stdout.readline() for _ in "12"] == [f"{SAID}\n", "finished\n"]
            request(client, "disconnect")
            assert program.stdout.readline() == "block cpu fuel\n"
        program.wait(60)


@pytest.mark.slow
@pytest.mark.parametrize("used", [0.4, 0.6], ids=["most of it", "more than it"])
def test_cpu_that_is_used_under_debugpy_is_not_charged_once_it_has_let_go(tmp_path, used):
    text = f"""
        import debugpy, threading
        from regrow.runtime.watchdog.watchdog import Watchdog
        print(debugpy.listen(("127.0.0.1", 0))[1], flush=True)
        debugpy.wait_for_client()
        looked, resumed, look = threading.Event(), threading.Event(), Watchdog._look_for_debugger
        def look_and_halt(watchdog):
            look(watchdog)
            looked.set()
            resumed.wait(20)
        Watchdog._look_for_debugger = look_and_halt
        async def work():
            try:
                looked.wait()
                burn({used})
                print("used", flush=True)
                while debugpy.is_client_connected():
                    time.sleep(0.01)
                time.sleep(0.05)
                await asyncio.sleep(0)
            finally:
                resumed.set()
            await asyncio.sleep(0.3)
            burn(0.2)
        print(asyncio.run(outcome(work, cpu=0.5)), flush=True)
    """
    with running(tmp_path, text, "-Xfrozen_modules=off") as program:
        with attached(program) as client:
            assert [program.stdout.readline() for _ in "12"] == [f"{SAID}\n", "used\n"]
            request(client, "disconnect")
            assert program.stdout.readline() == "finished\n"
        program.wait(60)


@pytest.mark.slow
def test_fuel_does_not_run_out_under_a_client_that_attaches_in_the_middle_of_a_step(tmp_path):
    text = """
        import debugpy
        from regrow import Flow, Retry, step, workflow
        _, port = debugpy.listen(("127.0.0.1", 0))
        logging.disable()

        @step(budget=Budget(fuel=100_000), retry=Retry(attempts=1))
        def count() -> str:
            print(port, flush=True)
            while not debugpy.is_client_connected():
                time.sleep(0.1)
            time.sleep(0.1)
            for _ in range(200_000):
                pass
            return "finished"
        @workflow
        async def job(flow: Flow) -> str:
            return await count()
        async def main():
            async with Runtime(store=":memory:", workflows=[job]) as runtime:
                print(await runtime.run(job).execute(), flush=True)
        asyncio.run(main())
    """
    with running(tmp_path, text, "-Xfrozen_modules=off") as program, attached(program):
        assert program.stdout.readline() == "finished\n"
        program.wait(60)


@pytest.mark.parametrize("where", ["loop", "thread"])
async def test_cpu_is_the_threads_own_where_no_other_can_read_it(monkeypatch, isolation, where):
    monkeypatch.delattr(time, "pthread_getcpuclockid")
    busy = []

    def sleep():
        while not busy or not busy[0].done():
            time.sleep(0.01)

    async with Runtime() as runtime:
        worker = await runtime.spawn(Worker, budget=Budget(cpu=0.05))

        def run(function):
            if where == "loop":
                return worker.ask(Worker.call, function)
            return isolation.run(job("thread", function, cpu=0.05))

        with ThreadPoolExecutor() as pool:
            busy.append(pool.submit(burn, 0.2))
            await run(sleep)
        assert await overrun(run(work.spin)) == "cpu"


async def test_python_without_the_gil_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(DefinitionError, match=r"free-threaded.*PYTHON_GIL=1"):
        async with Runtime():
            pass


@pytest.mark.parametrize("set_first", [True, False])
async def test_a_sigurg_handler_set_from_c_is_left_alone(set_first, caplog):
    libc, heard = ctypes.CDLL(None), []
    libc.signal.argtypes, libc.signal.restype = [ctypes.c_int, ctypes.c_void_p], ctypes.c_void_p
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(heard.append)
    try:
        if set_first:
            libc.signal(signal.SIGURG, handler)
        async with Runtime() as runtime:
            if not set_first:
                libc.signal(signal.SIGURG, handler)
            await until(lambda: "set from C" in caplog.text)
            worker = await runtime.spawn(Worker, budget=Budget(block=0.02))
            assert await overrun(worker.ask(Worker.call, work.spin)) == "block"
        libc["raise"](signal.SIGURG)
        assert heard == [signal.SIGURG] and caplog.text.count("set from C") == 1
    finally:
        signal.signal(signal.SIGURG, signal.SIG_DFL)


@pytest.mark.parametrize(
    ("threads", "expected"),
    [(True, "gevent has patched them"), pytest.param(False, "block", marks=pytest.mark.slow)],
)
def test_a_portal_under_gevent_needs_real_threads(tmp_path, threads, expected):
    text = f"""
        from gevent import monkey; monkey.patch_all(thread={threads}, queue={threads})
        import gevent
        from regrow import Actor, Budget, Child, Runtime

        class Worker(Actor, budget=Budget(block=0.02)):
            async def spin(self):
                while True: pass

        runtime = Runtime(Child("worker", Worker), store="app.db")
        def handle():
            try:
                with runtime.portal() as portal:
                    portal.ask(runtime.ref(Worker, "/worker"), Worker.spin)
            except Exception as error:
                print(error)
        gevent.spawn(handle).join()
    """
    command = [sys.executable, "-c", textwrap.dedent(text)]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert expected in ended.stdout
