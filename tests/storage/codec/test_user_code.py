"""Whatever a value's own code raises, the codec raises only `EncodingError`."""

import asyncio
from dataclasses import dataclass, field, make_dataclass

import pytest

from regrow import EncodingError
from regrow.actors.interrupt import Interrupt
from regrow.storage.codec import Codecs


class Unprintable(Exception):
    def __str__(self):
        raise self


def getter(fail):
    @dataclass
    class Row:
        name: str

    row = Row("a")
    Row.name = property(fail)
    return lambda: Codecs().value(list[Row]).encode([row], "It"), r"`\[0\].name`"


def hook(fail):
    @dataclass
    class Row:
        name: str

    row = Row("a")
    Row.__post_init__ = fail
    return lambda: Codecs().value(dict[str, Row]).encode({"k": row}, "It"), r"`\[\.\.\.\]`"


def hashing(fail):
    row = make_dataclass("Row", [("name", str)], frozen=True)
    codec = Codecs().value(tuple[set[row]])
    blob = codec.encode(({row("a")},), "It")
    row.__hash__ = fail
    return lambda: codec.decode(blob, "It"), r"`\[0\]`"


def factory(fail):
    row = make_dataclass("Row", [("name", str, field(default_factory=fail))])
    return lambda: Codecs().value(list[row]).from_plain([{}], "It"), r"`\[0\]`"


def failing(error):
    def fail(*args):
        raise error

    return fail


PLACES = pytest.mark.parametrize("place", [getter, hook, hashing, factory])


@PLACES
@pytest.mark.parametrize(
    "kind", [KeyError, RecursionError, Unprintable, SystemExit, asyncio.CancelledError]
)
def test_an_error_of_a_values_own_code_is_the_cause_of_an_encoding_error(place, kind):
    work, path = place(failing(error := kind()))
    with pytest.raises(EncodingError, match=f"{path}.*{kind.__name__}") as raised:
        work()
    assert raised.value.__cause__ is error


@PLACES
@pytest.mark.parametrize("kind", [KeyboardInterrupt, Interrupt])
def test_an_interrupt_passes_through_the_codec(place, kind):
    work, _ = place(failing(kind("stop")))
    with pytest.raises(kind):
        work()
