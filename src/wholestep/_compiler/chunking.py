"""Taking long reductions out of a kernel, to compute them in chunks whose totals are then combined in a fixed order.

Each back end decides how many chunks to make. The chunks depend only on shapes, so a result repeats bit for bit.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wholestep._compiler.expr import Buffer, Expr, substitute
from wholestep._compiler.index import Axis, Index, Load, Reduction, counter, flatten, loop_axes, volume
from wholestep._compiler.plan import Contraction, Kernel, MapReduce, Store

# A chunk may be this much longer or shorter than was asked for, if its length then divides the axis.
_LENGTH_TOLERANCE = 3 / 2
# Among such lengths, a multiple of this is preferred, because it fills whole vectors.
_PREFERRED_MULTIPLE = 8


class PartialSums:
    """Buffers that hold `parts` partial totals for each of a group of reductions, whose axes have the same sizes."""

    def __init__(self, kernel: Kernel, group: Sequence[Reduction], parts: int) -> None:
        self._kernel, self._group, self._parts = kernel, group, parts
        self._kept = [axis for axis in kernel.axes if any(axis in reduction.axes for reduction in group)]
        self._buffers = [Buffer(reduction.dtype, parts * volume(self._kept)) for reduction in group]

    def computing(self, part: Index, cut: Mapping[Axis, Index], parallel: Sequence[Axis] = ()) -> Kernel:
        """A kernel that stores the totals of one part.

        `cut` replaces axes of the group's first reduction with the indices that the part covers. Of the loops that
        result, those in `parallel` become axes of the kernel, and the others are summed over.
        """
        loops = loop_axes(cut.get(axis, axis) for axis in self._group[0].over)
        over = tuple(axis for axis in loops if axis not in parallel)
        stores = tuple(
            Store(buffer, self._address(part), Reduction(reduction.op, term, over) if over else term)
            for buffer, reduction, term in zip(
                self._buffers, self._group, substitute(terms(self._group), cut), strict=True
            )
        )
        axes, total = (*parallel, *self._kept), stores[0].value
        if isinstance(self._kernel, Contraction) and isinstance(total, Reduction):
            return Contraction(axes, stores, self._kernel.origins, total)
        return MapReduce(axes, stores, self._kernel.origins)

    def combining(self) -> Kernel:
        """The original kernel, with each reduction of the group replaced by a reduction of its partial totals."""
        part = counter(self._parts)
        totals: dict[Expr, Expr] = {}
        for buffer, reduction in zip(self._buffers, self._group, strict=True):
            load = Load(buffer, self._address(part))
            totals[reduction] = Reduction(reduction.op, load, loop_axes([part])) if self._parts > 1 else load
        return MapReduce(self._kernel.axes, self._kernel.stores, self._kernel.origins).substitute(totals)

    def _address(self, part: Index) -> Index:
        return flatten([part, *self._kept], [self._parts, *(axis.size for axis in self._kept)])


class Chunks(NamedTuple):
    """Chunks of equal size. For each point of the `outer` axes, there are `number` of them along `axis`."""

    outer: tuple[Axis, ...]
    axis: Axis
    start: int
    length: int
    number: int

    @property
    def shape(self) -> list[int]:
        return [*(axis.size for axis in self.outer), self.number]

    def covered_by(self, chunk: Index) -> Index:
        """The index along `axis` within one chunk. It holds a new loop over the chunk's length."""
        return chunk * self.length + counter(self.length) + self.start


def terms(group: Sequence[Reduction]) -> list[Expr]:
    """The body of each reduction, written over the axes of the first."""
    return [substitute([r.body], dict(zip(r.over, group[0].over, strict=True)))[0] for r in group]


def cut_into_chunks(over: tuple[Axis, ...], wanted: int) -> list[Chunks]:
    """About `wanted` chunks that cover the axes: those of full length, and then the shorter ones, if any is left."""
    depth = next((n for n in range(len(over)) if volume(over[: n + 1]) * 2 > wanted), len(over) - 1)
    outer, axis = over[:depth], over[depth]
    length = _dividing_length(axis.size, max(1, axis.size * volume(outer) // wanted))
    full, left = divmod(axis.size, length)
    chunks = [Chunks(outer, axis, 0, length, full)]
    return [*chunks, Chunks(outer, axis, full * length, left, 1)] if left else chunks


def in_parallel_chunks(kernel: Kernel, group: Sequence[Reduction], wanted: int) -> tuple[list[Kernel], Kernel]:
    """Kernels that reduce about `wanted` chunks of a group all at once, and the kernel that combines the totals."""
    runs = cut_into_chunks(group[0].over, wanted)
    sums = PartialSums(kernel, group, sum(math.prod(chunks.shape) for chunks in runs))
    kernels, first_part = [], 0
    for chunks in runs:
        point = [*chunks.outer, counter(chunks.number)]
        part = flatten(point, chunks.shape) + first_part
        kernels.append(sums.computing(part, {chunks.axis: chunks.covered_by(point[-1])}, loop_axes(point)))
        first_part += math.prod(chunks.shape)
    return kernels, sums.combining()


def _dividing_length(size: int, wanted: int) -> int:
    """A length near `wanted` that divides `size`, if there is one, since a remainder needs a kernel of its own."""
    near = range(math.ceil(wanted / _LENGTH_TOLERANCE), min(size, int(wanted * _LENGTH_TOLERANCE)) + 1)
    divisors = (length for length in near if size % length == 0)
    return min(divisors, key=lambda n: (n % _PREFERRED_MULTIPLE != 0, abs(n - wanted)), default=min(size, wanted))
