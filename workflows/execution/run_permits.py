"""A run's permits: its workflow's own, and those that its steps wait for while it is evicted."""

from collections.abc import Callable, Iterable, Sequence

from regrow.actors.policies import Limit
from regrow.storage.tables.limits import PermitRow
from regrow.workflows.admission.messages import (
    AskPermit,
    Narrow,
    Release,
    RunGrant,
    joined,
    names_in,
)
from regrow.workflows.admission.permits import Asker, Permit, Permits
from regrow.workflows.execution.state import RunState
from regrow.workflows.store.names import ancestors
from regrow.workflows.store.records import StepTurn


class RunPermits:
    __slots__ = ("asker", "_permits", "_state", "_reserved")

    def __init__(self, permits: Permits, state: RunState) -> None:
        self._permits, self._state = permits, state
        root = [state.id, *dict(ancestors(state.id))][-1]
        self.asker = Asker(state.group or "", state.priority, root)
        self._reserved: dict[str, Permit] = {}  # for a step that the replay has yet to ask for

    # Its workflow's permit

    def seek(self, limits: Sequence[Limit]) -> bool:
        """True if the run has what it needs to start. Otherwise it is sent a `RunGrant`."""
        state, names, position = self._state, joined(limits), 0
        if (state.limits or state.detail.holds) not in (None, names):  # a deploy has changed them
            self._release()
            position = int(state.created * 1e6)  # ahead of the runs that came after it
        if limits and state.permit is None:
            self._permits.declare(limits)
            row = self._permits.new_row(names, self.asker, position)._replace(run=state.id)
            if self._permits.ask_for_run(row):
                state.set_permit(row.id, holds=names)
            else:
                state.set_permit(row.id, waits_for=names)
        return state.limits is None

    def keep_only(self, limits: Sequence[Limit]) -> None:
        """Let go of the limits that a deploy has taken from its workflow: a step may have them."""
        id, held = self._state.permit, names_in(self._state.detail.holds)
        kept = [limit for limit in limits if limit.name in held]
        if id is None or len(kept) == len(held):
            return
        if kept:
            self._state.set_permit(id, holds=joined(kept))
            self._permits.send_now(Narrow(id, joined(kept)))
        else:
            self._release()

    def begin(self) -> None:
        if (id := self._state.permit) is not None:
            self._permits.began(id)

    def leave(self) -> None:
        """Give up all that it holds and waits for."""
        self._release()
        self.drop_unused()

    def _release(self) -> None:
        state = self._state
        if (id := state.permit) is not None:
            unused = state.started is None or state.limits is not None
            state.set_permit(None)
            self._permits.send_now(Release(id, unused))

    def take(self, grant: RunGrant) -> bool:
        """False if the run does not want it any more."""
        state = self._state
        if grant.id == state.permit and state.started is None:
            state.set_permit(grant.id, holds=grant.limits)
        elif self._end_turn(lambda turn: turn.permit == grant.id) is not None:
            key = grant.limits, self.asker.group
            self._reserved[grant.limits] = self._permits.adopt(grant.id, key)
        else:
            return False
        return True

    # Its steps' permits

    def request(self, limits: Sequence[Limit], urgency: float) -> Permit:
        position = 0
        if self._reserved or self._state.detail.turns:
            names = joined(limits)
            self._permits.declare(limits)
            if (permit := self._reserved.pop(names, None)) is not None:
                return permit
            if (turn := self._end_turn(lambda turn: turn.limits == names)) is not None:
                self._permits.send_now(Release(turn.permit, unused=True))
                position = turn.position
        return self._permits.request(limits, self.asker, urgency, position)

    def store_turns(self, waiting: Iterable[Permit]) -> list[PermitRow]:
        """One for each set of limits that steps wait for. `ask` for them once it is evicted."""
        first: dict[str, int] = {}
        for permit in waiting:
            first[permit.key[0]] = min(first.get(permit.key[0], permit.position), permit.position)
        rows = [self._permits.new_row(names, self.asker, at) for names, at in first.items()]
        self._state.set_turns([StepTurn(row.id, row.limits, row.position) for row in rows])
        return [row._replace(run=self._state.id) for row in rows]

    def ask(self, rows: Iterable[PermitRow]) -> None:
        for row in rows:
            self._permits.send_now(AskPermit(row))

    def _end_turn(self, wanted: Callable[[StepTurn], bool]) -> StepTurn | None:
        turns = self._state.detail.turns
        if (found := next(filter(wanted, turns), None)) is not None:
            self._state.set_turns([turn for turn in turns if turn is not found])
        return found

    @property
    def has_unused(self) -> bool:
        return bool(self._reserved or self._state.detail.turns)

    def drop_reserved(self) -> None:
        while self._reserved:
            self._reserved.popitem()[1].release()

    def drop_unused(self) -> None:
        """No step has asked for what was stored or reserved for it, and none will."""
        if turns := self._state.detail.turns:
            self._state.set_turns([])
        for turn in turns:
            self._permits.send_now(Release(turn.permit, unused=True))
        self.drop_reserved()
