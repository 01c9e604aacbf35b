"""Times and amounts as messages spell them."""

from datetime import UTC, datetime

_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def as_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(max(seconds, 0.0), _LATEST), UTC)


def moment(seconds: float) -> str:
    return f"{as_datetime(seconds):%Y-%m-%d %H:%M:%S} UTC"


def quantity(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 1000 else f"{amount:.4g}"
