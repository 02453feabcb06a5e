"""The schedule for contractions: one micro-kernel for matrix products and all three roles of a convolution.

The micro-kernel keeps a tile of sums in registers, runs over the summed axes, and then applies the kernel's stores to
the tile. It knows nothing of filters or transposes: those are only strides in the two loads.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

from wholestep._backends.cpu import costs
from wholestep._backends.cpu.nests import (
    Level,
    Piece,
    Pieces,
    Tasks,
    as_tasks,
    loop,
    nest,
    placed,
    shares,
    wanted_tasks,
    writes,
)
from wholestep._backends.cpu.processor import L1_BYTES, L2_BYTES, Processor
from wholestep._backends.cpu.routine import Prefetch, Prefetching
from wholestep._backends.cpu.tiling import Tile
from wholestep._backends.cpu.vectors import Shuffle, totals
from wholestep._base.memory import LINE
from wholestep._compiler.expr import Buffer, Expr, const, op, substitute, walk
from wholestep._compiler.index import Axis, Index, Load, constant, flatten, new_axis, volume
from wholestep._compiler.loops import Carry, For, Let, Statement, Variable, Write
from wholestep._compiler.plan import Contraction, Store

_UNROLLED_EPILOGUE = 8  # instructions an accumulator; a longer epilogue is a loop over the tile, on the stack
_UNROLLED_MULTIPLIES = 48
_ROW_GROUP = 10  # tiles
_BURST = 16  # lines that may be asked for at once

_Place = dict[Axis, Piece]


def schedule(
    kernel: Contraction, tile: Tile, processor: Processor, read_only: Collection[Buffer], *, threaded: bool
) -> Tasks:
    cut = {level.axis: level for level in tile.levels}
    *outer, columns = (cut.get(axis) or Level.cut(axis, 1) for axis in kernel.axes)
    # Axes that both operands have come first: nothing is reused along them.
    batches = [level for level in outer if all(level.axis in x.index.axes for x in kernel.operands)]
    rows = [level for level in outer if level not in batches]
    wanted = wanted_tasks(tile.cycles) if threaded else 1
    each = wanted // volume(level.axis for level in batches)
    panel = kernel.total.count * tile.extent(columns.axis) * kernel.total.dtype.itemsize
    blocks = -(-columns.turns // max(1, L2_BYTES // 2 // panel))
    leaf = _MicroKernel(kernel, tile, processor)
    if each > 1 and rows and _is_better_shared_by_columns(kernel, read_only):
        levels = [*batches, columns, *rows]
        return as_tasks(levels, shares(levels, wanted), leaf)
    if len(rows) == 1 and panel <= L1_BYTES // 2 and (blocks > 1 or _is_strided(kernel, tile)):
        # A panel of columns stays in the nearest cache while a group of rows takes turns at it.
        group = -(-rows[0].turns // -(-rows[0].turns // _ROW_GROUP))
        taken = dict.fromkeys(batches, 1) | {rows[0]: group} | shares([columns], each * group // rows[0].turns)
        return as_tasks([*batches, columns, *rows], taken, leaf)
    levels = [*batches, *rows, columns]
    if blocks == 1 or not rows:
        return as_tasks(levels, shares(levels, wanted), leaf)
    # A block of columns stays in the second cache while all the rows take turns at it.
    taken = dict.fromkeys(batches, 1) | {columns: -(-columns.turns // blocks)} | shares(rows, each // blocks)
    return as_tasks(levels, taken, leaf)


def _is_better_shared_by_columns(kernel: Contraction, read_only: Collection[Buffer]) -> bool:
    """Every core reads all of one operand. That is dear if others have just written it, as they do with weights.

    Other kernels are shared by rows, so the result of one that is not has to change hands too.
    """
    moved = {False: 0.0, True: 0.0}
    for operand in kernel.operands:
        size = min(volume(operand.index.axes), operand.buffer.size)
        moved[kernel.axes[-1] in operand.index.axes] += size / 4 if operand.buffer in read_only else size
    rows_fit = moved[False] * kernel.total.dtype.itemsize <= L2_BYTES // 2
    return rows_fit and moved[False] + volume(kernel.axes) < moved[True]


def _is_strided(kernel: Contraction, tile: Tile) -> bool:
    """Whether the columns of one tile lie in many separate runs, which the hardware does not fetch ahead."""
    columns, along = kernel.axes[-1], kernel.total.over[-1]
    spans = [abs(x.index.coefficient(along)) for x in kernel.operands if columns in x.index.axes]
    far = max(spans, default=0) > 4 * tile.extent(columns)
    return far and kernel.total.count * columns.size * kernel.total.dtype.itemsize > L1_BYTES


class _MicroKernel:
    def __init__(self, kernel: Contraction, tile: Tile, processor: Processor) -> None:
        self._kernel, self._is_inner = kernel, tile.is_inner
        self._columns = kernel.axes[-1]
        self._width = processor.lanes(kernel.total.dtype)
        epilogue = walk((store.value for store in kernel.stores), lambda expr: expr is not kernel.total)
        items: list[Expr | Store] = [*epilogue, *kernel.stores]
        self._is_rolled = (
            sum(costs.instructions(item, self._columns, self._width) for item in items) > _UNROLLED_EPILOGUE
        )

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
        """Each tile asks for its share of each region: at its start, or else a line or so on each turn of its loop."""
        done, outputs = constant(0), 1  # before this tile, and in it
        for axis in self._kernel.axes:
            done = done * axis.size + pieces[axis].first * outputs
            outputs *= pieces[axis].extent
        for buffer, start, size in self._kernel.regions if isinstance(self._kernel, Prefetching) else ():
            line, last = LINE // buffer.dtype.itemsize, statements[-1]
            first = start + done * size // volume(self._kernel.axes)
            share = -(-outputs * size // volume(self._kernel.axes))
            if share > _BURST * line and isinstance(last, For):
                step = -(-share // last.axis.size)
                hints = [Prefetch(buffer, first + last.axis * step + at) for at in range(0, step, line)]
                statements[-1] = dataclasses.replace(last, body=[*hints[:_BURST], *last.body])
                statements[:0] = [Let(first)]
            else:
                statements[:0] = [Prefetch(buffer, first + at) for at in range(0, share, line)][:_BURST]
        return statements

    def _outer_sums(self, places: Sequence[_Place]) -> tuple[list[Statement], list[Expr]]:
        over = self._kernel.total.over
        return self._sums([_vectors(place) for place in places], [(axis, 1) for axis in over])

    def _inner_sums(self, places: Sequence[_Place]) -> tuple[list[Statement], list[Expr]]:
        *outer, along = self._kernel.total.over
        count = places[0][self._columns].extent
        points = [_vectors({**p, self._columns: one}) for p in places for one in p[self._columns].vectors(1)]
        statements, sums = self._sums(points, [*((axis, 1) for axis in outer), (along, self._width)])
        whole = max(2, 1 << (count - 1).bit_length())
        rows = [totals((sums[at : at + count] * 2)[:whole], self._width) for at in range(0, len(sums), count)]
        return statements, [row if count == whole else Shuffle(row, row, tuple(range(count))) for row in rows]

    def _sums(
        self, points: Sequence[dict[Axis, Index]], over: Sequence[tuple[Axis, int]]
    ) -> tuple[list[Statement], list[Expr]]:
        """A sum for each point, over axes that are each taken some number of elements at a time."""
        turns = [new_axis(axis.size // step) for axis, step in over]
        summed = {axis: Piece(turn * step, step).vector for (axis, step), turn in zip(over, turns, strict=True)}
        pairs = [substitute(self._kernel.operands, {**point, **summed}) for point in points]
        # The operand with fewer distinct loads stays in registers while the other streams past.
        streamed = max((0, 1), key=lambda side: len({pair[side] for pair in pairs}))
        first_use = {load: n for n, load in enumerate(dict.fromkeys(pair[streamed] for pair in pairs))}
        order = sorted(range(len(pairs)), key=lambda n: first_use[pairs[n][streamed]])
        zeros: list[Expr] = [const(0, self._kernel.total.dtype)] * len(pairs)
        statements, sums = _accumulated([pairs[n] for n in order], turns, zeros)
        return statements, [total for _, total in sorted(zip(order, sums, strict=True))]

    def _epilogue(self, place: Pieces, total: Expr) -> list[Statement]:
        stores = placed(self._kernel.stores, {**_vectors(place), self._kernel.total: total})
        return writes(stores)

    def _rolled_epilogue(self, pieces: Pieces, places: Sequence[_Place], sums: Sequence[Expr]) -> list[Statement]:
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
    pairs: Sequence[Sequence[Expr]], turns: Sequence[Axis], sums: list[Expr]
) -> tuple[list[Statement], list[Expr]]:
    """Add the product of each pair to its sum, at every point of `turns`."""
    if not turns:
        return [], [op("fma", a, b, total) for (a, b), total in zip(pairs, sums, strict=True)]
    if volume(turns) * len(pairs) <= _UNROLLED_MULTIPLIES or turns[0].size == 1:
        statements: list[Statement] = []
        for turn in range(turns[0].size):
            now = iter(substitute([x for pair in pairs for x in pair], {turns[0]: constant(turn)}))
            more, sums = _accumulated(list(zip(now, now, strict=True)), turns[1:], sums)
            statements += [*more, *map(Let, sums)]
        return statements, sums
    variables = [Variable(a.dtype, (a.axes | b.axes).difference(turns), object()) for a, b in pairs]
    body, nexts = _accumulated(pairs, turns[1:], list(variables))
    return loop(turns[0], body, list(map(Carry, variables, sums, nexts))), list(variables)


def _vectors(place: Pieces) -> dict[Axis, Index]:
    return {axis: piece.vector for axis, piece in place.items()}
