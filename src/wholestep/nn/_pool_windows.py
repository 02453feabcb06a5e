"""The windows of a pooling layer, and their maxima where they overlap or reach into the padding."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

import wholestep as ws

# A window with more elements is pooled an axis at a time, so that k x k of them cost 2k steps.
_MAX_TAPS_AT_ONCE = 9


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows along one axis."""

    axis: int
    size: int  # of the input
    taps: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def offsets(self) -> range:
        """Where each tap lies in its window."""
        return range(0, self.span, self.dilation)

    @property
    def count(self) -> int:
        room = self.size + 2 * self.padding - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        # A last window that would start in the padding is left out.
        return min(-(-room // self.stride) + 1, -(-(self.size + self.padding) // self.stride))

    @property
    def overhang(self) -> int:
        return max(0, (self.count - 1) * self.stride + self.span - self.padding - self.size)

    @property
    def is_tiling(self) -> bool:
        return self.stride == self.taps == self.span and not (self.padding or self.overhang)

    @property
    def cells(self) -> int:
        """The input is cut into cells of `stride` elements, of which the last may be short."""
        return -(-self.size // self.stride)

    @property
    def shifts(self) -> list[int]:
        """Window n has elements in cell `n + shift`, for each of these."""
        return sorted({(offset - self.padding) // self.stride for offset in self.offsets})


def views(x: ws.Array, axes: Sequence[Windows]) -> Iterator[tuple[tuple[int, ...], ws.Array]]:
    """For each place in the window, in row-major order, its offsets and what every window has there. Padding is 0."""
    x = _padded(x, axes, [(windows.padding, windows.overhang) for windows in axes])
    for offsets in itertools.product(*(windows.offsets for windows in axes)):
        ends = (
            offset + (windows.count - 1) * windows.stride + 1 for offset, windows in zip(offsets, axes, strict=True)
        )
        yield offsets, _sliced(x, axes, list(map(slice, offsets, ends, (windows.stride for windows in axes))))


def maxima(x: ws.Array, axes: Sequence[Windows]) -> ws.Array:
    """The maximum of each window. A tie goes to the first in row-major order, as in PyTorch."""
    is_small = math.prod(windows.taps for windows in axes) <= _MAX_TAPS_AT_ONCE
    for group in [tuple(axes)] if is_small else [(windows,) for windows in reversed(axes)]:
        x = _maxima(x, group)
    return x


@functools.partial(ws.custom_jvp, nondiff_argnums=(1,))
def _maxima(x: ws.Array, axes: tuple[Windows, ...]) -> ws.Array:
    return functools.reduce(ws.maximum, (view for _, view in _candidates(x, axes)))


@_maxima.defjvp
def _maxima_jvp(
    axes: tuple[Windows, ...], primals: tuple[ws.Array], tangents: tuple[ws.Array]
) -> tuple[ws.Array, ws.Array]:
    """It is written for its transpose, in which each element gathers its gradient from the few windows that hold it."""
    (x,), (tangent,) = primals, tangents
    y = _maxima(x, axes)
    # A label names a place in or near a window. No place has the label 0, which is that of the windows past the edge.
    radices = [windows.span + 2 * windows.stride for windows in axes]
    dtype = ws.uint8 if math.prod(radices) <= 2**8 else ws.int32

    def label(offsets: Sequence[int | ws.Array]) -> ws.Array:
        digits = (offset + windows.stride for offset, windows in zip(offsets, axes, strict=True))
        total = sum(digit * math.prod(radices[:n]) for n, digit in enumerate(digits))
        return ws.asarray(total).astype(dtype)

    winners = ws.zeros(y.shape, dtype=dtype)
    for offsets, view in reversed(list(_candidates(x, axes))):
        winners = ws.where((view == y) | ws.isnan(view), label(offsets), winners)
    margins = [(max(w.shifts[-1], 0), max(w.cells - w.shifts[0] - w.count, 0)) for w in axes]
    winners = _padded(winners, axes, margins)
    tangent = _padded(tangent, axes, [(0, -windows.size % windows.stride) for windows in axes])
    split = {windows.axis: (windows.cells, windows.stride) for windows in axes}
    tangent = tangent.reshape(*(n for axis, size in enumerate(x.shape) for n in split.get(axis, (size,))))
    inner = tuple(windows.axis + n + 1 for n, windows in enumerate(axes))
    places = [along(ws.arange(w.stride, dtype=ws.int32), at, tangent.ndim) for w, at in zip(axes, inner, strict=True)]
    parts = []
    for shifts in itertools.product(*(windows.shifts for windows in axes)):
        starts = [before - shift for (before, _), shift in zip(margins, shifts, strict=True)]
        spans = [slice(start, start + windows.cells) for start, windows in zip(starts, axes, strict=True)]
        taps = [place + (shift * w.stride + w.padding) for place, shift, w in zip(places, shifts, axes, strict=True)]
        wins = ws.expand_dims(_sliced(winners, axes, spans), axis=inner) == label(taps)
        around = [(span.start, winners.shape[w.axis] - span.stop) for span, w in zip(spans, axes, strict=True)]
        parts.append(_padded(ws.where(wins, tangent, 0).sum(axis=inner), axes, around))
    inside = [slice(before, before + windows.count) for (before, _), windows in zip(margins, axes, strict=True)]
    return y, _sliced(functools.reduce(operator.add, parts), axes, inside)


def _candidates(x: ws.Array, axes: Sequence[Windows]) -> Iterator[tuple[tuple[int, ...], ws.Array]]:
    """The views, with minus infinity in place of the padding."""
    for offsets, view in views(x, axes):
        for offset, windows in zip(offsets, axes, strict=True):
            first = offset - windows.padding
            if first < 0 or first + (windows.count - 1) * windows.stride >= windows.size:
                at = along(ws.arange(windows.count, dtype=ws.int32) * windows.stride + first, windows.axis, x.ndim)
                view = ws.where((at >= 0) & (at < windows.size), view, -math.inf)
        yield offsets, view


def along(table: np.ndarray | ws.Array, axis: int, ndim: int) -> ws.Array:
    """An array whose first axis lines up with `axis` of an array of `ndim` axes."""
    return ws.asarray(table.reshape(*table.shape, *(1,) * (ndim - axis - table.ndim)))


def _padded(x: ws.Array, axes: Sequence[Windows], widths: Sequence[tuple[int, int]]) -> ws.Array:
    by_axis = {windows.axis: pair for windows, pair in zip(axes, widths, strict=True)}
    return ws.pad(x, [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]) if any(map(any, widths)) else x


def _sliced(x: ws.Array, axes: Sequence[Windows], spans: Sequence[slice]) -> ws.Array:
    by_axis = {windows.axis: span for windows, span in zip(axes, spans, strict=True)}
    return x[tuple(by_axis.get(axis, slice(None)) for axis in range(x.ndim))]
