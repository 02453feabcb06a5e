"""Reading between sorted samples: medians, quantiles and piecewise linear interpolation."""

import math
from typing import Any

import numpy as np

from wholestep._array import dtypes
from wholestep._array.arguments import Axes, as_axes
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import clip, isfinite, isnan, where
from wholestep._array.conversion import common_dtype, convert, exact, is_number, operand, value_of
from wholestep._array.creation import asarray, full
from wholestep._array.manipulation import concat, moveaxis
from wholestep._array.sorting import argsort, searchsorted, sort
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import as_bool

_METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


def median(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The middle element along some axes, or the mean of the two in the middle. With a NaN or no elements, it is NaN.

    >>> ws.median(ws.asarray([4, 1, 3, 2])).item()
    2.5
    """
    return _quantile("median", x, 0.5, axis, "linear", keepdims)


def quantile(
    x: ArrayLike, q: ArrayLike, /, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """The value below which the share `q` of the elements lies, along some axes. The axes of `q` come first.

    Between two elements, `method` is "linear", "lower", "higher", "midpoint" or "nearest", as in NumPy. With a NaN or
    no elements the result is NaN. A `q` outside [0, 1] raises `ArgumentError`, or gives NaN if it is an Array.

    >>> ws.quantile(ws.arange(5.0), [0.25, 0.625]).tolist()
    [1.0, 2.5]
    """
    return _quantile("quantile", x, q, axis, method, keepdims)


def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    /,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: ArrayLike | None = None,
) -> Array:
    """At each x, the value of the straight lines that join the points `(xp, fp)`. The vector `xp` must ascend.

    Beyond its ends the values are `left` and `right`, which default to the first and last of `fp`. With a `period`, x
    and `xp` are angles, `xp` may be in any order, and there are no ends. Raises `ShapeError` unless `xp` and `fp` are
    vectors of one length, which is not 0.

    >>> ws.interp([-1.0, 0.5, 3.0], [0.0, 1.0, 2.0], [10.0, 20.0, 0.0]).tolist()
    [10.0, 15.0, 0.0]
    """
    operands = [operand("interp", part) for part in (x, xp, fp)]
    dtype = dtypes.floating(common_dtype("interp", operands))
    at, knots, heights = (Array(value_of("interp", part, dtypes.working(dtype))) for part in operands)
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise ShapeError(
            f"interp needs xp and fp as vectors of one length, with at least one point, got the shapes {knots.shape} "
            f"and {heights.shape}. Use vmap for several curves."
        )
    if period is not None:
        if is_number(period) and period == 0:
            raise ArgumentError("interp needs a period other than 0. Leave it out for a curve that does not repeat.")
        length = abs(asarray(period, dtype=at.dtype))
        at, knots = at % length, knots % length
        order = argsort(knots)
        knots, heights = knots[order], heights[order]
        knots = concat([knots[-1:] - length, knots, knots[:1] + length])
        heights = concat([heights[-1:], heights, heights[:1]])
    after = clip(searchsorted(knots, at, side="right"), min(1, len(knots) - 1), len(knots) - 1)
    before = clip(after - 1, 0, None)
    start, width = knots[before], knots[after] - knots[before]
    y = _between(heights[before], heights[after], where(width == 0, 1, (at - start) / width))
    if period is None:
        y = where(at < knots[0], heights[0] if left is None else left, y)
        y = where(at > knots[-1], heights[-1] if right is None else right, y)
    return where(isnan(at), math.nan, y).astype(dtype, copy=False)


def _quantile(operation: str, x: ArrayLike, q: Any, axis: Axes, method: str, keepdims: bool) -> Array:
    if method not in _METHODS:
        raise ArgumentError(f"{operation} needs one of the methods {', '.join(map(repr, _METHODS))}, got {method!r}.")
    array, shares = convert(operation, x), _shares(operation, q)
    axes, dtype = as_axes(operation, axis, array.shape), dtypes.floating(array.dtype)
    keepdims = as_bool(operation, "keepdims", keepdims)
    kept = [1 if i in axes else size for i, size in enumerate(array.shape) if keepdims or i not in axes]
    count = math.prod(array.shape[i] for i in axes)
    if not array.size:
        return full((*np.shape(shares), *kept), math.nan, dtype=dtype)
    rows = moveaxis(array, axes, range(len(axes))).reshape(count, -1).astype(dtypes.working(dtype), copy=False)
    rows = sort(rows, axis=0)

    # These are operators, so that numbers from Python and NumPy keep their full precision.
    position = shares * (count - 1)
    lower = position // 1
    fraction = position - lower
    is_nearer = (fraction > 0.5) | ((fraction == 0.5) & (lower % 2 == 1))
    weight = {"lower": fraction * 0, "higher": fraction > 0, "midpoint": (fraction > 0) * 0.5, "nearest": is_nearer}
    index = asarray(lower, dtype=dtypes.position_dtype(count))
    below, above = (rows[clip(place, 0, count - 1)] for place in (index, index + 1))
    y = _between(below, above, asarray(weight.get(method, fraction), dtype=rows.dtype)[..., None])
    is_sound = asarray((shares >= 0) & (shares <= 1))[..., None] & ~isnan(rows[-1])
    return where(is_sound, y, math.nan).astype(dtype, copy=False).reshape((*np.shape(shares), *kept))


def _shares(operation: str, q: Any) -> Any:
    """`q` as a floating Array, or as a Python float or float64 NumPy array that lies from 0 to 1."""
    array = convert(operation, q)
    if isinstance(q, Array) or (isinstance(q, list | tuple) and any(isinstance(one, Array) for one in q)):
        return array * 1.0 if exact(array) is not array else array.astype(dtypes.working(dtypes.floating(array.dtype)))
    shares = q * 1.0 if is_number(q) else np.asarray(q, np.float64)
    if not np.all((shares >= 0) & (shares <= 1)):
        raise ArgumentError(f"{operation} needs q from 0 to 1, got {q}. Divide a percentage by 100.")
    return shares


def _between(a: Array, b: Array, share: Array) -> Array:
    """The point that lies a share of the way from a to b. It is exact at both ends, and if a equals b."""
    gap = b - a
    inside = where(share < 0.5, a + gap * share, b - gap * (1 - share))
    # The gap is not finite if it overflows, or if an end is infinite.
    return where(isfinite(gap), inside, where(share == 0, a, where(share == 1, b, a * (1 - share) + b * share)))
