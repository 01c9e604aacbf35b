"""Functions that a worker process can import without the tests."""

import os
from dataclasses import dataclass

from regrow import Stream, context


@dataclass
class Token:
    text: str
    count: int


numbers = Stream[int]("numbers")
tokens = Stream[Token | str]("tokens")


def count(up_to: int) -> None:
    for number in range(up_to):
        context().write(numbers, number)
    context().write(tokens, Token("last", up_to))


async def count_async(up_to: int) -> None:
    for number in range(up_to):
        await context().write(numbers, number)
    await context().write(tokens, Token("last", up_to))


def fail_once() -> None:
    context().write(numbers, context().attempt)
    if context().attempt == 1:
        os._exit(1)


def write_to_each(streams: int) -> None:
    for number in range(streams):
        context().write(Stream[int](f"s{number}"), number)
