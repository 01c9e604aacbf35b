"""What the watchdog and the worker processes assume of CPython's and asyncio's private parts."""

import asyncio
import bdb
import contextvars
import signal
import subprocess
import sys
import threading

import pytest

from regrow.runtime.watchdog import compat, debuggers


def test_only_a_free_threaded_build_can_lack_the_gil():
    assert hasattr(sys, "_is_gil_enabled") == (sys.version_info >= (3, 13))
    assert compat.has_gil() or "t" in sys.abiflags


def test_another_thread_can_read_a_threads_innermost_frame():
    seen, reader = [], threading.get_ident()
    thread = threading.Thread(target=lambda: seen.append(compat.top_frames()[reader]))
    thread.start()
    thread.join()
    assert sys._getframe() in debuggers.frames(seen[0])


async def test_another_thread_can_read_the_coroutine_and_context_of_a_running_task():
    variable, seen = contextvars.ContextVar("variable"), []

    def read(task):
        seen.extend([compat.coroutine_of(task), compat.context_of(task).get(variable)])

    async def hold():
        variable.set("set")
        thread = threading.Thread(target=read, args=[asyncio.current_task()])
        thread.start()
        thread.join(10)

    await asyncio.create_task(coroutine := hold())
    assert seen == [coroutine, "set"]


def test_every_signal_handler_set_from_python_has_one_address():
    before, addresses = signal.getsignal(signal.SIGURG), []
    for handler in signal.SIG_DFL, signal.SIG_IGN, print, repr:
        signal.signal(signal.SIGURG, handler)
        addresses.append(compat.signal_handler_address(signal.SIGURG))
    signal.signal(signal.SIGURG, before)
    assert addresses[:2] == [signal.SIG_DFL, signal.SIG_IGN] and addresses[2] == addresses[3] > 1


def test_a_bdb_shows_whether_it_will_stop():
    debugger = bdb.Bdb()
    debugger.reset()
    debugger.set_step()
    assert debuggers.will_stop(debugger.trace_dispatch)
    debugger._set_stopinfo(None, None, -1)  # `continue`, but leaving this thread's tracing alone
    assert not debuggers.will_stop(debugger.trace_dispatch)


def test_subprocess_can_repeat_the_interpreters_flags():
    code = "import subprocess; print(*subprocess._args_from_interpreter_flags())"
    assert "-O" in subprocess.check_output([sys.executable, "-SO", "-c", code], text=True).split()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later versions have sys.monitoring")
class TestOnPython311:
    def test_a_frame_drops_its_tracer_after_tracing_is_switched_off(self):
        before, seen = sys.gettrace(), []

        def tracer(frame, event, arg):
            if event == "call":
                return tracer
            frame.f_trace = compat.AfterTraceError(lambda: seen.append(sys.gettrace()))
            raise LookupError

        with pytest.raises(LookupError):
            sys.settrace(tracer)
            (lambda: None)()
        sys.settrace(before)
        assert seen == [None]

    def test_another_thread_can_set_a_trace_hook_that_finds_the_tracer_it_displaced(self):
        before, seen = sys.gettrace(), []

        def tracer(*event):
            return None

        def hook(*event):
            seen.append((threading.get_ident(), sys.gettrace()))
            sys.settrace(before)
            return 0

        setter = threading.Thread(target=compat.TraceHook(hook).set)
        sys.settrace(tracer)
        setter.start()
        setter.join()
        assert seen == [(threading.get_ident(), tracer)]
