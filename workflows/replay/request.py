"""A recorded call as the body sees it: what was asked for, and a future for the outcome."""

from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from regrow.actors.compat import is_from_scope
from regrow.workflows.match import Unstored
from regrow.workflows.replay.tasks import Withdrawable
from regrow.workflows.store.kinds import KINDS

if TYPE_CHECKING:
    from regrow.storage.codec import Codec, Signature
    from regrow.storage.codec.compiled.direct import Reread
    from regrow.workflows.replay.body import Body
    from regrow.workflows.specs import StepSpec
    from regrow.workflows.store.journal import Call

BODY: ContextVar["Body | None"] = ContextVar("regrow_body", default=None)

_T = TypeVar("_T")
# With `Any` for the first two, mypy would lose the types of the results of `gather`.
Pending: TypeAlias = Coroutine[object, None, _T]


@dataclass(slots=True)
class Operation:
    """How to carry out an operation of a `Ref` or a `Run`. It has `post` or `perform`."""

    # Hands over stored mail, which commits with the call's record and so takes effect once. It is
    # given the token that the reply must bear.
    post: Callable[[str], object] | None = None
    # Runs once the record is committed, and again if the process dies before it has ended.
    perform: Callable[[], Awaitable[bytes | None]] | None = None
    answered: bool = True  # False if being stored is all that the body waits for
    watches: bool = False  # it has no effect, so a cancel need not wait for it


class Request(Withdrawable):
    """Its cancel is only a wish. What comes of it is decided outside the body, and recorded."""

    __slots__ = (
        "body", "kind", "name", "site", "made_after", "target", "arguments", "signature", "decode",
        "delay", "until", "call", "launched", "withdrawn", "branch",
    )  # fmt: skip

    message: object = None  # of its cancel, by which a cancel scope knows its own
    unstored: Unstored | None = None  # where `arguments` is what a `match` returned
    # The blob of a result that a step has just returned, and a copy of that for the body.
    written: tuple[bytes, Any] | None = None

    def __init__(
        self,
        body: "Body",
        kind: str,
        name: str,
        site: str | None,
        target: Any = None,  # what its kind's `Launch` needs in order to carry it out
        arguments: bytes | None = None,
        signature: "Signature | None" = None,  # without one, it is matched by name alone
        decode: Callable[[bytes, str], Any] | None = None,
        delay: float | None = None,
        until: float | None = None,
    ) -> None:
        Withdrawable.__init__(self, loop=body.loop)
        self.body, self.made_after, self.kind = body, body.seen, KINDS[kind]
        self.name, self.site, self.target = name, site, target
        self.arguments, self.signature, self.decode = arguments, signature, decode
        self.delay, self.until = delay, until
        self.call: Call | None = None
        self.launched = False
        self.withdrawn = False
        self.branch: int | None = None

    def bind(self, call: "Call") -> None:
        self.call = call
        if self.branch is not None and call.position is None:
            call.set_branch(self.branch)
        self.body.waiting[call.number] = self

    def launch(self) -> bool:
        """False if its call was launched, or has ended, while the body was catching up."""
        if self.call is not None and (self.call.position is not None or self.launched):
            return False
        self.launched = True
        return True

    def ask_again(self) -> None:
        self.launched = False
        self.body.fresh.append(self)

    def cancel(self, msg: object = None) -> bool:
        if self.done():
            return False
        if self.body.dropped:
            return super().cancel(msg)
        if not self.withdrawn or is_from_scope(self.message):  # no scope may swallow another's
            self.message = msg
        if not self.withdrawn:
            self.withdrawn = True
            self.body.withdrawn.append(self)
        return True

    def end_cancelled(self) -> None:
        super().cancel(self.message)


class StepRequest(Request):
    """`Body.call_step` fills it in, since an `__init__` of its own would slow every step."""

    __slots__ = ("given", "reread", "results", "written")
    __init__ = Withdrawable.__init__

    kind = KINDS["step"]
    arguments: bytes
    delay = until = None
    priority = 0.0
    # Ways to its `arguments` that are quicker than decoding them.
    given: tuple[Any, ...] | None  # the very values, if they cannot change
    reread: "Reread | None"
    results: "Codec"

    @property
    def decode(self) -> Callable[[bytes, str], Any]:  # type: ignore[override]
        return self.results.decode

    def encode(
        self,
        step: "StepSpec",
        signature: "Signature",
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        """Give it its `arguments`, with no quick way back."""
        what, self.given, self.reread = f"The call of step {step.name}", None, None
        if step.match is None:
            self.arguments = signature.encode(args, kwargs, what)
        else:
            self.unstored = Unstored((args, kwargs), signature, what, shared=step.shares_arguments)
            self.arguments = self.unstored.keep(step.match)
