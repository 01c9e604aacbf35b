"""What `regrow prune` deletes, whether a live process does it or the command itself.

Topics and the histories of machines are left to `keep`, since users' code reads them.
"""

from collections.abc import Callable
from functools import partial

from regrow.actors.durable import archive
from regrow.runtime.housekeeping import Pruner
from regrow.storage.writer import Writer
from regrow.workflows.audit import prune_audit
from regrow.workflows.pruning import prune_runs
from regrow.workflows.schedules.timekeeper import prune_ticks


def pruners(writer: Writer, in_use: Callable[[str], bool]) -> list[Pruner]:
    return [
        partial(prune_runs, writer, in_use=in_use),
        partial(archive.prune, writer),
        partial(prune_audit, writer),
        partial(prune_ticks, writer),
    ]
