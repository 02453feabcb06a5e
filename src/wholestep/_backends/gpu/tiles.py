"""The schedule for contractions: a workgroup computes a tile of the result, and each thread a block of that.

Every contraction is treated as a batch of matrix products. The rows, the columns and the summed depth are each a
list of axes numbered row-major, which makes a convolution in any role an implicit product with no copy of its input.
A workgroup walks along the depth in slabs, which it stages in workgroup memory.
"""

import dataclasses
from collections.abc import Sequence

from wholestep._backends.gpu.panels import Extent, Panel, shared_elements
from wholestep._backends.gpu.program import Barrier, Limits, Unrolled
from wholestep._backends.gpu.threads import (
    Body,
    as_value,
    below,
    ceil_div,
    define_point,
    named,
    only_if,
    power_of_two,
    variable,
)
from wholestep._compiler.expr import Expr, const, op, substitute
from wholestep._compiler.index import Axis, Load, constant, new_axis, unflatten, volume
from wholestep._compiler.loops import Carry, For, Let, Statement, Write
from wholestep._compiler.plan import Contraction, bordered_load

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

    a: Expr
    b: Expr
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
    a, b = kernel.total.body.args
    if not (bordered_load(a) and bordered_load(b)):  # A cut has left only the border of one.
        return None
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
    while (shared_elements(height, slab) + shared_elements(width, slab)) * a.dtype.itemsize > limits.shared_bytes:
        if slab == 1:
            return None
        slab //= 2
    return Tiling(a, b, batch, rows, columns, kernel.total.over, height, width, slab, down, across)


def schedule_tiles(kernel: Contraction, tiling: Tiling, limits: Limits) -> Body:
    group, thread = new_axis(tiling.tiles), new_axis(tiling.down * tiling.across)
    batch, tile_row, tile_column = unflatten(group, tiling.grid)
    statements = define_point(tiling.batch, batch)
    top = named(tile_row, tiling.grid[1], statements) * tiling.height
    left = named(tile_column, tiling.grid[2], statements) * tiling.width
    depth = Extent(tiling.depth, tiling.slab)
    a = Panel(tiling.a, Extent(tiling.rows, tiling.height), top, depth, thread, limits, statements)
    b = Panel(tiling.b, Extent(tiling.columns, tiling.width), left, depth, thread, limits, statements)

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


def _accumulate(
    panels: Sequence[Panel],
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
    multiply = Unrolled(step, (), list(map(Carry, running, totals, sums)))
    carries += [Carry(total, const(0, dtype), x) for total, x in zip(totals, running, strict=True)]
    statements.append(For(slab, [*body, Barrier(), multiply, Barrier()], carries))
    return list(totals)


def _tile_side(length: int, most: int) -> int:
    """The longest side that wastes little work past the edge of an axis of that length, or else `_MIN_SIDE`."""
    side = min(most, power_of_two(length))
    while side > _MIN_SIDE and length < _MIN_USEFUL_FRACTION * side * ceil_div(length, side):
        side //= 2
    return side


def _pick(which: Axis, values: Sequence[Expr]) -> Expr:
    picked = values[0]
    for number, value in enumerate(values[1:], 1):
        picked = op("select", op("eq", as_value(which), number), value, picked)
    return picked
