"""One process of the shop. It carries out the jobs that it is sent, until a signal ends it."""

import asyncio
import logging
import traceback
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy.ext.asyncio import create_async_engine

from regrow import Encryption, StoreError, serve
from tests.chaos import ledger
from tests.chaos.jobs import job
from tests.chaos.ledger import note
from tests.chaos.shop import Shop

KEEP = 30  # seconds, which must be longer than any job is held up
_LONGEST_TEXT = 3_500  # so that a note is one atomic write


class Settings(NamedTuple):
    seed: str
    store: str
    database: str
    key: bytes | None

    def shop(self):
        return Shop(create_async_engine(self.database, pool_pre_ping=True))

    def open(self, shop, **options):
        return shop.open(self.store, encryption=self.key and Encryption(self.key), **options)


class _ToLedger(logging.Handler):
    def emit(self, record):
        text = self.format(record)
        if len(text) > _LONGEST_TEXT:
            text = f"{text[:500]}\n...{text[500 - _LONGEST_TEXT :]}"
        note("log", value=(record.name, record.levelname, text))


async def _carry_out(work, done):
    try:
        await work.carry_out(done)
    except Exception:
        note("failed", work.id, traceback.format_exc()[-_LONGEST_TEXT:])


async def _work(settings, orders):
    shop, sent = settings.shop(), asyncio.Queue()

    def receive():
        try:
            sent.put_nowait(orders.recv())
        except EOFError:
            raise SystemExit("The process that started this one has gone.") from None

    asyncio.get_running_loop().add_reader(orders.fileno(), receive)
    try:
        async with settings.open(shop, keep=KEEP, shutdown=2), asyncio.TaskGroup() as jobs:
            note("ready")
            while True:
                number, done = await sent.get()
                jobs.create_task(_carry_out(job(settings.seed, number, shop), done))
    finally:
        await shop.engine.dispose()


def main(settings, orders, notes):
    ledger.pipe = notes
    logging.getLogger().addHandler(_ToLedger())
    try:
        with suppress(StoreError):  # it opened or closed during an outage
            serve(lambda: _work(settings, orders))
    except Exception:
        note("failed", "a worker", traceback.format_exc()[-_LONGEST_TEXT:])
