"""The functions of `nn` that ONNX has an operation for. A rule that returns None leaves the function to its body."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from wholestep._graph.core import DType, Node, Shape
from wholestep._graph.scalar import is_float
from wholestep.export._onnx.program import Builder, Tensor, constant
from wholestep.nn import _activations, _arguments, _linear, _norm, _pool
from wholestep.nn._whole import Layer

_FLOAT32 = np.dtype(np.float32)
# The other functions take any number of leading axes.
_WITH_A_BATCH_AXIS = ("group_norm", "by_statistics", "max_pool", "avg_pool", "adaptive_pool")


def translate(add: Builder, node: Node, layer: Layer, inputs: Callable[[], list[Tensor]]) -> Tensor | None:
    """Runtimes have most of these operations only for float32, which is also what half precision is computed in."""
    values, rule = node.inputs, _rules().get(layer.function)
    if rule is None or len(values) != len(layer.arrays):
        return None
    if any(not is_float(x.dtype) or x.dtype.itemsize > 4 or x.size == 0 for x in values):
        return None
    if any(x.ndim == 0 for x in values):  # an option, such as `eps`, is traced
        return None
    arrays = {name: add.cast(x, _FLOAT32) for name, x in zip(layer.arrays, inputs(), strict=True)}
    shapes, options, mapped = (values[0].shape, node.outputs[0].shape), dict(layer.options), layer.mapped_axes
    if options.get("axis") is not None and options["axis"] >= 0:
        options["axis"] += mapped
    if mapped and layer.function.__name__ in _WITH_A_BATCH_AXIS:  # The axes of `vmap` join that one.
        shapes = _merged(shapes[0], mapped + 1), _merged(shapes[1], mapped + 1)
        arrays["input"] = add.reshape(arrays["input"], shapes[0])
        result = rule(add, *shapes, **arrays, **options)
        result = result and add.reshape(result, node.outputs[0].shape)
    else:
        result = rule(add, *shapes, **arrays, **options)
    return result and add.cast(result, node.outputs[0].dtype)


def _merged(shape: Shape, leading: int) -> Shape:
    return (math.prod(shape[:leading]), *shape[leading:])


def _relu(add: Builder, shape: Shape, result: Shape, input: Tensor) -> Tensor:
    return add("Relu", input)


def _gelu(add: Builder, shape: Shape, result: Shape, input: Tensor, approximate: str) -> Tensor:
    add.require(20)
    return add("Gelu", input, approximate=approximate)


def _softmax(op: str) -> Callable[..., Tensor]:
    def rule(add: Builder, shape: Shape, result: Shape, input: Tensor, axis: int | None) -> Tensor:
        return add(op, input, axis=-1 if axis is None else int(axis))

    return rule


def _gemm(
    add: Builder, shape: Shape, result: Shape, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    return add("Gemm", input, weight, bias, transB=1) if len(shape) == 2 else None


def _or_filled(array: Tensor | None, shape: Shape, number: float, dtype: DType = _FLOAT32) -> Tensor:
    return array or constant(np.full(shape, number), dtype)


def _last_axes(shape: Shape, normalized_shape: _arguments.Sizes) -> Shape:
    return shape[-np.size(normalized_shape) :]


def _layer_norm(
    add: Builder,
    shape: Shape,
    result: Shape,
    input: Tensor,
    normalized_shape: _arguments.Sizes,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    last = _last_axes(shape, normalized_shape)
    return add("LayerNormalization", input, _or_filled(weight, last, 1), bias, axis=-len(last), epsilon=float(eps))


def _rms_norm(
    add: Builder,
    shape: Shape,
    result: Shape,
    input: Tensor,
    normalized_shape: _arguments.Sizes,
    weight: Tensor | None,
    eps: float | None,
) -> Tensor:
    add.require(23)
    last, epsilon = _last_axes(shape, normalized_shape), float(np.finfo(_FLOAT32).eps if eps is None else eps)
    return add("RMSNormalization", input, _or_filled(weight, last, 1), axis=-len(last), epsilon=epsilon)


def _group_norm(
    add: Builder,
    shape: Shape,
    result: Shape,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """It is an instance norm over groups. ONNX's GroupNormalization subtracts squares, which cancels on large means."""
    channels, groups = shape[1], int(num_groups)
    if groups == channels and len(shape) > 2:
        scale, shift = _or_filled(weight, (channels,), 1), _or_filled(bias, (channels,), 0)
        return add("InstanceNormalization", input, scale, shift, epsilon=float(eps))
    grouped = add.reshape(input, [shape[0], groups, math.prod(shape[1:]) // groups])
    scale, shift = _or_filled(None, (groups,), 1), _or_filled(None, (groups,), 0)
    y = add.reshape(add("InstanceNormalization", grouped, scale, shift, epsilon=float(eps)), shape)
    for op, operand in (("Mul", weight), ("Add", bias)):
        y = add(op, y, add.reshape(operand, [channels, *[1] * (len(shape) - 2)])) if operand else y
    return y


def _batch_norm(
    add: Builder,
    shape: Shape,
    result: Shape,
    name: str,
    input: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    scale, shift = _or_filled(weight, shape[1:2], 1), _or_filled(bias, shape[1:2], 0)
    return add("BatchNormalization", input, scale, shift, mean, variance, epsilon=float(eps))


def _pooling(op: str) -> Callable[..., Tensor]:
    def rule(add: Builder, shape: Shape, result: Shape, name: str, rank: int, input: Tensor, **options: Any) -> Tensor:
        kernel = _arguments.sizes(name, "kernel_size", options["kernel"], rank)
        stride = _arguments.sizes(name, "stride", kernel if options["stride"] is None else options["stride"], rank)
        before = _arguments.sizes(name, "padding", options["padding"], rank, 0)
        dilation = _arguments.sizes(name, "dilation", options.get("dilation", 1), rank)
        # The padding after the input takes the place of `ceil_mode`, on whose last window runtimes have differed.
        axes = zip(shape[-rank:], result[-rank:], kernel, stride, before, dilation, strict=True)
        reach = [(count - 1) * s + (taps - 1) * d + 1 - p - size for size, count, taps, s, p, d in axes]
        after = tuple(map(max, reach, before))
        x, pads = _batched(add, input, shape, rank), [*before, *after]
        attributes: dict[str, Any] = {"dilations": dilation} if op == "MaxPool" else {}
        if op == "MaxPool" and set(dilation) != {1}:  # onnxruntime wants less padding than the kernel has taps
            x, pads = add("Pad", x, [0, 0, *before, 0, 0, *after], -math.inf), [0] * 2 * rank
        elif options.get("padded") and after == before:
            attributes["count_include_pad"] = 1
        elif options.get("padded"):  # the padding counts, but not what a last window has beyond it
            x, pads = (
                add("Pad", x, [0, 0, *before] * 2),
                [0] * rank + [a - b for a, b in zip(after, before, strict=True)],
            )
        y = add(op, x, kernel_shape=kernel, strides=stride, pads=pads, **attributes)
        return y if len(shape) == rank + 2 else add.reshape(y, result)

    return rule


def _adaptive_pool(
    add: Builder, shape: Shape, result: Shape, name: str, rank: int, input: Tensor, output_size: Any, is_max: bool
) -> Tensor | None:
    """ONNX's windows all have one size, so they serve only where the output's size divides the input's."""
    pairs = list(zip(shape[-rank:], result[-rank:], strict=True))
    if any(size % count for size, count in pairs):
        return None
    x, op = _batched(add, input, shape, rank), "MaxPool" if is_max else "AveragePool"
    kernel = [size // count for size, count in pairs]
    y = add(f"Global{op}", x) if set(result[-rank:]) == {1} else add(op, x, kernel_shape=kernel, strides=kernel)
    return y if len(shape) == rank + 2 else add.reshape(y, result)


def _batched(add: Builder, x: Tensor, shape: Shape, rank: int) -> Tensor:
    return x if len(shape) == rank + 2 else add.reshape(x, [1, *shape])


@functools.cache
def _rules() -> dict[Callable[..., Any], Callable[..., Tensor | None]]:
    """A rule takes the builder, the shapes of the input and the result, and the function's own arguments by name."""
    rules: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
        _activations.relu: _relu,
        _activations.gelu: _gelu,
        _activations.softmax: _softmax("Softmax"),
        _activations.log_softmax: _softmax("LogSoftmax"),
        _linear.linear: _gemm,
        _norm.layer_norm: _layer_norm,
        _norm.rms_norm: _rms_norm,
        _norm.group_norm: _group_norm,
        _norm.by_statistics: _batch_norm,
        _pool.max_pool: _pooling("MaxPool"),
        _pool.avg_pool: _pooling("AveragePool"),
        _pool.adaptive_pool: _adaptive_pool,
    }
    return {inspect.unwrap(function): rule for function, rule in rules.items()}
