"""A circuit breaker: stop calling something that keeps failing, and try it again after a while."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

from regrow.actors.ambient import current, recorder
from regrow.actors.compat import running_loop
from regrow.actors.errors import BudgetExceeded
from regrow.actors.errors import CircuitOpen as CircuitOpen
from regrow.actors.interrupt import Interrupt
from regrow.actors.log import logger
from regrow.actors.units import Duration, positive_seconds, whole
from regrow.storage.errors import DefinitionError, Rejected


@dataclass
class _Circuit:
    failures: int = 0  # in a row
    opened: float | None = None
    period: int = 0  # rises with each change, after which the calls under way no longer count
    trying: bool = False


class CircuitBreaker:
    """Refuses calls with `CircuitOpen` once `failures` in a row have failed.

    After `reset` it lets one call through: a success closes it, and a failure opens it again.
    An error in `on` is a failure, and so is an overrun budget. A `Rejected` is an answer, and
    counts as a success. All that use one breaker in a process share its state, on any thread.
    """

    def __init__(
        self,
        name: str,
        *,
        failures: int = 5,
        reset: Duration = 30.0,
        on: tuple[type[Exception], ...] = (Exception,),
    ) -> None:
        owner = f"CircuitBreaker {name!r}"
        kinds = tuple(on) if isinstance(on, tuple | list) else (on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise DefinitionError(f"The `on` of {owner} is {on!r}. Give a tuple of exceptions.")
        self._name = name
        self._failures = whole(failures, f"The failures of {owner}")
        self._reset = positive_seconds(reset, f"The reset of {owner}")
        self._on = kinds
        self._lock = threading.Lock()
        self._real = _Circuit()
        self._simulated: WeakKeyDictionary[object, _Circuit] = WeakKeyDictionary()

    @property
    def state(self) -> Literal["closed", "open", "half_open"]:
        """`"half_open"` once `reset` has passed, until a trial call has ended."""
        circuit, now = self._here()
        if (opened := circuit.opened) is None:
            return "closed"
        return "open" if now < opened + self._reset else "half_open"

    def guard(self) -> AbstractContextManager[None]:
        """Surround one call, in sync or async code: `with breaker.guard(): await fetch()`."""
        if recorder.get() is not None:
            raise DefinitionError(
                f"A replay could find the breaker {self._name!r} in another state. Use it inside"
                " the step, and catch CircuitOpen in the workflow's body."
            )
        return self._guard()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        circuit, now = self._here()
        period, failed = self._admit(circuit, now), None
        try:
            yield
        except BaseException as error:
            failed = self._judge(error)
            raise
        else:
            failed = False
        finally:
            self._record(circuit, period, failed)

    def _here(self) -> tuple[_Circuit, float]:
        """A simulation has its own time, and each process in it has its own circuit."""
        loop = running_loop()
        if loop is None or not hasattr(loop, "regrow_environment"):
            return self._real, time.monotonic()
        process = loop.regrow_environment.process()
        return self._simulated.setdefault(process, _Circuit()), loop.time()

    def _admit(self, circuit: _Circuit, now: float) -> int:
        with self._lock:
            if circuit.opened is not None:
                left = max(0.0, circuit.opened + self._reset - now)
                if left or circuit.trying:
                    when = f"for {left:.3g} s more" if left else "while one call is tried"
                    text = f"The circuit {self._name!r} is open {when}, as its calls kept failing."
                    raise CircuitOpen(text, self._name, left)
                circuit.trying = True
            return circuit.period

    def _judge(self, error: BaseException) -> bool | None:
        """Whether the call failed. None if it says nothing about what was called."""
        if isinstance(error, Rejected):
            return None if isinstance(error, CircuitOpen) else False
        fault = getattr(getattr(current.get(), "_cell", None), "fault", None)
        overran = isinstance(error, Interrupt) or isinstance(fault, BudgetExceeded)
        return True if overran or isinstance(error, self._on) else None

    def _record(self, circuit: _Circuit, period: int, failed: bool | None) -> None:
        with self._lock:
            if period != circuit.period:
                return
            circuit.trying, was_open = False, circuit.opened is not None
            if failed is None:
                return
            circuit.failures = circuit.failures + 1 if failed else 0
            opens = circuit.failures >= self._failures
            circuit.opened = self._here()[1] if opens else None
            circuit.period += opens or was_open
        if opens and not was_open:
            logger("regrow").warning("a circuit has opened", breaker=self._name)
        elif was_open and not opens:
            logger("regrow").info("a circuit has closed", breaker=self._name)
