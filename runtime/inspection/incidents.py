"""What has gone wrong in this process, grouped so that one repeating fault hides no other."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec import structs

from regrow.runtime.inspection.snapshot import Incident

MOST_CAUSES = 100
MOST_VARIANTS = 5  # different actors or texts of one cause; the rest are only counted
MOST_PATHS = 2_000
RECENT_SECONDS = 600.0


@dataclass(slots=True)
class _Group:
    variants: dict[tuple[str, str], Incident] = field(default_factory=dict)  # the oldest first
    unlisted: int = 0


class IncidentLog:
    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()
        self._paths: OrderedDict[str, tuple[int, float]] = OrderedDict()  # how often, and when last

    def add(self, incident: Incident, cause: Hashable) -> None:
        group = self._groups.pop(cause, None) or _Group()
        self._groups[cause] = group
        if len(self._groups) > MOST_CAUSES:
            self._groups.popitem(last=False)
        key, variants = (incident.path, incident.text), group.variants
        if (earlier := variants.pop(key, None)) is not None:
            incident.count, incident.first = earlier.count + 1, earlier.first or earlier.time
        variants[key] = incident
        if len(variants) > MOST_VARIANTS:
            shares = Counter(path for path, _ in variants)
            group.unlisted += variants.pop(max(variants, key=lambda each: shares[each[0]])).count
        count, _ = self._paths.pop(incident.path, (0, 0.0))
        self._paths[incident.path] = count + 1, incident.time.timestamp()
        if len(self._paths) > MOST_PATHS:
            self._paths.popitem(last=False)

    def latest(self) -> list[Incident]:
        """The latest cause first."""
        found = []
        for group in reversed(self._groups.values()):
            newest, *others = reversed(group.variants.values())
            found += [structs.replace(newest, similar=group.unlisted), *others]
        return found

    def recent_by_path(self, now: float) -> Counter[str]:
        """For each actor that had one lately, and all above it, how many they have had."""
        counts = Counter[str]()
        for path, (count, last) in self._paths.items():
            while path and now - last < RECENT_SECONDS:
                counts[path] += count
                path = path.rpartition("/")[0]
        return counts
