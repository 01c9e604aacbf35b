"""Keys and numbers that msgpack holds as extensions, so that no user's data can spell them."""

from typing import Any, Self


class Mark:
    """A key of the codec's own. It equals its text, so that a `migrate` can look it up.

    It is no subclass of `str`, since msgspec would write that as a plain key.
    """

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __eq__(self, other: object) -> bool:
        return self.text == (other.text if type(other) is Mark else other)

    def __hash__(self) -> int:
        return hash(self.text)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(self.text)


CLASS = Mark("$class")
"""The class of a value whose annotation does not give it."""
VALUE = Mark("$value")
"""Beside `CLASS`, the data of a value that is no record."""
EXTRA = Mark("$extra")
"""A model's extra fields, where one is named like a field or like a key of the codec's."""
UNCHECKED = Mark("$unchecked")
"""The fields of a record that do not fit their annotations, and are stored as under `Any`."""


def marked(data: Any, mark: Mark) -> bool:
    return (
        type(data) is dict
        and mark.text in data
        and any(type(key) is Mark and key == mark for key in data)
    )


class JsonNumber(float):
    """A float that keeps the digits that were typed, for an annotation that can hold them."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def json_number(text: str) -> float:
    """The `parse_float` for JSON that is bound for `from_plain`."""
    number = float(text)
    return number if repr(number) == text else JsonNumber(text)
