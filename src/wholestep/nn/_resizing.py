"""Resizing, one axis at a time: each new element is a weighted sum of a few old ones.

Positions are worked out in the array's own precision, as PyTorch does, so that they round to the same elements.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import check_bools
from wholestep._graph.core import Host
from wholestep.nn import _arguments
from wholestep.nn._arguments import Sizes
from wholestep.nn._module import Module
from wholestep.nn._pool import adaptive_pool

_Factors: TypeAlias = float | Sequence[float]

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # of the modes that mix neighbours
_MODES = ("nearest", "nearest-exact", *_RANKS, "area")
_CUBIC_SLOPE, _ANTIALIASED_CUBIC_SLOPE = -0.75, -0.5  # of the cubic filter, at a distance of one element


def interpolate(
    input: ArrayLike,
    size: Sizes | None = None,
    scale_factor: _Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> ws.Array:
    """Resize the one to three spatial axes of `[N, C, ...]` to `size`, or by `scale_factor`, rounding down.

    `mode` is "nearest", "nearest-exact", "area", or for one, two and three axes "linear", "bilinear" or "bicubic", and
    "trilinear". With `align_corners`, those last four keep the values at the corners. `recompute_scale_factor` places
    the new elements by the ratio of the sizes, and not by the factor. `antialias` widens the filter when shrinking. The
    nearest modes keep any dtype, and the others give floats.

    >>> nn.interpolate([[[0.0, 2.0]]], 3, mode="linear", align_corners=True).tolist()
    [[[0.0, 1.0, 2.0]]]
    """
    name, x = "interpolate", ws.asarray(input)
    _check_options(name, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    rank = x.ndim - 2
    if not 1 <= rank <= 3 or _RANKS.get(mode, rank) != rank or 0 in x.shape[2:]:
        raise ShapeError(
            f"{name} with mode={mode!r} takes input [batch, channels] and {_RANKS.get(mode, '1 to 3')} spatial axes "
            f"that are not empty, got shape {x.shape}."
        )
    factors: list[float] = []
    if scale_factor is not None:
        given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
        factors = [_arguments.number(name, "scale_factor", factor) for factor in given]
        size = [math.floor(old * factor) for old, factor in zip(x.shape[2:], factors, strict=False)]
        if len(factors) != rank or 0 in size:
            raise ShapeError(f"{name} cannot scale shape {x.shape} by {scale_factor}. Give each spatial axis a size.")
    space = _arguments.sizes(name, "size", size, rank)
    factors = [] if recompute_scale_factor else factors
    if mode == "area":
        return adaptive_pool(name, rank, x, space, is_max=False)
    if mode not in _RANKS:
        return resized(x, space, mode, factors)
    x, dtype = _arguments.working(x)
    return _arguments.cast(resized(x, space, mode, factors, bool(align_corners), antialias), dtype)


def _check_options(
    name: str, size: Any, factor: Any, mode: str, align_corners: Any, recomputes: Any, antialias: Any = False
) -> None:
    switches = {"align_corners": align_corners, "recompute_scale_factor": recomputes}
    check_bools(name, antialias=antialias, **{option: x for option, x in switches.items() if x is not None})
    _arguments.choice(name, "mode", mode, _MODES)
    if (size is None) == (factor is None):
        raise ArgumentError(f"{name} needs either size or scale_factor, got size={size} and scale_factor={factor}.")
    if (align_corners or antialias) and mode not in _RANKS:
        raise ArgumentError(f"{name} takes align_corners and antialias only for {', '.join(_RANKS)}, got {mode!r}.")


def resized(
    x: ws.Array,
    space: Sequence[int],
    mode: str,
    factors: Sequence[float | None],
    aligns_corners: bool = False,
    antialias: bool = False,
) -> ws.Array:
    """`x` with the spatial sizes `space`. An axis without a factor is scaled by the ratio of its sizes."""
    is_nearest, is_cubic = mode.startswith("nearest"), mode == "bicubic"
    real: Any = np.float64 if x.dtype == ws.float64 and not is_nearest else np.float32
    for axis in reversed(range(2, x.ndim)):
        old, new, factor = x.shape[axis], space[axis - 2], factors[axis - 2] if axis - 2 < len(factors) else None
        if aligns_corners:
            step = real(old - 1) / real(max(new - 1, 1))
        else:
            step = real(1 / factor) if factor else real(old) / real(new)
        places = np.arange(new, dtype=real)
        if is_nearest:
            x = _picked(x, axis, np.floor((places + real(0.5 * (mode == "nearest-exact"))) * step))
        elif antialias:
            x = _mixed(x, axis, *_antialiased_taps((places + real(0.5)) * step, old, step, is_cubic))
        elif new != old or is_cubic:
            centres = places * step if aligns_corners else (places + real(0.5)) * step - real(0.5)
            x = _mixed(x, axis, *_taps(centres, is_cubic))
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


class Upsample(Module):
    """`interpolate` as a layer.

    >>> nn.Upsample(scale_factor=2, mode="bilinear")(ws.ones((1, 3, 4, 5))).shape
    (1, 3, 8, 10)
    """

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: _Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        _check_options("Upsample", size, scale_factor, mode, align_corners, recompute_scale_factor)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def __call__(self, input: ArrayLike) -> ws.Array:
        options = (self.mode, self.align_corners, self.recompute_scale_factor)
        return interpolate(input, self.size, self.scale_factor, *options)


def pixel_shuffle(input: ArrayLike, upscale_factor: int) -> ws.Array:
    """Move channels into space: from `[..., C * r * r, H, W]` to `[..., C, H * r, W * r]`.

    >>> nn.pixel_shuffle(ws.arange(4).reshape(4, 1, 1), 2).tolist()
    [[[0, 1], [2, 3]]]
    """
    x, r = ws.asarray(input), _arguments.count("pixel_shuffle", "upscale_factor", upscale_factor)
    if x.ndim < 3 or x.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle takes [..., C, H, W] with C a multiple of {r * r}, got shape {x.shape}.")
    *batch, channels, height, width = x.shape
    blocks = x.reshape(*batch, channels // (r * r), r, r, height, width)
    return ws.moveaxis(blocks, (-4, -3), (-3, -1)).reshape(*batch, channels // (r * r), height * r, width * r)


def pixel_unshuffle(input: ArrayLike, downscale_factor: int) -> ws.Array:
    """The inverse of `pixel_shuffle`: from `[..., C, H * r, W * r]` to `[..., C * r * r, H, W]`.

    >>> nn.pixel_unshuffle(ws.ones((3, 4, 6)), 2).shape
    (12, 2, 3)
    """
    x, r = ws.asarray(input), _arguments.count("pixel_unshuffle", "downscale_factor", downscale_factor)
    if x.ndim < 3 or x.shape[-2] % r or x.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle takes [..., C, H, W] with H and W multiples of {r}, got shape {x.shape}.")
    *batch, channels, height, width = x.shape
    blocks = x.reshape(*batch, channels, height // r, r, width // r, r)
    return ws.moveaxis(blocks, (-3, -1), (-4, -3)).reshape(*batch, channels * r * r, height // r, width // r)


class PixelShuffle(Module):
    """`pixel_shuffle` as a layer.

    >>> nn.PixelShuffle(2)(ws.ones((1, 4, 2, 2))).shape
    (1, 1, 4, 4)
    """

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = _arguments.count("PixelShuffle", "upscale_factor", upscale_factor)

    def __call__(self, input: ArrayLike) -> ws.Array:
        return pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Module):
    """`pixel_unshuffle` as a layer.

    >>> nn.PixelUnshuffle(2)(ws.ones((1, 4, 2, 2))).shape
    (1, 16, 1, 1)
    """

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = _arguments.count("PixelUnshuffle", "downscale_factor", downscale_factor)

    def __call__(self, input: ArrayLike) -> ws.Array:
        return pixel_unshuffle(input, self.downscale_factor)
