from tidegate.telemetry.histogram import BOUNDS, Histogram


def test_a_value_on_a_bound_counts_up_to_it():
    histogram = Histogram()
    histogram.add([1000, 0.0025, 0, 0.0011, 0.001, 300, 0.0025])
    assert histogram.add([0.003, 0.005]) == 0.004
    assert histogram.counts == [2, 3, 2, *[0] * (len(BOUNDS) - 4), 1, 1]
