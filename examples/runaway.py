"""Three steps that would never end, each stopped by its budget while a heartbeat goes on."""

import asyncio
import importlib.util
import itertools
import logging
import sys
import time

from regrow import Budget, Flow, Retry, Runtime, Service, StepFailed, step, wasm_function, workflow

ONCE = Retry(attempts=1)


@step(retry=ONCE, budget=Budget(block=0.2))
async def spin() -> None:
    """Holds the event loop. With no budget, this would freeze the whole service for good."""
    while True:
        pass


@step(retry=ONCE, isolation="process", budget=Budget(memory="50MB"))
def hog() -> None:
    kept = []
    while True:
        kept.append(b"x" * 1_000_000)


@step(retry=ONCE, budget=Budget(fuel=200_000_000))
@wasm_function(b'(module (func (export "forever") (loop (br 0))))')
def forever() -> None:
    """The module is the body."""


runaways = {"spin": spin}
if sys.platform == "linux":
    runaways["hog"] = hog
if importlib.util.find_spec("wasmtime"):  # the `wasm` extra
    runaways["forever"] = forever


@workflow
async def misbehave(flow: Flow, name: str) -> str:
    try:
        await runaways[name]()
    except StepFailed as failure:
        return str(failure)
    return "It ended by itself."


async def main() -> None:
    logging.getLogger("regrow").setLevel(logging.CRITICAL)  # each crash is logged with its stack
    beats = [time.monotonic()]

    async def heartbeat() -> None:
        while True:
            await asyncio.sleep(0.01)
            beats.append(time.monotonic())

    async with Runtime(
        Service("heartbeat", heartbeat), store=":memory:", workflows=[misbehave]
    ) as runtime:
        for name in runaways:
            del beats[:-1]
            print(await runtime.run(misbehave).execute(name))
            await asyncio.sleep(0.05)
            pause = max(after - before for before, after in itertools.pairwise(beats))
            print(f"  {len(beats) - 1} heartbeats, at most {pause * 1000:.0f} ms apart\n")


if __name__ == "__main__":  # a worker process imports this file to find `hog`
    asyncio.run(main())
