"""Checking and converting the matrices that the functions are given."""

from wholestep._array import dtypes
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import convert
from wholestep._base.errors import ShapeError
from wholestep._graph.core import DType


def as_matrices(operation: str, x: ArrayLike, *, square: bool = False) -> Array:
    array = convert(operation, x)
    if array.ndim < 2 or (square and array.shape[-1] != array.shape[-2]):
        raise ShapeError(
            f"{operation} needs a {'square ' * square}matrix or a stack of them, got the shape {array.shape}. "
            f"The last two axes are the rows and the columns{', and must have one size' * square}."
        )
    return array


def floating_matrices(operation: str, x: ArrayLike, *, square: bool = False) -> tuple[Array, DType]:
    """The matrices in float32 or float64, and the dtype of a result."""
    return widened(as_matrices(operation, x, square=square))


def widened(x: Array) -> tuple[Array, DType]:
    dtype = dtypes.floating(x.dtype)
    return Array(x._as(dtypes.working(dtype))), dtype


def narrowed(x: Array, dtype: DType) -> Array:
    return x.astype(dtype, copy=False)
