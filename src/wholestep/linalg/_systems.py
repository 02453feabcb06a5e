"""Square systems of equations, inverses and determinants."""

import math
from typing import NamedTuple

from wholestep._array import dtypes
from wholestep._array.arguments import common_shape
from wholestep._array.arithmetic import sign
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import where
from wholestep._array.conversion import promoted
from wholestep._array.creation import arange, eye, full, ones
from wholestep._array.derived import Arrays, with_derivative
from wholestep._array.diagonals import diagonals_of
from wholestep._array.manipulation import broadcast_to, moveaxis
from wholestep._array.transcendental import exp, log
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import check_bools
from wholestep._graph.core import Type, Values, bind
from wholestep.linalg._operands import floating_matrices, narrowed, widened
from wholestep.linalg._primitives import Factorisation, lu_factors, solved

_TRANSPOSED = {0: False, "N": False, 1: True, "T": True, 2: True, "C": True}  # by SciPy's values of `trans`


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The x for which `x1 @ x` is x2, which is one vector, or else matrices whose leading axes broadcast with x1's.

    It is NaN where x1 is singular. Raises `ShapeError` unless x1 is square and has as many rows as x2.

    >>> ws.linalg.solve([[2.0, 0.0], [1.0, 1.0]], [4.0, 5.0]).tolist()
    [2.0, 3.0]
    """
    return _solution("linalg.solve", "general", x1, x2)


def solve_triangular(
    a: ArrayLike, b: ArrayLike, /, trans: int | str = 0, *, lower: bool = False, unit_diagonal: bool = False
) -> Array:
    """`solve`, reading only the upper triangle of a, or the `lower` one. It needs no factorisation.

    With `trans=1` or "T" it solves `a.mT @ x = b`. With `unit_diagonal`, the diagonal of a is taken to be ones.

    >>> ws.linalg.solve_triangular([[2.0, 0.0], [1.0, 1.0]], [4.0, 5.0], lower=True).tolist()
    [2.0, 3.0]
    """
    name = "linalg.solve_triangular"
    check_bools(name, lower=lower, unit_diagonal=unit_diagonal)
    if isinstance(trans, bool) or not isinstance(trans, int | str) or trans not in _TRANSPOSED:
        raise ArgumentError(f'{name} needs trans=0 or "N", or else 1 or "T", got {trans!r}. Pass lower= by name.')
    return _solution(name, "lower" if lower else "upper", a, b, _TRANSPOSED[trans], unit_diagonal)


def inv(x: ArrayLike, /) -> Array:
    """The inverse of each square matrix, which is NaN for a singular one. `solve` is faster and more accurate.

    >>> ws.linalg.inv([[2.0, 0.0], [0.0, 4.0]]).tolist()
    [[0.5, 0.0], [0.0, 0.25]]
    """
    a, dtype = floating_matrices("linalg.inv", x, square=True)
    return narrowed(_inverse(a), dtype)


def det(x: ArrayLike, /) -> Array:
    """The determinant of each square matrix. It has a gradient at a singular matrix too.

    >>> ws.linalg.det([[0.0, 2.0], [3.0, 0.0]]).item()
    -6.0
    """
    a, dtype = floating_matrices("linalg.det", x, square=True)
    if not a.size:
        return ones(a.shape[:-2], dtype=dtype)

    def determinant(a: Array) -> Arrays:
        pivots, parity = _pivots(lu_factors(a))
        # A partial product may leave the dtype's range although the whole does not. The logarithms then serve.
        product, logarithm = pivots.prod(axis=-1), log(abs(pivots)).sum(axis=-1)
        is_safe = abs(log(abs(pivots))).sum(axis=-1) < -math.log(dtypes.finfo(a.dtype).smallest_normal)
        return [parity * where(is_safe, product, sign(pivots).prod(axis=-1) * exp(logarithm))]

    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        return [(_cofactors(*inputs, *results) * dots[0]).sum(axis=(-2, -1))]

    return narrowed(with_derivative("det", determinant, tangents, a)[0], dtype)


def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The `sign` of each determinant, and `logabsdet`, the logarithm of its magnitude. Neither overflows.

    For a singular matrix they are 0 and minus infinity.

    >>> [part.item() for part in ws.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])]
    [-1.0, 0.0]
    """
    a, dtype = floating_matrices("linalg.slogdet", x, square=True)
    if not a.size:
        return SlogdetResult(*(full(a.shape[:-2], value, dtype=dtype) for value in (1, 0)))
    factors = lu_factors(a)
    pivots, parity = _pivots(factors)

    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        inverse = _inverse(inputs[0], [part._value for part in inputs[1:]])
        return [(inverse.mT * dots[0]).sum(axis=(-2, -1))]

    def logarithm(a: Array, packed: Array, swaps: Array) -> Arrays:
        return [log(abs(diagonals_of(packed, 0))).sum(axis=-1)]

    (size,) = with_derivative("slogdet", logarithm, tangents, a, *map(Array, factors))
    return SlogdetResult(narrowed(parity * sign(pivots).prod(axis=-1) + 0, dtype), narrowed(size, dtype))


def _solution(
    operation: str, form: str, x1: ArrayLike, x2: ArrayLike, transposed: bool = False, unit_diagonal: bool = False
) -> Array:
    matrices, sides = map(Array, promoted(operation, (x1, x2)))
    (a, dtype), (b, _) = floating_matrices(operation, matrices, square=True), widened(sides)
    b = b[:, None] if sides.ndim == 1 else b
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ShapeError(
            f"{operation} got matrices of shape {a.shape} and a right-hand side of shape {sides.shape}, which needs "
            f"{a.shape[-1]} rows. For a stack of vectors b, solve for b[..., None] and take [..., 0] of the result."
        )
    if unit_diagonal:
        a = where(eye(a.shape[-1], dtype=bool), 1, a)
    batch = common_shape(operation, a.shape[:-2], b.shape[:-2])
    if a.ndim == 2 and batch:  # One matrix is factorised once, for all the columns of the stack.
        columns = moveaxis(b, -2, 0)
        x = solved(form, a, columns.reshape(len(a), math.prod(columns.shape[1:])), transposed=transposed)
        x = moveaxis(x.reshape(columns.shape), 0, -2)
    else:
        a, b = (broadcast_to(part, batch + part.shape[-2:]) for part in (a, b))
        x = solved(form, a, b, transposed=transposed)
    return narrowed(x[..., 0] if sides.ndim == 1 else x, dtype)


def _inverse(a: Array, factors: Values | None = None) -> Array:
    return solved("general", a, broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape), factors=factors)


def _pivots(factors: Values) -> tuple[Array, Array]:
    """The diagonal of U, and the sign of the permutation of the rows."""
    packed, swaps = map(Array, factors)
    is_odd = (swaps != arange(swaps.shape[-1])).sum(axis=-1) % 2
    return diagonals_of(packed, 0), (1 - 2 * is_odd).astype(packed.dtype)


def _cofactors(a: Array, determinant: Array) -> Array:
    """The gradient of the determinant. Its own derivative needs the inverse, and so is NaN for a singular matrix."""

    def cofactors(a: Array, determinant: Array) -> Arrays:
        is_singular = determinant == 0
        call = Factorisation("cofactors", (), (Type(a.shape[-2:], a.dtype),))
        by_svd = Array(bind(call, [a._value, is_singular._value])[0])
        return [where(is_singular[..., None, None], by_svd, determinant[..., None, None] * _inverse(a).mT)]

    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        inverse = _inverse(inputs[0]).mT
        return [dots[1][..., None, None] * inverse - results[0] @ dots[0].mT @ inverse]

    return with_derivative("cofactors", cofactors, tangents, a, determinant)[0]
