"""Integer expressions for addresses, and the scalar expressions that use them.

An index is a sum of atoms with constant coefficients. An atom is a loop axis, a quotient, or a clamped value from an
array. A remainder is written `x - d * (x // d)`, so that the digits of a reshape cancel when they are put together
again. Every index knows bounds on its value, which is how simplification and the plan's verifier reason.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from wholestep._compiler.expr import Buffer, Const, Expr, const
from wholestep._graph.core import DType

_INDEX = np.dtype(np.int64)
_SERIAL = operator.attrgetter("serial")


class Index(Expr):
    """`offset` plus the sum of `coefficient * atom` over `terms`. It lies in `low` to `high`, both included."""

    offset = 0
    low: int
    high: int

    @property
    def terms(self) -> tuple[tuple["Index", int], ...]:
        return ((self, 1),)

    def __add__(self, other: "Index | int") -> "Index":
        return self._shifted(other) if isinstance(other, int) else combine([(self, 1), (other, 1)])

    def __sub__(self, other: "Index | int") -> "Index":
        return self._shifted(-other) if isinstance(other, int) else combine([(self, 1), (other, -1)])

    def __mul__(self, factor: int) -> "Index":
        return self if factor == 1 else combine([(self, factor)])

    def __floordiv__(self, divisor: int) -> "Index":
        return _quotient(self, divisor)

    def __mod__(self, divisor: int) -> "Index":
        return combine([(self, 1), (self // divisor, -divisor)])

    def _shifted(self, distance: int) -> "Index":
        return _sum(self.terms, self.offset + distance) if distance else self

    def coefficient(self, atom: "Index") -> int:
        for term, coefficient in self.terms:
            if term is atom:
                return coefficient
        return 0

    def stride(self, axis: "Axis") -> int | None:
        """How far one step along `axis` moves this index, or None if that is not a constant."""
        for atom, _ in self.terms:
            if atom is not axis and axis in atom.axes:
                return None
        return self.coefficient(axis)


class Axis(Index):
    """A loop counter from 0 to `size - 1`. Two are the same only if they are given equal identities."""

    def __init__(self, size: int, _identity: object) -> None:
        super().__init__(_INDEX, ())
        self.size = size
        self.low, self.high = 0, size - 1
        self.axes = frozenset([self])


class Parameter(Axis):
    """A counter that is given to a kernel from outside, so that no loop of the kernel runs over it."""


class Affine(Index):
    terms: tuple[tuple[Index, int], ...] = ()

    def __init__(self, terms: tuple[tuple[Index, int], ...], offset: int) -> None:
        super().__init__(_INDEX, tuple([atom for atom, _ in terms]))
        self.terms = terms
        self.offset = offset
        low = high = offset
        for atom, coefficient in terms:
            low += coefficient * (atom.low if coefficient > 0 else atom.high)
            high += coefficient * (atom.high if coefficient > 0 else atom.low)
        self.low, self.high = low, high

    def rebuild(self, args: Sequence[Index]) -> Index:
        return combine(zip(args, [coefficient for _, coefficient in self.terms], strict=True), self.offset)


class Quotient(Index):
    """`dividend // divisor`, where the dividend is never negative."""

    def __init__(self, dividend: Index, divisor: int) -> None:
        super().__init__(_INDEX, (dividend,))
        self.dividend, self.divisor = dividend, divisor
        self.low, self.high = dividend.low // divisor, dividend.high // divisor

    def rebuild(self, args: Sequence[Index]) -> Index:
        return args[0] // self.divisor


class Clamp(Index):
    """A value of any integer dtype, brought into 0 to `size - 1`."""

    def __init__(self, value: Expr, size: int) -> None:
        super().__init__(_INDEX, (value,))
        self.value, self.size = value, size
        self.low, self.high = 0, size - 1

    def rebuild(self, args: Sequence[Expr]) -> Index:
        return clamp(args[0], self.size)


class Position(Expr):
    """An index as an ordinary value of an integer dtype."""

    def __init__(self, index: Index, dtype: DType) -> None:
        super().__init__(dtype, (index,))
        self.index = index

    def rebuild(self, args: Sequence[Index]) -> Expr:
        return position(args[0], self.dtype)


class Load(Expr):
    def __init__(self, buffer: Buffer, index: Index) -> None:
        super().__init__(buffer.dtype, (index,))
        self.buffer, self.index = buffer, index

    def rebuild(self, args: Sequence[Index]) -> Expr:
        return Load(self.buffer, args[0])

    def stride_bytes(self, axis: Axis) -> int:
        return abs(self.index.coefficient(axis)) * self.dtype.itemsize


class Reduction(Expr):
    """`body` combined by add, mul, max or min over the axes `over`, outermost first, in any fixed order."""

    def __init__(self, op: str, body: Expr, over: tuple[Axis, ...]) -> None:
        super().__init__(body.dtype, (body, *over))
        self.op, self.body, self.over = op, body, over
        self.axes = body.axes.difference(over)

    @property
    def count(self) -> int:
        return volume(self.over)

    def rebuild(self, args: Sequence[Index]) -> Expr:
        over = loop_axes(args[1:])
        return Reduction(self.op, args[0], over) if over else args[0]


def new_axis(size: int) -> Axis:
    return Axis(size, object())


def counter(size: int) -> Index:
    """A new axis, or the constant 0 where there is nothing to count."""
    return new_axis(size) if size > 1 else constant(0)


@functools.lru_cache(256, typed=True)
def constant(number: int) -> Index:
    return Affine((), number)


def volume(axes: Iterable[Axis]) -> int:
    return math.prod([axis.size for axis in axes])


def loop_axes(counters: Iterable[Index]) -> tuple[Axis, ...]:
    """The axes to loop over once each counter has been replaced by an index: a split gives two, and a constant none."""
    axes: list[Axis] = []
    for index in counters:
        terms = index.terms
        for atom, _ in sorted(terms, key=lambda term: -abs(term[1])) if len(terms) > 1 else terms:
            if isinstance(atom, Axis) and not isinstance(atom, Parameter):
                axes.append(atom)
    return tuple(axes)


def combine(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """`offset` plus the sum of `index * factor`."""
    coefficients: dict[Index, int] = {}
    for index, factor in parts:
        if isinstance(index, Affine):
            offset += index.offset * factor
            for atom, coefficient in index.terms:
                coefficients[atom] = coefficients.get(atom, 0) + coefficient * factor
        else:
            coefficients[index] = coefficients.get(index, 0) + factor
    atoms = sorted(coefficients, key=_SERIAL)
    return _sum(tuple([(atom, coefficients[atom]) for atom in atoms if coefficients[atom]]), offset)


def _sum(terms: tuple[tuple[Index, int], ...], offset: int) -> Index:
    """`terms` are in the order of their serials, and have no zero coefficient."""
    return terms[0][0] if offset == 0 and len(terms) == 1 and terms[0][1] == 1 else Affine(terms, offset)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(point: Sequence[Index], shape: Sequence[int]) -> Index:
    return combine(zip(point, row_major(shape), strict=True))


def unflatten(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The point of `shape` with that row-major position."""
    point, above = [], constant(0)
    for size, stride in zip(shape, row_major(shape), strict=True):
        through = flat // stride if size > 1 else above
        point.append(combine([(through, 1), (above, -size)]))
        above = through
    return tuple(point)


def clamp(value: Expr, size: int) -> Index:
    if size == 1:
        return constant(0)
    if isinstance(value, Const):
        return constant(min(max(value.number, 0), size - 1))
    if isinstance(value, Position) and 0 <= value.index.low <= value.index.high < min(size, np.iinfo(value.dtype).max):
        return value.index
    return Clamp(value, size)


def position(index: Index, dtype: DType) -> Expr:
    return Position(index, dtype) if index.terms else const(np.asarray(index.offset).astype(dtype), dtype)


def _quotient(x: Index, divisor: int) -> Index:
    if divisor == 1:
        return x
    whole = combine((atom, c // divisor) for atom, c in x.terms if c % divisor == 0)
    rest = combine([(x, 1), (whole, -divisor)])
    shift = rest.low // divisor
    whole, rest = whole + shift, rest - shift * divisor
    if rest.high < divisor:
        return whole
    # With x = g * coarse + fine and 0 <= fine < g, the fine part cannot carry: x // (g * d) = coarse // d.
    for g in sorted({math.gcd(c, divisor) for _, c in rest.terms} - {1}, reverse=True):
        coarse = combine(((atom, c // g) for atom, c in rest.terms if c % g == 0), rest.offset // g)
        fine = combine([(rest, 1), (coarse, -g)])
        if fine.low >= 0 and fine.high < g:
            return whole + coarse // (divisor // g)
    if isinstance(rest, Quotient):
        return whole + rest.dividend // (rest.divisor * divisor)
    return whole + Quotient(rest, divisor)
