"""Steps as users declare them: `step`, `Step` and `Retry`."""

import functools
import inspect
import sys
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import (
    Any,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from regrow.actors.actor import Actor
from regrow.actors.interrupt import enter
from regrow.actors.log import logger
from regrow.actors.policies import Backoff, Budget, Limits
from regrow.actors.settings import Options
from regrow.actors.units import (
    Amount,
    Duration,
    amounts,
    check_options,
    check_type,
    positive_seconds,
    whole,
)
from regrow.storage.codec import Codecs, Signature, signature_of
from regrow.storage.errors import DefinitionError, Rejected
from regrow.workflows.admission.accounts import Demand
from regrow.workflows.decorated import (
    AsyncCallable,
    any_call,
    is_async,
    is_decorated,
    signature_for,
)
from regrow.workflows.definition import Workflow
from regrow.workflows.replay.loop import user_site
from regrow.workflows.replay.request import BODY, Pending
from regrow.workflows.store.names import check_name

_P = ParamSpec("_P")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)


@dataclass(frozen=True)
class Retry:
    """How often a step is tried.

    `attempts` includes the first. A `Rejected`, a `DefinitionError` and an error that is not one of
    `on` are never retried.
    A death of the whole process mid-step uses no attempt, but after `interruptions` of them the
    run is stuck. `attempts=1, interruptions=1` means at most once.
    """

    attempts: int = 3
    backoff: Backoff = Backoff()  # noqa: RUF009 (it is frozen)
    on: tuple[type[Exception], ...] = (Exception,)
    interruptions: int = 5

    def __post_init__(self) -> None:
        whole(self.attempts, "Retry.attempts")
        whole(self.interruptions, "Retry.interruptions")
        check_type(self.backoff, "Retry.backoff", Backoff)
        given: object = self.on
        kinds = tuple(given) if isinstance(given, tuple | list) else (given,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise DefinitionError(f"Retry.on is {given!r}. Give a tuple of exception classes.")
        object.__setattr__(self, "on", kinds)

    def _covers(self, error: BaseException) -> bool:
        """Whether `error` earns another attempt, in a step, a subscription or a pipeline."""
        try:
            if isinstance(error, Rejected | DefinitionError):
                return False
            # The work's own CancelledError or SystemExit is a crash like any other.
            return enter(isinstance, (error, self.on), {}) or (
                Exception in self.on and not isinstance(error, Exception)
            )
        except Exception:  # from a metaclass's `__instancecheck__`
            logger("regrow.workflows").exception("Retry.on could not be checked against an error")
            return False


class StepOptions(TypedDict, total=False):
    name: str
    retry: Retry
    budget: Budget
    isolation: str
    interruptible: bool
    needs: Mapping[str, Amount]
    concurrency: int
    rate: tuple[int, Duration]
    cache: Duration


_RETRY = Retry()
_BUDGET = Budget()


class StepSpec:
    """A step's work and options, checked and in plain units."""

    def __init__(self, work: Callable[..., Any], options: StepOptions) -> None:
        check_options(options, "A step", StepOptions.__annotations__)
        self.work = work
        self.options = options
        self.is_class = isinstance(work, type)
        self.function = _function_of(work)
        self.is_async = self.is_class or is_async(work)
        self.is_decorated = is_decorated(self.function)
        self.name = check_name(options.get("name", getattr(work, "__name__", None)), "step", work)
        owner = f"Step {self.name!r}"
        self.retry = options.get("retry", _RETRY)
        check_type(self.retry, f"{owner}: retry", Retry)
        declared = getattr(work, "_regrow_settings", None) if self.is_class else None
        self.budget = options.get("budget", _BUDGET)
        check_type(self.budget, f"{owner}: budget", Budget)
        own = declared is not None and "budget" not in options
        self.limits: Limits = declared.limits if declared and own else Limits.of(self.budget)
        usual = getattr(work, "__regrow_isolation__", "loop" if self.is_async else "thread")
        self.isolation: str = options.get("isolation", usual)
        self.interruptible = bool(options.get("interruptible", False))
        lifetime = options.get("cache")
        self.cache = None if lifetime is None else positive_seconds(lifetime, f"{owner}: cache")
        self._check_isolation(owner)
        self.demand = self._demand(owner)
        self._options = Options("temporary", overrides={"limits": self.limits})

    def signature(self, codecs: Codecs) -> Signature:
        """How its arguments and result are stored."""
        if self.is_decorated:
            return signature_for(codecs, self.function, int(self.is_class))
        return codecs.signature(self.function, int(self.is_class))

    def actor_options(self, limits: Limits) -> Options:
        if limits is self.limits:
            return self._options
        return Options("temporary", overrides={"limits": limits})

    @property
    def at_most_once(self) -> bool:
        return self.retry.attempts == 1 and self.retry.interruptions == 1

    def _check_isolation(self, owner: str) -> None:
        if not isinstance(self.isolation, str) or not self.isolation:
            raise DefinitionError(
                f"{owner}: isolation is {self.isolation!r}. "
                "Give 'loop', 'thread', 'process' or the name of an executor."
            )
        if self.limits.time is None:
            raise DefinitionError(
                f"{owner} has Budget(time=None), so its run might never end. Give it a time."
            )
        if self.is_class and self.isolation != "loop":
            raise DefinitionError(
                f"{owner} is an actor class, which runs on the event loop. "
                f"Write a function for isolation={self.isolation!r}."
            )
        for limit in ("memory", "files"):
            if getattr(self.limits, limit) is not None and self.isolation in ("loop", "thread"):
                raise DefinitionError(
                    f"{owner} has a {limit} budget, which cannot be enforced inside the host's "
                    f"process. Add isolation='process', or declare needs={{'{limit}': ...}}."
                )

    def _demand(self, owner: str) -> Demand:
        needs = amounts(self.options.get("needs"), f"{owner}: needs")
        for name, limit in (("memory", self.limits.memory), ("files", self.limits.files)):
            if limit is not None:
                needs[name] = max(needs.get(name, 0.0), limit)
        concurrency = self.options.get("concurrency")
        if concurrency is not None:
            whole(concurrency, f"{owner}: concurrency")
        given: object = self.options.get("rate")
        rate = None
        if isinstance(given, tuple | list) and len(given) == 2:
            rate = whole(given[0], f"{owner}: rate"), positive_seconds(given[1], f"{owner}: rate")
        elif given is not None:
            raise DefinitionError(f"{owner}: rate is {given!r}. Give (starts, period), as (10, 1).")
        return Demand(self.name, needs, concurrency, rate)


def _function_of(work: object) -> Callable[..., Any]:
    """The function whose annotations say what the step takes and returns."""
    if isinstance(work, type):
        run = getattr(work, "run", None)
        if not issubclass(work, Actor) or not inspect.iscoroutinefunction(run):
            raise DefinitionError(
                f"To be a step, {work.__name__} must be an Actor with an `async def run`."
            )
        return run
    if isinstance(work, Step):
        raise DefinitionError(f"{work.name} is a step already. Change its options with .using().")
    if isinstance(work, Workflow):
        raise DefinitionError(
            f"{work.name} is a workflow, so it cannot be a step. To run it as a child, await it in "
            "another workflow's body, or give it to a graph's add()."
        )
    if not callable(work):
        raise DefinitionError(
            f"step() was given {work!r}. Give a function or an actor class, and options by keyword."
        )
    try:
        signature_of(work)
    except (TypeError, ValueError):  # a mock or a built-in function
        return any_call
    name = getattr(work, "__qualname__", "")
    owner = name.rpartition(".")[0]
    in_class = owner and not owner.endswith("<locals>") and inspect.isfunction(work)
    if inspect.ismethod(work) or (
        in_class and next(iter(signature_of(work).parameters), None) in ("self", "cls")
    ):
        raise DefinitionError(
            f"{name} is a method, and its instance cannot be stored. Write the step as a function "
            "that finds the object with context().resource(...), or as a class: step(TheClass)."
        )
    if inspect.isgeneratorfunction(work) or inspect.isasyncgenfunction(work):
        raise DefinitionError(f"{name} is a generator. A step returns one value, such as a list.")
    return work


class Step(AsyncCallable, Generic[_P, _R_co]):
    """In a workflow a call is recorded and runs as an actor; elsewhere it is a plain call."""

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
        return self._call(args, kwargs, user_site(sys._getframe(1)) if BODY.get() else None)

    async def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], site: str | None) -> _R_co:
        if (body := BODY.get()) is not None:
            return cast(_R_co, await body.call_step(self._spec, args, kwargs, site))
        _refuse_if_collected()
        result = self._plain(args, kwargs)
        return cast(_R_co, await result if inspect.isawaitable(result) else result)

    def _plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        work = self._spec.work
        return work().run(*args, **kwargs) if self._spec.is_class else work(*args, **kwargs)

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
    - `cache`: for how long any run may reuse the result of a call with the same arguments.
    """
    if work is None:
        check_options(options, "A step", StepOptions.__annotations__)
        return lambda work: Step(work, options)
    return Step(work, options)
