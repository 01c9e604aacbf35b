"""Makes a test that hangs fail, where pytest-timeout alone would let it block the suite.

That plugin raises from a signal handler, which leaves the event loop but not the test's task. The
teardown of an async fixture then queues behind the task, with no timer left to end it.
"""

import asyncio
import faulthandler
import functools
import inspect
import os

import pytest

_SECONDS = pytest.StashKey[float]()
_STDERR = pytest.StashKey[int]()
_CANCEL_AT = 0.75  # of the timeout, so that the test has unwound before the signal comes
_EXIT_AT = 2.0


def pytest_configure(config):
    config.stash[_STDERR] = descriptor = os.dup(2)  # which is captured while a test runs
    config.add_cleanup(lambda: os.close(descriptor))


def pytest_timeout_set_timer(item, settings):
    item.stash[_SECONDS] = settings.timeout


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Cancel an async test that is out of time. Its traceback then shows where it waited."""
    test, seconds = pyfuncitem.obj, pyfuncitem.stash.get(_SECONDS, None)
    if seconds is None or not inspect.iscoroutinefunction(test):
        return (yield)

    @functools.wraps(test)
    async def bounded(**fixtures):
        async with asyncio.timeout(seconds * _CANCEL_AT):
            await test(**fixtures)

    pyfuncitem.obj = bounded
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The last resort, for what no cancel ends: print every thread's stack, and exit."""
    if (seconds := item.stash.get(_SECONDS, None)) is None:
        return (yield)
    faulthandler.dump_traceback_later(
        seconds * _EXIT_AT, exit=True, file=item.config.stash[_STDERR]
    )
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


pytest_runtest_teardown = pytest_runtest_call
