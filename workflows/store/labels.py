"""A run's labels and group: their limits, and the rows by which runs are found.

The run's own row holds them. `run_labels` repeats them as an index, so that `runs` needs no index
that every run would pay for.
"""

from collections.abc import Mapping

from msgspec import json

from regrow.storage.errors import DefinitionError, EncodingError
from regrow.storage.table import check_text
from regrow.storage.tables.runs import LABELS, LabelRow
from regrow.storage.writer import Writer

MOST_LABELS = 32
LONGEST_NAME = 64
LONGEST_VALUE = 256
GROUP = ""  # the name under which a run's group is indexed, which no label can have


def check_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """A copy of `labels`, if one run can have them all."""
    if not isinstance(labels, Mapping):
        raise DefinitionError(f"labels is {labels!r}. Give a mapping, such as {{'plan': 'free'}}.")
    if len(labels) > MOST_LABELS:
        raise EncodingError(
            f"A run has {MOST_LABELS} labels at most, and these are {len(labels):,}. Keep to those "
            "by which runs are looked up."
        )
    for name, value in labels.items():
        if not check_text(name, "A label's name", LONGEST_NAME):
            raise EncodingError("A label's name is empty. Give it one, such as 'customer'.")
        check_text(value, f"The value of label {name!r}", LONGEST_VALUE)
    # A subclass of str, such as a StrEnum's member, is kept as its text.
    return {str.__str__(name): str.__str__(value) for name, value in labels.items()}


def check_group(group: str) -> str:
    if not check_text(group, "A group", LONGEST_VALUE):
        raise EncodingError("A group is empty. Give its name, such as a tenant's id, or None.")
    return str.__str__(group)


def labels_text(labels: Mapping[str, str]) -> str | None:
    """As the column `runs.labels` has them."""
    return json.encode(labels, order="sorted").decode() if labels else None


def labels_of(text: str | None) -> dict[str, str]:
    return {} if text is None else json.decode(text, type=dict[str, str])


def indexed(labels: Mapping[str, str] | None, group: str | None) -> dict[str, str]:
    return {**(labels or {}), **({} if group is None else {GROUP: group})}


def index_key(name: str, value: str) -> str:
    return f"{len(name)} {name}={value}"


def index_labels(writer: Writer, run: str, created: float, labels: Mapping[str, str]) -> None:
    for name, value in labels.items():
        writer.put(LABELS, LabelRow(run, name, index_key(name, value), created))
