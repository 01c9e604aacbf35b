"""Runs one workload in a process of its own: `python -m benchmarks.worker MODULE FUNCTION SIZE`."""

import importlib
import inspect
import json
import sys

import uvloop

from benchmarks import callgrind
from benchmarks.measure import Stopwatch, peak_resident, resident

if __name__ == "__main__":
    module, name, size = sys.argv[1:]
    workload = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    Stopwatch.counter = callgrind.counter()
    before = resident()
    result = workload(int(size))
    if inspect.iscoroutine(result):
        result = uvloop.run(result)
    print(json.dumps({**result, "peak_mb": (peak_resident() - before) / 1e6}), flush=True)
