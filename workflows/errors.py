"""How steps and runs end badly."""

from regrow.storage.errors import RegrowError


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
