"""Workflows as users declare them."""

import functools
import sys
from collections.abc import Awaitable, Callable
from inspect import Parameter
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from regrow.actors.units import check_options
from regrow.storage.codec import signature_of
from regrow.storage.errors import DefinitionError
from regrow.workflows.decorated import is_async, is_decorated, layers
from regrow.workflows.replay.request import BODY, Pending
from regrow.workflows.replay.sites import note_application, own_site
from regrow.workflows.replay.tasks import one_call
from regrow.workflows.specs import Definition, WorkflowOptions, WorkflowSpec

if TYPE_CHECKING:
    from regrow.workflows.flow import Flow
    from regrow.workflows.run import Run

_P = ParamSpec("_P")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)


class Workflow(Definition, Generic[_P, _R_co]):
    """In another workflow a call starts a child run and waits for it."""

    _spec: WorkflowSpec

    def __init__(self, spec: WorkflowSpec) -> None:
        self._spec = spec
        self.__name__ = spec.name
        note_application(str(getattr([*layers(spec.body)][-1], "__module__", "")))

    if TYPE_CHECKING:

        def _handle_type(self) -> "Run[_P, _R_co]": ...

    @property
    def name(self) -> str:
        """What the store calls it."""
        return self._spec.name

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Pending[_R_co]:
        return self._call(args, kwargs, own_site(sys._getframe(1)) if BODY.get() else None)

    @one_call
    async def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], site: str | None) -> _R_co:
        if (body := BODY.get()) is None:
            raise DefinitionError(
                f"Workflow {self.name!r} was called outside any workflow. "
                f"Start it with `await runtime.run({self.name}).execute(...)`."
            )
        return cast(_R_co, await body.call_child(self._spec, args, kwargs, site))

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"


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
    if isinstance(body, Definition) or not is_async(body) or not _takes_a_flow(body):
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
    - `limits`: a run is pending until it has a permit of these `Limit`s, and holds it to its end.
    - `fail_on`: errors that fail and undo the run if they leave the body, and are no bug.
    """
    if body is None:
        check_options(options, "A workflow", WorkflowOptions.__annotations__)
        return lambda body: _declare(body, options)
    return _declare(body, options)
