"""The `regrow` command."""

from regrow.cli.group import main

__all__ = ["main"]
