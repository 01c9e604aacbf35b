"""regrow's benchmarks. `python -m benchmarks --help` lists what can be run."""
