"""A latency histogram that is filled in bulk."""

from bisect import bisect_left, bisect_right

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        """Of the values up to each bound and over the one before. The last is of those over them all."""
        self.sum = 0.0

    def add(self, values: list[float]) -> float:
        """Returns their mean."""
        total, ordered, counted = sum(values), sorted(values), 0
        while counted < len(ordered):
            bucket = bisect_left(BOUNDS, ordered[counted])
            upto = bisect_right(ordered, BOUNDS[bucket]) if bucket < len(BOUNDS) else len(ordered)
            self.counts[bucket] += upto - counted
            counted = upto
        self.sum += total
        return total / len(values)
