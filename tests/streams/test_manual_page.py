"""The examples and recipes of docs/talking-to-a-run.md do what the page shows."""

import asyncio
import re

import pytest

from regrow import Runtime, StreamItem
from regrow.testing import Fake, simulate
from tests.test_manual import ROOT, blocks, check_session

BLOCKS = blocks(ROOT / "docs/talking-to-a-run.md")
FILES = {re.match(r"# (\w+\.py)\n", text)[1]: text for kind, text in BLOCKS if kind == "python"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report.py", "debounce.py", "webhook.py"])
def test_a_program_prints_what_the_page_shows(name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    [session] = [text for kind, text in BLOCKS if kind == "console" and name in text]
    assert list(check_session(session, tmp_path)) == [f"python {name}"]


def test_the_recipe_for_live_readers_drops_only_what_was_voided():
    exec(FILES["shown.py"], names := {})
    written = [(None, 1), (1, 1), (2, 1), (1, 2), (1, 2), (None, 1)]
    shown = []
    for position, (call, attempt) in enumerate(written, 1):
        shown = names["add"](shown, StreamItem(position, "", call, attempt))
    assert [item.position for item in shown] == [1, 3, 4, 5, 6]


@pytest.mark.parametrize("mishap", ["an outage of the index", "a deleted document"])
def test_the_recipe_for_debouncing_takes_edits_after(mishap):
    exec(compile(FILES["debounce.py"], "debounce.py", "exec"), recipe := {"__name__": "debounce"})

    async def main():
        async with Runtime(store=":memory:", workflows=[recipe["indexer"]]) as runtime:
            with Fake(runtime, recipe["index"], ConnectionError()):
                await recipe["on_edit"](runtime, "menu", 1)
                if mishap == "a deleted document":
                    await recipe["on_delete"](runtime, "menu")
                await asyncio.sleep(600)
            index = Fake(runtime, recipe["index"], None)
            await recipe["on_edit"](runtime, "menu", 2)
            await asyncio.sleep(600)
            assert [call.arguments["revision"] for call in index.calls] == [2]

    simulate(main)
