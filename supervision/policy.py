"""A supervisor's decisions, apart from their effects."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from regrow.actors.policies import Backoff
from regrow.actors.settings import Restart

Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Policy:
    """The defaults are those of the runtime itself: a few bad requests cannot take it down."""

    strategy: Strategy = "one_for_one"
    max_restarts: int | None = None
    within: float = 5.0
    backoff: Backoff | None = None
    stop_when: Literal["any", "all"] | None = None


UNLIMITED = Policy()
_DEFAULT_BACKOFF = Backoff()


def wants_restart(restart: Restart, *, crashed: bool, told_to_stop: bool) -> bool:
    match restart:
        case "permanent":
            return True
        case "transient":
            return crashed and not told_to_stop
        case "temporary":
            return False


def to_restart(strategy: Strategy, children: Sequence[_T], failed: int) -> Sequence[_T]:
    match strategy:
        case "one_for_one":
            return [children[failed]]
        case "rest_for_one":
            return children[failed:]
        case "one_for_all":
            return children


def backoff_for(policy: Policy, *, on_message: bool) -> Backoff | None:
    """With no limit to end it, a failure that no message caused would otherwise spin."""
    if policy.backoff is None and policy.max_restarts is None and not on_message:
        return _DEFAULT_BACKOFF
    return policy.backoff


class RestartWindow:
    """Counts restarts in a sliding window, whose clock stands still during back-off."""

    def __init__(self, policy: Policy, now: Callable[[], float]) -> None:
        self._policy = policy
        self._now = now
        self._restarts: deque[float] = deque()
        self._backing_off = 0
        self._paused_at = 0.0
        self._paused_for = 0.0

    def allows_another(self) -> bool:
        limit, restarts = self._policy.max_restarts, self._restarts
        if limit is None:
            return True
        age = (self._paused_at if self._backing_off else self._now()) - self._paused_for
        while restarts and age - restarts[0] > self._policy.within:
            restarts.popleft()
        restarts.append(age)
        return len(restarts) <= limit

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._backing_off:
            self._paused_at = self._now()
        self._backing_off += 1
        try:
            yield
        finally:
            self._backing_off -= 1
            if not self._backing_off:
                self._paused_for += self._now() - self._paused_at
