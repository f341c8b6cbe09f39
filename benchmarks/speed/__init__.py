"""Tidegate's speed beside the bare clients and its peers. Run `python -m benchmarks.speed --help`."""
