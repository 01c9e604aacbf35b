"""Keeps the text of errors out of the log while an encrypted store is open.

An error often quotes a value, and a log is not encrypted. Its class and its traceback stay.
Loggers belong to the process, so this holds for every runtime in it.
"""

import logging
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from regrow.storage.errors import StoreError

WITHHELD = "(withheld)"

_FIELDS = ("error", "reason", "why", "alert")  # those in which regrow logs what an error said
_MOST_ERRORS = 64  # of a chain or a group

_filters: list[logging.Filter] = []  # one for each runtime that asks


class _StoreFilter(logging.Filter):
    """The lowest layer logs through the standard library alone."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]) is not None:
            shown = _stand_in(error, {})
            record.exc_info = type(shown), shown, shown.__traceback__
        return True


@contextmanager
def withholding() -> Iterator[None]:
    log, own = logging.getLogger("regrow.store"), _StoreFilter()
    _filters.append(own)
    log.addFilter(own)
    try:
        yield
    finally:
        log.removeFilter(own)
        _filters.remove(own)


def withhold(fields: MutableMapping[str, Any]) -> None:
    """Take out of a log line's fields what an error said, if that has been asked for."""
    if not _filters:
        return
    for name in _FIELDS:
        if (value := fields.get(name)) is not None:
            fields[name] = _stand_in(value, {}) if isinstance(value, BaseException) else WITHHELD
    if (error := fields.get("exc_info")) is True:
        error = sys.exception()
    elif isinstance(error, tuple):
        error = error[1]
    if isinstance(error, BaseException):
        fields["exc_info"] = _stand_in(error, {})


def _stand_in(error: BaseException, made: dict[int, BaseException]) -> BaseException:
    """An error that prints as `error` does, but for what it and its causes say."""
    if (known := made.get(id(error))) is not None:
        return known
    kind = type(error)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    text = str(error) if isinstance(error, StoreError) else WITHHELD  # the store sees no value
    copy: BaseException = type(kind.__name__, (Exception,), names)(text)
    made[id(error)] = copy
    if len(made) < _MOST_ERRORS:
        if isinstance(error, BaseExceptionGroup):
            parts = [_stand_in(part, made) for part in error.exceptions[:_MOST_ERRORS]]
            copy = made[id(error)] = type(kind.__name__, (ExceptionGroup,), names)(WITHHELD, parts)
        for link in ("__cause__", "__context__"):
            if (linked := getattr(error, link)) is not None:
                setattr(copy, link, _stand_in(linked, made))
        copy.__suppress_context__ = error.__suppress_context__
    return copy.with_traceback(error.__traceback__)
