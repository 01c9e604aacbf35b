"""What each kind of recorded call means. No other file knows a kind by its name, but to make one.

A new kind is an entry in the table below, and a method of `Flow` that makes such a call.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from regrow.storage.table import Condition


class Launch(enum.Enum):
    """How a call is carried out, and what its request has as its `target`."""

    ATTEMPT = enum.auto()  # in attempts; a `StepSpec`
    CHILD = enum.auto()  # by a child run; a `WorkflowSpec`
    OPERATION = enum.auto()  # by a stored message or a task; an `Operation`
    WAIT = enum.auto()  # by its timer, a signal or a question; the `Codec` of what it takes
    ANSWER = enum.auto()  # at once, even if it is cancelled; the arguments of `Questions.answer`
    AT_ONCE = enum.auto()  # a function of the time and a `Random`, which returns the packed result
    SKIP = enum.auto()  # not at all; the reason
    STOP = enum.auto()  # it is no call, but an event among their outcomes


ATTEMPT, CHILD, OPERATION, WAIT, ANSWER, AT_ONCE, SKIP, STOP = Launch


@dataclass(frozen=True, eq=False, slots=True)
class Kind:
    name: str  # in the store
    launch: Launch
    label: str = "{name}"  # for a call of it, in the reason that a replay does not fit
    waiting: str = "It waits for {name}{where}."  # for an open call, in `explain`
    awaited: bool = True  # the body sees its outcome
    is_work: bool = False  # it counts towards `max_steps`, and a retry runs it again
    has_effect: bool = False  # it may have taken effect by the time a cancel could stop it
    in_history: bool = False
    by_site: bool = False  # its line stays on record, and tells it from equal calls on replay
    takes_signal: bool = False
    takes_question: bool = False
    is_timeout: bool = False  # the body sees its outcome, and a replay owes it, only if it fires
    plain_name: bool = False  # the command line shows a call's name without the kind


_ALL = (
    Kind(
        "step", ATTEMPT, "step {name}",
        is_work=True, has_effect=True, in_history=True, plain_name=True,
    ),
    Kind("child", CHILD, "child workflow {name}", is_work=True, has_effect=True, in_history=True),
    Kind("skip", SKIP, "skipped node {name}", in_history=True, plain_name=True),
    Kind("op", OPERATION, has_effect=True, by_site=True, plain_name=True),  # of a Ref or a Run
    Kind("tell", AT_ONCE, awaited=False),
    Kind("value", AT_ONCE, "flow.{name}", by_site=True),
    Kind("sleep", WAIT, "flow.sleep", "It sleeps{where}{until}.", by_site=True),
    Kind(
        "wait", WAIT, "flow.wait for signal {name!r}",
        "It waits for signal {name!r}{where}{until}.",
        by_site=True, takes_signal=True,
    ),
    Kind(
        "question", WAIT, "flow.answer for question {name!r}",
        "It waits for question {name!r}{where}{until}.",
        by_site=True, takes_question=True,
    ),
    Kind("answer", ANSWER, "for the answer to question {name}", has_effect=True),
    Kind(
        "timeout", WAIT, "a {name}", "A {name} is set{where}{until}.",
        by_site=True, is_timeout=True, plain_name=True,
    ),
    Kind("stop", STOP),
)  # fmt: skip
KINDS = {kind.name: kind for kind in _ALL}


def kind_named(name: str) -> Kind:
    """One that a later release wrote can still be shown, though no body here will make it."""
    return KINDS.get(name) or Kind(name, OPERATION)


def of_kind(wanted: Callable[[Kind], bool]) -> Condition:
    """For a query of calls."""
    return "kind", "in", [kind.name for kind in _ALL if wanted(kind)]


IN_HISTORY = of_kind(lambda kind: kind.in_history)
CHILDREN = of_kind(lambda kind: kind.launch is CHILD)
