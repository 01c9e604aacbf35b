"""Printing. Whatever came from a user or a store is escaped, so that it cannot drive a terminal."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

import click
import msgspec

from regrow.actors.log import printable
from regrow.workflows.store import wording

_COLOURS = {
    **dict.fromkeys(("completed", "taken"), "green"),
    **dict.fromkeys(("running", "starting"), "blue"),
    **dict.fromkeys(("waiting", "paused", "queued", "stored"), "magenta"),
    **dict.fromkeys(("stuck", "undoing", "retrying", "interrupted", "stopping"), "yellow"),
    **dict.fromkeys(("failed", "refused", "down"), "red"),
}
_UNITS = ((86_400, "d"), (3_600, "h"), (60, "min"), (1, "s"), (0.001, "ms"))
_REORDERING = re.compile("[\u202a-\u202e\u2066-\u2069]")


class StatusCell(NamedTuple):
    """A cell that is printed in its status's colour."""

    text: str


def safe(text: object) -> str:
    return _REORDERING.sub(lambda found: ascii(found[0])[1:-1], printable(str(text)))


def quoted(text: str) -> str:
    """One word for a shell, which reads it back as `text` and expands nothing in it."""
    if safe(text) == text:
        return "'" + text.replace("'", "'\\''") + "'"
    data = text.encode(errors="backslashreplace")
    return "$'" + "".join(chr(b) if bytes([b]).isalnum() else f"\\x{b:02x}" for b in data) + "'"


def say(text: str = "", *, err: bool = False) -> None:
    """Print `text`, of whose control characters only line breaks stay as they are."""
    click.echo("\n".join(map(safe, text.split("\n"))), err=err)


def print_json(data: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(data), indent=2))


def value(data: object, most: int | None = None) -> str:
    """A stored value as JSON: indented, or on one line of about `most` characters."""
    if most is None:
        return json.dumps(data, indent=2, ensure_ascii=False)
    return clipped(json.dumps(data, ensure_ascii=False), most)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def moment(time: datetime) -> str:
    return wording.moment(time.timestamp())


def length(seconds: float) -> str:
    size, unit = next((each for each in _UNITS if seconds >= each[0] * 0.9995), _UNITS[-1])
    amount = max(seconds, 0.0) / size
    return f"{amount:.3g} {unit}" if 0.01 <= amount < 1_000 else f"{amount:,.0f} {unit}"


def took(started: datetime | None, ended: datetime | None) -> str:
    return length((ended - started).total_seconds()) if started and ended else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (each for each in text if not unicodedata.combining(each))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in spacing)


def _text(cell: object) -> str:
    if isinstance(cell, datetime):
        return moment(cell)
    if isinstance(cell, StatusCell):
        return safe(cell.text)
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else safe(cell)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()
) -> str:
    """One line for each row, with nothing cut off, so that an id can be copied or piped."""
    cells = [*([headings] if headings else []), *rows]
    texts = [[_text(cell) for cell in row] for row in cells]
    widths = [max(map(_width, column)) for column in zip(*texts, strict=True)]
    lines = []
    for row, spelled in zip(cells, texts, strict=True):
        parts = []
        for at, (cell, text) in enumerate(zip(row, spelled, strict=True)):
            padding = " " * (widths[at] - _width(text))
            if isinstance(cell, StatusCell) and text in _COLOURS:
                text = click.style(text, fg=_COLOURS[text])
            parts.append(padding + text if at in right else text + padding)
        line = "  ".join(parts).rstrip()
        lines.append(click.style(line, bold=True) if row is headings else line)
    return "\n".join(lines)


def listing(
    headings: Sequence[str],
    rows: Sequence[Sequence[object]],
    nothing: str,
    right: Collection[int] = (),
) -> None:
    if rows:
        click.echo(table(headings, rows, right))
    else:
        say(nothing)


def note_more(after: object, at: float | None = None, matches: int | None = None) -> None:
    """On standard error, so that the listing itself can be piped."""
    opening = "There may be more" if matches is None else f"{matches:,} match"
    position = "" if at is None else f" --at {at!r}"
    say(f"{opening}. For the next page, add --after {quoted(str(after))}{position}", err=True)
