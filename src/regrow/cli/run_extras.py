"""The streams and open questions that `regrow show` prints."""

import click
from msgspec import Struct

from regrow.actors.errors import NotFound
from regrow.actors.units import suggestion
from regrow.cli import output
from regrow.cli.options import read
from regrow.runtime.inspection.finding import find_run
from regrow.runtime.inspection.questions import OpenQuestions, open_questions
from regrow.runtime.inspection.streams import MOST_ITEMS, PlainItem, stream_items, stream_summaries
from regrow.storage.store import Store

_LAST_ITEMS = 3
_MOST_SAMPLED = 50  # streams whose last items are read


class StreamEnd(Struct):
    name: str
    position: int
    last_items: list[PlainItem]


class Extras(Struct):
    streams: list[StreamEnd]
    questions: OpenQuestions


async def read_extras(store: Store, id: str, largest: int | None) -> Extras:
    streams = [
        StreamEnd(each.name, each.position, []) for each in await stream_summaries(store, id)
    ]
    for each in streams[:_MOST_SAMPLED]:
        each.last_items = await stream_items(store, id, each.name, None, _LAST_ITEMS)
    return Extras(streams, await open_questions(store, id, largest=largest))


def print_extras(extras: Extras) -> None:
    items: list[tuple[object, ...]] = []
    for stream in extras.streams:
        items += [(stream.name, *_item_row(each)) for each in stream.last_items] or [
            (stream.name, str(stream.position), "", "")
        ]
    if items:
        click.echo(f"\n{output.table(('STREAM', '#', 'TIME', 'LAST ITEMS'), items, [1])}")
    questions = extras.questions
    rows: list[tuple[object, ...]] = [
        (
            each.name,
            "being answered" if each.taken else "queued",
            each.asked,
            output.value(each.value, 200),
        )
        for each in questions.unanswered
    ]
    rows += [(each.name, "awaited", "", each.site) for each in questions.awaited]
    if rows:
        click.echo(f"\n{output.table(('QUESTION', 'STATE', 'ASKED', ''), rows)}")
    if unlisted := questions.total - len(questions.unanswered):
        output.say(f"{unlisted:,} more questions are not listed.")


def _item_row(item: PlainItem) -> tuple[object, ...]:
    return str(item.position), item.time, output.value(item.value, 200)


def list_items(store: str, id: str, name: str, after: int, limit: int, *, as_json: bool) -> None:
    limit = min(limit, MOST_ITEMS)

    async def work(store: Store) -> list[PlainItem]:
        await find_run(store, id)
        if name not in (names := [each.name for each in await stream_summaries(store, id)]):
            raise NotFound(f"Run {id!r} has written no stream {name!r}.{suggestion(name, names)}")
        return await stream_items(store, id, name, after, limit)

    items = read(store, work)
    if as_json:
        output.print_json(items)
    else:
        output.listing(("#", "TIME", "ITEM"), list(map(_item_row, items)), "No items.", [0])
    if len(items) == limit:
        output.note_more(items[-1].position)
