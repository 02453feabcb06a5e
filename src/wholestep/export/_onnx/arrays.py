"""The primitives that work on whole arrays. A rule takes the builder, the node and its inputs, and gives one result."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.core import Node, Primitive, Shape
from wholestep._graph.indexing import Check, Gather, Scatter
from wholestep._graph.movement import Concat, Pad, SetSlice, Slice
from wholestep._graph.reduction import Argsort, Cumulate, Reduce, identity
from wholestep._graph.scalar import Iota, is_float
from wholestep.export._onnx import scalars
from wholestep.export._onnx.program import BOOL, INT64, Builder, Tensor, constant
from wholestep.export._onnx.scalars import working

Rule: TypeAlias = Callable[..., Tensor]

_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_BEFORE_FIRST = int(np.iinfo(np.int64).min)  # where a slice that runs backwards to the first element ends
_UINT8 = np.dtype(np.uint8)


def sliced(add: Builder, x: Tensor, starts: Sequence[int], steps: Sequence[int], shape: Shape) -> Tensor:
    ends = [start + count * step for start, step, count in zip(starts, steps, shape, strict=True)]
    return add("Slice", x, starts, [end if end >= 0 else _BEFORE_FIRST for end in ends], range(len(shape)), steps)


def reversed_along(add: Builder, x: Tensor, axis: int) -> Tensor:
    return add("Slice", x, [-1], [_BEFORE_FIRST], [axis], [-1])


def _iota(add: Builder, node: Node, iota: Iota) -> Tensor:
    return add.cast(add.arange(iota.size), iota.dtype)


def _slice(add: Builder, node: Node, part: Slice, x: Tensor) -> Tensor:
    return sliced(add, x, part.starts, part.steps, part.shape) if part.shape else x


def _pad(add: Builder, node: Node, pad: Pad, x: Tensor) -> Tensor:
    if set(pad.steps) != {1}:
        return _set_slice(add, node, pad, add.full(pad.shape, 0, x.dtype), x)
    after = [
        whole - start - part for whole, start, part in zip(pad.shape, pad.starts, node.inputs[0].shape, strict=True)
    ]
    return add.cast(add("Pad", add.cast(x, working(x.dtype)), [*pad.starts, *after]), x.dtype)


def _set_slice(add: Builder, node: Node, place: SetSlice | Pad, x: Tensor, part: Tensor) -> Tensor:
    shape, size = node.outputs[0].shape, node.inputs[-1].size
    if not shape:
        return part
    positions = sliced(
        add, add.reshape(add.arange(math.prod(shape)), shape), place.starts, place.steps, node.inputs[-1].shape
    )
    flat = add.reshape(x, [math.prod(shape)]), add.reshape(positions, [size, 1]), add.reshape(part, [size])
    return add.reshape(add("ScatterND", *flat), shape)


def _concat(add: Builder, node: Node, concat: Concat, *parts: Tensor) -> Tensor:
    return add("Concat", *parts, axis=concat.axis)


def _reduce(add: Builder, node: Node, reduce: Reduce, x: Tensor) -> Tensor:
    dtype, (value,) = x.dtype, node.inputs
    if value.size == 0:
        return add.full(node.outputs[0].shape, identity(reduce.op, dtype), dtype)
    x = add.cast(x, working(dtype))
    result = add(_REDUCTIONS[reduce.op], x, reduce.axes, keepdims=0)
    if reduce.op in ("max", "min") and is_float(dtype):  # runtimes differ on whether these pass NaN on
        has_nan = add("ReduceMax", add.cast(add.test("IsNaN", x), _UINT8), reduce.axes, keepdims=0)
        result = add.where(add.cast(has_nan, BOOL), math.nan, result)
    return add.cast(result, dtype)


def _cumulate(add: Builder, node: Node, cumulate: Cumulate, x: Tensor) -> Tensor:
    if cumulate.op == "mul":
        add.require(26)
    op, wide = "CumSum" if cumulate.op == "add" else "CumProd", INT64 if x.dtype == np.uint64 else working(x.dtype)
    return add.cast(add(op, add.cast(x, wide), constant(cumulate.axis), reverse=int(cumulate.reverse)), x.dtype)


def _argsort(add: Builder, node: Node, argsort: Argsort, x: Tensor) -> Tensor:
    """TopK keeps equal elements in order. NaN is sorted as infinity, and a second sort then moves it beyond that."""
    whole, wanted = node.inputs[0].shape[-1:], node.outputs[0].shape[-1:]

    def first(keys: Tensor, count: tuple[int, ...]) -> Tensor:
        return add.several("TopK", [keys, constant(count)], [keys.dtype, INT64], largest=int(argsort.descending))[1]

    x = add.cast(x, working(x.dtype))
    if not is_float(x.dtype):
        keys = add("BitwiseXor", add.cast(x, INT64), _BEFORE_FIRST) if x.dtype == np.uint64 else x
        return add.cast(first(keys, wanted), node.outputs[0].dtype)
    is_nan = add.test("IsNaN", x)
    order = first(add.where(is_nan, math.inf, x), whole)
    nan_apart = first(add("GatherElements", add.cast(is_nan, INT64), order, axis=-1), wanted)
    return add.cast(add("GatherElements", order, nan_apart, axis=-1), node.outputs[0].dtype)


def _dot(add: Builder, node: Node, _: Dot, a: Tensor, b: Tensor) -> Tensor:
    if node.inputs[0].size == 0:
        return add.full(node.outputs[0].shape, 0, a.dtype)
    return add.cast(add("MatMul", add.cast(a, working(a.dtype)), add.cast(b, working(b.dtype))), a.dtype)


def _conv(add: Builder, node: Node, conv: Conv, a: Tensor, b: Tensor) -> Tensor:
    dtype = a.dtype
    a, b = add.cast(a, working(dtype)), add.cast(b, working(dtype))
    options: dict[str, Any] = {"group": conv.groups, "pads": [pair[side] for side in (0, 1) for pair in conv.padding]}
    if conv.role == "weight":
        return add.cast(_weight_gradient(add, conv, a, b, options), dtype)
    options |= {"kernel_shape": conv.weight_shape[2:], "strides": conv.stride, "dilations": conv.dilation}
    if conv.role == "output":
        return add.cast(add("Conv", a, b, **options), dtype)
    axes = zip(conv.padded_space, conv.weight_shape[2:], conv.dilation, conv.stride, strict=True)
    unseen = [(size - (taps - 1) * dilation - 1) % stride for size, taps, dilation, stride in axes]
    return add.cast(add("ConvTranspose", a, b, output_padding=unseen, **options), dtype)


def _weight_gradient(add: Builder, conv: Conv, x: Tensor, y: Tensor, options: dict[str, Any]) -> Tensor:
    """A convolution of the input with the output's gradient, in which the batch and the channels change places."""
    (batch, _, *space), (outputs, inputs, *taps) = conv.input_shape, conv.weight_shape
    swap = [1, 0, *range(2, 2 + len(space))]
    grouped = add.transpose(add.reshape(x, [batch, conv.groups, inputs, *space]), [2, 1, 0, *range(3, 3 + len(space))])
    x = add.reshape(grouped, [inputs, conv.groups * batch, *space])
    full = add("Conv", x, add.transpose(y, swap), strides=conv.dilation, dilations=conv.stride, **options)
    return add.transpose(sliced(add, full, [0] * len(swap), [1] * len(swap), (inputs, outputs, *taps)), swap)


def _flat_places(add: Builder, shape: Shape, indices: Sequence[Tensor]) -> Tensor:
    """The clamped positions that the indices pick, with the leading axes of `shape` merged into one."""
    clamped = [add("Clip", add.cast(index, INT64), 0, size - 1) for index, size in zip(indices, shape, strict=False)]
    places = clamped[0]
    for index, size in zip(clamped[1:], shape[1:], strict=False):
        places = add("Add", add("Mul", places, size), index)
    return places


def _rows(add: Builder, x: Tensor, shape: Shape, axes: int) -> Tensor:
    return x if axes == 1 else add.reshape(x, [math.prod(shape[:axes]), *shape[axes:]])


def _gather(add: Builder, node: Node, _: Gather, x: Tensor, *indices: Tensor) -> Tensor:
    shape = node.inputs[0].shape
    return add("Gather", _rows(add, x, shape, len(indices)), _flat_places(add, shape, indices))


def _scatter(add: Builder, node: Node, scatter: Scatter, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    shape, count, dtype = node.inputs[0].shape, node.inputs[2].size, x.dtype
    if count == 0:
        return x
    places = add.reshape(_flat_places(add, shape, indices), [count])
    rest, wide = shape[len(indices) :], working(dtype)
    rows, updates = _rows(add, x, shape, len(indices)), add.reshape(updates, [count, *rest])
    if scatter.mode == "set":
        # ONNX does not say which of several updates to one place stays, so each of them becomes the last one.
        table = add.full((math.prod(shape[: len(indices)]),), 0, INT64)
        last = add("ScatterElements", table, places, add.arange(count), reduction="max")
        result = add(
            "ScatterND", rows, add.reshape(places, [count, 1]), add("Gather", updates, add("Gather", last, places))
        )
    else:
        # onnxruntime's ScatterND loses updates to one place when threads share it. Its ScatterElements does not.
        spread = add("Expand", add.reshape(places, [count, *[1] * len(rest)]), [count, *rest])
        result = add("ScatterElements", add.cast(rows, wide), spread, add.cast(updates, wide), reduction=scatter.mode)
    return add.reshape(add.cast(result, dtype), shape)


def _check(add: Builder, node: Node, check: Check, x: Tensor) -> Tensor:
    """ONNX has no assertion. A value out of range indexes past the end of a constant here, which a runtime refuses."""
    limits, wide = np.iinfo(x.dtype), add.cast(x, working(x.dtype))
    inside = add("Clip", wide, max(check.low, limits.min), min(check.high - 1, limits.max))
    is_outside = add.cast(add("Not", add.test("Equal", wide, inside)), INT64)
    return scalars.apply(add, "add", x, add("Gather", constant([0], x.dtype), is_outside))


RULES: dict[type[Primitive], Rule] = {
    Iota: _iota,
    Slice: _slice,
    Pad: _pad,
    SetSlice: _set_slice,
    Concat: _concat,
    Reduce: _reduce,
    Cumulate: _cumulate,
    Argsort: _argsort,
    Dot: _dot,
    Conv: _conv,
    Gather: _gather,
    Scatter: _scatter,
    Check: _check,
}
