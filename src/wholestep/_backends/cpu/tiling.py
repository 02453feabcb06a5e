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

from wholestep._backends.cpu.nests import Level
from wholestep._backends.cpu.processor import L1_BYTES, L1_WAY_BYTES, Processor
from wholestep._base.memory import LINE
from wholestep._compiler.index import Axis, Load, Quotient, volume
from wholestep._compiler.plan import Contraction

_LATENCY = 4  # of a multiply-add, of which two start each cycle, as do two loads
_LOOP = 0.4  # cycles a turn
_STREAMED = 0.25  # for each vector of columns, which comes from the second cache
_INNER_STALLS = 1.15  # the inner form streams twice the bytes from the second cache


@dataclasses.dataclass(frozen=True)
class Tile:
    """`levels` cut some axes of the kernel, and the last of them always. The tile is one element along any other."""

    levels: tuple[Level, ...]
    is_inner: bool
    cycles: float

    def extent(self, axis: Axis) -> int:
        return next((level.runs[0].extent for level in self.levels if level.axis is axis), 1)


def outer_tile(kernel: Contraction, processor: Processor, *, packed: bool = False) -> Tile:
    """The best tile of the outer form. If `packed`, it is as though every operand lay along the last axis."""
    width, columns = processor.lanes(kernel.total.dtype), kernel.axes[-1]
    cuts = _panels(kernel, columns) or [
        Level.cut(columns, n * width) for n in range(1, 9) if (n - 1) * width < columns.size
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
    width = processor.lanes(kernel.total.dtype)
    columns = kernel.axes[-1]
    terms = kernel.total.count // (width if is_inner else 1)
    gathers = [1 if packed or _is_contiguous(operand, columns) else width for operand in kernel.operands]
    tiles = []
    for levels in ((*rows, cut) for cut in cuts for rows in _row_levels(kernel, processor)):
        cycles = 0.0
        for runs in itertools.product(*(level.runs for level in levels)):
            sizes = {level.axis: run.extent for level, run in zip(levels, runs, strict=True)}
            sizes[columns] = sizes[columns] if is_inner else -(-sizes[columns] // width)
            sums = math.prod(sizes.values())
            held = [math.prod(n for axis, n in sizes.items() if axis in x.index.axes) for x in kernel.operands]
            if sums + min(held) + 1 > processor.registers:
                break
            loads = sum(count * gather for count, gather in zip(held, gathers, strict=True))
            misses = 0 if is_inner else sum(_misses(kernel, operand, sizes) for operand in kernel.operands)
            turn = max(sums / 2, loads / 2, _LATENCY) + loads / 20 + sizes[columns] * _STREAMED + misses + _LOOP
            each = terms * turn * _INNER_STALLS + 4 * sums if is_inner else terms * turn + sums
            cycles += (each + 10) * math.prod(run.count for run in runs)
        else:
            untiled = volume(kernel.axes) // volume(level.axis for level in levels)
            copies = math.prod(len(level.runs) for level in levels)  # of the code, each of which takes time to compile
            tiles.append(Tile(levels, is_inner, cycles * untiled * (1 + copies / 100)))
    return min(tiles, key=lambda tile: tile.cycles)


def _misses(kernel: Contraction, operand: Load, sizes: Mapping[Axis, int]) -> int:
    """The rows of a tile that miss the nearest cache on every turn of the sum."""
    if kernel.axes[-1] in operand.index.axes:
        return 0
    rows = tuple([(count, operand.stride_bytes(axis)) for axis, count in sizes.items() if axis in operand.index.axes])
    return _missing_lines(rows, operand.stride_bytes(kernel.total.over[-1]))


@functools.lru_cache(4096)
def _missing_lines(rows: tuple[tuple[int, int], ...], step: int) -> int:
    """`rows` has a count and a stride for each axis, and `step` is the stride of the sum, both in bytes."""
    offsets = {0}
    for count, stride in rows:
        offsets = {offset + row * stride for offset in offsets for row in range(count)}
    lines = {offset // LINE for offset in offsets}
    if step >= LINE:
        return len(lines) - 1  # every turn moves on to new lines, and no tile takes fewer than one
    # Each line lasts for many turns, unless it has to compete with too many others.
    crowds = collections.Counter(line * LINE % L1_WAY_BYTES for line in lines)
    return sum(crowd for crowd in crowds.values() if crowd >= L1_BYTES // L1_WAY_BYTES)


def _row_levels(kernel: Contraction, processor: Processor) -> Iterator[tuple[Level, ...]]:
    """No rows, rows along one axis, or a short axis whole with rows along the one before it."""
    candidates = kernel.axes[:-1][::-1][:3]
    if fixed := [level for axis in candidates for level in _panels(kernel, axis)]:
        yield (fixed[0],)
        return
    yield ()
    for axis in candidates:
        yield from ((level,) for level in _balanced(axis, processor.registers - 2))
    for inner, outer in itertools.pairwise(candidates):
        if inner.size < 8:
            levels = _balanced(outer, (processor.registers - 2) // inner.size)
            yield from ((level, Level.cut(inner, inner.size)) for level in levels)


def _balanced(axis: Axis, most: int) -> list[Level]:
    return list(dict.fromkeys(Level.balanced(axis, extent) for extent in range(2, min(axis.size, most) + 1)))


def _is_contiguous(operand: Load, axis: Axis) -> bool:
    return operand.index.coefficient(axis) in (-1, 0, 1)
