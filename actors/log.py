"""structlog over stdlib logging, set up for regrow's own loggers and for nobody else's."""

import logging
import re
import sys
import traceback
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from regrow.actors.interrupt import Interrupt
from regrow.storage.codec.attributes import text_of
from regrow.storage.encryption.withholding import withhold

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

# Of all that user code may raise, regrow lets only these through: the host's, and the watchdog's.
LET_THROUGH = (KeyboardInterrupt, Interrupt)

_RESERVED = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_NOT_USERS = ("regrow.", "asyncio.", "importlib.")
_BARE = re.compile(r"[\w./:@$~#+-]+")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that it cannot forge a line or drive a tty."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def raised_at(error: BaseException) -> str | None:
    """`file:line` of the innermost frame of the user's own code in its traceback."""
    site = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_USERS):
            site = f"{frame.f_code.co_filename}:{line}"
    return site


def handler_failed(error: BaseException, shown: str) -> str:
    """The reason of a dead letter whose handler raised `error`, which reads as `shown`."""
    where = f" (raised at {site})" if (site := raised_at(error)) else ""
    return f"Its handler failed: {shown}{where}"


def safely(show: Callable[[Any], str], value: object) -> str:
    """`repr(value)` or `str(value)`, whatever the value's class does."""
    return text_of(value, show)


class contained:
    """Surrounds a call of user code from regrow's own work. An error is logged, and ends there."""

    __slots__ = ("_event", "_fields")

    def __init__(self, event: str, **fields: object) -> None:
        self._event, self._fields = event, fields

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if error is None or isinstance(error, LET_THROUGH):
            return False
        logger("regrow").error(self._event, exc_info=error, **self._fields)
        return True


def _shown(value: object) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else safely(repr, value)


def _to_stdlib(
    logger: logging.Logger, method: str, fields: MutableMapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Fields go into the text, for a host with no logging set up, and onto the record as well."""
    withhold(fields)
    event, error = fields.pop("event", ""), fields.pop("exc_info", None)
    if isinstance(error, BaseException):  # `logging` would ask it for its truth
        error = type(error), error, error.__traceback__
    text = " ".join([str(event), *(f"{key}={_shown(value)}" for key, value in fields.items())])
    extra = {f"{key}_" if key in _RESERVED else key: value for key, value in fields.items()}
    return (printable(text),), {"exc_info": error, "extra": extra}


def write(stdlib: logging.Logger, method: str, fields: MutableMapping[str, Any]) -> None:
    """Log one line as a `logger` would, for those who must not wait for structlog's import."""
    args, kwargs = _to_stdlib(stdlib, method, fields)
    try:
        getattr(stdlib, method)(*args, **kwargs)
    except LET_THROUGH:
        raise
    except BaseException:  # the host's filter or handler; reported as `logging` would
        if logging.raiseExceptions and sys.stderr is not None:
            with suppress(OSError, ValueError):
                traceback.print_exc(chain=False)
                print(f"regrow could not log: {args[0]}", file=sys.stderr)


def logger(
    name: str, silent: Callable[[], bool] | None = None, /, **fields: object
) -> "FilteringBoundLogger":
    """A logger that writes to the stdlib logger `name`, at whatever level the host gave that."""
    import structlog  # a tenth of a second, which a program that logs nothing need not spend

    def unless_silent(_logger: object, _method: str, event: Any) -> Any:
        if silent is not None and silent():
            raise structlog.DropEvent
        return event

    def pass_on(stdlib: Any, method: str, fields: MutableMapping[str, Any]) -> Any:
        write(stdlib, method, fields)
        raise structlog.DropEvent

    wrapped = structlog.wrap_logger(
        logging.getLogger(name),
        processors=[structlog.stdlib.filter_by_level, unless_silent, pass_on],
        wrapper_class=structlog.make_filtering_bound_logger(logging.NOTSET),
        context_class=dict,
    )
    return cast("FilteringBoundLogger", wrapped.bind(**fields))
