"""Finding a kernel's long reductions, and keeping them accurate."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from wholestep._compiler.expr import Expr, cast, const, op, walk
from wholestep._compiler.index import Load, Reduction
from wholestep._compiler.plan import Kernel, MapReduce
from wholestep._graph.reduction import identity

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
# A shorter sum is never cut into chunks, and its rounding error in float32 is small.
_MIN_WIDENED_TERMS = 256


def widened(kernel: Kernel) -> Kernel:
    """Add in float64 where many terms make one number, so that a loss does not depend on how its sum is cut."""
    wide: dict[Expr, Expr] = {
        total: cast(Reduction("add", cast(total.body, _DOUBLE), total.over), _SINGLE)
        for group in long_sums(kernel, _MIN_WIDENED_TERMS)
        for total in group
        if total.op == "add" and total.dtype == _SINGLE and not total.axes
    }
    return kernel.substitute(wide) if wide and isinstance(kernel, MapReduce) else kernel


def long_sums(kernel: Kernel, terms: int) -> list[list[Reduction]]:
    """The reductions that have at least so many terms and contain no other, in groups that can share one loop."""
    groups = collections.defaultdict(list)
    for expr in kernel.expressions:
        if not isinstance(expr, Reduction) or expr.count < terms or not expr.axes.issubset(kernel.axes):
            continue
        if not any(isinstance(e, Reduction) for e in walk([expr.body])):
            groups[expr.axes, *(axis.size for axis in expr.over)].append(expr)
    return list(groups.values())


def accumulating(kernel: Kernel, group: Sequence[Reduction], is_first: Expr) -> Kernel:
    """A kernel that computes partial sums, changed to add them to the stored totals wherever `is_first` is false."""
    stores = []
    for store, reduction in zip(kernel.stores, group, strict=True):
        nothing = const(identity(reduction.op, reduction.dtype), reduction.dtype)
        earlier = op("select", is_first, nothing, Load(store.buffer, store.index))
        stores.append(dataclasses.replace(store, value=op(reduction.op, store.value, earlier)))
    return dataclasses.replace(kernel, stores=tuple(stores))
