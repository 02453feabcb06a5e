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


def _mean(x: ws.Array, axes: _Axes) -> ws.Array:
    """The terms are scaled before they are added, so that their total cannot overflow."""
    return (x * (1 / max(math.prod(x.shape[axis] for axis in axes), 1))).sum(axis=axes, keepdims=True)


def _inverse_rms(x: ws.Array, size: ws.Array, axes: _Axes, eps: Any) -> tuple[ws.Array, ws.Array]:
    """`1 / sqrt(mean(x**2) + eps)`, and that mean. `size` need only be within some powers of ten of the values'."""
    least = float(ws.finfo(x.dtype).smallest_normal)
    scale = ws.stop_gradient(1 / ws.clip(size + eps**0.5, least, 1 / least))
    square = ws.square(x * scale).sum(axis=axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)
    return scale / ws.sqrt(square + eps * scale * scale), square / scale / scale


def _centred(x: ws.Array, axes: _Axes) -> _Triple:
    """Half of `x - mean`, which cannot overflow; the mean; and the rough size of the first.

    The first value is subtracted before anything is summed. So equal values give exactly 0, and the error of the sum
    is in proportion to the spread of the values, however large their mean is.
    """
    first = 0.5 * x[tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))]
    shifted = 0.5 * x - first
    offset = _mean(shifted, axes)
    return shifted - offset, 2 * (first + offset), _mean(ws.abs(shifted), axes)


@functools.partial(ws.custom_jvp, nondiff_argnums=(1, 2))
def standardize(x: ws.Array, axes: _Axes, eps: Any) -> _Triple:
    """The values at a mean of 0 and a variance of 1, and the mean and variance that they had."""
    halves, mean, size = _centred(x, axes)
    inverse, square = _inverse_rms(halves, size, axes, eps / 4)
    return halves * inverse, mean, 4 * square


@standardize.defjvp
def _standardize_jvp(axes: _Axes, eps: Any, primals: _Operand, tangents: _Operand) -> tuple[_Triple, _Triple]:
    (x,), (t,), over = primals, tangents, functools.partial(ws.mean, axis=axes, keepdims=True)
    halves, mean, size = _centred(x, axes)
    inverse, square = _inverse_rms(halves, size, axes, eps / 4)
    y, scaled = halves * inverse, t * (inverse / 2)
    # In this order it transposes to (g - mean(g) - y * mean(g * y)) * scale, whose two means share one pass.
    return (y, mean, 4 * square), (scaled - over(scaled) - y * over(y * scaled), over(t), 4 * over(halves * t))


@functools.partial(ws.custom_jvp, nondiff_argnums=(1, 2))
def unit_rms(x: ws.Array, axes: _Axes, eps: Any) -> ws.Array:
    """`x / sqrt(mean(x**2) + eps)`."""
    return x * _inverse_rms(x, _mean(ws.abs(x), axes), axes, eps)[0]


@unit_rms.defjvp
def _unit_rms_jvp(axes: _Axes, eps: Any, primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    (x,), (t,) = primals, tangents
    inverse, _ = _inverse_rms(x, _mean(ws.abs(x), axes), axes, eps)
    y, scaled = x * inverse, t * inverse
    return y, scaled - y * (y * scaled).mean(axis=axes, keepdims=True)
