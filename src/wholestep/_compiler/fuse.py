"""Merging kernels, so that what one stores reaches the next in a register.

Three kinds of merge cover what networks need. Kernels over the same points become one with several outputs, and that
is also how a contraction gets its epilogue. A map over the elements of rows joins the kernel that reduced those rows.
And nearby kernels that read the whole of one array, which are called *siblings*, read it in one loop.
"""

import dataclasses
from collections.abc import Collection, Sequence

from wholestep._compiler.axes import Replacements, align
from wholestep._compiler.dependencies import Dependencies
from wholestep._compiler.expr import Buffer, Expr, Op, walk
from wholestep._compiler.forms import form_of, once_per_form
from wholestep._compiler.index import Axis, Load, Reduction, new_axis, volume
from wholestep._compiler.plan import Contraction, Kernel, MapReduce, Step, unique
from wholestep._compiler.storage import MIN_MASK_ELEMENTS

# Larger kernels run out of registers and take long to compile.
_MAX_EXPRESSIONS_PER_KERNEL = 400
_MAX_STORES_PER_KERNEL = 16
# A row of this size stays in the nearest cache between the passes over it.
_MAX_ROW_ELEMENTS = 4096
# Fewer rows than this leave threads idle, unless the work is too small to share anyway.
_MIN_ROWS = 16
# Merging a distant sibling would keep its result alive for a long time.
_MAX_STEPS_BETWEEN_SIBLINGS = 8
_MAX_SIBLINGS_PER_BUFFER = 3
# A contraction's innermost axis is split only into multiples of this, which fill the widest vectors.
_WIDEST_VECTOR_LANES = 16
# An access across the vectors of a tile takes an instruction for each lane.
_MAX_STRIDED_ACCESSES_PER_EPILOGUE = 1
# Each edge tile has a copy of the epilogue, and a long one, such as a random mask's, gains nothing from the registers.
_MAX_OPERATIONS_PER_EPILOGUE = 64


def fuse(steps: Sequence[Step], keep: Collection[Buffer], guarded: Collection[Buffer] = ()) -> list[Step]:
    """Merge what can be merged, and drop the stores that neither a later step nor `keep` needs.

    No write to one of the `guarded` buffers moves ahead of a guard.
    """
    graph: Dependencies[Step] = Dependencies(guarded)
    early = preliminaries(steps)

    def join(first: Step, second: Step) -> Kernel | None:
        if not (isinstance(first, MapReduce | Contraction) and isinstance(second, MapReduce)):
            return None
        joined = _join(first, second) if (first in early) == (second in early) else None
        if joined and first in early:
            early.add(joined)
        return joined

    for step in steps:
        vertex = graph.add(step, step)
        if isinstance(step, MapReduce):
            siblings = [
                reader
                for buffer in step.reads
                for reader in graph.readers[buffer][-_MAX_SIBLINGS_PER_BUFFER:]
                if vertex.rank - reader.rank <= _MAX_STEPS_BETWEEN_SIBLINGS
            ]
            producers = [
                producer
                for producer in vertex.before
                if vertex.rank - producer.rank <= _MAX_STEPS_BETWEEN_SIBLINGS or not _only_makes_masks(producer.item)
            ]
            graph.merge(vertex, producers, join)
            graph.merge(vertex, siblings, join)
    return _without_dead_stores([vertex.item for vertex in graph.ordered()], keep)


def preliminaries(steps: Sequence[Step]) -> set[Step]:
    """The kernels that make one number from the inputs, as a count of labels does, and the maps that feed them.

    Merged with the work on the same rows, they would make whatever needs that number wait for all the rows.
    """
    late: set[Buffer] = set()
    candidates = []
    for step in steps:
        if isinstance(step, MapReduce) and late.isdisjoint(step.reads) and not (step.axes and _reduces(form_of(step))):
            candidates.append(step)
        else:
            late.update(step.writes)
    needed: set[Buffer] = set()
    found: set[Step] = set()
    for kernel in reversed(candidates):
        if not kernel.axes or not needed.isdisjoint(kernel.writes):
            found.add(kernel)
            needed.update(kernel.reads)
    return found


def _reduces(kernel: Kernel) -> bool:
    return any(isinstance(expr, Reduction) for expr in kernel.expressions)


@once_per_form
def _join(first: MapReduce | Contraction, second: MapReduce) -> Kernel | None:
    """One kernel that does the work of both, in the loops of the first, or None if there is no good one."""
    if (
        len(first.expressions) + len(second.expressions) > _MAX_EXPRESSIONS_PER_KERNEL
        or len(first.stores) + len(second.stores) > _MAX_STORES_PER_KERNEL
        or not {*first.reads, *first.writes}.isdisjoint(second.writes)
    ):
        return None
    passed = [load for load in second.loads if load.buffer in first.writes]
    replacements = _align_with_producer(first, second, passed[0]) if passed else _align_siblings(first, second)
    if replacements is None:
        return None
    # The two may have axes in common, so those of the second that are not aligned with the first become new ones.
    loops = [*second.axes, *(axis for store in second.stores for axis in store.inner), *second.expressions]
    own = sorted({axis for axis in loops if type(axis) is Axis}, key=lambda axis: axis.serial)
    separate: Replacements = {axis: new_axis(axis.size) for axis in own if axis not in replacements[1]}
    head, tail = first.substitute(replacements[0]), second.substitute(separate | replacements[1])
    stored = {Load(store.buffer, store.index): store.value for store in head.stores}
    forwarded = {load: stored.get(load) for load in tail.loads if load.buffer in head.writes}
    if None in forwarded.values() or not _fits(head, tail, set(forwarded)):
        return None
    splits_vectors = isinstance(head, Contraction) and head.axes[-1].size < first.axes[-1].size
    if splits_vectors and head.axes[-1].size % _WIDEST_VECTOR_LANES:
        return None
    if isinstance(head, Contraction) and not _suits_tile(tail, head, set(forwarded)):
        return None
    if isinstance(head, MapReduce) and _only_transposes(tail, head):
        return None
    extra = tuple(axis for axis in tail.axes if axis not in head.axes)
    tail = tail.substitute({load: stored[load] for load in forwarded})
    stores = (*head.stores, *(dataclasses.replace(store, inner=extra + store.inner) for store in tail.stores))
    return dataclasses.replace(
        head, stores=stores, origins=unique(head.origins + tail.origins), barriers=head.barriers | tail.barriers
    )


def _only_makes_masks(kernel: Step) -> bool:
    """Such a kernel is there to free the wide array that it compares, so it must not wait for a distant user."""
    masks = all(buffer.dtype.kind == "b" and buffer.size >= MIN_MASK_ELEMENTS for buffer in kernel.writes)
    return masks and any(buffer.dtype.kind == "f" and buffer.size >= MIN_MASK_ELEMENTS for buffer in kernel.reads)


def _align_with_producer(first: Kernel, second: Kernel, load: Load) -> tuple[Replacements, Replacements] | None:
    if not load.index.axes <= {*second.axes, *(axis for store in second.stores for axis in store.inner)}:
        return None  # The second kernel reduces over what the first one stores.
    alignments = (align(store.index, load.index) for store in first.stores if store.buffer is load.buffer)
    return next(filter(None, alignments), None)


def _align_siblings(first: Kernel, second: Kernel) -> tuple[Replacements, Replacements] | None:
    if isinstance(first, Contraction) or [axis.size for axis in first.axes] != [axis.size for axis in second.axes]:
        return None

    def sweeps(kernel: Kernel) -> set[tuple[object, ...]]:
        loads = (load for load in kernel.loads if load.index.axes.issuperset(kernel.axes))
        return {(load.buffer, volume(load.index.axes), *map(load.index.stride, kernel.axes)) for load in loads}

    return ({}, dict(zip(second.axes, first.axes, strict=True))) if sweeps(first) & sweeps(second) else None


def _fits(head: Kernel, tail: Kernel, forwarded: set[Load]) -> bool:
    """Whether `tail`, with its axes aligned, can run inside the loops of `head`."""
    reductions = [expr for expr in tail.expressions if isinstance(expr, Reduction)]
    tail_inner = [store.inner for store in tail.stores if store.inner]
    if isinstance(head, Contraction):
        return set(tail.axes) == set(head.axes) and not reductions and not tail_inner
    extra = tail.axes[len(head.axes) :]
    if set(tail.axes[: len(head.axes)]) != set(head.axes) or (extra and (reductions or tail_inner)):
        return False
    # Stores that share an inner axis run in one loop, so they must share them all.
    nests = {extra, *tail_inner, *(store.inner for store in head.stores)}
    if sum(map(len, nests)) != len({axis for nest in nests for axis in nest}):
        return False
    if extra and not _reduces(head):
        return False
    passes = [volume(extra), *(r.count for r in reductions if not forwarded.isdisjoint(walk([r])))]
    row, rows = max(passes), volume(head.axes)
    return (
        row * rows <= _MAX_ROW_ELEMENTS
        or row == 1
        or (row <= _MAX_ROW_ELEMENTS and rows >= _MIN_ROWS and _is_rowwise(head))
    )


def _suits_tile(tail: Kernel, head: Contraction, forwarded: set[Load]) -> bool:
    """Whether `tail` is better off as an epilogue than in loops of its own, which could follow its layout."""
    if volume(head.axes) <= _MAX_ROW_ELEMENTS:
        return True
    whole = (x for x in tail.accesses if x.index.axes.issuperset(head.axes) and x not in forwarded)
    strided = sum(x.index.stride(axis) not in (-1, 0, 1) for x in whole for axis in head.axes[-1:])
    operations = sum(isinstance(expr, Op) for expr in tail.expressions)
    return strided <= _MAX_STRIDED_ACCESSES_PER_EPILOGUE and operations <= _MAX_OPERATIONS_PER_EPILOGUE


def _only_transposes(tail: Kernel, head: MapReduce) -> bool:
    """Alone, such a copy moves whole vectors. Along the vectors of `head`, it would store each lane by itself."""
    if volume(head.axes) <= _MAX_ROW_ELEMENTS or head.axes[-1].size < _WIDEST_VECTOR_LANES:
        return False
    return all(isinstance(s.value, Load) and s.index.stride(head.axes[-1]) not in (-1, 0, 1) for s in tail.stores)


def _is_rowwise(kernel: Kernel) -> bool:
    """Whether the reductions run along rows in memory. Down a column, neighbouring points would share cache lines."""

    def is_column(load: Expr, reduction: Reduction) -> bool:
        if not isinstance(load, Load) or not load.index.axes.issuperset([*kernel.axes, *reduction.over]):
            return False
        reach = max(abs(load.index.coefficient(axis)) for axis in reduction.over)
        return all(abs(load.index.coefficient(axis)) < reach for axis in kernel.axes)

    reductions = (expr for expr in kernel.expressions if isinstance(expr, Reduction))
    return not any(is_column(load, reduction) for reduction in reductions for load in walk([reduction]))


def _without_dead_stores(steps: list[Step], keep: Collection[Buffer]) -> list[Step]:
    needed = set(keep)
    live: list[Step] = []
    for step in reversed(steps):
        if isinstance(step, Kernel) and not needed.issuperset(step.writes):
            if needed.isdisjoint(step.writes):
                continue
            step = _storing_only(step, *[buffer for buffer in step.writes if buffer in needed])
        needed.update(step.reads)
        live.append(step)
    return live[::-1]


@once_per_form
def _storing_only(kernel: Kernel, *buffers: Buffer) -> Kernel:
    return dataclasses.replace(kernel, stores=tuple(store for store in kernel.stores if store.buffer in buffers))
