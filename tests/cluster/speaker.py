"""A worker whose runs write to a stream, and whose readers note each item in the ledger."""

import asyncio

from regrow import Flow, Retry, Runtime, Stream, context, step, workflow
from tests.cluster.ledger import Ledger

PARTS, WORDS = 4, 25
words = Stream[str]("words")


@step(retry=Retry(interruptions=20))
async def speak(part: int) -> None:
    ctx = context()
    for word in range(WORDS):
        if word == WORDS // 2:
            await ctx.resource(Ledger).stand_at(f"part {part}", ctx.run_id)
        await ctx.write(words, f"{part}.{word}")
        await asyncio.sleep(0.002)


@workflow
async def speech(flow: Flow) -> None:
    for part in range(PARTS):
        flow.write(words, f"part {part}")
        await speak(part)


class Speaker:
    def __init__(self, store, folder):
        self.ledger = Ledger(folder)
        self.runtime = Runtime(store=store, workflows=[speech], resources={Ledger: self.ledger})

    async def open(self):
        await self.runtime.__aenter__()

    async def start(self, id):
        await self.runtime.run(speech, id).start()

    async def follow(self, id, after):
        async for item in self.runtime.run(speech, id).read(words, after):
            self.ledger.note("read", id, item.position, item.value, item.call, item.attempt)

    async def stored(self, id):
        reading = self.runtime.run(speech, id).read(words)
        return [(each.position, each.value, each.call, each.attempt) async for each in reading]
