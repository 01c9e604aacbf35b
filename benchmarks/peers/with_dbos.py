"""DBOS with steps that do nothing. Its SQLite file is set to WAL, which doubles its speed."""

import asyncio
import os
import sqlite3
import uuid
from contextlib import closing, contextmanager

import uvloop
from dbos import DBOS

from benchmarks.measure import CHAIN, POSTGRES, Stopwatch, check, scratch_file
from benchmarks.orders import order, order_model


@DBOS.step()
def step(x):
    return x + 1


@DBOS.step()
async def async_step(x):
    return x + 1


@DBOS.workflow()
def sequence(steps):
    x = 0
    for _ in range(steps):
        x = step(x)
    return x


@DBOS.step()
def take(order):
    return order.id + 1


@DBOS.workflow()
def structs(steps):
    x = 0
    for _ in range(steps):
        x = take(order(x))
    return x


@DBOS.workflow()
def models(steps):
    x = 0
    for _ in range(steps):
        x = take(order_model(x))
    return x


@DBOS.step()
async def awaiting_step(x):
    await asyncio.sleep(0)
    return x + 1


@DBOS.workflow()
async def awaiting_sequence(steps):
    x = 0
    for _ in range(steps):
        x = await awaiting_step(x)
    return x


@DBOS.workflow()
async def parallel(steps):
    return sum(await asyncio.gather(*(async_step(0) for _ in range(steps))))


@contextmanager
def launched(url, **config):
    quiet = {"log_level": "ERROR", "enable_otlp": False}
    DBOS(config={"name": "bench", "system_database_url": url, **quiet, **config})
    DBOS.launch()
    try:
        sequence(3)  # warm up
        yield
    finally:
        DBOS.destroy()


@contextmanager
def on_sqlite():
    with scratch_file() as path:
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA journal_mode=WAL")
        with launched(f"sqlite:///{path}"):
            yield


def sequences(runs, steps, body=sequence):
    watch = Stopwatch()
    handles = [DBOS.start_workflow(body, steps) for _ in range(runs)]
    check(sum(handle.get_result() for handle in handles), runs * steps)
    return watch.rate(runs * steps)


def chain(n):
    with on_sqlite():
        return sequences(n, CHAIN)


def chain_struct(n, body=structs):
    """DBOS does not store a step's arguments, so the order costs it only its making."""
    with on_sqlite():
        return sequences(n, CHAIN, body)


def chain_pydantic(n):
    return chain_struct(n, models)


def chain_postgres(n):
    import psycopg

    url, schema = os.environ[POSTGRES], f"bench_{uuid.uuid4().hex}"
    try:
        with launched(url, dbos_system_schema=schema):
            return sequences(n, CHAIN)
    finally:
        with psycopg.connect(url) as connection:
            connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")


def latency(n):
    with on_sqlite():
        return sequences(1, n)


async def _awaiting_sequences(runs, steps):
    watch = Stopwatch()
    check(await asyncio.gather(*(awaiting_sequence(steps) for _ in range(runs))), [steps] * runs)
    return watch.rate(runs * steps)


def chain_awaiting(n):
    with on_sqlite():
        return uvloop.run(_awaiting_sequences(n, CHAIN))


def latency_awaiting(n):
    with on_sqlite():
        return uvloop.run(_awaiting_sequences(1, n))


def fanout(n):
    with on_sqlite():
        watch = Stopwatch()
        check(uvloop.run(parallel(n)), n)
        return watch.rate(n)
