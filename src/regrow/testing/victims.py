"""Choosing which live actors a fault may kill, and killing them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from regrow.actors.node import RUNNING, STARTING

if TYPE_CHECKING:
    from regrow.runtime.runtime import ActorInfo, Runtime


def matches(path: str, patterns: Sequence[str]) -> bool:
    return any(path == each or fnmatchcase(path, each) for each in patterns)


def victims(runtime: "Runtime", patterns: Sequence[str]) -> "list[ActorInfo]":
    return [actor for actor in runtime.actors() if _is_up(actor) and matches(actor.path, patterns)]


def _is_up(actor: "ActorInfo") -> bool:
    node = getattr(actor.ref, "_node", None)  # an entity's address holds none
    return node is None or node.phase is RUNNING or node.phase is STARTING


def kill(runtime: "Runtime", victim: "ActorInfo") -> None:
    """As a stranger would. In a workflow's body, `Ref.kill` would be a recorded call."""
    runtime._open_system().variables.copy().run(victim.ref.kill)
