"""The codec's forms in a real store, and from the command line."""

import json
import shutil
import subprocess
import sys
from decimal import Decimal

import pytest

from regrow import Flow, Runtime, Signal, workflow
from regrow.runtime.admin import commands
from regrow.runtime.inspection.visiting import writing
from tests.release import kinds
from tests.release.program import STORES, World
from tests.release.values import RESERVED
from tests.storage.codec.samples import GiftLine, Line


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_rows_that_their_own_release_could_not_read_are_read(store):
    shutil.copy(STORES / "format-1-kinds.db", store)
    async with kinds.runtime_on(store, World(frozen=False)) as runtime:
        for field in RESERVED.__struct_fields__:
            state = await runtime.entity(kinds.Holder, field).ask(kinds.Holder.read)
            assert getattr(state, field) == getattr(RESERVED, field)


paid = Signal[Decimal]("paid")


@workflow
async def quote(flow: Flow, price: Decimal) -> tuple[dict, Line]:
    return {"price": price}, GiftLine("tea")


@workflow
async def collect(flow: Flow) -> str:
    return str(await flow.wait(paid))


@pytest.mark.slow
def test_regrow_run_takes_the_digits_as_typed_and_prints_any_value():
    command = [sys.executable, "-m", "regrow", "run", "-q", f"{__name__}:quote", "19.90"]
    prices, line = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert prices == {"price": "19.90"} and line["$class"].endswith(":GiftLine")


async def test_an_operators_signal_keeps_the_digits_as_typed(store):
    digits = "1234567890123456789.10"
    async with Runtime(store=store, workflows=[collect]) as runtime:
        run = await runtime.run(collect, "a").start()
        async with writing(str(store)) as writer:
            value = commands.parse_json(digits.encode(), "It")
            await commands.signal(writer, "a", "paid", value, "an operator", 0)
        assert await run.result() == digits
