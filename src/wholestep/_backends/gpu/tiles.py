"""The schedule for contractions: a workgroup computes a tile of the result, and each thread a block of that.

Every contraction is treated as a batch of matrix products. The rows, the columns and the summed depth are each a
list of axes numbered row-major, which makes a convolution in any role an implicit product with no copy of its input.
A workgroup walks along the depth in slabs, which it stages in workgroup memory.
"""

import dataclasses
from collections.abc import Sequence

from wholestep._backends.gpu.program import Barrier, Limits
from wholestep._backends.gpu.threads import (
    WARP,
    Body,
    as_value,
    below,
    ceil_div,
    define_point,
    named,
    only_if,
    power_of_two,
    variable,
    within,
)
from wholestep._compiler.expr import Buffer, Expr, const, op, substitute
from wholestep._compiler.index import Axis, Index, Load, combine, constant, new_axis, unflatten, volume
from wholestep._compiler.loops import Carry, For, Let, Statement, Write
from wholestep._compiler.plan import Contraction

# This gives about two tiles to each multiprocessor of a large GPU.
ENOUGH_TILES = 256
# Medium tiles are still worth their reuse when there are only this many.
_MIN_MEDIUM_TILES = ENOUGH_TILES // 4
# With fewer rows or columns than this, too little is reused to repay copying the operands to workgroup memory.
_MIN_ROWS_AND_COLUMNS = 4
# A sum with this many terms is cut into chunks to make more workgroups, so its tiles need not shrink.
_MIN_CHUNKED_TERMS = 512
# The sides of a tile, in elements. A larger tile reuses more of what it loads, but makes fewer workgroups.
_LARGE_SIDE, _MEDIUM_SIDE, _SMALL_SIDE, _MIN_SIDE = 128, 64, 32, 16
_MAX_THREADS_ACROSS = 16
# The terms of the sum that one slab holds. Large tiles take thinner slabs, to use the same workgroup memory.
_SLAB_TERMS, _LARGE_TILE_SLAB_TERMS = 16, 8
# At least this fraction of the tiles along an axis must lie inside the result.
_MIN_USEFUL_FRACTION = 3 / 4


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`a` is [batch, rows, depth] and `b` is [batch, depth, columns]. Tiles and slabs are powers of two."""

    a: Load
    b: Load
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    height: int
    width: int
    slab: int
    down: int  # the threads down a tile, each of which has `height // down` rows of registers
    across: int  # the threads across a tile

    @property
    def grid(self) -> tuple[int, int, int]:
        return volume(self.batch), ceil_div(volume(self.rows), self.height), ceil_div(volume(self.columns), self.width)

    @property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]


def choose_tiling(kernel: Contraction, limits: Limits) -> Tiling | None:
    """None for a contraction that is better run as a plain reduction, such as a depthwise convolution."""
    a, b = kernel.operands
    if kernel.axes and kernel.axes[-1] in a.axes:
        a, b = b, a  # neighbouring threads take neighbouring columns, so those must be what the stores run along
    rows = tuple(axis for axis in kernel.axes if axis not in b.axes)
    columns = tuple(axis for axis in kernel.axes if axis in b.axes and axis not in a.axes)
    batch = tuple(axis for axis in kernel.axes if axis in a.axes and axis in b.axes)
    m, n, k = volume(rows), volume(columns), kernel.total.count
    if min(m, n) < _MIN_ROWS_AND_COLUMNS:
        return None

    def tiles(side: int) -> int:
        return volume(batch) * ceil_div(m, side) * ceil_div(n, side)

    if tiles(_LARGE_SIDE) >= ENOUGH_TILES:
        side = _LARGE_SIDE
    elif tiles(_MEDIUM_SIDE) >= _MIN_MEDIUM_TILES or k >= _MIN_CHUNKED_TERMS:
        side = _MEDIUM_SIDE
    else:
        side = _SMALL_SIDE
    side = min(side, limits.threads)
    width = _tile_side(n, side)
    height = _tile_side(m, 2 * side if width < side <= _MEDIUM_SIDE else side)
    across = min(width, _MAX_THREADS_ACROSS, limits.threads)
    down = min(height, limits.threads // across)
    slab = min(power_of_two(k), _LARGE_TILE_SLAB_TERMS if side == _LARGE_SIDE else _SLAB_TERMS)
    while slab > 1 and slab * (_pitch(height, slab) + _pitch(width, slab)) * a.dtype.itemsize > limits.shared_bytes:
        slab //= 2
    if slab * (_pitch(height, slab) + _pitch(width, slab)) * a.dtype.itemsize > limits.shared_bytes:
        return None
    return Tiling(a, b, batch, rows, columns, kernel.total.over, height, width, slab, down, across)


def schedule_tiles(kernel: Contraction, tiling: Tiling) -> Body:
    group, thread = new_axis(tiling.tiles), new_axis(tiling.down * tiling.across)
    batch, tile_row, tile_column = unflatten(group, tiling.grid)
    statements = define_point(tiling.batch, batch)
    top = named(tile_row, tiling.grid[1], statements) * tiling.height
    left = named(tile_column, tiling.grid[2], statements) * tiling.width
    a = _Panel(tiling.a, tiling.rows, top, tiling.height, tiling, thread, statements)
    b = _Panel(tiling.b, tiling.columns, left, tiling.width, tiling, thread, statements)

    # A thread's rows are adjacent, so that it can read them as one vector, which its warp shares. Its columns are
    # interleaved with its neighbours', so that a warp reads distinct banks and stores adjacent elements.
    tall, wide = tiling.height // tiling.down, tiling.width // tiling.across
    first_row = named(thread // tiling.across, tiling.down, statements) * tall
    first_column = named(thread % tiling.across, tiling.across, statements)
    step = new_axis(min(tiling.slab, volume(tiling.depth)))
    products = [
        (a.staged(step, first_row + i), b.staged(step, first_column + j * tiling.across))
        for i in range(tall)
        for j in range(wide)
    ]
    totals = _accumulate((a, b), step, products, tiling, statements)

    # The epilogue is printed once, in loops. When a compiler unrolls them, the choice among the totals folds away.
    i, j = new_axis(tall), new_axis(wide)
    row, column = top + first_row + i, left + first_column + j * tiling.across
    in_row = [_pick(i, totals[each::wide]) for each in range(wide)]
    roots = substitute([x for s in kernel.stores for x in (s.index, s.value)], {kernel.total: _pick(j, in_row)})
    writes = [Write(store.buffer, roots[2 * n], roots[2 * n + 1]) for n, store in enumerate(kernel.stores)]
    element = [*define_point(tiling.columns, column), *map(Let, roots), *writes]
    each_column = For(j, only_if([below(column, volume(tiling.columns))], element))
    whole_row = [*define_point(tiling.rows, row), *map(Let, in_row), each_column]
    statements.append(For(i, only_if([below(row, volume(tiling.rows))], whole_row)))
    return Body(group, thread, statements, (a.shared, b.shared))


class _Panel:
    """One operand's part of a tile, and the elements of each slab that this thread brings into workgroup memory."""

    def __init__(
        self,
        load: Load,
        axes: Sequence[Axis],
        start: Index,
        length: int,
        tiling: Tiling,
        thread: Axis,
        statements: list[Statement],
    ) -> None:
        self._load, self._depth, self._thread = load, tiling.depth, thread
        self._pitch = _pitch(length, tiling.slab)
        self._elements = length * tiling.slab
        self.shared = Buffer(load.dtype, tiling.slab * self._pitch)
        along_depth = _stride(load, tiling.depth[-1]) < _stride(load, axes[-1])
        self._places = []  # (step along the depth, place along the tile)
        for first in range(0, self._elements, thread.size):
            element = (thread + first) % self._elements
            if along_depth:
                self._places.append((element % tiling.slab, element // tiling.slab))
            else:
                self._places.append((element // length, element % length))
        places = dict.fromkeys(place for _, place in self._places)
        self._offsets = {place: self._offset(axes, start + place, statements) for place in places}
        self._rest = load.index - self._part([*axes, *tiling.depth])

    def fetch(self, start: Index, statements: list[Statement]) -> list[Expr]:
        """This thread's elements of the slab at `start`. Past the end of the sum they are zeros."""
        steps = dict.fromkeys(step for step, _ in self._places)
        offsets = {step: self._offset(self._depth, start + step, statements) for step in steps}
        values = []
        for step, place in self._places:
            value: Expr = Load(self._load.buffer, self._rest + self._offsets[place] + offsets[step])
            inside = below(start + step, volume(self._depth))
            values.append(value if inside is None else op("select", inside, value, 0))
        return values

    def stage(self, values: Sequence[Expr]) -> list[Statement]:
        places = (step * self._pitch + place for step, place in self._places)
        writes = [Write(self.shared, place, value) for place, value in zip(places, values, strict=True)]
        return only_if([below(self._thread, self._elements)], writes)

    def staged(self, step: Index, place: Index) -> Load:
        return Load(self.shared, step * self._pitch + place)

    def _part(self, axes: Sequence[Axis]) -> Index:
        return combine((axis, self._load.index.coefficient(axis)) for axis in axes)

    def _offset(self, axes: Sequence[Axis], flat: Index, statements: list[Statement]) -> Index:
        """What the point of `axes` at that row-major position adds to the operand's index."""
        part = self._part(axes)
        digits = unflatten(named(within(flat, volume(axes)), volume(axes), statements), [axis.size for axis in axes])
        offset = combine((digit, part.coefficient(axis)) for axis, digit in zip(axes, digits, strict=True))
        return named(offset - part.low, part.high - part.low + 1, statements) + part.low


def _accumulate(
    panels: Sequence[_Panel],
    step: Axis,
    products: Sequence[tuple[Load, Load]],
    tiling: Tiling,
    statements: list[Statement],
) -> list[Expr]:
    """Sum the products over every slab. The next slab is fetched before this one is used, to hide the wait."""
    dtype, slab = tiling.a.dtype, new_axis(ceil_div(volume(tiling.depth), tiling.slab))
    body: list[Statement] = []
    carries: list[Carry] = []
    for panel in panels:
        first = panel.fetch(constant(0), statements)
        if slab.size == 1:
            body += panel.stage(first)
            continue
        held = [variable(dtype) for _ in first]
        body += panel.stage(held)
        coming = panel.fetch((slab + 1) * tiling.slab, body)
        body += map(Let, coming)
        carries += map(Carry, held, first, coming)
    totals, running = ([variable(dtype) for _ in products] for _ in range(2))
    sums = [op("fma", a, b, x) for x, (a, b) in zip(running, products, strict=True)]
    multiply = For(step, (), list(map(Carry, running, totals, sums)))
    carries += [Carry(total, const(0, dtype), x) for total, x in zip(totals, running, strict=True)]
    statements.append(For(slab, [*body, Barrier(), multiply, Barrier()], carries))
    return list(totals)


def _tile_side(length: int, most: int) -> int:
    """The longest side that wastes little work past the edge of an axis of that length, or else `_MIN_SIDE`."""
    side = min(most, power_of_two(length))
    while side > _MIN_SIDE and length < _MIN_USEFUL_FRACTION * side * ceil_div(length, side):
        side //= 2
    return side


def _pitch(length: int, slab: int) -> int:
    """The distance between a slab's steps, padded so that a warp that stores along the depth hits every bank once."""
    return length + WARP // slab if slab > 1 else length


def _stride(load: Load, axis: Axis) -> int:
    return abs(load.index.coefficient(axis)) or load.buffer.size


def _pick(which: Axis, values: Sequence[Expr]) -> Expr:
    picked = values[0]
    for number, value in enumerate(values[1:], 1):
        picked = op("select", op("eq", as_value(which), number), value, picked)
    return picked
