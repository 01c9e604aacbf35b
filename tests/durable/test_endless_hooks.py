"""Code that a durable actor runs outside its handlers is held to its `block` budget.

The cases run in a process of their own, since a failure freezes the event loop.
"""

import asyncio
import subprocess
import sys
from dataclasses import dataclass

import pytest

from regrow import Budget, DurableActor, EncodingError, EventSourcedActor, Rejected, Runtime

BRIEF = Budget(block=0.1)
armed = set()


def spin(place):
    while place in armed:
        pass


@dataclass
class Value:
    def __post_init__(self):
        spin("value")


@dataclass
class State:
    touches: int = 0

    def __post_init__(self):
        spin("state")


class Old(DurableActor[State], name="box"):
    async def touch(self) -> None:
        self.state.touches += 1


class Box(DurableActor[State], name="box", version=2, budget=BRIEF):
    @classmethod
    def migrate(cls, version, old):
        spin("migrate")
        return old

    async def touch(self) -> None: ...

    async def take(self, value: Value) -> None: ...

    async def refuse(self, wait: bool) -> None:
        if wait:
            await asyncio.sleep(0)
        armed.add("state")
        raise Rejected


class Ledger(EventSourcedActor[int, Value], budget=BRIEF):
    @staticmethod
    def apply(state, event):
        spin("apply")
        return state + 1

    async def touch(self) -> None:
        self.emit(Value())


async def overruns(place, reply):
    armed.add(place)
    try:
        await reply
    except EncodingError as error:
        assert "budget" in str(error), error
    else:
        raise AssertionError(place)
    armed.clear()


async def main(store):
    async with Runtime(store=store, entities=[Old, Ledger]) as rt:
        for key in ("migrate", "state"):
            await rt.entity(Old, key).ask(Old.touch)
        for key in ("apply", "value") * 2:  # the first event of each is in a snapshot
            await rt.entity(Ledger, key).ask(Ledger.touch)
    async with Runtime(store=store, entities=[Box, Ledger]) as rt:
        for place in ("migrate", "state"):
            await overruns(place, rt.entity(Box, place).ask(Box.touch))
        for place in ("apply", "value"):
            await overruns(place, rt.entity(Ledger, place).ask(Ledger.touch))
        await overruns("state", rt.entity(Box, "new").ask(Box.touch))
        for wait in (False, True):
            box = rt.entity(Box, f"rolled back {wait}")
            await asyncio.gather(box.ask(Box.refuse, wait), return_exceptions=True)
            await overruns(None, box.ask(Box.touch))
        box = rt.entity(Box, "argument")
        box.tell(Box.take, Value())
        armed.add("value")
        await box.ask(Box.touch)
        [letter] = await rt.stored_dead_letters()
        assert "budget" in letter.reason and rt.health().ready


@pytest.mark.slow
def test_an_endless_loop_in_a_hook_of_a_durable_actor_meets_its_block_budget(tmp_path):
    command = [sys.executable, __file__, tmp_path / "a.db"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert ended.returncode == 0, ended.stderr


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
