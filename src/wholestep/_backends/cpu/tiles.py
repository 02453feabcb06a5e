"""The schedule for contractions: one micro-kernel for matrix products and all three roles of a convolution.

The micro-kernel keeps a tile of sums in registers, runs over the summed axes, and then applies the kernel's stores to
the tile. It knows nothing of filters or transposes: those are only strides in the two loads.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

from wholestep._backends.cpu import costs
from wholestep._backends.cpu.caches import Caches
from wholestep._backends.cpu.nests import (
    Level,
    Piece,
    Pieces,
    Run,
    Tasks,
    as_tasks,
    iterations_per_task,
    loop,
    nest,
    placed,
    wanted_tasks,
    writes,
)
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.steps import Prefetch, Prefetching
from wholestep._backends.cpu.tiling import Tile
from wholestep._backends.cpu.vectors import Shuffle, totals
from wholestep._base.memory import LINE
from wholestep._compiler.expr import Buffer, Expr, Op, const, op, substitute, walk
from wholestep._compiler.index import Axis, Index, Load, constant, flatten, new_axis, volume
from wholestep._compiler.loops import Carry, For, Let, Statement, Variable, Write
from wholestep._compiler.plan import Contraction, Store

# An epilogue with more instructions for each accumulator is a loop over a copy of the tile on the stack.
_MAX_UNROLLED_EPILOGUE_INSTRUCTIONS = 8
# That copy would take much of the time of a sum this short, so its epilogue may be twice as long.
_MAX_TERMS_OF_SHORT_SUM = 9
# A sum is written out with no loop if the whole tile then has no more multiplications than this.
_MAX_UNROLLED_MULTIPLIES = 36
# This many tiles of rows use one panel of columns while it is in the L1 cache.
_TILES_PER_ROW_GROUP = 10
# A core has only so many cache misses in flight, and more prefetches than this would stall it.
_MAX_PREFETCHED_LINES = 16
# Reading a buffer that no core writes costs this fraction of reading one that another core has just written.
_READ_ONLY_COST = 1 / 4

_AccumulatorPosition = dict[Axis, Piece]


def schedule(
    kernel: Contraction, tile: Tile, processor: Processor, read_only: Collection[Buffer], *, threaded: bool
) -> Tasks:
    caches = processor.caches
    cut = {level.axis: level for level in tile.levels}
    *outer, columns = (cut.get(axis) or Level.cut(axis, 1) for axis in kernel.axes)
    # Axes that both operands have come first: nothing is reused along them.
    batches = [level for level in outer if all(level.axis in x.index.axes for x in kernel.operands)]
    rows = [level for level in outer if level not in batches]
    wanted = wanted_tasks(tile.cycles) if threaded else 1
    tasks_per_batch = wanted // volume(level.axis for level in batches)
    panel_bytes = kernel.total.count * tile.extent(columns.axis) * kernel.total.dtype.itemsize
    blocks = -(-columns.iterations // max(1, caches.l2_budget_bytes // panel_bytes))
    leaf = _MicroKernel(kernel, tile, processor)
    if tasks_per_batch > 1 and rows and _is_better_shared_by_columns(kernel, read_only, caches):
        levels = [*batches, columns, *rows]
        return as_tasks(levels, iterations_per_task(levels, wanted), leaf)
    if len(rows) == 1 and panel_bytes <= caches.l1_budget_bytes and blocks > 1:
        # A panel of columns stays in the L1 cache while a group of rows uses it.
        group = -(-rows[0].iterations // -(-rows[0].iterations // _TILES_PER_ROW_GROUP))
        taken = (
            dict.fromkeys(batches, 1)
            | {rows[0]: group}
            | iterations_per_task([columns], tasks_per_batch * group // rows[0].iterations)
        )
        return as_tasks([*batches, columns, *rows], taken, leaf)
    levels = [*batches, *rows, columns]
    if blocks == 1 or not rows:
        return as_tasks(levels, iterations_per_task(levels, wanted), leaf)
    # A block of columns stays in the L2 cache while all the rows use it.
    taken = (
        dict.fromkeys(batches, 1)
        | {columns: -(-columns.iterations // blocks)}
        | iterations_per_task(rows, tasks_per_batch // blocks)
    )
    return as_tasks(levels, taken, leaf)


def _is_better_shared_by_columns(kernel: Contraction, read_only: Collection[Buffer], caches: Caches) -> bool:
    """Whether less data moves between cores if each thread takes some columns than if each takes some rows.

    Every core reads the whole of the operand that is not divided. That is expensive if other cores have just written
    it, as they do with weights. Other kernels are divided by rows, so a result divided by columns must move too.
    """
    moved = {"rows": 0.0, "columns": 0.0}  # the elements of the operands that run along each
    for operand in kernel.operands:
        size = min(volume(operand.index.axes), operand.buffer.size)
        side = "columns" if kernel.axes[-1] in operand.index.axes else "rows"
        moved[side] += size * _READ_ONLY_COST if operand.buffer in read_only else size
    rows_fit = moved["rows"] * kernel.total.dtype.itemsize <= caches.l2_budget_bytes
    return rows_fit and moved["rows"] + volume(kernel.axes) < moved["columns"]


class _MicroKernel:
    def __init__(self, kernel: Contraction, tile: Tile, processor: Processor) -> None:
        self._kernel, self._is_inner = kernel, tile.is_inner
        self._columns = kernel.axes[-1]
        self._width = processor.lanes(kernel.total.dtype)
        epilogue = walk((store.value for store in kernel.stores), lambda expr: expr is not kernel.total)
        items: list[Expr | Store] = [*epilogue, *kernel.stores]
        most = _MAX_UNROLLED_EPILOGUE_INSTRUCTIONS * (2 if kernel.total.count <= _MAX_TERMS_OF_SHORT_SUM else 1)
        self._is_rolled = sum(costs.instructions(item, self._columns, self._width) for item in items) > most

    def __call__(self, pieces: Pieces) -> list[Statement]:
        *rows, columns = (pieces[axis] for axis in self._kernel.axes)
        points = itertools.product(*(piece.vectors(1) for piece in rows), columns.vectors(self._width))
        places = [dict(zip(self._kernel.axes, point, strict=True)) for point in points]
        statements, sums = self._inner_sums(places) if self._is_inner else self._outer_sums(places)
        statements = self._with_prefetches(statements, pieces)
        if self._is_rolled and len(places) > 1:
            statements += self._rolled_epilogue(pieces, places, sums)
        else:
            statements += [s for place, total in zip(places, sums, strict=True) for s in self._epilogue(place, total)]
        # The sums fill the registers, so nothing else may be kept from one tile to the next.
        return [For(new_axis(1), statements, span=(constant(0), constant(1)))]

    def _with_prefetches(self, statements: list[Statement], pieces: Pieces) -> list[Statement]:
        """Each tile prefetches its part of each range: at its start, or if that is too much, a little per iteration."""
        done, outputs = constant(0), 1  # the outputs before this tile, and those in it
        for axis in self._kernel.axes:
            done = done * axis.size + pieces[axis].first * outputs
            outputs *= pieces[axis].extent
        for buffer, start, size in self._kernel.ranges if isinstance(self._kernel, Prefetching) else ():
            line, last = LINE // buffer.dtype.itemsize, statements[-1]
            first = start + done * size // volume(self._kernel.axes)
            per_tile = -(-outputs * size // volume(self._kernel.axes))
            if per_tile > _MAX_PREFETCHED_LINES * line and isinstance(last, For):
                step = -(-per_tile // last.axis.size)
                hints = [Prefetch(buffer, first + last.axis * step + at) for at in range(0, step, line)]
                statements[-1] = dataclasses.replace(last, body=[*hints[:_MAX_PREFETCHED_LINES], *last.body])
                statements[:0] = [Let(first)]
            else:
                statements[:0] = [Prefetch(buffer, first + at) for at in range(0, per_tile, line)][
                    :_MAX_PREFETCHED_LINES
                ]
        return statements

    def _outer_sums(self, places: Sequence[_AccumulatorPosition]) -> tuple[list[Statement], list[Expr]]:
        over = self._kernel.total.over
        return self._sums([_vectors(place) for place in places], [(axis, Run(0, 1, axis.size)) for axis in over])

    def _inner_sums(self, places: Sequence[_AccumulatorPosition]) -> tuple[list[Statement], list[Expr]]:
        *outer, along = self._kernel.total.over
        count = places[0][self._columns].extent
        points = [_vectors({**p, self._columns: one}) for p in places for one in p[self._columns].vectors(1)]
        runs, (vectors, left) = [(axis, Run(0, 1, axis.size)) for axis in outer], divmod(along.size, self._width)
        statements, sums = self._sums(points, [*runs, (along, Run(0, self._width, vectors))])
        whole = max(2, 1 << (count - 1).bit_length())
        rows = [totals((sums[at : at + count] * 2)[:whole], self._width) for at in range(0, len(sums), count)]
        rows = [row if count == whole else Shuffle(row, row, tuple(range(count))) for row in rows]
        if not left:
            return statements, rows
        # The terms that do not fill a vector are added in the outer form.
        more, rows = self._sums([*map(_vectors, places)], [*runs, (along, Run(along.size - left, 1, left))], rows)
        return [*statements, *more], rows

    def _sums(
        self, points: Sequence[dict[Axis, Index]], over: Sequence[tuple[Axis, Run]], firsts: Sequence[Expr] = ()
    ) -> tuple[list[Statement], list[Expr]]:
        """A sum for each point, over a run of each of some axes. The sums start from `firsts`, or else from zero."""
        iterations = [new_axis(run.count) for _, run in over]
        summed = {
            axis: Piece(iteration * run.extent + run.start, run.extent).vector
            for (axis, run), iteration in zip(over, iterations, strict=True)
        }

        @functools.cache  # Each operand is the same at many points of a tile.
        def placed_operand(operand: Load, *place: tuple[Axis, Index]) -> Any:
            return substitute([operand], {**dict(place), **summed})[0]

        pairs = [
            [placed_operand(x, *[item for item in point.items() if item[0] in x.axes]) for x in self._kernel.operands]
            for point in points
        ]
        # The operand with fewer distinct loads stays in registers while the other streams past.
        streamed = max((0, 1), key=lambda side: len({pair[side] for pair in pairs}))
        first_use = {load: n for n, load in enumerate(dict.fromkeys(pair[streamed] for pair in pairs))}
        order = sorted(range(len(pairs)), key=lambda n: first_use[pairs[n][streamed]])
        starts = [firsts[n] if firsts else const(0, self._kernel.total.dtype) for n in order]
        product = self._kernel.total.body
        multiply_add = product.name if isinstance(product, Op) and product.name != "mul" else "fma"
        statements, sums = _accumulated(multiply_add, [pairs[n] for n in order], iterations, starts)
        return statements, [total for _, total in sorted(zip(order, sums, strict=True))]

    def _epilogue(self, place: Pieces, total: Expr) -> list[Statement]:
        stores = placed(self._kernel.stores, {**_vectors(place), self._kernel.total: total})
        return writes(stores)

    def _rolled_epilogue(
        self, pieces: Pieces, places: Sequence[_AccumulatorPosition], sums: Sequence[Expr]
    ) -> list[Statement]:
        axes = self._kernel.axes
        shape = [pieces[axis].extent for axis in axes]
        inside = [new_axis(extent) for extent in shape]
        tile = Buffer(self._kernel.total.dtype, volume(inside))

        def index(place: Pieces) -> Index:
            return flatten([place[axis].vector - pieces[axis].first for axis in axes], shape)

        def leaf(within: Pieces) -> list[Statement]:
            parts = (within[axis] for axis in inside)
            place = {a: Piece(pieces[a].first + part.first, part.extent) for a, part in zip(axes, parts, strict=True)}
            return self._epilogue(place, Load(tile, index(place)))

        levels = [*(Level.cut(axis, 1) for axis in inside[:-1]), Level.cut(inside[-1], 2 * self._width, self._width)]
        return [
            *(Write(tile, index(place), total) for place, total in zip(places, sums, strict=True)),
            *nest(levels, leaf),
        ]


def _accumulated(
    multiply_add: str, pairs: Sequence[Sequence[Expr]], iterations: Sequence[Axis], sums: list[Expr]
) -> tuple[list[Statement], list[Expr]]:
    """Add the product of each pair to its sum, at every point of `iterations`."""
    if not iterations:
        return [], [op(multiply_add, a, b, total) for (a, b), total in zip(pairs, sums, strict=True)]
    if volume(iterations) * len(pairs) <= _MAX_UNROLLED_MULTIPLIES or iterations[0].size == 1:
        statements: list[Statement] = []
        for iteration in range(iterations[0].size):
            now = iter(substitute([x for pair in pairs for x in pair], {iterations[0]: constant(iteration)}))
            more, sums = _accumulated(multiply_add, list(zip(now, now, strict=True)), iterations[1:], sums)
            statements += [*more, *map(Let, sums)]
        return statements, sums
    variables = [Variable(a.dtype, (a.axes | b.axes).difference(iterations), object()) for a, b in pairs]
    body, nexts = _accumulated(multiply_add, pairs, iterations[1:], list(variables))
    return loop(iterations[0], body, list(map(Carry, variables, sums, nexts))), list(variables)


def _vectors(place: Pieces) -> dict[Axis, Index]:
    return {axis: piece.vector for axis, piece in place.items()}
