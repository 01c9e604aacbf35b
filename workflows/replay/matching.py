"""Which recorded call a replaying body means: by name and arguments, never by position.

Equal calls, and those with no arguments, go by their count. But branches may start in another
order than they once did, so a call that agrees in more of its traits is preferred.
"""

import enum
from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable
from functools import cache
from typing import Literal, TypeAlias

from regrow.storage.codec import Signature
from regrow.storage.codec.fingerprint import Fields
from regrow.workflows.match import is_marked, kept_fingerprint
from regrow.workflows.replay.branches import LOW
from regrow.workflows.replay.request import Request
from regrow.workflows.replay.sites import short_site
from regrow.workflows.store.journal import Call
from regrow.workflows.store.kinds import STOP, Kind

_NO_MARK = object()  # which no recorded call has
_DIGITS = 4  # a recorded delay is the difference of two times, and so is not exact


class _Later(enum.Enum):
    LATER = enum.auto()


LATER = _Later.LATER


_Traits: TypeAlias = tuple[str, ...]  # what two calls must agree in, as keys of `traits_of`

_ALL = ("branch", "site", "delay"), ("frozen", "site", "delay")
_SAME_DELAY = (("site", "delay"),)
_SAME_BRANCH = ("branch", "site"), ("frozen", "site"), ("branch",), ("frozen",)


def traits_of(one: Call | Request) -> dict[str, Hashable]:
    if isinstance(one, Request):
        branch, delay, until = one.branch, one.delay, one.until
    else:
        branch, until = None if one.detail is None else one.detail.branch, one.due
        delay = None if until is None else until - (one.started or 0.0)
    by_site = one.kind.by_site
    return {
        "bytes": one.arguments,  # which tell apart more than `==` does
        "branch": branch,
        "frozen": None if branch is None else branch & ~LOW,
        "site": short_site(one.site) if by_site else None,
        "delay": round(delay, _DIGITS) if by_site and delay is not None else None,
        "until": round(until, _DIGITS) if by_site and until is not None else None,
    }


def _for(request: Request, by: _Traits) -> _Traits:
    return by if request.until is None else tuple("until" if n == "delay" else n for n in by)


def _agree(request: Request, call: Call, by: _Traits) -> bool:
    new, old = traits_of(request), traits_of(call)
    return all(new[name] == old[name] for name in _for(request, by))


class _Equals:
    """Recorded calls with one name and equal arguments."""

    def __init__(self, unclaimed: dict[int, Call]) -> None:
        self.calls: list[Call] = []
        self._unclaimed = unclaimed
        self._sites: set[tuple[int, str]] = set()
        self._indexes: dict[_Traits, dict[Hashable, deque[Call]]] = {}

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self._sites.add((call.made_after, short_site(call.site)))

    def first(self, request: Request, by: _Traits = ()) -> Call | None:
        """The earliest that is unclaimed and agrees with `request`."""
        found = self._agreeing(request, by)
        while found and found[0].number not in self._unclaimed:
            found.popleft()
        return found[0] if found else None

    def _agreeing(self, request: Request, by: _Traits) -> deque[Call] | None:
        by = _for(request, by)
        if (index := self._indexes.get(by)) is None:
            index = self._indexes[by] = {}
            for call in self.calls:
                index.setdefault(tuple(map(traits_of(call).get, by)), deque()).append(call)
        return index.get(tuple(map(traits_of(request).get, by)))

    def preferences(self, requests: list[Request]) -> list[_Traits]:
        """From the strongest on. Less counts of what a deploy has evidently changed."""
        delayed = any(self._agreeing(one, ("delay",)) is None for one in requests)
        weaker = _SAME_BRANCH + _SAME_DELAY if delayed else _SAME_DELAY + _SAME_BRANCH
        order: list[_Traits] = [*_ALL, *weaker, ("site",)]
        if any((one.made_after, short_site(one.site)) not in self._sites for one in requests):
            order = [tuple(name for name in by if name != "site") for by in order]
        return [each for by in order for each in (("bytes", *by), by)]

    def preferred(self, request: Request, by: _Traits) -> Call | None:
        if request.branch is None and "delay" not in by and {"branch", "frozen"} & {*by}:
            return None
        call, earliest = self.first(request, by), self.first(request)
        if call is None or earliest is None or earliest.position is None:
            return call
        # One that was made after the earliest had ended may follow from it, as in a loop.
        concurrent = call.made_after < earliest.position or call.made_after <= request.made_after
        return call if concurrent else None

    def remaining(self, request: Request, branches: Callable[[], Container[int]]) -> Call | None:
        """The earliest, unless that is a sibling's timer with another delay: then its own."""
        call = self.first(request)
        if call is not None and not _agree(request, call, ("delay",)):
            old, new = traits_of(call), traits_of(request)
            for name in "branch", "frozen":
                if old[name] not in (None, new[name]) and old[name] in branches():
                    return self.first(request, (name,))
        return call


class Matcher:
    def __init__(self, calls: Iterable[Call]) -> None:
        self.unclaimed = {
            call.number: call
            for call in calls
            if call.kind.launch is not STOP and not call.kind.is_timeout
        }
        self.owed = len(self.unclaimed)
        self.undecided: list[tuple[Request, _Equals]] = []
        self.signatures: dict[tuple[Kind, str], Signature | None] = {}  # as the body has used them
        self._named: defaultdict[tuple[Kind, str], deque[Call]] = defaultdict(deque)
        for call in self.unclaimed.values():
            self._named[call.kind, call.name].append(call)
            if call.detail is not None and call.loose:
                self.owed -= 1
        # By the fields that their arguments lack, or by None if a `match` stands for those.
        self._equals: dict[object, dict[Fields | None, dict[Hashable, _Equals]]] = {}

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
            if _is_own(request, named[0]):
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
        branches = cache(undecided[0][0].body.loop.branches)
        for equals, requests in groups.items():
            for by in equals.preferences(requests) if len(equals.calls) + len(requests) > 2 else ():
                for request in requests:
                    if request not in found and (call := equals.preferred(request, by)):
                        found[request] = self._take(call)
            for request in requests:
                if request not in found:
                    found[request] = self._take(equals.remaining(request, branches))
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
                lacking: Fields | None = frozenset()
                if signature is not None and call.arguments is not None:
                    if is_marked(call.arguments):
                        mark, lacking = kept_fingerprint(call.arguments), None
                    else:
                        mark, lacking = signature.recorded(call.arguments)
                marks = by_lack.setdefault(lacking, {})
                marks.setdefault(mark, _Equals(self.unclaimed)).add(call)
        for lacking, marks in by_lack.items():  # those of older code come first
            equals = marks.get(_mark(request, lacking))
            if equals is not None and equals.first(request) is not None:
                return equals
        return None

    def missing(self) -> list[Call]:
        """The calls that the body made once, and has not made again."""
        return [call for call in self.unclaimed.values() if not call.loose]


NO_CALLS = Matcher(())  # for all bodies with an empty journal, which never ask it to claim one


def _mark(request: Request, lacking: Fields | None) -> Hashable:
    """What it is compared by, with the calls that were recorded in one way."""
    signature, arguments, unstored = request.signature, request.arguments, request.unstored
    if signature is None or arguments is None:
        return None
    if lacking is None:
        return _NO_MARK if unstored is None else kept_fingerprint(arguments)
    if unstored is not None and (arguments := unstored.encoded()) is None:
        return _NO_MARK
    return signature.fingerprint(arguments, lacking)


def _is_own(request: Request, call: Call) -> bool:
    if not call.kind.by_site:
        return call.detail is None or call.detail.branch in (None, request.branch)
    return _agree(request, call, _ALL[0])
