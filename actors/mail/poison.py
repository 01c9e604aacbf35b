"""Finds the work that keeps killing the process, and spares the work that only ran beside it.

A stored message, a step and a subscription's event each count, in the store, the times that the
process died under them, and are given up at a limit. A death counts against all that was running,
so the last try before that limit runs alone: no other work left by an earlier process runs then.

Work that runs may wait for work that is kept out, as a step does that asks a durable actor. The
one that waits is then taken to be harmless. The other is let in, and a last try that waits is taken
off the count until it is alone again. Asks and waits for a run's result are seen. In case it waits
in some other way, work is taken to be waiting once it has used half of its time budget.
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
_USUAL_TIME = 300.0  # for work that has no time budget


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


class PoisonGuard:
    def __init__(self, clock: Clock, writer: Writer) -> None:
        self._clock = clock
        self._writer = writer
        self._running: dict[GuardedWork, float] = {}  # until when it may keep others out
        self._waiting: dict[GuardedWork, None] = {}
        self._last_tries: dict[GuardedWork, bool] = {}  # that are running: is each one counted?
        self._uncommitted: set[GuardedWork] = set()  # last tries that have ended
        self._awaited_runs: dict[object, tuple[Waiter, str]] = {}
        self._timer: Cancellable | None = None
        self._soon = False

    def enter(self, work: GuardedWork) -> bool:
        """Whether `work` may run. If not, its `admitted` is called once it may. Can be repeated."""
        if work in self._running:
            return True
        crowded = bool(self._running) and (work.last_try or bool(self._last_tries))
        if not (self._waiting or self._uncommitted or crowded):
            self._start(work)
            return True
        self._waiting[work] = None
        self._look_soon()
        return False

    def leave(self, work: GuardedWork) -> None:
        """`work` has handed its outcome to the writer, or is not going to run."""
        self._waiting.pop(work, None)
        if self._running.pop(work, None) is None:
            return
        if self._last_tries.pop(work, None) is not None:
            self._uncommitted.add(work)  # a death before the commit would still count against it
            # Later, for its caller may not have handed over all of the outcome yet.
            self._clock.call_soon(lambda: self._writer.after(partial(self._committed, work)))
        if len(self._running) == 1:
            self._count(next(iter(self._running)), True)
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
        self._running[work] = self._clock.monotonic() + (work.time or _USUAL_TIME) / 2
        if work.last_try:
            self._last_tries[work] = True

    def _count(self, work: GuardedWork, counted: bool) -> None:
        if self._last_tries.get(work, counted) != counted:
            self._last_tries[work] = counted
            work.count(1 if counted else -1)

    def _committed(self, work: GuardedWork) -> None:
        self._uncommitted.discard(work)
        self._look_soon()

    def _look_soon(self) -> None:
        if self._waiting and not self._soon:
            self._soon = True
            self._clock.call_soon(self._look)

    def _look(self) -> None:
        self._soon = False
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._uncommitted or not self._waiting:
            return
        if chosen := self._choose():
            for work in list(self._last_tries):
                self._count(work, False)
            for work in chosen:
                del self._waiting[work]
                self._start(work)
                # Not before the outcomes and counts so far are safe from it.
                self._writer.after(partial(self._admit, work))
        if self._waiting:
            self._timer = self._clock.call_later(_LOOK_SECONDS, self._look_soon)

    def _admit(self, work: GuardedWork) -> None:
        if work in self._running:
            work.admitted()

    def _choose(self) -> list[GuardedWork]:
        """The waiting work that may run beside the running work which is not itself waiting."""
        active, needed = self._survey()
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
        now = self._clock.monotonic()
        by_target: dict[object, list[GuardedWork]] = {}
        for work in (*self._running, *self._waiting) if self._running else ():
            target = work.cell() if work.run is None else _top_run(work.run)
            by_target.setdefault(target, []).append(work)
        runs: dict[Waiter, list[str]] = {}
        for cell, id in self._awaited_runs.values():
            runs.setdefault(cell, []).append(_top_run(id))
        active: list[GuardedWork] = []
        needed: dict[GuardedWork, None] = {}
        for work, until in self._running.items():
            targets = _waited_for(work.cell(), runs)
            others = [each for at in targets for each in by_target.get(at, ()) if each is not work]
            needed.update((each, None) for each in others if each in self._waiting)
            if not others and now < until:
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
