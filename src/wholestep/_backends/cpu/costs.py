"""Rough cycle counts, by which schedules choose. They come from shapes alone: no choice is ever made by timing."""

import collections
import math
from collections.abc import Collection, Iterable

from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.steps import Stage
from wholestep._compiler.costs import SLOW_OPERATIONS
from wholestep._compiler.expr import Expr, Op
from wholestep._compiler.index import Axis, Index, Load, Parameter, Reduction
from wholestep._compiler.plan import Contraction, Kernel, Plan, Repetition, Store, all_steps

# Work is cut so that this many threads have some each. The real count must not matter, or results would depend on it.
MAX_THREADS = 64

# These hold for most x86-64 and arm64 cores of the last ten years.
FMAS_PER_CYCLE = 2
LOADS_PER_CYCLE = 2
FMA_LATENCY_CYCLES = 4
_INSTRUCTIONS_PER_CYCLE = 2
_BYTES_PER_CYCLE = 32
# The arrays of a shorter program fit one core's cache, and moving them between cores costs more than threads save.
_MAX_BRIEF_CYCLES = 250_000
# Combining the lanes of a vector into one number takes a chain of shuffles and additions.
_HORIZONTAL_INSTRUCTIONS = 10
# A vector that is not contiguous in memory takes a load or store, and an insert or extract, for each lane.
_STRIDED_INSTRUCTIONS_PER_LANE = 2


def lanes_for(kernel: Kernel, processor: Processor) -> int:
    """The vector length that suits the kernel's commonest size of element."""
    typed = [*(e for e in kernel.expressions if isinstance(e, Op | Load)), *(store.value for store in kernel.stores)]
    wide = collections.Counter(expr.dtype.itemsize == 8 for expr in typed if expr.dtype.kind != "b")
    return processor.vector_bytes // (8 if wide[True] > wide[False] else 4)


def instructions(item: Expr | Store, vector: Axis | None, width: int) -> int:
    """The instructions for one expression or store, on one vector of `width` lanes that runs along `vector`."""
    if isinstance(item, Load | Store):
        return (
            1 if vector is None or item.index.stride(vector) in (-1, 0, 1) else _STRIDED_INSTRUCTIONS_PER_LANE * width
        )
    if not isinstance(item, Op):
        return 0 if isinstance(item, Index) else 1
    lanes = width if vector in item.axes else 1
    cost = SLOW_OPERATIONS.get(item.name, 1)
    if item.dtype.kind != "f":
        # No vector instruction divides integers, but division by a constant becomes a multiplication.
        return SLOW_OPERATIONS["div"] * lanes if item.name in ("div", "rem") and item.args[1].args else 1
    # A polynomial for float64 has twice the terms.
    return cost * item.dtype.itemsize // 4 if cost > 1 else 1


def cycles(items: Iterable[Expr | Store], vectors: Collection[Axis], width: int) -> float:
    """The cycles to run each item over the axes that it depends on, vectorised along an axis in `vectors`."""
    total = 0.0
    loops: dict[frozenset[Axis], tuple[Axis | None, int]] = {}  # Many items have the same axes.
    for item in items:
        axes = item.index.axes.union(item.inner) if isinstance(item, Store) else item.axes
        if isinstance(item, Reduction):
            total += (
                _HORIZONTAL_INSTRUCTIONS * _iterations(axes, None, width) * any(axis in vectors for axis in item.over)
            )
            axes = axes.union(item.over)
        if axes not in loops:
            vector = next((axis for axis in vectors if axis in axes), None)
            loops[axes] = vector, _iterations(axes, vector, width)
        vector, iterations = loops[axes]
        total += iterations * instructions(item, vector, width)
    return total / _INSTRUCTIONS_PER_CYCLE


def kernel_cycles(kernel: Kernel, processor: Processor) -> float:
    """The cycles for a kernel, supposing that all its vectors are full."""
    width = lanes_for(kernel, processor)
    scalar = cycles([*kernel.expressions, *kernel.stores], (), width)
    if isinstance(kernel, Contraction):
        scalar -= cycles([kernel.total.body, *kernel.operands], (), width)
    return scalar / width


def is_brief(plan: Plan, processor: Processor) -> bool:
    """Whether a whole program is quicker on one thread, although some of its kernels could be shared."""
    total = 0.0
    for step in all_steps(plan.steps):
        if isinstance(step, Kernel):
            total += kernel_cycles(step, processor) + step.bytes / _BYTES_PER_CYCLE
            if isinstance(step, Contraction):
                total += step.flops / (2 * FMAS_PER_CYCLE * lanes_for(step, processor))
        if total > _MAX_BRIEF_CYCLES or isinstance(step, Repetition | Stage):
            return False
    return True


def _iterations(axes: Iterable[Axis], vector: Axis | None, width: int) -> int:
    return math.prod(-(-a.size // width) if a is vector else a.size for a in axes if not isinstance(a, Parameter))
