"""Cutting long sums into chunks, whose totals are then added in order.

That gives threads something to share when outputs are few, keeps each chunk's operands in cache, and bounds the
rounding error. Chunks are fixed by the shape, not by the thread count, so that the sum repeats bit for bit.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from wholestep._backends.cpu import costs, sums
from wholestep._backends.cpu.processor import L2_BYTES, Processor
from wholestep._backends.cpu.routine import Stage
from wholestep._compiler.axes import coalesce
from wholestep._compiler.expr import Buffer, Expr, op, walk
from wholestep._compiler.index import Load, Reduction, clamp, constant, counter, flatten, loop_axes, unflatten, volume
from wholestep._compiler.plan import Contraction, Kernel, Loops, Repeat, Step

_CHUNKS = 64
_CHUNK_CYCLES = 8000  # the least work that is worth a chunk
_LONGEST = 4096  # terms added one after another
_SHORTEST = 128  # terms, below which storing and adding the totals costs too large a share
_TILE = 96  # outputs that one task needs for itself


def split_sums(steps: Sequence[Step], processor: Processor) -> list[Step]:
    split: list[Step] = []
    for step in steps:
        if isinstance(step, Loops | Contraction):
            split += _split(step, processor)
        elif isinstance(step, Stage):
            split.append(step)
        else:
            split.append(step.with_bodies([split_sums(body, processor) for body in step.bodies]))
    return split


def _split(kernel: Kernel, processor: Processor) -> list[Step]:
    for group in sums.long_sums(kernel, 2 * _SHORTEST):
        # With outputs enough for every thread, the chunks take turns at one set of totals.
        in_turn = isinstance(kernel, Contraction) and volume(kernel.axes) >= _CHUNKS * _TILE
        chunks = _turns(group[0]) if in_turn else _parallel_chunks(kernel, group[0], processor)
        if (chunks := min(chunks, group[0].count // _SHORTEST)) > 1:
            steps, totals = _parts(kernel, group, chunks, in_turn)
            return [*steps, *_split(sums.remainder(kernel, group, totals), processor)]
    return [kernel]


def _turns(reduction: Reduction) -> int:
    terms = reduction.count
    if volume(reduction.axes) * reduction.dtype.itemsize > L2_BYTES:
        return -(-terms // _LONGEST)
    return max(-(-terms // _LONGEST), min(_swept(reduction) // L2_BYTES, terms // 512)) if terms > _LONGEST // 2 else 1


def _parallel_chunks(kernel: Kernel, reduction: Reduction, processor: Processor) -> int:
    outputs, terms = volume(reduction.axes), reduction.count
    for_threads = min(_CHUNKS, int(costs.kernel_cycles(kernel, processor) / _CHUNK_CYCLES))
    # Outputs that interleave in memory, as the columns of a matrix do, sweep the same lines unless the sum is cut.
    loads = (expr for expr in walk([reduction.body]) if isinstance(expr, Load))
    if isinstance(kernel, Contraction) or any(x.index.coefficient(a) == 1 for x in loads for a in reduction.axes):
        for_cache = _swept(reduction) // max(L2_BYTES // 2, 8 * outputs * reduction.dtype.itemsize)
        chunks = max(for_threads * _TILE // max(outputs, _TILE), for_cache)
    else:
        chunks = for_threads // outputs
    if reduction.dtype.kind == "f" and reduction.op == "add":
        chunks = max(chunks, min(-(-terms // _LONGEST), math.isqrt(terms)))
    return chunks


def _swept(reduction: Reduction) -> int:
    loads = (expr for expr in walk([reduction.body]) if isinstance(expr, Load))
    return sum(min(volume(load.index.axes), load.buffer.size) * load.dtype.itemsize for load in loads)


def _parts(kernel: Kernel, group: Sequence[Reduction], chunks: int, in_turn: bool) -> tuple[list[Step], list[Expr]]:
    """The steps that total each chunk, and for each reduction the expression that combines its totals."""
    over = group[0].over
    depth = next(n for n in range(len(over)) if volume(over[: n + 1]) * 2 > chunks)
    outer, axis = over[:depth], over[depth]
    length = _even_length(axis.size, max(1, axis.size * volume(outer) // chunks))
    whole, left = divmod(axis.size, length)
    steps: list[Step] = []
    found = []
    for count, start, extent in ((whole, 0, length), (1, whole * length, left))[: 2 if left else 1]:
        shape = [*(a.size for a in outer), count]
        if in_turn and math.prod(shape) > 1:
            turn = Load(Buffer(np.dtype(np.int32), 1), constant(0))
            *digits, chunk = unflatten(clamp(turn, math.prod(shape)), shape)
            cut = {**dict(zip(outer, digits, strict=True)), axis: chunk * length + counter(extent) + start}
            part, totals = sums.partial(kernel, group, cut, (), constant(0), 1)
            part = sums.accumulating(part, group, op("eq", turn, 0))
            steps.append(Repeat(math.prod(shape), turn.buffer, (coalesce(part),)))
        else:
            point = [*outer, counter(count)]
            cut = {axis: point[-1] * length + counter(extent) + start}
            part, totals = sums.partial(kernel, group, cut, loop_axes(point), flatten(point, shape), math.prod(shape))
            steps.append(coalesce(part))
        found.append(totals)
    return steps, [functools.reduce(functools.partial(op, r.op), each) for r, *each in zip(group, *found, strict=True)]


def _even_length(size: int, wanted: int) -> int:
    """A length near `wanted` that divides `size`, since a remainder needs a kernel of its own."""
    divisors = (n for n in range(-(-wanted * 2 // 3), min(size, wanted * 3 // 2) + 1) if size % n == 0)
    return min(divisors, key=lambda n: (n % 8 != 0, abs(n - wanted)), default=min(size, wanted))
