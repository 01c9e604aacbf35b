"""How steps and runs end badly."""

from datetime import timedelta

from regrow.actors.policies import Limit
from regrow.actors.units import Duration, check_type, seconds
from regrow.storage.errors import DefinitionError, RegrowError

_LONGEST_DELAY = timedelta(days=3650).total_seconds()


class RetryAfter(Exception):
    """From a step: try again no sooner than after `delay`, which is ten years at most.

    It uses no attempt, and `Retry.on` and `Retry.when` are not asked. It fails a step that is at
    most once. With `limit`, all who share that are held back as long.
    """

    delay: float
    limit: Limit | None = None

    def __init__(self, delay: Duration, *, limit: Limit | None = None) -> None:
        if limit is not None:
            check_type(limit, "The limit of RetryAfter", Limit)
            self.limit = limit
        # What is left until a moment that has just passed is negative.
        over = delay < timedelta(0) if isinstance(delay, timedelta) else _is_negative(delay)
        self.delay = 0.0 if over else seconds(delay, "The delay of RetryAfter")
        if self.delay > _LONGEST_DELAY:
            raise DefinitionError(
                f"The delay of RetryAfter is {delay!r}, which is over ten years. "
                "Give the seconds to wait, and not the time at which the wait ends."
            )
        super().__init__(self.delay)

    def __str__(self) -> str:
        return f"try again in {self.delay:g} s"


def _is_negative(value: object) -> bool:
    return isinstance(value, int | float) and value < 0


class StepFailed(RegrowError):
    """A step is out of attempts. `__cause__` stands for the last attempt's error."""

    step: str
    attempts: int
    error_type: str

    def __init__(
        self, message: str = "", step: str = "", attempts: int = 0, error_type: str = ""
    ) -> None:
        super().__init__(message)
        self.step = step
        self.attempts = attempts
        self.error_type = error_type


class RunFailed(RegrowError):
    """The run failed, and its undo actions have run. `__cause__` says why."""


class RunCancelled(RegrowError):
    """The run was cancelled or abandoned."""


class RunStuck(RegrowError):
    """The run cannot go on until its code is fixed, or it is retried, cancelled or abandoned."""
