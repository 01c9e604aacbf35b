"""Whether a message's arguments fit its handler, found out at the sender and remembered."""

import inspect
import traceback
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

from regrow.actors.actor import is_message, lacking, message_name
from regrow.actors.settings import Names
from regrow.storage.codec import signature_of

MOST_SHAPES = 256  # remembered for one message; one that takes `**fields` has no end of them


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
        takes = signature.replace(
            parameters=[_bare(each) for each in signature.parameters.values()],
            return_annotation=signature.empty,
        )
        advice = ""
        if "timeout" in kwargs and "timeout" not in signature.parameters:
            advice = " To limit the wait, use `async with asyncio.timeout(...)` around the call."
        return TypeError(f"{kind.__name__}.{name}{takes} cannot take this call: {error}.{advice}")
    return None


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
