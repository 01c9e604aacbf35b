"""Schedules that are made while the service runs: their stored form, commands and listing.

Only the owner of a schedule's shard writes its row. Any process sends it a command.
"""

from collections.abc import Container
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from msgspec import Struct

from regrow.actors.durable.archive import check_page
from regrow.actors.errors import Conflict
from regrow.actors.mail.router import MailRouter
from regrow.storage.codec import Codecs, pack, unpack
from regrow.storage.errors import DefinitionError, EncodingError
from regrow.storage.paging import read_all
from regrow.storage.table import Condition, Query, check_text
from regrow.storage.tables.actors import INBOX, MAIL, MailRow
from regrow.storage.tables.schedules import SCHEDULES, STORED_SCHEDULES, StoredScheduleRow
from regrow.workflows.schedules.calendar import Calendar, Cron, Interval, time_zone
from regrow.workflows.schedules.schedule import Missed, Overlap, Schedule, TickRules, input_name
from regrow.workflows.specs import WorkflowSpec
from regrow.workflows.store.names import SCHEDULE
from regrow.workflows.store.reading import Reader
from regrow.workflows.store.wording import as_datetime

ADD, REMOVE = "schedule", "unschedule"  # the commands

# Stands for `Schedule.TICK` in a stored input, wherever a deploy moves that parameter.
_TICK = datetime(1971, 2, 3, 4, 5, 6, 789_012, UTC)


@dataclass(frozen=True)
class ScheduleInfo:
    """One line of `Runtime.schedules`. `times` is its `cron` and `zone`, or its `every`."""

    name: str
    workflow: str
    times: str
    next_tick: datetime | None  # in the past if it is overdue; None if its `cron` has no more


class ScheduleDefinition(Struct):
    """A `Schedule`, without any code. Part of the store's format."""

    version: int  # of the workflow, for which `input` was encoded
    input: bytes
    takes_tick: bool
    when: str | float  # `cron`, or the seconds of `every`
    zone: str | float  # a name, or the seconds ahead of UTC
    overlap: Overlap
    missed: Missed

    def time_zone(self, name: str) -> tzinfo:
        if isinstance(self.zone, str):
            return time_zone(self.zone, f"Schedule {name!r}")
        return timezone(timedelta(seconds=self.zone))

    def rules(self, name: str) -> TickRules:
        zone, owner = self.time_zone(name), f"Schedule {name!r}"
        calendar: Calendar = (
            Cron(self.when, zone, owner) if isinstance(self.when, str) else Interval(self.when)
        )
        return TickRules(name, calendar, self.overlap, self.missed)

    def input_at(self, name: str, workflow: WorkflowSpec, codecs: Codecs, tick: float) -> bytes:
        if not self.takes_tick:
            return self.input
        signature, what = workflow.signature(codecs), input_name(name, workflow)
        args, kwargs = signature.decode(self.input, what)
        time = datetime.fromtimestamp(tick, self.time_zone(name))
        if not any(map(_is_tick, (*args, *kwargs.values()))):
            raise EncodingError(f"{what} has Schedule.TICK, whose parameter must take a datetime.")
        return signature.encode(
            [time if _is_tick(each) else each for each in args],
            {key: time if _is_tick(each) else each for key, each in kwargs.items()},
            what,
        )


class AddSchedule(Struct):
    """The arguments of a "schedule" command."""

    workflow: str
    definition: ScheduleDefinition
    since: float  # if it is new, it begins from then, however long the command waits
    times: str  # these two are for a listing meanwhile
    due: float | None


def _is_tick(value: object) -> bool:
    return isinstance(value, datetime) and value == _TICK


def addition(schedule: Schedule, codecs: Codecs, now: float) -> AddSchedule:
    """Raises what is wrong with its arguments or its zone, which its first tick would meet."""
    name, rules, workflow = schedule.name, schedule._rules, schedule._spec
    calendar = rules.calendar
    definition = ScheduleDefinition(
        workflow.version,
        schedule._input(codecs, _TICK),
        any(each is Schedule.TICK for each in schedule._args),
        calendar.expression if isinstance(calendar, Cron) else calendar.period,
        _stored_zone(schedule._zone, name),
        rules.overlap,
        rules.missed,
    )
    definition.input_at(name, workflow, codecs, now)
    calendar = definition.rules(name).calendar
    due = next(calendar.after(now), None)
    return AddSchedule(workflow.name, definition, now, calendar.times, due)


def _stored_zone(zone: tzinfo, schedule: str) -> str | float:
    if isinstance(zone, timezone):
        return zone.utcoffset(None).total_seconds()
    if isinstance(key := getattr(zone, "key", None), str):
        return key
    raise DefinitionError(
        f"Schedule {schedule!r} cannot be stored with the zone {zone!r}. Give a name such as "
        "'Europe/Paris', a ZoneInfo or a datetime.timezone."
    )


def declared(name: str) -> Conflict:
    return Conflict(
        f"The schedule {name!r} is declared in Runtime(schedules=[...]). Change it there, or give "
        "the stored one another name."
    )


async def send(
    router: MailRouter, declared_here: Container[str], name: str, addition: AddSchedule | None
) -> None:
    """Add or replace a schedule, or with None remove it. With no worker up, the command waits."""
    if name in declared_here:
        raise declared(name)
    writer = router.writer
    row = router.compose(SCHEDULE, name, ADD if addition else REMOVE, pack(addition))
    while writer.crowded:
        await writer.committed()
    if not (router.client and router.ownership.sole):
        await router.request(row)
        return
    if (known := await writer.get(SCHEDULES, name)) is not None and not known.dropped:
        raise declared(name)
    router.send(row)
    await writer.committed()


async def read_stored(reader: Reader, after: str | None, limit: int) -> list[StoredScheduleRow]:
    """A page by name, without definitions, as it will be once the commands that wait are taken."""
    check_page(limit)
    after = "" if after is None else check_text(after, "`after`")
    commands = await _commands(reader, after)
    where: list[Condition] = [("name", ">", after)]
    most = limit + sum(each.message == REMOVE for each in commands)
    query = Query(STORED_SCHEDULES, where, ("name",), limit=most, without=("definition",))
    rows = {row.name: row for row in await reader.select(query)}
    for command in commands:
        name, before = command.key, rows.pop(command.key, None)
        if command.message == ADD:
            added = unpack(command.arguments, f"Schedule {name!r}", AddSchedule)
            due = before.due if before and before.times == added.times else added.due
            progress = added.since, before.run if before else None, added.times, due
            rows[name] = StoredScheduleRow(name, command.shard, added.workflow, *progress, b"")
    return [rows[name] for name in sorted(rows)[:limit]]


async def _commands(reader: Reader, after: str) -> list[MailRow]:
    where: list[Condition] = [("kind", "=", SCHEDULE), ("key", ">", after)]
    # In the order in which a command moves, so that it cannot slip between the reads.
    inbox = await read_all(reader.select, Query(INBOX, where, ("number",)))
    mail = await read_all(reader.select, Query(MAIL, where, ("position", "id")))
    return mail + [MailRow(*unpack(row.letter, "A stored message")) for row in inbox]


async def list_schedules(reader: Reader, after: str | None, limit: int) -> list[ScheduleInfo]:
    return [
        ScheduleInfo(row.name, row.workflow, row.times, as_datetime(row.due) if row.due else None)
        for row in await read_stored(reader, after, limit)
    ]
