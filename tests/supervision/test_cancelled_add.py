import asyncio

import pytest

from regrow import Actor, Child, Pool, Runtime, Supervisor
from regrow.testing import simulate

SHAPES = {
    "child": lambda kind: Child("a", kind),
    "supervisor": lambda kind: Supervisor("a", Child("b", kind)),
    "pool": lambda kind: Pool("a", kind, size=2),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_an_add_that_timed_out_leaves_nothing_and_can_be_tried_again(shape):
    delay, started = [100], []

    class Slow(Actor):
        async def on_start(self):
            await asyncio.sleep(seconds := delay[0])
            started.append(seconds)

    async def main():
        async with Runtime() as rt:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(1):
                    await rt.supervisor("/").add(SHAPES[shape](Slow))
            delay[0] = 0
            await rt.supervisor("/").add(SHAPES[shape](Slow))
            await asyncio.sleep(200)
            await rt.supervisor("/").remove("a")

    simulate(main)
    assert set(started) == {0}
