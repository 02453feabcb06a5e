"""Products, powers and diagonals. These keep integer dtypes, and compile whole but for a negative power."""

from wholestep._array import dtypes, products, reductions
from wholestep._array.arguments import as_axis, as_int, common_shape
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import convert
from wholestep._array.creation import eye
from wholestep._array.diagonals import diagonals_of
from wholestep._array.dtypes import DTypeLike
from wholestep._array.manipulation import broadcast_to, matrix_transpose, moveaxis, stack, unstack
from wholestep._array.products import matmul, tensordot, vecdot
from wholestep._base.errors import ShapeError
from wholestep.linalg._operands import as_matrices, narrowed
from wholestep.linalg._systems import inv

__all__ = ["cross", "diagonal", "matmul", "matrix_power", "matrix_transpose", "outer", "tensordot", "trace", "vecdot"]


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross product along an axis of size 3, or else `ShapeError`. The other axes broadcast.

    >>> ws.linalg.cross([1, 0, 0], [0, 1, 0]).tolist()
    [0, 0, 1]
    """
    name = "linalg.cross"
    values, dtype = products.factors(name, (x1, x2))
    a, b = (moveaxis(Array(x), as_axis(name, axis, x.shape), -1) for x in values)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ShapeError(
            f"{name} needs size 3 along axis {axis}, got the shapes {values[0].shape} and {values[1].shape}."
        )
    common_shape(name, a.shape, b.shape)
    p, q = unstack(a, axis=-1), unstack(b, axis=-1)
    return narrowed(stack([p[i] * q[j] - p[j] * q[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=axis), dtype)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """The diagonal of each matrix that is `offset` above the main one.

    >>> ws.linalg.diagonal([[1, 2], [3, 4]]).tolist()
    [1, 4]
    """
    return diagonals_of(as_matrices("linalg.diagonal", x), as_int("linalg.diagonal", "offset", offset))


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """The `ws.sum` of each `diagonal`.

    >>> ws.linalg.trace([[1, 2], [3, 4]]).item()
    5
    """
    terms = diagonals_of(as_matrices("linalg.trace", x), as_int("linalg.trace", "offset", offset))
    return reductions.sum(terms, axis=-1, dtype=dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`ws.outer` of two vectors. Any other shape raises `ShapeError`.

    >>> ws.linalg.outer([1, 2], [3, 4]).tolist()
    [[3, 4], [6, 8]]
    """
    a, b = (convert("linalg.outer", x) for x in (x1, x2))
    if (a.ndim, b.ndim) != (1, 1):
        raise ShapeError(f"linalg.outer needs vectors, got the shapes {a.shape} and {b.shape}. ws.outer flattens them.")
    return products.outer(a, b)


def matrix_power(x: ArrayLike, n: int, /) -> Array:
    """The product of n copies of each square matrix, or of its inverse if n is negative.

    >>> ws.linalg.matrix_power([[1, 1], [1, 0]], 5).tolist()
    [[8, 5], [5, 3]]
    """
    a, count = as_matrices("linalg.matrix_power", x, square=True), as_int("linalg.matrix_power", "n", n)
    if count == 0:
        return broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape)
    dtype = dtypes.floating(a.dtype) if count < 0 else a.dtype
    base = Array(a._as(dtypes.working(dtype)))
    result = base = inv(base) if count < 0 else base
    for bit in f"{abs(count):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return narrowed(result, dtype)
