import os
import subprocess
import sys

import pytest

COLLECTING = """
import asyncio, gc, logging, sys, weakref
from regrow import Actor, Budget, BudgetExceeded, Runtime

class Cycle:
    def __init__(self):
        self.me = self

def litter(gone=None):
    watched.discard(gone)
    for _ in 1, 2:
        pass
    watched.add(weakref.ref(cycle := Cycle(), litter))

def work():
    pass

class Spinner(Actor):
    async def spin(self):
        while True:
            work()

async def main():
    async with Runtime() as runtime:
        for number in range(20):
            gc.set_threshold(1 + number % 4)
            litter()
            spinner = await runtime.spawn(Spinner, budget=BUDGET)
            try:
                await spinner.ask(Spinner.spin)
            except BudgetExceeded:
                print("stopped")

watched = set()
logging.disable()
sys.unraisablehook = lambda _: None
asyncio.run(main())
"""


@pytest.mark.parametrize("budget", ["Budget(block=0.01)", "Budget(fuel=100)"])
def test_the_process_survives_finalizers_that_run_while_a_budget_runs_out(budget):
    ended = subprocess.run(
        [sys.executable, "-c", COLLECTING.replace("BUDGET", budget)],
        env=os.environ | {"PYTHONMALLOC": "debug"},  # so that a use after free cannot pass
        stdout=subprocess.PIPE,
        text=True,
        timeout=100,
    )
    assert (ended.returncode, ended.stdout.count("stopped")) == (0, 20)
