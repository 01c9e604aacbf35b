"""Workflows and signals as users declare them."""

import functools
import itertools
import sys
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from inspect import Parameter
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    get_args,
    overload,
)
from weakref import WeakSet

from regrow.actors.units import Amount, Duration, amounts, check_options, positive_seconds, whole
from regrow.storage.codec import Codec, Codecs, Signature, signature_of
from regrow.storage.errors import DefinitionError
from regrow.workflows.decorated import AsyncCallable, is_async, is_decorated, layers, signature_for
from regrow.workflows.replay.loop import user_site
from regrow.workflows.replay.request import BODY, Pending
from regrow.workflows.store.names import check_name
from regrow.workflows.store.records import Start

if TYPE_CHECKING:
    from regrow.workflows.flow import Flow
    from regrow.workflows.run import Run
    from regrow.workflows.steps import StepSpec

_P = ParamSpec("_P")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)
_T = TypeVar("_T")

_DEFINED = itertools.count()


class WorkflowOptions(TypedDict, total=False):
    name: str
    version: int
    deadline: Duration
    max_steps: int
    capacity: Mapping[str, Amount]
    quota: Mapping[str, Amount]
    concurrency: int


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

    def steps(self) -> "list[StepSpec]":
        """The steps that it declares, which a plain body does not."""
        return []

    def check(self) -> None:
        """Raise `DefinitionError` if it can never run. Called as the runtime starts."""

    def start_letter(self, input: bytes, deadline: float | None = None) -> Start:
        """What starts a run of it. A child run may be given fewer seconds than its own."""
        seconds = self.deadline if deadline is None else deadline
        return Start(self.name, self.version, seconds, input, self.structure())

    def structure(self) -> bytes | None:
        """A packed record to store with each run, for tools that do not have the code."""
        return None

    def nested(self) -> "list[WorkflowSpec]":
        """The workflows that it is known to call, which are registered along with it."""
        return []


class Workflow(AsyncCallable, Generic[_P, _R_co]):
    """In another workflow a call starts a child run and waits for it."""

    def __init__(self, spec: WorkflowSpec) -> None:
        self._spec = spec
        self.__name__ = spec.name

    if TYPE_CHECKING:

        def _handle_type(self) -> "Run[_P, _R_co]": ...

    @property
    def name(self) -> str:
        """What the store calls it."""
        return self._spec.name

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Pending[_R_co]:
        return self._call(args, kwargs, user_site(sys._getframe(1)) if BODY.get() else None)

    async def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], site: str | None) -> _R_co:
        if (body := BODY.get()) is None:
            raise DefinitionError(
                f"Workflow {self.name!r} was called outside any workflow. "
                f"Start it with `await runtime.run({self.name}).execute(...)`."
            )
        return cast(_R_co, await body.call_child(self._spec, args, kwargs, site))

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"


def spec_of(workflow: object) -> WorkflowSpec:
    if not isinstance(workflow, Workflow):
        raise DefinitionError(f"{workflow!r} is not a workflow. Put @workflow above its body.")
    return workflow._spec


def _takes_a_flow(body: Callable[..., object]) -> bool:
    """False if its first parameter is plainly something else, such as `order: str` or `self`."""
    parameters = list(signature_of(body).parameters.values())
    if not parameters or parameters[0].name in ("self", "cls"):
        return False
    # A decorator may supply those that come before the Flow.
    return any(map(_may_be_a_flow, parameters if is_decorated(body) else parameters[:1]))


def _may_be_a_flow(first: Parameter) -> bool:
    spelled = f"{first.name}: {getattr(first.annotation, '__name__', first.annotation)}".lower()
    return "flow" in spelled or first.annotation in (first.empty, Any, "Any", object, "object")


def _declare(body: Callable[..., Awaitable[Any]], options: WorkflowOptions) -> Workflow[..., Any]:
    if isinstance(body, AsyncCallable) or not is_async(body) or not _takes_a_flow(body):
        raise DefinitionError(
            f"workflow() was given {body!r}. Give an `async def` whose first parameter is a Flow, "
            "and options by keyword."
        )
    declared: Workflow[..., Any] = Workflow(WorkflowSpec(body, options))
    functools.update_wrapper(declared, body, updated=())
    return declared


class _WorkflowDecorator(Protocol):
    def __call__(
        self, body: "Callable[Concatenate[Flow, _P], Awaitable[_R]]", /
    ) -> Workflow[_P, _R]: ...


@overload
def workflow(
    body: "Callable[Concatenate[Flow, _P], Awaitable[_R]]", /, **options: Unpack[WorkflowOptions]
) -> Workflow[_P, _R]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> _WorkflowDecorator: ...
def workflow(body: Any = None, /, **options: Unpack[WorkflowOptions]) -> object:
    """Make a workflow of an `async def` whose first parameter is a `Flow`.

    - `name`: in the store; the function's own name by default.
    - `version`: 1 by default. Each run remembers the one it started under, as `flow.version`.
    - `deadline`: 30 days by default. A run that is not done by then is undone, and fails.
    - `max_steps`: the most steps and child runs that one run may call; 100,000 by default.
    - `capacity`: what the run's steps may hold at once.
    - `quota`: what the run may use up in all: `cpu`, `fuel`, `storage`, or what steps `spend`.
    - `concurrency`: runs at once in one process. The rest are pending.
    """
    if body is None:
        check_options(options, "A workflow", WorkflowOptions.__annotations__)
        return lambda body: _declare(body, options)
    return _declare(body, options)


@functools.lru_cache(maxsize=256)
def sending(kind: Any) -> Callable[..., None]:
    def signal(value: Any, key: str | None) -> None: ...

    signal.__annotations__ = {"value": kind, "key": str | None, "return": None}
    return signal


class Signal(Generic[_T]):
    """A named, typed message to a run, declared as `Signal[Approve | Deny]("decision")`."""

    def __init__(self, name: str) -> None:
        self._name = check_name(name, "signal", self.__class__)

    @property
    def name(self) -> str:
        """What the store and the command line call it."""
        return self._name

    def _type(self) -> Any:
        declared = get_args(getattr(self, "__orig_class__", None))
        return declared[0] if declared else Any

    def _codec(self, codecs: Codecs) -> Codec:
        return codecs.value(self._type())

    def _signature(self, codecs: Codecs) -> Signature:
        """By which a body's sending of it is matched to the journal."""
        return codecs.signature(sending(self._type()))

    def __repr__(self) -> str:
        return f"<signal {self._name}>"
