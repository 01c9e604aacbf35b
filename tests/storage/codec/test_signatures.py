import functools
import inspect
from decimal import Decimal

import msgspec
import pytest

from regrow.storage.codec import Codecs, plain
from regrow.storage.errors import EncodingError
from tests.storage.codec.samples import Line, half_typed


def everything(self, a: int, /, b: Decimal = Decimal(1), *rest: Line, c: int = 0, **more: set[int]):
    pass


def simple(self, a: int, b: int = 2, c: int = 3) -> Decimal: ...


def mark(function, *args, today=None, **kwargs):
    blob = Codecs().signature(function).encode(args, kwargs, "It")
    return Codecs().signature(today or function).fingerprint(blob)


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (everything, (1,), {}),
        (everything, (1,), {"c": 2, "b": Decimal(2)}),
        (everything, (1, Decimal(2), Line("a")), {"a": {1}, "rest": {2}}),
        (simple, (1, 2, 3), {}),
        (simple, (), {"c": 1, "a": 2}),
    ],
)
def test_a_call_comes_back_bound_as_it_was(function, args, kwargs):
    signature = Codecs().signature(function, skip=1)
    back_args, back_kwargs = signature.decode(signature.encode(args, kwargs, "It"), "It")
    bind = functools.partial(inspect.signature(function).bind, None)
    assert bind(*back_args, **back_kwargs) == bind(*args, **kwargs)


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, 3, 4), {}), ((1,), {"a": 1}), ((1,), {"d": 1})]
)
def test_a_call_that_does_not_bind_is_a_type_error(args, kwargs):
    with pytest.raises(TypeError, match=r"simple\(\)"):
        Codecs().signature(simple, skip=1).encode(args, kwargs, "It")


def test_arguments_are_stored_by_name_and_refused_by_path():
    signature = Codecs().signature(everything, skip=1)
    assert plain(signature.encode((1,), {"c": 2}, "It"), "It") == {"a": 1, "c": 2}
    with pytest.raises(EncodingError, match=r"`rest\[0\].sku` is an int"):
        signature.encode((1, Decimal(1), Line(5)), {}, "It")
    assert signature.from_plain([1, "2.5"], {"x": [1]}, "It") == ((1, Decimal("2.5")), {"x": {1}})


def test_an_unresolvable_annotation_fails_only_the_calls_that_need_it():
    signature = Codecs().signature(half_typed)
    assert signature.decode(signature.encode((1, None), {}, "It"), "It") == ((1,), {})
    with pytest.raises(EncodingError, match=r"`missing` .* 'Undefined' is not defined"):
        signature.encode((1, 2), {}, "It")


def test_fingerprints_ignore_order_and_spelling_and_nothing_else():
    def f(a: set[int], b: dict[str, float], c: list[int] | None = None): ...

    nan = float("nan")
    first = mark(f, {0, 8}, {"x": nan, "y": 1})
    assert {first} == {mark(f, b={"y": 1.0, "x": -nan}, a={8, 0}, c=None)}
    assert first != mark(f, {0, 8}, {"x": 1, "y": nan})
    assert mark(f, set(), {}, [1, 2]) != mark(f, set(), {}, [2, 1])


def test_fingerprints_ignore_a_new_field_or_parameter_with_a_default():
    wider = msgspec.defstruct("Line", [("sku", str), ("count", int), ("note", str, "")])

    def old(line: Line): ...
    def new(line: wider, rush: bool = False): ...

    stored = mark(old, Line("a"), today=new)
    assert stored == mark(new, wider("a", 1), rush=False)
    assert stored != mark(new, wider("a", 1), rush=True)
    assert stored != mark(new, wider("a", 1, "gift"))


def test_a_call_that_no_longer_decodes_has_a_fingerprint_of_its_own():
    def old(count: int = 1): ...
    def new(amount: int = 1): ...

    assert len({mark(old, 1, today=new), mark(old, 2, today=new), mark(new, 1)}) == 3
    with pytest.raises(EncodingError, match="argument 'count'"):
        Codecs().signature(new).decode(Codecs().signature(old).encode((1,), {}, "It"), "It")
