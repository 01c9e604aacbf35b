"""Who goes next when steps wait for limited things.

Every limit is a `Gate`: a resource of the runtime or of a run, a step's concurrency, or its rate.
Claims on the same gates for about the same amounts share a `Line`, so that the work of a decision
grows with the kinds of step that wait, and not with their number. In a line the runs take turns. A
line is blocked at one gate that stops it, and is looked at again only when that gate opens.

Filling gaps without starving anyone needs no estimate of durations. A line that is overtaken at a
gate becomes its guard. Others may go on filling gaps while the claims that were there first are
enough to block the guard. From the moment that only the fillers block it, its share is set aside.
A guard binds only those whose turn is later, so the oldest turn is bound by none: no deadlock.
"""

import bisect
import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from operator import attrgetter

# How many lines at a gate are tried for a gap. It bounds the cost of a release when each of many
# runs has a capacity, and so a line, of its own. Lines further back move up as these are served.
_WINDOW = 128

_turn_of = attrgetter("turn")


class Gate:
    __slots__ = ("label", "limit", "held", "blocked", "guard", "guarded_at", "held_before")

    def __init__(self, label: str, limit: int) -> None:
        self.label, self.limit, self.held = label, limit, 0
        self.blocked: list[Line] = []  # by turn
        self.guard: Line | None = None
        self.guarded_at = 0
        self.held_before = 0  # by claims that are older than the guard

    def admits(self, amount: int, turn: int) -> bool:
        room = self.limit - self.held - amount
        if room >= 0 and self.guard is not None and self.guard.turn < turn:
            share = self.guard.head.amounts[self]
            return room >= share or self.held_before + share > self.limit
        return room >= 0


class Claim:
    __slots__ = ("run", "amounts", "rank", "line", "taken_at")

    def __init__(self, run: Hashable, amounts: dict[Gate, int], priority: float) -> None:
        self.run, self.amounts = run, amounts
        self.rank = (-priority, 0)
        self.line: Line | None = None
        self.taken_at = 0


class _RunClaims:
    """One run's claims in one line. Withdrawn ones stay in the heap, but never on top."""

    __slots__ = ("turn", "heap", "waiting")

    def __init__(self, turn: int) -> None:
        self.turn, self.waiting = turn, 0
        self.heap: list[tuple[tuple[float, int], Claim]] = []


class Line:
    __slots__ = ("key", "by_run", "turn", "head", "gate")

    def __init__(self, key: Hashable, head: Claim, turn: int) -> None:
        self.key, self.head, self.turn = key, head, turn
        self.by_run: OrderedDict[Hashable, _RunClaims] = OrderedDict()
        self.gate: Gate | None = None


def _size_class(amount: int) -> int:
    """Amounts within an eighth of each other count as one size."""
    spare = max(amount.bit_length() - 4, 0)
    return amount >> spare << spare


def blocker(claim: Claim, turn: int) -> Gate | None:
    for gate, amount in claim.amounts.items():
        if not gate.admits(amount, turn):
            return gate
    return None


class Queue:
    """Decides, and calls nothing but `watch`, which hears of each gate whose lines change."""

    def __init__(self, watch: Callable[[Gate], None]) -> None:
        self.granted: deque[Claim] = deque()
        """Claims that waited and now hold their amounts, for the owner to start."""

        self._watch = watch
        self._tick = itertools.count(1).__next__
        self._lines: dict[Hashable, Line] = {}
        self._lines_of: dict[Hashable, dict[Line, None]] = {}
        self._opened: dict[Gate, None] = {}

    def enter(self, claim: Claim) -> None:
        """Take the claim's amounts, or line it up."""
        turn = self._tick()
        gate = blocker(claim, turn)
        if gate is None:
            self._take(claim, turn)
            return
        key = frozenset([(each, _size_class(amount)) for each, amount in claim.amounts.items()])
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = Line(key, claim, turn)
            self._block(line, gate)
        if (claims := line.by_run.get(claim.run)) is None:
            claims = line.by_run[claim.run] = _RunClaims(turn)
            self._lines_of.setdefault(claim.run, {})[line] = None
        claim.line, claim.rank = line, (claim.rank[0], turn)
        claims.waiting += 1
        heapq.heappush(claims.heap, (claim.rank, claim))
        self._refresh(line)

    def withdraw(self, claim: Claim) -> None:
        line, claim.line = claim.line, None
        assert line is not None
        claims = line.by_run[claim.run]
        claims.waiting -= 1
        if len(claims.heap) > 2 * claims.waiting + 16:
            claims.heap = sorted(entry for entry in claims.heap if entry[1].line is line)
        while claims.heap and claims.heap[0][1].line is None:
            heapq.heappop(claims.heap)
        if not claims.heap:
            del line.by_run[claim.run], self._lines_of[claim.run][line]
            if not self._lines_of[claim.run]:
                del self._lines_of[claim.run]
        self._refresh(line)

    def give_back(self, gate: Gate, amount: int, taken_at: int) -> None:
        gate.held -= amount
        if taken_at < gate.guarded_at:
            gate.held_before -= amount
        if gate.blocked:
            self._opened[gate] = None

    def settle(self) -> None:
        """Grant all that now fits, the oldest turn first."""
        while self._opened:
            fitting = []
            for gate in list(self._opened):
                if (line := self._first_that_fits(gate)) is None:
                    del self._opened[gate]
                else:
                    fitting.append(line)
            if fitting:
                self._serve(min(fitting, key=_turn_of))

    def _first_that_fits(self, gate: Gate) -> Line | None:
        at = 0
        while at < len(gate.blocked) and at < _WINDOW and gate.held < gate.limit:
            line = gate.blocked[at]
            if not gate.admits(line.head.amounts[gate], line.turn):
                at += 1
            elif (other := blocker(line.head, line.turn)) is None:
                return line
            else:
                self._unblock(line)
                self._block(line, other)
        return None

    def _serve(self, line: Line) -> None:
        """It is this run's turn, which goes to its most urgent claim on any of these gates."""
        run, turn, gates = line.head.run, line.turn, line.head.amounts.keys()
        rivals = {line: line.head}
        if not any(gate.guard is line for gate in gates):
            for other in itertools.islice(self._lines_of[run], _WINDOW):
                claim = other.by_run[run].heap[0][1]
                if not gates.isdisjoint(claim.amounts) and blocker(claim, turn) is None:
                    rivals[other] = claim
        best = min(rivals.values(), key=attrgetter("rank"))
        self.withdraw(best)
        for rival in rivals:
            if run in rival.by_run:
                rival.by_run[run].turn = self._tick()
                rival.by_run.move_to_end(run)
                self._refresh(rival)
        self._take(best, turn)

    def _take(self, claim: Claim, turn: int) -> None:
        claim.taken_at = self._tick()
        for gate, amount in claim.amounts.items():
            if gate.blocked:
                self._guard_overtaken(gate, claim, turn)
            gate.held += amount
        self.granted.append(claim)

    def _guard_overtaken(self, gate: Gate, claim: Claim, turn: int) -> None:
        for line in itertools.islice(gate.blocked, _WINDOW):
            if line.turn >= turn or (gate.guard is not None and gate.guard.turn <= line.turn):
                return
            if line.head.run is not claim.run or line.head.rank[0] <= claim.rank[0]:
                gate.guard, gate.guarded_at, gate.held_before = line, claim.taken_at, gate.held
                self._opened[gate] = None
                return

    def _refresh(self, line: Line) -> None:
        """Bring `head` and `turn` up to date, and all that hangs on them."""
        first = next(iter(line.by_run.values()), None)
        if first is not None and first.turn == line.turn and first.heap[0][1] is line.head:
            return
        moved = first is None or first.turn != line.turn
        for gate in line.head.amounts:
            if gate.guard is line:
                self._opened[gate] = None
                gate.guard = None if moved else line
        blocked_at = self._unblock(line)
        self._opened[blocked_at] = None
        if first is None:
            del self._lines[line.key]
        else:
            line.turn, line.head = first.turn, first.heap[0][1]
            self._block(line, blocked_at)

    def _block(self, line: Line, gate: Gate) -> None:
        line.gate = gate
        bisect.insort(gate.blocked, line, key=_turn_of)
        self._watch(gate)

    def _unblock(self, line: Line) -> Gate:
        gate = line.gate
        assert gate is not None
        del gate.blocked[bisect.bisect_left(gate.blocked, line.turn, key=_turn_of)]
        self._watch(gate)
        return gate
