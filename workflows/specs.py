"""Steps and workflows as the engine knows them: their code and their checked options."""

import inspect
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypedDict
from weakref import WeakSet

from regrow.actors.actor import Actor
from regrow.actors.interrupt import enter
from regrow.actors.log import logger
from regrow.actors.policies import Backoff, Budget, Limit, Limits, check_limits, starts_and_period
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
from regrow.workflows.decorated import is_async, is_decorated, layers, may_block, signature_for
from regrow.workflows.errors import RetryAfter
from regrow.workflows.match import check_match
from regrow.workflows.store.names import check_name
from regrow.workflows.store.records import StartCommand

_DEFINED = itertools.count()


async def _any_call(*args: Any, **kwargs: Any) -> Any:
    """Stands for a callable that does not say what it takes."""


class Definition:
    """A `Step` or a `Workflow`, which is the user's handle on a spec."""

    _spec: "StepSpec | WorkflowSpec"

    # `inspect.iscoroutinefunction` on Python 3.11 goes by these attributes alone.
    __code__ = _any_call.__code__
    __defaults__ = __kwdefaults__ = None


@dataclass(frozen=True)
class Retry:
    """How often a step is tried.

    `attempts` includes the first. A `Rejected`, a `DefinitionError` and an error that is not one of
    `on` are never retried. `when` is asked about the others, and says whether to try again.
    A death of the whole process mid-step uses no attempt, but after `interruptions` of them the
    run is stuck. `attempts=1, interruptions=1` means at most once.
    """

    attempts: int = 3
    backoff: Backoff = Backoff()  # noqa: RUF009 (it is frozen)
    on: tuple[type[Exception], ...] = (Exception,)
    interruptions: int = 5
    when: Callable[[Exception], bool] | None = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        whole(self.attempts, "Retry.attempts")
        whole(self.interruptions, "Retry.interruptions")
        check_type(self.backoff, "Retry.backoff", Backoff)
        object.__setattr__(self, "on", _error_classes(self.on, "Retry.on", BaseException))
        when: object = self.when
        if when is not None and (not callable(when) or isinstance(when, type) or is_async(when)):
            raise DefinitionError(
                f"Retry.when is {when!r}. Give a plain function that takes the error and returns "
                "a bool. Exception classes go in Retry.on."
            )

    @property
    def _at_most_once(self) -> bool:
        return self.attempts == 1 and self.interruptions == 1

    def _spares(self, error: BaseException) -> bool:
        """Whether `error` only asks for a wait, and so uses no attempt."""
        return isinstance(error, RetryAfter) and not self._at_most_once

    def _covers(self, error: BaseException) -> bool:
        """Whether `error` earns another attempt, in a step, a subscription or a pipeline."""
        try:
            if isinstance(error, Rejected | DefinitionError):
                return False
            if isinstance(error, RetryAfter):
                return True
            listed: bool = enter(isinstance, (error, self.on), {})
        except Exception:  # from a metaclass's `__instancecheck__`
            logger("regrow.workflows").exception("Retry.on could not be checked against an error")
            return False
        if not isinstance(error, Exception):
            # The work's own CancelledError or SystemExit is a crash like any other.
            return listed or Exception in self.on
        if not listed or self.when is None:
            return listed
        try:
            return enter(bool, (enter(self.when, (error,), {}),), {})
        except Exception:
            logger("regrow.workflows").exception("Retry.when failed, so an error is not retried")
            return False


def _error_classes(given: object, what: str, base: type[BaseException]) -> tuple[Any, ...]:
    kinds = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, base) for kind in kinds):
        raise DefinitionError(f"{what} is {given!r}. Give a tuple of exception classes.")
    return kinds


class StepOptions(TypedDict, total=False):
    name: str
    retry: Retry
    budget: Budget
    isolation: str
    interruptible: bool
    needs: Mapping[str, Amount]
    concurrency: int
    rate: tuple[int, Duration]
    limits: Sequence[Limit]
    cache: Duration
    match: Callable[..., object]


_RETRY = Retry()
_BUDGET = Budget()
_BLOCK = Limits.of(_BUDGET).block


def actor_options(limits: Limits) -> Options:
    """Those of an attempt's actor."""
    return Options("temporary", overrides={"limits": limits})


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
        self._skipped = int(self.is_class)  # parameters that no call gives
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
        # A plain wrapper of an `async def` may block, so it is called in a thread first.
        self.starts_in_thread = (
            self.is_async and not self.is_class and may_block(work) and "isolation" not in options
        )
        self.interruptible = bool(options.get("interruptible", False))
        lifetime = options.get("cache")
        self.cache = None if lifetime is None else positive_seconds(lifetime, f"{owner}: cache")
        self._check_isolation(owner)
        self.match = options.get("match")
        self.shares_arguments = self.match is not None and self.isolation in ("loop", "thread")
        if self.match is not None:
            check_match(self.match, self.function, self._skipped, owner)
            if self.cache is not None:
                raise DefinitionError(
                    f"{owner} has both match and cache, but a cached result is found by all of "
                    "its arguments, which match keeps out of the store. Drop one of them."
                )
        self.demand = self._demand(owner)
        self.shared_limits = check_limits(options.get("limits", ()), owner)
        self.actor_options = actor_options(self.limits)
        # Nothing need surround it: calling it gives a coroutine, under no budget but the usual.
        native = inspect.isfunction(work) and work.__code__.co_flags & inspect.CO_COROUTINE
        on_loop = self.isolation == "loop" and not self.starts_in_thread
        metered = self.limits.cpu is not None or self.limits.fuel is not None
        self.is_plain = bool(native) and on_loop and not (metered or self.limits.block != _BLOCK)
        demand = self.demand
        self.never_waits = self.isolation == "loop" and not (
            self.cache or self.shared_limits or demand.needs or demand.concurrency or demand.rate
        )

    def signature(self, codecs: Codecs) -> Signature:
        """How its arguments and result are stored."""
        if self.is_decorated:
            return signature_for(codecs, self.function, self._skipped)
        return codecs.signature(self.function, self._skipped)

    @property
    def at_most_once(self) -> bool:
        return self.retry._at_most_once

    def clash(self, held: Sequence[Limit]) -> str | None:
        """Why it cannot be a step of a run that holds these limits."""
        for limit in held:
            if any(own.name == limit.name for own in self.shared_limits):
                return (
                    f"Step {self.name!r} has the limit {limit.name!r}, which its run holds already,"
                    " so it could wait for that run to end. Give the step a limit of another name."
                )
        return None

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
        rate = starts_and_period(self.options.get("rate"), f"{owner}: rate")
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
    if isinstance(work, Definition):
        name = work._spec.name
        if isinstance(work._spec, StepSpec):
            raise DefinitionError(f"{name} is a step already. Change its options with .using().")
        raise DefinitionError(
            f"{name} is a workflow, so it cannot be a step. To run it as a child, await it in "
            "another workflow's body, or give it to a graph's add()."
        )
    if not callable(work):
        raise DefinitionError(
            f"step() was given {work!r}. Give a function or an actor class, and options by keyword."
        )
    try:
        signature_of(work)
    except (TypeError, ValueError):  # a mock or a built-in function
        return _any_call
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


class WorkflowOptions(TypedDict, total=False):
    name: str
    version: int
    deadline: Duration
    max_steps: int
    capacity: Mapping[str, Amount]
    quota: Mapping[str, Amount]
    fail_on: tuple[type[Exception], ...]
    concurrency: int
    limits: Sequence[Limit]


class WorkflowSpec:
    """A workflow's body and options, checked and in plain units.

    A built-in kind of workflow passes its own body, and a subclass that overrides the methods.
    """

    def __init__(self, body: Callable[..., Awaitable[Any]], options: WorkflowOptions) -> None:
        check_options(options, "A workflow", WorkflowOptions.__annotations__)
        self.body = body
        self.is_decorated = is_decorated(body)
        self.serial = next(_DEFINED)  # of two copies of a definition, the later has the higher
        self.copies: WeakSet[WorkflowSpec] = WeakSet()  # those found to be the same definition
        own_name = getattr(body, "__name__", None)
        self.name = check_name(options.get("name", own_name), "workflow", body)
        owner = f"Workflow {self.name!r}"
        self.version = whole(options.get("version", 1), f"{owner}: version")
        deadline = options.get("deadline", timedelta(days=30))
        self.deadline = positive_seconds(deadline, f"{owner}: deadline")
        self.max_steps = whole(options.get("max_steps", 100_000), f"{owner}: max_steps")
        self.capacity = amounts(options.get("capacity"), f"{owner}: capacity")
        self.quota = amounts(options.get("quota"), f"{owner}: quota")
        self.fail_on = _error_classes(options.get("fail_on", ()), f"{owner}: fail_on", Exception)
        self.shared_limits = check_limits(options.get("limits", ()), owner)
        self.concurrency = options.get("concurrency")
        if self.concurrency is not None:
            whole(self.concurrency, f"{owner}: concurrency")

    def signature(self, codecs: Codecs) -> Signature:
        """How its arguments and result are stored."""
        if self.is_decorated:
            return signature_for(codecs, self.body, 1)
        return codecs.signature(self.body, 1)

    def identity(self) -> object:
        """What is compared to tell it from another workflow of the same name."""
        return self.body

    def origin(self) -> str:
        """Where it was defined, in words."""
        body = [*layers(self.body)][-1]
        name = f"{getattr(body, '__module__', '')}.{getattr(body, '__qualname__', self.name)}"
        return f"a product of {name.partition('.<locals>')[0]}" if "<locals>" in name else name

    def steps(self) -> list[StepSpec]:
        """The steps that it declares, which a plain body does not."""
        return []

    def check(self) -> None:
        """Raise `DefinitionError` if it can never run. Called as the runtime starts."""

    def start_command(self, input: bytes, deadline: float | None = None) -> StartCommand:
        """What starts a run of it. A child run may be given fewer seconds than its own."""
        seconds = self.deadline if deadline is None else deadline
        return StartCommand(self.name, self.version, seconds, input, self.structure())

    def structure(self) -> bytes | None:
        """A packed record to store with each run, for tools that do not have the code."""
        return None

    def nested(self) -> "list[WorkflowSpec]":
        """The workflows that it is known to call, which are registered along with it."""
        return []


def spec_of(workflow: object) -> WorkflowSpec:
    if not isinstance(workflow, Definition) or not isinstance(workflow._spec, WorkflowSpec):
        raise DefinitionError(f"{workflow!r} is not a workflow. Put @workflow above its body.")
    return workflow._spec
