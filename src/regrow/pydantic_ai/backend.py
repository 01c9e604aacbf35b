"""Carries out each of an agent's operations as a step."""

import copy
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, cast

from pydantic_ai.durable_exec import (
    JSON_CODEC,
    DurableOperation,
    DurableOperationBackend,
    DurableOperationNamer,
    DynamicToolsetCallToolParams,
    ParameterTransports,
    ToolsetCallToolParams,
    durable_unit_scope,
)
from pydantic_ai.toolsets import ToolsetTool
from pydantic_ai.usage import RunUsage

from regrow import DefinitionError, Retry, Step, StepFailed, context, step
from regrow.pydantic_ai.failures import as_step_error, original_of, retry_of_originals
from regrow.pydantic_ai.matching import match_of

if TYPE_CHECKING:
    from regrow.workflows.specs import StepOptions

TOOL_KEY = "regrow"  # in a tool's metadata
_MOST_STEPS = 256
_FIXED = ("name", "match", "cache", "isolation")


def checked(options: object, owner: str) -> "StepOptions":
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise DefinitionError(f"{owner} is {options!r}. Give a dict of a step's options.")
    if fixed := [name for name in _FIXED if name in options]:
        raise DefinitionError(f"{owner} has {fixed[0]!r}, which the agent decides. Leave it out.")
    given = cast("StepOptions", dict(options))
    _step(owner, given)
    return given


async def _perform(work: Callable[[], Awaitable[Any]], match: object) -> dict[str, Any]:
    outcome: dict[str, Any] = await work()
    return outcome


def _step(name: str, options: "StepOptions") -> Step[[Any, object], dict[str, Any]]:
    return step(_perform, **options | {"name": name, "match": _given_match})


def _given_match(work: object, match: object) -> object:
    return match


class _Passed:
    """Passes parameters on as they are."""

    def dump(self, params: Any) -> Any:
        return params

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload


class _Transports(ParameterTransports):
    def dynamic_get_tools(self, toolset: object) -> _Passed:
        # With the library's own, a step would open a toolset for the body to close.
        return _Passed()


class Steps:
    """The steps of one set of options, by name. Making one costs more than calling it."""

    def __init__(self, options: "StepOptions") -> None:
        self.options = options
        self.retry = options.get("retry", Retry())
        translated = options | {"retry": retry_of_originals(self.retry)}
        self.named = lru_cache(_MOST_STEPS)(lambda name: _step(name, translated))


_OTHERS = Steps({})  # for event handlers, and the operations of capabilities


class StepBackend(DurableOperationBackend[Steps]):
    parameter_transports = _Transports()

    def __init__(self, namer: DurableOperationNamer, model: Steps, tools: Steps) -> None:
        self._namer = namer
        self._steps = {"model": model, "tool": tools}

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> "_Operation":
        return _Operation(operation, self._namer, self._steps.get(operation.config_role, _OTHERS))

    def config_for_tool(
        self, operation: DurableOperation[Any, Any, Any], *, tool: object | None, tool_name: str
    ) -> Steps | Literal[False]:
        metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
        if (own := (metadata or {}).get(TOOL_KEY)) is False:
            return False
        if own is None:
            return self._steps["tool"]
        return Steps(
            self._steps["tool"].options | checked(own, f"The metadata of tool {tool_name}")
        )

    def registrations(self) -> tuple[()]:
        return ()

    def execution_attempt(self) -> int:
        return context().attempt


@dataclass
class _Operation:
    bound: DurableOperation[Any, Any, Any]
    namer: DurableOperationNamer
    steps: Steps

    @property
    def operation(self) -> DurableOperation[Any, Any, Any]:
        return self.bound

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        operation, variables = self.bound, copy_context()
        steps = config if isinstance(config, Steps) else self.steps
        label = operation.invocation_label and operation.invocation_label(params)
        name = self.namer.invocation_name(operation.operation_id, label=label).operation_name

        async def work() -> dict[str, Any]:
            for variable, value in variables.items():
                if _is_the_users(variable):
                    variable.set(value)
            try:
                with durable_unit_scope():
                    return await self._outcome(params)
            except Exception as error:
                limits = steps.options.get("limits", ())
                if (raised := as_step_error(error, params, steps.retry, limits)) is error:
                    raise
                raise raised from raised.__cause__

        try:
            outcome = await steps.named(name)(work, match_of(params))
        except StepFailed as failure:
            if (original := original_of(failure)) is None:
                raise
            raise original from failure
        if "usage" in outcome:
            params.ctx.usage.incr(JSON_CODEC.load(RunUsage, outcome["usage"]))
        return operation.result_codec.load(outcome["result"])

    async def _outcome(self, params: Any) -> dict[str, Any]:
        handler, dump = self.bound.handler, self.bound.result_codec.dump
        if not isinstance(params, ToolsetCallToolParams | DynamicToolsetCallToolParams):
            return {"result": dump(await handler(params))}
        # What a tool adds, as by running another agent, has to be counted on replay too.
        before = copy.deepcopy(params.ctx.usage)
        ctx = replace(params.ctx, usage=copy.deepcopy(before))
        outcome = {"result": dump(await handler(replace(params, ctx=ctx)))}
        if ctx.usage != before:
            outcome["usage"] = JSON_CODEC.dump(RunUsage, ctx.usage - before)
        return outcome


@lru_cache(maxsize=1024)
def _is_the_users(variable: ContextVar[Any]) -> bool:
    """regrow's would make a step pass for the body, and pydantic-ai's would let it reach in."""
    if variable.name.startswith(("regrow.", "regrow_")):
        return False
    return not any(
        value is variable
        for name, module in list(sys.modules.items())
        if name.startswith("pydantic_ai")
        for value in list(vars(module).values())
    )
