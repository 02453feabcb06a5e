"""The small matrices of Winograd's minimal filtering algorithms, and short expressions that apply them.

A correlation of `a + b - 1` inputs with `b` terms has `a` outputs. Toom-Cook multiplication gets them from just
`a + b - 1` products, one for each interpolation point:

    outputs = transposed(evaluation(points, a)) @ ((interpolation(points) @ inputs) * (evaluation(points, b) @ terms))
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from wholestep._compiler.expr import Expr, op

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

# For each number of points, the finite ones. The last point is infinity. They come from a search for the least
# error among binary fractions, whose powers float32 holds exactly. Opposite points share half their work.
_FINITE_POINTS: dict[int, tuple[float, ...]] = {
    3: (1, -1),
    4: (0, 1, -1),
    5: (3 / 8, -3 / 8, 5 / 4, -5 / 4),
    6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2),
}
POINT_COUNTS = tuple(_FINITE_POINTS)


@functools.cache
def evaluation(points: int, size: int, *, is_scaled: bool = False) -> Matrix:
    """From the `size` coefficients of a polynomial to its value at each point.

    Just one of an algorithm's two evaluations `is_scaled`, by the divisors that `interpolation` leaves out.
    """
    finite = list(map(Fraction, _FINITE_POINTS[points]))
    divisors = [math.prod(p - q for q in finite if q != p) if is_scaled else 1 for p in finite]
    rows = [tuple(float(p**n / divisor) for n in range(size)) for p, divisor in zip(finite, divisors, strict=True)]
    return (*rows, (0.0,) * (size - 1) + (1.0,))


@functools.cache
def interpolation(points: int) -> Matrix:
    """Each row has the coefficients of the monic polynomial whose roots are the other finite points."""
    rows = []
    for point in (*_FINITE_POINTS[points], math.inf):
        row = [1.0] + [0.0] * (points - 1)
        for root in (root for root in _FINITE_POINTS[points] if root != point):
            row = [lower - root * own for lower, own in zip([0.0, *row], row, strict=False)]
        rows.append(tuple(row))
    return tuple(rows)


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@functools.cache
def amplification(a: int, b: int) -> float:
    """How many times larger the products are than the output that they add up to, and so their rounding errors.

    It is for the worst case, which is a lone input at its worst place in the tile, and for the worst output or term.
    """
    points = a + b - 1
    matrices = evaluation(points, a), evaluation(points, b, is_scaled=True), interpolation(points)
    squares = np.einsum("pa,pb,pi->abi", *map(np.square, matrices))
    return math.sqrt(max(squares.sum(axis=0).max(), squares.sum(axis=1).max()))


def applied(matrices: Sequence[Matrix], elements: Sequence[Expr]) -> list[Expr]:
    """Multiply a row-major tile by one matrix along each of its axes. A zero coefficient costs nothing."""
    for matrix in reversed(matrices):
        # Each pass turns the innermost axis into the outermost, so the axes end up in their first order.
        size = len(matrix[0])
        lines = [_product(matrix, elements[at : at + size]) for at in range(0, len(elements), size)]
        elements = [line[row] for row in range(len(matrix)) for line in lines]
    return list(elements)


def _product(matrix: Matrix, xs: Sequence[Expr]) -> list[Expr]:
    """Opposite points make two rows, or two columns, that differ only in alternate signs.

    Equal expressions are one object, so writing both alike is enough to share their work.
    """
    if pairs := _mirrored(transposed(matrix)):
        results = []
        for row in matrix:
            terms = dict(enumerate(zip(row, xs, strict=True)))
            for n in pairs:
                terms[n] = row[n], op("add" if row[n] == row[n + 1] else "sub", xs[n], terms.pop(n + 1)[1])
            results.append(_sum(list(terms.values())))
        return results
    results = [_sum(list(zip(row, xs, strict=True))) for row in matrix]
    for n in _mirrored(matrix):
        columns = list(zip(matrix[n], matrix[n + 1], xs, strict=True))
        same, opposite = (_sum([(c, x) for c, other, x in columns if other == sign * c]) for sign in (1, -1))
        results[n : n + 2] = op("add", same, opposite), op("sub", same, opposite)
    return results


def _mirrored(matrix: Matrix) -> list[int]:
    """The rows that equal the next one in some elements, and its negative in the others."""
    rows: list[int] = []
    for n in range(len(matrix) - 1):
        signs = {b / a if a else None for a, b in zip(matrix[n], matrix[n + 1], strict=True) if a or b}
        if signs == {1, -1} and n - 1 not in rows:
            rows.append(n)
    return rows


def _sum(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """The sum of `coefficient * x`. It starts from a coefficient of 1, which saves a multiplication."""
    (coefficient, x), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    total = op("mul", coefficient, x)
    for coefficient, x in rest:
        if abs(coefficient) == 1:
            total = op("add" if coefficient > 0 else "sub", total, x)
        else:
            total = op("fma", coefficient, x, total)
    return total
