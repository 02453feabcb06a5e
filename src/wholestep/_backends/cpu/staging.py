"""Running consecutive kernels over one block of rows at a time, while that block is in cache.

A kernel joins a stage in one of two ways. Its outermost axis is cut into the blocks. Or the outermost axis of its sums
is: each chunk of blocks then adds to totals of its own, and the rest of the kernel runs after the stage. What passes
between the kernels must be *sliced*: block n touches only the n-th of equal slices of the buffer. A buffer that nothing
else touches shrinks to one slice for each thread. So a batch goes forward and backward with no barrier between layers.

If the rows have no suitable divisor, those that the blocks leave over run after the stage, in kernels of their own.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from wholestep._backends.cpu import costs, sums
from wholestep._backends.cpu.caches import Caches
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.steps import Local, Stage, block_counter
from wholestep._compiler import chunking
from wholestep._compiler.axes import coalesce
from wholestep._compiler.dependencies import Dependencies
from wholestep._compiler.expr import Buffer, op, walk
from wholestep._compiler.forms import once_per_form
from wholestep._compiler.fuse import preliminaries
from wholestep._compiler.index import Axis, Index, Load, Parameter, Reduction, constant, counter, position, volume
from wholestep._compiler.plan import Contraction, Kernel, MapReduce, ParallelRepeat, Plan, Step, Store, all_steps

# With fewer blocks than this, a stage leaves threads idle.
_MIN_BLOCKS = 32
# A stage with less work than this gains too little from the cache to repay its smaller kernels.
_MIN_CYCLES_PER_STAGE = 100_000
# Rows that are left over need a second copy of every kernel, and a stage with less work does not repay compiling it.
_MIN_CYCLES_PER_UNEVEN_STAGE = 2_000_000
# A number of blocks that divides the rows is taken if it is within this factor of the best number.
_BLOCK_COUNT_TOLERANCE = 2
# Where no divisor decides it, a block has a multiple of this many rows, which fill whole tiles and vectors.
_PREFERRED_BLOCK_MULTIPLE = 24
# Each block loads and stores its partial sums, so smaller blocks waste time.
_MIN_TERMS_PER_BLOCK = 48
# Each chunk of blocks has totals of its own. A sum with more than `_FEW_TOTALS` needs more terms to repay them.
_MIN_TERMS_PER_CHUNK = 256
_FEW_TOTALS = 1024
# Every block reads the whole of a shared operand, such as a weight. The further away it is, the more rows must use it.
_MIN_ROWS_IF_SHARED_IN_L1 = 12
_MIN_ROWS_IF_SHARED_IN_L2 = 24
_MIN_ROWS_IF_SHARED_IN_MEMORY = 128
# If vectors run along a kernel's only axis, as they do in sums of columns, each block needs this much of that axis.
_MIN_OUTPUTS_PER_BLOCK = 16
# The L2 cache should hold this many times what one kernel touches in a block, to leave room for the other kernels.
_BLOCKS_PER_L2_CACHE = 4


@dataclasses.dataclass(frozen=True)
class _Member:
    """A kernel that can be part of a stage."""

    kernel: Kernel
    sums: Sequence[Reduction]  # empty if the kernel's own outermost axis is cut
    most_blocks: int

    @property
    def axis(self) -> Axis:
        return self.sums[0].over[0] if self.sums else self.kernel.axes[0]

    @property
    def accesses(self) -> Sequence[Load | Store]:
        """The loads and stores that happen within the stage."""
        if not self.sums:
            return self.kernel.accesses
        return [expr for expr in walk(chunking.terms(self.sums)) if isinstance(expr, Load)]


@dataclasses.dataclass(frozen=True)
class _Group:
    """Kernels that will become one stage. The fields named `after` describe what runs when the stage has ended."""

    members: tuple[Kernel, ...]
    rows: int  # it divides every member's axis, so a row may be several points of one
    most_blocks: int
    cycles: float
    sliced_bytes: int  # the most that one kernel touches of what the blocks divide among them
    shared_bytes: int  # and of what every block touches
    sliced: Mapping[Buffer, bool]  # for each buffer that the stage touches, whether every access is sliced
    written: frozenset[Buffer]
    read_after: frozenset[Buffer]
    written_after: frozenset[Buffer]


@dataclasses.dataclass(frozen=True)
class _Cut:
    """`blocks` blocks of `length` rows each, and then the rows that are left."""

    rows: int
    blocks: int
    length: int

    @property
    def left(self) -> int:
        return self.rows - self.blocks * self.length


def form_stages(plan: Plan, processor: Processor) -> list[Step]:
    users = collections.Counter([*plan.inputs, *plan.outputs])
    for step in all_steps(plan.steps):
        # A loop or a branch has a buffer of its own, which no kernel of a stage slices.
        users.update(() if step.bodies else {*step.reads, *step.writes})
    return _staged(plan.steps, users, set(plan.inputs).intersection(plan.outputs), processor)


def _staged(
    steps: Sequence[Step], users: Mapping[Buffer, int], donated: Collection[Buffer], processor: Processor
) -> list[Step]:
    graph: Dependencies[_Group | Step] = Dependencies(donated)
    apart = preliminaries(steps)
    for step in steps:
        if isinstance(step, MapReduce | Contraction) and step not in apart and (group := _group(step, processor)):
            vertex = graph.add(step, group)
            graph.merge(vertex, list(vertex.before), _join)
        elif isinstance(step, ParallelRepeat):  # it becomes a stage itself
            graph.add(step, step)
        else:
            graph.add(step, step.with_bodies([_staged(body, users, (), processor) for body in step.bodies]))
    staged: list[Step] = []
    for item in (vertex.item for vertex in graph.ordered()):
        if isinstance(item, Step):
            staged.append(item)
        elif cut := _best_cut(item, processor.caches):
            staged += _stage(item, cut, users, processor.caches)
        else:
            staged += item.members
    return staged


def _member(kernel: Kernel, caches: Caches) -> _Member | None:
    """How a kernel can be cut into blocks, or None if it cannot be cut into enough of them."""
    if (group := next(iter(sums.long_sums(kernel, _MIN_BLOCKS * _MIN_TERMS_PER_BLOCK)), None)) is not None:
        terms = group[0].count
        has_many_totals = volume(group[0].axes) > _FEW_TOTALS and terms < costs.MAX_THREADS * _MIN_TERMS_PER_CHUNK
        # Terms that are looked up would otherwise come from beyond the cache, once for each tile.
        has_many_totals &= not (isinstance(kernel, Contraction) and kernel.looks_up)
        member = _Member(kernel, group, terms // (_MIN_TERMS_PER_CHUNK if has_many_totals else _MIN_TERMS_PER_BLOCK))
        if _can_be_cut(member.axis.size, member.most_blocks):
            return member
    if not kernel.axes:
        return None
    most = kernel.axes[0].size
    if isinstance(kernel, Contraction):
        # An operand that every block reads whole must be used by enough rows each time.
        for shared in (x for x in kernel.operands if not x.index.coefficient(kernel.axes[0])):
            rows = volume(axis for axis in kernel.axes if axis not in shared.index.axes)
            most = min(most, rows // _min_rows_per_block(shared.buffer, caches))
    sums_columns = any(len(x.axes) > 1 and x.index.coefficient(kernel.axes[0]) == 1 for x in kernel.loads)
    if len(kernel.axes) == 1 and (isinstance(kernel, Contraction) or sums_columns):
        most = min(most, kernel.axes[0].size // _MIN_OUTPUTS_PER_BLOCK)
    return _Member(kernel, (), most) if _can_be_cut(kernel.axes[0].size, most) else None


def _min_rows_per_block(shared: Buffer, caches: Caches) -> int:
    if shared.bytes <= caches.l1_budget_bytes:
        return _MIN_ROWS_IF_SHARED_IN_L1
    return _MIN_ROWS_IF_SHARED_IN_L2 if shared.bytes <= caches.l2_bytes else _MIN_ROWS_IF_SHARED_IN_MEMORY


def _can_be_cut(rows: int, most: int) -> bool:
    """Whether the rows make enough blocks, but at most `most`. Only rows with no handy divisor may leave some over."""
    if min(rows, most) < _MIN_BLOCKS:
        return False
    least = next((n for n in range(_MIN_BLOCKS, _BLOCK_COUNT_TOLERANCE * _MIN_BLOCKS + 1) if rows % n == 0), None)
    return (least or rows // (rows // _MIN_BLOCKS)) <= most


def _block_counts(rows: int, most: int) -> list[int]:
    """The numbers of blocks, from `_MIN_BLOCKS` to `most`, that divide the rows evenly."""
    small = [n for n in range(1, math.isqrt(rows) + 1) if rows % n == 0]
    return sorted(n for n in {*small, *(rows // n for n in small)} if _MIN_BLOCKS <= n <= most)


@once_per_form
def _group(kernel: Kernel, processor: Processor) -> _Group | None:
    if (member := _member(kernel, processor.caches)) is None:
        return None
    sliced = dict[Buffer, bool]()
    for access in member.accesses:
        sliced[access.buffer] = sliced.get(access.buffer, True) and _is_sliced(access.buffer, access.index, member.axis)
    rest = walk((store.value for store in kernel.stores if member.sums), lambda expr: expr not in member.sums)
    read_after = frozenset(expr.buffer for expr in rest if isinstance(expr, Load))
    written, written_after = (frozenset(kernel.writes if after == bool(member.sums) else ()) for after in (False, True))
    cycles = costs.kernel_cycles(kernel, processor)
    is_cut = {access.buffer: member.axis in access.index.axes for access in member.accesses}
    # A gather may touch little of its table.
    touched = collections.Counter[Buffer]()
    for access in member.accesses:
        touched[access.buffer] += volume(access.index.axes) * access.buffer.dtype.itemsize
    totals = sum(volume(total.axes) * total.dtype.itemsize for total in member.sums)
    sliced_bytes = sum(min(buffer.bytes, touched[buffer]) for buffer, cut in is_cut.items() if cut)
    shared_bytes = totals + sum(buffer.bytes for buffer, cut in is_cut.items() if not cut)
    sizes = member.axis.size, member.most_blocks, cycles, sliced_bytes, shared_bytes
    return _Group((kernel,), *sizes, sliced, written, read_after, written_after)


def _is_sliced(buffer: Buffer, index: Index, axis: Axis) -> bool:
    stride = index.stride(axis) or 0
    rest = index - axis * stride
    return stride * axis.size == buffer.size and rest.low >= 0 and rest.high < stride


def _join(first: _Group | Step, second: _Group | Step) -> _Group | None:
    if not (isinstance(first, _Group) and isinstance(second, _Group)):
        return None
    rows, most = math.gcd(first.rows, second.rows), min(first.most_blocks, second.most_blocks)
    common = {buffer: ok and first.sliced[buffer] for buffer, ok in second.sliced.items() if buffer in first.sliced}
    if (
        not _can_be_cut(rows, most)
        or any(not ok and (buffer in first.written or buffer in second.written) for buffer, ok in common.items())
        or not first.written_after.isdisjoint(second.sliced)
        or not first.read_after.isdisjoint(second.written)
    ):
        return None
    return _Group(
        first.members + second.members,
        rows,
        most,
        first.cycles + second.cycles,
        max(first.sliced_bytes, second.sliced_bytes),
        max(first.shared_bytes, second.shared_bytes),
        {**first.sliced, **second.sliced, **common},
        first.written | second.written,
        first.read_after | second.read_after,
        first.written_after | second.written_after,
    )


def _best_cut(group: _Group, caches: Caches) -> _Cut | None:
    """The fewest blocks that occupy every thread and each stay in cache, or None if a stage would not repay itself.

    A block may be as large as what all blocks share, since reading large weights again would cost more than its misses.
    """
    if len(group.members) == 1 or group.cycles < _MIN_CYCLES_PER_STAGE:
        return None
    most_bytes = max(caches.l2_bytes // _BLOCKS_PER_L2_CACHE, group.shared_bytes)
    best = min(max(costs.MAX_THREADS, -(-group.sliced_bytes // most_bytes)), group.most_blocks, group.rows)
    counts = _block_counts(group.rows, group.most_blocks)
    even = next((n for n in counts if n >= best), counts[-1] if counts else None)
    is_near = even is not None and max(even / best, best / even) <= _BLOCK_COUNT_TOLERANCE
    if is_near or group.cycles < _MIN_CYCLES_PER_UNEVEN_STAGE:
        return _Cut(group.rows, even, group.rows // even) if even else None
    length = group.rows // best
    if length >= _PREFERRED_BLOCK_MULTIPLE:
        length = round(length / _PREFERRED_BLOCK_MULTIPLE) * _PREFERRED_BLOCK_MULTIPLE
    return _Cut(group.rows, group.rows // length, length)


def _stage(group: _Group, cut: _Cut, users: Mapping[Buffer, int], caches: Caches) -> list[Step]:
    """The stage for a group, followed by the kernels for the rows that are left, and by those that finish its sums."""
    block = block_counter(cut.blocks)
    inside = collections.Counter(buffer for kernel in group.members for buffer in kernel.buffers)
    private = [b for b in group.written if group.sliced[b] and inside[b] == users[b] and b not in group.read_after]
    pieces = [_pieces(kernel, cut, caches) for kernel in group.members]

    def localised(kernels: Sequence[Kernel], kind: type[Buffer], first: Index, rows: int) -> list[Kernel]:
        slices = {buffer: kind(buffer.dtype, buffer.size // cut.rows * rows) for buffer in private}
        return [_localised(k, first, cut.rows, *[slices.get(buffer, buffer) for buffer in k.buffers]) for k in kernels]

    body = localised([in_block for in_block, _, _ in pieces], Local, block * cut.length, cut.length)
    rest = localised([left for _, left, _ in pieces if left], Buffer, constant(cut.rows - cut.left), cut.left)
    return [_empty_stage(block).with_bodies([body]), *rest, *(after for _, _, after in pieces if after)]


def _empty_stage(block: Parameter) -> Stage:
    return Stage(block, -(-block.size // costs.MAX_THREADS), ())


@once_per_form
def _pieces(kernel: Kernel, cut: _Cut, caches: Caches) -> tuple[Kernel, Kernel | None, Kernel | None]:
    """The parts of a kernel: one for a block, one for any rows that are left, and one that finishes any sums."""
    member, stage = _member(kernel, caches), _empty_stage(block := block_counter(cut.blocks))
    assert member is not None
    length, left = (member.axis.size // cut.rows * rows for rows in (cut.length, cut.left))
    in_block = {member.axis: block * length + counter(length)}
    in_rest = {member.axis: counter(left) + cut.blocks * length}
    if not member.sums:
        return kernel.substitute(in_block), coalesce(kernel.substitute(in_rest)) if left else None, None
    partial = chunking.PartialSums(kernel, member.sums, stage.chunks + bool(left))
    part = partial.computing(block // stage.chunk_size, in_block)
    if stage.chunk_size > 1:
        is_first = op("eq", position(block % stage.chunk_size, np.dtype(np.int64)), 0)
        part = sums.accumulating(part, member.sums, is_first)
    rest = coalesce(partial.computing(constant(stage.chunks), in_rest)) if left else None
    return part, rest, coalesce(partial.combining())


@once_per_form
def _localised(kernel: Kernel, first: Index, rows: int, *buffers: Buffer) -> Kernel:
    """The kernel with `buffers` in the place of its own. Each that differs starts at row `first` of `rows`."""
    local = {old: new for old, new in zip(kernel.buffers, buffers, strict=True) if new is not old}

    def moved(access: Load | Store) -> tuple[Buffer, Index]:
        own = local.get(access.buffer)
        return (own, access.index - first * (access.buffer.size // rows)) if own else (access.buffer, access.index)

    # The index of one load may hold another, so the innermost loads are replaced first.
    while loads := {load for load in kernel.loads if load.buffer in local}:
        innermost = (load for load in kernel.loads if load in loads and loads.isdisjoint(walk([load.index])))
        kernel = kernel.substitute({load: Load(*moved(load)) for load in innermost})
    return dataclasses.replace(kernel, stores=tuple(Store(*moved(s), s.value, s.inner) for s in kernel.stores))
