"""The distributions of floats that are a formula of one uniform draw."""

import math
from typing import Any

from wholestep._array import dtypes
from wholestep._array.arguments import ShapeLike, as_shape
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import clip, minimum, where
from wholestep._array.conversion import is_number, operand
from wholestep._array.creation import asarray
from wholestep._array.dtypes import DTypeLike
from wholestep._array.sampling import blockwise, normal_probability, normal_quantile
from wholestep._array.transcendental import log
from wholestep._base.errors import ArgumentError
from wholestep._graph.core import DType
from wholestep.random._keys import (
    draw,
    float_dtype,
    fraction,
    result_shape,
    unit_floats,
)


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: DTypeLike = dtypes.float32,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Floats spread evenly over [minval, maxval). The limits broadcast to `shape`."""
    name = "random.uniform"
    wanted = float_dtype(name, dtype)
    low, high = operand(name, minval), operand(name, maxval)
    unit = unit_floats(name, key, result_shape(name, shape, low, high), wanted)
    if is_number(low) and is_number(high):
        if not low <= high or not math.isfinite(high - low):
            raise ArgumentError(f"{name} needs finite limits with minval <= maxval, got {low} and {high}.")
        if (low, high) == (0, 1):
            return unit.astype(wanted, copy=False)
    low, high = asarray(low, dtype=wanted), asarray(high, dtype=wanted)
    span = high.astype(unit.dtype) - low
    # The minimum keeps a device from fusing the product with the sum, which would round once and give other bits.
    result = (minimum(unit * span, span) + low).astype(wanted, copy=False)
    return where(result >= high, low, result)  # rounding can reach the open end


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = dtypes.float32) -> Array:
    """Floats from the normal distribution with mean 0 and variance 1."""
    wanted = float_dtype("random.normal", dtype)
    working = dtypes.working(wanted)

    def formula(word: Any) -> Any:
        return normal_quantile(fraction(word, working, centred=True), far=working == dtypes.float64)

    return draw("random.normal", key, shape, working.itemsize, formula).astype(wanted, copy=False)


def truncated_normal(
    key: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.float32,
) -> Array:
    """Floats from the standard normal distribution, given that they lie in [lower, upper]."""
    name = "random.truncated_normal"
    wanted = float_dtype(name, dtype)
    working = dtypes.working(wanted)
    limits = operand(name, lower), operand(name, upper)
    if is_number(limits[0]) and is_number(limits[1]) and not limits[0] < limits[1]:
        raise ArgumentError(f"{name} needs lower < upper, got {lower} and {upper}.")
    sizes = result_shape(name, shape, *limits)
    low, high = (asarray(limit, dtype=working) for limit in limits)
    # Probabilities are accurate near 0 and not near 1, so an interval on the right is drawn as its mirror image.
    mirrored = low > -high
    start, end = normal_probability(where(mirrored, -high, low)), normal_probability(where(mirrored, -low, high))
    p = start + unit_floats(name, key, sizes, working, centred=True) * (end - start)
    p = clip(p, dtypes.finfo(working).smallest_normal, 1 - dtypes.finfo(working).eps / 2)
    drawn = blockwise(normal_quantile, p)
    return clip(where(mirrored, -drawn, drawn), low, high).astype(wanted, copy=False)


def gumbel(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = dtypes.float32) -> Array:
    """Floats from the standard Gumbel distribution. They are always finite.

    >>> ws.random.gumbel(ws.random.key(0), (2, 3)).shape
    (2, 3)
    """
    wanted = float_dtype("random.gumbel", dtype)
    return gumbel_noise("random.gumbel", key, shape, dtypes.working(wanted)).astype(wanted, copy=False)


def gumbel_noise(operation: str, key: ArrayLike, shape: ShapeLike, dtype: DType) -> Array:
    return -log(-log(unit_floats(operation, key, as_shape(operation, shape), dtype, centred=True)))
