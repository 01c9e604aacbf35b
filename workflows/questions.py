"""Questions as users declare them, and how a body answers one."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, get_args

from regrow.actors.interrupt import enter
from regrow.storage.codec import Codec, Codecs, Signature, encode_error, unpack
from regrow.storage.errors import DefinitionError, Rejected
from regrow.workflows.replay.body import Body
from regrow.workflows.replay.endings import leaves
from regrow.workflows.replay.request import Request
from regrow.workflows.signals import sending
from regrow.workflows.store.names import check_name
from regrow.workflows.store.questions import TakenQuestion

_T = TypeVar("_T")
_R = TypeVar("_R")


class Question(Generic[_T, _R]):
    """A signal that gets an answer, declared as `Question[Decision, Receipt]("approve")`."""

    def __init__(self, name: str) -> None:
        self._name = check_name(name, "question", self.__class__)

    @property
    def name(self) -> str:
        """What the store and the command line call it."""
        return self._name

    def _types(self) -> tuple[Any, ...]:
        return get_args(getattr(self, "__orig_class__", None)) or (Any, Any)

    def _codecs(self, codecs: Codecs) -> tuple[Codec, Codec]:
        """Of what is asked, and of the answer."""
        asked, answered = self._types()
        return codecs.value(asked), codecs.value(answered)

    def _signature(self, codecs: Codecs) -> Signature:
        """By which a body's asking of it is matched to the journal."""
        return codecs.signature(sending(self._types()[0]))

    def __repr__(self) -> str:
        return f"<question {self._name}>"


def check_question(question: object, given_to: str) -> None:
    if not isinstance(question, Question):
        raise TypeError(f"{given_to} was given {question!r}. Give a Question[..., ...]('name').")


async def answer_next(
    body: Body,
    question: Question[_T, _R],
    handler: Callable[[_T], Awaitable[_R]],
    delay: float | None,
    site: str | None,
) -> _R:
    """Take questions until `handler` has answered one. Each wait and each answer is a call."""
    name, (asked, answered) = question.name, question._codecs(body.codecs)

    def decode(outcome: bytes, what: str) -> tuple[TakenQuestion, object]:
        taken: TakenQuestion = unpack(outcome, what, TakenQuestion)
        return taken, asked.decode(taken.value, f"Question {name!r}")

    until = None
    while True:
        wait = Request(body, "question", name, site, asked, decode=decode, delay=delay, until=until)
        taken, value = await body.submit(wait)
        assert wait.call is not None
        until, reply = wait.call.due, None
        body.answering.add(taken.id)
        try:
            try:
                if not inspect.isawaitable(handling := enter(handler, (value,), {})):
                    raise DefinitionError(
                        f"The handler of question {name!r} returned nothing to await."
                        " Give flow.answer an `async def` or a step."
                    )
                result = await handling
                reply, error = answered.encode(result, f"The answer to {name!r}"), None
            except Exception as raised:
                if not all(isinstance(one, Rejected) for one in leaves(raised)):
                    raise
                error = encode_error(next(leaves(raised)))
            # The number keeps the answers of handlers that run side by side apart on replay.
            answer = taken.id, taken.keyed, reply, error
            await body.submit(Request(body, "answer", f"{name} #{wait.call.number}", site, answer))
        finally:
            body.answering.discard(taken.id)
        if error is None:
            return result
