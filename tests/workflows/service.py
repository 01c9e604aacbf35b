"""A service that dies in the way that its first argument names. Its effects are lines of a file."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from regrow import Flow, RegrowError, Rejected, Retry, Runtime, step, workflow

scenario, store, ledger = sys.argv[1], sys.argv[2], Path(sys.argv[3])


def note(line: str) -> int:
    with ledger.open("a") as file:
        print(line, file=file)
    return ledger.read_text().splitlines().count(line)


@step(retry=Retry(interruptions=3))
async def work(name: str) -> None:
    times = note(name)
    if name == "poison" or (name == "undo b" and times == 1):
        while name == "poison" and times < 3 and len(ledger.read_text().splitlines()) < 51 * times:
            await asyncio.sleep(0.002)  # until all the others are running too
        os.kill(os.getpid(), signal.SIGKILL)
    elif name.startswith("innocent"):
        await asyncio.sleep(60 if times < 3 else 0)
    elif name == "slow":
        await asyncio.sleep(0.05)


@workflow
async def one(flow: Flow, name: str) -> None:
    await work(name)


@workflow
async def many(flow: Flow) -> None:
    await asyncio.gather(*(flow.run(one, name).start(name) for name in NAMES))


@workflow
async def saga(flow: Flow) -> None:
    for name in "abc":
        flow.undo(lambda name=name: work(f"undo {name}"))
    raise Rejected


NAMES = [*(f"innocent {n}" for n in range(25)), "poison", *(f"innocent {n}" for n in range(25, 50))]


async def main() -> None:
    async with Runtime(store=store, workflows=[one, many, saga]) as runtime:
        if scenario == "exit":
            await runtime.run(one, "slow").start("slow")
            while not ledger.exists():
                await asyncio.sleep(0.001)
            return
        if scenario == "poison":
            await runtime.run(many, "many").execute()
        runs = [runtime.run(one, name) for name in NAMES]
        for run in runs if scenario == "poison" else [await runtime.run(saga, "saga").start()]:
            try:
                await run.result()
            except (Rejected, RegrowError) as error:
                print(run.id, type(error).__name__, flush=True)


async def main_then_exit() -> None:
    await main()
    os._exit(0)


asyncio.run(main_then_exit())
