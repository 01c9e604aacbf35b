"""What becomes of the ticks that are due, for declared and stored schedules alike.

A tick's record, the command that starts its run and the schedule's new `TickState` are one commit,
fenced like any other. So each tick starts its run once, whatever restarts and however many
processes there are.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

from regrow.storage.codec.attributes import text_of
from regrow.storage.table import Condition, Query, shard_of
from regrow.storage.tables.actors import INBOX, MAIL
from regrow.storage.tables.runs import RUNS
from regrow.storage.tables.schedules import TICKS, ScheduleRow, StoredScheduleRow, TickRow
from regrow.workflows.engine.engine import Engine
from regrow.workflows.schedules.calendar import Calendar, due
from regrow.workflows.schedules.schedule import LATE, TickRules
from regrow.workflows.specs import WorkflowSpec
from regrow.workflows.store.names import RUN, SCHEDULE
from regrow.workflows.store.reading import LARGE
from regrow.workflows.store.records import FINAL, CommandOptions

MOST_AT_ONCE = 1_000  # of missed ticks; any before those share one record
_MOMENT = 0.001  # less than any period


class TickState(NamedTuple):
    """How far a schedule has got. Both tables of schedules have these columns."""

    reached: float
    run: str | None = None
    times: str | None = None
    due: float | None = None

    @classmethod
    def of(cls, row: ScheduleRow | StoredScheduleRow) -> "TickState":
        return cls(row.reached, row.run, row.times, row.due)


def _reaching(calendar: Calendar, time: float, run: str | None) -> TickState:
    return TickState(time, run, calendar.times, next(calendar.after(time), None))


def take_up(engine: Engine, rules: TickRules, before: TickState) -> TickState:
    """New times have missed nothing, unless the old ones had the same tick due."""
    calendar, name, now = rules.calendar, rules.name, engine.wall()
    if before.times in (None, calendar.times):  # it is new, or from format 1
        return _reaching(calendar, before.reached, before.run)
    engine.log(schedule=name).info("new times", before=before.times, now=calendar.times)
    # Another host's clock may be a little ahead of ours. One that was far ahead was wrong.
    reached = before.reached if now < before.reached <= now + LATE else now
    if before.due is not None and before.due <= now:
        if (earlier := _reaching(calendar, before.due - _MOMENT, before.run)).due == before.due:
            return earlier
        text = "it was missed, and the schedule's times have changed since"
        engine.writer.put(TICKS, TickRow(name, before.due, shard_of(SCHEDULE, name), None, text))
    return _reaching(calendar, reached, before.run)


async def still_going(engine: Engine, last: Iterable[tuple[TickRules, TickState]]) -> set[str]:
    """Which of these schedules' last runs have not ended, where that matters."""
    writer = engine.writer
    await writer.committed()  # in an outage, ticks are missed and not piled up
    ids = [each.run for rules, each in last if each.run is not None and rules.overlap != "allow"]
    if not ids:
        return set()
    await asyncio.gather(*filter(None, map(engine.loaded.catch_up, ids)))
    runs = Query(RUNS, [("id", "in", ids)], without=LARGE)
    rows, on_their_way = await writer.select(runs), set[str]()
    if absent := sorted(set(ids) - {row.id for row in rows}):  # pruned, or not started yet
        address: list[Condition] = [("kind", "=", RUN), ("key", "in", absent)]
        # In the order in which a start moves, so that it cannot slip between the reads.
        on_their_way |= {r.key for r in await writer.select(Query(INBOX, address))}
        on_their_way |= {r.key for r in await writer.select(Query(MAIL, address))}
        rows = await writer.select(runs)
    ended = {row.id for row in rows if row.status in FINAL}
    return (on_their_way | {row.id for row in rows}) - ended


def fire(
    engine: Engine,
    rules: TickRules,
    before: TickState,
    going: set[str],
    workflow: WorkflowSpec,
    input_at: Callable[[float], bytes],
) -> TickState:
    """Deal with the ticks that are due. The caller stores the result before its next `await`."""
    assert before.due is not None
    name, last, shard = rules.name, before.run, shard_of(SCHEDULE, rules.name)
    now, overlapped = max(engine.wall(), before.due), last if last in going else None
    # The rules of its time zone may have changed since `due` was worked out.
    if not (ticks := due(rules.calendar, before.reached, now, MOST_AT_ONCE)):
        return _reaching(rules.calendar, before.reached, last)
    if len(ticks) == MOST_AT_ONCE and ticks[0] > before.due:
        text = "it was missed, as was each tick up to the next on record"
        engine.writer.put(TICKS, TickRow(name, before.due, shard, None, text))
    reasons = rules.skips(ticks, now, overlapped)
    inputs: dict[float, bytes] = {}
    for index, tick in enumerate(ticks):
        try:
            if reasons[index] is None:
                inputs[tick] = input_at(tick)
        except Exception as error:  # its arguments were fit at the start, but can change
            reasons[index] = f"its input cannot be stored: {text_of(error)}"
    if overlapped is not None and inputs:
        engine.send(overlapped, "cancel", CommandOptions(by=f"schedule {name}"))
    for tick, reason in zip(ticks, reasons, strict=True):
        id = None if reason else rules.run_id(tick)
        engine.writer.put(TICKS, TickRow(name, tick, shard, id, reason))
        if id is not None:
            engine.send(last := id, "start", workflow.start_command(inputs[tick]))
    if skipped := [reason for reason in reasons if reason]:
        engine.log(schedule=name).warning("ticks skipped", count=len(skipped), why=skipped[-1])
    return _reaching(rules.calendar, ticks[-1], last)
