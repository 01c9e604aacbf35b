"""A worker whose runs answer questions, and which asks them all itself: desks.py STORE FOLDER."""

import asyncio
import json
import os
import sys
import uuid
from pathlib import Path

from regrow import (
    Flow,
    Question,
    Rejected,
    Retry,
    Runtime,
    Signal,
    StoreError,
    context,
    step,
    workflow,
)

RUNS = [f"desk {number}" for number in range(6)]
request = Question[int, str]("request")
closing = Signal[None]("closing")


def note(folder, name, *entry):
    with open(Path(folder) / name, "a") as file:
        file.write(json.dumps(entry) + "\n")


def notes(folder, name):
    file = Path(folder) / name
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


@step(retry=Retry(interruptions=50))
async def book(number: int) -> str:
    """Each execution has another result, so a second answer would show."""
    note(context().resource(Path), "steps", context().run_id, number, context().key)
    await asyncio.sleep(0.005)
    if number % 5 == 3:
        raise Rejected(f"no {uuid.uuid4()}")
    return f"yes {uuid.uuid4()}"


@workflow
async def desk(flow: Flow, given: list[str]) -> list[str]:
    async def handle(number):
        async with asyncio.timeout(3600):
            await asyncio.sleep(0.005)
            return await book(number)

    for _ in range(4):
        if (answer := await flow.race(flow.answer(request, handle), flow.wait(closing))) is None:
            return given
        given.append(answer)
    flow.continue_as_new(given)


async def ask(runtime, folder, id, number):
    while True:
        try:
            answer = await runtime.run(desk, id).ask(request, number, key=str(number))
        except Rejected as error:
            answer = str(error)
        except StoreError:
            continue
        return note(folder, "answers", id, number, answer, os.getpid())


async def main(store, folder):
    async def keep_asking(id):
        await runtime.run(desk, id).start([])
        done = [number for run, number, *_ in notes(folder, "answers") if run == id]
        number = max([0, *done])
        while not (folder / "enough").exists():
            await ask(runtime, folder, id, number)
            number += 1

    async with Runtime(store=store, workflows=[desk], resources={Path: folder}) as runtime:
        await asyncio.gather(*map(keep_asking, RUNS))
        note(folder, "idle", os.getpid())
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
