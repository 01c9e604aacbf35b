"""The benchmark's command line."""

import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import click
from rich.console import Console

from benchmarks import chart, runner, tables
from benchmarks.catalog import SUITES, WORKLOADS
from benchmarks.measure import POSTGRES

_FILE = click.Path(dir_okay=False, path_type=Path)
_LATEST = runner.RESULTS / "latest.json"


def _read(path):
    try:
        return json.loads(path.read_bytes())["results"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise click.ClickException(
            f"{path} is not a result file of the benchmark: {error}"
        ) from None


def _chosen(names, console):
    suites = {"all": list(WORKLOADS.values()), **SUITES}
    found = [each for name in names for each in suites.get(name) or [WORKLOADS[name]]]
    if POSTGRES not in os.environ and any(each.postgres for each in found):
        console.print(f"Skipping PostgreSQL. To include it, set {POSTGRES} to a server's URL.")
        return [each for each in found if not each.postgres]
    if not shutil.which("pgbouncer", path=f"{os.environ.get('PATH')}:/usr/sbin"):
        if any(each in SUITES["pooler"] for each in found):
            console.print("Skipping the pooler. To include it, install PgBouncer.")
        return [each for each in found if each not in SUITES["pooler"]]
    return found


def _countable(workloads, console):
    if left_out := [each.name for each in workloads if each.small is None]:
        console.print(f"Skipping what can only be timed: {', '.join(left_out)}.")
    small = [each for each in workloads if each.small is not None]
    return [dataclasses.replace(each, size=each.small, peers={}) for each in small]


@click.command(
    help=f"Run workloads, or the suites {', '.join(SUITES)} or all. The default is core."
)
@click.argument(
    "names", nargs=-1, type=click.Choice(["all", *SUITES, *WORKLOADS]), metavar="[NAMES]"
)
@click.option("--peers", is_flag=True, help="Install the other libraries, and run them too.")
@click.option("--against", metavar="COMMIT", help="Run that commit's regrow too, in turn.")
@click.option("--instructions", is_flag=True, help="Count instructions, at a small size.")
@click.option("--repeat", type=click.IntRange(1), help="Runs to take the median of: 3, or 1 count.")
@click.option("--size", type=click.IntRange(1), help="Run regrow at this size.")
@click.option("--scale", is_flag=True, help="Run each at ten times its size too.")
@click.option("--json", "output", type=_FILE, default=_LATEST, help="Where to write the results.")
@click.option("--chart", "picture", type=_FILE, help="Draw the results as SVG.")
@click.option("--compare", nargs=2, type=_FILE, help="Compare two result files, and run nothing.")
def main(names, peers, against, instructions, repeat, size, scale, output, picture, compare):
    console, errors = Console(width=None if sys.stdout.isatty() else 160), Console(stderr=True)
    if compare:
        console.print(tables.comparison_table(*map(_read, compare)))
        return
    if instructions and (peers or scale or picture):
        raise click.UsageError("--instructions does not go with --peers, --scale or --chart.")
    python = runner.peers_python(errors) if peers else sys.executable
    about = runner.describe(python)
    present = {"baseline", *about["versions"]} if peers else {"baseline"}
    if peers and (missing := {"casty", "erlang"} - present):
        errors.print(f"Not here: {', '.join(sorted(missing))}. casty needs Python 3.12 or later.")
    if against:
        present.add(runner.other_commit(against))
    workloads = _chosen(names or ["core"], errors)
    if instructions:
        workloads = _countable(workloads, errors)
    if size:
        workloads = [dataclasses.replace(each, size=size) for each in workloads]
    repeat = repeat or (1 if instructions else 3)
    results, failed = runner.run(python, workloads, present, repeat, scale, errors, instructions)
    console.print((tables.instructions_table if instructions else tables.results_table)(results))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps({**about, "results": results}, indent=1))
    console.print(f"Python {about['versions']['python']}, {about['machine']}. Saved in {output}")
    if picture:
        picture.write_text(chart.draw(results))
    if failed:
        raise click.ClickException(f"Failed: {', '.join(' on '.join(each) for each in failed)}.")


main()
