"""edet and its peers, timed side by side. `scripts/benchmark.py` runs this; docs/performance.md explains it."""
