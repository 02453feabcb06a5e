"""Sorting, and searching what is sorted."""

from typing import Literal, NamedTuple

from wholestep._array import dtypes
from wholestep._array.arguments import as_axis, as_count
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import promoted, value_of
from wholestep._array.elementwise import is_nan, select
from wholestep._array.indexing import gather_along, take
from wholestep._array.manipulation import moved
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import check_bools
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import Value
from wholestep._graph.indexing import Gather
from wholestep._graph.reduction import Argsort


class TopK(NamedTuple):
    values: Array
    indices: Array


def argsort(x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The int32 positions that sort x along an axis. Equal elements always keep their order, and NaN is greatest."""
    check_bools("argsort", descending=descending, stable=stable)
    value = value_of("argsort", x)
    return Array(sorting_order(value, as_axis("argsort", axis, value.shape), descending))


def sort(x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """x in the order that `argsort` gives."""
    check_bools("sort", descending=descending, stable=stable)
    value = value_of("sort", x)
    axis = as_axis("sort", axis, value.shape)
    return Array(gather_along(value, sorting_order(value, axis, descending), axis))


def top_k(x: ArrayLike, k: int, /, *, axis: int = -1) -> TopK:
    """The k greatest elements along an axis, greatest first, and their int32 positions. A tie goes to the earlier."""
    value, count = value_of("top_k", x), as_count("top_k", "k", k)
    axis = as_axis("top_k", axis, value.shape)
    if count > value.shape[axis]:
        raise ShapeError(f"top_k cannot take {count} elements along axis {axis} of the shape {value.shape}. Lower k.")
    indices = sorting_order(value, axis, True, count)
    return TopK(Array(gather_along(value, indices, axis)), Array(indices))


def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, *, side: Literal["left", "right"] = "left", sorter: ArrayLike | None = None
) -> Array:
    """For each element of x2, the first or last position at which the ascending vector x1 could take it.

    `sorter` holds the indices that sort x1, if it is not sorted.
    """
    if side not in ("left", "right"):
        raise ArgumentError(f'searchsorted needs side="left" or "right", got {side!r}.')
    table, wanted = (build.cast(x, dtypes.working(x.dtype)) for x in promoted("searchsorted", (x1, x2)))
    if table.ndim != 1:
        raise ShapeError(f"searchsorted needs a vector to search, got the shape {table.shape}. Use vmap for several.")
    if sorter is not None:
        ordered = take(Array(table), sorter)._value
        if ordered.shape != table.shape:
            raise ShapeError(f"searchsorted needs a sorter of shape {table.shape}, got {ordered.shape}.")
        table = ordered
    # A binary search that settles one bit of the answer in each round.
    count = build.full(wanted.shape, 0, dtypes.position_dtype(table.size))
    for bit in reversed(range(table.size.bit_length())):
        longer = apply("add", apply("min", count, table.size - (1 << bit)), 1 << bit)
        last = Gather()(table, apply("sub", longer, 1))
        before = _precedes(last, wanted) if side == "left" else apply("not", _precedes(wanted, last))
        count = select(before, longer, count)
    return Array(count)


def _precedes(a: Value, b: Value) -> Value:
    less = apply("lt", a, b)
    return apply("or", less, apply("and", is_nan(b), apply("eq", a, a))) if a.dtype.kind == "f" else less


def sorting_order(x: Value, axis: int, descending: bool, count: int | None = None) -> Value:
    """The positions that sort x along an axis, or only the first `count`, which are quicker to find."""
    if dtypes.position_dtype(x.shape[axis]) != dtypes.int32:
        raise ShapeError(
            f"Sorting numbers the elements with dtype=int32, which cannot reach the {x.shape[axis]:,} along axis "
            f"{axis} of the shape {x.shape}. Sort the array in parts, or with NumPy."
        )
    last = x.ndim - 1
    rows = moved(build.cast(x, dtypes.int32 if x.dtype == dtypes.bool else dtypes.working(x.dtype)), [axis], [last])
    return moved(Argsort(descending, count)(rows), [last], [axis])
