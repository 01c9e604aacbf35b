"""Runs the random scenarios for many seeds: `make soak ARGS="--seeds 50000"`."""

import argparse
import sys
import time
import traceback

from regrow.testing import simulate
from tests.simulation.crowds import crowds
from tests.simulation.entities import entities
from tests.simulation.limits import limits
from tests.simulation.questions import questions
from tests.simulation.runs import runs
from tests.simulation.steering import steering
from tests.simulation.streams import streams
from tests.simulation.topics import topics
from tests.simulation.trees import trees

SCENARIOS = {
    each.__name__: each
    for each in (trees, crowds, entities, topics, runs, streams, steering, limits, questions)
}
SHOWN_IN_FULL = 20


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.simulation.soak", description=__doc__)
    parser.add_argument("--seeds", type=int, default=5_000, help="how many for each scenario")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin at")
    parser.add_argument("--only", choices=SCENARIOS, action="append", help="a scenario to run")
    options = parser.parse_args(arguments)
    names, began = options.only or list(SCENARIOS), time.process_time()
    failures = 0
    for done, seed in enumerate(range(options.first, options.first + options.seeds), 1):
        for name in names:
            try:
                simulate(SCENARIOS[name], seed=seed, faults="all")
            except Exception as error:
                failures += 1
                if failures <= SHOWN_IN_FULL:
                    traceback.print_exception(error, file=sys.stdout)
                reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
                print(f"FAILED --only {name} --first {seed} --seeds 1  {reason}", flush=True)
        if done % 500 == 0 or done == options.seeds:
            spent = time.process_time() - began
            print(
                f"{done * len(names)} histories, {failures} failed, {spent:.0f} CPU s", flush=True
            )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
