"""Choosing where Winograd's algorithm computes a convolution in fewer cycles, and with which tiles.

Each spatial axis has its own tile, or stays direct. `transforms.py` builds the graph for a choice.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from wholestep._compiler import toom_cook
from wholestep._compiler.index import volume
from wholestep._compiler.rewrites import padding
from wholestep._compiler.rewrites.correlation import Correlation, convolve, correlations
from wholestep._compiler.rewrites.transforms import DIRECT, Block, Cut, Tile, transformed
from wholestep._graph import build
from wholestep._graph.contraction import Conv
from wholestep._graph.core import Primitive, Value, Values

# Up to this amplification, the error stays within ten times that of direct sums. Isolated spikes set the limit, since
# their direct sums round only once. For a 3 x 3 filter it admits tiles of 3 x 2 pixels, but none larger.
_MAX_AMPLIFICATION = 4
# A transform is written out for a whole tile, so this bounds its code.
_MAX_POINTS_PER_TILE = 36
# A smaller convolution takes too little time to repay compiling three more kernels.
_MIN_PRODUCTS = 2**23
# The estimate is rough, so it must promise a clear gain.
_MAX_SHARE_OF_DIRECT_COST = 0.85

# The terms of the cost model. A cost is a time, and its unit is one product of vectors in a register tile.
_OVERHEAD_TERMS_PER_SUM = 4
# Transforms are limited by the bytes that they move, so each element takes as long as so many products of numbers.
_PRODUCTS_PER_TRANSFORMED_WEIGHT = 10
_PRODUCTS_PER_TRANSFORMED_ELEMENT = 11.5
_PRODUCTS_PER_ELEMENT_IN_CACHE = 6.5
# Summed over pixels, the direct form reads its operands in short runs.
_DIRECT_FILTERS_SLOWDOWN = 1.3

# Transformed values lie in panels that are two vectors wide, and at least this many elements.
_MIN_PANEL_COLUMNS = 16
# With fewer blocks than this, threads are better off sharing each kernel.
_MIN_BLOCKS = 8
# Every block of images reads all the transformed filters, so it needs this many rows, and more if they are many.
_MIN_ROWS_PER_BLOCK = 24
_FEATURES_PER_ROW = 4
# Every block of images makes a whole gradient of the filters, so it needs this many rows for each of their channels.
_MIN_ROWS_PER_CHANNEL = 2
# A stage takes in only kernels that have so many blocks, each with so many rows.
_MIN_BLOCKS_IN_STAGE = 32
_MIN_ROWS_IN_STAGE = 32
_FLOAT32_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Winograd:
    """The rewrite, for vectors of so many `lanes` and a core with `cache_bytes` of its own."""

    lanes: int
    cache_bytes: int

    def __call__(self, primitive: Primitive, inputs: Values) -> Values | None:
        if not isinstance(primitive, Conv) or inputs[0].dtype != np.float32:
            return None
        if not any(self.choose(part.correlation) for part in correlations(primitive, *inputs)):
            return None
        result = convolve(primitive, inputs[0], inputs[1], self._compute)
        needs_exact_zeros = primitive.exact_zeros and primitive.role != "weight"
        return [_with_exact_zeros(primitive, inputs[0], result) if needs_exact_zeros else result]

    def choose(self, c: Correlation) -> Sequence[Cut] | None:
        """The tiles that cost the least, or None if direct sums are about as fast."""
        if c.products < _MIN_PRODUCTS or min(c.channels.size, c.features.size) < self.lanes:
            return None
        direct, *others = choices(c)
        best = min(others, key=lambda cuts: self._cost(c, cuts), default=None)
        return best if best and self._cost(c, best) < _MAX_SHARE_OF_DIRECT_COST * self._cost(c, direct) else None

    def least_cost(self, c: Correlation) -> float:
        """The cost of a correlation, with the tiles that `choose` gives it or with none."""
        return c.groups.size * self._cost(c, self.choose(c) or choices(c)[0])

    def block(self, c: Correlation, cuts: Sequence[Cut]) -> Block:
        """Transformed values are several times the size of the others, so the largest are made a block at a time."""
        batch, tiles, features = c.batch.size, cuts[0].pixel_tiles, c.features.size
        rows_per_image, depth = _rows_and_depth(c, cuts)
        panel = max(_MIN_PANEL_COLUMNS, 2 * self.lanes)
        whole = Block(batch, tiles, features, panel)
        # So many values for each point, group and member fill the cache.
        copies = math.prod(cut.tile.points for cut in cuts) * volume([c.groups, *(slide.member for slide in c.slides)])
        room = self.cache_bytes // (copies * _FLOAT32_BYTES)
        images = next((n for n in _divisors(batch) if n * rows_per_image >= _MIN_ROWS_IN_STAGE), batch)
        fits = max(depth * features, images * rows_per_image * (depth + features)) <= room
        if fits and batch // images >= _MIN_BLOCKS_IN_STAGE:
            return whole._replace(images=images, in_stage=True)
        rows = max(_MIN_ROWS_PER_BLOCK, features // _FEATURES_PER_ROW, room // (depth + features))
        if c.gives_filters:
            rows = max(rows, _MIN_ROWS_PER_CHANNEL * 2 * depth * features // (depth + features))
        if batch * rows_per_image < _MIN_BLOCKS * rows:
            # Every block of features reads all the transformed images, which repays only if the filters are larger.
            repays = depth * features > room and (c.gives_filters or batch * rows_per_image < features)
            widths = [n for n in (2 * panel, panel) if features % n == 0 and features // n >= _MIN_BLOCKS]
            return whole._replace(features=widths[-1 if c.gives_filters else 0]) if repays and widths else whole
        if rows_per_image < 2 * rows:
            return whole._replace(images=max(n for n in _divisors(batch) if n * rows_per_image < 2 * rows))
        least = -(-rows * tiles // rows_per_image)
        return whole._replace(images=1, tiles=min(range(least, 2 * least), key=lambda n: -tiles % n))

    def _compute(self, c: Correlation) -> Value:
        cuts = self.choose(c)
        return transformed(c, cuts, self.block(c, cuts)) if cuts else padding.without_zeros(c)

    def _cost(self, c: Correlation, cuts: Sequence[Cut]) -> float:
        points = math.prod(cut.tile.points for cut in cuts)
        members = volume(slide.member for slide in c.slides)
        rows_per_image, depth = _rows_and_depth(c, cuts)
        rows, columns = c.batch.size * rows_per_image, -(-c.features.size // self.lanes) * self.lanes
        terms = rows if c.gives_filters else depth
        vectors = members * rows * depth * columns / self.lanes * (1 + _OVERHEAD_TERMS_PER_SUM / terms)
        if points == 1:
            slowdown = _DIRECT_FILTERS_SLOWDOWN if c.gives_filters else 1
            return slowdown * padding.share_left(c) * vectors
        image = c.batch.size * c.channels.size
        for cut, slide, index in zip(cuts, c.slides, c.image.point[2:], strict=True):
            copies = slide.member.size if slide.member in index.axes else 1
            image *= index.high - index.low + 1 if cut.tile == DIRECT else cut.pixels * cut.taps * copies
        in_cache = points * members * depth * columns * _FLOAT32_BYTES * 2 <= self.cache_bytes
        each = _PRODUCTS_PER_ELEMENT_IN_CACHE if in_cache else _PRODUCTS_PER_TRANSFORMED_ELEMENT
        transforms = (image + members * rows * columns) * each
        transforms += members * depth * columns * _PRODUCTS_PER_TRANSFORMED_WEIGHT
        return points * (vectors + transforms / self.lanes)


def _with_exact_zeros(conv: Conv, images: Value, result: Value) -> Value:
    """Make the result exactly 0 wherever a filter sees only zeros, as it does on a blank background.

    The rounding errors of the other pixels in the tile would otherwise decide the slope of a ReLU there.
    """
    (batch, channels, *space), groups = images.shape, conv.groups
    in_groups = build.reshape(images, (batch, groups, channels // groups, *space))
    sizes = build.reduce("add", build.apply("abs", in_groups), [2])
    ones = build.full((groups, 1, *conv.weight_shape[2:]), 1, images.dtype)
    window_sum = dataclasses.replace(conv, input_shape=(batch, groups, *conv.input_shape[2:]), weight_shape=ones.shape)
    seen = convolve(window_sum, sizes, ones, padding.without_zeros)
    # A product, unlike a selection, keeps a NaN that came from the filters.
    factors = build.cast(build.apply("ne", seen, 0), result.dtype)
    shape = (batch, groups, result.shape[1] // groups, *result.shape[2:])
    factors = build.reshape(build.spread(factors, shape, [0, 1, *range(3, len(shape))]), result.shape)
    return build.apply("mul", result, factors)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _rows_and_depth(c: Correlation, cuts: Sequence[Cut]) -> tuple[int, int]:
    """The shape of one transformed image, as a matrix for each point."""
    return math.prod(cut.pixels for cut in cuts), c.channels.size * math.prod(cut.taps for cut in cuts)


def choices(c: Correlation) -> list[tuple[Cut, ...]]:
    """Each way to tile a correlation that is accurate enough. The first leaves every axis direct."""
    by_axis = [
        _cuts(pixel.size, tap.size, index.coefficient(pixel), index.coefficient(tap))
        for (pixel, tap, _), index in zip(c.slides, c.image.point[2:], strict=True)
    ]
    return [
        cuts
        for cuts in itertools.product(*by_axis)
        if math.prod(cut.tile.points for cut in cuts) <= _MAX_POINTS_PER_TILE
        and math.prod(toom_cook.amplification(*cut.tile) for cut in cuts if cut.tile != DIRECT) <= _MAX_AMPLIFICATION
    ]


@functools.lru_cache(256)
def _cuts(pixels: int, taps: int, pixel_step: int, tap_step: int) -> list[Cut]:
    """Within one phase of each, a step of the pixel and a step of the tap move equally far in the image."""
    step = math.lcm(pixel_step, tap_step)
    pixel_phases, tap_phases = step // pixel_step, step // tap_step
    per_phase = -(-pixels // pixel_phases), -(-taps // tap_phases)
    cuts = [Cut(DIRECT, pixels, 1, taps, 1)]
    for tile in (Tile(n, points + 1 - n) for points in toom_cook.POINT_COUNTS for n in range(2, points)):
        if tile.pixels <= per_phase[0] and tile.taps <= per_phase[1]:
            cut = Cut(tile, -(-per_phase[0] // tile.pixels), pixel_phases, -(-per_phase[1] // tile.taps), tap_phases)
            if cut.pixels * cut.taps * tile.points < pixels * taps:
                cuts.append(cut)
    return cuts
