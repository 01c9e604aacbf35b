"""Stand-ins for steps and actors, which answer from a script and remember their calls."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from regrow.actors.actor import Actor
from regrow.actors.calls import is_message, message_name
from regrow.actors.units import Duration, check_type, seconds
from regrow.runtime.runtime import Runtime
from regrow.storage.codec import signature_of
from regrow.storage.errors import DefinitionError
from regrow.workflows.steps import Step

_A = TypeVar("_A")


@dataclass(frozen=True)
class Call:
    """One call that a fake step or a `Probe` took.

    `arguments` holds each by its parameter's name, however it was passed, with defaults filled in.
    """

    name: str
    arguments: Mapping[str, Any]


def _call_of(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Call:
    bound = signature_of(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return Call(name, dict(bound.arguments))


def _as_it_is(argument: Any) -> object:
    """Under `match` a step shares the body's own history, which goes on growing."""
    return argument.copy() if type(argument) in (list, dict, set) else argument


class _Script:
    def __init__(self, outcomes: Sequence[object]) -> None:
        self._left = list(outcomes) or [None]

    async def play(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        outcome = self._left.pop(0) if len(self._left) > 1 else self._left[0]
        if isinstance(outcome, BaseException):
            raise outcome.with_traceback(None)
        if isinstance(outcome, type) and issubclass(outcome, BaseException):
            raise outcome
        result = outcome(*args, **kwargs) if callable(outcome) else outcome
        return await result if inspect.isawaitable(result) else result


class Fake:
    """From now on, `runtime` answers each attempt of `step` with the next of `outcomes`.

    The last one repeats. An exception is raised, a function is called with the step's arguments,
    and anything else is the result. Retries, budgets and the journal work as usual, and the result
    must fit the step's annotation. As a `with` block, it brings the real step back at the end.
    """

    calls: list[Call]
    """One for each attempt, oldest first."""

    def __init__(self, runtime: Runtime, step: Step[..., object], *outcomes: object) -> None:
        check_type(runtime, "The runtime of a Fake", Runtime)
        if not isinstance(step, Step):
            raise DefinitionError(
                f"A Fake stands in for a step, and {step!r} is none. For an actor, use a Probe."
            )
        self.calls = []
        self._name, self._shares_arguments = step.name, step._spec.shares_arguments
        function = step._spec.function
        self._function = functools.partial(function, None) if step._spec.is_class else function
        self._script = _Script(outcomes)
        self._substitutes = runtime._plan.substitutes
        self._before = self._substitutes.get(step.name)
        self._substitutes[step.name] = self._attempt

    async def _attempt(self, /, *args: object, **kwargs: object) -> object:
        call = _call_of(self._name, self._function, args, kwargs)
        if self._shares_arguments:
            call = Call(call.name, {name: _as_it_is(one) for name, one in call.arguments.items()})
        self.calls.append(call)
        return await self._script.play(args, kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._before is None:
            self._substitutes.pop(self._name, None)
        else:
            self._substitutes[self._name] = self._before


class Probe(Generic[_A]):
    """The factory of an actor that takes the messages of `kind`, a class or a Protocol.

    Give it to `runtime.spawn` or a `Child`. None of `kind`'s own code runs. Each message is noted,
    and answered with `None` or as `answer` says. What it has noted outlasts restarts.
    """

    calls: list[Call]
    """The messages that it has taken, oldest first."""

    def __init__(self, kind: Callable[..., _A]) -> None:
        names = [each for each in dir(kind) if isinstance(kind, type) and is_message(kind, each)]
        if not names or not isinstance(kind, type):
            raise DefinitionError(
                f"{kind!r} has no messages to probe. Give an Actor class, or a Protocol with"
                " `async def` methods."
            )
        self.calls = []
        self._kind: type = kind
        self._scripts: dict[str, _Script] = {}
        self._expected = 0
        self._waiters: list[asyncio.Future[None]] = []
        members: dict[str, object] = {name: self._handler(name) for name in names}
        for inherited in ("__init__", "on_start", "on_stop", "on_exit"):
            members[inherited] = getattr(Actor, inherited)
        protocol = getattr(kind, "_is_protocol", False)
        bases = (kind,) if issubclass(kind, Actor) else (Actor,) if protocol else (kind, Actor)
        self._class: Callable[[], _A] = type(kind.__name__, bases, members)

    def __call__(self) -> _A:
        return self._class()

    def answer(self, message: Callable[..., Any], *outcomes: object) -> None:
        """Answer `message` with each of `outcomes` in turn, as a `Fake` does."""
        self._scripts[message_name(message, self._kind)] = _Script(outcomes)

    async def expect(
        self, message: Callable[..., Any] | None = None, *, timeout: Duration = 10.0
    ) -> Call:
        """The oldest message that no `expect` has returned yet, once there is one.

        Raises `AssertionError` if it is not `message`, or if none comes within `timeout`.
        """
        name = None if message is None else message_name(message, self._kind)
        limit, who = seconds(timeout, "timeout"), f"The probe of {self._kind.__name__}"
        try:
            async with asyncio.timeout(limit):
                while self._expected == len(self.calls):
                    self._waiters.append(asyncio.get_running_loop().create_future())
                    await self._waiters[-1]
        except TimeoutError:
            raise AssertionError(f"{who} got no {name or 'message'} in {limit:g} s.") from None
        call = self.calls[self._expected]
        self._expected += 1
        if name not in (None, call.name):
            raise AssertionError(f"{who} expected {name}, and got {call}.")
        return call

    def _handler(self, name: str) -> Callable[..., Any]:
        original = getattr(self._kind, name)

        @functools.wraps(original, updated=())
        async def handle(actor: object, /, *args: object, **kwargs: object) -> object:
            self.calls.append(_call_of(name, functools.partial(original, actor), args, kwargs))
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
            script = self._scripts.get(name)
            return None if script is None else await script.play(args, kwargs)

        handle._regrow_stands_for = original  # type: ignore[attr-defined]
        return handle
