"""Running one scenario many times over, until its own assertions fail."""

import logging
import os
import shlex
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from regrow.actors.units import whole
from regrow.storage.errors import DefinitionError
from regrow.testing.faults import Faults, checked
from regrow.testing.simulation import NO_PROCESS, Simulation

Scenario: TypeAlias = Callable[[], Awaitable[object]]


def explore(scenario: Scenario, *, seeds: int | Iterable[int] = 100, faults: Faults = "all") -> int:
    """Simulate `scenario` once for each seed, under random `faults`, and return how often it ran.

    `seeds` is a count, or the seeds themselves. The scenario asserts its own invariant. The first
    error is raised, with a note of its seed, its timeline and the line that repeats it.
    """
    faults, chosen = checked(faults), _seeds(seeds)
    with _quiet():
        for seed in chosen:
            _try(scenario, seed, faults, None)
    return len(chosen)


def explore_crashes(scenario: Scenario, *, seeds: int | Iterable[int] = 1) -> int:
    """Simulate `scenario` with a crash at every commit in turn, and return how many were tried.

    Its `Process` dies just before the commit in one trial, and just after it in the next. Each
    seed orders the work differently, and has all its commits tried. Errors are as for `explore`.
    """
    trials = 0
    with _quiet():
        for seed in _seeds(seeds):
            points = _try(scenario, seed, (), None)
            if not points:
                raise DefinitionError(NO_PROCESS)
            for point in range(1, points + 1):
                if _try(scenario, seed, (), point) < point:
                    raise DefinitionError(
                        f"The scenario made fewer commits under seed {seed} than it did the first"
                        " time. Build its fakes inside it, and take no input from outside it."
                    )
            trials += points
    return trials


def _try(scenario: Scenario, seed: int, faults: Faults, crash_at: int | None) -> int:
    """Returns how many places for a crash it passed."""
    simulation = Simulation(scenario, seed, faults, crash_at)
    try:
        simulation.run()
    except BaseException as error:
        if "_regrow_pytest" in sys.modules and (test := os.environ.get("PYTEST_CURRENT_TEST")):
            name = shlex.quote(test.rpartition(" ")[0])
            error.add_note(f"Or with: pytest {name} --regrow-seed={seed}")
        raise
    return simulation.world.faults.crash_points


def _seeds(given: int | Iterable[int]) -> Sequence[int]:
    """Those of pytest's command line come first."""
    seeds = list(given) if isinstance(given, Iterable) else range(whole(given, "seeds"))
    if not seeds:
        raise DefinitionError("seeds is empty, so nothing would be tried. Give at least one.")
    return getattr(sys.modules.get("_regrow_pytest"), "seeds", None) or seeds


@contextmanager
def _quiet() -> Iterator[None]:
    """The tracebacks of a hundred trials' faults would bury the one timeline that matters."""
    log = logging.getLogger("regrow")
    level = log.level
    log.setLevel(level or logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
