"""The few ways in which tests reach inside a runtime: to crash it, or to get at its store."""

import sqlite3
import time
from contextlib import closing

from regrow import StoreError
from regrow.runtime.environment import Environment
from regrow.storage.tables.runs import CallRow
from regrow.workflows.store.call_rows import RecentCalls


class ShiftedTime(Environment):
    """Set as a loop's `regrow_environment`, it puts the wall clock `ahead` by some seconds."""

    ahead = 0.0

    def clock(self, loop):
        clock = super().clock(loop)
        clock.wall = lambda: time.time() + self.ahead
        return clock


def engine_of(runtime):
    return runtime._assembly.engine


def writer_of(runtime):
    return engine_of(runtime).writer


def sqlite_connection_of(runtime):
    """The one that commits."""
    return writer_of(runtime).store._writing


def crash(runtime):
    """Lose all that is not committed, as the death of the process would. Then close it."""
    writer = writer_of(runtime)
    writer.on_fenced = writer.abort
    writer.fence(StoreError("The process has died."))
    engine_of(runtime).router.inbox.lose()
    runtime._assembly.kill_overdue()


def committed_calls(path):
    """The journals of all runs, as another connection to the SQLite file sees them."""
    with closing(sqlite3.connect(path)) as database:
        calls = []
        for (id,) in database.execute("select id from runs").fetchall():
            sql = "select * from {} where run = ? order by number"
            recent = RecentCalls.of(database.execute(sql.format("call_changes"), [id]))
            calls += recent.over(map(CallRow._make, database.execute(sql.format("calls"), [id])))
        return calls
