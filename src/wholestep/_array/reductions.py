"""Combining elements along axes: totals, statistics, extremes and running totals."""

import builtins
import dataclasses
import math
from collections.abc import Callable

import numpy as np

from wholestep._array import dtypes, moments, overflow
from wholestep._array.arguments import Axes, as_axes, as_axis, as_count, as_float, with_size
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import constant_value, convert, value_of
from wholestep._array.creation import positions
from wholestep._array.dtypes import DTypeLike
from wholestep._array.elementwise import is_nan, select
from wholestep._array.manipulation import concat, joined, sliced
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._base.options import as_bool
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import DType, Shape, Value, tape
from wholestep._graph.reduction import Cumulate


@dataclasses.dataclass(frozen=True)
class _Reduction:
    """The checked axes of a reduction, in ascending order, with the elements in each result and the result's shape."""

    axes: list[int]
    terms: int
    shape: Shape

    @classmethod
    def of(cls, operation: str, shape: Shape, axis: Axes, keepdims: bool) -> "_Reduction":
        axes, keepdims = sorted(as_axes(operation, axis, shape)), as_bool(operation, "keepdims", keepdims)
        kept = tuple(1 if i in axes else size for i, size in enumerate(shape) if keepdims or i not in axes)
        return cls(axes, math.prod(shape[i] for i in axes), kept)

    def add(self, x: Value, dtype: DType) -> Value:
        if tape.tracing or dtypes.kind(dtype) == "f" or dtypes.kind(x.dtype) == "f":
            return build.reduce("add", build.cast(x, dtype), self.axes)
        # NumPy widens integers as it adds them, where a cast would first make a copy up to eight times as large.
        return constant_value(np.asarray(np.add.reduce(x.host(), tuple(self.axes), dtype.type)))

    def result(self, value: Value, dtype: DType | None = None) -> Array:
        return Array(build.reshape(value if dtype is None else build.cast(value, dtype), self.shape))


def sum(x: ArrayLike, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    """The total. One of integers wraps round only if `dtype` is given.

    Booleans and integers narrower than 32 bits add up in 32 bits, or in int64 if so many could need it. Wider integers
    keep their dtype, and a total that does not fit raises `BoundsError`.
    """
    array = convert("sum", x)
    along = _Reduction.of("sum", array.shape, axis, keepdims)
    return along.result(_total("sum", array, dtype, along.terms, along.add))


def prod(x: ArrayLike, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    """The product. One of integers has at least 32 bits, and without `dtype` raises `BoundsError` if it needs more."""
    array = convert("prod", x)
    along = _Reduction.of("prod", array.shape, axis, keepdims)
    return along.result(_product("prod", array, dtype, lambda value: build.reduce("mul", value, along.axes)))


def mean(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The average, which is NaN for no elements. Integers and booleans give float32."""
    array = convert("mean", x)
    along, dtype = _Reduction.of("mean", array.shape, axis, keepdims), dtypes.floating(array.dtype)
    if array.dtype != dtype and array.dtype.itemsize < 4:
        total = overflow.exact_sum("mean", array._value, along.terms, along.add)
        return along.result(apply("div", build.cast(total, dtype), along.terms))
    return along.result(moments.mean(array._as(dtypes.working(dtype)), along.axes), dtype)


def var(x: ArrayLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The sum of squared deviations over `n - correction`, or NaN if that is not positive."""
    return _dispersion("var", moments.variance, x, axis, correction, keepdims)


def std(x: ArrayLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The square root of `var`. Where it is 0, so is its gradient."""
    return _dispersion("std", moments.deviation, x, axis, correction, keepdims)


def max(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The greatest element, or NaN if there is one. An empty axis is an error."""
    return _extreme("max", x, axis, keepdims)


def min(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The least element, or NaN if there is one. An empty axis is an error."""
    return _extreme("min", x, axis, keepdims)


def argmax(x: ArrayLike, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first greatest element or NaN: along an axis, or in the flattened array."""
    return _position("max", x, axis, keepdims)


def argmin(x: ArrayLike, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first least element or NaN: along an axis, or in the flattened array."""
    return _position("min", x, axis, keepdims)


def all(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether every element is nonzero."""
    return _reduced("all", "min", value_of("all", x, dtypes.bool), axis, keepdims)


def any(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether some element is nonzero."""
    return _reduced("any", "max", value_of("any", x, dtypes.bool), axis, keepdims)


def count_nonzero(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The number of nonzero elements, as int32, or as int64 if there could be more than int32 holds."""
    value = value_of("count_nonzero", x, dtypes.bool)
    along = _Reduction.of("count_nonzero", value.shape, axis, keepdims)
    return along.result(overflow.exact_sum("count_nonzero", value, along.terms, along.add))


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """The running total along an axis, which only a vector may leave out. `include_initial` puts a 0 first."""
    return _running("cumulative_sum", "add", x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """The running product along an axis, which only a vector may leave out. `include_initial` puts a 1 first."""
    return _running("cumulative_prod", "mul", x, axis, dtype, include_initial)


def diff(
    x: ArrayLike, /, *, axis: int = -1, n: int = 1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> Array:
    """Each element less the one before it, n times over, after joining `prepend` and `append` to the ends."""
    result = convert("diff", x)
    axis, edge = as_axis("diff", axis, result.shape), result.shape
    parts = [convert("diff", part) for part in (prepend, result, append) if part is not None]
    for i, part in enumerate(parts):
        if part.ndim == 0:
            parts[i] = Array(build.broadcast(part._value, with_size(edge, axis, 1)), part._weak)
    whole = concat(parts, axis=axis)
    result = whole.astype(dtypes.working(whole.dtype), copy=False)
    for _ in range(builtins.min(as_count("diff", "n", n), result.shape[axis])):
        later, earlier = (Array(sliced(result._value, axis, start, result.shape[axis] - 1)) for start in (1, 0))
        result = later != earlier if result.dtype == dtypes.bool else later - earlier
    return result.astype(whole.dtype, copy=False)


def _reduced(operation: str, op: str, x: Value, axis: Axes, keepdims: bool) -> Array:
    along = _Reduction.of(operation, x.shape, axis, keepdims)
    return along.result(build.reduce(op, x, along.axes))


def _total(operation: str, x: Array, dtype: DTypeLike | None, terms: int, add: overflow.Adder) -> Value:
    if dtype is None and dtypes.kind(x.dtype) != "f":
        return overflow.exact_sum(operation, x._as(x.dtype), terms, add)
    result = _result_dtype(operation, x, dtype)
    return build.cast(add(x._as(result), dtypes.working(result)), result)


def _product(operation: str, x: Array, dtype: DTypeLike | None, multiply: Callable[[Value], Value]) -> Value:
    if dtype is None and dtypes.kind(x.dtype) != "f":
        return overflow.exact_product(operation, x._as(x.dtype), multiply)
    result = _result_dtype(operation, x, dtype)
    return build.cast(multiply(build.cast(x._as(result), dtypes.working(result))), result)


def _result_dtype(operation: str, x: Array, dtype: DTypeLike | None) -> DType:
    if (result := x.dtype if dtype is None else dtypes.as_dtype(operation, dtype)) == dtypes.bool:
        raise DTypeError(f"{operation} cannot give bool. Use ws.any or ws.all.")
    return result


def _dispersion(
    operation: str, measure: Callable[..., Value], x: ArrayLike, axis: Axes, correction: float, keepdims: bool
) -> Array:
    array = convert(operation, x)
    along, correction = (
        _Reduction.of(operation, array.shape, axis, keepdims),
        as_float(operation, "correction", correction),
    )
    return along.result(measure(array._as(array.dtype), along.axes, correction), dtypes.floating(array.dtype))


def _candidates(operation: str, x: Array, axis: Axes, keepdims: bool) -> tuple[Value, _Reduction]:
    along = _Reduction.of(operation, x.shape, axis, keepdims)
    if along.terms == 0:
        raise ShapeError(
            f"{operation} has no element to choose along the axes {tuple(along.axes)} of the shape {x.shape}."
        )
    return x._as(dtypes.working(x.dtype)), along


def _extreme(op: str, x: ArrayLike, axis: Axes, keepdims: bool) -> Array:
    array = convert(op, x)
    value, along = _candidates(op, array, axis, keepdims)
    return along.result(build.reduce(op, value, along.axes), array.dtype)


def _position(op: str, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    value, along = _candidates("arg" + op, convert("arg" + op, x), axis, keepdims)
    if axis is None:
        value, axis = build.reshape(value, [value.size]), 0
    axis = as_axis("arg" + op, axis, value.shape)
    if not tape.tracing:  # compiled code fuses the steps below, but here each would be a whole array
        first = (np.argmax if op == "max" else np.argmin)(value.host(), axis)
        return along.result(constant_value(np.asarray(first, dtypes.position_dtype(along.terms))))
    best = build.reshape(build.reduce(op, value, [axis]), with_size(value.shape, axis, 1))
    found = apply("eq", value, build.broadcast(best, value.shape))
    if value.dtype.kind == "f":
        found = apply("or", found, is_nan(value))
    return along.result(build.reduce("min", select(found, positions(value.shape, axis), along.terms - 1), [axis]))


def _running(operation: str, op: str, x: ArrayLike, axis: int | None, dtype: DTypeLike | None, initial: bool) -> Array:
    array = convert(operation, x)
    if axis is None and array.ndim > 1:
        raise ArgumentError(f"{operation} needs `axis` for an array of shape {array.shape}.")
    if array.ndim == 0:
        array = array.reshape(1)
    axis = as_axis(operation, 0 if axis is None else axis, array.shape)
    cumulate = Cumulate(op, axis)
    if op == "add":
        result = _total(operation, array, dtype, array.shape[axis], lambda x, wide: cumulate(build.cast(x, wide)))
    else:
        result = _product(operation, array, dtype, cumulate)
    if as_bool(operation, "include_initial", initial):
        result = joined([build.full(with_size(array.shape, axis, 1), int(op == "mul"), result.dtype), result], axis)
    return Array(result)
