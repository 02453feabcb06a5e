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
from collections.abc import Iterator, Mapping

from wholestep._backends.cpu.caches import Caches
from wholestep._backends.cpu.costs import FMA_LATENCY_CYCLES, FMAS_PER_CYCLE, LOADS_PER_CYCLE
from wholestep._backends.cpu.nests import Level
from wholestep._backends.cpu.processor import Processor
from wholestep._base.memory import LINE
from wholestep._compiler.index import Axis, Load, Quotient, volume
from wholestep._compiler.plan import Contraction

# The terms of the cost model. An iteration adds one product to each accumulator.
_LOOP_OVERHEAD_CYCLES = 0.4
_STALL_CYCLES_PER_LOAD = 0.05
_L2_STALL_CYCLES_PER_COLUMN_VECTOR = 0.25
_TILE_OVERHEAD_CYCLES = 10
# The outer form only stores an accumulator. The inner form must first add up its lanes.
_STORE_CYCLES_PER_ACCUMULATOR = 1
_HORIZONTAL_CYCLES_PER_ACCUMULATOR = 4
# The inner form streams twice the bytes from the L2 cache.
_INNER_FORM_SLOWDOWN = 1.15
# Each size of edge tile is another copy of the code, which takes time to compile. It must gain this fraction.
_PENALTY_PER_CODE_COPY = 0.01

# The limits of the search.
_MAX_COLUMN_VECTORS = 8
_MAX_ROW_AXES = 3
_MAX_WHOLE_AXIS_SIZE = 7
_OPERAND_REGISTERS = 2


@dataclasses.dataclass(frozen=True)
class Tile:
    """`levels` cut the kernel's last axis and perhaps others. Along any other axis, the tile is one element long."""

    levels: tuple[Level, ...]
    is_inner: bool
    cycles: float

    def extent(self, axis: Axis) -> int:
        return next((level.runs[0].extent for level in self.levels if level.axis is axis), 1)


def outer_tile(kernel: Contraction, processor: Processor, *, packed: bool = False) -> Tile:
    """The best tile of the outer form. If `packed`, it is as though every operand lay along the last axis."""
    width, columns = processor.lanes(kernel.total.dtype), kernel.axes[-1]
    cuts = _panels(kernel, columns) or [
        Level.cut(columns, n * width) for n in range(1, _MAX_COLUMN_VECTORS + 1) if (n - 1) * width < columns.size
    ]
    return _best(kernel, processor, cuts, is_inner=False, packed=packed)


def inner_tile(kernel: Contraction, processor: Processor) -> Tile | None:
    width, along = processor.lanes(kernel.total.dtype), kernel.total.over[-1]
    if along.size % width or any(operand.index.stride(along) != 1 for operand in kernel.operands):
        return None
    cuts = [Level.cut(kernel.axes[-1], count) for count in (2, 4) if count <= width]
    return _best(kernel, processor, cuts, is_inner=True, packed=True)


def best_tile(kernel: Contraction, processor: Processor) -> Tile:
    return min(
        filter(None, [outer_tile(kernel, processor), inner_tile(kernel, processor)]), key=lambda tile: tile.cycles
    )


def _panels(kernel: Contraction, axis: Axis) -> list[Level]:
    """An operand that was packed in panels along `axis` has fixed the tile's extent there."""
    atoms = (atom for operand in kernel.operands for atom, _ in operand.index.terms)
    return [Level.cut(axis, atom.divisor) for atom in atoms if isinstance(atom, Quotient) and atom.dividend is axis]


def _best(kernel: Contraction, processor: Processor, cuts: list[Level], *, is_inner: bool, packed: bool) -> Tile:
    """The fastest tile that fits in the registers, with one of `cuts` for its columns."""
    width = processor.lanes(kernel.total.dtype)
    columns = kernel.axes[-1]
    iterations = kernel.total.count // (width if is_inner else 1)
    gathers = [1 if packed or _is_contiguous(operand, columns) else width for operand in kernel.operands]
    tiles = []
    for levels in ((*rows, cut) for cut in cuts for rows in _row_levels(kernel, processor)):
        cycles = 0.0
        for runs in itertools.product(*(level.runs for level in levels)):
            sizes = {level.axis: run.extent for level, run in zip(levels, runs, strict=True)}
            sizes[columns] = sizes[columns] if is_inner else -(-sizes[columns] // width)
            accumulators = math.prod(sizes.values())
            held = [math.prod(n for axis, n in sizes.items() if axis in x.index.axes) for x in kernel.operands]
            # One operand stays in registers, and the other passes through one more.
            if accumulators + min(held) + 1 > processor.registers:
                break
            loads = sum(count * gather for count, gather in zip(held, gathers, strict=True))
            l1_misses = 0 if is_inner else sum(_l1_misses(kernel, x, sizes, processor.caches) for x in kernel.operands)
            each = _tile_cycles(iterations, accumulators, loads, sizes[columns], l1_misses, is_inner=is_inner)
            cycles += each * math.prod(run.count for run in runs)
        else:
            untiled = volume(kernel.axes) // volume(level.axis for level in levels)
            copies = math.prod(len(level.runs) for level in levels)
            tiles.append(Tile(levels, is_inner, cycles * untiled * (1 + copies * _PENALTY_PER_CODE_COPY)))
    return min(tiles, key=lambda tile: tile.cycles)


def _tile_cycles(
    iterations: int, accumulators: int, loads: int, column_vectors: int, l1_misses: int, *, is_inner: bool
) -> float:
    """The cycles to compute one tile. `loads` and `l1_misses` are counts for one iteration."""
    issue = max(accumulators / FMAS_PER_CYCLE, loads / LOADS_PER_CYCLE, FMA_LATENCY_CYCLES)
    stalls = loads * _STALL_CYCLES_PER_LOAD + column_vectors * _L2_STALL_CYCLES_PER_COLUMN_VECTOR + l1_misses
    loop = iterations * (issue + stalls + _LOOP_OVERHEAD_CYCLES)
    if is_inner:
        return loop * _INNER_FORM_SLOWDOWN + accumulators * _HORIZONTAL_CYCLES_PER_ACCUMULATOR + _TILE_OVERHEAD_CYCLES
    return loop + accumulators * _STORE_CYCLES_PER_ACCUMULATOR + _TILE_OVERHEAD_CYCLES


def _l1_misses(kernel: Contraction, operand: Load, sizes: Mapping[Axis, int], caches: Caches) -> int:
    """The number of rows of a tile that miss the L1 cache in every iteration of the sum."""
    if kernel.axes[-1] in operand.index.axes:
        return 0
    rows = tuple([(count, operand.stride_bytes(axis)) for axis, count in sizes.items() if axis in operand.index.axes])
    return _missing_lines(rows, operand.stride_bytes(kernel.total.over[-1]), caches)


@functools.lru_cache(4096)
def _missing_lines(rows: tuple[tuple[int, int], ...], step: int, caches: Caches) -> int:
    """`rows` has a count and a stride for each axis, and `step` is the stride of the sum, both in bytes."""
    offsets = {0}
    for count, stride in rows:
        offsets = {offset + row * stride for offset in offsets for row in range(count)}
    lines = {offset // LINE for offset in offsets}
    if step >= LINE:
        return len(lines) - 1  # every iteration moves on to new lines, and no tile takes fewer than one
    # Each line lasts for many iterations, unless it has to compete with too many others.
    lines_per_set = collections.Counter(line * LINE % caches.l1_way_bytes for line in lines)
    return sum(count for count in lines_per_set.values() if count >= caches.l1_ways)


def _row_levels(kernel: Contraction, processor: Processor) -> Iterator[tuple[Level, ...]]:
    """The choices for a tile's rows: none, part of one axis, or all of a short axis and part of the one before it."""
    candidates = kernel.axes[:-1][::-1][:_MAX_ROW_AXES]
    if fixed := [level for axis in candidates for level in _panels(kernel, axis)]:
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


def _is_contiguous(operand: Load, axis: Axis) -> bool:
    return operand.index.coefficient(axis) in (-1, 0, 1)
