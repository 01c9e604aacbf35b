"""What an attempt must have before it starts, and gives back when it ends.

It gets these in order: a permit of its step's limits, then slots in this process, and after a
death of the process its turn among the work that may have caused that.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from regrow.actors.mail.poison import GuardedWork
from regrow.actors.mail.router import MailRouter
from regrow.actors.policies import Limit
from regrow.workflows.admission.accounts import Account, Demand, Ticket
from regrow.workflows.admission.permits import Permit
from regrow.workflows.execution.run_permits import RunPermits
from regrow.workflows.store.wording import limits_in_words


class Applicant(Protocol):
    """An `Attempt`."""

    over: bool

    @property
    def priority(self) -> float: ...

    @property
    def under_way(self) -> bool: ...

    def guarded(self, callback: Callable[[], object]) -> None: ...

    def note_wait(self, what: str | None) -> None: ...

    def record_start(self) -> None: ...


class RunShares(Protocol):
    """The `RunLimits` of its run."""

    def account(self) -> Account: ...

    def permits(self) -> RunPermits: ...


class Clearance:
    __slots__ = (
        "permit", "_ticket", "_suspect", "_attempt", "_run", "_router", "_limits", "_demand",
    )  # fmt: skip

    def __init__(
        self,
        attempt: Applicant,
        run: RunShares,
        router: MailRouter,
        limits: tuple[Limit, ...],
        demand: Demand,
        suspect: GuardedWork | None,
    ) -> None:
        self.permit: Permit | None = None
        self._ticket: Ticket | None = None
        self._suspect = suspect
        self._attempt, self._run, self._router = attempt, run, router
        self._limits, self._demand = limits, demand

    def ask(self) -> None:
        """Get what is still lacking. Once nothing is, now or later, the attempt starts."""
        attempt, demand = self._attempt, self._demand
        if attempt.over or (self._limits and not self._has_permit()):
            return
        if demand.needs or demand.concurrency or demand.rate or demand.pool:
            admitted = partial(attempt.guarded, self._admitted)
            self._ticket = ticket = self._run.account().request(demand, admitted, attempt.priority)
            if not ticket.granted:
                return self._wait(ticket.waits_for())
        self._admitted()

    def _has_permit(self) -> bool:
        if (permit := self.permit) is None:
            attempt = self._attempt
            permit = self.permit = self._run.permits().request(self._limits, attempt.priority)
            if not permit.granted:
                permit.wake = partial(attempt.guarded, self.ask)
                self._wait(limits_in_words(permit.key[0]))
        return permit.granted

    def _wait(self, what: str | None) -> None:
        if self._suspect is not None:  # it must keep nobody out meanwhile
            self._router.poison.leave(self._suspect)
        self._attempt.note_wait(what)

    def _admitted(self) -> None:
        attempt = self._attempt
        if attempt.over or attempt.under_way:
            return
        if self._suspect is None or self._router.poison.enter(self._suspect):
            return attempt.record_start()
        for held in self.hand_over():  # the work that runs may need them
            self._router.system.clock.call_soon(held.release)
        attempt.note_wait("its turn among the work that was running when the process died")

    def hand_over(self) -> list[Ticket | Permit]:
        """The caller is to release these."""
        held = [each for each in (self._ticket, self.permit) if each is not None]
        self._ticket = self.permit = None
        return held

    def release(self) -> None:
        for held in self.hand_over():
            held.release()
        suspect, self._suspect = self._suspect, None
        if suspect is not None:
            self._router.poison.leave(suspect)
