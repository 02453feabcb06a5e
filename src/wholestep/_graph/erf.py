"""The error function on NumPy, which lacks it: a Taylor series about the nearest of a table of points."""

import functools
import math

import numpy as np

from wholestep._graph.core import Host

_POINTS_PER_UNIT = 512
_LIMIT = 6.0  # beyond which erf rounds to 1
# No argument is more than 2**-10 from a point, so each term adds ten bits or more.
_TERMS_FOR_FLOAT32, _TERMS_FOR_FLOAT64 = 4, 7
# The temporary arrays for this many elements stay in cache.
_ELEMENTS_PER_BLOCK = 8192


@functools.cache
def _coefficients() -> Host:
    """Row n holds the n-th Taylor coefficient at each point."""
    points = np.arange(int(_LIMIT * _POINTS_PER_UNIT) + 1) / _POINTS_PER_UNIT
    rows = [np.array([math.erf(x) for x in points.tolist()]), 2 / math.sqrt(math.pi) * np.exp(-points * points)]
    # This recurrence comes from the equation y'' = -2 x y'.
    for n in range(_TERMS_FOR_FLOAT64 - 2):
        rows.append(-2 * ((n + 1) * points * rows[n + 1] + n * rows[n]) / ((n + 1) * (n + 2)))
    return np.stack(rows)


def erf(x: Host) -> Host:
    """Computed in float64, where it is within about one unit in the last place, and rounded to the dtype of x."""
    *lower, highest = _coefficients()[: _TERMS_FOR_FLOAT64 if x.dtype.itemsize == 8 else _TERMS_FOR_FLOAT32]
    flat, result = x.reshape(-1), np.empty(x.size, x.dtype)
    for start in range(0, x.size, _ELEMENTS_PER_BLOCK):
        block = flat[start : start + _ELEMENTS_PER_BLOCK].astype(np.float64)
        size = np.minimum(np.abs(block), _LIMIT)
        nearest = np.rint(size * _POINTS_PER_UNIT)
        # NaN has no place in the table, but it stays in the offset.
        with np.errstate(invalid="ignore"):
            offset, places = size - nearest / _POINTS_PER_UNIT, nearest.astype(np.intp)
        total = highest.take(places, mode="clip")
        for row in reversed(lower):
            total *= offset
            total += row.take(places, mode="clip")
        result[start : start + _ELEMENTS_PER_BLOCK] = np.copysign(total, block)
    return result.reshape(x.shape)
