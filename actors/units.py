"""Durations, amounts and choices as users write them, checked once where they are declared."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TypeAlias

from regrow.storage.errors import DefinitionError

Duration: TypeAlias = float | timedelta
"""A length of time. A number is seconds."""

Amount: TypeAlias = float | str
"""A quantity: `2`, `"256MB"` or `"1.5 GiB"`. MB is 1,000,000 and MiB is 1,048,576."""

_AMOUNT = re.compile(r"(\d+(?:_\d+)*\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)


def seconds(value: Duration, what: str) -> float:
    """`value` in seconds. `what` names it in the error."""
    number: object = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not number >= 0:
        raise DefinitionError(
            f"{what} is {value!r}. Give a number of seconds or a timedelta, and not a negative one."
        )
    return float(number)


def positive_seconds(value: Duration, what: str) -> float:
    if (number := seconds(value, what)) == 0:
        raise DefinitionError(f"{what} is zero. Give a length of time above zero.")
    return number


def amount(value: Amount, what: str) -> float:
    """`value` as a plain number, such as bytes."""
    if isinstance(value, str):
        if match := _AMOUNT.fullmatch(value.strip()):
            digits, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            return float(digits) * (1024.0 if binary else 1000.0) ** power
    elif isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return float(value)
    raise DefinitionError(
        f"{what} is {value!r}. Give a number from 0 up, or a size such as '256MB' or '1.5 GiB'."
    )


def amounts(values: Mapping[str, Amount] | None, what: str) -> dict[str, float]:
    if values is not None and not isinstance(values, Mapping):
        raise DefinitionError(f"{what} is {values!r}. Give a mapping, such as {{'gpu': 1}}.")
    return {name: amount(value, f"{what}[{name!r}]") for name, value in (values or {}).items()}


def whole(value: int, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise DefinitionError(f"{what} is {value!r}. Give a whole number from {least} up.")
    return value


def suggestion(word: object, known: Iterable[str]) -> str:
    """ " Did you mean 'x'?" if one of `known` is close to `word`, else nothing."""
    import difflib

    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_choice(value: object, what: str, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        listed = ", ".join(map(repr, known))
        raise DefinitionError(
            f"{what} is {value!r}, not one of {listed}.{suggestion(value, known)}"
        )


def check_options(given: Iterable[str], owner: str, known: Iterable[str]) -> None:
    names = sorted(known)
    for option in given:
        if option not in names:
            raise DefinitionError(
                f"{owner} has no option {option!r}.{suggestion(option, names)}"
                f" Its options are {', '.join(names)}."
            )


def check_type(value: object, what: str, kind: type) -> None:
    if not isinstance(value, kind):
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        raise DefinitionError(f"{what} is {value!r}. Give {article} {kind.__name__}(...).")
