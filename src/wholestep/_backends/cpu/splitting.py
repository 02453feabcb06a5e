"""Cutting each long sum into chunks, and choosing how many.

Chunks give threads something to share when outputs are few, keep each chunk's operands in cache, and bound the rounding
error. Their number depends on shapes and the processor, not on the thread count, so that a sum repeats bit for bit.
"""

import math
from collections.abc import Sequence

import numpy as np

from wholestep._backends.cpu import costs, sums
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.steps import Stage
from wholestep._compiler.axes import by_stride, coalesce
from wholestep._compiler.chunking import PartialSums, cut_into_chunks, in_parallel_chunks
from wholestep._compiler.expr import Buffer, op, walk
from wholestep._compiler.forms import once_per_form
from wholestep._compiler.index import Load, Reduction, clamp, constant, unflatten, volume
from wholestep._compiler.plan import Contraction, Kernel, MapReduce, Repeat, Repetition, Step

# A chunk with less work than this does not repay handing it to a thread.
_MIN_CYCLES_PER_CHUNK = 8000
# Adding more terms than this one after another loses too much to rounding.
_MAX_TERMS_PER_CHUNK = 4096
# Each chunk stores its totals, and they are loaded again, so shorter chunks waste time.
_MIN_TERMS_PER_CHUNK = 128
# Chunks that run one after another gain only cache hits, so they must be longer to repay that traffic.
_MIN_TERMS_PER_SEQUENTIAL_CHUNK = 512
# A task needs about this many outputs to fill a register tile.
_OUTPUTS_PER_TASK = 96
# A chunk should read at least this many times the bytes that its totals take.
_MIN_BYTES_READ_PER_BYTE_STORED = 8
# The hardware prefetches along only so many rows at once. A matrix that is read from memory is summed in chunks of
# that many rows, if it is this wide, if it fills this many L2 caches, and if each element has no more uses than this.
_STREAMED_ROWS_PER_CHUNK = 8
_MIN_STREAMED_ROW_BYTES = 2048
_MIN_STREAMED_L2_CACHES = 8
_MAX_STREAMED_USES = 18


def split_sums(steps: Sequence[Step], processor: Processor, in_loop: bool = False) -> list[Step]:
    split: list[Step] = []
    for step in steps:
        if isinstance(step, MapReduce | Contraction):
            split += _split(step, processor, in_loop)
        elif isinstance(step, Stage):
            split.append(step)
        else:
            repeats = in_loop or isinstance(step, Repetition)
            split.append(step.with_bodies([split_sums(body, processor, repeats) for body in step.bodies]))
    return split


@once_per_form
def _split(kernel: Kernel, processor: Processor, in_loop: bool) -> list[Step]:
    # If there are outputs enough for every thread, the chunks run one after another and share one set of totals.
    is_sequential = isinstance(kernel, Contraction) and volume(kernel.axes) >= costs.MAX_THREADS * _OUTPUTS_PER_TASK
    for group in sums.long_sums(kernel, 2 * _MIN_TERMS_PER_CHUNK):
        first = group[0]
        wanted = _sequential_count(first, processor) if is_sequential else _parallel_count(kernel, first, processor)
        wanted = min(wanted, first.count // _MIN_TERMS_PER_CHUNK)
        # In a loop, it is better to pack such an operand once.
        if not in_loop and isinstance(kernel, Contraction) and _streams_across_rows(kernel, processor):
            wanted = first.count // _STREAMED_ROWS_PER_CHUNK
        if wanted > 1:
            parts, combining = (_in_sequential_chunks if is_sequential else in_parallel_chunks)(kernel, group, wanted)
            coalesced = [coalesce(part) if isinstance(part, Kernel) else part for part in parts]
            return [*coalesced, *_split(coalesce(combining), processor, in_loop)]
    return [kernel]


def _streams_across_rows(kernel: Contraction, processor: Processor) -> bool:
    """Whether each tile would walk down the columns of a large matrix that is used too little to repay packing it."""
    return bool(kernel.axes) and any(
        operand.index.coefficient(kernel.axes[-1]) == 1
        and operand.stride_bytes(kernel.total.over[-1]) >= _MIN_STREAMED_ROW_BYTES
        and volume(operand.index.axes) * operand.dtype.itemsize > _MIN_STREAMED_L2_CACHES * processor.caches.l2_bytes
        and volume(axis for axis in kernel.axes if axis not in operand.index.axes) <= _MAX_STREAMED_USES
        for operand in kernel.operands
    )


def _streams_along_rows(kernel: Kernel, processor: Processor) -> bool:
    """Whether both operands lie along the sum, and one stays in cache. The other is then best read in whole rows."""
    if not isinstance(kernel, Contraction):
        return False
    least_bytes = min(volume(x.index.axes) * x.dtype.itemsize for x in kernel.operands)
    is_along_sum = all(x.index.stride(kernel.total.over[-1]) == 1 for x in kernel.operands)
    return is_along_sum and least_bytes <= processor.caches.l1_bytes


def _sequential_count(reduction: Reduction, processor: Processor) -> int:
    terms, l2_bytes = reduction.count, processor.caches.l2_bytes
    for_accuracy = -(-terms // _MAX_TERMS_PER_CHUNK)
    totals_stay_in_cache = volume(reduction.axes) * reduction.dtype.itemsize <= l2_bytes
    if not totals_stay_in_cache or terms <= _MAX_TERMS_PER_CHUNK // 2:
        return for_accuracy
    for_cache = min(_bytes_read(reduction) // l2_bytes, terms // _MIN_TERMS_PER_SEQUENTIAL_CHUNK)
    return max(for_accuracy, for_cache)


def _parallel_count(kernel: Kernel, reduction: Reduction, processor: Processor) -> int:
    outputs, terms = volume(reduction.axes), reduction.count
    tasks = min(costs.MAX_THREADS, int(costs.kernel_cycles(kernel, processor) / _MIN_CYCLES_PER_CHUNK))
    # Outputs that interleave in memory, as the columns of a matrix do, read the same cache lines unless the sum is cut.
    loads = (expr for expr in walk([reduction.body]) if isinstance(expr, Load))
    if isinstance(kernel, Contraction) or any(x.index.coefficient(a) == 1 for x in loads for a in reduction.axes):
        stored_bytes = outputs * reduction.dtype.itemsize
        bytes_per_chunk = max(processor.caches.l2_budget_bytes, _MIN_BYTES_READ_PER_BYTE_STORED * stored_bytes)
        for_threads = tasks * _OUTPUTS_PER_TASK // max(outputs, _OUTPUTS_PER_TASK)
        for_cache = 0 if _streams_along_rows(kernel, processor) else _bytes_read(reduction) // bytes_per_chunk
        chunks = max(for_threads, for_cache)
    else:
        chunks = tasks // outputs
    if reduction.dtype.kind == "f" and reduction.op == "add":
        for_accuracy = min(-(-terms // _MAX_TERMS_PER_CHUNK), math.isqrt(terms))
        chunks = max(chunks, for_accuracy)
    return chunks


def _bytes_read(reduction: Reduction) -> int:
    loads = (expr for expr in walk([reduction.body]) if isinstance(expr, Load))
    return sum(min(volume(load.index.axes), load.buffer.size) * load.dtype.itemsize for load in loads)


def _in_sequential_chunks(kernel: Kernel, group: Sequence[Reduction], wanted: int) -> tuple[Sequence[Step], Kernel]:
    """Loops that add one chunk after another to the same totals, and the kernel that uses the totals."""
    # A chunk of the largest operand should be whole runs of its memory, which matters for filters with the taps last.
    largest = max((x for x in walk([group[0].body]) if isinstance(x, Load)), key=lambda x: x.buffer.size)
    runs = cut_into_chunks(by_stride(group[0].over, largest.index), wanted)
    partial = PartialSums(kernel, group, len(runs))
    steps: list[Step] = []
    for part, chunks in enumerate(runs):
        count = math.prod(chunks.shape)
        iteration = Load(Buffer(np.dtype(np.int32), 1), constant(0))
        *outer, chunk = unflatten(clamp(iteration, count), chunks.shape)
        cut = {**dict(zip(chunks.outer, outer, strict=True)), chunks.axis: chunks.covered_by(chunk)}
        body = partial.computing(constant(part), cut)
        if count == 1:
            steps.append(body)
        else:
            body = sums.accumulating(body, group, is_first=op("eq", iteration, 0))
            steps.append(Repeat(count, iteration.buffer, (coalesce(body),)))
    return steps, partial.combining()
