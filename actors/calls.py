"""What counts as a message, and whether a call fits its handler. The sender finds that out."""

import dis
import inspect
import traceback
from collections.abc import Mapping
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

from regrow.actors.settings import Names
from regrow.actors.units import suggestion
from regrow.storage.codec import signature_of

MOST_SHAPES = 256  # remembered for one message; one that takes `**fields` has no end of them


def is_async(function: object) -> bool:
    if type(function) is FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE:
        return True  # as `inspect` would find, in many more steps
    if inspect.iscoroutinefunction(function):
        return True
    # Before Python 3.13, `mock.create_autospec` puts a plain function around its AsyncMock.
    return inspect.isfunction(function) and inspect.iscoroutinefunction(vars(function).get("mock"))


def is_message(kind: type, name: str) -> bool:
    return not name.startswith(("_", "on_")) and is_async(getattr(kind, name, None))


def is_redefinition(one: type, other: type) -> bool:
    """Whether one `class` statement made both, as when a notebook's cell is run again."""
    names = [(kind.__module__, kind.__qualname__) for kind in (one, other)]
    return one is not other and names[0] == names[1]


def redefined(kind: type) -> str:
    return (
        f"{kind.__name__} has been defined again, as when a notebook's cell is run again, and an"
        " actor keeps the class that it was given. Spawn it anew, or make a new Runtime."
    )


def lacking(kind: type, name: str) -> TypeError:
    if inspect.isasyncgenfunction(getattr(kind, name, None)):
        return _generator(name)
    known = [each for each in dir(kind) if is_message(kind, each)]
    advice = suggestion(name, known)
    siblings: list[type] = type.__subclasses__(kind.__bases__[0])
    if any(is_redefinition(kind, each) and is_message(each, name) for each in siblings):
        advice = f" {redefined(kind)}"
    return TypeError(f"{kind.__name__} has no message {name!r}.{advice}")


def _generator(name: str) -> TypeError:
    return TypeError(
        f"{name} has a `yield`, and a message has one reply. Return a list, or tell each item to"
        " an actor whose Ref is an argument."
    )


def message_name(message: object, receiver: type | None) -> str:
    """The name that `message` is found by on a `receiver`, if the class of that is known."""
    name = getattr(message, "__name__", None)
    if receiver is not None and not (isinstance(name, str) and is_message(receiver, name)):
        name = _attribute_name(message, receiver) or name
    if not callable(message) or not isinstance(name, str):
        raise TypeError(f"{message!r} is no message. Pass the method itself: Counter.add")
    if name.startswith(("_", "on_")):
        raise TypeError(f"{name} is a hook or a private method, and cannot be sent as a message.")
    if inspect.isasyncgenfunction(message):
        raise _generator(name)
    if not is_async(message):
        raise TypeError(f"{name} is a plain def. Only an `async def` method is a message.")
    if receiver is not None and not is_message(receiver, name):
        raise lacking(receiver, name)
    return name


def _attribute_name(message: object, receiver: type) -> str | None:
    """For a handler whose `__name__` is another: a mock, or a decorator's own function."""
    function = message.__func__ if inspect.ismethod(message) else message
    for base in receiver.__mro__:
        for name, value in vars(base).items():
            if value is function and is_message(receiver, name):
                return name
    return None


def checked_name(
    message: Any, receiver: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> str:
    """As `message_name`, and a `TypeError` too if the receiver's handler takes other arguments."""
    if receiver is None:
        return message_name(message, None)
    names: Names = receiver._regrow_settings.names
    function = getattr(message, "__func__", message)  # a bound method would keep its actor alive
    shape = (len(args), *kwargs) if kwargs else len(args)
    try:
        return names[function][shape]
    except (KeyError, TypeError):
        name = message_name(message, receiver)
    if (error := misfit(receiver, name, args, kwargs)) is not None:
        raise error
    if inspect.isfunction(function):
        shapes = names.setdefault(function, {})
        if len(shapes) >= MOST_SHAPES:
            shapes.clear()
        shapes[shape] = name
    return name


def misfit(
    kind: type, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, inner: bool = False
) -> TypeError | None:
    """Why `kind` cannot take this call, if it cannot.

    A decorator may add or use up arguments, so only with `inner` is the function under it judged.
    """
    if not is_message(kind, name):
        return lacking(kind, name)
    handler = getattr(kind, name)
    declared = inspect.getattr_static(kind, name, None)
    if type(getattr(declared, "__func__", declared)) is not FunctionType:
        return None  # such as a mock
    if type(declared) is FunctionType:
        args = (None, *args)  # for `self`
    handler = getattr(handler, "_regrow_stands_for", handler)
    signature = signature_of(handler) if inner else _own_signature(handler)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        if not inner and _may_replace(kind, name):
            return None
        takes = signature.replace(
            parameters=[_bare(each) for each in signature.parameters.values()],
            return_annotation=signature.empty,
        )
        advice = ""
        if "timeout" in kwargs and "timeout" not in signature.parameters:
            advice = (
                " To limit the wait, use `ref.within(...)`, or `async with asyncio.timeout(...)`."
            )
        return TypeError(f"{kind.__name__}.{name}{takes} cannot take this call: {error}.{advice}")
    return None


def _may_replace(kind: type, name: str) -> bool:
    """Whether a method assigns `self.<name>`. The instance cannot say: it may not be there yet."""
    methods = (inspect.unwrap(f) for _, f in inspect.getmembers_static(kind, inspect.isfunction))
    steps = chain.from_iterable(map(dis.get_instructions, filter(inspect.isfunction, methods)))
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)


def misfit_under_decorator(
    kind: type, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], error: TypeError
) -> bool:
    """Whether `error` only says that a decorator passed on arguments which do not fit."""
    handler: Any = getattr(kind, name, None)
    if not hasattr(handler, "__wrapped__") or not is_message(kind, name):
        return False
    inner = inspect.unwrap(handler)
    if not inspect.isfunction(inner) or not error.args or type(error.args[0]) is not str:
        return False
    frames = traceback.walk_tb(error.__traceback__)
    return (
        error.args[0].startswith(f"{inner.__qualname__}() ")
        and all(frame.f_code is not inner.__code__ for frame, _ in frames)
        and misfit(kind, name, args, kwargs, inner=True) is not None
    )


def _own_signature(handler: Any) -> inspect.Signature:
    """That of its code alone, without what a decorator has copied from the function under it."""
    function = getattr(handler, "__func__", handler)
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return inspect.signature(bare if function is handler else MethodType(bare, handler.__self__))


def _bare(parameter: inspect.Parameter) -> inspect.Parameter:
    """Without the annotation and the default, which may be long, or a secret."""
    default = parameter.empty if parameter.default is parameter.empty else ...
    return parameter.replace(annotation=parameter.empty, default=default)
