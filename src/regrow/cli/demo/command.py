"""Runs the shop in a child process, kills that three times, and audits what is left."""

import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from regrow.cli.demo import shop
from regrow.cli.demo.audit import audit

KILLS = 3


def _run_shop(folder: Path, orders: int, console: Console) -> None:
    ended: set[bytes] = set()
    command = [sys.executable, "-m", shop.__name__, str(folder), str(orders)]
    columns = "orders", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console) as progress:
        bar = progress.add_task("", total=orders)
        for life in range(1, KILLS + 2):
            kill_at = orders * life // (KILLS + 1) if life <= KILLS else orders + 1
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                assert child.stdout is not None
                try:
                    for line in child.stdout:
                        ended.add(line)
                        progress.update(bar, completed=len(ended))
                        if len(ended) >= kill_at:
                            console.print(
                                f"[red]kill -9[/] {child.pid} after {len(ended):,} orders"
                            )
                            break
                    else:
                        if child.wait():
                            raise click.ClickException(f"The shop exited with {child.returncode}.")
                finally:
                    child.kill()


def report(folder: Path, orders: int, console: Console) -> None:
    """Print the audit, and fail if it does."""
    result = asyncio.run(audit(folder, orders))
    console.print(f"\n{result.story}\n\nThe store, against the bank's own ledger:")
    for finding in result.findings:
        console.print(f"  {'[red]FAILED' if finding.problems else '[green]ok'}[/] {finding.claim}")
        for problem in finding.problems[:5]:
            console.print(f"      {problem}", markup=False)
    if any(finding.problems for finding in result.findings):
        raise click.ClickException("The audit failed.")


@click.command()
@click.option("--orders", default=1_000, type=click.IntRange(1, 1_000_000), show_default=True)
def demo(orders: int) -> None:
    """Take orders through a shop that is killed three times, then audit it."""
    console, began = Console(highlight=False), time.monotonic()
    console.print(f"Taking {orders:,} orders through reserve, charge, pack and ship.")
    with tempfile.TemporaryDirectory(prefix="regrow-demo-") as folder:
        _run_shop(Path(folder), orders, console)
        report(Path(folder), orders, console)
    console.print(f"\nThe audit passed, in {time.monotonic() - began:.1f} s.")
