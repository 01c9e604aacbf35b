"""Draws the state diagrams of architecture.md from the code's tables of transitions."""

import re
from pathlib import Path

from regrow.actors import node
from regrow.workflows.execution import state
from regrow.workflows.store.records import FINAL

PAGE = Path(__file__).with_name("architecture.md")


def cell():
    yield "[*] --> down"
    for phase, targets in node.TRANSITIONS.items():
        yield from (f"{phase.value} --> {each.value}" for each in targets if each is not phase)


def run():
    """What holds for every status of a live run is drawn once, from a box around them."""
    live = {status: to for status, to in state.TRANSITIONS.items() if status not in FINAL}
    shared = [end for end in FINAL if all(end in targets for targets in live.values())]
    yield "state live {"
    for status, targets in live.items():
        yield from (f"    {status} --> {each}" for each in targets if each not in shared)
    yield "}"
    yield from (f"live --> {end}" for end in shared)
    yield from (f"{end} --> {each}" for end in FINAL for each in state.TRANSITIONS[end])


def render():
    def draw(found):
        lines = {"cell": cell, "run": run}[found[2]]()
        return found[1] + "".join(f"    {line}\n" for line in lines)

    return re.sub(r"(%% A (cell|run), drawn by .*\n)[^`]*", draw, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(render())
