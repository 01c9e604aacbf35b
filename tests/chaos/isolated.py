"""Steps that run in a worker process and in WebAssembly. That process imports only this module."""

import time
import uuid

from regrow import Backoff, Budget, Retry, Stream, context, step, wasm_function

# Kills come so often that any work may meet many, through no fault of its own.
RETRY = Retry(1_000, Backoff(0.02, 0.5), interruptions=1_000)
_SQUARE = b"""(module (func (export "square") (param i64) (result i64)
    (i64.mul (local.get 0) (local.get 0))))"""

pages = Stream[str]("pages")


@step(retry=RETRY, isolation="process")
async def render() -> str:
    receipt = uuid.uuid4().hex
    for number in range(3):
        await context().write(pages, f"{receipt} {number}")
        time.sleep(0.01)
    return receipt


@step(retry=RETRY, budget=Budget(fuel=10_000))
@wasm_function(_SQUARE)
def square(number: int) -> int:
    raise NotImplementedError
