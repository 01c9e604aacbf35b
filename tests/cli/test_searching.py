"""Finding an id from what an operator types, and going on from what a command prints."""

import asyncio
import shutil
import subprocess

import pytest

from tests.cli import shop
from tests.cli.support import listed, regrow


def fill(store, ids):
    async def run():
        async with shop.make(store) as runtime:
            for id in ids:
                await runtime.run(shop.pay, id).execute(0)

    asyncio.run(run())


def test_a_search_finds_every_form_of_a_letter(location):
    wanted = {"ΟΔΟΣ": "οδος", "istanbul": "İstanbul", "straße": "STRAẞE", "ǆ": "ǅ"}
    fill(location, wanted.values())
    for typed, id in wanted.items():
        assert [run["id"] for run in listed("runs", "--search", typed, "--store", location)] == [id]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("id", ["a\\b", "it's $HOME", "red\x1b[31m'é\u202e"])
def test_a_shell_reads_the_printed_position_as_the_id_itself(tmp_path, id):
    fill(store := str(tmp_path / "shop.db"), ["older", id])
    hint = regrow("runs", "-n", 1, "--store", store).stderr.partition(" add ")[2].strip()
    assert hint.isprintable()
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {hint}"]).decode().splitlines()
    assert words[:2] == ["--after", id]
    assert [run["id"] for run in listed("runs", *words, "--store", store)] == ["older"]


@pytest.mark.parametrize("command", ["runs", "dead-letters"])
def test_a_position_that_is_not_a_number_is_refused(tmp_path, command):
    fill(store := str(tmp_path / "shop.db"), ["a"])
    said = regrow(command, "--after", "a", "--at", "nan", "--store", store, code=1).stderr
    assert "must be a number" in said
