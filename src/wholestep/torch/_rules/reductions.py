"""Combining elements along axes. A result is reshaped to what PyTorch returned, so no rule reads `keepdim`."""

import math
from collections.abc import Callable
from typing import Any

import wholestep as ws
from wholestep._array import dtypes
from wholestep._array.creation import positions
from wholestep._array.sorting import sorting_order
from wholestep.linalg._norms import unscaled_norm
from wholestep.torch._rules.operands import along, arithmetic, at_axis, axes_of, cast, is_float, promoted, widened
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported


def _terms(op: Operation, x: ws.Array) -> ws.Array:
    """The elements in the result's dtype, and then in one that can add them up."""
    dtype = op.result.dtype
    return cast(cast(x, dtype), ws.int64 if dtype == ws.bool else dtypes.working(dtype))


@rule("sum")
def total(op: Operation, x: ws.Array, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x = _terms(op, x)
    return ws.sum(x, axis=axes_of(x, dims), dtype=x.dtype)


@rule("nansum")
def nansum(op: Operation, x: ws.Array, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return total(op, ws.where(x != x, cast(0, x.dtype), x), dims)


@rule("mean")
@arithmetic
def mean(op: Operation, x: ws.Array, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    axes = axes_of(x, dims)
    return x.sum(axis=axes) / math.prod(x.shape[axis] for axis in axes)


@rule("prod")
def prod(op: Operation, x: ws.Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x = _terms(op, x)
    return ws.prod(x, axis=axes_of(x, dim), dtype=x.dtype)


@rule("cumsum")
def cumsum(op: Operation, x: ws.Array, dim: int, dtype: Any = None) -> Any:
    x, axis = along(_terms(op, x), dim)
    return ws.cumulative_sum(x, axis=axis, dtype=x.dtype)


@rule("cumprod")
def cumprod(op: Operation, x: ws.Array, dim: int, dtype: Any = None) -> Any:
    x, axis = along(_terms(op, x), dim)
    return ws.cumulative_prod(x, axis=axis, dtype=x.dtype)


def _running(combine: Callable[[ws.Array, ws.Array], ws.Array], x: ws.Array, axis: int) -> ws.Array:
    """Each round doubles the number of elements that every result covers."""
    for shift in (1 << bit for bit in range((x.shape[axis] - 1).bit_length())):
        later = combine(x[at_axis(axis, slice(shift, None))], x[at_axis(axis, slice(-shift))])
        x = ws.concat([x[at_axis(axis, slice(shift))], later], axis=axis)
    return x


@rule("logcumsumexp")
@widened
def logcumsumexp(op: Operation, x: ws.Array, dim: int) -> Any:
    return _running(ws.logaddexp, *along(x, dim))


@rule("cummax", "cummin")
def running_extreme(op: Operation, x: ws.Array, dim: int) -> Any:
    """The index is that of the latest element to reach the extreme."""
    x, axis = along(x, dim)
    extremes = _running(ws.maximum if op.name.startswith("cummax") else ws.minimum, x, axis)
    reached = ws.where((x == extremes) | (x != x), ws.Array(positions(x.shape, axis)), 0)
    return extremes, _running(ws.maximum, reached, axis)


@rule("logsumexp")
@arithmetic
def logsumexp(op: Operation, x: ws.Array, dims: Any, keepdim: bool = False) -> Any:
    return ws.logsumexp(x, axes_of(x, dims), keepdims=True)


@rule("all", "_is_all_true")
def every(op: Operation, x: ws.Array, dims: Any = None, keepdim: bool = False) -> Any:
    return ws.all(x, axis=() if dims == [] else axes_of(x, dims))


@rule("any", "_is_any_true")
def some(op: Operation, x: ws.Array, dims: Any = None, keepdim: bool = False) -> Any:
    return ws.any(x, axis=() if dims == [] else axes_of(x, dims))


@rule("amax")
def amax(op: Operation, x: ws.Array, dims: Any = None, keepdim: bool = False) -> Any:
    return x.max(axis=axes_of(x, dims))


@rule("amin")
def amin(op: Operation, x: ws.Array, dims: Any = None, keepdim: bool = False) -> Any:
    return x.min(axis=axes_of(x, dims))


@rule("argmax")
def argmax(op: Operation, x: ws.Array, dim: int | None = None, keepdim: bool = False) -> Any:
    return ws.argmax(x, axis=dim if x.ndim else None)


@rule("argmin")
def argmin(op: Operation, x: ws.Array, dim: int | None = None, keepdim: bool = False) -> Any:
    return ws.argmin(x, axis=dim if x.ndim else None)


@rule("max")
def greatest(op: Operation, x: ws.Array, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.max() if dim is None else (amax(op, x, dim), argmax(op, x, dim))


@rule("min")
def least(op: Operation, x: ws.Array, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.min() if dim is None else (amin(op, x, dim), argmin(op, x, dim))


@rule("var", "std", "var_mean", "std_mean")
@widened
def dispersion(op: Operation, x: ws.Array, dims: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    axes, correction = axes_of(x, dims), 1 if correction is None else correction
    count = math.prod(x.shape[axis] for axis in axes)
    measure = ws.var if op.name.startswith("var") else ws.std
    # With no degrees of freedom PyTorch divides by zero.
    spread = measure(x, axis=axes, correction=correction) if count > correction else measure(x, axis=axes) * math.inf
    return spread if len(op.results) == 1 else (spread, mean(op, x, dims))


def norm(x: ws.Array, order: Any, axes: tuple[int, ...]) -> ws.Array:
    """The vector norm of any order."""
    if isinstance(order, ws.Array):
        raise Unsupported("takes a norm whose order changes between calls")
    return unscaled_norm(x, order, axes).squeeze(axes)


@rule("linalg_vector_norm", "norm")
def vector_norm(
    op: Operation, x: ws.Array, order: Any = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    dims = None if op.name.startswith("_foreach_") else dims  # that form has the dtype in this place
    return norm(cast(x, dtypes.working(op.result.dtype)), 2 if order is None else order, axes_of(x, dims))


@rule("sort")
def sort(op: Operation, x: ws.Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    x, axis = along(x, dim)
    return ws.sort(x, axis=axis, descending=descending), ws.argsort(x, axis=axis, descending=descending)


@rule("topk")
def topk(op: Operation, x: ws.Array, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    x, axis = along(x, dim)
    indices = ws.Array(sorting_order(x._value, axis, largest, k))
    return ws.take_along_axis(x, indices, axis=axis), indices


@rule("kthvalue")
def kthvalue(op: Operation, x: ws.Array, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    x, axis = along(x, dim)
    return [part[at_axis(axis, k - 1)] for part in sort(op, x, axis)]


@rule("median")
def median(op: Operation, x: ws.Array, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the middle elements, or the first NaN."""
    if not x.size:
        return math.nan
    x, axis = (x.reshape(-1), 0) if dim is None else along(x, dim)
    value, index = kthvalue(op, x, (x.shape[axis] + 1) // 2, axis)
    if is_float(x):
        has_nan = ws.isnan(x).any(axis=axis)
        value, index = ws.where(has_nan, math.nan, value), ws.where(has_nan, ws.argmax(x, axis=axis), index)
    return value if dim is None else (value, index)


@rule("searchsorted")
def searchsorted(
    op: Operation, table: ws.Array, x: Any, *, right: bool = False, side: Any = None, sorter: Any = None, **options: Any
) -> Any:
    if not table.shape[-1]:
        return 0
    table, x = promoted(table if sorter is None else ws.take_along_axis(table, sorter), x)

    def search(row: ws.Array, wanted: ws.Array) -> ws.Array:
        return ws.searchsorted(row, wanted, side="right" if right or side == "right" else "left")

    if table.ndim == 1:
        return search(table, x)
    return ws.vmap(search)(table.reshape(-1, table.shape[-1]), x.reshape(-1, x.shape[-1]))


@rule("bucketize")
def bucketize(op: Operation, x: Any, boundaries: ws.Array, **options: Any) -> Any:
    return searchsorted(op, boundaries, x, **options)
