"""Reading and writing at positions that tensors give. One that is out of range raises `BoundsError`.

PyTorch counts a negative position from the end in `x[index]`, `take`, `put` and `index_fill`, and nowhere else.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._array import dtypes
from wholestep._array.creation import positions
from wholestep._graph.core import Host
from wholestep.nn import _labels
from wholestep.torch._rules.operands import along, at_axis, cast, is_float, widened
from wholestep.torch._rules.pointwise import scaled
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported


def checked(index: ws.Array, size: int) -> ws.Array:
    """Positions from the front of an axis."""
    message = f"Index {{value}} is out of range for an axis of size {size}."
    return cast(_labels.checked(index, size, message), dtypes.position_dtype(size))


def _is_mask(index: ws.Array) -> bool:
    return index.dtype in (ws.bool, ws.uint8)


def _unchanging(op: Operation, x: ws.Array, use: str) -> Host:
    """The contents of a tensor that decides a shape, such as the mask of a graph's training nodes."""
    if (contents := op.known(x)) is None:
        raise Unsupported(f"{use} that may change, so values decide a shape. Use torch.where, or a tensor of indices")
    op.require(x == ws.asarray(contents))
    return contents


def _key(op: Operation, indices: Sequence[ws.Array | None]) -> tuple[Any, ...]:
    def entry(index: ws.Array) -> Any:
        return _unchanging(op, index, "indexes with a mask") != 0 if _is_mask(index) else index

    return tuple(slice(None) if index is None else entry(index) for index in indices)


def _added(x: ws.Array, key: Any, values: Any) -> ws.Array:
    """Booleans add up as counts, and any count but zero is true."""
    return (cast(x, ws.int32) if x.dtype == ws.bool else x).at[key].add(values)


@rule("index", "_unsafe_index", data_decides_shape=True)
def index(op: Operation, x: ws.Array, indices: list[ws.Array | None]) -> Any:
    return x[_key(op, indices)]


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(
    op: Operation, x: ws.Array, indices: list[Any], values: Any, accumulate: bool = False, unsafe: bool = False
) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    values, (axis, mask) = cast(values, x.dtype), given[0]
    after = x.ndim - axis - mask.ndim
    if len(given) == 1 and _is_mask(mask) and (values.ndim <= after or values.size == 1):
        # Every chosen place gets the same values, so their number does not matter.
        values = values.reshape(()) if values.size == 1 else values
        return ws.where(mask.reshape(mask.shape + (1,) * after), _added(x, ..., values) if accumulate else values, x)
    return _added(x, _key(op, indices), values) if accumulate else x.at[_key(op, indices)].set(values)


@rule("masked_select", data_decides_shape=True)
def masked_select(op: Operation, x: ws.Array, mask: ws.Array) -> Any:
    x, spread = ws.broadcast_arrays(x, mask)
    return x[np.broadcast_to(_unchanging(op, mask, "selects with a mask"), spread.shape)]


@rule("nonzero", data_decides_shape=True)
def nonzero(op: Operation, x: ws.Array) -> Any:
    return ws.asarray(np.argwhere(_unchanging(op, x, "finds the nonzero elements of a tensor")))


@rule("repeat_interleave.Tensor", data_decides_shape=True)
def repeat_interleave(op: Operation, counts: ws.Array, output_size: int | None = None) -> Any:
    """Each position of `counts`, as often as it says."""
    if output_size is None:
        return ws.asarray(np.repeat(np.arange(len(counts)), _unchanging(op, counts, "repeats by counts")))
    op.require((counts >= 0) & (counts.sum() == output_size))
    return ws.searchsorted(ws.cumulative_sum(counts), ws.arange(output_size, dtype=counts.dtype), side="right")


@rule("bincount", data_decides_shape=True)
def bincount(op: Operation, x: ws.Array, weights: ws.Array | None = None, minlength: int = 0) -> Any:
    """The greatest value decides the length, so a call whose result would have another is left to PyTorch."""
    (length,), dtype = op.result
    if not x.size:
        return 0
    if length > minlength:
        op.require(x.max() == length - 1)
    return ws.zeros(length, dtype=dtype).at[checked(x, length)].add(1 if weights is None else cast(weights, dtype))


@rule("take")
def take(op: Operation, x: ws.Array, index: ws.Array) -> Any:
    return x.reshape(-1)[index]


@rule("put")
def put(op: Operation, x: ws.Array, index: ws.Array, values: ws.Array, accumulate: bool = False) -> Any:
    return index_put(op, x.reshape(-1), [index.reshape(-1)], values.reshape(-1), accumulate)


@rule("masked_scatter")
def masked_scatter(op: Operation, x: ws.Array, mask: ws.Array, source: ws.Array) -> Any:
    mask = ws.broadcast_to(mask, op.result.shape)
    counts = ws.cumulative_sum(mask.reshape(-1))
    op.require(counts[-1] <= source.size)
    return ws.where(mask, source.reshape(-1)[ws.maximum(counts - 1, 0)].reshape(mask.shape), x) if source.size else x


@rule("masked_scatter_backward")
def masked_scatter_backward(op: Operation, grad: ws.Array, mask: ws.Array, sizes: Any) -> Any:
    mask, size = ws.broadcast_to(mask, grad.shape).reshape(-1), math.prod(sizes)
    places = ws.where(mask, ws.cumulative_sum(mask) - 1, size)  # the others go to a spare place at the end
    return ws.zeros(size + 1, dtype=grad.dtype).at[places].set(grad.reshape(-1))[:size]


def _slices(x: ws.Array, dim: int, index: ws.Array) -> tuple[ws.Array, tuple[Any, ...]]:
    """The tensor, and the key of its slices at some positions along an axis."""
    x, axis = along(x, dim)
    return x, at_axis(axis, checked(index.reshape(-1), x.shape[axis]))


@rule("index_select")
def index_select(op: Operation, x: ws.Array, dim: int, index: ws.Array) -> Any:
    x, key = _slices(x, dim, index)
    return x[key]


@rule("index_add")
@widened
def index_add(op: Operation, x: ws.Array, dim: int, index: ws.Array, source: ws.Array, alpha: Any = 1) -> Any:
    return _added(*_slices(x, dim, index), scaled(source, cast(alpha, x.dtype) if not is_float(x) else alpha))


@rule("index_copy")
def index_copy(op: Operation, x: ws.Array, dim: int, index: ws.Array, source: ws.Array) -> Any:
    x, key = _slices(x, dim, index)
    return x.at[key].set(source)


@rule("index_fill")
def index_fill(op: Operation, x: ws.Array, dim: int, index: ws.Array, value: Any) -> Any:
    x, axis = along(x, dim)
    return x.at[at_axis(axis, index)].set(cast(value, x.dtype))


def _elements(x: ws.Array, dim: int, index: ws.Array) -> tuple[ws.Array, tuple[ws.Array, ...]]:
    """The tensor, and the key of one element for each position, from its own row along an axis."""
    (x, axis), (index, _) = along(x, dim), along(index, dim)
    rows = (ws.Array(positions(index.shape, other)) for other in range(x.ndim))
    return x, tuple(checked(index, x.shape[axis]) if other == axis else row for other, row in enumerate(rows))


def _corner(source: Any, shape: tuple[int, ...], dtype: Any) -> ws.Array:
    """The part of a source that a scatter uses."""
    source = cast(source, dtype)
    return source[tuple(map(slice, shape))] if source.ndim else ws.broadcast_to(source, shape)


@rule("gather")
def gather(op: Operation, x: ws.Array, dim: int, index: ws.Array, sparse_grad: bool = False) -> Any:
    x, key = _elements(x, dim, index)
    return x[key]


@rule("scatter")
def scatter(op: Operation, x: ws.Array, dim: int, index: ws.Array, source: Any, reduce: str | None = None) -> Any:
    if reduce is not None:
        return scatter_reduce(op, x, dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])
    if not index.size:
        return x
    x, key = _elements(x, dim, index)
    return x.at[key].set(_corner(source, key[0].shape, x.dtype))


@rule("scatter_add", "scatter_reduce")
@widened
def scatter_reduce(
    op: Operation, x: ws.Array, dim: int, index: ws.Array, source: Any, reduce: str = "sum", include_self: bool = True
) -> Any:
    if not index.size:
        return x
    x, key = _elements(x, dim, index)
    source = _corner(source, key[0].shape, x.dtype)
    if reduce in ("amax", "amin", "prod"):
        combine = "max" if reduce == "amax" else "min" if reduce == "amin" or x.dtype == ws.bool else "multiply"
        start = x if include_self else x.at[key].set(cast(1, x.dtype) if reduce == "prod" else source)
        return getattr(start.at[key], combine)(source)
    totals = _added(x if include_self else x.at[key].set(cast(0, x.dtype)), key, source)
    if reduce == "sum":
        return totals
    counts = ws.maximum(ws.full(x.shape, int(include_self), dtype=ws.int32).at[key].add(1), 1)
    return totals / counts if is_float(x) else totals // counts


@rule("index_reduce")
def index_reduce(
    op: Operation, x: ws.Array, dim: int, index: ws.Array, source: ws.Array, *args: Any, **options: Any
) -> Any:
    source, axis = along(source, dim)
    index = ws.broadcast_to(index.reshape(index.size, *(1,) * (source.ndim - axis - 1)), source.shape)
    return scatter_reduce(op, x, dim, index, source, *args, **options)
