"""When a schedule's ticks fall. Times are seconds since 1970."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from itertools import count, islice, takewhile
from typing import TypeAlias

from regrow.actors.units import suggestion
from regrow.storage.errors import DefinitionError

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


# A calendar's `times` is stored, to tell at the next start whether they have changed. `after` gives
# the ticks after a time, and `back_from` those up to and including it, latest first.
Calendar: TypeAlias = "Interval | Cron"


def due(calendar: Calendar, after: float, until: float, most: int) -> list[float]:
    """The latest `most` ticks in that span, earliest first."""
    first = list(islice(takewhile(lambda tick: tick <= until, calendar.after(after)), most + 1))
    if len(first) <= most:
        return first
    return list(islice(calendar.back_from(until), most))[::-1]


class Interval:
    """Whole multiples of a period since 1970, so that neither restarts nor clocks shift them."""

    def __init__(self, period: float) -> None:
        self.period = period
        self.times = f"every {float(period)!r} s"

    def after(self, time: float) -> Iterator[float]:
        ticks = (n * self.period for n in count(math.floor(time / self.period)))
        return (tick for tick in ticks if tick > time)

    def back_from(self, time: float) -> Iterator[float]:
        ticks = (n * self.period for n in count(math.ceil(time / self.period), -1))
        return (tick for tick in ticks if tick <= time)


class Cron:
    """Debian cron's rules, those for daylight saving included."""

    def __init__(self, expression: str, zone: tzinfo, owner: str) -> None:
        from cronsim import CronSim, CronSimError

        text = str(expression).strip()
        self.expression = _NICKNAMES.get(text.lower(), text)
        self._zone = zone
        self.times = f"{' '.join(self.expression.upper().split())} in {_zone_name(zone)}"
        try:
            if len(self.expression.split()) != 5:
                raise CronSimError("It needs five fields")
            CronSim(self.expression, datetime.fromtimestamp(0, zone))
        except CronSimError as error:
            raise DefinitionError(
                f"{owner}: cron is {expression!r}. {error}. Give minute, hour, day, month and"
                " weekday, as in '30 2 * * MON-FRI'. For seconds, use every=."
            ) from None

    def _from(self, time: float, *, reverse: bool) -> Iterator[float]:
        from cronsim import CronSim

        start = datetime.fromtimestamp(time, self._zone)
        return (tick.timestamp() for tick in CronSim(self.expression, start, reverse))

    def after(self, time: float) -> Iterator[float]:
        for tick in self._from(time, reverse=False):
            if tick > time:  # from within a repeated hour, its first pass is offered again
                yield (time := tick)

    def back_from(self, time: float) -> Iterator[float]:
        later = math.floor(time) + 1.0
        for tick in self._from(later, reverse=True):
            if tick < later:
                yield (later := tick)


def _zone_name(zone: tzinfo) -> str:
    """The same in every process, which the text of an object with its address is not."""
    text = str(zone)
    return type(zone).__qualname__ if " at 0x" in text else text


def time_zone(zone: str | tzinfo, owner: str) -> tzinfo:
    if isinstance(zone, tzinfo):
        return zone
    if str(zone).strip().upper() == "UTC":
        return UTC
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(zone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        known = {name.lower(): name for name in zoneinfo.available_timezones()}
    if (name := known.get(str(zone).strip().lower().replace(" ", "_"))) is not None:
        return zoneinfo.ZoneInfo(name)
    hint = suggestion(zone, known.values()) if known else " Install the tzdata package."
    raise DefinitionError(f"{owner}: zone is {zone!r}, not a name such as 'Europe/Paris'.{hint}")
