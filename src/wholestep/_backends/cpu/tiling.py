"""Choosing the register tile of a contraction: the block of outputs whose sums are kept in registers together.

In the *outer* form, each accumulator is a vector of neighbouring outputs along the kernel's last axis. One operand
is loaded as vectors and the other is broadcast, so 6 x 2 accumulators take 8 loads for 12 multiplies. In the *inner*
form, each accumulator is one output, with vectors along the sum. That suits operands that both lie along the sum,
when there are too few rows to repay packing one, or too few columns to fill a vector.
"""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from wholestep._backends.cpu.caches import Caches
from wholestep._backends.cpu.costs import FMA_LATENCY_CYCLES, FMAS_PER_CYCLE, LOADS_PER_CYCLE
from wholestep._backends.cpu.nests import Level
from wholestep._backends.cpu.processor import Processor
from wholestep._base.memory import LINE
from wholestep._compiler.index import Axis, Quotient, volume
from wholestep._compiler.plan import Contraction
from wholestep._graph.core import DType

# The terms of the cost model. An iteration adds one product to each accumulator.
_LOOP_OVERHEAD_CYCLES = 0.4
_STALL_CYCLES_PER_LOAD = 0.05
_L2_STALL_CYCLES_PER_VECTOR = 0.25
_TILE_OVERHEAD_CYCLES = 10
# These are for a depthwise convolution whose filter has at most so many taps.
_MAX_WINDOW_TERMS = 49
_CYCLES_PER_STREAMED_VECTOR = 2
_CYCLES_PER_RUN = 4
# The outer form only stores an accumulator. The inner form must first add up its lanes.
_STORE_CYCLES_PER_ACCUMULATOR = 1
_HORIZONTAL_CYCLES_PER_ACCUMULATOR = 4
# Each size of edge tile is another copy of the code, which takes time to compile. It must gain this fraction.
_PENALTY_PER_CODE_COPY = 0.01

# The limits of the search.
_MAX_COLUMN_VECTORS = 8
_MAX_ROW_AXES = 3
_MAX_WHOLE_AXIS_SIZE = 7
_OPERAND_REGISTERS = 2
_INNER_FORM_COLUMN_COUNTS = (2, 4)
# In the inner form, terms that do not fill a vector are added one at a time, which only a long sum makes up for.
_MIN_VECTORS_BEFORE_A_REMAINDER = 16


@dataclasses.dataclass(frozen=True)
class Tile:
    """`levels` cut the kernel's last axis and perhaps others. Along any other axis, the tile is one element long."""

    levels: tuple[Level, ...]
    is_inner: bool
    cycles: float

    def extent(self, axis: Axis) -> int:
        return next((level.runs[0].extent for level in self.levels if level.axis is axis), 1)


class _Operand(NamedTuple):
    axes: frozenset[Axis]  # those of the result that it varies along
    stride_bytes: tuple[int, ...]  # along each axis of the result
    sums: tuple[tuple[int, int], ...]  # the size of each summed axis, and the stride along it in bytes
    is_contiguous: bool  # along the result's last axis


class _Geometry(NamedTuple):
    """All that the choice of a tile depends on. Layers of one shape have equal ones, and share one search."""

    axes: tuple[Axis, ...]  # substitutes for the kernel's axes, identified only by size and position
    dtype: DType
    terms: int  # of each sum
    operands: tuple[_Operand, ...]
    panels: tuple[Level, ...]  # an operand that was packed in panels along an axis has fixed the tile's extent there

    @classmethod
    def of(cls, kernel: Contraction) -> "_Geometry":
        substitutes = {axis: Axis(axis.size, position) for position, axis in enumerate(kernel.axes)}
        operands = tuple(
            _Operand(
                frozenset(substitutes[axis] for axis in kernel.axes if axis in load.index.axes),
                tuple(map(load.stride_bytes, kernel.axes)),
                tuple((axis.size, load.stride_bytes(axis)) for axis in kernel.total.over),
                load.index.coefficient(kernel.axes[-1]) in (-1, 0, 1),
            )
            for load in kernel.operands
        )
        quotients = [atom for load in kernel.operands for atom, _ in load.index.terms if isinstance(atom, Quotient)]
        panels = (Level.cut(new, x.divisor) for old, new in substitutes.items() for x in quotients if x.dividend is old)
        return cls(tuple(substitutes.values()), kernel.total.dtype, kernel.total.count, operands, tuple(panels))

    def panels_along(self, axis: Axis) -> list[Level]:
        return [level for level in self.panels if level.axis is axis]


def outer_tile(kernel: Contraction, processor: Processor, *, packed: bool = False) -> Tile:
    """The best tile of the outer form. If `packed`, it is as though every operand lay along the last axis."""
    return _best(kernel, processor, is_inner=False, packed=packed)


def inner_tile(kernel: Contraction, processor: Processor) -> Tile | None:
    width, along = processor.lanes(kernel.total.dtype), kernel.total.over[-1]
    if along.size < width or (along.size % width and along.size < _MIN_VECTORS_BEFORE_A_REMAINDER * width):
        return None
    if any(operand.index.stride(along) != 1 for operand in kernel.operands):
        return None
    return _best(kernel, processor, is_inner=True, packed=True)


def best_tile(kernel: Contraction, processor: Processor) -> Tile:
    return min(
        filter(None, [outer_tile(kernel, processor), inner_tile(kernel, processor)]), key=lambda tile: tile.cycles
    )


def _best(kernel: Contraction, processor: Processor, *, is_inner: bool, packed: bool) -> Tile:
    geometry = _Geometry.of(kernel)
    tile = _search(geometry, processor, is_inner=is_inner, packed=packed)
    levels = tuple(Level(kernel.axes[geometry.axes.index(level.axis)], level.runs) for level in tile.levels)
    return Tile(levels, is_inner, tile.cycles)


@functools.lru_cache(1024)
def _search(geometry: _Geometry, processor: Processor, *, is_inner: bool, packed: bool) -> Tile:
    """The fastest tile that fits in the registers."""
    width, columns, operands = processor.lanes(geometry.dtype), geometry.axes[-1], geometry.operands
    iterations = sum(divmod(geometry.terms, width)) if is_inner else geometry.terms
    gathers = [1 if packed or operand.is_contiguous else width for operand in operands]
    broadcast = [] if is_inner else [operand for operand in operands if columns not in operand.axes]
    has_windows = not (is_inner or broadcast) and geometry.terms <= _MAX_WINDOW_TERMS
    streamed = [operand for operand in operands if has_windows and len(operand.axes) > 1]

    @functools.cache
    def cycles_of(*extents: tuple[Axis, int]) -> float:
        """The cycles of one tile, which are infinite if it needs too many registers. Its columns come last."""
        sizes = dict(extents)
        sizes[columns] = sizes[columns] if is_inner else -(-sizes[columns] // width)
        accumulators = math.prod(sizes.values())
        held = [math.prod([n for axis, n in sizes.items() if axis in operand.axes]) for operand in operands]
        # One operand stays in registers, and the other passes through one more.
        if accumulators + min(held) + 1 > processor.registers:
            return math.inf
        loads = sum(map(operator.mul, held, gathers))
        l1_misses = sum([_l1_misses(geometry, operand, sizes, processor.caches) for operand in broadcast])
        cycles = _tile_cycles(iterations, accumulators, loads, sizes[columns], l1_misses, is_inner=is_inner)
        return cycles + sum([_streaming_cycles(geometry, operand, sizes) for operand in streamed])

    tiles = []
    for cut, rows in itertools.product(_column_levels(geometry, width, is_inner), _row_levels(geometry, processor)):
        levels, cycles = (*rows, cut), 0.0
        for runs in itertools.product(*[level.runs for level in levels]):
            each = cycles_of(*[(level.axis, run.extent) for level, run in zip(levels, runs, strict=True)])
            if each == math.inf:
                break
            cycles += each * math.prod([run.count for run in runs])
        else:
            untiled = volume(geometry.axes) // volume([level.axis for level in levels])
            copies = math.prod([len(level.runs) for level in levels])
            tiles.append(Tile(levels, is_inner, cycles * untiled * (1 + copies * _PENALTY_PER_CODE_COPY)))
    return min(tiles, key=lambda tile: tile.cycles)


def _tile_cycles(
    iterations: int, accumulators: int, loads: int, column_vectors: int, l1_misses: int, *, is_inner: bool
) -> float:
    """The cycles to compute one tile. `loads` and `l1_misses` are counts for one iteration."""
    issue = max(accumulators / FMAS_PER_CYCLE, loads / LOADS_PER_CYCLE, FMA_LATENCY_CYCLES)
    # The inner form streams both operands from the L2 cache, so it does best with a square tile.
    streamed_vectors = loads if is_inner else column_vectors
    stalls = loads * _STALL_CYCLES_PER_LOAD + streamed_vectors * _L2_STALL_CYCLES_PER_VECTOR + l1_misses
    loop = iterations * (issue + stalls + _LOOP_OVERHEAD_CYCLES)
    finishing = _HORIZONTAL_CYCLES_PER_ACCUMULATOR if is_inner else _STORE_CYCLES_PER_ACCUMULATOR
    return loop + accumulators * finishing + _TILE_OVERHEAD_CYCLES


def _streaming_cycles(geometry: _Geometry, operand: _Operand, sizes: Mapping[Axis, int]) -> float:
    """The stalls of one tile whose operands are both vectors, as a depthwise convolution's are.

    Such a kernel waits for memory. So the windows of a tile should overlap, and lie in few and long runs.
    """
    columns = geometry.axes[-1]
    rows = [(n, operand.stride_bytes[geometry.axes.index(a)]) for a, n in sizes.items() if a is not columns]
    runs = len(_offsets((*rows, *operand.sums)))
    return runs * (_CYCLES_PER_RUN + sizes[columns] * _CYCLES_PER_STREAMED_VECTOR)


def _l1_misses(geometry: _Geometry, operand: _Operand, sizes: Mapping[Axis, int], caches: Caches) -> int:
    """The number of a broadcast operand's rows in a tile that miss the L1 cache in every iteration of the sum."""
    rows = [(n, operand.stride_bytes[geometry.axes.index(axis)]) for axis, n in sizes.items() if axis in operand.axes]
    return _missing_lines(tuple(rows), operand.sums[-1][1], caches)


@functools.lru_cache(4096)
def _missing_lines(rows: tuple[tuple[int, int], ...], step: int, caches: Caches) -> int:
    """`rows` has a count and a stride for each axis, and `step` is the stride of the sum, both in bytes."""
    lines = {offset // LINE for offset in _offsets(rows)}
    if step >= LINE:
        return len(lines) - 1  # every iteration moves on to new lines, and no tile takes fewer than one
    # Each line lasts for many iterations, unless it has to compete with too many others.
    lines_per_set = collections.Counter(line * LINE % caches.l1_way_bytes for line in lines)
    return sum(count for count in lines_per_set.values() if count >= caches.l1_ways)


def _offsets(loops: tuple[tuple[int, int], ...]) -> set[int]:
    """The places that loops reach, given the count and the stride of each."""
    offsets = {0}
    for count, stride in loops:
        offsets = {offset + step * stride for offset in offsets for step in range(count)}
    return offsets


def _column_levels(geometry: _Geometry, width: int, is_inner: bool) -> list[Level]:
    """The choices for a tile's columns: a few elements in the inner form, and whole vectors in the outer form."""
    columns = geometry.axes[-1]
    if is_inner:
        return [Level.cut(columns, count) for count in _INNER_FORM_COLUMN_COUNTS if count <= width]
    counts = [n for n in range(1, _MAX_COLUMN_VECTORS + 1) if (n - 1) * width < columns.size]
    return geometry.panels_along(columns) or [Level.cut(columns, n * width) for n in counts]


def _row_levels(geometry: _Geometry, processor: Processor) -> Iterator[tuple[Level, ...]]:
    """The choices for a tile's rows: none, part of one axis, or all of a short axis and part of the one before it."""
    candidates = geometry.axes[:-1][::-1][:_MAX_ROW_AXES]
    if fixed := [level for axis in candidates for level in geometry.panels_along(axis)]:
        yield (fixed[0],)
        return
    yield ()
    for axis in candidates:
        yield from ((level,) for level in _balanced(axis, processor.registers - _OPERAND_REGISTERS))
    for inner, outer in itertools.pairwise(candidates):
        if inner.size <= _MAX_WHOLE_AXIS_SIZE:
            levels = _balanced(outer, (processor.registers - _OPERAND_REGISTERS) // inner.size)
            yield from ((level, Level.cut(inner, inner.size)) for level in levels)


def _balanced(axis: Axis, most: int) -> list[Level]:
    return list(dict.fromkeys(Level.balanced(axis, extent) for extent in range(2, min(axis.size, most) + 1)))
