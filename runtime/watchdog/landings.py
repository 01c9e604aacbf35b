"""The instructions at which an exception finds every enclosing `with` and `finally` in force.

One raised at an arbitrary instruction can fall between `acquire()` and `try`, or just before a
`with` block's exit. Code that runs without end must go round a loop or enter a function, so only
those places are needed.
"""

import dis
import sys
from itertools import pairwise
from types import CodeType
from typing import Literal, NamedTuple

from regrow.actors.interrupt import disassemble, once_per_code


class Landing(NamedTuple):
    """The entry of a function, or the turn between two passes of a loop.

    If a loop's body starts with `try:`, its turn is the jump back, so that `finally` does not give
    back what the `try` has yet to take. But where the loop's own test may have taken it, the turn
    is inside the `try`, and the jump is a last resort.
    """

    kind: Literal["entry", "turn", "jump"]
    line: int | None = None  # the loop's first, since a jump may have that of a block that is over


_JUMPS = frozenset(dis.hasjrel)
_ALWAYS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_ENDS = _ALWAYS | {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_EMPTY = frozenset({"NOP", "NOT_TAKEN"})
_FILLERS = _EMPTY | {"EXTENDED_ARG"}


@once_per_code
def landings(code: CodeType) -> dict[int, Landing]:
    at, handlers = disassemble(code)
    following = dict(pairwise(at))
    preceding = {after: before for before, after in following.items()}

    def reached_from(start: int, head: int) -> set[int]:
        """Without passing `head`."""
        reached: set[int] = set()
        pending: list[int | None] = [start]
        while pending:
            if (offset := pending.pop()) is None or offset == head or offset in reached:
                continue
            reached.add(offset)
            pending.append(handlers.get(offset))
            if at[offset].opcode in _JUMPS:
                pending.append(at[offset].argval)
            if at[offset].opname not in _ENDS:
                pending.append(following.get(offset))
        return reached

    def first_real(offset: int) -> int:
        # A `try:` line is an empty instruction, which may be outside even the enclosing `with`.
        while at[offset].opname in _EMPTY:
            offset = following[offset]
        return offset

    def is_unguarded(offset: int) -> bool:
        """A generator has one handler of its own around everything, which is no clean-up."""
        return offset not in handlers or at[handlers[offset]].opname == "CALL_INTRINSIC_1"

    def is_enclosed(head: int, jumps: set[int]) -> bool:
        """Whether a `try` or `with` may be around the loop, and so around all that it does."""
        return not any(
            is_unguarded(offset) and jumps & reached_from(offset, head)
            for offset in reached_from(following[head], head)
            if at[offset].opcode not in _JUMPS and at[offset].opname not in _FILLERS
        )

    def may_follow_a_test(offset: int) -> bool:
        while at[offset := preceding[offset]].opname in _FILLERS:
            pass
        return at[offset].opcode in _JUMPS or at[offset].opname in _ENDS

    def with_prefix(offset: int) -> int:
        while at[preceding[offset]].opname == "EXTENDED_ARG":
            offset = preceding[offset]
        return offset

    back: dict[int, set[int]] = {}
    for jump, instruction in at.items():
        if "BACKWARD" in instruction.opname and at[instruction.argval].opname != "SEND":
            back.setdefault(instruction.argval, set()).add(jump)
    found: dict[int, Landing] = {}
    if start := next((following[each] for each in at if at[each].opname == "RESUME"), None):
        found[start] = Landing("entry")
    for head, jumps in back.items():
        # An `except` block lies at the end of the code, and jumps back to whatever follows it,
        # such as a `with` block's exit. In a loop, the only way to the jump is through its target.
        if not (jumps := jumps - reached_from(0, head)):
            continue
        turn = first_real(head)
        outside = {
            jump
            for jump in jumps
            if handlers.get(jump) != handlers.get(turn)
            # The compiler leaves some jumps with no handler, whatever encloses them.
            if jump in handlers or not is_enclosed(head, jumps)
        }
        has_test = any(at[jump].opname not in _ALWAYS for jump in jumps) or (
            may_follow_a_test(turn) and any(map(may_follow_a_test, jumps))
        )
        inside = has_test or outside != jumps
        line = getattr(at[turn].positions, "lineno", None)
        for jump in outside:
            found[with_prefix(jump)] = Landing("jump" if inside else "turn", line)
        if inside:
            found[turn] = Landing("turn", line)
    return found


@once_per_code
def silent_loops(code: CodeType) -> frozenset[int]:
    """Jumps to themselves (`while True: pass`), for which Python 3.11 reports no line."""
    if sys.version_info >= (3, 12):
        return frozenset()
    jump, raw = bytes([dis.opmap["JUMP_BACKWARD"], 1]), code.co_code
    if jump not in raw:
        return frozenset()
    return frozenset(at for at in range(0, len(raw), 2) if raw[at : at + 2] == jump)
