"""When a step may start: once its needs, concurrency and rate allow it, all at the same time."""

import functools
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import cast

from regrow.actors.clock import Cancellable
from regrow.actors.errors import ResourceExhausted
from regrow.actors.units import suggestion
from regrow.workflows.admission.queue import Claim, Gate, Queue

_UNLIMITED_UNLESS_DECLARED = ("memory", "files")

# Amounts are counted in whole parts, so that sums never drift. A unit has this many, which makes
# six decimal places exact, and thirds, sevenths and the like too.
_PARTS = 720_720 * 10**6

_CLOCK_NOISE = 1e-9


@dataclass(frozen=True, slots=True)
class Demand:
    """What one attempt of a step asks for. `rate` is so many starts in any so many seconds.

    `pool` is what it needs one of to run, such as "threads", and how many of those there are.
    """

    step: str
    needs: Mapping[str, float] = field(default_factory=dict)
    concurrency: int | None = None
    rate: tuple[int, float] | None = None
    pool: tuple[str, int] | None = None


@functools.lru_cache(maxsize=1024)
def _parts(amount: float) -> int:
    if amount == math.inf:
        return 2**1100
    if amount == int(amount):
        return int(amount) * _PARTS
    return max(round(Fraction(amount).limit_denominator(10**6) * _PARTS), 1)


def _words(parts: int) -> str:
    return f"{parts / _PARTS:,.15g}"


class _Resource(Gate):
    __slots__ = ("name",)

    def __init__(self, name: str, owner: str, amount: float) -> None:
        super().__init__(owner, _parts(amount))
        self.name = name


class _Rate(Gate):
    """Each start holds a slot for the length of the period, whenever its step ends."""

    __slots__ = ("period", "starts", "timer")

    def __init__(self, step: str, count: int, period: float) -> None:
        super().__init__(f"the rate of {step!r}: {count} in {period:g} s", count)
        self.period = period
        self.starts: deque[tuple[float, int]] = deque()  # when each lapses, and when it was taken
        self.timer: Cancellable | None = None


class Ticket(Claim):
    """A step's turn in the queue, and then its hold on what it needs."""

    __slots__ = ("granted", "_account", "_needs", "_start", "_released")

    def __init__(
        self, account: "Account", needs: dict[str, int], gates: dict[Gate, int], priority: float
    ) -> None:
        super().__init__(account._root or account, account.group, account.priority, gates, priority)
        self.granted = False
        self._account, self._needs = account, needs
        self._start: Callable[[], None] | None = None
        self._released = False

    def release(self) -> None:
        """Free what it holds, or withdraw it if it still waits. A second call does nothing."""
        if not self._released:
            self._released, self._start = True, None
            if self.amounts or self._needs:
                self._account._admission._release(self)

    def waits_for(self) -> str:
        """What holds it up, in words that follow "waits for"."""
        if self.line is None:
            return "nothing"
        reasons = []
        for gate, amount in self.amounts.items():
            if gate.admits(amount, self.line.by_run[self.run].turn):
                continue
            if not isinstance(gate, _Resource):
                reasons.append(gate.label)
                continue
            free = gate.limit - gate.held
            kept = ", but kept for a step that has waited longer" if free >= amount else ""
            reasons.append(
                f"{_words(amount)} of {gate.name!r} ({_words(free)} of {gate.label}"
                f" {_words(gate.limit)} free{kept})"
            )
        return " and ".join(reasons) or "its turn, behind other steps that need the same"


class Account:
    """One run's share. A child run's counts against its parent's too, and shares its turns."""

    __slots__ = ("group", "priority", "_admission", "_parent", "_root", "_resources", "_held")

    def __init__(
        self,
        admission: "Admission",
        resources: dict[str, _Resource],
        parent: "Account | None",
        group: str | None = None,
        priority: int = 0,
    ) -> None:
        self._admission, self._resources = admission, resources
        self.group: str | None = group
        self.priority: int = priority
        self._parent = parent
        # None for a top-level run itself, and for the runtime's own account above those.
        self._root: Account | None = parent and parent._parent and (parent._root or parent)
        self._held: dict[str, int] = {}

    def check(self, demand: Demand) -> None:
        """Raise `ResourceExhausted` if a need of `demand` can never fit."""
        self._plan(demand)

    def request(self, demand: Demand, start: Callable[[], None], priority: float = 0) -> Ticket:
        """A ticket that is `granted` at once if it fits. If not, `start` is called when it is."""
        needs, gates = self._plan(demand)
        ticket = Ticket(self, needs, gates, priority)
        self._admission._request(ticket, demand, start)
        return ticket

    def held(self) -> dict[str, float]:
        """What the running steps of this run and its children hold. Zeros are left out."""
        return {name: parts / _PARTS for name, parts in self._held.items() if parts}

    def _chain(self) -> list["Account"]:
        chain = [self]
        while (parent := chain[-1]._parent) is not None:
            chain.append(parent)
        return chain

    def _plan(self, demand: Demand) -> tuple[dict[str, int], dict[Gate, int]]:
        needs: dict[str, int] = {}
        gates: dict[Gate, int] = {}
        for name, amount in demand.needs.items():
            if not amount:
                continue
            parts = needs[name] = _parts(amount)
            limits = [each._resources[name] for each in self._chain() if name in each._resources]
            if not limits and name not in _UNLIMITED_UNLESS_DECLARED:
                known = [name for each in self._chain() for name in each._resources]
                raise ResourceExhausted(
                    f"Step {demand.step!r} needs {name!r}, which neither the run's capacity nor the"
                    f" runtime's declares.{suggestion(name, [*known, *_UNLIMITED_UNLESS_DECLARED])}"
                    f" Declare it, as in Runtime(capacity={{{name!r}: {amount:.15g}}})."
                )
            for gate in limits:
                if parts > gate.limit:
                    raise ResourceExhausted(
                        f"Step {demand.step!r} needs {_words(parts)} of {name!r}, but {gate.label}"
                        f" capacity is {_words(gate.limit)}, so it can never start."
                        " Raise the capacity, or lower the need."
                    )
                gates[gate] = parts
        return needs, gates

    def _count(self, needs: dict[str, int], sign: int) -> None:
        for account in self._chain() if needs else ():
            for name, parts in needs.items():
                account._held[name] = account._held.get(name, 0) + sign * parts


class Admission:
    """The runtime's capacity, and the steps of all its runs that wait for it. It owns no Task."""

    def __init__(
        self,
        capacity: Mapping[str, float],
        now: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], Cancellable],
    ) -> None:
        self.capacity: Mapping[str, float] = dict(capacity)
        self._now, self._call_later = now, call_later
        self._all = Account(self, _resources(capacity, "the runtime's"), None)
        self._slots: dict[tuple[str, int], Gate] = {}
        self._pools: dict[tuple[str, int], Gate] = {}
        self._rates: dict[tuple[str, int, float], _Rate] = {}
        self._queue = Queue(self._watch)
        self._timers_to_check: dict[_Rate, None] = {}
        self._to_start: deque[Ticket] = deque()
        self._starting = False

    def account(
        self,
        capacity: Mapping[str, float],
        parent: Account | None = None,
        group: str | None = None,
        priority: int = 0,
    ) -> Account:
        """The account of a new run, which has `capacity` at most."""
        resources = _resources(capacity, "the run's")
        return Account(self, resources, parent or self._all, group, priority)

    def held(self) -> dict[str, float]:
        """What all running steps hold. Zeros are left out."""
        return self._all.held()

    def _request(self, ticket: Ticket, demand: Demand, start: Callable[[], None]) -> None:
        step = demand.step
        if (most := demand.concurrency) is not None:
            if (step, most) not in self._slots:
                self._slots[step, most] = Gate(f"the concurrency of {step!r}: {most} at once", most)
            ticket.amounts[self._slots[step, most]] = 1
        if (pool := demand.pool) is not None:
            if pool not in self._pools:
                self._pools[pool] = Gate(f"one of the {pool[1]} {pool[0]}", pool[1])
            ticket.amounts[self._pools[pool]] = 1
        if demand.rate is not None:
            if (key := (step, *demand.rate)) not in self._rates:
                self._rates[key] = _Rate(*key)
            ticket.amounts[self._rates[key]] = 1
            self._lapse(self._rates[key])
            self._queue.settle()  # those that wait go first
        if not ticket.amounts:
            ticket.granted = True
            ticket._account._count(ticket._needs, 1)
            return
        self._queue.enter(ticket)
        self._settle()
        if not ticket.granted:
            # Starting others may free room for this ticket, whose caller does not have it yet.
            self._start_granted()
            ticket._start = None if ticket.granted else start
        self._start_granted()

    def _release(self, ticket: Ticket) -> None:
        if ticket.granted:
            ticket._account._count(ticket._needs, -1)
            for gate, amount in ticket.amounts.items():
                if not isinstance(gate, _Rate):
                    self._queue.give_back(gate, amount, ticket.taken_at)
        else:
            self._queue.withdraw(ticket)
        self._settle()
        self._start_granted()

    def _settle(self) -> None:
        self._queue.settle()
        while self._queue.granted:
            ticket = cast(Ticket, self._queue.granted.popleft())
            ticket.granted = True
            ticket._account._count(ticket._needs, 1)
            for gate in ticket.amounts:
                if isinstance(gate, _Rate):
                    gate.starts.append((self._now() + gate.period, ticket.taken_at))
            if ticket._start is not None:
                self._to_start.append(ticket)
        while self._timers_to_check:
            self._set_timer(self._timers_to_check.popitem()[0])

    def _start_granted(self) -> None:
        """Only the outermost call starts anything: a `start` may release, and so grant more."""
        if self._starting or not self._to_start:
            return
        self._starting = True
        failure: Exception | None = None
        try:
            while self._to_start:
                ticket = self._to_start.popleft()
                start, ticket._start = ticket._start, None
                try:
                    if start is not None:
                        start()
                except Exception as error:  # the others hold their needs, and must still start
                    failure = failure or error
        finally:
            self._starting = False
        if failure is not None:
            raise failure

    def _watch(self, gate: Gate) -> None:
        if isinstance(gate, _Rate):
            self._timers_to_check[gate] = None

    def _set_timer(self, rate: _Rate) -> None:
        """A timer runs only while a step waits for it."""
        if rate.blocked and rate.timer is None and rate.starts:
            delay = max(rate.starts[0][0] - self._now(), 0)
            rate.timer = self._call_later(delay, lambda: self._on_timer(rate))
        elif not rate.blocked and rate.timer is not None:
            rate.timer.cancel()
            rate.timer = None

    def _on_timer(self, rate: _Rate) -> None:
        rate.timer = None
        self._lapse(rate)  # by the clock, since a timer can fire early
        self._watch(rate)
        self._settle()
        self._start_granted()

    def _lapse(self, rate: _Rate) -> None:
        now = self._now() + _CLOCK_NOISE
        while rate.starts and rate.starts[0][0] <= now:
            self._queue.give_back(rate, 1, rate.starts.popleft()[1])


def _resources(capacity: Mapping[str, float], owner: str) -> dict[str, _Resource]:
    return {name: _Resource(name, owner, amount) for name, amount in capacity.items()}
