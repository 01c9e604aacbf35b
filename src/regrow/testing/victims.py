"""Choosing which live actors a fault may kill."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from regrow.runtime.runtime import ActorInfo, Runtime


def victims(runtime: "Runtime", patterns: Sequence[str] = ("*",)) -> "list[ActorInfo]":
    return [
        actor
        for actor in runtime.actors()
        if any(actor.path == each or fnmatchcase(actor.path, each) for each in patterns)
    ]
