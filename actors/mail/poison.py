"""Finds the work that keeps killing the process, and spares the work that only ran beside it.

A stored message, a step and a subscription's event each count, in the store, the times that the
process died under them, and are given up at a limit. A death counts against all that was running,
so the last try before that limit runs alone among the work that has deaths on record.

Three things run beside it all the same: an actor's first work after a start, which may be the cause
and yet has no record; what it is seen to wait for; and, once its time budget is nearly spent, the
rest, for which it may wait unseen. `_accused` says whose count the next death would then go on.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from regrow.actors.ambient import current
from regrow.actors.clock import Cancellable, Clock
from regrow.storage.writer import Writer

_LOOK_SECONDS = 0.1  # between looks at who waits for whom, while any work is kept out
_OVERDUE = 0.9  # of its time budget
_USUAL_TIME = 3600.0  # for work that has no time budget
_KEPT_OUT = "Work that was running when the process died waits for its turn to run alone."


class Waiter(Protocol):
    """The actor in which guarded work runs."""

    def waits_for(self) -> "Iterable[Waiter]": ...


@dataclass(eq=False, slots=True)
class GuardedWork:
    """One try of a message, a step or an event that the process may have died under."""

    last_try: bool
    time: float | None  # its budget
    cell: Callable[[], Waiter | None]  # where it runs, once it does
    admitted: Callable[[], object]  # called when it may enter, if it had to wait
    count: Callable[[int], object]  # adds to its stored count of deaths
    run: str | None = None  # the id of a step's run
    has_deaths: bool = True  # on record; without any, it is never kept out


class PoisonGuard:
    def __init__(self, clock: Clock, writer: Writer, warn_once: Callable[[str], None]) -> None:
        self._clock = clock
        self._writer = writer
        self._warn_once = warn_once
        self._running: dict[GuardedWork, float] = {}  # when each is overdue; oldest first
        self._waiting: dict[GuardedWork, None] = {}
        self._last_tries: dict[GuardedWork, bool] = {}  # that are running: is each one counted?
        self._uncommitted: set[GuardedWork] = set()  # last tries that have ended
        self._awaited_runs: dict[object, tuple[Waiter, str]] = {}
        self._timer: Cancellable | None = None
        self._soon = False

    def problems(self) -> list[str]:
        return [_KEPT_OUT] if self._waiting else []

    def enter(self, work: GuardedWork) -> bool:
        """Whether `work` may run. If not, its `admitted` is called once it may. Can be repeated."""
        if work in self._running:
            return True
        crowded = self._last_tries or self._uncommitted or (work.last_try and self._running)
        if work.has_deaths and (crowded or self._waiting):
            self._waiting[work] = None
        else:
            self._count_only(None)  # in one commit with its own count, which its caller waits for
            self._start(work)
        self._look_soon()
        return work in self._running

    def leave(self, work: GuardedWork) -> None:
        """`work` has handed its outcome to the writer, or is not going to run."""
        self._waiting.pop(work, None)
        self._running.pop(work, None)
        if self._last_tries.pop(work, None) is not None:
            self._uncommitted.add(work)  # a death before the commit would still count against it
            # Later, for its caller may not have handed over all of the outcome yet.
            self._clock.call_soon(lambda: self._writer.after(partial(self._committed, work)))
        self._look_soon()

    def clear(self) -> None:
        """All work in memory is being aborted, and the writes that were not confirmed are lost."""
        for each in (self._running, self._waiting, self._last_tries, self._uncommitted):
            each.clear()

    @contextmanager
    def awaiting_run(self, id: str) -> Iterator[None]:
        """The caller waits for the run `id`, and so for the steps of that run and its children."""
        token = object()
        if (ctx := current.get()) is not None:
            self._awaited_runs[token] = ctx._cell, id
        try:
            yield
        finally:
            self._awaited_runs.pop(token, None)

    def _start(self, work: GuardedWork) -> None:
        self._running[work] = self._clock.monotonic() + (work.time or _USUAL_TIME) * _OVERDUE
        if work.last_try:
            self._last_tries[work] = True

    def _count_only(self, accused: GuardedWork | None) -> None:
        for work, counted in self._last_tries.items():
            if counted != (work is accused):
                self._last_tries[work] = not counted
                work.count(-1 if counted else 1)

    def _committed(self, work: GuardedWork) -> None:
        self._uncommitted.discard(work)
        self._look_soon()

    def _look_soon(self) -> None:
        if (self._waiting or self._last_tries) and not self._soon:
            self._soon = True
            self._clock.call_soon(self._look)

    def _look(self) -> None:
        self._soon = False
        if self._timer is not None:
            self._timer.cancel()
        active, needed = self._survey()
        now = self._clock.monotonic()
        in_time = [work for work in active if now < self._running[work]]
        chosen = [] if self._uncommitted else self._choose(in_time, needed)
        for work in chosen:
            del self._waiting[work]
            self._start(work)
        self._count_only(self._accused([*active, *chosen] or [*self._running], now))
        for work in chosen:  # not before the outcomes and counts so far are safe from it
            self._writer.after(partial(self._admit, work))
        if self._waiting or (self._last_tries and len(self._running) > 1):
            self._timer = self._clock.call_later(_LOOK_SECONDS, self._look_soon)
        if self._waiting:
            self._warn_once(_KEPT_OUT)

    def _admit(self, work: GuardedWork) -> None:
        if work in self._running:
            work.admitted()

    def _accused(self, active: list[GuardedWork], now: float) -> GuardedWork | None:
        """The one last try that a death counts against. None only if it counts against other work.

        So every death brings some work nearer to its limit, and no crash loop goes on.
        """
        for work in active:
            if work.last_try and now >= self._running[work]:
                return work
        return active[-1] if active and all(work.last_try for work in active) else None

    def _choose(self, active: list[GuardedWork], needed: list[GuardedWork]) -> list[GuardedWork]:
        """The waiting work that may run beside `active`."""
        if any(work.last_try for work in active):
            return []
        chosen: list[GuardedWork] = []
        for work in needed or self._waiting:
            if not work.last_try:
                chosen.append(work)
            elif not needed:  # in turn, or a stream of other work could keep it out for ever
                return chosen if chosen or active else [work]
        return chosen or ([] if active else needed[:1])

    def _survey(self) -> tuple[list[GuardedWork], list[GuardedWork]]:
        """The running work that waits for no other, and the waiting work that is waited for."""
        by_target: dict[object, list[GuardedWork]] = {}
        for work in (*self._running, *self._waiting) if self._running else ():
            target = work.cell() if work.run is None else _top_run(work.run)
            by_target.setdefault(target, []).append(work)
        runs: dict[Waiter, list[str]] = {}
        for cell, id in self._awaited_runs.values():
            runs.setdefault(cell, []).append(_top_run(id))
        active: list[GuardedWork] = []
        needed: dict[GuardedWork, None] = {}
        for work in self._running:
            targets = _waited_for(work.cell(), runs)
            others = [each for at in targets for each in by_target.get(at, ()) if each is not work]
            needed.update((each, None) for each in others if each in self._waiting)
            if not others:
                active.append(work)
        return active, list(needed)


def _top_run(id: str) -> str:
    return id.partition("~")[0]


def _waited_for(start: Waiter | None, runs: dict[Waiter, list[str]]) -> Iterator[object]:
    """The cells and runs that `start` waits for, also through the actors between."""
    cells = [] if start is None else [start]
    seen = set(cells)
    for cell in cells:
        yield from runs.get(cell, ())
        for target in cell.waits_for():
            if target not in seen:
                seen.add(target)
                cells.append(target)
                yield target
