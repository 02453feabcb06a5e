"""Rewrites that cut a kernel with a few long rows into kernels with enough points to fill a GPU.

Chunks are fixed by the shapes alone and are combined in a fixed order, so a result repeats bit for bit.
"""

import math
from collections.abc import Sequence

from wholestep._backends.gpu.program import Limits
from wholestep._backends.gpu.reductions import UNROLLED, bodies_at, loop_order, ready, unrolled
from wholestep._backends.gpu.rows import by_inner_axes, largest_team, row_length, row_reductions
from wholestep._backends.gpu.threads import FULL_DEVICE, ceil_div, fresh_element
from wholestep._backends.gpu.tiles import ENOUGH_TILES, choose_tiling
from wholestep._compiler.expr import Buffer, Expr, substitute
from wholestep._compiler.index import (
    Axis,
    Index,
    Load,
    Reduction,
    constant,
    counter,
    flatten,
    loop_axes,
    new_axis,
    volume,
)
from wholestep._compiler.plan import Contraction, Kernel, Loops, Store

LONGEST_LOOP = 4096  # turns by one thread: beyond it a sum loses accuracy, and a driver's watchdog draws near
_LEAST_SHARE = 16  # elements for each thread of a chunk
_LEAST_DEPTH = 128  # of a chunk of a contraction
_FEWEST_CHUNKS = 4  # that pay for a second launch


def split_long_rows(kernel: Kernel, limits: Limits) -> list[Kernel]:
    """Kernels that do the same, in each of which a row is short or there are rows enough."""
    if isinstance(kernel, Contraction):
        if (tiling := choose_tiling(kernel, limits)) is None:
            return split_long_rows(Loops(kernel.axes, kernel.stores, kernel.origins), limits)
        depth = kernel.total.count
        chunks = _chunks(min(ENOUGH_TILES // tiling.tiles, depth // _LEAST_DEPTH), depth)
    elif any(store.inner for store in kernel.stores) and not row_reductions(kernel):
        return [part for each in _without_inner_axes(kernel) for part in split_long_rows(each, limits)]
    else:
        team = largest_team(kernel, limits)
        share = ceil_div(row_length(kernel), team)
        chunks = _chunks(min(FULL_DEVICE // (volume(kernel.axes) * team), share // _LEAST_SHARE), share)
    if chunks == 1:
        return [kernel]
    return [part for each in split_rows(kernel, chunks) for part in split_long_rows(each, limits)]


def split_rows(kernel: Kernel, chunks: int) -> list[Kernel]:
    """One step towards shorter rows, for a kernel that has inner axes or row reductions."""
    reductions = ready([x for store in kernel.stores for x in (store.index, store.value)], kernel.axes)
    if not reductions:
        return _without_inner_axes(kernel)
    if len(reductions) < len(row_reductions(kernel)) or any(store.inner for store in kernel.stores):
        return _stored_first(kernel, reductions)
    if reductions[0].count <= UNROLLED:  # its chunks could be as many as its terms, and the row no shorter
        totals = dict(zip(reductions, unrolled(reductions), strict=True))
        return [Loops(kernel.axes, kernel.stores, kernel.origins).substitute(totals)]
    return _in_chunks(kernel, reductions, chunks)


def _chunks(for_parallelism: int, turns: int) -> int:
    return max(for_parallelism if for_parallelism >= _FEWEST_CHUNKS else 1, ceil_div(turns, LONGEST_LOOP))


def _without_inner_axes(kernel: Kernel) -> list[Kernel]:
    return [
        Loops((*kernel.axes, *same[0].inner), tuple(Store(s.buffer, s.index, s.value) for s in same), kernel.origins)
        for same in by_inner_axes(kernel.stores)
    ]


def _stored_first(kernel: Kernel, reductions: Sequence[Reduction]) -> list[Kernel]:
    """A kernel that stores the reductions, and the kernel with loads in their place."""
    axes, _ = _point(kernel, reductions)
    loads = {x: fresh_element(x.dtype, axes) for x in reductions}
    stores = tuple(Store(load.buffer, load.index, x) for x, load in loads.items())
    return [Loops(axes, stores, kernel.origins), kernel.substitute(loads)]


def _in_chunks(kernel: Kernel, reductions: Sequence[Reduction], chunks: int) -> list[Kernel]:
    """Kernels that reduce each chunk, and the kernel with reductions over the chunks in place of the long ones."""
    axes, point = _point(kernel, reductions)
    # A contraction's operands may disagree about which axis is contiguous, so it keeps the order that it came with.
    order = reductions[0].over if isinstance(kernel, Contraction) else loop_order(reductions[0])
    over = [new_axis(axis.size) for axis in order]
    whole = 0  # the outermost axes, which each chunk takes one point of
    while whole < len(over) - 1 and volume(over[: whole + 1]) <= chunks:
        whole += 1
    outer, cut, inner = over[:whole], over[whole], over[whole + 1 :]
    length = _chunk_length(cut.size, chunks // volume(outer))
    full, rest = divmod(cut.size, length)
    shape = [*(axis.size for axis in outer), ceil_div(cut.size, length)]
    partials = [Buffer(x.dtype, math.prod(shape) * volume(axes)) for x in reductions]

    kernels: list[Kernel] = []
    for chunk, size in [(counter(full), length), *([(constant(full), rest)] if rest else [])]:
        within = counter(size)
        at = [*outer, chunk * length + within, *inner]
        if isinstance(kernel, Contraction):
            terms = substitute([kernel.total.body], dict(zip(order, at, strict=True)))
        else:
            terms = bodies_at(reductions, at)
        summed = (*loop_axes([within]), *inner)
        values = [Reduction(x.op, term, summed) if summed else term for x, term in zip(reductions, terms, strict=True)]
        place = flatten([*outer, chunk], shape) * volume(axes) + point
        stores = tuple(Store(buffer, place, value) for buffer, value in zip(partials, values, strict=True))
        parallel = (*outer, *loop_axes([chunk]), *axes)
        if isinstance(kernel, Contraction) and isinstance(values[0], Reduction):
            kernels.append(Contraction(parallel, stores, kernel.origins, values[0]))
        else:
            kernels.append(Loops(parallel, stores, kernel.origins))

    each = new_axis(math.prod(shape))
    totals: dict[Expr, Expr] = {
        x: Reduction(x.op, Load(buffer, each * volume(axes) + point), (each,))
        for x, buffer in zip(reductions, partials, strict=True)
    }
    return [*kernels, Loops(kernel.axes, kernel.stores, kernel.origins).substitute(totals)]


def _point(kernel: Kernel, reductions: Sequence[Reduction]) -> tuple[tuple[Axis, ...], Index]:
    """The kernel's axes that the reductions depend on, and the row-major position along them."""
    axes = tuple(axis for axis in kernel.axes if any(axis in x.axes for x in reductions))
    return axes, flatten(axes, [axis.size for axis in axes])


def _chunk_length(size: int, chunks: int) -> int:
    """About `size / chunks`: a divisor of the size if one is near, since a remainder costs another launch."""
    ideal = ceil_div(size, chunks)
    near = [length for length in range(ceil_div(ideal, 2), ideal + 1) if size % length == 0]
    return max(near, default=ideal)
