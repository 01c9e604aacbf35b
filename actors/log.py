"""structlog over stdlib logging, set up for regrow's own loggers and for nobody else's."""

import logging
import re
from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_RESERVED = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_BARE = re.compile(r"[\w./:@$~#+-]+")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that it cannot forge a line or drive a tty."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _shown(value: object) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else repr(value)


def _to_stdlib(
    logger: logging.Logger, method: str, fields: MutableMapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Fields go into the text, for a host with no logging set up, and onto the record as well."""
    event, error = fields.pop("event", ""), fields.pop("exc_info", None)
    text = " ".join([str(event), *(f"{key}={_shown(value)}" for key, value in fields.items())])
    extra = {f"{key}_" if key in _RESERVED else key: value for key, value in fields.items()}
    return (printable(text),), {"exc_info": error, "extra": extra}


def logger(
    name: str, silent: Callable[[], bool] | None = None, /, **fields: object
) -> "FilteringBoundLogger":
    """A logger that writes to the stdlib logger `name`, at whatever level the host gave that."""
    import structlog  # a tenth of a second, which a program that logs nothing need not spend

    def unless_silent(_logger: object, _method: str, event: Any) -> Any:
        if silent is not None and silent():
            raise structlog.DropEvent
        return event

    wrapped = structlog.wrap_logger(
        logging.getLogger(name),
        processors=[structlog.stdlib.filter_by_level, unless_silent, _to_stdlib],
        wrapper_class=structlog.make_filtering_bound_logger(logging.NOTSET),
        context_class=dict,
    )
    return cast("FilteringBoundLogger", wrapped.bind(**fields))
