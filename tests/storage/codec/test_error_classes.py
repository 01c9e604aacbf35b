"""A stored error comes back as the class that was raised, and never as another of its name."""

import gc
import sys
import types

import pytest

import regrow
from regrow import Rejected, StepFailed
from regrow.storage.codec import decode_error, encode_error, plain
from tests.release.kinds import ERRORS, regrow_error

SHOP = """
from dataclasses import dataclass
from regrow import Rejected

@dataclass
class Sum:
    cents: int

class CardRefused(Rejected): ...
class CardExpired(CardRefused): ...

def make(name=None):
    class Made(Rejected): ...
    Made.__name__ = name or "Made"
    return Made

First, Second = make(), make()
"""


@pytest.fixture
def load(monkeypatch):
    def load(name, source=SHOP):
        module = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(source, vars(module))
        return module

    return load


@pytest.fixture
def stored_by(load, monkeypatch):
    """The blob of an error from a module that is gone afterwards."""

    def stored_by(name, make, source=SHOP):
        blob = encode_error(make(load(name, source)))
        monkeypatch.undo()
        gc.collect()
        return blob

    return stored_by


@pytest.mark.parametrize(("then", "now"), [("__main__", "shop"), ("shop", "__main__")])
def test_a_script_that_is_started_in_another_way_still_knows_its_errors(then, now, stored_by, load):
    blob = stored_by(then, lambda shop: shop.CardRefused(shop.Sum(5)))
    shop = load(now)
    back = decode_error(blob)
    assert (type(back), back.args) == (shop.CardRefused, (shop.Sum(5),))


def test_of_two_other_classes_of_its_name_it_becomes_neither(stored_by, load):
    blob = stored_by("shop", lambda shop: shop.CardRefused())
    load("billing"), load("shipping")
    assert type(decode_error(blob)) is Rejected


def test_a_class_that_a_reload_has_replaced_does_not_count(stored_by, load):
    blob = stored_by("__main__", lambda shop: shop.CardRefused())
    replaced, shop = load("shop"), load("shop")
    assert type(decode_error(blob)) is shop.CardRefused is not replaced.CardRefused


def test_one_whose_class_is_not_loaded_is_still_caught_as_its_base(stored_by, load):
    blob = stored_by("shop", lambda shop: shop.CardExpired("in May"))
    shop = load("shop", SHOP.replace("class CardExpired", "class Other"))
    back = decode_error(blob)
    assert (type(back), str(back)) == (shop.CardRefused, "in May")


def test_classes_that_one_function_made_are_told_apart(load):
    shop = load("shop")
    classes = [shop.First, shop.Second, shop.make("Third"), shop.make("Fourth")]
    assert [type(decode_error(encode_error(cls()))) for cls in classes] == classes


def test_a_users_class_never_becomes_regrows_of_the_same_name(stored_by):
    source = "from regrow import Rejected\nclass CircuitOpen(Rejected): ..."
    blob = stored_by("shop", lambda shop: shop.CircuitOpen(), source)
    assert type(decode_error(blob)) is Rejected is not regrow.CircuitOpen


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_of_regrow_is_stored_the_same_wherever_its_class_moves(name, monkeypatch):
    cls = regrow_error(name)
    blob = encode_error(cls.__new__(cls, "text"))
    monkeypatch.setattr(cls, "__module__", "regrow.elsewhere")
    monkeypatch.delattr(sys.modules.get(plain(blob, "It")["module"]), name, raising=False)
    assert encode_error(cls.__new__(cls, "text")) == blob
    assert type(decode_error(blob)) is cls


def test_a_users_subclass_of_an_error_of_regrow_keeps_its_base(stored_by):
    source = "from regrow import StepFailed\nclass Gone(StepFailed): ..."
    assert type(decode_error(stored_by("shop", lambda shop: shop.Gone(), source))) is StepFailed
