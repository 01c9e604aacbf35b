"""What type checkers make of a user's code. Each line that they must refuse says so."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
from typing import assert_type

from regrow import Actor, Portal, Ref, Reply


async def fetch() -> int:
    return 1


class Desk(Actor):
    async def later(self, key: str) -> Reply[int]:
        reply: Reply[int] = self.ctx.reply()
        reply.set("one")  # refused
        return reply

    async def either(self) -> Reply[int] | int:
        return 1

    async def plain(self) -> list[str] | None:
        return None

    async def number(self, value: int) -> None: ...

    async def text(self, value: str) -> None: ...

    async def two(self, value: int, other: int) -> None: ...

    async def start(self) -> None:
        self.ctx.hold(Desk.later, Desk.number)
        self.ctx.task(fetch)
        self.ctx.task(fetch, then=Desk.number)
        self.ctx.task(fetch, then=Desk.text)  # refused
        self.ctx.task(fetch, then=Desk.two)  # refused
        self.ctx.task(fetch, then=Other.number)  # refused


class Other(Actor):
    async def number(self, value: int) -> None: ...

    async def more(self) -> None: ...


async def use(desk: Ref[Desk], portal: Portal) -> None:
    assert_type(await desk.ask(Desk.later, "a"), int)
    assert_type(await desk.ask(Desk.either), int)
    assert_type(await desk.ask(Desk.plain), list[str] | None)
    assert_type(await desk.ask(Desk.number, 1), None)
    assert_type(await desk.within(1).ask(Desk.later, key="a"), int)
    assert_type(portal.ask(desk, Desk.later, "a"), int)
    assert_type(portal.ask(desk, Desk.either), int)
    await desk.ask(Desk.later, 1)  # refused
    await desk.ask(Other.more)  # refused
"""
CHECKERS = {
    "mypy": ["mypy", "--strict"],
    "pyright": ["basedpyright", "--level", "error", "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKERS)
def test_an_ask_has_the_type_of_its_reply_and_a_wrong_then_is_refused(checker, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "pyrightconfig.json").write_text('{"typeCheckingMode": "standard"}')
    command = [sys.executable, "-m", *CHECKERS[checker], "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    found = {int(line) for line in re.findall(r"program\.py:(\d+)\S* (?:- )?error", done.stdout)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {number for number, line in lines if "# refused" in line}, done
