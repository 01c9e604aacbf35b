import asyncio
import gc
import json
import threading
from dataclasses import dataclass
from decimal import Decimal

import pytest

from regrow.actors.errors import BudgetExceeded
from regrow.storage.codec import decode_error, describe_error, encode_error
from regrow.storage.errors import RegrowError, Rejected
from tests.storage.codec.samples import Colour, Line


def again(error):
    return decode_error(encode_error(error))


def test_a_rejection_comes_back_as_its_own_class_without_init():
    class Declined(Rejected):
        def __init__(self, *, amount):
            super().__init__("declined", amount)
            self.parts = {Colour.RED: (Line("tea"), {2**200})}
            self.lock = threading.Lock()

    error = Declined(amount=Decimal("1.50"))
    back = again(error)
    assert type(back) is Declined
    assert (back.args, back.parts, back.lock) == (error.args, error.parts, repr(error.lock))


def test_a_rejection_may_be_a_frozen_dataclass_with_slots():
    @dataclass(frozen=True, slots=True)
    class Short(Rejected):
        missing: int

    assert again(Short(missing=3)) == Short(missing=3)


def test_a_rejection_whose_class_is_gone_is_a_plain_one():
    blob = encode_error(type("Vanished", (Rejected,), {"__str__": lambda self: "too late"})())
    gc.collect()
    back = decode_error(blob)
    assert (type(back), str(back)) == (Rejected, "too late")
    assert describe_error(blob)[:2] == ("Vanished", "too late")


@pytest.mark.parametrize(
    "error",
    [
        BudgetExceeded("Too long.", "cpu"),
        KeyError(("a", 1)),
        TimeoutError(),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("bad", ("a.py", 1, 2, "x")),
        ValueError("\udc80"),
        ExceptionGroup("both", [Rejected(1), ExceptionGroup("inner", [OSError("a")])]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_builtin_and_regrow_errors_come_back_as_themselves(error):
    back = again(error)
    assert (repr(back), str(back), vars(back)) == (repr(error), str(error), vars(error))


@pytest.mark.parametrize(
    "error", [json.JSONDecodeError("bad", "", 0), SystemExit(3), asyncio.CancelledError("now")]
)
def test_any_other_error_is_a_stand_in_that_shows_its_name(error):
    back = again(again(error))
    assert isinstance(back, Exception) and not isinstance(back, RegrowError | Rejected)
    assert str(back) == f"{type(error).__name__}: {error}"


def test_the_cause_notes_and_traceback_are_kept_however_often_it_is_stored():
    with pytest.raises(Rejected) as caught:
        try:
            int("seven")
        except ValueError as error:
            raise Rejected("no number") from error
    caught.value.add_note("in row 3")
    first = again(caught.value)
    back = again(first)
    assert back.__notes__ == first.__notes__
    assert back.__notes__[0] == "in row 3" and "raise Rejected(" in back.__notes__[1]
    assert type(back.__cause__) is ValueError and 'int("seven")' in back.__cause__.__notes__[0]
    text = describe_error(encode_error(back))[2]
    assert text.index('int("seven")') < text.index("direct cause") < text.index("raise Rejected(")


def test_an_error_is_stored_whatever_it_holds():
    class Awkward(Rejected):
        def __repr__(self):
            raise RuntimeError

        __str__ = __repr__

    error = Awkward("x" * 20_000_000)
    error.__cause__ = error.itself = error
    error.code = 7
    blob = encode_error(error)
    assert len(blob) < 100_000
    assert type(decode_error(blob)) is Awkward and decode_error(blob).code == 7
