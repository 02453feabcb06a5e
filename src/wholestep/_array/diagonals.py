"""Reading the diagonals of matrices, and making matrices from them."""

from wholestep._array.arguments import as_int
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import where
from wholestep._array.conversion import convert
from wholestep._array.creation import eye, zeros_like
from wholestep._array.repetition import pad
from wholestep._base.errors import ShapeError


def diag(x: ArrayLike, /, k: int = 0) -> Array:
    """The matrix that has a vector on diagonal k, or diagonal k of a matrix. Positive k is above the main diagonal.

    Raises `ShapeError` for any other number of axes.

    >>> ws.diag(ws.asarray([1, 2])).tolist(), ws.diag(ws.asarray([[1, 2], [3, 4]]), k=1).tolist()
    ([[1, 0], [0, 2]], [2])
    """
    array, k = convert("diag", x), as_int("diag", "k", k)
    if array.ndim == 2:
        return diagonals_of(array, k)
    if array.ndim != 1:
        raise ShapeError(
            f"diag needs a vector or a matrix, got the shape {array.shape}. For a stack, use ws.vmap(ws.diag) or "
            "ws.linalg.diagonal."
        )
    row = pad(array, (max(k, 0), max(-k, 0)))  # each element is in the column that it goes to
    return where(eye(len(row), k=k, dtype=bool), row, zeros_like(row))


def diagonals_of(x: Array, offset: int) -> Array:
    """One diagonal of each matrix, as a strided slice of its elements."""
    *batch, rows, columns = x.shape
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = (offset if offset >= 0 else -offset * columns) if count else 0
    return x.reshape(*batch, rows * columns)[..., start : start + count * (columns + 1) : columns + 1]
