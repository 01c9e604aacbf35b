"""Reads the parameters of a request, and refuses those that make no sense."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from regrow.runtime.admin.bulk import BulkJob, LettersJob, RunsJob
from regrow.runtime.inspection.inspector import Opened
from regrow.runtime.inspection.letters import LetterFilter
from regrow.runtime.inspection.pages import Cursor
from regrow.runtime.inspection.run_lists import RunFilter
from regrow.storage.errors import DefinitionError

_MOST_OPENED_PATHS = 100
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
Asked = Mapping[str, str]


def json_in(asked: Asked, name: str, kind: Any, must: str) -> Any:
    try:
        return msgspec.json.decode(asked.get(name) or "{}", type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DefinitionError(f"The parameter {name!r} must {must}. {error}") from None


def text_in(asked: Asked, name: str) -> str:
    if name not in asked:
        raise DefinitionError(f"The request lacks the parameter {name!r}.")
    return asked[name]


def number_in(asked: Asked, name: str, default: int = 0) -> int:
    text = asked.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) <= 15):
        raise DefinitionError(f"The parameter {name!r} must be a whole number.")
    return int(text)


def cursor_in(asked: Asked) -> Cursor:
    try:
        at = float(asked["at"]) if asked.get("at") else None
    except ValueError:
        at = math.nan
    return Cursor(asked.get("after"), asked.get("before"), at)


def run_filter_in(asked: Asked) -> RunFilter:
    statuses = (asked["status"],) if asked.get("status") else ()
    labels = json_in(asked, "labels", dict[str, str], "map names to values")
    return RunFilter(
        *(statuses, asked.get("workflow") or None, asked.get("search") or None),
        labels=tuple(labels.items()),
        group=asked.get("group") or None,
    )


def letter_filter_in(asked: Asked) -> LetterFilter:
    to, message, search = (asked.get(name) or None for name in ("to", "message", "search"))
    return LetterFilter(to, message, search)


def job_in(asked: Asked, *, accept_changes: bool = False) -> BulkJob:
    """An `action`, with the filter of the page that lists its runs or dead letters."""
    match text_in(asked, "action"):
        case "redeliver":
            return LettersJob("redeliver", letter_filter_in(asked))
        case "retry":
            return RunsJob("retry", run_filter_in(asked), accept_changes)
        case "cancel":
            return RunsJob("cancel", run_filter_in(asked))
    raise DefinitionError("The parameter 'action' must be retry, cancel or redeliver.")


def opened_in(asked: Asked) -> Opened:
    opened: Opened = json_in(asked, "open", dict[str, _Count], "map paths to counts")
    if len(opened) > _MOST_OPENED_PATHS:
        raise DefinitionError(f"At most {_MOST_OPENED_PATHS} branches can be open. Close some.")
    return opened
