"""Tukey's running medians, 3RS3R twiced, which take the jitter out of a drawn decision curve."""

import numpy as np

from ohdsi_lite.core import Floats


def smooth(values: Floats) -> Floats:
    if values.size < 4:
        return values
    first = _once(values)
    return first + _once(values - first)


def _once(values: Floats) -> Floats:
    settled = _medians_of_three(values)
    return _medians_of_three(_split(settled))


def _medians_of_three(values: Floats) -> Floats:
    """Repeated until nothing moves. An end may not stray beyond the line through its neighbours."""
    y = values.copy()
    while not np.array_equal(inner := np.median([y[:-2], y[1:-1], y[2:]], axis=0), y[1:-1]):
        y[1:-1] = inner
    y[0], y[-1] = _end(*y[:3]), _end(*y[:-4:-1])
    return y


def _split(values: Floats) -> Floats:
    """Each half of a two-point peak or trough is treated as the end of its side."""
    y = values.copy()
    for i in range(2, values.size - 3):
        left, right = values[i] - values[i - 1], values[i + 1] - values[i + 2]
        if values[i] == values[i + 1] and left * right > 0:
            y[i], y[i + 1] = _end(*values[i - 2 : i + 1][::-1]), _end(*values[i + 1 : i + 4])
    return y


def _end(end: float, next_in: float, further_in: float) -> float:
    return sorted([end, next_in, 3 * next_in - 2 * further_in])[1]
