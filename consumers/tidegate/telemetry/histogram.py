"""A latency histogram that is filled in bulk."""

from bisect import bisect_right

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Histogram:
    def __init__(self) -> None:
        self.at_most = [0] * len(BOUNDS)
        """How many values were no greater than each bound."""
        self.count = 0
        self.sum = 0.0

    def add(self, values: list[float]) -> float:
        """Returns their mean."""
        total = sum(values)
        slow = sorted(value for value in values if value > BOUNDS[0]) if max(values) > BOUNDS[0] else []
        for index, bound in enumerate(BOUNDS):
            self.at_most[index] += len(values) - len(slow) + bisect_right(slow, bound)
        self.count += len(values)
        self.sum += total
        return total / len(values)
