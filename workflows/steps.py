"""Steps as users declare them: `step` and `Step`."""

import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from typing import (
    Any,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from regrow.actors.interrupt import enter
from regrow.actors.units import (
    check_options,
)
from regrow.workflows.replay.request import BODY, Pending
from regrow.workflows.replay.sites import own_site
from regrow.workflows.replay.tasks import one_call
from regrow.workflows.specs import Definition, StepOptions, StepSpec

_P = ParamSpec("_P")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)

_body = BODY.get  # Python binds the method of an imported name anew at each call


class Step(Definition, Generic[_P, _R_co]):
    """In a workflow a call is recorded and runs as an actor; elsewhere it is a plain call."""

    _spec: StepSpec

    def __init__(self, work: Callable[..., Any], options: StepOptions) -> None:
        self._spec = StepSpec(work, options)
        self.__name__ = self._spec.name
        functools.update_wrapper(self, work, updated=())

    @property
    def name(self) -> str:
        """What the journal and the history call it."""
        return self._spec.name

    def using(self, **options: Unpack[StepOptions]) -> Self:
        """The same work, with these options changed."""
        return type(self)(self._spec.work, self._spec.options | options)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Pending[_R_co]:
        # Under `gather` the caller's frame is gone by the time the coroutine runs.
        return self._call(args, kwargs, own_site(sys._getframe(1)) if _body() else None)

    @one_call
    async def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], site: str | None) -> _R_co:
        if (body := _body()) is not None:
            recorded: _R_co = await body.call_step(self._spec, args, kwargs, site)
            return recorded
        _refuse_if_collected()
        result = self._plain(args, kwargs)
        return cast(_R_co, await result if inspect.isawaitable(result) else result)

    def _plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        work = self._spec.work
        return enter(enter(work, (), {}).run if self._spec.is_class else work, args, kwargs)

    def __repr__(self) -> str:
        return f"<step {self.name}>"


def _refuse_if_collected() -> None:
    """The collector runs the `finally` blocks of a body whose runtime was never closed."""
    error = sys.exception()
    if (
        isinstance(error, GeneratorExit)
        and error.__traceback__ is not None
        and error.__traceback__.tb_frame.f_code.co_flags & inspect.CO_COROUTINE
    ):
        raise GeneratorExit


class _StepActor(Protocol[_P, _R_co]):
    async def run(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...


class _StepDecorator(Protocol):
    @overload
    def __call__(self, work: type[_StepActor[_P, _R]], /) -> Step[_P, _R]: ...
    @overload
    def __call__(self, work: Callable[_P, Coroutine[Any, Any, _R]], /) -> Step[_P, _R]: ...
    @overload
    def __call__(self, work: Callable[_P, _R], /) -> Step[_P, _R]: ...


@overload
def step(work: type[_StepActor[_P, _R]], /, **options: Unpack[StepOptions]) -> Step[_P, _R]: ...
@overload
def step(
    work: Callable[_P, Coroutine[Any, Any, _R]], /, **options: Unpack[StepOptions]
) -> Step[_P, _R]: ...
@overload
def step(work: Callable[_P, _R], /, **options: Unpack[StepOptions]) -> Step[_P, _R]: ...
@overload
def step(**options: Unpack[StepOptions]) -> _StepDecorator: ...
def step(work: Any = None, /, **options: Unpack[StepOptions]) -> object:
    """Make a step of a function, or of an actor class with a `run` message.

    - `name`: in the store; the function's or class's own name by default.
    - `retry`, `budget`: how often it is tried, and the limits on each attempt.
    - `isolation`: "loop" (the default for `async def`), "thread" (for `def`), "process", or an
      executor's name.
    - `interruptible`: a cancel stops it mid-attempt. By default the attempt finishes first.
    - `needs`: what it holds while it runs, out of the run's and the runtime's `capacity`.
    - `concurrency`, `rate`: calls at once, and `(starts, period)`, over all runs of this process.
    - `limits`: each attempt takes a permit of these `Limit`s, which hold over all processes.
    - `cache`: for how long any run may reuse the result of a call with the same arguments.
    - `match`: a function of its arguments. The journal keeps and compares the plain data that it
      returns, in their place. On the loop or in a thread they are then shared, and may be anything.
    """
    if work is None:
        check_options(options, "A step", StepOptions.__annotations__)
        return lambda work: Step(work, options)
    return Step(work, options)
