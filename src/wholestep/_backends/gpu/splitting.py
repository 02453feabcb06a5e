"""Rewrites that cut a kernel with a few long rows into kernels with enough points to fill a GPU.

Chunks are fixed by the shapes alone and are combined in a fixed order, so a result repeats bit for bit.
"""

from collections.abc import Sequence

from wholestep._backends.gpu.program import Limits
from wholestep._backends.gpu.reductions import MAX_UNROLLED_TERMS, loop_order, ready, unrolled
from wholestep._backends.gpu.rows import by_inner_axes, largest_team, row_length, row_reductions
from wholestep._backends.gpu.threads import FULL_DEVICE, ceil_div, fresh_element
from wholestep._backends.gpu.tiles import ENOUGH_TILES, choose_tiling
from wholestep._compiler.chunking import in_parallel_chunks
from wholestep._compiler.index import Reduction, volume
from wholestep._compiler.plan import Contraction, Kernel, MapReduce, Store

# If one thread runs more iterations than this, its sum loses accuracy, and the driver's watchdog may stop it.
LONGEST_LOOP = 4096
# A chunk must give each of its threads this many elements, and a contraction's chunk must sum this many terms.
_MIN_ELEMENTS_PER_THREAD = 16
_MIN_TERMS_PER_CHUNK = 128
# Fewer chunks than this do not gain enough parallelism to repay a second launch.
_MIN_CHUNKS = 4


def split_long_rows(kernel: Kernel, limits: Limits) -> list[Kernel]:
    """Kernels that do the same, in each of which a row is short or there are rows enough."""
    if isinstance(kernel, Contraction):
        if (tiling := choose_tiling(kernel, limits)) is None:
            return split_long_rows(MapReduce(kernel.axes, kernel.stores, kernel.origins), limits)
        depth = kernel.total.count
        chunks = _chunks(min(ENOUGH_TILES // tiling.tiles, depth // _MIN_TERMS_PER_CHUNK), depth)
    elif any(store.inner for store in kernel.stores) and not row_reductions(kernel):
        return [part for each in _without_inner_axes(kernel) for part in split_long_rows(each, limits)]
    else:
        team = largest_team(kernel, limits)
        per_thread = ceil_div(row_length(kernel), team)
        chunks = _chunks(
            min(FULL_DEVICE // (volume(kernel.axes) * team), per_thread // _MIN_ELEMENTS_PER_THREAD), per_thread
        )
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
    if reductions[0].count <= MAX_UNROLLED_TERMS:
        # So short a reduction could get as many chunks as it has terms, which would leave the row as long as before.
        totals = dict(zip(reductions, unrolled(reductions), strict=True))
        return [MapReduce(kernel.axes, kernel.stores, kernel.origins).substitute(totals)]
    return _in_chunks(kernel, reductions, chunks)


def _chunks(for_parallelism: int, iterations: int) -> int:
    return max(for_parallelism if for_parallelism >= _MIN_CHUNKS else 1, ceil_div(iterations, LONGEST_LOOP))


def _without_inner_axes(kernel: Kernel) -> list[Kernel]:
    return [
        MapReduce(
            (*kernel.axes, *same[0].inner), tuple(Store(s.buffer, s.index, s.value) for s in same), kernel.origins
        )
        for same in by_inner_axes(kernel.stores)
    ]


def _stored_first(kernel: Kernel, reductions: Sequence[Reduction]) -> list[Kernel]:
    """A kernel that stores the reductions, and the kernel with loads in their place."""
    axes = tuple(axis for axis in kernel.axes if any(axis in x.axes for x in reductions))
    loads = {x: fresh_element(x.dtype, axes) for x in reductions}
    stores = tuple(Store(load.buffer, load.index, x) for x, load in loads.items())
    return [MapReduce(axes, stores, kernel.origins), kernel.substitute(loads)]


def _in_chunks(kernel: Kernel, reductions: Sequence[Reduction], chunks: int) -> list[Kernel]:
    """Kernels that reduce each chunk, and the kernel with reductions over the chunks in place of the long ones."""
    # Each chunk should be contiguous in memory. A contraction's operands may disagree about which axis is, so a
    # contraction keeps the order that it came with.
    if not isinstance(kernel, Contraction):
        reordered = {x: Reduction(x.op, x.body, loop_order(x)) for x in reductions}
        kernel, reductions = kernel.substitute(reordered), list(reordered.values())
    parts, combining = in_parallel_chunks(kernel, reductions, chunks)
    return [*parts, combining]
