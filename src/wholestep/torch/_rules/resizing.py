"""Resizing images, one axis at a time: each new element is a weighted sum of a few old ones.

Positions are worked out in the tensor's own precision, as PyTorch does, so that they round to the same elements.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._graph.core import Host
from wholestep.torch._rules.operands import is_float, pulled_back, widened
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported

_NAMES = [
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
]
_CUBIC_SLOPE, _ANTIALIASED_CUBIC_SLOPE = -0.75, -0.5  # of the cubic filter, at a distance of one element


def _forward(op: Operation, x: ws.Array, size: Any, *settings: Any) -> Any:
    if not is_float(x) and "nearest" not in op.name:
        raise Unsupported("interpolates integers. Convert them to floats")
    return _resized(op.name, x, op.result.shape, settings)


def _backward(op: Operation, grad: ws.Array, size: Any, input_size: Any, *settings: Any) -> Any:
    zeros = ws.zeros(op.result.shape, dtype=grad.dtype)
    return pulled_back(lambda x: _resized(op.name, x, grad.shape, settings), grad, zeros)


# The "vec" overloads take scale factors in place of a size, and PyTorch turns them into these.
rule(*(f"{name}.default" for name in _NAMES))(widened(_forward))
rule(*(f"{name}_backward" for name in _NAMES))(widened(_backward))


def _resized(name: str, x: ws.Array, shape: tuple[int, ...], settings: Sequence[Any]) -> ws.Array:
    aligns_corners, *factors = (False, *settings) if "nearest" in name else settings
    for axis in reversed(range(2, x.ndim)):
        old, new, factor = x.shape[axis], shape[axis], factors[axis - 2] if axis - 2 < len(factors) else None
        if isinstance(factor, ws.Array):
            raise Unsupported("resizes by a factor that changes between calls")
        if factor and factor != new / old and (new == old or (new == 2 * old and "nearest" in name)):
            # Some of PyTorch's kernels then ignore the factor, and others do not.
            raise Unsupported(f"resizes by {factor} from {old} to {new} elements. Pass recompute_scale_factor=True")
        real: Any = np.float64 if x.dtype == ws.float64 and "nearest" not in name else np.float32
        step = (
            real(old - 1) / real(max(new - 1, 1))
            if aligns_corners
            else real(1 / factor)
            if factor
            else real(old) / real(new)
        )
        places = np.arange(new, dtype=real)
        if "nearest" in name:
            x = _picked(x, axis, np.floor((places + real(0.5 * ("exact" in name))) * step))
        elif "_aa" in name:
            x = _mixed(x, axis, *_antialiased_taps((places + real(0.5)) * step, old, step, "cubic" in name))
        elif new != old or "cubic" in name:
            centres = places * step if aligns_corners else (places + real(0.5)) * step - real(0.5)
            x = _mixed(x, axis, *_taps(centres, "cubic" in name))
    return x


def _taps(centres: Host, is_cubic: bool) -> tuple[Host, Host]:
    """The positions and the weights of the old elements around each centre, as [taps, new]."""
    centres = centres if is_cubic else np.maximum(centres, 0)
    positions = np.floor(centres) + np.array([-1, 0, 1, 2] if is_cubic else [0, 1])[:, None]
    return positions, _filter(np.abs(positions - centres), _CUBIC_SLOPE if is_cubic else None)


def _antialiased_taps(centres: Host, old: int, step: Any, is_cubic: bool) -> tuple[Host, Host]:
    """As `_taps`, with a filter that is stretched to cover every old element. These centres count from the edge."""
    stretch = max(step, 1)
    reach = stretch * (2 if is_cubic else 1)
    positions = np.maximum(np.trunc(centres - reach + 0.5), 0) + np.arange(2 * int(np.ceil(reach)) + 1)[:, None]
    weights = _filter(np.abs(positions + 0.5 - centres) / stretch, _ANTIALIASED_CUBIC_SLOPE if is_cubic else None)
    weights = np.where(positions < old, weights, 0)
    return positions, weights / weights.sum(axis=0)


def _filter(distances: Host, slope: float | None) -> Host:
    """The triangle, or Keys's cubic with this slope."""
    d = distances
    if slope is None:
        return np.asarray(np.maximum(1 - d, 0))
    return np.where(d < 1, ((slope + 2) * d - (slope + 3)) * d * d + 1, (d < 2) * (((d - 5) * d + 8) * d - 4) * slope)


def _picked(x: ws.Array, axis: int, positions: Host) -> ws.Array:
    """The elements at some positions, which stop at the edges. Plain repetition needs no table."""
    indices, count = np.clip(positions, 0, x.shape[axis] - 1).astype(np.int32), len(positions) // x.shape[axis]
    if np.array_equal(indices, np.repeat(np.arange(x.shape[axis]), count)):
        return ws.repeat(x, count, axis=axis)
    return ws.take(x, indices, axis=axis)


def _mixed(x: ws.Array, axis: int, positions: Host, weights: Host) -> ws.Array:
    columns = weights.astype(x.dtype).reshape(*weights.shape, *(1,) * (x.ndim - axis - 1))
    terms = (_picked(x, axis, places) * ws.asarray(column) for places, column in zip(positions, columns, strict=True))
    return functools.reduce(operator.add, terms)
