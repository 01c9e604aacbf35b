"""Who goes next when steps wait for limited things.

Every limit is a `Gate`: a resource of the runtime or of a run, a step's concurrency, or its rate.
Claims on the same gates for about the same amounts share a `Line`, so that the work of a decision
grows with the kinds of step that wait, and not with their number. In a line the runs take turns. A
line is blocked at one gate that stops it, and is looked at again only when that gate opens.

At a gate the groups take turns, and a group's lines go by their priority and then by their turn.

Filling gaps without starving anyone needs no estimate of durations. A line that is overtaken at a
gate becomes its guard. Others may go on filling gaps while the claims that were there first are
enough to block the guard. From the moment that only the fillers block it, its share is set aside.
A guard binds only its juniors, so the most senior line is bound by none: no deadlock.
"""

import bisect
import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter

# How many lines at a gate are tried for a gap. It bounds the cost of a release when each of many
# runs has a capacity, and so a line, of its own. Lines further back move up as these are served.
_WINDOW = 128
_MANY_GATES = 16  # that have room at once, as when a limit for each group is raised

_turn_of = attrgetter("turn")
_place_of = attrgetter("level", "turn")


class _GroupLines:
    """One group's lines at one gate."""

    __slots__ = ("turn", "lines")

    def __init__(self, turn: float) -> None:
        self.turn = turn  # infinite for the group that was served last, until another is
        self.lines: list[Line] = []  # by `_place_of`


class Gate:
    __slots__ = (
        "label", "limit", "held", "blocked", "by_group", "served", "guard", "guarded_at",
        "held_before",
    )  # fmt: skip

    has_gaps = True  # its claims differ in size, so a large one may need a guard

    def __init__(self, label: str, limit: int) -> None:
        self.label, self.limit, self.held = label, limit, 0
        self.blocked: list[_GroupLines] = []  # by turn
        self.by_group: dict[str | None, _GroupLines] = {}
        self.served: str | None = None  # the group that took it last
        self.guard: Line | None = None
        self.guarded_at = 0
        self.held_before = 0  # by claims that are older than the guard

    def admits(self, amount: int, seniority: float) -> bool:
        room = self.limit - self.held - amount
        if room >= 0 and self.guard is not None and self.guard.seniority < seniority:
            share = self.guard.head.amounts[self]
            return room >= share or self.held_before + share > self.limit
        return room >= 0

    def missed(self, line: "Line") -> None:
        """It was the turn of `line` here, but another gate stopped it."""

    def lines(self) -> Iterator["Line"]:
        """The first of those that are blocked here, in the order in which they are served."""
        lines = itertools.chain.from_iterable(group.lines for group in self.blocked)
        return itertools.islice(lines, _WINDOW)


class Claim:
    """`priority` is its run's, and `urgency` orders it among the claims of that run."""

    __slots__ = ("run", "group", "level", "amounts", "rank", "line", "taken_at")

    def __init__(
        self,
        run: Hashable,
        group: str | None,
        priority: int,
        amounts: dict[Gate, int],
        urgency: float,
    ) -> None:
        self.run, self.group, self.level, self.amounts = run, group, -priority, amounts
        self.rank = (-urgency, 0)
        self.line: Line | None = None
        self.taken_at = 0


class _RunClaims:
    """One run's claims in one line. Withdrawn ones stay in the heap, but never on top."""

    __slots__ = ("turn", "heap", "waiting")

    def __init__(self, turn: int) -> None:
        self.turn, self.waiting = turn, 0
        self.heap: list[tuple[tuple[float, int], Claim]] = []


class Line:
    __slots__ = ("key", "group", "level", "by_run", "turn", "seniority", "misses", "head", "gate")

    def __init__(self, key: Hashable, head: Claim, turn: int) -> None:
        self.key, self.head, self.turn = key, head, turn
        self.group, self.level = head.group, head.level
        self.seniority: float = turn  # lower than its turn, if it guards against older claims
        self.misses = 0  # in this turn
        self.by_run: OrderedDict[Hashable, _RunClaims] = OrderedDict()
        self.gate: Gate | None = None


def _size_class(amount: int) -> int:
    """Amounts within an eighth of each other count as one size."""
    spare = max(amount.bit_length() - 4, 0)
    return amount >> spare << spare


def blocker(claim: Claim, seniority: float) -> Gate | None:
    for gate, amount in claim.amounts.items():
        if not gate.admits(amount, seniority):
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
        if (gate := blocker(claim, turn)) is None:
            self._take(claim, turn, math.inf)
        else:
            self._line_up(claim, gate, turn)

    def line_up(self, claim: Claim) -> None:
        """Leave it to `settle` even if it fits, for there may be room that others wait for."""
        turn = self._tick()
        gate = blocker(claim, turn) or next(iter(claim.amounts))
        self._line_up(claim, gate, turn)
        self._opened[gate] = None

    def _line_up(self, claim: Claim, gate: Gate, turn: int) -> None:
        sizes = frozenset([(each, _size_class(amount)) for each, amount in claim.amounts.items()])
        if (line := self._lines.get(key := (sizes, claim.group, claim.level))) is None:
            line = self._lines[key] = Line(key, claim, turn)
            self._block(line, gate, turn)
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

    def set_room(self, gate: Gate, room: int) -> None:
        """For a gate whose owner does the counting."""
        gate.limit, gate.held = room, 0
        if gate.blocked:
            self._opened[gate] = None

    def settle(self) -> None:
        """Grant all that now fits, in turn."""
        while self._opened:
            fitting = []
            for gate in list(self._opened):
                if (line := self._first_that_fits(gate)) is None:
                    del self._opened[gate]
                else:
                    fitting.append(line)
            if len(fitting) > _MANY_GATES:
                self._serve_a_round(fitting)
            elif len(fitting) > 1:
                group = min(fitting, key=_turn_of_group).group
                self._serve(min((line for line in fitting if line.group == group), key=_place_of))
            elif fitting:
                self._serve(fitting[0])

    def _serve_a_round(self, fitting: list[Line]) -> None:
        """One grant at each of their gates, since a look at all for each grant is quadratic."""
        fitting.sort(key=lambda line: (_turn_of_group(line), _place_of(line)))
        for gate in [line.gate for line in fitting]:
            assert gate is not None
            if (line := self._first_that_fits(gate)) is not None:
                self._serve(line)

    def _first_that_fits(self, gate: Gate) -> Line | None:
        while gate.held < gate.limit:
            for line in gate.lines():
                if gate.admits(line.head.amounts[gate], line.seniority):
                    break
            else:
                return None
            if (other := blocker(line.head, line.seniority)) is None:
                return line
            self._block(line, other, self._unblock(line))
            line.misses += 1
            gate.missed(line)
        return None

    def _serve(self, line: Line) -> None:
        """It is this run's turn, which goes to its most urgent claim on any of these gates."""
        run, seniority, gates = line.head.run, line.seniority, line.head.amounts.keys()
        rivals = {line: line.head}
        if not any(gate.guard is line for gate in gates):
            for other in itertools.islice(self._lines_of[run], _WINDOW):
                claim = other.by_run[run].heap[0][1]
                if not gates.isdisjoint(claim.amounts) and blocker(claim, seniority) is None:
                    rivals[other] = claim
        best = min(rivals.values(), key=attrgetter("rank"))
        turn, group_turn = line.turn, _turn_of_group(line)
        self.withdraw(best)
        for rival in rivals:
            if run in rival.by_run:
                rival.by_run[run].turn = self._tick()
                rival.by_run.move_to_end(run)
                self._refresh(rival)
        self._take(best, turn, group_turn)

    def _take(self, claim: Claim, turn: int, group_turn: float) -> None:
        claim.taken_at = self._tick()
        for gate, amount in claim.amounts.items():
            if gate.blocked:
                if gate.has_gaps:
                    self._guard_overtaken(gate, claim, turn, group_turn)
                self._end_turn(gate, claim.group)
            gate.held += amount
            gate.served = claim.group
        self.granted.append(claim)

    def _end_turn(self, gate: Gate, group: str | None) -> None:
        """The group goes behind all that wait, and behind those that come before the next grant."""
        if gate.blocked[-1].turn == math.inf:
            gate.blocked[-1].turn = self._tick()
        if (served := gate.by_group.get(group)) is not None:
            _remove(gate.blocked, served)
            served.turn = math.inf
            gate.blocked.append(served)

    def _guard_overtaken(self, gate: Gate, claim: Claim, turn: int, group_turn: float) -> None:
        for line in gate.lines():
            if line.group == claim.group:
                if _place_of(line) >= (claim.level, turn):
                    return
            elif _turn_of_group(line) > group_turn:
                return
            seniority = min(line.seniority, turn - 0.5)
            if gate.guard is line:
                line.seniority = seniority
            if gate.guard is not None and gate.guard.seniority <= seniority:
                return
            if line.head.run is not claim.run or line.head.rank[0] <= claim.rank[0]:
                gate.guard, gate.guarded_at, gate.held_before = line, claim.taken_at, gate.held
                line.seniority = seniority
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
        blocked_at = line.gate
        assert blocked_at is not None
        self._opened[blocked_at] = None
        if first is None:
            self._unblock(line)
            del self._lines[line.key]
            return
        lines = blocked_at.by_group[line.group].lines
        del lines[bisect.bisect_left(lines, _place_of(line), key=_place_of)]
        line.turn, line.head = first.turn, first.heap[0][1]
        if moved:
            line.seniority, line.misses = line.turn, 0
        bisect.insort(lines, line, key=_place_of)
        self._watch(blocked_at)

    def _block(self, line: Line, gate: Gate, group_turn: float) -> None:
        line.gate = gate
        if (group := gate.by_group.get(line.group)) is None:
            turn = self._tick() if group_turn == math.inf else group_turn
            turn = math.inf if line.group == gate.served else turn
            group = gate.by_group[line.group] = _GroupLines(turn)
            bisect.insort(gate.blocked, group, key=_turn_of)
        bisect.insort(group.lines, line, key=_place_of)
        self._watch(gate)

    def _unblock(self, line: Line) -> float:
        """Returns the turn that its group had there."""
        gate = line.gate
        assert gate is not None
        group = gate.by_group[line.group]
        del group.lines[bisect.bisect_left(group.lines, _place_of(line), key=_place_of)]
        if not group.lines:
            _remove(gate.blocked, gate.by_group.pop(line.group))
        self._watch(gate)
        return group.turn


def _turn_of_group(line: Line) -> float:
    assert line.gate is not None
    return line.gate.by_group[line.group].turn


def _remove(groups: list[_GroupLines], group: _GroupLines) -> None:
    del groups[groups.index(group, bisect.bisect_left(groups, group.turn, key=_turn_of))]
