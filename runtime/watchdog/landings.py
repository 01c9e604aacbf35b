"""The instructions at which an exception finds every enclosing `with` and `finally` in force.

One raised at an arbitrary instruction can fall between `acquire()` and `try`, or just before a
`with` block's exit. Code that runs without end must go round a loop or enter a function, so only
those places are needed.
"""

import dis
import sys
from itertools import pairwise
from types import CodeType
from typing import Literal

from regrow.actors.interrupt import disassemble, once_per_code

# A "turn" starts the body of a loop. Where the body starts with `try:`, the turn is inside it, and
# the "jump" back to it is the loop's only place outside.
Landing = Literal["entry", "turn", "jump"]

_JUMPS = frozenset(dis.hasjrel)
_ALWAYS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_ENDS = _ALWAYS | {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_EMPTY = frozenset({"NOP", "NOT_TAKEN"})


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

    def is_enclosed(head: int, jumps: set[int]) -> bool:
        """Whether the outermost `try` or `with` in force at the loop's turn may be around it."""
        offset, outermost = first_real(head), None
        while offset in handlers:
            if at[offset := handlers[offset]].opname == "PUSH_EXC_INFO":
                outermost = offset
        return outermost is None or not jumps & reached_from(outermost, head)

    back: dict[int, set[int]] = {}
    for jump, instruction in at.items():
        if "BACKWARD" in instruction.opname and at[instruction.argval].opname != "SEND":
            back.setdefault(instruction.argval, set()).add(jump)
    found: dict[int, Landing] = {}
    if start := next((following[each] for each in at if at[each].opname == "RESUME"), None):
        found[first_real(start)] = "entry"
    for head, jumps in back.items():
        # An `except` block lies at the end of the code, and jumps back to whatever follows it,
        # such as a `with` block's exit. In a loop, the only way to the jump is through its target.
        if not (jumps := jumps - reached_from(0, head)):
            continue
        found[turn := first_real(head)] = "turn"
        for jump in jumps:
            if at[jump].opname not in _ALWAYS or handlers.get(jump) == handlers.get(turn):
                continue
            # The compiler leaves some jumps with no handler, whatever encloses them.
            if jump in handlers or not is_enclosed(head, jumps):
                while at[preceding[jump]].opname == "EXTENDED_ARG":
                    jump = preceding[jump]
                found.setdefault(jump, "jump")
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
