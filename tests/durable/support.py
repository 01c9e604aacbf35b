"""Actors and helpers that the tests of durable actors share."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

from regrow import Cancellable, DurableActor, Rejected, Runtime

STORE = "notes.db"  # on a simulation's disk


class World:
    """What outlives the actors: a record of what their handlers did, and a gate to hold them."""

    def __init__(self):
        self.seen = []
        self.gate = asyncio.Event()


class Refused(Rejected):
    pass


@dataclass
class Lines:
    lines: list[int | str] = field(default_factory=list)
    timer: Cancellable | None = None


class Notes(DurableActor[Lines]):
    @property
    def world(self):
        return self.ctx.resource(World)

    async def add(self, line: int | str) -> int:
        self.state.lines.append(line)
        return len(self.state.lines)

    async def read(self) -> list[int | str]:
        return self.state.lines

    async def announce(self, line: int | str) -> None:
        self.world.seen.append(line)
        self.state.lines.append(line)

    async def hold(self) -> None:
        self.world.seen.append("hold")
        self.state.lines.append("held")
        await self.world.gate.wait()

    async def fail(self, how: str) -> None:
        self.world.seen.append(how)
        self.state.lines.append(how)
        if not self.world.gate.is_set():
            raise Refused("no") if how == "reject" else ValueError("broken")

    async def pass_on(self, key: str, lines: list[int | str]) -> None:
        for line in lines:
            self.ctx.entity(type(self), key).tell(Notes.announce, line)

    async def later(self, delay: float, line: int | str) -> None:
        self.state.timer = self.ctx.after(delay, Notes.announce, line)

    async def repeat(self, period: float) -> None:
        self.state.timer = self.ctx.every(period, Notes.announce, "tick")

    async def cancel(self) -> None:
        self.state.timer.cancel()


def runtime(world, *children, store=STORE, entities=(Notes,), **options):
    return Runtime(*children, store=store, entities=entities, resources={World: world}, **options)


def loaded(runtime):
    return {each.path: each for each in runtime.actors() if each.kind == "entity"}


def sql(store, statement, *values):
    with closing(sqlite3.connect(store)) as database, database:
        return database.execute(statement, values).fetchall()


def flip_a_byte(store, table, column, where):
    [(blob,)] = sql(store, f"SELECT {column} FROM {table} WHERE {where}")
    sql(store, f"UPDATE {table} SET {column} = ? WHERE {where}", blob[:-1] + bytes([blob[-1] ^ 1]))
