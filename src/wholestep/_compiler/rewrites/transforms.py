"""The graph of Winograd's algorithm for one correlation, once its tiles and blocks have been chosen.

The pixels and taps along a spatial axis are cut into tiles. Both operands are transformed tile by tile, one matrix
product is made for each interpolation point, and a third transform gives the result. The phases of a stride, and the
pieces of a long filter, act as more channels. The phases of a dilation act as more pixels.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from wholestep._compiler import toom_cook
from wholestep._compiler.expr import substitute
from wholestep._compiler.index import Axis, Index, constant, flatten, new_axis, volume
from wholestep._compiler.primitives import Assemble, Contract, Region, TileTransform, new_axes, parallel_scan, window
from wholestep._compiler.rewrites.correlation import Correlation, Operand, channels_first, crop
from wholestep._graph import build
from wholestep._graph.core import Value, Values

# This many weights for each point stay in cache while the rows of a product pass by.
_MAX_REREAD_WEIGHTS = 2**15


class Tile(NamedTuple):
    """How many pixels and taps along one axis are multiplied together."""

    pixels: int
    taps: int

    @property
    def points(self) -> int:
        return self.pixels + self.taps - 1


DIRECT = Tile(1, 1)


class Cut(NamedTuple):
    """The sizes of the loops along one spatial axis. A pixel or a tap has a tile, a place in it, and a phase."""

    tile: Tile
    pixel_tiles: int
    pixel_phases: int
    tap_tiles: int
    tap_phases: int

    @property
    def pixels(self) -> int:
        return self.pixel_tiles * self.pixel_phases

    @property
    def taps(self) -> int:
        return self.tap_tiles * self.tap_phases


class Block(NamedTuple):
    """What one thread takes through all the steps at once, so that the transformed values stay in its cache.

    It has so many images, tiles of the first spatial axis, and features. Channels lie in panels of the width `panel`.
    The blocks are the iterations of a loop. If they are `in_stage`, they are instead the outermost axis of every
    kernel, so that the back end can join them to the same images' work in the layers before and after.
    """

    images: int
    tiles: int
    features: int
    panel: int
    in_stage: bool = False


@dataclasses.dataclass(frozen=True)
class _Transform:
    """Each matrix turns one of the axes `inputs` into one of `outputs`. The result lies in memory in `order`."""

    matrices: Sequence[toom_cook.Matrix]
    inputs: Sequence[Axis]
    outputs: Sequence[Axis]
    order: Sequence[Axis]
    is_spaced: bool = True

    def __call__(self, x: Operand) -> Operand:
        source = dict(zip(self.outputs, self.inputs, strict=True))
        tiles = window(x.array, [source.get(axis, axis) for axis in self.order], x.point)
        along = tuple(map(self.order.index, self.outputs))
        return Operand(
            TileTransform(along, tuple(self.matrices), along[-1] if self.is_spaced else None)(tiles), self.order
        )


def transformed(c: Correlation, cuts: Sequence[Cut], block: Block) -> Value:
    """The result of the correlation."""
    return _Algorithm(c, cuts, block).result()


class _Algorithm:
    def __init__(self, c: Correlation, cuts: Sequence[Cut], block: Block) -> None:
        self._c, self._cuts = c, cuts
        self._points = new_axes([cut.tile.points for cut in cuts if cut.tile != DIRECT])
        tiles = [block.tiles, *(cut.pixel_tiles for cut in cuts[1:])]
        self._pixels = [new_axes((n, cut.tile.pixels, cut.pixel_phases)) for n, cut in zip(tiles, cuts, strict=True)]
        self._taps = [new_axes((cut.tap_tiles, cut.tile.taps, cut.tap_phases)) for cut in cuts]
        self._images = new_axis(block.images)
        self._features = _in_panels(block.features, block.panel)
        self._rows = [axis for tile, _, phase in self._pixels for axis in (tile, phase)]
        self._channels = _in_panels(c.channels.size, block.panel)
        self._depth = [*(axis for tile, _, phase in self._taps for axis in (tile, phase)), *self._channels]
        self._shared = [*(slide.member for slide in c.slides), c.groups]
        self._outer = new_axis(c.batch.size // block.images if block.in_stage else 1)
        images, strip, features = self._grid = (
            new_axis(c.batch.size // block.images // self._outer.size),
            new_axis(-(-cuts[0].pixel_tiles // block.tiles)),
            new_axis(c.features.size // block.features),
        )
        digits = {
            c.batch: [images, self._outer, self._images],
            c.features: [features, *self._features],
            c.channels: self._channels,
        }
        for slide, pixel, tap in zip(c.slides, self._pixels, self._taps, strict=True):
            digits |= {slide.pixel: [strip, *pixel] if slide is c.slides[0] else pixel, slide.tap: tap}
        whole = {axis: flatten(parts, [part.size for part in parts]) for axis, parts in digits.items()}
        whole = dict(zip(whole, substitute(list(whole.values()), _zeros(self._grid, 1)), strict=True))
        self._image, self._factor = c.image.at(whole).bordered(), c.factor.at(whole).bordered()

    def result(self) -> Value:
        c, (images, strip, features) = self._c, self._grid
        if c.gives_filters:
            taps = list(itertools.chain(*self._taps))
            order = [self._outer, c.groups, *self._features, *taps, *self._channels]
            axes = [images, strip, *order[:2], features, *order[2:]]
            parts = window(self._blocks(order), axes, [*self._grid, *order])
            filters = build.reduce("add", parts, (0, 1, 2)) if volume(axes[:3]) > 1 else parts
            return crop(channels_first(filters, (*c.shape[:2], *map(volume, self._taps))), c.shape)
        places = [[*pixel, slide.member] for pixel, slide in zip(self._pixels, c.slides, strict=True)]
        space = list(itertools.chain(*places))
        order = [self._outer, self._images, *space, c.groups, *self._features]
        axes = [images, self._outer, self._images, strip, *space, c.groups, features, *self._features]
        shape = (*c.shape[:2], strip.size * volume(places[0]), *map(volume, places[1:]))
        return crop(channels_first(window(self._blocks(order), axes, [*self._grid, *order]), shape), c.shape)

    def _blocks(self, order: Sequence[Axis]) -> Value:
        """The result in whole tiles, over the grid of blocks and then `order`."""
        image, interpolate, windows = self._interpolation()
        steps: list[tuple[Operand, Callable[[Operand], Operand]]]
        steps = [(image, interpolate), (self._factor, self._evaluated)]
        # An operand that is the same for all blocks is transformed just once.
        is_cut = [any(axis in index.axes for index in x.point for axis in self._grid) for x, _ in steps]
        operands = [x if cut else transform(x) for (x, transform), cut in zip(steps, is_cut, strict=True)]
        atoms = ([atom for index in x.point for atom, _ in index.terms] for x in operands)
        own = [[axis for axis in found if isinstance(axis, Axis) and axis not in self._grid] for found in atoms]

        def block(*slices: Value) -> Values:
            parts = iter(slices)
            image, factor = (
                transform(Operand(next(parts), axes)) if cut else x
                for x, axes, (_, transform), cut in zip(operands, own, steps, is_cut, strict=True)
            )
            return [self._finishing(order)(self._products(image.at(windows), factor)).array]

        if not any(is_cut):
            return build.reshape(block()[0], [axis.size for axis in (*self._grid, *order)])
        xs = [
            window(x.array, [*self._grid, *axes], x.point)
            for x, axes, cut in zip(operands, own, is_cut, strict=True)
            if cut
        ]
        return parallel_scan(block, tuple(axis.size for axis in self._grid), xs)[0]

    def _interpolation(self) -> tuple[Operand, _Transform, dict[Axis, Index]]:
        """The image and its transform.

        Along a direct axis the windows overlap, so it is the pixels under them that are stored. The last result has
        the index into each such axis.
        """
        c, point = self._c, list(self._image.point)
        rows: list[Axis] = []
        depth: list[Axis] = []
        windows: dict[Axis, Index] = {}
        for axis, (cut, pixel, tap) in enumerate(zip(self._cuts, self._pixels, self._taps, strict=True), 2):
            if cut.tile == DIRECT:
                (within,) = substitute([point[axis]], _zeros(self._grid))
                rows.append(new_axis(within.high - within.low + 1))
                windows[rows[-1]] = within - within.low
                point[axis] = point[axis] - windows[rows[-1]] + rows[-1]
            else:
                rows += pixel[::2]
                depth += tap[::2]
        members = [slide.member for slide in c.slides if any(slide.member in index.axes for index in point)]
        inputs = new_axes([axis.size for axis in self._points])
        places = _zeros(self._places(self._taps)) | dict(zip(self._places(self._pixels), inputs, strict=True))
        matrices = [toom_cook.interpolation(axis.size) for axis in inputs]
        order = self._by_panel(rows, [*members, c.groups, *depth, *self._channels])
        return Operand(self._image.array, point).at(places), _Transform(matrices, inputs, self._points, order), windows

    def _evaluated(self, factor: Operand) -> Operand:
        if self._c.gives_filters:
            places = self._places(self._pixels)
            order = self._by_panel(self._rows, [self._c.groups, *self._features])
        else:
            places, (panel, column) = self._places(self._taps), self._features
            order = [*self._points, *self._shared, panel, *self._depth, column]
            # Filters may lie in any order. A copy reads them in theirs, and spares the transform any gather.
            packed = [*self._shared, panel, *places, *self._depth, column]
            shape = tuple(axis.size for axis in packed)
            copy = Assemble(shape, (Region.dense(shape),), 1, tuple(range(len(shape))))
            factor = Operand(copy(window(factor.array, packed, factor.point)), packed)
        return _Transform(self._matrices(places, of_taps=not self._c.gives_filters), places, self._points, order)(
            factor
        )

    def _products(self, image: Operand, factor: Operand) -> Operand:
        c, (panel, column), summed = self._c, self._features, self._depth
        if c.gives_filters:
            kept, summed = (
                [*self._points, c.groups, panel, *self._depth[:-1], column, self._depth[-1]],
                [self._images, *self._rows],
            )
        elif volume([*self._depth, panel, column]) > _MAX_REREAD_WEIGHTS:
            # The products run in the order of their results, so large filters are read just once.
            kept = [*self._points, *self._shared, panel, self._images, *self._rows, column]
        else:
            kept = [*self._points, *self._shared, self._images, *self._rows, panel, column]
        kept = [self._outer, *kept]
        windows = [window(x, [*kept, *summed], point) for x, point in (image, factor)]
        return Operand(Contract(len(summed), spaced=len(self._points))(*windows), kept)

    def _finishing(self, order: Sequence[Axis]) -> _Transform:
        """The transform of the products."""
        places = self._places(self._taps if self._c.gives_filters else self._pixels)
        matrices = map(toom_cook.transposed, self._matrices(places, of_taps=self._c.gives_filters))
        return _Transform(list(matrices), self._points, places, order, is_spaced=False)

    def _matrices(self, places: Sequence[Axis], *, of_taps: bool) -> list[toom_cook.Matrix]:
        """The filters are the smaller array, so their transform takes the extra multiplications of the scale."""
        sizes = zip(self._points, places, strict=True)
        return [toom_cook.evaluation(point.size, place.size, is_scaled=of_taps) for point, place in sizes]

    def _by_panel(self, rows: Sequence[Axis], columns: Sequence[Axis]) -> list[Axis]:
        """The order in memory of transformed images, in which a register tile reads them without a jump."""
        return [self._outer, *self._points, *columns[:-1], self._images, *rows, columns[-1]]

    def _places(self, digits: Sequence[Sequence[Axis]]) -> list[Axis]:
        """For each axis that is transformed, the place of a pixel or a tap in its tile."""
        return [place for (_, place, _), cut in zip(digits, self._cuts, strict=True) if cut.tile != DIRECT]


def _zeros(axes: Sequence[Axis], up_to_size: float = float("inf")) -> dict[Axis, Index]:
    return {axis: constant(0) for axis in axes if axis.size <= up_to_size}


def _in_panels(size: int, width: int) -> list[Axis]:
    """The axes for the panel and for the place in it. There is just one panel, unless all can be full."""
    return new_axes((size // width, width) if size % width == 0 else (1, size))
