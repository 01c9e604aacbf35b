"""Replays recorded scientific workflows as graphs: `python benchmarks/traces.py FOLDER`.

FOLDER holds JSON files of the form {"tasks": [{"id", "parents", "runtime_s", "memory_bytes"}]},
such as those of WfInstances (doi:10.5281/zenodo.12510982) reduced to these fields. Each task
sleeps for its recorded time, scaled so that the critical path takes 1.5 s.
"""

import asyncio
import graphlib
import json
import tempfile
from pathlib import Path
from time import perf_counter

import click
import uvloop
from rich.console import Console
from rich.table import Table

from regrow import Graph, Runtime, context, step

CRITICAL_PATH = 1.5
WITHIN = 1.25  # of the critical path, with no limit
WORKERS = 8


class Spans(dict):
    """When each task began and ended."""


@step
async def task(name: str, seconds: float) -> None:
    began = perf_counter()
    while (left := began + seconds - perf_counter()) > 0:  # uvloop's timers can be early
        await asyncio.sleep(max(left, 0.001))
    context().resource(Spans)[name] = began, perf_counter()


def load(path):
    """The tasks by id, each with its scaled `seconds`."""
    try:
        tasks = {each["id"]: each for each in json.loads(path.read_bytes())["tasks"]}
        parents = {id: each["parents"] for id, each in tasks.items()}
        finish = {}
        for id in graphlib.TopologicalSorter(parents).static_order():
            finish[id] = tasks[id]["runtime_s"] + max(map(finish.get, parents[id]), default=0)
        scale = CRITICAL_PATH / max(finish.values())
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise click.ClickException(f"{path} is not a trace, or has a cycle: {error!r}") from None
    return {id: {**each, "seconds": each["runtime_s"] * scale} for id, each in tasks.items()}


def check(tasks, spans, need, capacity):
    for id, each in tasks.items():
        if early := [parent for parent in each["parents"] if spans[parent][1] > spans[id][0]]:
            raise click.ClickException(f"{id} began before its parent {early[0]} had ended.")
    changes = [(spans[id][end], need(tasks[id]) * (1, -1)[end]) for id in tasks for end in (0, 1)]
    held = 0
    for _, change in sorted(changes):
        if capacity is not None and (held := held + change) > capacity:
            raise click.ClickException(f"{held} was held at once, of a capacity of {capacity}.")


async def replay(tasks, resource="worker", need=lambda _: 1, capacity=None):
    """The makespan, and the lower bound on it."""
    graph, spans = Graph[None]("trace", capacity={resource: capacity} if capacity else {}), Spans()
    for id, each in tasks.items():
        work = task.using(needs={resource: need(each)}) if capacity else task
        graph.add(id, work, id, each["seconds"], after=each["parents"])
    with tempfile.TemporaryDirectory() as folder:
        options = {"workflows": [graph], "resources": {Spans: spans}}
        async with Runtime(store=f"{folder}/trace.db", **options) as runtime:
            began = perf_counter()
            await runtime.run(graph).execute(None)
            makespan = perf_counter() - began
    check(tasks, spans, need, capacity)
    work = sum(each["seconds"] * need(each) for each in tasks.values())
    return makespan, max(CRITICAL_PATH, work / capacity if capacity else 0)


def memory(each):
    return int(each.get("memory_bytes") or 0)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder):
    if not (paths := sorted(folder.glob("*.json"))):
        raise click.ClickException(f"{folder} holds no .json file.")
    table = Table("trace", "no limit", f"{WORKERS} workers", "memory for 4 of the largest")
    table.caption, slow = "makespan in seconds (times its lower bound)", []
    for path in paths:
        click.echo(path.stem, err=True)
        tasks = load(path)
        results = [uvloop.run(replay(tasks)), uvloop.run(replay(tasks, capacity=WORKERS))]
        if largest := max(map(memory, tasks.values())):
            results.append(uvloop.run(replay(tasks, "memory", memory, 4 * largest)))
        table.add_row(path.stem, *(f"{took:.2f} ({took / least:.2f}x)" for took, least in results))
        slow += [path.stem] * (results[0][0] > WITHIN * CRITICAL_PATH)
    Console().print(table)
    if slow:
        raise click.ClickException(f"Over {WITHIN}x the critical path: {', '.join(slow)}.")


if __name__ == "__main__":
    main()
