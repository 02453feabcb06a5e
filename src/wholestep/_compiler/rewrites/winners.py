"""The gradients of a convolution that max pooling follows, with products for only the pixels that won their windows.

Each channel has winners of its own, so an operand's address comes from data. No load is then shared between channels,
and a product costs more than a dense one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from wholestep._compiler.index import Axis, Index, flatten, new_axis, row_major
from wholestep._compiler.pooled import PooledConv
from wholestep._compiler.primitives import Assemble, Contract, Lookup, Region, Relayout, new_axes, window
from wholestep._compiler.rewrites.correlation import Correlation, channels_first, channels_last, correlations, crop
from wholestep._graph import build
from wholestep._graph.core import Primitive, Value, Values
from wholestep._graph.indexing import Scatter
from wholestep._graph.scalar import Map

# The terms of the cost model, each in the time that a register tile takes for one product of vectors.
_COST_OF_GATHERED_VECTOR = 1.6
_COST_OF_SCATTERED_VECTOR = 3.5
_COST_OF_ADDRESS = 2
# A smaller convolution takes too little time to repay compiling more kernels.
_MIN_PRODUCTS = 2**20
_INT32 = np.dtype(np.int32)


@dataclasses.dataclass(frozen=True)
class OnlyWinners:
    """The rewrite, for vectors of so many `lanes`. `dense_cost` estimates the best way that has all the products."""

    lanes: int
    dense_cost: Callable[[Correlation], float]

    def __call__(self, primitive: Primitive, inputs: Values) -> Values | None:
        if not isinstance(primitive, PooledConv) or not self.repays(primitive, *inputs):
            return None
        return [(_filters_gradient if primitive.conv.role == "weight" else _images_gradient)(primitive, *inputs)]

    def repays(self, pooled: PooledConv, a: Value, b: Value, winners: Value) -> bool:
        conv, (_, channels, *taps) = pooled.conv, pooled.conv.weight_shape
        parts = [part.correlation for part in correlations(conv, a, b)]
        is_plain = conv.groups == 1 and conv.operand_dtype is None and a.dtype == "float32"
        if not is_plain or channels == 1 or winners.size < 2 * conv.weight_shape[0]:
            return False
        vectors = -(-channels // self.lanes)
        if conv.role == "weight":
            each = math.prod(taps) * vectors * _COST_OF_GATHERED_VECTOR + _COST_OF_ADDRESS
        else:
            each = math.prod(taps) * (vectors * _COST_OF_SCATTERED_VECTOR + _COST_OF_ADDRESS)
        is_large = sum(c.products for c in parts) >= _MIN_PRODUCTS
        return is_large and winners.size * each < sum(map(self.dense_cost, parts))


def _filters_gradient(pooled: PooledConv, images: Value, gradient: Value, winners: Value) -> Value:
    """A contraction over the cells, which reads the image under each winner."""
    conv = pooled.conv
    starts = (0, 0, *(before for before, _ in conv.padding))
    shape, order = (*images.shape[:2], *conv.padded_space), channels_last(images.ndim)
    padded = Assemble(shape, (Region.dense(images.shape, starts),), 1, order)(images)
    pixels = build.reshape(build.transpose(padded, order), (shape[0], math.prod(shape[2:]), shape[1]))
    values, offsets, reach = _winning(pooled, gradient, winners)
    *summed, features = new_axes(values.shape)
    offset, taps, channels = new_axis(reach), new_axes(conv.weight_shape[2:]), new_axis(shape[1])
    point = [summed[0], _pixel(pooled, summed[1:], taps) + offset, channels]
    counts = [build.iota(values.shape, axis) for axis in range(len(summed))]
    patches = Lookup()(window(pixels, [offset, *summed, *taps, channels], point), offsets, *counts)
    kept = [features, *taps, channels]
    filters = Contract(len(summed))(
        window(patches, [*kept, *summed], [*summed, *kept]), window(values, [*kept, *summed], [*summed, features])
    )
    return Relayout()(channels_first(filters, conv.weight_shape))


def _images_gradient(pooled: PooledConv, gradient: Value, filters: Value, winners: Value) -> Value:
    """Each winner adds a multiple of its filter to the pixels under it."""
    conv = pooled.conv
    filters = Assemble(filters.shape, (Region.dense(filters.shape),), 1, channels_last(filters.ndim))(filters)
    values, offsets, _ = _winning(pooled, gradient, winners)
    batch, *cells, features = own = new_axes(values.shape)
    taps, channels = new_axes(conv.weight_shape[2:]), new_axis(conv.weight_shape[1])
    lead = [*own, *taps]
    factors = window(values, [*lead, channels], own), window(filters, [*lead, channels], [features, channels, *taps])
    offsets = window(build.cast(offsets, _INT32), lead, own)
    pixels = build.apply("add", _numbers(_pixel(pooled, cells, taps), lead), offsets)
    zeros = build.full((batch.size, math.prod(conv.padded_space), channels.size), 0, gradient.dtype)
    padded = Scatter("add")(zeros, build.apply("mul", *factors), _numbers(batch, lead), pixels)
    padded = channels_first(padded, (*conv.input_shape[:2], *conv.padded_space))
    return crop(padded, conv.input_shape, (0, 0, *(before for before, _ in conv.padding)))


def _pixel(pooled: PooledConv, cells: Sequence[Axis], taps: Sequence[Axis]) -> Index:
    """The row-major position in the padded image of what a tap reads for the first pixel of a cell."""
    conv = pooled.conv
    axes = zip(cells, pooled.window, conv.stride, taps, conv.dilation, strict=True)
    return flatten([cell * (size * stride) + tap * step for cell, size, stride, tap, step in axes], conv.padded_space)


def _winning(pooled: PooledConv, gradient: Value, winners: Value) -> tuple[Value, Value, int]:
    """The gradient of each winner, how far beyond `_pixel` it reads, and a bound on that distance.

    Both arrays are [batch, *cells, channels].
    """
    batch, features, *cells = given = new_axes((*winners.shape[:2], *winners.shape[2::2]))
    places, axes = new_axes(pooled.window), [batch, *cells, features]
    pixels = [cell * place.size + place for cell, place in zip(cells, places, strict=True)]
    terms = window(gradient, [*axes, *places], [batch, features, *pixels])
    values = build.reduce("add", terms, range(len(axes), terms.ndim))
    steps = [
        stride * step for stride, step in zip(pooled.conv.stride, row_major(pooled.conv.padded_space), strict=True)
    ]
    rest, parts = window(build.reshape(winners, [axis.size for axis in given]), axes, given), []
    for step, size in zip(steps, row_major(pooled.window), strict=True):
        digit = build.apply("div", rest, size) if size > 1 else rest
        rest = build.apply("sub", rest, build.apply("mul", digit, size))
        parts.append(build.apply("mul", digit, step))
    reach = 1 + sum(step * (size - 1) for step, size in zip(steps, pooled.window, strict=True))
    # An unsigned index is quicker to clamp.
    return values, build.cast(functools.reduce(Map("add"), parts), np.min_scalar_type(reach)), reach


def _numbers(index: Index, axes: Sequence[Axis]) -> Value:
    """The array over `axes` that holds the value of `index`."""
    return window(build.iota((index.high + 1,), 0), axes, [index])
