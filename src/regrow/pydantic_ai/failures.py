"""pydantic-ai's errors, from the step that meets one to the agent in the body.

A stored error comes back as its own class only if it is regrow's or a `Rejected`. An agent's hooks
and fallbacks go by the class, so the library's errors travel inside one of regrow's.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.capabilities import AbstractCapability, ModelFallback, RetryOnModelErrors
from pydantic_ai.durable_exec import ModelRequestParams, is_non_retryable, model_error_retry_after
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRequestRejectedError,
    RetryModelRequest,
)

from regrow import Limit, RegrowError, Retry, RetryAfter, StepFailed

_LONGEST_WAIT = 86_400.0
_FINAL = (ModelRequestRejectedError, ModelQuotaExceededError, RetryModelRequest)


class AgentCallFailed(RegrowError):
    """Its attributes are stored, and say how to rebuild the error that caused it."""

    def __init__(self, error: Exception, retryable: bool = False) -> None:
        cls = type(error)
        super().__init__(f"{cls.__name__}: {error}")
        self.retryable = retryable
        # An HTTP error of a category has the name of that category.
        self.kind = cls.__module__, cls.__qualname__, isinstance(error, ModelHTTPError)
        self.state = dict(vars(error))
        self.given: list[Any] = list(error.args)
        if isinstance(error, ExceptionGroup):
            members = [
                AgentCallFailed(one) if _is_the_librarys(one) else one for one in error.exceptions
            ]
            self.given = [error.message, members]

    def rebuild(self) -> Exception:
        """Itself, if the library no longer has the class or a part was too large to store."""
        module, name, is_http = self.kind
        for cls in list(getattr(sys.modules.get(module), "__dict__", {}).values()):
            if isinstance(cls, type) and issubclass(cls, Exception) and cls.__qualname__ == name:
                if issubclass(cls, ModelHTTPError) == is_http and self._is_whole():
                    return self._as(cls)
        return self

    def _is_whole(self) -> bool:
        return (type(self.state), type(self.given)) == (dict, list)

    def _as(self, cls: type[Exception]) -> Exception:
        given = self.given
        if issubclass(cls, ExceptionGroup):
            members = [
                one.rebuild() if isinstance(one, AgentCallFailed) else one for one in given[1]
            ]
            given = [given[0], members]
        error = cls.__new__(cls, *given)
        error.args = tuple(given)
        vars(error).update(self.state)
        return error


def _is_the_librarys(error: Exception) -> bool:
    return type(error).__module__.startswith("pydantic_ai")


def as_step_error(
    error: Exception, params: object, retry: Retry, limits: Sequence[Limit]
) -> Exception:
    """What a step raises for `error`."""
    if not _is_the_librarys(error):
        return error
    wanted = not (is_non_retryable(error) or isinstance(error, _FINAL)) and _covers(retry, error)
    delay = None
    if isinstance(params, ModelRequestParams):
        delay = model_error_retry_after(error, maximum=_LONGEST_WAIT)
        if isinstance(error, ModelAPIError) and _handles_errors(params.run_context.root_capability):
            wanted = False
    failure = AgentCallFailed(error, wanted)
    failure.__cause__ = error
    if not wanted or delay is None:
        return failure
    wait = RetryAfter(delay, limit=limits[0] if limits else None)
    wait.__cause__ = failure
    return wait


def _covers(retry: Retry, error: Exception) -> bool:
    return isinstance(error, retry.on) and (retry.when is None or bool(retry.when(error)))


def _handles_errors(root: AbstractCapability[Any] | None) -> bool:
    """Whether the agent has its own rule for what follows a model's error."""
    found: list[AbstractCapability[Any]] = []
    if root is not None:
        root.apply(found.append)
    return any(isinstance(one, ModelFallback | RetryOnModelErrors) for one in found)


def retry_of_originals(retry: Retry) -> Retry:
    """The same rule, for a step whose errors come from `as_step_error`."""

    def when(error: Exception) -> bool:
        if isinstance(error, AgentCallFailed):
            return error.retryable
        return not is_non_retryable(error) and _covers(retry, error)

    return replace(retry, on=(Exception,), when=when)


def original_of(failure: StepFailed) -> Exception | None:
    cause = failure.__cause__
    while cause is not None and not isinstance(cause, AgentCallFailed):
        cause = cause.__cause__
    return None if cause is None or (original := cause.rebuild()) is cause else original
