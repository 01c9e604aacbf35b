"""Values written into a statement's text, for where parameters would cost a prepared statement."""

import re
from collections.abc import Sequence
from typing import Any

_PARAMETER = re.compile(r"\$(\d+)(?:::(\w+)[ \w]*\[\])?")


def inline(sql: str, values: Sequence[Any]) -> str:
    """`sql` with a constant for each `$1`. An array's parameter has a cast, as in `$1::text[]`.

    `ValueError` for a value that asyncpg would refuse as a parameter.
    """

    def constant(found: re.Match[str]) -> str:
        value = values[int(found[1]) - 1]
        if found[2] is None:
            kind = {str: "text", int: "bigint", float: "double"}[type(value)]
            return f"E'{_quoted(value)}'" if kind == "text" else f"'{_element(kind, value)}'"
        elements = ",".join(
            ["NULL" if each is None else _element(found[2], each) for each in value]
        )
        return f"E'{{{elements}}}'{found[0][len(found[1]) + 1 :]}"

    return _PARAMETER.sub(constant, sql)


def _quoted(text: str) -> str:
    """The inside of an E'...' constant, which reads the same under every server setting."""
    if "\0" in text:  # it would end the statement
        raise ValueError("text cannot hold a NUL")
    if not text.isascii():
        text.encode()  # raises for a lone surrogate
    return text.replace("\\", "\\\\").replace("'", "''")


def _element(kind: str, value: Any) -> str:
    if kind == "text" and isinstance(value, str):
        return '"' + _quoted(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'
    if kind == "bytea" and isinstance(value, bytes | bytearray | memoryview):
        return r"\\\\x" + value.hex()
    if kind == "bigint" and isinstance(value, int):
        return str(int(value))
    if kind == "double" and isinstance(value, int | float):
        return repr(float(value))
    raise ValueError(f"a column of type {kind} cannot hold {type(value).__name__}")
