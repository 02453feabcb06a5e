"""The arithmetic of the norms, arranged so that it neither cancels, overflows nor underflows.

Squares are summed in units that are chosen for each row, from the rough size of its values. Everything here takes
float32 or float64, and keeps the reduced axes.
"""

import functools
import math
from typing import Any, TypeAlias

import numpy as np

import wholestep as ws
from wholestep._graph.scalar import Bitcast

_Axes: TypeAlias = tuple[int, ...]
_Operand: TypeAlias = tuple[ws.Array]
_Triple: TypeAlias = tuple[ws.Array, ws.Array, ws.Array]

# Values are multiplied by this first. It is exact, and it keeps their differences from overflowing and the reciprocal
# of their size from being subnormal, which compiled code would flush to 0.
_SHRINK = 2.0**-4
# What the rough size is scaled to. Its square is then far above underflow, and values 2**100 times as large still fit.
_SCALED_SIZE = 2.0**-40
# With at least this `eps`, whose root is a floor for the size, two of a row's values tell its size well enough.
_MIN_EPS_FOR_SAMPLING = 1e-16


def _mean(x: ws.Array, axes: _Axes) -> ws.Array:
    return x.sum(axis=axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _wide_mean(x: ws.Array, axes: _Axes) -> ws.Array:
    """The terms are scaled before they are added, so that their total cannot overflow."""
    return (x * (1 / max(math.prod(x.shape[axis] for axis in axes), 1))).sum(axis=axes, keepdims=True)


def _end(x: ws.Array, axes: _Axes, end: slice) -> ws.Array:
    return x[tuple(end if axis in axes else slice(None) for axis in range(x.ndim))]


def _power_of_two(x: ws.Array) -> ws.Array:
    """`x` with only its exponent, and no derivative. Scaling by that rounds nothing."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    exponent = ws.Array(Bitcast(unsigned)(x._value)) & np.array(math.inf, x.dtype).view(unsigned).item()
    return ws.Array(Bitcast(x.dtype)(exponent._value))


def _inverse_rms(x: ws.Array, size: ws.Array, axes: _Axes, eps: Any) -> tuple[ws.Array, ws.Array]:
    """`1 / sqrt(mean(x**2) + eps)`, and that mean, for values that have been shrunk. `size` may be far too low."""
    least, eps = float(ws.finfo(x.dtype).smallest_normal), eps * _SHRINK**2
    scale = _power_of_two(_SCALED_SIZE / (size + (eps**0.5 + least)) + least)
    square = _mean(ws.square(x * scale), axes)
    inverse = scale / ws.sqrt(square + eps * scale * scale)
    return ws.where(square == math.inf, math.nan, inverse), square / scale / scale


def _standardize(x: ws.Array, axes: _Axes, eps: Any) -> tuple[_Triple, ws.Array, ws.Array]:
    """The results of `standardize`, and the two factors of the first.

    The first value is subtracted before anything is summed. So equal values give exactly 0, and the error of the sum
    is in proportion to the spread of the values, however large their mean is.
    """
    shrunk = _SHRINK * x
    first, last = _end(shrunk, axes, slice(1)), _end(shrunk, axes, slice(-1, None))
    shifted = shrunk - first
    offset = _wide_mean(shifted, axes)
    if isinstance(eps, ws.Array) or eps < _MIN_EPS_FOR_SAMPLING:
        size = _wide_mean(ws.abs(shifted), axes)
    else:
        size = ws.abs(offset) + ws.abs(last - first)
    centred = shifted - offset
    inverse, square = _inverse_rms(centred, size, axes, eps)
    return (centred * inverse, (first + offset) / _SHRINK, square / _SHRINK**2), centred, inverse


@functools.partial(ws.custom_jvp, nondiff_argnums=(1, 2))
def standardize(x: ws.Array, axes: _Axes, eps: Any) -> _Triple:
    """The values at a mean of 0 and a variance of 1, and the mean and variance that they had."""
    return _standardize(x, axes, eps)[0]


@standardize.defjvp
def _standardize_jvp(axes: _Axes, eps: Any, primals: _Operand, tangents: _Operand) -> tuple[_Triple, _Triple]:
    (t,), over = tangents, functools.partial(_mean, axes=axes)
    results, centred, inverse = _standardize(primals[0], axes, eps)
    y, scaled = results[0], t * _SHRINK * inverse
    # In this order it transposes to (g - mean(g) - y * mean(g * y)) * scale, whose two means share one pass.
    return results, (scaled - over(scaled) - y * over(y * scaled), over(t), 2 / _SHRINK * over(centred * t))


def _unit_rms(x: ws.Array, axes: _Axes, eps: Any) -> tuple[ws.Array, ws.Array]:
    """The values over their root mean square, and the reciprocal of that."""
    shrunk = _SHRINK * x
    inverse, _ = _inverse_rms(shrunk, _wide_mean(ws.abs(shrunk), axes), axes, eps)
    return shrunk * inverse, inverse * _SHRINK


@functools.partial(ws.custom_jvp, nondiff_argnums=(1, 2))
def unit_rms(x: ws.Array, axes: _Axes, eps: Any) -> ws.Array:
    """`x / sqrt(mean(x**2) + eps)`."""
    return _unit_rms(x, axes, eps)[0]


@unit_rms.defjvp
def _unit_rms_jvp(axes: _Axes, eps: Any, primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    y, inverse = _unit_rms(primals[0], axes, eps)
    scaled = tangents[0] * inverse
    return y, scaled - y * _mean(y * scaled, axes)
