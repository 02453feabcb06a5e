"""Matrix products and the three roles of a convolution, each as a `Contract` of two windows."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from wholestep._compiler.index import Axis, Index, new_axis, volume
from wholestep._compiler.primitives import Assemble, Contract, Region, new_axes, window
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
            return [_convolution(primitive, *inputs)]
    return None


def _dot(a: Value, b: Value) -> Value:
    *batch, m, k, n = new_axes((*a.shape, b.shape[-1]))
    # A matrix times a vector uses each element once, so a register tile has nothing to gain.
    return _contract((a, [*batch, m, k]), (b, [*batch, k, n]), [*batch, m, n], [k], tiled=min(m.size, n.size) > 1)


def _convolution(conv: Conv, a: Value, b: Value) -> Value:
    if conv.role == "input":
        return _input_gradient(conv, a, b)
    n, g, outs, ins = _channel_axes(conv)
    pixels, taps = new_axes(conv.output_shape[2:]), new_axes(conv.weight_shape[2:])
    seen = [o * s + k * d for o, s, k, d in zip(pixels, conv.stride, taps, conv.dilation, strict=True)]
    x = (_bordered(a, conv.padding), [n, g * ins.size + ins, *seen])
    if conv.role == "output":
        y = _contract(x, (b, [g * outs.size + outs, ins, *taps]), [n, *pixels, g, outs], [*taps, ins])
        return _channels_first(y, conv.output_shape)
    w = _contract(x, (b, [n, g * outs.size + outs, *pixels]), [*taps, ins, g, outs], [n, *pixels])
    rank = len(taps)
    return build.reshape(build.transpose(w, [rank + 1, rank + 2, rank, *range(rank)]), conv.weight_shape)


@dataclasses.dataclass(frozen=True)
class _Phase:
    """Input positions along one axis that share a pattern of filter taps, so that their gradient is a dense sum.

    Position (`group`, `member`) sums output `pixel` times filter `tap` over `term`. Of the flattened positions,
    `count` are kept after the first `skip`, and they lie `step` apart from `start` in the input.
    """

    group: Axis
    member: Axis
    term: Axis
    pixel: Index
    tap: Index
    skip: int
    count: int
    start: int
    step: int


def _phases(size: int, taps: int, stride: int, dilation: int, before: int) -> list[_Phase]:
    """Input position p meets output o through tap k where `p + before = o * stride + k * dilation`."""
    if dilation == 1 and taps % stride == 0:  # every position has equally many taps, so one phase holds them all
        first, skip = divmod(before, stride)
        group, member, term = new_axes((-(-(skip + size) // stride), stride, taps // stride))
        back = term * -1 + (term.size - 1)
        return [_Phase(group, member, term, group + first - back, member + back * stride, skip, size, 0, 1)]
    phases = []
    for start in range(min(stride, size)):
        if used := [k for k in reversed(range(taps)) if (start + before - k * dilation) % stride == 0]:
            group, term = new_axes((len(range(start, size, stride)), len(used)))
            gap = stride // math.gcd(stride, dilation)
            pixel = group + term * (gap * dilation // stride) + (start + before - used[0] * dilation) // stride
            phases.append(_Phase(group, new_axis(1), term, pixel, term * -gap + used[0], 0, group.size, start, stride))
    return phases


def _input_gradient(conv: Conv, y: Value, w: Value) -> Value:
    n, g, outs, ins = _channel_axes(conv)
    sizes = conv.input_shape[2:], conv.weight_shape[2:], conv.stride, conv.dilation
    by_axis = list(map(_phases, *sizes, (before for before, _ in conv.padding)))
    if not all(by_axis):
        return build.full(conv.input_shape, 0, y.dtype)
    border = [
        (max(0, *(-phase.pixel.low for phase in phases)), max(0, *(phase.pixel.high + 1 - size for phase in phases)))
        for phases, size in zip(by_axis, y.shape[2:], strict=True)
    ]
    y = _bordered(y, border)
    pieces, regions = [], []
    for phases in itertools.product(*by_axis):
        pixels = [phase.pixel + before for phase, (before, _) in zip(phases, border, strict=True)]
        dense = _contract(
            (y, [n, g * outs.size + outs, *pixels]),
            (w, [g * outs.size + outs, ins, *(phase.tap for phase in phases)]),
            [n, *(axis for phase in phases for axis in (phase.group, phase.member)), g, ins],
            [*(phase.term for phase in phases), outs],
        )
        dense = _channels_first(dense, (*conv.input_shape[:2], *(p.group.size * p.member.size for p in phases)))
        kept = new_axes((*conv.input_shape[:2], *(phase.count for phase in phases)))
        pieces.append(window(dense, kept, [*kept[:2], *(i + p.skip for i, p in zip(kept[2:], phases, strict=True))]))
        regions.append(Region((0, 0, *(p.start for p in phases)), (1, 1, *(p.step for p in phases)), pieces[-1].shape))
    if pieces[0].shape == conv.input_shape:
        return pieces[0]
    return Assemble(conv.input_shape, tuple(regions), len(regions), _channels_last(y.ndim))(*pieces)


def _contract(a: _Operand, b: _Operand, kept: Sequence[Axis], summed: Sequence[Axis], *, tiled: bool = True) -> Value:
    axes = [*kept, *summed]
    windows = [window(x, axes, point) for x, point in (a, b)]
    if tiled and is_float(a[0].dtype) and min(volume(kept), volume(summed)) > 1:
        return Contract(len(summed))(*windows)
    product = build.apply("mul", *windows)
    if volume(summed) == 1:
        return build.reshape(product, product.shape[: len(kept)])
    return Reduce("add", tuple(range(len(kept), len(axes))))(product)


def _channel_axes(conv: Conv) -> list[Axis]:
    """The batch, the groups, and one group's output and input channels."""
    return new_axes((conv.input_shape[0], conv.groups, conv.weight_shape[0] // conv.groups, conv.weight_shape[1]))


def _bordered(x: Value, border: Sequence[tuple[int, int]]) -> Value:
    """`x` inside a stored border of zeros, which spares the inner loop any test for the edge."""
    if not any(map(any, border)):
        return x
    shape = (*x.shape[:2], *(size + sum(sides) for size, sides in zip(x.shape[2:], border, strict=True)))
    inside = Region.dense(x.shape, (0, 0, *(before for before, _ in border)))
    return Assemble(shape, (inside,), 1, _channels_last(x.ndim))(x)


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _channels_first(x: Value, shape: Sequence[int]) -> Value:
    """The array of `shape` whose elements `x` holds in channels-last order."""
    axes = new_axes(shape)
    order = _channels_last(len(shape))
    return window(build.reshape(x, [shape[axis] for axis in order]), axes, [axes[axis] for axis in order])
