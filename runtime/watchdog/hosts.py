"""Processes in which one thread cannot watch another."""

import sys

from regrow.runtime.watchdog.compat import has_gil
from regrow.storage.errors import DefinitionError

UNPATCHED = "Leave threads and queues unpatched, as in patch_all(thread=False, queue=False)."


def check_interpreter() -> None:
    # Without the GIL, reading the frames of a thread that runs can crash the interpreter.
    if not has_gil():
        raise DefinitionError(
            "regrow cannot enforce budgets on free-threaded Python while the GIL is off."
            " Start it with PYTHON_GIL=1 or -X gil=1, or use the standard build."
        )


def green_threads() -> str | None:
    """The library that has patched threads, or the queues between them, for greenlets."""
    gevent = sys.modules.get("gevent.monkey")
    if gevent and any(map(gevent.is_module_patched, ["threading", "queue"])):
        return "gevent"
    if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.is_monkey_patched("thread"):
        return "eventlet"
    return None
