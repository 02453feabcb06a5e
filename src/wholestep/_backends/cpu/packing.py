"""Copying an array into panels of columns, in the order in which a kernel will read it, where that repays the copy.

A contraction's operand is packed when it is transposed or misaligned, or when a tile's part of it is too scattered to
stay in cache. A table that is gathered from, or scattered to, is packed when it is too large for the cache, and the
kernel then finishes one panel before the next.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from wholestep._backends.cpu import tiling
from wholestep._backends.cpu.caches import Caches
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.steps import Local, Stage
from wholestep._base.memory import LINE
from wholestep._compiler.axes import coalesce
from wholestep._compiler.expr import Buffer, substitute, walk
from wholestep._compiler.forms import once_per_form
from wholestep._compiler.index import (
    Axis,
    Clamp,
    Index,
    Load,
    Parameter,
    Reduction,
    clamp,
    combine,
    constant,
    counter,
    flatten,
    loop_axes,
    new_axis,
    position,
    volume,
)
from wholestep._compiler.plan import Contraction, Kernel, MapReduce, Repeat, Repetition, Scatter, Step, Store

# A while loop gives no count, and most run long enough to repay packing their constants once.
_ASSUMED_WHILE_ITERATIONS = 32
_COPY_CYCLES_PER_ELEMENT = 0.5
# A copy repays itself only if the kernel reads each element this often. How often depends on what the copy saves.
_MIN_READS_IF_SCATTERED = 4
_MIN_READS_IF_SCATTERED_IN_L2 = 12
_MIN_READS_IF_MISALIGNED = 8
_MIN_READS_OF_TABLE = 32
# The hardware prefetches rows that are closer together than this.
_MIN_SCATTERED_STRIDE_BYTES = 4 * LINE
# A copy reads this many rows of its source side by side.
_ROWS_PER_COPY_GROUP = 32
# The widths to try for a table's panels. A panel must fit in the L2 cache. The odd ones suit a table that is a little
# wider than a round size, and would otherwise need one more panel.
_VECTORS_PER_TABLE_PANEL = (8, 4, 2, 9, 5)
# Each panel reads all the indices again, which costs as much as this many more vectors in each row.
_VECTORS_PER_PANEL_OVERHEAD = 2


class _Loop(NamedTuple):
    """The stage or the loop round a kernel. Outside any, there is one iteration."""

    is_stage: bool
    iterations: int
    writes: Collection[Buffer]


def pack(steps: Sequence[Step], processor: Processor, loop: Stage | Repetition | None = None) -> list[Step]:
    """Insert the copies. One that is the same in every iteration of `loop` is left for `hoist_invariants` to move."""
    packed: list[Step] = []
    iterations = loop.count if isinstance(loop, Stage | Repeat) else _ASSUMED_WHILE_ITERATIONS if loop else 1
    writes = set(loop.writes if loop else ())
    for step in steps:
        if isinstance(step, Kernel):
            written = [buffer for buffer in step.buffers if buffer in writes]
            packed += _with_copies(step, processor, isinstance(loop, Stage), iterations, *written)
        else:
            inner = step if isinstance(step, Stage | Repetition) else None
            packed.append(step.with_bodies([pack(body, processor, inner) for body in step.bodies]))
    return packed


@once_per_form
def _with_copies(
    kernel: Kernel, processor: Processor, is_stage: bool, iterations: int, *writes: Buffer
) -> list[Kernel]:
    loop = _Loop(is_stage, iterations, writes)
    if isinstance(kernel, Contraction):
        kernels = _pack_operands(kernel, processor, loop)
    else:
        *copies, rest = _pack_vector(kernel, loop)
        kernels = [*copies, *_pack_table(rest, processor, loop)]
    return [coalesce(k if k is kernel else dataclasses.replace(k, origins=kernel.origins)) for k in kernels]


def _iterations_unchanged(load: Load, loop: _Loop) -> int:
    """The number of iterations of the loop over which a load gives the same values."""
    if any(isinstance(axis, Parameter) for axis in load.axes):
        return 1
    buffers = (expr.buffer for expr in walk([load]) if isinstance(expr, Load))
    if any(isinstance(buffer, Local) or buffer in loop.writes for buffer in buffers):
        return 1
    return loop.iterations


def _pack_operands(kernel: Contraction, processor: Processor, loop: _Loop) -> Sequence[Kernel]:
    if not kernel.axes or kernel.looks_up:
        return [kernel]
    tile, columns = tiling.outer_tile(kernel, processor, packed=True), kernel.axes[-1]
    copies: list[Kernel] = []
    loads: dict[Load, Load] = {}
    copying = 0.0
    for operand in kernel.operands:
        cut = [level.axis for level in tile.levels if level.axis in operand.index.axes]
        repeats = _iterations_unchanged(operand, loop)
        is_local = loop.is_stage and repeats == 1
        reads = math.prod(-(-a.size // tile.extent(a)) for a in kernel.axes if a not in operand.index.axes) * repeats
        transposed = columns in cut and operand.index.coefficient(columns) != 1 and reads > 1
        is_near = kernel.total.count * operand.stride_bytes(kernel.total.over[-1]) <= processor.caches.l2_budget_bytes
        scattered = (
            len(cut) == 1
            and reads >= (_MIN_READS_IF_SCATTERED_IN_L2 if is_near else _MIN_READS_IF_SCATTERED)
            and _is_scattered(operand, kernel, tile.extent(cut[0]), processor.caches)
        )
        misaligned = (
            cut == [columns] and reads >= _MIN_READS_IF_MISALIGNED and _is_misaligned(operand, kernel, tile, processor)
        )
        if not (transposed or scattered or misaligned):
            continue
        if found := _panels(kernel, operand, cut[-1], tile.extent(cut[-1]), Local if is_local else Buffer):
            copies += found[0]
            loads[operand] = found[1]
            copying += found[1].buffer.size * _COPY_CYCLES_PER_ELEMENT / repeats
    inner = tiling.inner_tile(kernel, processor)
    if inner and inner.cycles < tile.cycles + copying:
        return [kernel]
    return [*copies, kernel.substitute(loads)]


def _is_scattered(operand: Load, kernel: Contraction, extent: int, caches: Caches) -> bool:
    """Whether one tile's part of the operand is in more lines than the L1 cache can hold."""
    stride = operand.stride_bytes(kernel.total.over[-1])
    if stride < _MIN_SCATTERED_STRIDE_BYTES or stride <= 2 * extent * operand.dtype.itemsize:
        return False
    return kernel.total.count * max(LINE, math.gcd(stride, caches.l1_way_bytes)) > caches.l1_bytes


def _is_misaligned(operand: Load, kernel: Contraction, tile: tiling.Tile, processor: Processor) -> bool:
    """Whether the operand's rows are long, and such that their vectors lie across two cache lines."""
    is_long = kernel.axes[-1].size > tile.extent(kernel.axes[-1])
    return is_long and operand.stride_bytes(kernel.total.over[-1]) % processor.vector_bytes != 0


def _panels(
    kernel: Contraction, operand: Load, axis: Axis, extent: int, kind: type[Buffer]
) -> tuple[list[MapReduce], Load] | None:
    """Kernels that lay the operand out as [other axes, panel, summed axes, place in panel], and its new load."""
    others = [a for a in kernel.axes if a is not axis and a in operand.index.axes]
    summed = [a for a in kernel.total.over if a in operand.index.axes]
    point: list[Index] = [*summed]
    own = combine((a, operand.index.coefficient(a)) for a in (*others, *summed))
    if volume([*others, *summed, axis]) > own.high - own.low + abs(operand.index.coefficient(axis)) * axis.size:
        # The windows of a convolution overlap, so it is the pixels under them that are copied.
        step = math.gcd(*(c for _, c in own.terms))
        pixel = new_axis((own.high - own.low) // step + 1)
        if pixel.size * axis.size > 2 * operand.buffer.size:
            return None
        operand = Load(operand.buffer, operand.index - own + pixel * step + own.low)
        others, summed, point = [], [pixel], [(own - own.low) // step]
    shape = [*(a.size for a in others), -(-axis.size // extent), *(a.size for a in summed), extent]
    buffer = kind(operand.dtype, math.prod(shape))
    index, new_index = (flatten([*others, axis // extent, *at, axis % extent], shape) for at in (summed, point))
    whole, left = divmod(axis.size, extent)
    copies = []
    for panels, first, count in ((whole, 0, extent), (1, whole * extent, left)):
        if panels and count:
            panel, place = counter(panels), counter(count)
            places: dict[Axis, Index] = {axis: panel * extent + place + first}
            order = [*others, panel, *summed, place]
            if summed and operand.index.coefficient(axis) == 1:
                # The copy takes a few rows of the source at a time, so that both sides move through whole lines.
                rows = max(n for n in range(1, _ROWS_PER_COPY_GROUP + 1) if summed[-1].size % n == 0)
                group, row = counter(summed[-1].size // rows), counter(rows)
                places[summed[-1]] = group * rows + row
                order = [*others, *summed[:-1], group, panel, row, place]
            source, at = substitute([operand, index], places)
            copies.append(MapReduce(loop_axes(order), (Store(buffer, at, source),), ()))
    return copies, Load(buffer, new_index)


def _pack_vector(kernel: Kernel, loop: _Loop) -> list[Kernel]:
    """Copy a vector that every point reads across its layout, as a dense layer reads one flattened image."""
    copies: list[Kernel] = []
    loads: dict[Load, Load] = {}
    if volume(kernel.axes) >= _MIN_READS_IF_SCATTERED and not loop.is_stage:
        for total in (expr for expr in kernel.expressions if isinstance(expr, Reduction) and len(expr.over) > 1):
            for load in (x for x in total.body.args if isinstance(x, Load) and x.axes == set(total.over)):
                if load.index.stride(total.over[-1]) != 1:
                    index = flatten(total.over, [axis.size for axis in total.over])
                    loads[load] = Load(Buffer(load.dtype, total.count), index)
                    copies.append(MapReduce(total.over, (Store(loads[load].buffer, index, load),), ()))
    return [*copies, kernel.substitute(loads)]


def _pack_table(kernel: Kernel, processor: Processor, loop: _Loop) -> Sequence[Kernel]:
    if isinstance(kernel, Scatter) and len(kernel.stores) > 1:
        return [kernel]
    if not kernel.axes or any(store.inner for store in kernel.stores if not isinstance(kernel, Scatter)):
        return [kernel]
    columns, scatters = kernel.axes[-1], isinstance(kernel, Scatter)
    accesses = [a for a in (kernel.stores if scatters else kernel.loads) if _is_row_of_table(a, columns)]
    if not accesses or (loop.is_stage and _iterations_unchanged(Load(accesses[0].buffer, constant(0)), loop) == 1):
        return [kernel]
    table = accesses[0].buffer
    accesses = [access for access in accesses if access.buffer is table]
    rows, lanes = table.size // columns.size, processor.lanes(table.dtype)
    widths = [n * lanes for n in _VECTORS_PER_TABLE_PANEL if columns.size > n * lanes]
    widths = [n for n in widths if rows * n * table.dtype.itemsize <= processor.caches.l2_budget_bytes]
    if not (scatters or set(kernel.reads).isdisjoint(kernel.writes)):
        # An update in place must not be made twice, so its panels cannot overlap.
        widths = [n for n in widths if columns.size % n == 0]
    width = min(widths, key=lambda n: -(-columns.size // n) * (n + _VECTORS_PER_PANEL_OVERHEAD * lanes), default=None)
    counts = (volume(a.index.axes) for a in accesses)  # in a stage, that includes the blocks
    if (
        width is None
        or table.bytes <= processor.caches.l2_budget_bytes
        or sum(counts) < _MIN_READS_OF_TABLE * table.size
    ):
        return [kernel]
    panel, row, place = new_axis(-(-columns.size // width)), counter(rows), new_axis(width)
    packed = Buffer(table.dtype, panel.size * rows * width)
    # The last panel ends at the last column. Where it overlaps the one before, the two store the same bits.
    column = clamp(position(panel * width, np.dtype(np.int64)), columns.size - width + 1) + place

    def moved(row: Index) -> Load:
        return Load(packed, (panel * rows + row) * width + place)

    plain, loops = Load(table, row * columns.size + column), loop_axes([panel, row, place])
    copy_in = MapReduce(loops, (Store(packed, moved(row).index, plain),), ())
    new = {access: moved((access.index - columns) // columns.size) for access in accesses}
    if scatters:
        (store,) = kernel.stores
        kernel = dataclasses.replace(kernel, stores=(Store(packed, new[store].index, store.value, store.inner),))
    kernel = kernel.substitute({**({} if scatters else new), columns: column})
    kernel = dataclasses.replace(kernel, axes=(panel, *(axis for axis in kernel.axes if axis is not panel)))
    return [copy_in, kernel, *([MapReduce(loops, (Store(table, plain.index, moved(row)),), ())] if scatters else [])]


def _is_row_of_table(access: Load | Store, columns: Axis) -> bool:
    rest = access.index - columns
    is_gathered = any(
        isinstance(atom, Clamp) and not all(isinstance(a, Parameter) for a in atom.axes) for atom in rest.args or [rest]
    )
    whole_rows = all(n % columns.size == 0 for n in (access.buffer.size, rest.offset, *(c for _, c in rest.terms)))
    return is_gathered and whole_rows and columns not in rest.axes
