"""Times, amounts and reasons as messages spell them."""

from datetime import UTC, datetime

_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()

# In the reason that a run is stuck, what follows these words may quote arguments.
WITH_VALUES = " With the values: "


def without_values(reason: str) -> str:
    """The part of a reason that may go into a log line, a span or an alert."""
    return reason.partition(WITH_VALUES)[0]


def as_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(max(seconds, 0.0), _LATEST), UTC)


def moment(seconds: float) -> str:
    return f"{as_datetime(seconds):%Y-%m-%d %H:%M:%S} UTC"


def quantity(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 1000 else f"{amount:.4g}"


def limits_in_words(names: str) -> str:
    """`names` has one on each line, as they are stored."""
    *others, last = map(repr, names.split("\n"))
    return f"the limits {', '.join(others)} and {last}" if others else f"the limit {last}"
