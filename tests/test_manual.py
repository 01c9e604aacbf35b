"""The code in the manual runs, and its links lead somewhere.

A `python` block that opens with `# name.py` is that file. In a `console` block each `$` line is
run, and must print what follows it, where `...` stands for any text.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from regrow.storage.tables import TABLES

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, *sorted(ROOT.glob("examples/**/README.md"))]
PROGRAMS = {"python": [sys.executable], "regrow": [sys.executable, "-m", "regrow"]}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def check_session(session, folder):
    for command, expected in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M):
        program, *arguments = shlex.split(command)
        done = subprocess.run(
            [*PROGRAMS[program], *arguments],
            cwd=folder,
            env={**os.environ, "COLUMNS": "200"},
            capture_output=True,
            text=True,
            timeout=100,
        )
        pattern = ".*".join(map(re.escape, expected.strip().split("...")))
        assert re.fullmatch(pattern, done.stdout.strip(), re.S), (command, done)
        yield command


@pytest.mark.parametrize(
    ("page", "commands"),
    [("README.md", 1), pytest.param("docs/tutorial.md", 10, marks=pytest.mark.slow)],
)
def test_a_page_does_what_it_shows(page, commands, tmp_path):
    ran = []
    for language, text in blocks(ROOT / page):
        if language == "python":
            (tmp_path / re.match(r"# (\w+\.py)\n", text)[1]).write_text(text)
        elif language == "console":
            ran += check_session(text, tmp_path)
    assert len(ran) == commands


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []


def test_the_storage_page_lists_every_table_with_its_key():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs/storage.md").read_text(), re.M)
    listed = {name: tuple(re.findall(r"\w+", key)) for name, key in rows}
    stored = {table.name: tuple(table.names[: table.key]) for table in TABLES}
    assert {name: listed.get(name) for name in stored} == stored
