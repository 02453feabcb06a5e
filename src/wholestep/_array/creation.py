"""Making arrays."""

import math
from typing import Any, Literal

import numpy as np

from wholestep._array import dtypes
from wholestep._array.arguments import ShapeLike, as_count, as_int, as_shape, broadcasts_to, check_copy, common_shape
from wholestep._array.array import Array, ArrayLike, Number
from wholestep._array.conversion import RangeError, common_dtype, convert, operand, value_of
from wholestep._array.dtypes import DTypeLike, as_dtype
from wholestep._array.elementwise import select
from wholestep._array.interchange import copied, placed
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError, TraceError
from wholestep._base.options import as_bool
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import DType, Shape, Value
from wholestep._graph.lineage import inherit
from wholestep._graph.scalar import Iota


def asarray(
    obj: Any, /, *, dtype: DTypeLike | None = None, device: str | None = None, copy: bool | None = None
) -> Array:
    """An Array of numbers, nested sequences, a buffer or another library's array, all of which are copied.

    An array keeps its dtype, and Python numbers become bool, int32 or float32; ints that int32 cannot hold get 64 bits.
    `copy=False` raises unless `obj` is an Array that needs no change.
    """
    if type(obj) is Array and not obj._weak and dtype is None and device is None and copy is None:
        return obj
    check_copy("asarray", copy)
    wanted = None if dtype is None else as_dtype("asarray", dtype)
    unchanged = isinstance(obj, Array) and not obj._weak and (wanted is None or wanted == obj.dtype)
    if copy is False and not (unchanged and device in (None, obj.device)):
        raise ArgumentError(f"asarray has to copy this {type(obj).__name__}. Leave out copy=False.")
    if unchanged:
        return placed(copied(obj) if copy else obj, device)
    return placed(Array(value_of("asarray", obj, wanted)), device)


def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None) -> Array:
    """x as another dtype. From float to integer it rounds toward zero, saturates, and takes NaN to 0."""
    keeps = copy is False and device is None
    if keeps and type(x) is Array and x._value.dtype is dtype and not x._weak and x._exact is None:
        return x  # Layers and optimisers ask this of each of their arrays.
    array, wanted = convert("astype", x), as_dtype("astype", dtype)
    if array._exact is not None:
        array = Array(array._value, weak=True)  # a Python int wraps round too when it is cast on purpose
    result = asarray(array, dtype=wanted, device=device, copy=as_bool("astype", "copy", copy) or None)
    inherit(result._value, array._value)  # a cast to the same dtype may be a copy, which no primitive has made
    return result


def full(
    shape: ShapeLike, fill_value: ArrayLike, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """An array filled with a number, or with an array that broadcasts to `shape`."""
    return _filled("full", shape, fill_value, dtype, device)


def zeros(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """An array of zeros, float32 by default."""
    return _filled("zeros", shape, 0.0, dtype, device)


def ones(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """An array of ones, float32 by default."""
    return _filled("ones", shape, 1.0, dtype, device)


def empty(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """The same as `zeros`."""
    return _filled("empty", shape, 0.0, dtype, device)


def full_like(
    x: ArrayLike, /, fill_value: ArrayLike, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """`full` with the shape and dtype of x."""
    return _filled_like("full_like", x, fill_value, dtype, device)


def zeros_like(x: ArrayLike, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """`zeros` with the shape and dtype of x."""
    return _filled_like("zeros_like", x, 0, dtype, device)


def ones_like(x: ArrayLike, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """`ones` with the shape and dtype of x."""
    return _filled_like("ones_like", x, 1, dtype, device)


def empty_like(x: ArrayLike, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """The same as `zeros_like`."""
    return _filled_like("empty_like", x, 0, dtype, device)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """start, start + step, ... short of stop; or 0, 1, ... short of a single argument.

    If all are ints it is int32, or int64 if int32 cannot hold them.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = (_fixed_number("arange", number) for number in (start, stop, step))
    if step == 0 or not all(math.isfinite(number) for number in (start, stop, step)):
        raise ArgumentError(f"arange needs finite numbers and a step other than 0, got {start}, {stop} and {step}.")
    whole = all(isinstance(number, int) for number in (start, stop, step))
    count = max(0, -((start - stop) // step) if whole else math.ceil((stop - start) / step))
    last = start + (count - 1) * step
    if dtype is None and whole:
        fits = not count or (dtypes.holds(dtypes.int32, start) and dtypes.holds(dtypes.int32, last))
        dtype = dtypes.int32 if fits else dtypes.int64
    dtype = as_dtype("arange", float if dtype is None else dtype)
    if dtype.kind == "b":
        raise DTypeError("arange cannot count in bool. Use an integer or floating dtype.")
    if dtype.kind in "iu" and count and not (dtypes.holds(dtype, int(start)) and dtypes.holds(dtype, int(last))):
        raise RangeError(f"arange cannot hold {start} to {last} in {dtype}. Ask for a wider one with dtype=.")
    if whole and dtype.kind in "iu":
        value = Iota(count, dtype)()
        # The elements fit, so arithmetic that wraps round reaches them even where the step does not fit.
        if step != 1:
            value = apply("mul", value, _wrapped(step, dtype))
        if start != 0:
            value = apply("add", value, _wrapped(start, dtype))
    elif start == 0 and step == 1 and dtypes.working(dtype) == dtype:
        value = Iota(count, dtype)()
    else:
        value = value_of("arange", float(start) + np.arange(count) * float(step), dtype)
    return placed(Array(value), device)


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced numbers from start to stop, along a new first axis."""
    count, endpoint = as_count("linspace", "num", num), as_bool("linspace", "endpoint", endpoint)
    low, high = operand("linspace", start), operand("linspace", stop)
    dtype = dtypes.floating(common_dtype("linspace", [low, high])) if dtype is None else as_dtype("linspace", dtype)
    shape = (count, *common_shape("linspace", np.shape(low), np.shape(high)))
    if isinstance(low, Array) or isinstance(high, Array):
        working = dtypes.working(dtypes.floating(dtype))
        share = np.linspace(0, 1, count, endpoint=endpoint).reshape(count, *(1,) * (len(shape) - 1))
        a, b, of_a, of_b = (Array(value_of("linspace", x, working)) for x in (low, high, 1 - share, share))
        value = (a * of_a + b * of_b)._as(dtype)
    else:
        with np.errstate(all="ignore"):
            scale = 1.0 if math.isfinite(float(high) - float(low)) else 2.0  # the span may overflow
            points = np.linspace(low / scale, high / scale, count, endpoint=endpoint) * scale
        value = value_of("linspace", points, dtype)
    return placed(Array(value), device)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """A matrix with ones on the diagonal that is k above the main one."""
    shape = as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    ones = apply("eq", *_diagonals("eye", shape, k))
    return placed(Array(build.cast(ones, as_dtype("eye", float if dtype is None else dtype))), device)


def tril(x: ArrayLike, /, *, k: int = 0) -> Array:
    """Each matrix with zeros above diagonal k."""
    value = value_of("tril", x)
    diagonal, chosen = _diagonals("tril", value.shape, k)
    return Array(select(apply("le", diagonal, chosen), value, 0))


def triu(x: ArrayLike, /, *, k: int = 0) -> Array:
    """Each matrix with zeros below diagonal k."""
    value = value_of("triu", x)
    diagonal, chosen = _diagonals("triu", value.shape, k)
    return Array(select(apply("le", chosen, diagonal), value, 0))


def meshgrid(*arrays: ArrayLike, indexing: Literal["xy", "ij"] = "xy") -> list[Array]:
    """Coordinate arrays from vectors. With "xy" the first two axes are swapped, as for an image."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f'meshgrid needs indexing="xy" or "ij", got {indexing!r}.')
    vectors = [value_of("meshgrid", x) for x in arrays]
    if any(vector.ndim != 1 for vector in vectors):
        raise ShapeError(f"meshgrid needs vectors, got the shapes {[x.shape for x in vectors]}. Flatten them first.")
    axes = list(range(len(vectors)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    shape = tuple(vectors[axis].size for axis in axes)
    return [Array(along(vector, axis, shape)) for vector, axis in zip(vectors, axes, strict=True)]


def along(vector: Value, axis: int, shape: Shape) -> Value:
    """A vector laid along one axis of `shape`, and repeated along the others."""
    return build.broadcast(build.reshape(vector, [n if i == axis else 1 for i, n in enumerate(shape)]), shape)


def positions(shape: Shape, axis: int, dtype: DType | None = None) -> Value:
    """Each element's position along an axis."""
    return along(Iota(shape[axis], dtypes.position_dtype(shape[axis]) if dtype is None else dtype)(), axis, shape)


def _diagonals(operation: str, shape: Shape, k: int) -> tuple[Value, int]:
    """The diagonal that each element is on, and k brought within reach of its dtype."""
    if len(shape) < 2:
        raise ShapeError(f"{operation} needs a matrix or a stack of them, got the shape {shape}.")
    dtype = dtypes.position_dtype(max(shape[-2:]))
    diagonal = apply("sub", positions(shape, len(shape) - 1, dtype), positions(shape, len(shape) - 2, dtype))
    return diagonal, max(-shape[-2], min(as_int(operation, "k", k), shape[-1]))


def _filled(operation: str, shape: ShapeLike, fill: ArrayLike, dtype: DTypeLike | None, device: str | None) -> Array:
    sizes = as_shape(operation, shape)
    value = value_of(operation, fill, None if dtype is None else as_dtype(operation, dtype))
    if not broadcasts_to(value.shape, sizes):
        raise ShapeError(f"{operation} cannot broadcast a fill of shape {value.shape} to the shape {sizes}.")
    return placed(Array(build.broadcast(value, sizes)), device)


def _filled_like(operation: str, x: ArrayLike, fill: ArrayLike, dtype: DTypeLike | None, device: str | None) -> Array:
    like = x if isinstance(x, np.ndarray) else convert(operation, x)
    return _filled(operation, like.shape, fill, like.dtype if dtype is None else dtype, device)


def _fixed_number(operation: str, number: Any) -> Number:
    try:
        found = number.item() if isinstance(number, Array | np.ndarray | np.generic) else number
    except TraceError:
        raise TraceError(
            f"{operation} needs its limits while tracing, since they fix its length, but one is a run-time value. "
            "Write start + ws.arange(length), or list the argument in jit's `static`."
        ) from None
    if not isinstance(found, int | float):
        raise DTypeError(f"{operation} needs numbers, got {number!r}.")
    return found


def _wrapped(number: int, dtype: DType) -> int:
    least = dtypes.iinfo(dtype).min
    return (number - least) % (1 << 8 * dtype.itemsize) + least
