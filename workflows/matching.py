"""Which recorded call a replaying body means: by name, arguments and count, never by position."""

from collections import deque
from collections.abc import Iterable

from regrow.storage.codec import Signature, readable
from regrow.workflows.journal import Call
from regrow.workflows.loop import short_site
from regrow.workflows.request import Request

_SHOWN = 120  # characters of a call's arguments in a message


class Matcher:
    def __init__(self, calls: Iterable[Call]) -> None:
        self.unclaimed = {call.number: call for call in calls if call.kind != "stop"}
        self.owed = sum(not call.loose for call in self.unclaimed.values())
        self._named: dict[tuple[str, str], deque[Call]] = {}
        for call in self.unclaimed.values():
            self._named.setdefault((call.kind, call.name), deque()).append(call)
        self._alike: dict[tuple[str, str, Signature | None], dict[object, deque[Call]]] = {}

    def claim(self, request: Request) -> Call | None:
        named = self._named.get((request.kind, request.name))
        while named and named[0].number not in self.unclaimed:
            named.popleft()
        if not named:
            return None
        # Nearly always it is the earliest, byte for byte, and then nothing need be decoded.
        call = named[0] if named[0].arguments == request.arguments else self._find(request, named)
        if call is not None:
            del self.unclaimed[call.number]
            self.owed -= not call.loose
        return call

    def _find(self, request: Request, named: Iterable[Call]) -> Call | None:
        signature = request.signature
        group = (request.kind, request.name, signature)
        if (alike := self._alike.get(group)) is None:
            # Today's signature reads the old arguments, so that a new default changes nothing.
            alike = self._alike[group] = {}
            for call in named:
                alike.setdefault(_fingerprint(signature, call.arguments), deque()).append(call)
        waiting = alike.get(_fingerprint(signature, request.arguments))
        while waiting:
            if (call := waiting.popleft()).number in self.unclaimed:
                return call
        return None

    def missing(self) -> list[Call]:
        """The calls that the body made once, and has not made again."""
        return [call for call in self.unclaimed.values() if not call.loose]


def _fingerprint(signature: Signature | None, arguments: bytes | None) -> object:
    return None if signature is None or arguments is None else signature.fingerprint(arguments)


def describe_call(call: Call | Request) -> str:
    """Such as `step charge(order=17) at shop.py:12`."""
    text = {
        "step": f"step {call.name}",
        "child": f"child workflow {call.name}",
        "skip": f"skipped node {call.name}",
        "sleep": "flow.sleep",
        "wait": f"flow.wait for signal {call.name!r}",
        "value": f"flow.{call.name}",
    }.get(call.kind, call.name)
    if call.arguments is not None:
        given = readable(call.arguments)
        shown = str(given)
        if isinstance(given, dict):
            shown = ", ".join(f"{name}={value!r}" for name, value in given.items())
        text += f"({shown if len(shown) <= _SHOWN else shown[:_SHOWN] + '...'})"
    return text + (f" at {short_site(call.site)}" if call.site else "")
