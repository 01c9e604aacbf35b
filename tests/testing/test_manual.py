"""The tests that docs/testing.md shows are run as they stand."""

from pathlib import Path

from tests.test_manual import blocks

_PAGE = Path(__file__).parents[2] / "docs" / "testing.md"
exec("\n".join(text for language, text in blocks(_PAGE) if language == "python"))


def test_the_page_has_its_examples():
    assert sum(name.startswith("test_") for name in globals()) == 6
