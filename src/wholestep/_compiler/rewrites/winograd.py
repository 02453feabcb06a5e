"""Winograd's algorithm, which computes a convolution with fewer multiplications.

The pixels and taps along a spatial axis are cut into tiles. Both operands are transformed tile by tile, one matrix
product is made for each interpolation point, and a third transform gives the result. Each axis has its own tile, or
stays direct. The phases of a stride, and the pieces of a long filter, act as more channels. The phases of a dilation
act as more pixels.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wholestep._compiler import toom_cook
from wholestep._compiler.expr import substitute
from wholestep._compiler.index import Axis, Index, constant, flatten, new_axis, volume
from wholestep._compiler.primitives import Contract, TileTransform, new_axes, window
from wholestep._compiler.rewrites import products
from wholestep._compiler.rewrites.correlation import Correlation, Operand, channels_first, convolve, correlations, crop
from wholestep._graph import build
from wholestep._graph.contraction import Conv
from wholestep._graph.core import Primitive, Value, Values

# Up to this amplification, the largest error stays within ten times that of the direct sums.
_MAX_AMPLIFICATION = 5.2
# A transform is written out for a whole tile, so this bounds its code.
_MAX_POINTS_PER_TILE = 36
# A smaller convolution takes too little time to repay compiling three more kernels.
_MIN_PRODUCTS = 2**22
# The estimate is rough, so it must promise a clear gain.
_MAX_SHARE_OF_DIRECT_CYCLES = 0.85

# The terms of the cost model.
_VECTOR_PRODUCTS_PER_CYCLE = 1.8
_OVERHEAD_TERMS_PER_SUM = 8
_CYCLES_PER_TRANSFORMED_ELEMENT = 0.6
_CYCLES_PER_TRANSFORMED_WEIGHT = 1.0

# The transformed tiles of one image stay together if they are at least this many.
_MIN_TILES_PER_IMAGE = 12
# Transformed filters with more elements than this for each point are stored in panels, as a register tile reads them.
_MAX_UNPACKED_WEIGHTS = 4096
_MIN_PANEL_COLUMNS = 16


class Tile(NamedTuple):
    """How many pixels and taps along one axis are multiplied together."""

    pixels: int
    taps: int

    @property
    def points(self) -> int:
        return self.pixels + self.taps - 1


_DIRECT = Tile(1, 1)


class _Cut(NamedTuple):
    """The sizes of the loops along one spatial axis. A pixel or a tap has a tile, a place in it, and a phase."""

    tile: Tile
    pixel_tiles: int
    pixel_phases: int
    tap_tiles: int
    tap_phases: int
    image_size: int  # of the transformed image along this axis, for each point

    @property
    def pixels(self) -> int:
        return self.pixel_tiles * self.pixel_phases

    @property
    def taps(self) -> int:
        return self.tap_tiles * self.tap_phases


@dataclasses.dataclass(frozen=True)
class Winograd:
    """The rewrite, for vectors of so many `lanes`."""

    lanes: int

    def __call__(self, primitive: Primitive, inputs: Values) -> Values | None:
        if not isinstance(primitive, Conv) or inputs[0].dtype != np.float32:
            return None
        if not any(self.choose(part.correlation) for part in correlations(primitive, *inputs)):
            return None
        return [convolve(primitive, inputs[0], inputs[1], self._compute)]

    def choose(self, c: Correlation) -> Sequence[_Cut] | None:
        """The tiles that take the fewest cycles, or None if direct sums are about as fast."""
        if c.products < _MIN_PRODUCTS or min(c.channels.size, c.features.size) < self.lanes:
            return None
        direct, *others = choices(c)
        best = min(others, key=lambda cuts: self._cycles(c, cuts), default=None)
        return best if best and self._cycles(c, best) < _MAX_SHARE_OF_DIRECT_CYCLES * self._cycles(c, direct) else None

    def _compute(self, c: Correlation) -> Value:
        cuts = self.choose(c)
        return _Tiled(c, cuts, max(_MIN_PANEL_COLUMNS, 2 * self.lanes)).result() if cuts else products.direct(c)

    def _cycles(self, c: Correlation, cuts: Sequence[_Cut]) -> float:
        points = math.prod(cut.tile.points for cut in cuts)
        members = volume(slide.member for slide in c.slides)
        rows = c.batch.size * math.prod(cut.pixels for cut in cuts)
        depth = c.channels.size * math.prod(cut.taps for cut in cuts)
        columns = -(-c.features.size // self.lanes) * self.lanes
        terms = rows if c.gives_filters else depth
        vectors = members * rows * depth * columns / self.lanes * (1 + _OVERHEAD_TERMS_PER_SUM / terms)
        if points == 1:
            return vectors / _VECTOR_PRODUCTS_PER_CYCLE
        image = c.batch.size * c.channels.size * math.prod(cut.image_size for cut in cuts)
        transforms = (image + members * rows * columns) * _CYCLES_PER_TRANSFORMED_ELEMENT
        transforms += members * depth * columns * _CYCLES_PER_TRANSFORMED_WEIGHT
        return points * (vectors / _VECTOR_PRODUCTS_PER_CYCLE + transforms)


def choices(c: Correlation) -> list[tuple[_Cut, ...]]:
    """Each way to tile a correlation that is accurate enough. The first leaves every axis direct."""
    by_axis = []
    for (pixel, tap, member), index in zip(c.slides, c.image.point[2:], strict=True):
        steps = index.coefficient(pixel), index.coefficient(tap)
        members = member.size if index.coefficient(member) else 1
        by_axis.append(_cuts(pixel.size, tap.size, members, *steps, index.high - index.low + 1))
    return [
        cuts
        for cuts in itertools.product(*by_axis)
        if math.prod(cut.tile.points for cut in cuts) <= _MAX_POINTS_PER_TILE
        and math.prod(toom_cook.amplification(*cut.tile) for cut in cuts if cut.tile != _DIRECT) <= _MAX_AMPLIFICATION
    ]


@functools.lru_cache(256)
def _cuts(pixels: int, taps: int, members: int, pixel_step: int, tap_step: int, span: int) -> list[_Cut]:
    """Within one phase of each, a step of the pixel and a step of the tap move equally far in the image."""
    step = math.lcm(pixel_step, tap_step)
    pixel_phases, tap_phases = step // pixel_step, step // tap_step
    per_phase = -(-pixels // pixel_phases), -(-taps // tap_phases)
    cuts = [_Cut(_DIRECT, pixels, 1, taps, 1, span)]
    for tile in (Tile(n, points + 1 - n) for points in toom_cook.POINT_COUNTS for n in range(2, points)):
        if tile.pixels <= per_phase[0] and tile.taps <= per_phase[1]:
            pixel_tiles, tap_tiles = -(-per_phase[0] // tile.pixels), -(-per_phase[1] // tile.taps)
            size = pixel_tiles * pixel_phases * tap_tiles * tap_phases
            if size * tile.points < pixels * taps:
                cuts.append(_Cut(tile, pixel_tiles, pixel_phases, tap_tiles, tap_phases, size * members))
    return cuts


class _Stored(NamedTuple):
    """An array with one of its axes for each of `axes`."""

    array: Value
    axes: Sequence[Axis]


class _Tiled:
    """Builds the three transforms and the products of one correlation."""

    def __init__(self, c: Correlation, cuts: Sequence[_Cut], panel_columns: int) -> None:
        self._c, self._cuts = c, cuts
        self._tiles = [cut.tile for cut in cuts if cut.tile != _DIRECT]
        self._points = new_axes([tile.points for tile in self._tiles])
        # Each spatial axis has a tile, a place in the tile and a phase, for its pixels and for its taps.
        self._pixels = [new_axes((cut.pixel_tiles, cut.tile.pixels, cut.pixel_phases)) for cut in cuts]
        self._taps = [new_axes((cut.tap_tiles, cut.tile.taps, cut.tap_phases)) for cut in cuts]
        self._rows = [axis for tile, _, phase in self._pixels for axis in (tile, phase)]
        self._depth = [*(axis for tile, _, phase in self._taps for axis in (tile, phase)), c.channels]
        self._shared = [*(slide.member for slide in c.slides), c.groups]
        is_packed = not c.gives_filters and volume([*self._depth, c.features]) > _MAX_UNPACKED_WEIGHTS
        columns = panel_columns if is_packed and c.features.size % panel_columns == 0 else c.features.size
        self._panel, self._column = new_axes((c.features.size // columns, columns))
        digits = {c.features: [self._panel, self._column]}
        for slide, pixel, tap in zip(c.slides, self._pixels, self._taps, strict=True):
            digits |= {slide.pixel: pixel, slide.tap: tap}
        whole = {axis: flatten(parts, [part.size for part in parts]) for axis, parts in digits.items()}
        self._image, self._factor = c.image.at(whole).bordered(), c.factor.at(whole).bordered()

    def result(self) -> Value:
        c, features = self._c, [self._panel, self._column]
        if c.gives_filters:
            factor = self._evaluated(self._pixels, self._by_image([*self._rows, c.groups, *features]))
            sums = self._products(factor, [*self._points, c.groups, *features, *self._depth], [c.batch, *self._rows])
            filters = self._finished(sums, self._taps, [c.groups, *features, c.channels, *itertools.chain(*self._taps)])
            return crop(build.reshape(filters, (*c.shape[:2], *map(volume, self._taps))), c.shape)
        factor = self._evaluated(self._taps, [*self._points, *self._shared, self._panel, *self._depth, self._column])
        # The products run in the order of their results, so the larger operand is read just once.
        if volume([c.batch, *self._rows]) < c.features.size:
            kept = [*self._points, *self._shared, self._panel, c.batch, *self._rows, self._column]
        else:
            kept = self._by_image([*self._shared, *self._rows, *features])
        places = [[*pixel, slide.member] for pixel, slide in zip(self._pixels, c.slides, strict=True)]
        sums = self._products(factor, kept, self._depth)
        image = self._finished(sums, self._pixels, [c.batch, *itertools.chain(*places), c.groups, *features])
        return crop(channels_first(image, (*c.shape[:2], *map(volume, places))), c.shape)

    def _by_image(self, axes: Sequence[Axis]) -> list[Axis]:
        """The order in memory of transformed images, whose other axes are `axes`."""
        if volume(self._rows) >= _MIN_TILES_PER_IMAGE:
            return [self._c.batch, *self._points, *axes]
        return [*self._points, self._c.batch, *axes]

    def _places(self, digits: Sequence[Sequence[Axis]]) -> list[Axis]:
        """For each axis that is transformed, the place of a pixel or a tap in its tile."""
        return [place for (_, place, _), cut in zip(digits, self._cuts, strict=True) if cut.tile != _DIRECT]

    def _interpolated(self) -> Operand:
        """The transformed image. Along a direct axis its windows overlap, so the pixels under them are stored."""
        c, point = self._c, list(self._image.point)
        rows: list[Axis] = []
        depth: list[Axis] = []
        direct: dict[Axis, Index] = {}
        for axis, (cut, pixel, tap) in enumerate(zip(self._cuts, self._pixels, self._taps, strict=True), 2):
            index = point[axis]
            if cut.tile == _DIRECT:
                rows.append(new_axis(cut.image_size))
                direct[rows[-1]], point[axis] = index - index.low, rows[-1] + index.low
            else:
                rows += pixel[::2]
                depth += tap[::2]
        members = [slide.member for slide in c.slides if any(slide.member in index.axes for index in point)]
        inputs = new_axes([tile.points for tile in self._tiles])
        places: dict[Axis, Index] = dict(zip(self._places(self._pixels), inputs, strict=True))
        places |= dict.fromkeys(self._places(self._taps), constant(0))
        matrices = [toom_cook.interpolation(tile.points) for tile in self._tiles]
        order = self._by_image([*members, *rows, c.groups, *depth, c.channels])
        image = _transformed(Operand(self._image.array, point).at(places), matrices, inputs, self._points, order)
        return Operand(image, substitute(order, direct))

    def _evaluated(self, digits: Sequence[Sequence[Axis]], order: Sequence[Axis]) -> Operand:
        """The transformed factor. `digits` are the pixels or the taps, whichever it has."""
        places = self._places(digits)
        sizes = zip(self._points, places, strict=True)
        scaled = not self._c.gives_filters
        matrices = [toom_cook.evaluation(point.size, place.size, is_scaled=scaled) for point, place in sizes]
        return Operand(_transformed(self._factor, matrices, places, self._points, order), order)

    def _products(self, factor: Operand, kept: Sequence[Axis], summed: Sequence[Axis]) -> Operand:
        windows = [window(x, [*kept, *summed], point) for x, point in (self._interpolated(), factor)]
        return Operand(Contract(len(summed), spaced=kept.index(self._points[-1]))(*windows), kept)

    def _finished(self, sums: Operand, digits: Sequence[Sequence[Axis]], order: Sequence[Axis]) -> Value:
        """The result, in whole tiles. `digits` are the pixels or the taps, whichever it has."""
        places = self._places(digits)
        sizes = zip(self._points, places, strict=True)
        scaled = self._c.gives_filters
        matrices = [toom_cook.evaluation(point.size, place.size, is_scaled=scaled) for point, place in sizes]
        return _transformed(sums, list(map(toom_cook.transposed, matrices)), self._points, places, order, spaced=False)


def _transformed(
    x: Operand,
    matrices: Sequence[toom_cook.Matrix],
    inputs: Sequence[Axis],
    outputs: Sequence[Axis],
    order: Sequence[Axis],
    *,
    spaced: bool = True,
) -> Value:
    """The array over `order`, in which each matrix has turned one of the axes `inputs` into one of `outputs`."""
    source = dict(zip(outputs, inputs, strict=True))
    tiles = window(x.array, [source.get(axis, axis) for axis in order], x.point)
    along = tuple(map(order.index, outputs))
    return TileTransform(along, tuple(matrices), along[-1] if spaced else None)(tiles)
