"""The arithmetic of the norms, arranged so that it neither cancels, overflows nor underflows.

Each norm takes two passes. The first finds the values' typical size, and their mean if that is needed. The second
sums their squares in units of that size. Everything here takes float32 or float64, and keeps the reduced axes.
"""

import functools
import math
from typing import Any, TypeAlias

import wholestep as ws

_Axes: TypeAlias = tuple[int, ...]
_Operand: TypeAlias = tuple[ws.Array]
_Triple: TypeAlias = tuple[ws.Array, ws.Array, ws.Array]

# Values are multiplied by this first. It is exact, and it keeps their differences from overflowing and the reciprocal
# of their size from being subnormal, which compiled code would flush to 0.
_SHRINK = 2.0**-4


def _mean(x: ws.Array, axes: _Axes) -> ws.Array:
    return x.sum(axis=axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _wide_mean(x: ws.Array, axes: _Axes) -> ws.Array:
    """The terms are scaled before they are added, so that their total cannot overflow."""
    return (x * (1 / max(math.prod(x.shape[axis] for axis in axes), 1))).sum(axis=axes, keepdims=True)


def _inverse_rms(x: ws.Array, size: ws.Array, axes: _Axes, eps: Any) -> tuple[ws.Array, ws.Array]:
    """`1 / sqrt(mean(x**2) + eps)`, and that mean. `size` need only be within some powers of ten of the values'."""
    scale = ws.stop_gradient(1 / (size + (eps**0.5 + float(ws.finfo(x.dtype).smallest_normal))))
    square = _mean(ws.square(x * scale), axes)
    return scale / ws.sqrt(square + eps * scale * scale), square / scale / scale


def _centred(x: ws.Array, axes: _Axes) -> _Triple:
    """`x - mean` times `_SHRINK`, the mean, and the rough size of the first.

    The first value is subtracted before anything is summed. So equal values give exactly 0, and the error of the sum
    is in proportion to the spread of the values, however large their mean is.
    """
    first = _SHRINK * x[tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))]
    shifted = _SHRINK * x - first
    offset = _wide_mean(shifted, axes)
    return shifted - offset, (first + offset) / _SHRINK, _wide_mean(ws.abs(shifted), axes)


@functools.partial(ws.custom_jvp, nondiff_argnums=(1, 2))
def standardize(x: ws.Array, axes: _Axes, eps: Any) -> _Triple:
    """The values at a mean of 0 and a variance of 1, and the mean and variance that they had."""
    centred, mean, size = _centred(x, axes)
    inverse, square = _inverse_rms(centred, size, axes, eps * _SHRINK**2)
    return centred * inverse, mean, square / _SHRINK**2


@standardize.defjvp
def _standardize_jvp(axes: _Axes, eps: Any, primals: _Operand, tangents: _Operand) -> tuple[_Triple, _Triple]:
    (x,), (t,), over = primals, tangents, functools.partial(_mean, axes=axes)
    centred, mean, size = _centred(x, axes)
    inverse, square = _inverse_rms(centred, size, axes, eps * _SHRINK**2)
    y, scaled = centred * inverse, t * (inverse * _SHRINK)
    # In this order it transposes to (g - mean(g) - y * mean(g * y)) * scale, whose two means share one pass.
    return (y, mean, square / _SHRINK**2), (
        scaled - over(scaled) - y * over(y * scaled),
        over(t),
        2 / _SHRINK * over(centred * t),
    )


def _unit_rms(x: ws.Array, axes: _Axes, eps: Any) -> tuple[ws.Array, ws.Array]:
    """The values over their root mean square, and the reciprocal of that."""
    shrunk = _SHRINK * x
    inverse, _ = _inverse_rms(shrunk, _wide_mean(ws.abs(shrunk), axes), axes, eps * _SHRINK**2)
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
