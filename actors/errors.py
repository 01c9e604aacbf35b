"""What can go wrong between a sender and an actor."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from regrow.storage.errors import RegrowError, Rejected

BudgetPart: TypeAlias = Literal["time", "block", "cpu", "fuel", "memory", "files"]


class ActorCrashed(RegrowError):
    """The actor crashed before it answered. `__cause__` is what the handler raised."""


class ActorStopped(RegrowError):
    """The actor has ended, or is draining its mailbox to stop."""


class MailboxFull(RegrowError):
    """A `tell` found no room. `send` and `ask` wait for room instead."""


class Deadlock(RegrowError):
    """This wait would close a cycle of actors that wait for each other."""


class NotFound(RegrowError):
    """No actor, run or resource goes by that name."""


class Conflict(RegrowError):
    """A name or run id is taken, or the run's status forbids this."""


class ResourceExhausted(RegrowError):
    """A need can never fit its capacity, or a quota or limit is used up."""


class BudgetExceeded(RegrowError):
    """A message or an attempt went over the part of its `Budget` that `limit` names."""

    limit: BudgetPart

    def __init__(self, message: str = "", limit: BudgetPart = "time") -> None:
        super().__init__(message)
        self.limit = limit


class CircuitOpen(Rejected):
    """The breaker refused the call. It lets one through in `retry_after` seconds at the soonest.

    Being a `Rejected`, it crashes no actor and uses no retries, so a fallback runs at once.
    """

    breaker: str
    retry_after: float

    def __init__(self, message: str = "", breaker: str = "", retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.breaker = breaker
        self.retry_after = retry_after


class InvalidTransition(Rejected):
    """`event` does not apply in `state`. `allowed` names the events that have a row there."""

    state: str
    event: str
    allowed: list[str]

    def __init__(
        self, message: str = "", state: str = "", event: str = "", allowed: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.state = state
        self.event = event
        self.allowed = list(allowed)
