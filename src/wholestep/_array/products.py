"""Matrix products and other contractions of two arrays."""

import math
from collections.abc import Callable, Sequence

from wholestep._array import dtypes
from wholestep._array.arguments import as_axes, as_axis, as_count, common_shape
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import convert, promoted
from wholestep._array.manipulation import moved
from wholestep._array.overflow import exact_contraction
from wholestep._base.errors import DTypeError, ShapeError
from wholestep._graph import build
from wholestep._graph.contraction import Dot, rounding_of
from wholestep._graph.core import DType, Value


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 @ x2. Leading axes broadcast; a vector acts as a row on the left, and as a column on the right."""
    (a, b), dtype = factors("matmul", (x1, x2))
    if a.ndim == 0 or b.ndim == 0:
        raise ShapeError(f"matmul needs vectors or matrices, got the shapes {a.shape} and {b.shape}. Scale with *.")
    inner = max(b.ndim - 2, 0)
    if a.shape[-1] != b.shape[inner]:
        raise ShapeError(
            f"matmul cannot multiply the shapes {a.shape} and {b.shape}: the first has {a.shape[-1]} columns and the "
            f"second has {b.shape[inner]} rows. Transpose one with x.mT, or change a size."
        )
    if b.ndim <= 2:  # the leading axes of `a` are only more rows, and one large product beats many small ones
        return multiplied("matmul", lambda a, b: contract(a, b, [a.ndim - 1], [0]), (a, b), dtype)
    try:
        batch = common_shape("matmul", a.shape[:-2], b.shape[:-2])
    except ShapeError:
        raise ShapeError(
            f"matmul cannot multiply the shapes {a.shape} and {b.shape}: all but the last two axes must broadcast."
        ) from None
    rows = a.shape[-2:-1]
    a = build.broadcast(a, (*batch, *(rows or (1,)), a.shape[-1]))
    product = multiplied("matmul", _dot, (a, build.broadcast(b, batch + b.shape[-2:])), dtype)
    return product.reshape(*batch, *rows, b.shape[-1])


def tensordot(x1: ArrayLike, x2: ArrayLike, /, *, axes: int | Sequence[Sequence[int]] = 2) -> Array:
    """The sum of products over pairs of axes: the last `axes` of x1 with the first of x2, or those in two lists."""
    (a, b), dtype = factors("tensordot", (x1, x2))
    if not isinstance(axes, Sequence):
        count = as_count("tensordot", "axes", axes)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ShapeError(f"tensordot needs a count or two lists of axes, got axes={axes}.")
    left, right = as_axes("tensordot", axes[0], a.shape), as_axes("tensordot", axes[1], b.shape)
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ShapeError(
            f"tensordot cannot pair the axes {left} of shape {a.shape} with the axes {right} of shape {b.shape}. "
            "Their sizes must be equal."
        )
    return multiplied("tensordot", lambda a, b: contract(a, b, left, right), (a, b), dtype)


def dot(x: Array, other: ArrayLike) -> Array:
    """NumPy's `x.dot(other)`, which is `matmul` for vectors and matrices, and `multiply` for a scalar."""
    y = convert("dot", other)
    return x * y if 0 in (x.ndim, y.ndim) else tensordot(x, y, axes=([-1], [max(y.ndim - 2, 0)]))


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix of each element of x1 times each element of x2. Both are flattened first.

    >>> ws.outer([1, 2], [3, 4]).tolist()
    [[3, 4], [6, 8]]
    """
    a, b = (Array(build.reshape(value, [value.size])) for value in promoted("outer", (x1, x2)))
    return a[:, None] * b


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The dot product along one axis. The other axes broadcast."""
    values, dtype = factors("vecdot", (x1, x2))
    a, b = (moved(x, [as_axis("vecdot", axis, x.shape)], [x.ndim - 1]) for x in values)
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot needs equal sizes along axis {axis}, got {values[0].shape} and {values[1].shape}.")
    shape = common_shape("vecdot", a.shape, b.shape)

    def total(a: Value, b: Value) -> Value:
        product = build.apply("mul", build.broadcast(a, shape), build.broadcast(b, shape))
        return build.reduce("add", product, [len(shape) - 1])

    return multiplied("vecdot", total, (a, b), dtype)


def factors(operation: str, arrays: Sequence[ArrayLike]) -> tuple[list[Value], DType]:
    """The arrays in the dtype that they multiply in, and the dtype of the result."""
    values = promoted(operation, arrays)
    dtype = values[0].dtype
    if dtype == dtypes.bool:
        raise DTypeError(f"{operation} got bool, but needs numbers. Cast with astype.")
    return [build.cast(value, dtypes.working(dtype)) for value in values], dtype


def multiplied(operation: str, compute: Callable[..., Value], values: Sequence[Value], dtype: DType) -> Array:
    """`compute(*values)`, a sum of products of what `factors` gave. One of integers is checked for overflow."""
    if dtype.kind in "iu":
        return Array(exact_contraction(operation, compute, values))
    return Array(build.cast(compute(*values), dtype))


def contract(a: Value, b: Value, left: Sequence[int], right: Sequence[int], batch: int = 0) -> Value:
    """Sum over paired axes. The result has the `batch` leading axes that both share, the rest of a, then of b."""
    shared, depth = a.shape[:batch], math.prod(a.shape[axis] for axis in left)
    a = moved(a, left, range(a.ndim - len(left), a.ndim))
    b = moved(b, right, range(batch, batch + len(right)))
    rows, columns = a.shape[batch : a.ndim - len(left)], b.shape[batch + len(right) :]
    a, b = build.reshape(a, (*shared, math.prod(rows), depth)), build.reshape(b, (*shared, depth, math.prod(columns)))
    return build.reshape(_dot(a, b), (*shared, *rows, *columns))


def _dot(a: Value, b: Value) -> Value:
    return Dot(operand_dtype=rounding_of(a.dtype))(a, b)
