"""The data behind each page. Only the page's own scripts read it, so its shapes may change."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from regrow.dashboard.parameters import (
    Asked,
    cursor_in,
    job_in,
    letter_filter_in,
    number_in,
    opened_in,
    run_filter_in,
    text_in,
)
from regrow.dashboard.source import Source
from regrow.dashboard.steering import require_commands
from regrow.runtime.admin import bulk, commands
from regrow.runtime.admin.choices import Choices, choices
from regrow.runtime.inspection import (
    entities,
    letters,
    limits,
    listings,
    report,
    run_lists,
    schedules,
    streams,
    topics,
)
from regrow.runtime.inspection.finding import NotStarted
from regrow.runtime.inspection.live_actor import InspectRequest
from regrow.runtime.inspection.pages import Cursor, Page, PositionLost
from regrow.runtime.inspection.processes import ProcessReport, not_in_memory, workers
from regrow.runtime.inspection.questions import open_questions
from regrow.runtime.inspection.series import Series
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
_MOST_GROUPS = 20  # of one limit
_ITEMS_A_PAGE = 20
_LONGEST_ITEM = 2_000  # characters of a stream's item
_WINDOWS = (300, 3_600, 86_400, 604_800)

_T = TypeVar("_T")


def _spelled(record: _T, *fields: str) -> _T:
    """Stored values go as text, since a browser's JSON rounds large integers."""
    for field in fields:
        if (value := getattr(record, field)) is not msgspec.UNSET:
            setattr(record, field, json.dumps(value, indent=2, ensure_ascii=False))
    return record


async def _page(asked: Asked, read: Callable[[Cursor], Awaitable[Page[_T]]]) -> Page[_T]:
    """For a list whose ids are never empty. An address that has outlived its row still opens."""
    try:
        return await read(cursor_in({name: value for name, value in asked.items() if value}))
    except PositionLost:
        page = await read(Cursor())
        page.notice = "The row that this page went on from is gone, so this is the first page."
        return page


def _by_name(asked: Asked, rows: list[Any]) -> object:
    """A page of a list that is in the order of its names, from one row more than fits."""
    return {
        "rows": rows[:PAGE],
        "first": bool(asked.get("after")),
        "next": {"after": rows[PAGE - 1].name} if len(rows) > PAGE else None,
    }


async def _choices(writer: Writer, id: str) -> Choices:
    try:
        await require_commands(writer)
    except StoreError:
        return Choices([], [])
    return await choices(writer.store, id)


class Api:
    def __init__(self, source: Source, *, actions: bool, private: bool) -> None:
        self._source = source
        self._actions = actions
        self._private = private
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
            "letter-count": self._letter_count,
            "audit": self._audit,
            "stream": self._stream,
            "topics": self._topics,
            "schedules": self._schedules,
            "ticks": self._ticks,
            "limits": self._limits,
            "bulk-count": self._bulk_count,
            "actor": self._actor,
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

    def forget(self) -> None:
        """A command has been given, so the next look should see what it did."""
        self._recent.clear()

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
        access = {"actions": self._actions, "private": self._private}
        return {"store": name, "now": datetime.now(UTC), **access, **counts}

    async def _charts(self, asked: Asked) -> object:
        if (seconds := number_in(asked, "seconds", 3_600)) not in _WINDOWS:
            raise DefinitionError(f"The charts cover one of {_WINDOWS} seconds.")
        async with self._source.writer() as writer:
            return await self._shared(
                seconds, lambda: self._series.read(writer.store, seconds, time.time()), rest=3
            )

    async def _processes(self, asked: Asked) -> list[ProcessReport]:
        opened = opened_in(asked)
        key = "processes", frozenset(opened.items())
        return await self._shared(key, lambda: self._source.processes(opened), rest=0)

    async def _runs(self, asked: Asked) -> object:
        filter = run_filter_in(asked)
        async with self._source.writer() as writer:
            return await _page(asked, lambda at: run_lists.run_page(writer.store, filter, at, PAGE))

    async def _run_counts(self, asked: Asked) -> object:
        """A route of its own, since on a large store it is far slower than a page."""
        filter = run_filter_in(asked)
        async with self._source.writer() as writer:
            return await self._shared(filter, lambda: run_lists.run_counts(writer.store, filter))

    async def _run(self, asked: Asked) -> object:
        id, after = text_in(asked, "id"), number_in(asked, "after")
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
            questions = await open_questions(
                writer.store, id, limit=PAGE, largest=LARGEST_SHOWN // 8
            )
            questions.unanswered = [_spelled(each, "value") for each in questions.unanswered]
            return {
                "streams": await streams.stream_summaries(writer.store, id),
                "questions": questions,
                "run": _spelled(run, "input", "result"),
                "more": more,
                "previous": earlier[-1].number if len(earlier) > CALLS_A_PAGE else 0,
                "why": await why(writer.store, id),
                "choices": await _choices(writer, id),
            }

    async def _call(self, asked: Asked) -> object:
        id, number = text_in(asked, "id"), number_in(asked, "number")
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
            page = await entities.entity_page(store, kind, search, cursor_in(asked), PAGE)
            matches = next((each.count for each in kinds if each.kind == kind), len(page.rows))
            if search:
                key = "keys", kind, search
                matches = await self._shared(key, lambda: entities.count(store, kind, search))
            return {"kinds": kinds, "kind": kind, "matches": matches, **structs.asdict(page)}

    async def _state(self, asked: Asked) -> object:
        kind, key = text_in(asked, "kind"), text_in(asked, "key")
        async with self._source.writer() as writer:
            state = await entities.state(writer.store, kind, key, LARGEST_SHOWN)
            state.later_events = [_spelled(event, "data") for event in state.later_events]
            state.mail = [_spelled(mail, "arguments") for mail in state.mail]
            return _spelled(state, "state")

    async def _letter_count(self, asked: Asked) -> object:
        filter = letter_filter_in(asked)
        async with self._source.writer() as writer:
            count = await self._shared(filter, lambda: letters.count_letters(writer.store, filter))
            return {"matches": count}

    async def _dead_letters(self, asked: Asked) -> object:
        filter = letter_filter_in(asked)
        async with self._source.writer() as writer:
            page = await _page(
                asked,
                lambda at: letters.letter_page(writer.store, filter, at, PAGE, LARGEST_SHOWN // 8),
            )
            page.rows = [_spelled(letter, "arguments") for letter in page.rows]
            return page

    async def _audit(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            if job := asked.get("job"):
                return await commands.job_trail(writer.store, job, 4 * PAGE)
            return await commands.audit_trail(writer.store, limit=4 * PAGE)

    async def _stream(self, asked: Asked) -> object:
        """The items beyond `after`, or without it the last ones."""
        id, name = text_in(asked, "id"), text_in(asked, "name")
        after = number_in(asked, "after") if asked.get("after") else None
        async with self._source.writer() as writer:
            items = await streams.stream_items(writer.store, id, name, after, _ITEMS_A_PAGE)
        for item in items:
            text = json.dumps(item.value, ensure_ascii=False)
            item.value = text if len(text) <= _LONGEST_ITEM else f"{text[:_LONGEST_ITEM]}..."
        return {"name": name, "items": items, "full": len(items) == _ITEMS_A_PAGE}

    async def _topics(self, asked: Asked) -> object:
        after = asked.get("after")
        async with self._source.writer() as writer:
            read = partial(topics.topic_page, writer.store, after, PAGE + 1)
            return _by_name(asked, await self._shared(("topics", after), read))

    async def _schedules(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            rows = await schedules.schedule_page(writer.store, asked.get("after"), PAGE + 1)
            return _by_name(asked, rows)

    async def _ticks(self, asked: Asked) -> object:
        async with self._source.writer() as writer:
            return await schedules.latest_ticks(writer.store, text_in(asked, "name"), PAGE)

    async def _limits(self, asked: Asked) -> object:
        after = asked.get("after")
        async with self._source.writer() as writer:
            page = after, PAGE + 1, _MOST_GROUPS
            read = partial(limits.limit_page, writer.store, time.time(), *page)
            return _by_name(asked, await self._shared(("limits", after), read))

    async def _actor(self, asked: Asked) -> object:
        path, attributes = text_in(asked, "path"), bool(asked.get("attributes"))
        read = partial(self._source.inspect, InspectRequest(path, attributes))
        if not (found := await self._shared(("actor", path, attributes), read, rest=0)):
            raise not_in_memory(path)
        return found

    async def _bulk_count(self, asked: Asked) -> object:
        job = job_in(asked)
        async with self._source.writer() as writer:
            return {"progress": await bulk.count(writer.store, job), "filter": bulk.in_words(job)}
