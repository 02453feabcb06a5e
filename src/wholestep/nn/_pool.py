"""Pooling over the last one to three axes of `[batch, channels, *space]`. The batch axis may be left out.

Windows that tile the input are a reshape and one reduction. Others are combined from strided views of it.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments
from wholestep.nn._arguments import Sizes, cast
from wholestep.nn._pool_windows import Windows, along, maxima, views
from wholestep.nn._whole import kept_whole

OutputSize: TypeAlias = int | Sequence[int | None]


def max_pool1d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> ws.Array:
    """`max_pool2d` for `[N, C, L]`."""
    return max_pool("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> ws.Array:
    """The maximum of each window, whose first takes the gradient. The stride defaults to the window's size."""
    return max_pool("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> ws.Array:
    """`max_pool2d` for `[N, C, D, H, W]`.

    >>> nn.max_pool3d(ws.ones((1, 2, 4, 4, 4)), 2).shape
    (1, 2, 2, 2, 2)
    """
    return max_pool("max_pool3d", 3, input, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> ws.Array:
    """`avg_pool2d` for `[N, C, L]`."""
    return avg_pool("avg_pool1d", 1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> ws.Array:
    """The mean of each window. The stride defaults to the window's size."""
    return avg_pool("avg_pool2d", 2, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool3d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> ws.Array:
    """`avg_pool2d` for `[N, C, D, H, W]`.

    >>> nn.avg_pool3d(ws.ones((1, 2, 4, 4, 4)), 2).shape
    (1, 2, 2, 2, 2)
    """
    return avg_pool("avg_pool3d", 3, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def adaptive_max_pool1d(input: ArrayLike, output_size: OutputSize) -> ws.Array:
    """`adaptive_max_pool2d` for `[N, C, L]`."""
    return adaptive_pool("adaptive_max_pool1d", 1, input, output_size, is_max=True)


def adaptive_max_pool2d(input: ArrayLike, output_size: OutputSize) -> ws.Array:
    """The maxima of windows that are chosen to give this size. None keeps the size of an axis."""
    return adaptive_pool("adaptive_max_pool2d", 2, input, output_size, is_max=True)


def adaptive_max_pool3d(input: ArrayLike, output_size: OutputSize) -> ws.Array:
    """`adaptive_max_pool2d` for `[N, C, D, H, W]`.

    >>> nn.adaptive_max_pool3d(ws.ones((1, 2, 4, 4, 4)), 2).shape
    (1, 2, 2, 2, 2)
    """
    return adaptive_pool("adaptive_max_pool3d", 3, input, output_size, is_max=True)


def adaptive_avg_pool1d(input: ArrayLike, output_size: OutputSize) -> ws.Array:
    """`adaptive_avg_pool2d` for `[N, C, L]`."""
    return adaptive_pool("adaptive_avg_pool1d", 1, input, output_size, is_max=False)


def adaptive_avg_pool2d(input: ArrayLike, output_size: OutputSize) -> ws.Array:
    """The means of windows that are chosen to give this size. None keeps the size of an axis."""
    return adaptive_pool("adaptive_avg_pool2d", 2, input, output_size, is_max=False)


def adaptive_avg_pool3d(input: ArrayLike, output_size: OutputSize) -> ws.Array:
    """`adaptive_avg_pool2d` for `[N, C, D, H, W]`.

    >>> nn.adaptive_avg_pool3d(ws.ones((1, 2, 4, 4, 4)), 2).shape
    (1, 2, 2, 2, 2)
    """
    return adaptive_pool("adaptive_avg_pool3d", 3, input, output_size, is_max=False)


@kept_whole
def max_pool(
    name: str,
    rank: int,
    input: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil: bool,
) -> ws.Array:
    x, dtype = _spatial(name, rank, input)
    axes = _windows(name, rank, x, kernel, stride, padding, dilation, ceil)
    if all(windows.is_tiling for windows in axes):
        return cast(_first_max(*_tiles(x, [(windows.count, windows.taps) for windows in axes])), dtype)
    return cast(maxima(x, axes), dtype)


@kept_whole
def avg_pool(
    name: str,
    rank: int,
    input: ArrayLike,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil: bool,
    padded: bool,
) -> ws.Array:
    x, dtype = _spatial(name, rank, input)
    check_bools(name, count_include_pad=padded)
    axes = _windows(name, rank, x, kernel, stride, padding, 1, ceil)
    if all(windows.is_tiling for windows in axes):
        tiles, inner = _tiles(x, [(windows.count, windows.taps) for windows in axes])
        return cast(_tile_means(tiles, inner), dtype)
    for windows in reversed(axes):
        unit = _unit(windows.taps)
        totals = functools.reduce(operator.add, (view for _, view in views(x * unit, [windows])))
        x = totals / (_divisors(windows, x, padded) * unit)
    return cast(x, dtype)


@kept_whole
def adaptive_pool(name: str, rank: int, input: ArrayLike, output_size: OutputSize, *, is_max: bool) -> ws.Array:
    x, dtype = _spatial(name, rank, input)
    space = x.shape[-rank:]
    if isinstance(output_size, list | tuple) and len(output_size) == rank:
        output_size = [size if wanted is None else wanted for size, wanted in zip(space, output_size, strict=True)]
    axes = list(zip(space, _arguments.sizes(name, "output_size", output_size, rank), strict=True))
    if all(size % count == 0 for size, count in axes):
        tiles, inner = _tiles(x, [(count, size // count) for size, count in axes])
        return cast(_first_max(tiles, inner) if is_max else _tile_means(tiles, inner), dtype)
    for axis, (size, count) in reversed(list(enumerate(axes, x.ndim - rank))):
        starts = np.arange(count)[:, None] * size // count
        lengths = -(-np.arange(1, count + 1)[:, None] * size // count) - starts
        offsets = np.arange(lengths.max())
        places = starts + np.minimum(offsets, lengths - 1)  # a short window repeats its last element
        tiles = ws.take(x, ws.asarray(places.reshape(-1), dtype=ws.int32), axis=axis)
        tiles = tiles.reshape(*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])
        if is_max:
            x = _first_max(tiles, (axis + 1,))
        else:
            unit = _unit(lengths.max())
            totals = ws.where(along(offsets < lengths, axis, tiles.ndim), tiles * unit, 0).sum(axis=axis + 1)
            x = totals / along((lengths[:, 0] * unit).astype(x.dtype), axis, x.ndim)
    return cast(x, dtype)


def _spatial(name: str, rank: int, input: ArrayLike) -> tuple[ws.Array, np.dtype]:
    x, dtype = _arguments.working(input)
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank:]:
        raise _arguments.not_spatial(name, rank, x)
    return x, dtype


def _windows(
    name: str, rank: int, x: ws.Array, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> list[Windows]:
    check_bools(name, ceil_mode=ceil)
    kernel = _arguments.sizes(name, "kernel_size", kernel, rank)
    stride = kernel if stride is None else _arguments.sizes(name, "stride", stride, rank)
    padding = _arguments.sizes(name, "padding", padding, rank, 0)
    dilation = _arguments.sizes(name, "dilation", dilation, rank)
    settings = enumerate(zip(kernel, stride, padding, dilation, strict=True), x.ndim - rank)
    axes = [Windows(axis, x.shape[axis], *setting, ceil) for axis, setting in settings]
    if any(2 * windows.padding > windows.span for windows in axes):
        raise ArgumentError(f"{name} pads by at most half a window, got padding {padding} for a window of {kernel}.")
    if any(windows.count < 1 for windows in axes):
        raise ShapeError(f"{name}: a window of {kernel} does not fit in input of shape {x.shape}. Pool less.")
    return axes


def _tiles(x: ws.Array, grid: Sequence[tuple[int, int]]) -> tuple[ws.Array, tuple[int, ...]]:
    """Split each spatial axis into (count, taps), dropping what is left over. Also returns the axes of the taps."""
    first = x.ndim - len(grid)
    x = x[(..., *(slice(count * taps) for count, taps in grid))]
    tiles = x.reshape(*x.shape[:first], *(size for pair in grid for size in pair))
    return tiles, tuple(range(first + 1, tiles.ndim, 2))


def _tile_means(tiles: ws.Array, axes: tuple[int, ...]) -> ws.Array:
    """The terms are scaled down by a power of two, which is exact, so that their total cannot overflow."""
    count = math.prod(tiles.shape[axis] for axis in axes)
    unit = _unit(count)
    return (tiles * unit).sum(axis=axes) if count * unit == 1 else (tiles * unit).sum(axis=axes) / (count * unit)


def _unit(count: int) -> float:
    return 2.0 ** -(int(count) - 1).bit_length()


def _divisors(windows: Windows, x: ws.Array, include_padding: bool) -> ws.Array | int:
    edge = windows.padding if include_padding else 0
    starts = np.arange(windows.count) * windows.stride - windows.padding
    counts = np.minimum(starts + windows.taps, windows.size + edge) - np.maximum(starts, -edge)
    return windows.taps if (counts == windows.taps).all() else along(counts.astype(x.dtype), windows.axis, x.ndim)


@functools.partial(ws.custom_jvp, nondiff_argnums=(1,))
def _first_max(x: ws.Array, axes: tuple[int, ...]) -> ws.Array:
    return x.max(axis=axes)


@_first_max.defjvp
def _first_max_jvp(
    axes: tuple[int, ...], primals: tuple[ws.Array], tangents: tuple[ws.Array]
) -> tuple[ws.Array, ws.Array]:
    (x,) = primals
    y = _first_max(x, axes)
    window = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    places = ws.arange(math.prod(window), dtype=ws.int32).reshape(*window)
    first = ws.where(x < y.reshape(*kept), places.size, places).min(axis=axes, keepdims=True)
    return y, ws.where(places == first, tangents[0], 0).sum(axis=axes)
