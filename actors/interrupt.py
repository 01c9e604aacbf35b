"""What the layers below the watchdog know of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from regrow.actors.errors import BudgetExceeded

_R = TypeVar("_R")


class Interrupt(BaseException):
    """Raised in code that is over its budget. `except Exception` does not catch it."""

    def __init__(self, reason: BudgetExceeded | str) -> None:
        super().__init__(str(reason))
        self.overrun = reason if isinstance(reason, BudgetExceeded) else None


def enter(function: Callable[..., _R], args: Sequence[Any], kwargs: Mapping[str, Any]) -> _R:
    """Call plain user code. This frame marks the place down to which an interrupt may unwind."""
    return function(*args, **kwargs)
