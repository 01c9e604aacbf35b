"""Which recorded call a replaying body means: by name and arguments, never by position.

Equal calls, and those with no arguments, go by their count. But branches may start in another
order than they once did, so a call that agrees in its branch, line and delay is preferred.
"""

import enum
from collections import deque
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Literal, NamedTuple

from regrow.storage.codec import Signature
from regrow.storage.codec.fingerprint import Fields
from regrow.workflows.replay.loop import short_site
from regrow.workflows.replay.request import Request
from regrow.workflows.store.journal import Call
from regrow.workflows.store.kinds import STOP, Kind

_DIGITS = 4  # a recorded delay is the difference of two times, and so is not exact


class _Later(enum.Enum):
    LATER = enum.auto()


LATER = _Later.LATER


class _Preference(NamedTuple):
    """What two calls must agree in."""

    branch: bool = False
    site: bool = False
    delay: bool = False
    moment: bool = False  # the delay is given as the moment when it ends


_ALL = _Preference(branch=True, site=True, delay=True)
_SAME_DELAY = _Preference(site=True, delay=True)
_SAME_BRANCH = _Preference(branch=True, site=True), _Preference(branch=True)
_SAME_SITE = _Preference(site=True)


def _traits(one: Call | Request, by: _Preference) -> Hashable:
    if isinstance(one, Request):
        branch, delay = one.branch, one.until if by.moment else one.delay
    else:
        branch = None if one.detail is None else one.detail.branch
        delay = None if one.due is None else one.due - (0.0 if by.moment else one.started or 0.0)
    by_site = one.kind.by_site
    return (
        branch if by.branch else None,
        short_site(one.site) if by.site and by_site else None,
        round(delay, _DIGITS) if by.delay and by_site and delay is not None else None,
    )


def _for(request: Request, by: _Preference) -> _Preference:
    return by if request.until is None else by._replace(moment=True)


class _Equals:
    """Recorded calls with one name and equal arguments."""

    def __init__(self, unclaimed: dict[int, Call]) -> None:
        self.calls: list[Call] = []
        self._unclaimed = unclaimed
        self._indexes: dict[_Preference, dict[Hashable, deque[Call]]] = {}

    def first(self, request: Request, by: _Preference = _Preference()) -> Call | None:  # noqa: B008
        """The earliest that is unclaimed and agrees with `request`."""
        found = self._agreeing(request, by)
        while found and found[0].number not in self._unclaimed:
            found.popleft()
        return found[0] if found else None

    def _agreeing(self, request: Request, by: _Preference) -> deque[Call] | None:
        by = _for(request, by)
        if (index := self._indexes.get(by)) is None:
            index = self._indexes[by] = {}
            for call in self.calls:
                index.setdefault(_traits(call, by), deque()).append(call)
        return index.get(_traits(request, by))

    @cached_property
    def _sites(self) -> dict[int, set[str]]:
        sites: dict[int, set[str]] = {}
        for call in self.calls:
            sites.setdefault(call.made_after, set()).add(short_site(call.site))
        return sites

    def preferences(self, requests: list[Request]) -> list[_Preference]:
        """From the strongest on. Less counts of what a deploy has evidently changed."""
        delayed = any(self._agreeing(one, _Preference(delay=True)) is None for one in requests)
        weaker = [*_SAME_BRANCH, _SAME_DELAY] if delayed else [_SAME_DELAY, *_SAME_BRANCH]
        order = [_ALL, *weaker, _SAME_SITE]
        moved = any(short_site(r.site) not in self._sites.get(r.made_after, ()) for r in requests)
        return [by._replace(site=False) for by in order] if moved else order

    def preferred(self, request: Request, by: _Preference) -> Call | None:
        if by.branch and not by.delay and request.branch is None:
            return None
        call, earliest = self.first(request, by), self.first(request)
        if call is None or earliest is None or earliest.position is None:
            return call
        # One that was made after the earliest had ended may follow from it, as in a loop.
        concurrent = call.made_after < earliest.position or call.made_after <= request.made_after
        return call if concurrent else None


class Matcher:
    def __init__(self, calls: Iterable[Call]) -> None:
        self.unclaimed = {call.number: call for call in calls if call.kind.launch is not STOP}
        self.owed = sum(not call.loose for call in self.unclaimed.values())
        self.undecided: list[tuple[Request, _Equals]] = []
        self.signatures: dict[tuple[Kind, str], Signature | None] = {}  # as the body has used them
        self._named: dict[tuple[Kind, str], deque[Call]] = {}
        for call in self.unclaimed.values():
            self._named.setdefault((call.kind, call.name), deque()).append(call)
        self._equals: dict[object, dict[Fields, dict[Hashable, _Equals]]] = {}

    def claim(self, request: Request) -> Call | Literal[_Later.LATER] | None:
        """`LATER` if it depends on what else the body asks for before it comes to rest."""
        name = request.kind, request.name
        self.signatures[name] = request.signature
        named = self._named.get(name)
        while named and named[0].number not in self.unclaimed:
            named.popleft()
        if not named:
            return None
        # Nearly always it is the earliest, byte for byte, and then nothing need be decoded.
        if named[0].arguments == request.arguments and not self.undecided:
            if _agree(request, named[0]):
                return self._take(named[0])
        if (equals := self._find(request, named)) is None:
            return None
        if not request.kind.awaited:  # nothing comes of it that could go to the wrong branch
            return self._take(equals.first(request))
        self.undecided.append((request, equals))
        return LATER

    def decide(self) -> list[tuple[Request, Call | None]]:
        """Match what was left for later, all at once, so that none takes what another fits."""
        undecided, self.undecided = self.undecided, []
        groups: dict[_Equals, list[Request]] = {}
        for request, equals in undecided:
            groups.setdefault(equals, []).append(request)
        found: dict[Request, Call | None] = {}
        for equals, requests in groups.items():
            for by in equals.preferences(requests) if len(equals.calls) + len(requests) > 2 else ():
                for request in requests:
                    if request not in found and (call := equals.preferred(request, by)):
                        found[request] = self._take(call)
            for request in requests:
                if request not in found:
                    found[request] = self._take(equals.first(request))
        return [(request, found[request]) for request, _ in undecided]

    def _take(self, call: Call | None) -> Call | None:
        if call is not None:
            del self.unclaimed[call.number]
            self.owed -= not call.loose
        return call

    def _find(self, request: Request, named: Iterable[Call]) -> _Equals | None:
        signature = request.signature
        key = (request.kind, request.name, signature)
        if (by_lack := self._equals.get(key)) is None:
            # Today's signature reads the old arguments, so that a new default changes nothing.
            by_lack = self._equals[key] = {}
            for call in named:
                mark: Hashable = None
                lacking: Fields = frozenset()
                if signature is not None and call.arguments is not None:
                    mark, lacking = signature.recorded(call.arguments)
                marks = by_lack.setdefault(lacking, {})
                marks.setdefault(mark, _Equals(self.unclaimed)).calls.append(call)
        for lacking, marks in by_lack.items():  # those of older code come first
            mark = None
            if signature is not None and request.arguments is not None:
                mark = signature.fingerprint(request.arguments, lacking)
            if (equals := marks.get(mark)) is not None and equals.first(request) is not None:
                return equals
        return None

    def missing(self) -> list[Call]:
        """The calls that the body made once, and has not made again."""
        return [call for call in self.unclaimed.values() if not call.loose]


def _agree(request: Request, call: Call) -> bool:
    if not call.kind.by_site:
        return call.detail is None or call.detail.branch in (None, request.branch)
    by = _for(request, _ALL)
    return _traits(request, by) == _traits(call, by)
