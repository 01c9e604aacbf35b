"""How tests let time pass: virtually, or until something has happened."""

import asyncio
import functools
import inspect
import time

from regrow.testing import simulate

_TIMEOUT_SECONDS = 60


def simulated(test):
    """Run an async test once, in virtual time, where a sleep ends only once all else is at rest."""

    @functools.wraps(test)
    def run(**fixtures):
        simulate(lambda: test(**fixtures))

    return run


def now():
    return asyncio.get_running_loop().time()


async def until(condition, every=0.002):
    """The first true value of `condition`, which may be async."""
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(every)


def block_until(condition):
    """As `until`, for a test that has no event loop."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value
