"""Runs many random histories, each with a seed of its own: `make soak ARGS="--histories 50000"`."""

import argparse
import multiprocessing
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from regrow.testing import simulate
from tests.simulation.breakers import breakers
from tests.simulation.crowds import crowds
from tests.simulation.entities import entities
from tests.simulation.graphs import graphs
from tests.simulation.limits import limits
from tests.simulation.machines import machines
from tests.simulation.outboxes import outboxes
from tests.simulation.pipelines import pipelines
from tests.simulation.questions import questions
from tests.simulation.runs import runs
from tests.simulation.schedules import schedules
from tests.simulation.sourcing import sourcing
from tests.simulation.steering import steering
from tests.simulation.streams import streams
from tests.simulation.topics import topics
from tests.simulation.trees import trees

SCENARIOS = {
    each.__name__: each
    for each in (
        *(trees, crowds, entities, topics, runs, streams, steering, limits, questions),
        *(machines, sourcing, pipelines, breakers, graphs, schedules, outboxes),
    )
}
SHOWN_IN_FULL = 20


def play(name, seed):
    """The CPU time of one history, and if it failed, the reason and the traceback."""
    began, failure = time.process_time(), None
    try:
        simulate(SCENARIOS[name], seed=seed, faults="all")
    except (Exception, pytest.fail.Exception) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        failure = reason, "".join(traceback.format_exception(error))
    return time.process_time() - began, failure


@contextmanager
def mapping(jobs):
    """A `map` that uses so many processes. If one of them dies, it raises."""
    if jobs == 1:
        yield map
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        yield partial(pool.map, chunksize=10)
    finally:
        pool.shutdown(cancel_futures=True)


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return number


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.simulation.soak", description=__doc__)
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--histories", type=positive, default=50_000, help="how many in all")
    amount.add_argument("--seeds", type=positive, help="how many histories of each scenario")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin at")
    parser.add_argument("--only", choices=SCENARIOS, action="append", help="a scenario to run")
    parser.add_argument("--jobs", type=positive, default=1, help="how many processes to use")
    options = parser.parse_args(arguments)
    chosen = list(dict.fromkeys(options.only or SCENARIOS))
    total = options.seeds * len(chosen) if options.seeds else options.histories
    seeds = range(options.first, options.first + total)
    names = [chosen[seed % len(chosen)] for seed in seeds]
    spent, failed = Counter(), Counter()
    with mapping(options.jobs) as map_:
        histories = zip(names, seeds, map_(play, names, seeds), strict=True)
        for done, (name, seed, (seconds, failure)) in enumerate(histories, 1):
            spent[name] += seconds
            if failure:
                failed[name] += 1
                reason, in_full = failure
                if failed.total() <= SHOWN_IN_FULL:
                    print(in_full, end="")
                print(f"FAILED --only {name} --first {seed} --seeds 1  {reason}", flush=True)
            if done % 1_000 == 0 and done < total:
                print(summary(done, failed.total(), spent.total()), flush=True)
    for name, count in Counter(names).items():
        print(f"  {name}: {summary(count, failed[name], spent[name])}")
    print(f"Seeds {seeds[0]} to {seeds[-1]}: {summary(total, failed.total(), spent.total())}")
    return 1 if failed else 0


def summary(histories, failures, seconds):
    return f"{histories} histories, {failures} failed, {seconds:.0f} CPU s"


if __name__ == "__main__":
    sys.exit(main())
