"""The data behind each page. Only the page's own scripts read it, so its shapes may change."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

import msgspec

from regrow.dashboard.source import Source
from regrow.runtime.admin import commands
from regrow.runtime.inspection import listings, report
from regrow.runtime.inspection.finding import NotStarted
from regrow.runtime.inspection.processes import ProcessReport, workers
from regrow.runtime.inspection.series import Series
from regrow.runtime.inspection.visiting import require_writable
from regrow.runtime.inspection.why import why
from regrow.storage.errors import DefinitionError, StoreError
from regrow.storage.table import Query
from regrow.storage.tables.actors import DEAD_LETTERS
from regrow.storage.tables.runs import RUNS
from regrow.workflows.store.reading import list_runs

PAGE = 50
CALLS_A_PAGE = 200
LARGEST_SHOWN = 64_000  # bytes of one stored value
_FRESH_SECONDS = 1.0  # so that many open pages cost the service no more than one
_STALEST_SECONDS = 20.0
_COMMAND_SECONDS = 3.0
_WINDOWS = (300, 3_600, 86_400, 604_800)

_T = TypeVar("_T")
Asked = Mapping[str, str]


class CommandForm(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    action: Literal["signal", "pause", "resume", "cancel", "retry", "abandon"]
    accept_changes: bool = False
    name: str = ""
    value: str = "null"  # JSON, as it was typed


def _text(asked: Asked, name: str) -> str:
    if name not in asked:
        raise DefinitionError(f"The request lacks the parameter {name!r}.")
    return asked[name]


def _number(asked: Asked, name: str, default: int = 0) -> int:
    text = asked.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) <= 15):
        raise DefinitionError(f"The parameter {name!r} must be a whole number.")
    return int(text)


def _spelled(record: _T, *fields: str) -> _T:
    """Stored values go as text, since a browser's JSON rounds large integers."""
    for field in fields:
        if (value := getattr(record, field)) is not msgspec.UNSET:
            setattr(record, field, json.dumps(value, indent=2, ensure_ascii=False))
    return record


def _page(rows: list[Any]) -> dict[str, Any]:
    return {"rows": rows[:PAGE], "more": len(rows) > PAGE}


class Api:
    def __init__(self, source: Source, *, actions: bool) -> None:
        self._source = source
        self._actions = actions
        self._series = Series()
        self._recent: dict[object, tuple[float, Any]] = {}
        self._reading: dict[object, asyncio.Event] = {}
        self.pages: dict[str, Callable[[Asked], Awaitable[object]]] = {
            "summary": self._summary,
            "series": self._charts,
            "processes": lambda _: self._processes(),
            "runs": self._runs,
            "run": self._run,
            "call": self._call,
            "errors": self._errors,
            "entities": self._entities,
            "state": self._state,
            "dead-letters": self._dead_letters,
            "audit": self._audit,
        }

    async def _shared(self, key: object, read: Callable[[], Awaitable[_T]], rest: int = 10) -> _T:
        """A read that is slow, as on a very large store, lasts for `rest` times what it took."""
        while (busy := self._reading.get(key)) is not None:
            await busy.wait()
        until, value = self._recent.get(key, (0.0, None))
        if until <= time.monotonic():
            done = self._reading[key] = asyncio.Event()
            try:
                began, value, now = time.monotonic(), await read(), time.monotonic()
                lasts = min(max(rest * (now - began), _FRESH_SECONDS), _STALEST_SECONDS)
                self._recent[key] = now + lasts, value
            finally:
                del self._reading[key]
                done.set()
        result: _T = value
        return result

    async def _summary(self, asked: Asked) -> object:
        async def count() -> dict[str, object]:
            async with self._source.writer() as writer:
                store = writer.store
                return {
                    "statuses": await listings.tally(store, RUNS, "status"),
                    "workflows": await listings.tally(store, RUNS, "workflow"),
                    "dead_letters": (await store.count(Query(DEAD_LETTERS)))[()],
                    "workers": len(await workers(store)),
                }

        name = self._source.name
        counts = {} if name is None else await self._shared("counts", count)
        return {"store": name, "actions": self._actions, "now": datetime.now(UTC), **counts}

    async def _charts(self, asked: Asked) -> object:
        if (seconds := _number(asked, "seconds", 3_600)) not in _WINDOWS:
            raise DefinitionError(f"The charts cover one of {_WINDOWS} seconds.")
        async with self._source.writer() as writer:
            return await self._shared(
                seconds, lambda: self._series.read(writer.store, seconds, time.time()), rest=3
            )

    async def _processes(self) -> list[ProcessReport]:
        return await self._shared("processes", self._source.processes, rest=0)

    async def _runs(self, asked: Asked) -> object:
        status, workflow, search, after = (
            asked.get(name) or None for name in ("status", "workflow", "search", "after")
        )
        async with self._source.writer() as writer:
            filters: Any = {"status": status, "workflow": workflow, "search": search}
            return _page(await list_runs(writer.store, **filters, after=after, limit=PAGE + 1))

    async def _run(self, asked: Asked) -> object:
        id, after = _text(asked, "id"), _number(asked, "after")
        async with self._source.writer() as writer:
            try:
                run = await report.run_report(
                    *(writer.store, id),
                    after=after,
                    limit=CALLS_A_PAGE + 1,
                    largest=LARGEST_SHOWN,
                    call_values=False,
                )
            except NotStarted:
                return {"why": await why(writer.store, id)}
            more, run.calls = len(run.calls) > CALLS_A_PAGE, run.calls[:CALLS_A_PAGE]
            story = await why(writer.store, id)
            return {"run": _spelled(run, "input", "result"), "more": more, "why": story}

    async def _call(self, asked: Asked) -> object:
        id, number = _text(asked, "id"), _number(asked, "number")
        async with self._source.writer() as writer:
            call = await report.call_report(writer.store, id, number, LARGEST_SHOWN)
            return _spelled(call, "arguments", "result")

    async def _errors(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            return {
                status: await listings.troubles(writer.store, status, PAGE)
                for status in ("stuck", "failed")
            }

    async def _entities(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            kinds = await self._shared("kinds", lambda: listings.kinds(writer.store))
            kind, rows = asked.get("kind") or (kinds[0].kind if kinds else None), []
            if kind is not None:
                search, after = asked.get("search"), asked.get("after")
                rows = await listings.entities(
                    writer.store, kind, search=search, after=after, limit=PAGE + 1
                )
            return {"kinds": kinds, "kind": kind, **_page(rows)}

    async def _state(self, asked: Asked) -> object:
        kind, key = _text(asked, "kind"), _text(asked, "key")
        async with self._source.writer() as writer:
            state = await listings.state(writer.store, kind, key, LARGEST_SHOWN)
            state.later_events = [_spelled(event, "data") for event in state.later_events]
            return _spelled(state, "state")

    async def _dead_letters(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            letters = await listings.dead_letters(
                writer.store, after=asked.get("after"), limit=PAGE + 1, largest=LARGEST_SHOWN // 8
            )
            return _page([_spelled(letter, "arguments") for letter in letters])

    async def _audit(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            return await commands.audit_trail(writer.store, limit=4 * PAGE)

    async def command(self, form: CommandForm, by: str) -> commands.CommandResult:
        self._recent.pop("counts", None)
        async with self._source.writer() as writer:
            if (failure := writer.failure) is not None:
                raise StoreError(f"No command was stored. {failure}")
            await require_writable(writer.store)
            if form.action == "signal":
                value = commands.parse_json(form.value.encode(), "The signal's value")
                return await commands.signal(
                    writer, form.id, form.name, value, by, _COMMAND_SECONDS
                )
            accepting = form.accept_changes and form.action == "retry"
            return await commands.steer(
                writer, form.id, form.action, by, _COMMAND_SECONDS, accept_changes=accepting
            )
