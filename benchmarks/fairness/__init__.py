"""How quiet tenants fare behind floods, on real brokers: `python -m benchmarks.fairness`."""
