"""The data behind each page. Only the page's own scripts read it, so its shapes may change."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import structs

from regrow.dashboard.source import Source
from regrow.runtime.admin import commands
from regrow.runtime.admin.choices import Choices, choices
from regrow.runtime.inspection import entities, letters, listings, report, run_lists
from regrow.runtime.inspection.finding import NotStarted
from regrow.runtime.inspection.inspector import Opened
from regrow.runtime.inspection.pages import Cursor, Page, PositionLost
from regrow.runtime.inspection.processes import ProcessReport, workers
from regrow.runtime.inspection.run_lists import RunFilter
from regrow.runtime.inspection.series import Series
from regrow.runtime.inspection.visiting import require_writable
from regrow.runtime.inspection.why import why
from regrow.storage.errors import DefinitionError, StoreError
from regrow.storage.table import Query
from regrow.storage.tables.actors import DEAD_LETTERS
from regrow.storage.tables.runs import CALLS, RUNS
from regrow.storage.writer import Writer
from regrow.workflows.store.call_rows import select_calls

PAGE = 50
CALLS_A_PAGE = 200
LARGEST_SHOWN = 64_000  # bytes of one stored value
_FRESH_SECONDS = 1.0  # so that many open pages cost the service no more than one
_STALEST_SECONDS = 20.0
_MOST_SHARED = 200  # recent answers
_MOST_OPENED_PATHS = 100
_COMMAND_SECONDS = 3.0
_WINDOWS = (300, 3_600, 86_400, 604_800)

_T = TypeVar("_T")
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
Asked = Mapping[str, str]


class CommandForm(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    action: Literal["signal", "pause", "resume", "cancel", "retry", "abandon", "delete"]
    accept_changes: bool = False
    name: str = ""
    value: str = "null"  # JSON, as it was typed
    key: str | None = None  # of a signal, so that sending it again does no harm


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


def _cursor(asked: Asked) -> Cursor:
    try:
        at = float(asked["at"]) if asked.get("at") else None
    except ValueError:
        at = math.nan
    return Cursor(asked.get("after"), asked.get("before"), at)


async def _page(asked: Asked, read: Callable[[Cursor], Awaitable[Page[_T]]]) -> Page[_T]:
    """For a list whose ids are never empty. An address that has outlived its row still opens."""
    try:
        return await read(_cursor({name: value for name, value in asked.items() if value}))
    except PositionLost:
        page = await read(Cursor())
        page.notice = "The row that this page went on from is gone, so this is the first page."
        return page


def _run_filter(asked: Asked) -> RunFilter:
    statuses = (asked["status"],) if asked.get("status") else ()
    return RunFilter(statuses, asked.get("workflow") or None, asked.get("search"))


def _opened(asked: Asked) -> Opened:
    try:
        opened = msgspec.json.decode(asked.get("open") or "{}", type=dict[str, _Count])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DefinitionError(f"The parameter 'open' must map paths to counts. {error}") from None
    if len(opened) > _MOST_OPENED_PATHS:
        raise DefinitionError(f"At most {_MOST_OPENED_PATHS} branches can be open. Close some.")
    return opened


async def _require_commands(writer: Writer) -> None:
    if (failure := writer.failure) is not None:
        raise StoreError(f"No command was stored. {failure}")
    await require_writable(writer.store)


async def _choices(writer: Writer, id: str) -> Choices:
    try:
        await _require_commands(writer)
    except StoreError:
        return Choices([], [])
    return await choices(writer.store, id)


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
            "processes": self._processes,
            "runs": self._runs,
            "run-counts": self._run_counts,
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
                self._recent.pop(key, None)
                self._recent[key] = now + lasts, value
                if len(self._recent) > _MOST_SHARED:
                    del self._recent[next(iter(self._recent))]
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

    async def _processes(self, asked: Asked) -> list[ProcessReport]:
        opened = _opened(asked)
        key = "processes", frozenset(opened.items())
        return await self._shared(key, lambda: self._source.processes(opened), rest=0)

    async def _runs(self, asked: Asked) -> object:
        filter = _run_filter(asked)
        async with self._source.writer() as writer:
            return await _page(asked, lambda at: run_lists.run_page(writer.store, filter, at, PAGE))

    async def _run_counts(self, asked: Asked) -> object:
        """A route of its own, since on a large store it is far slower than a page."""
        filter = _run_filter(asked)
        async with self._source.writer() as writer:
            return await self._shared(filter, lambda: run_lists.run_counts(writer.store, filter))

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
            earlier = await select_calls(
                *(writer.store, id, ("number", "<=", after)),
                limit=CALLS_A_PAGE + 1,
                descending=True,
                without=CALLS.names[2:],
            )
            return {
                "run": _spelled(run, "input", "result"),
                "more": more,
                "previous": earlier[-1].number if len(earlier) > CALLS_A_PAGE else 0,
                "why": await why(writer.store, id),
                "choices": await _choices(writer, id),
            }

    async def _call(self, asked: Asked) -> object:
        id, number = _text(asked, "id"), _number(asked, "number")
        async with self._source.writer() as writer:
            call = await report.call_report(writer.store, id, number, LARGEST_SHOWN)
            return _spelled(call, "arguments", "result")

    async def _errors(self, asked: Asked) -> object:
        grouped = bool(asked.get("grouped"))
        read = run_lists.trouble_groups if grouped else run_lists.troubles

        async def both() -> object:
            async with self._source.writer() as writer:
                return {each: await read(writer.store, each, PAGE) for each in ("stuck", "failed")}

        return await (self._shared("errors", both) if grouped else both())

    async def _entities(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            store, search = writer.store, asked.get("search")
            kinds = await self._shared("kinds", lambda: entities.kinds(store))
            kind = asked.get("kind") or (kinds[0].kind if kinds else None)
            if kind is None:
                return {"kinds": kinds, "kind": kind, "rows": [], "more": False, "matches": 0}
            page = await entities.entity_page(store, kind, search, _cursor(asked), PAGE)
            matches = next((each.count for each in kinds if each.kind == kind), len(page.rows))
            if search:
                key = "keys", kind, search
                matches = await self._shared(key, lambda: entities.count(store, kind, search))
            return {"kinds": kinds, "kind": kind, "matches": matches, **structs.asdict(page)}

    async def _state(self, asked: Asked) -> object:
        kind, key = _text(asked, "kind"), _text(asked, "key")
        async with self._source.writer() as writer:
            state = await entities.state(writer.store, kind, key, LARGEST_SHOWN)
            state.later_events = [_spelled(event, "data") for event in state.later_events]
            state.mail = [_spelled(mail, "arguments") for mail in state.mail]
            return _spelled(state, "state")

    async def _dead_letters(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            page = await _page(
                asked,
                lambda at: letters.letter_page(
                    writer.store, letters.LetterFilter(), at, PAGE, LARGEST_SHOWN // 8
                ),
            )
            page.rows = [_spelled(letter, "arguments") for letter in page.rows]
            return page

    async def _audit(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            return await commands.audit_trail(writer.store, limit=4 * PAGE)

    async def command(self, form: CommandForm, by: str) -> commands.CommandResult:
        self._recent.pop("counts", None)
        async with self._source.writer() as writer:
            await _require_commands(writer)
            if form.action == "signal":
                value = commands.parse_json(form.value.encode(), "The signal's value")
                return await commands.signal(
                    writer, form.id, form.name, value, by, _COMMAND_SECONDS, form.key
                )
            accepting = form.accept_changes and form.action == "retry"
            return await commands.steer(
                writer, form.id, form.action, by, _COMMAND_SECONDS, accept_changes=accepting
            )
