"""Reshaping a kernel's loops without changing what it computes."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

from wholestep._compiler.expr import Expr, substitute, walk
from wholestep._compiler.index import (
    Axis,
    Index,
    Load,
    Parameter,
    Position,
    Quotient,
    Reduction,
    combine,
    constant,
    new_axis,
)
from wholestep._compiler.plan import Kernel

_Kernel = TypeVar("_Kernel", bound=Kernel)
Replacements = dict[Axis, Index]


def even_splits(roots: Iterable[Expr]) -> Replacements:
    """Split axes wherever that removes a division, as it does after most reshapes.

    An axis `i` becomes `outer * n + inner`. The new axes are called its *digits*, and `i // n` is then just `outer`.
    """
    splits: Replacements = {}
    quotients = [expr for expr in walk(roots) if isinstance(expr, Quotient)]
    while found := next(filter(None, map(_even_split, quotients)), None):
        axis, inner = found
        split = {axis: new_axis(axis.size // inner) * inner + new_axis(inner)}
        splits = split | dict(zip(splits, substitute(list(splits.values()), split), strict=True))
        quotients = [expr for expr in walk(substitute(quotients, split)) if isinstance(expr, Quotient)]
    return splits


def _even_split(quotient: Quotient) -> tuple[Axis, int] | None:
    for axis, coefficient in quotient.dividend.terms:
        inner, left = divmod(quotient.divisor, abs(coefficient))
        if type(axis) is Axis and not left and 1 < inner < axis.size and axis.size % inner == 0:
            return axis, inner
    return None


def coalesce(kernel: _Kernel) -> _Kernel:
    """Join neighbouring axes wherever every index steps through them as through one."""
    while pair := _joinable(kernel):
        outer, inner = pair
        kernel = kernel.substitute({outer: constant(0), inner: new_axis(outer.size * inner.size)})
    return kernel


def _joinable(kernel: Kernel) -> tuple[Axis, Axis] | None:
    indices = [store.index for store in kernel.stores]
    nests = [kernel.axes, *(store.inner for store in kernel.stores)]
    for expr in kernel.expressions:
        if isinstance(expr, (Load, Position)):
            indices.append(expr.index)
        elif isinstance(expr, Quotient):
            indices.append(expr.dividend)
        elif isinstance(expr, Reduction):
            nests.append(expr.over)
    for outer, inner in (pair for nest in nests for pair in itertools.pairwise(nest)):
        together = all((outer in nest) == (inner in nest) for nest in nests)
        if together and all(i.coefficient(outer) == i.coefficient(inner) * inner.size for i in indices):
            return outer, inner
    return None


def align(first: Index, second: Index) -> tuple[Replacements, Replacements] | None:
    """Replacements for the axes of each index that make the two the same, if they sweep the same places."""
    (ones, rest), (twos, other_rest) = _sweep(first), _sweep(second)
    if rest is not other_rest:
        return None
    digits: tuple[Replacements, Replacements] = {}, {}
    done = [1, 1]  # how much of each side's current axis has been given digits
    while ones and twos:
        (a, a_stride), (b, b_stride) = ones[-1], twos[-1]
        size = min(a.size // done[0], b.size // done[1])
        if a_stride * done[0] != b_stride * done[1] or a.size % (size * done[0]) or b.size % (size * done[1]):
            return None
        digit = a if size == a.size else new_axis(size)
        for side, (axis, queue) in enumerate([(a, ones), (b, twos)]):
            digits[side][axis] = digits[side].get(axis, constant(0)) + digit * done[side]
            done[side] *= size
            if done[side] == axis.size:
                done[side] = 1
                queue.pop()
    if ones or twos:
        return None
    return {axis: index for axis, index in digits[0].items() if index is not axis}, digits[1]


def _sweep(index: Index) -> tuple[list[tuple[Axis, int]], Index]:
    """The axes of an index with their strides, largest first, and the rest of it."""
    axes = [(atom, c) for atom, c in index.terms if isinstance(atom, Axis) and not isinstance(atom, Parameter)]
    rest = combine([(index, 1), *((axis, -stride) for axis, stride in axes)])
    return sorted(axes, key=lambda term: -abs(term[1])), rest


def by_stride(axes: Sequence[Axis], index: Index) -> tuple[Axis, ...]:
    """`axes` with those that `index` depends on reordered among themselves, so that it moves least along the last."""

    def reach(axis: Axis) -> int:
        return abs(index.coefficient(axis)) or min(abs(c) for atom, c in index.terms if axis in atom.axes)

    moving = iter(sorted((axis for axis in axes if axis in index.axes), key=lambda axis: -reach(axis)))
    return tuple(next(moving) if axis in index.axes else axis for axis in axes)
