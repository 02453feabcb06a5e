"""Matrix products and the three roles of a convolution, each as a `Contract` of two windows."""

from collections.abc import Sequence

from wholestep._compiler.index import Axis, Index, volume
from wholestep._compiler.primitives import Contract, new_axes, window
from wholestep._compiler.rewrites.correlation import Correlation, channels_first, convolve
from wholestep._graph import build
from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.core import Primitive, Value, Values
from wholestep._graph.reduction import Reduce
from wholestep._graph.scalar import is_float

_Operand = tuple[Value, Sequence[Index]]


def as_contraction(primitive: Primitive, inputs: Values) -> Values | None:
    """Write a matrix product or a convolution as sums of products of strided windows."""
    match primitive:
        case Dot():
            return [_dot(*inputs)]
        case Conv():
            return [convolve(primitive, inputs[0], inputs[1], direct)]
    return None


def _dot(a: Value, b: Value) -> Value:
    *batch, m, k, n = new_axes((*a.shape, b.shape[-1]))
    # A matrix times a vector uses each element once, so a register tile has nothing to gain.
    return contract((a, [*batch, m, k]), (b, [*batch, k, n]), [*batch, m, n], [k], tiled=min(m.size, n.size) > 1)


def direct(c: Correlation) -> Value:
    """A correlation as one contraction, with a product for each pixel and tap."""
    operands = c.image.bordered(), c.factor.bordered()
    pixels, taps = [slide.pixel for slide in c.slides], [slide.tap for slide in c.slides]
    if not c.gives_filters:
        places = [axis for slide in c.slides for axis in (slide.pixel, slide.member)]
        return channels_first(
            contract(*operands, [c.batch, *places, c.groups, c.features], [*taps, c.channels]), c.shape
        )
    kept = [*taps, c.groups, c.features, c.channels]
    filters = contract(*operands, kept, [c.batch, *pixels])
    return build.reshape(window(filters, [*kept[-3:], *taps], kept), c.shape)


def contract(a: _Operand, b: _Operand, kept: Sequence[Axis], summed: Sequence[Axis], *, tiled: bool = True) -> Value:
    """The array over `kept` that sums the products of two operands over `summed`."""
    axes = [*kept, *summed]
    windows = [window(x, axes, point) for x, point in (a, b)]
    if tiled and is_float(a[0].dtype) and min(volume(kept), volume(summed)) > 1:
        return Contract(len(summed))(*windows)
    product = build.apply("mul", *windows)
    if volume(summed) == 1:
        return build.reshape(product, product.shape[: len(kept)])
    return Reduce("add", tuple(range(len(kept), len(axes))))(product)
