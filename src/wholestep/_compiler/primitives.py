"""The primitives that exist only inside the compiler. Each stands for several of the public ones."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from wholestep._compiler.index import Axis, Index, combine, new_axis
from wholestep._compiler.toom_cook import Matrix
from wholestep._graph.control import Scan
from wholestep._graph.core import Primitive, Shape, Type, Value, Values, bind, trace
from wholestep._graph.indexing import Check, Gather, Scatter


@dataclasses.dataclass(frozen=True)
class Window(Primitive):
    """`result[i] = x[offsets + matrix @ i]`: a broadcast, a transpose, a slice, or what a filter sees."""

    shape: Shape
    offsets: tuple[int, ...]
    matrix: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, axes: Sequence[Axis], point: Sequence[Index]) -> "Window":
        """The window over `axes` whose elements are those at `point`."""
        matrix = tuple(tuple(index.coefficient(axis) * (axis.size > 1) for axis in axes) for index in point)
        return cls(tuple(axis.size for axis in axes), tuple(index.offset for index in point), matrix)

    def infer(self, x: Value) -> Type:
        return Type(self.shape, x.dtype)

    def source(self, point: Sequence[Index]) -> tuple[Index, ...]:
        rows = zip(self.matrix, self.offsets, strict=True)
        return tuple(combine([term for term in zip(point, row, strict=True) if term[1]], at) for row, at in rows)


def new_axes(shape: Sequence[int]) -> list[Axis]:
    return [new_axis(size) for size in shape]


def window(x: Value, axes: Sequence[Axis], point: Sequence[Index]) -> Value:
    """The array over `axes` whose elements are `x[point]`."""
    return Window.of(axes, point)(x)


@dataclasses.dataclass(frozen=True)
class Border(Primitive):
    """Its input, placed at `starts` among zeros. It is a view: each read tests for the edge, and nothing is copied."""

    shape: Shape
    starts: tuple[int, ...]

    def infer(self, x: Value) -> Type:
        return Type(self.shape, x.dtype)


@dataclasses.dataclass(frozen=True)
class WindowScatter(Scatter):
    """A copy of x, with a `Scatter` made in the part of it that `window` shows. The window shows no element twice.

    With no indices, the updates have the shape of the window and cover it.
    """

    window: Window

    def infer(self, x: Value, updates: Value, *indices: Value) -> Type:
        return x.type


@dataclasses.dataclass(frozen=True)
class Contract(Primitive):
    """The product of two windows of one shape, summed over the last `summed` axes.

    The result's elements along the axis `spaced` are read together, so they should not compete for one set of a cache.
    If `paired`, each element holds the bits of two bfloat16 numbers, and a product is the sum of two.
    """

    summed: int
    spaced: int | None = None
    paired: bool = False

    def infer(self, a: Value, b: Value) -> Type:
        return Type(a.shape[: a.ndim - self.summed], a.dtype)


class Lookup(Gather):
    """A gather that is never stored for a `Contract`, which instead reads its table in place."""


@dataclasses.dataclass(frozen=True)
class TileTransform(Primitive):
    """An array multiplied by one small constant matrix along each of `axes`. `spaced` is as for a `Contract`."""

    axes: tuple[int, ...]
    matrices: tuple[Matrix, ...] = dataclasses.field(repr=False)
    spaced: int | None = None

    def infer(self, x: Value) -> Type:
        sizes = dict(zip(self.axes, map(len, self.matrices), strict=True))
        return Type(tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape)), x.dtype)


@dataclasses.dataclass(frozen=True)
class Relayout(Primitive):
    """Its input, which is copied if the outputs that it flows into have another axis innermost.

    An optimiser's update reads a gradient beside several arrays that lie as the weights do, so it is the gradient that
    should move.
    """

    def infer(self, x: Value) -> Type:
        return x.type


@dataclasses.dataclass(frozen=True)
class Region:
    """The places `starts + i * steps`, for each i in `shape`."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    shape: Shape

    @classmethod
    def dense(cls, shape: Shape, starts: Sequence[int] | None = None) -> "Region":
        return cls(tuple(starts or (0,) * len(shape)), (1,) * len(shape), shape)

    @property
    def window(self) -> Window:
        axes = new_axes(self.shape)
        return Window.of(axes, [axis * step + at for axis, step, at in zip(axes, self.steps, self.starts, strict=True)])

    def may_meet(self, other: "Region") -> bool:
        return all(
            max(a[0], a[-1]) >= min(b[0], b[-1])
            and max(b[0], b[-1]) >= min(a[0], a[-1])
            and (a.start - b.start) % math.gcd(a.step, b.step) == 0
            for a, b in zip(self._ranges(), other._ranges(), strict=True)
        )

    def _ranges(self) -> list[range]:
        return [range(a, a + n * step, step) for a, step, n in zip(self.starts, self.steps, self.shape, strict=True)]


@dataclasses.dataclass(frozen=True)
class Assemble(Primitive):
    """Zeros, with each input added at its region: a pad, a concatenation, or a sum of pads.

    The first `disjoint` regions do not meet, so they are plain stores. `order` lists the axes as they should lie in
    memory, outermost first.
    """

    shape: Shape
    regions: tuple[Region, ...]
    disjoint: int
    order: tuple[int, ...] | None = None

    def infer(self, *pieces: Value) -> Type:
        return Type(self.shape, pieces[0].dtype)

    @property
    def has_gaps(self) -> bool:
        return sum(math.prod(region.shape) for region in self.regions[: self.disjoint]) < math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class ParallelScan(Scan):
    """A scan with no carries, whose iterations may run at once. They are the points of the leading axes `grid`."""

    grid: Shape = dataclasses.field(kw_only=True)

    def _stacked(self, one: Value) -> Type:
        return Type((*self.grid, *one.shape), one.dtype)


def parallel_scan(function: Callable[..., Values], grid: Shape, xs: Values) -> Values:
    """The stacked results of `function(*slices)`. What it takes from outside is constant."""
    body, constants = trace(function, [Type(x.shape[len(grid) :], x.dtype) for x in xs])
    return bind(ParallelScan(body, len(constants), 0, math.prod(grid), grid=grid), [*constants, *xs])


@dataclasses.dataclass(frozen=True)
class Tally(Primitive):
    """Count the digits in each row of a matrix. They lie in 0 to `base - 1`.

    The results are, for each element, the number of equal ones before it, and for each row, the count of each digit.
    """

    base: int

    def infer(self, digits: Value) -> list[Type]:
        return [digits.type, Type((digits.shape[0], self.base), digits.dtype)]


@dataclasses.dataclass(frozen=True)
class OptimizationBarrier(Primitive):
    """An input of a call with a barrier, passed through. `call` is an object that stands for that one call.

    Barriers of different calls are not equal, so nothing that is computed from one is a common subexpression.
    """

    call: object = dataclasses.field(repr=False)

    def infer(self, x: Value) -> Type:
        return x.type


@dataclasses.dataclass(frozen=True)
class Verify(Primitive):
    """A `Check` of (x, least, greatest) that passes x through."""

    check: Check

    def infer(self, x: Value, least: Value, greatest: Value) -> Type:
        return x.type
