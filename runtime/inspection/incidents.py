"""What has gone wrong in this process, grouped so that one repeating fault hides no other."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from regrow.actors.events import Occurrence
from regrow.runtime.inspection.snapshot import Incident

MOST_CAUSES = 100
MOST_VARIANTS = 5  # different actors or texts of one cause; the rest are only counted
MOST_PATHS = 2_000
RECENT_SECONDS = 600.0


@dataclass(slots=True)
class _Variant:
    kind: str
    path: str
    message: str | None
    text: str
    site: str | None
    first: float
    last: float
    count: int = 1

    def incident(self, similar: int = 0) -> Incident:
        last = datetime.fromtimestamp(self.last, UTC)
        first = datetime.fromtimestamp(self.first, UTC) if self.count > 1 else None
        what = self.kind, self.path, self.message, self.text, self.site
        return Incident(last, *what, self.count, first, similar)


@dataclass(slots=True)
class _Group:
    variants: dict[tuple[str, str], _Variant] = field(default_factory=dict)  # the oldest first
    unlisted: int = 0


class IncidentLog:
    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()
        self._paths: OrderedDict[str, tuple[int, float]] = OrderedDict()  # how often, and when last

    def add(
        self, event: Occurrence, path: str, text: str, site: str | None, cause: Hashable
    ) -> None:
        """Those of one `cause` must have the same kind, message and site."""
        group = self._groups.pop(cause, None) or _Group()
        self._groups[cause] = group
        key, variants, now = (path, text), group.variants, event.wall
        count, _ = self._paths.pop(path, (0, 0.0))
        self._paths[path] = count + 1, now
        if len(self._paths) > MOST_PATHS:
            self._paths.popitem(last=False)
        if (earlier := variants.pop(key, None)) is not None:
            variants[key] = earlier
            earlier.count += 1
            earlier.last = now
            return
        variants[key] = _Variant(event.kind, path, event.message, text, site, now, now)
        if len(variants) > MOST_VARIANTS:
            shares = Counter(path for path, _ in variants)
            group.unlisted += variants.pop(max(variants, key=lambda each: shares[each[0]])).count
        if len(self._groups) > MOST_CAUSES:
            self._groups.popitem(last=False)

    def latest(self) -> list[Incident]:
        """The latest cause first."""
        found = []
        for group in reversed(self._groups.values()):
            newest, *others = reversed(group.variants.values())
            found += [newest.incident(group.unlisted), *(each.incident() for each in others)]
        return found

    def recent_by_path(self, now: float) -> Counter[str]:
        """For each actor that had one lately, and all above it, how many they have had."""
        counts = Counter[str]()
        for path, (count, last) in self._paths.items():
            while path and now - last < RECENT_SECONDS:
                counts[path] += count
                path = path.rpartition("/")[0]
        return counts
