"""Rough cycle counts, by which schedules choose. They come from shapes alone: no choice is ever made by timing."""

import collections
import math
from collections.abc import Collection, Iterable

from wholestep._backends.cpu.processor import Processor
from wholestep._compiler.expr import Expr, Op
from wholestep._compiler.index import Axis, Index, Load, Parameter, Reduction
from wholestep._compiler.plan import Contraction, Kernel, Store

FMAS_PER_CYCLE = 2

_POLYNOMIALS = {"exp": 14, "expm1": 16, "log": 22, "log1p": 34, "tanh": 22, "logistic": 20, "erf": 24}
_LIBRARY = {*_POLYNOMIALS, "sin", "cos", "pow", "atan2", "rem"}
_SLOW = {"div": 6, "sqrt": 8}
_CALL = 60
_HORIZONTAL = 10
_PER_CYCLE = 2  # instructions


def lanes_for(kernel: Kernel, processor: Processor) -> int:
    """The vector length that suits the kernel's commonest size of element."""
    typed = [*(e for e in kernel.expressions if isinstance(e, Op | Load)), *(store.value for store in kernel.stores)]
    wide = collections.Counter(expr.dtype.itemsize == 8 for expr in typed if expr.dtype.kind != "b")
    return processor.vector_bytes // (8 if wide[True] > wide[False] else 4)


def instructions(item: Expr | Store, vector: Axis | None, width: int) -> int:
    """What one expression or store takes for one vector along `vector`."""
    if isinstance(item, Load | Store):
        return 1 if vector is None or item.index.stride(vector) in (-1, 0, 1) else 2 * width
    if not isinstance(item, Op):
        return 0 if isinstance(item, Index) else 1
    if item.name in _POLYNOMIALS and item.dtype.itemsize == 4:
        return _POLYNOMIALS[item.name]
    lanes = width if vector in item.axes else 1
    if item.dtype.kind == "f":
        return _CALL * lanes if item.name in _LIBRARY else _SLOW.get(item.name, 1)
    return _SLOW["div"] * lanes if item.name in ("div", "rem") and item.args[1].args else 1


def cycles(items: Iterable[Expr | Store], vectors: Collection[Axis], width: int) -> float:
    """The time for `items`, each run over the axes that it depends on, with vectors along those of `vectors`."""
    total = 0.0
    for item in items:
        axes = item.index.axes.union(item.inner) if isinstance(item, Store) else item.axes
        if isinstance(item, Reduction):
            total += _HORIZONTAL * _turns(axes, None, width) * any(axis in vectors for axis in item.over)
            axes = axes.union(item.over)
        vector = next((axis for axis in vectors if axis in axes), None)
        total += _turns(axes, vector, width) * instructions(item, vector, width)
    return total / _PER_CYCLE


def kernel_cycles(kernel: Kernel, processor: Processor) -> float:
    """The time for a kernel whose vectors are full."""
    width = lanes_for(kernel, processor)
    scalar = cycles([*kernel.expressions, *kernel.stores], (), width)
    if isinstance(kernel, Contraction):
        scalar -= cycles([kernel.total.body, *kernel.operands], (), width)
    return scalar / width


def _turns(axes: Iterable[Axis], vector: Axis | None, width: int) -> int:
    return math.prod(-(-a.size // width) if a is vector else a.size for a in axes if not isinstance(a, Parameter))
