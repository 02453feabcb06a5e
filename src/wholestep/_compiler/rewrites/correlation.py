"""The three roles of a convolution in one form, which each way of computing them starts from.

In every role an image is multiplied by a *factor*, which is the filters or a second image. Along each spatial axis the
image is read at `pixel * a + tap * b`, and either the pixel or the tap is summed. An index may leave its array, and
then reads zeros.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from wholestep._compiler.expr import substitute
from wholestep._compiler.index import Axis, Index, new_axis, volume
from wholestep._compiler.primitives import Assemble, Region, Relayout, new_axes, window
from wholestep._graph import build
from wholestep._graph.contraction import Conv
from wholestep._graph.core import Value


class Operand(NamedTuple):
    """The elements `array[point]`, where the array is [batch or filters, channels, *space]."""

    array: Value
    point: Sequence[Index]

    def at(self, replacements: Mapping[Axis, Index]) -> "Operand":
        return Operand(self.array, substitute(self.point, replacements))

    def bordered(self, others: Sequence["Operand"] = ()) -> "Operand":
        """The same elements of an array with a stored border of zeros, which spares loops any test for the edge.

        The border is also wide enough for the `others`, which read the same array.
        """
        x, point = self
        reads = list(zip(point, *(other.point for other in others), strict=True))
        before = [max(0, *(-index.low for index in indices)) for indices in reads]
        ends = (max(size, *(index.high + 1 for index in indices)) for size, indices in zip(x.shape, reads, strict=True))
        shape = tuple(end + n for end, n in zip(ends, before, strict=True))
        if shape == x.shape:
            return self
        whole = Assemble(shape, (Region.dense(x.shape, before),), 1, channels_last(x.ndim))(x)
        return Operand(whole, [index + n for index, n in zip(point, before, strict=True)])


class Slide(NamedTuple):
    """The loops along one spatial axis. A strided input gradient has several `member` results for each `pixel`."""

    pixel: Axis
    tap: Axis
    member: Axis


@dataclasses.dataclass(frozen=True)
class Correlation:
    """Sums of `image * factor`. The image has `channels` in each of the `groups`, and the factor has `features`.

    If `gives_filters`, the batch and the pixels are summed, and the result is [groups * features, channels, *taps].
    Otherwise the channels and the taps are summed, and it is [batch, groups * features, *(pixels * members)].
    """

    image: Operand
    factor: Operand
    batch: Axis
    groups: Axis
    channels: Axis
    features: Axis
    slides: tuple[Slide, ...]
    gives_filters: bool

    @property
    def shape(self) -> tuple[int, ...]:
        features = self.groups.size * self.features.size
        if self.gives_filters:
            return (features, self.channels.size, *(slide.tap.size for slide in self.slides))
        return (self.batch.size, features, *(slide.pixel.size * slide.member.size for slide in self.slides))

    @property
    def products(self) -> int:
        return volume([self.batch, self.groups, self.channels, self.features, *itertools.chain(*self.slides)])


# It computes the result of a correlation.
Method = Callable[[Correlation], Value]


def convolve(conv: Conv, a: Value, b: Value, method: Method) -> Value:
    """The result of a convolution in any role, with `method` applied to each of its correlations."""
    parts = correlations(conv, a, b)
    if not parts:
        return build.full(conv.input_shape, 0, a.dtype)
    if len(parts) > 1:  # Equal borders are common subexpressions, so the phases share one.
        images = [c.image for c, _, _ in parts]
        parts = [
            Part(dataclasses.replace(c, image=c.image.bordered(images)), region, skipped)
            for c, region, skipped in parts
        ]
    pieces = [crop(method(correlation), region.shape, skipped) for correlation, region, skipped in parts]
    if conv.role == "weight":
        return Relayout()(pieces[0])
    if conv.role == "output" or pieces[0].shape == conv.input_shape:
        return pieces[0]
    regions = tuple(part.region for part in parts)
    return Assemble(conv.input_shape, regions, len(regions), channels_last(a.ndim))(*pieces)


class Part(NamedTuple):
    """A correlation whose result, after `skipped` elements along each axis, fills a `region` of the convolution's."""

    correlation: Correlation
    region: Region
    skipped: tuple[int, ...]


def correlations(conv: Conv, a: Value, b: Value) -> list[Part]:
    """The correlations that make up a convolution. Only a strided input gradient may need more than one, or none."""
    n, g, outs, ins = new_axes((a.shape[0], conv.groups, conv.weight_shape[0] // conv.groups, conv.weight_shape[1]))
    out, in_ = g * outs.size + outs, g * ins.size + ins
    befores = [before for before, _ in conv.padding]
    if conv.role == "input":
        sizes = conv.input_shape[2:], conv.weight_shape[2:], conv.stride, conv.dilation
        parts = []
        for phases in itertools.product(*map(_phases, *sizes, befores)):
            slides, out_pixels, filter_taps, skipped, counts, starts, steps = zip(*phases, strict=True)
            image, filters = Operand(a, [n, out, *out_pixels]), Operand(b, [out, ins, *filter_taps])
            region = Region((0, 0, *starts), (1, 1, *steps), (*conv.input_shape[:2], *counts))
            parts.append(Part(Correlation(image, filters, n, g, outs, ins, slides, False), region, (0, 0, *skipped)))
        return parts
    pixels, taps = new_axes(conv.output_shape[2:]), new_axes(conv.weight_shape[2:])
    axes = zip(pixels, conv.stride, taps, conv.dilation, befores, strict=True)
    image = Operand(a, [n, in_, *(o * s + k * d - before for o, s, k, d, before in axes)])
    factor = Operand(b, [out, ins, *taps] if conv.role == "output" else [n, out, *pixels])
    slides = tuple(Slide(pixel, tap, new_axis(1)) for pixel, tap in zip(pixels, taps, strict=True))
    whole = Correlation(image, factor, n, g, ins, outs, slides, conv.role == "weight")
    return [Part(whole, Region.dense(whole.shape), (0,) * a.ndim)]


class _Phase(NamedTuple):
    """Input positions along one axis that share a pattern of filter taps, so that their gradient is a dense sum.

    Its terms are the output's gradient at `pixel` times the filter at `tap`. Of the positions, `count` are kept after
    the first `skipped`, and they lie `step` apart from `start` in the input.
    """

    slide: Slide
    pixel: Index
    tap: Index
    skipped: int
    count: int  # type: ignore[assignment]
    start: int
    step: int


def _phases(size: int, taps: int, stride: int, dilation: int, before: int) -> list[_Phase]:
    """Input position p meets output o through tap k where `p + before = o * stride + k * dilation`."""
    if dilation == 1 and taps % stride == 0:  # every position has equally many taps, so one phase holds them all
        first, skipped = divmod(before, stride)
        # Members that share their outputs start `skipped` places before the input, which wastes a row of products.
        # With only two members, the second can read the next outputs instead.
        shift = skipped if stride == 2 else 0
        skipped -= shift
        group, member, term = new_axes((-(-(skipped + size) // stride), stride, taps // stride))
        back = term * -1 + (term.size - 1)
        pixel, tap = group + member * shift + first - back, member * (1 - stride * shift) + shift + back * stride
        return [_Phase(Slide(group, term, member), pixel, tap, skipped, size, 0, 1)]
    phases = []
    for start in range(min(stride, size)):
        if used := [k for k in reversed(range(taps)) if (start + before - k * dilation) % stride == 0]:
            group, term = new_axes((len(range(start, size, stride)), len(used)))
            gap = stride // math.gcd(stride, dilation)
            pixel = group + term * (gap * dilation // stride) + (start + before - used[0] * dilation) // stride
            slide = Slide(group, term, new_axis(1))
            phases.append(_Phase(slide, pixel, term * -gap + used[0], 0, group.size, start, stride))
    return phases


def crop(x: Value, shape: Sequence[int], starts: Sequence[int] | None = None) -> Value:
    return x if x.shape == tuple(shape) else Region.dense(tuple(shape), starts).window(x)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def channels_first(x: Value, shape: Sequence[int]) -> Value:
    """The array of `shape` whose elements `x` holds in channels-last order."""
    axes = new_axes(shape)
    order = channels_last(len(shape))
    return window(build.reshape(x, [shape[axis] for axis in order]), axes, [axes[axis] for axis in order])
