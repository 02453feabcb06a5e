"""Means and variances that stay right when the samples lie far from zero.

A float32 sum of many copies of 2023.3 rounds at every step, and always the same way. Measured from one of themselves,
such samples are small numbers, and equal ones are exactly zero.
"""

import math

import numpy as np

from wholestep._array import dtypes
from wholestep._array.elementwise import is_finite, select
from wholestep._array.manipulation import sliced
from wholestep._base.observing import unobserved
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import DType, StopGradient, Value
from wholestep._graph.partials import squaring_scale

# The mean is measured from the first sample if it lies within this share of it. Otherwise that sample may be an
# outlier, and measuring from zero loses less.
_NEAR = 1 / 16


@unobserved
def mean(x: Value, axes: list[int]) -> Value:
    """The mean of floats along ascending axes. Its two sums share one pass, and only the plain one has a slope."""
    plain = _average(x, axes)
    if x.size == 0 or not axes:
        return plain
    fixed, rough = StopGradient()(x), StopGradient()(plain)
    first = _first(fixed, axes)
    offset = _average(apply("sub", fixed, build.broadcast(first, x.shape)), axes)
    origin = build.reshape(first, plain.shape)
    is_near = apply(
        "and", apply("lt", apply("abs", offset), apply("mul", apply("abs", origin), _NEAR)), is_finite(rough)
    )
    # Two floats that are close have an exact difference, so adding the correction gives the better mean to the bit.
    return apply("add", plain, select(is_near, apply("sub", apply("add", origin, offset), rough), -0.0))


@unobserved
def variance(x: Value, axes: list[int], correction: float) -> Value:
    """The sum of squared deviations over `n - correction`, in the floating dtype that x computes in."""
    return _variance(_from_first(x, axes), axes, correction)


def deviation(x: Value, axes: list[int], correction: float) -> Value:
    """The square root of `variance`, also where that would overflow or underflow. Where it is 0, so is its slope."""
    x = build.cast(x, dtypes.working(x.dtype)) if dtypes.kind(x.dtype) == "f" else _from_first(x, axes)
    scale = squaring_scale(build.reduce("max", apply("abs", x), axes))
    square = variance(apply("mul", x, _spread(scale, x, axes)), axes, correction)
    is_flat = apply("eq", square, 0)
    return select(is_flat, 0, apply("div", apply("sqrt", select(is_flat, 1, square)), scale))


def _average(x: Value, axes: list[int], correction: float = 0) -> Value:
    count = math.prod(x.shape[axis] for axis in axes) - correction
    return apply("div", build.reduce("add", x, axes), count if count > 0 else math.nan)


def _variance(x: Value, axes: list[int], correction: float) -> Value:
    centred = apply("sub", x, _spread(_average(x, axes), x, axes))
    return _average(apply("mul", centred, centred), axes, correction)


def _spread(statistic: Value, x: Value, axes: list[int]) -> Value:
    return build.spread(statistic, x.shape, [axis for axis in range(x.ndim) if axis not in axes])


def _first(x: Value, axes: list[int]) -> Value:
    for axis in axes:
        x = sliced(x, axis, 0, 1)
    return x


def _from_first(x: Value, axes: list[int]) -> Value:
    """Each sample less the first, as a float."""
    working = dtypes.working(dtypes.floating(x.dtype))
    if x.size == 0:
        return build.cast(x, working)
    if x.dtype.kind in "iu" and x.dtype.itemsize >= 4:  # float32 would round their differences away
        return _difference(x, build.broadcast(_first(x, axes), x.shape), working)
    x = build.cast(x, working)
    return apply("sub", x, build.broadcast(_first(StopGradient()(x), axes), x.shape))


def _difference(a: Value, b: Value, dtype: DType) -> Value:
    """a - b for integers, as a float. Its size always fits the unsigned dtype of their width."""
    size = build.cast(apply("sub", apply("max", a, b), apply("min", a, b)), np.dtype(f"u{a.dtype.itemsize}"))
    size = build.cast(size, dtype)
    return select(apply("lt", a, b), apply("neg", size), size)
