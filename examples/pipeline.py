"""A pipeline: validate, transform, enrich and output, with each stage at its own pace."""

import asyncio
import logging
from collections.abc import Iterator

import msgspec

from regrow import Backoff, Budget, Pipeline, Rejected, Retry, Runtime


class Reading(msgspec.Struct):
    sensor: int
    celsius: float
    room: str = ""


def lines() -> Iterator[str]:
    yield "# sensor,fahrenheit"
    for n in range(1, 21):
        yield f"{n},{'??' if n == 13 else 60 + n}"


def validate(line: str) -> bool:
    return not line.startswith("#")


def transform(line: str) -> Reading:
    sensor, fahrenheit = line.split(",")
    if not fahrenheit.isdigit():
        raise Rejected(f"sensor {sensor} sent no number")
    return Reading(int(sensor), round((int(fahrenheit) - 32) / 1.8, 1))


fails_once = {7}


async def enrich(reading: Reading) -> Reading:
    """Stands for a call to a slow service, which fails the first time that it is asked for 7."""
    await asyncio.sleep(0.01 * (reading.sensor % 3))
    if reading.sensor in fails_once:
        fails_once.clear()
        raise ConnectionError("the service hung up")
    return Reading(reading.sensor, reading.celsius, f"room {100 + reading.sensor}")


async def output(readings: list[Reading]) -> None:
    print(f"wrote {len(readings)} readings, from {readings[0].room} to {readings[-1].room}")


async def main() -> None:
    retry = Retry(attempts=3, backoff=Backoff(first=0.01))
    pipeline = (
        Pipeline("readings", lines(), ordered=True)
        .filter(validate)
        .map(transform)
        .map(enrich, concurrency=8, retry=retry, budget=Budget(time=10))
        .batch(8, within=2)
        .map(output)
    )
    async with Runtime() as runtime:
        await pipeline.run(runtime)
        for letter in runtime.dead_letters():
            print(f"set aside {letter.args[0]!r}: {letter.reason}")
    for name, stage in pipeline.stats().items():
        counts = f"in {stage.received:2}  out {stage.passed:2}  failed {stage.failed}"
        print(f"{name:10} {counts}  retries {stage.retries}  busy {stage.busy:.3f} s")


if __name__ == "__main__":
    logging.disable()  # else the worker's crash is logged with its traceback
    asyncio.run(main())
