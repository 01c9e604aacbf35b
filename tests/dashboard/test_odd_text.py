"""Whatever is typed into a filter or an address is only ever a value, on either database."""

import asyncio

import pytest

from regrow.dashboard import Dashboard
from tests.cli import office
from tests.cli.support import regrow
from tests.dashboard.test_access import TOKEN, client_of

pytestmark = pytest.mark.slow

TEXTS = ["'; DROP TABLE runs; --", "%_\\", "a\0b", "\x1b[2J\u202e", "é" * 5_000]
FILTERS = {
    "runs": ["workflow", "search", "group", "after", "status"],
    "run-counts": ["workflow", "search", "group"],
    "run": ["id"],
    "call": ["id"],
    "stream": ["id", "name"],
    "entities": ["kind", "search", "after"],
    "state": ["kind", "key"],
    "dead-letters": ["to", "message", "search", "after"],
    "letter-count": ["to", "message"],
    "audit": ["job"],
    "topics": ["after"],
    "schedules": ["after"],
    "ticks": ["name"],
    "limits": ["after"],
    "actor": ["path"],
    "bulk-count": ["workflow", "search", "group"],
}
OPTIONS = [
    *(["runs", option] for option in ("--workflow", "--search", "--group", "--label", "--after")),
    *([command] for command in ("show", "why", "audit", "schedules", "delete", "redeliver")),
    *([command, "--after"] for command in ("topics", "schedules", "limits")),
    *(["redeliver", "--all", "-y", option] for option in ("--to", "--message", "--search")),
    ["cancel", "--all", "-y", "--workflow"],
    ["audit", "--job"],
    ["show", "talk", "--stream"],
    ["inspect"],
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_no_text_in_a_request_is_more_than_refused(location):
    plain = {"id": "talk", "name": "notes", "kind": "Printer", "key": "a", "action": "cancel"}
    async with office.make(location) as runtime, client_of(Dashboard(runtime, "sesame")) as client:
        await office.fill(runtime)
        for text in TEXTS:
            for page, names in FILTERS.items():
                for name in names:
                    answer = await client.get(f"/api/{page}", params=plain | {name: text})
                    assert answer.status_code in (200, 400, 404), (page, name, answer.text)
            for action in ("cancel", "delete", "redeliver"):
                form = {"id": text, "action": action}
                answer = await client.post("/api/order", json=form, headers=TOKEN)
                assert answer.status_code in (400, 404), (action, answer.text)
        assert len(await runtime.runs()) == 6


async def test_no_text_in_an_option_gives_a_traceback_or_reaches_the_terminal(location):
    async with office.make(location) as runtime:
        await office.fill(runtime)
        for options in OPTIONS:
            text = "a=';--%\x1b]0;\u202e\udcff"  # the last is a byte that is not UTF-8
            result = await asyncio.to_thread(
                regrow, *options, text, "--store", location, code=(0, 1, 2)
            )
            assert not {"\x1b", "\u202e"} & set(result.output), options
        assert len(await runtime.runs(status="waiting")) == 4
