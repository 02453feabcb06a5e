"""Batch, layer, group and weight normalisation. RMS normalisation arrives as plain arithmetic."""

import math
from typing import Any

import wholestep as ws
from wholestep.nn._arguments import widened as wide
from wholestep.nn._moments import standardize
from wholestep.torch._rules.operands import widened
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported

_Axes = tuple[int, ...]


def _normalised(x: ws.Array, axes: _Axes, weight: Any, bias: Any, eps: Any) -> tuple[ws.Array, ws.Array, ws.Array]:
    """The result, with the mean and the variance. The weight and the bias broadcast against x."""
    if not isinstance(eps, ws.Array) and eps < 0:
        raise Unsupported("normalises with a negative eps")
    if not x.size:
        return x, x.sum(axis=axes), x.sum(axis=axes) * math.nan
    y, mean, variance = standardize(x, axes, eps)
    return _affine(y, weight, bias), mean, variance


def _affine(y: ws.Array, weight: ws.Array | None, bias: ws.Array | None) -> ws.Array:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _gradients(grad: ws.Array, y: ws.Array, scale: ws.Array, weight: Any, axes: _Axes, shared: _Axes) -> Any:
    """Those of the input, the weight and the bias, from the standardised input y and the scale that gave it.

    The statistics were taken along `axes`, and the weight is shared along `shared`.
    """
    count = math.prod(y.shape[axis] for axis in axes)
    if axes == shared:  # the sums for the weight and the bias then serve the input too
        by_weight, by_bias = (grad * y).sum(axis=axes, keepdims=True), grad.sum(axis=axes, keepdims=True)
        return (grad - by_bias / count - y * (by_weight / count)) * _affine(scale, weight, None), by_weight, by_bias
    g = _affine(grad, weight, None)
    centred = g - g.sum(axis=axes, keepdims=True) / count - y * ((g * y).sum(axis=axes, keepdims=True) / count)
    return centred * scale, (grad * y).sum(axis=shared), grad.sum(axis=shared)


def _reshaped(shape: tuple[int, ...], *tensors: ws.Array | None) -> list[Any]:
    return [None if x is None or x.size != math.prod(shape) else wide(x).reshape(shape) for x in tensors]


@rule("native_layer_norm")
@widened
def layer_norm(op: Operation, x: ws.Array, shape: list[int], weight: Any, bias: Any, eps: Any) -> Any:
    y, mean, variance = _normalised(x, tuple(range(x.ndim - len(shape), x.ndim)), weight, bias, eps)
    return y, mean, 1 / ws.sqrt(variance + eps)


@rule("native_layer_norm_backward")
@widened
def layer_norm_backward(
    op: Operation,
    grad: ws.Array,
    x: ws.Array,
    shape: list[int],
    mean: ws.Array,
    scale: ws.Array,
    weight: Any,
    *rest: Any,
) -> Any:
    axes, first = tuple(range(x.ndim)), x.ndim - len(shape)
    return _gradients(grad, (x - mean) * scale, scale, weight, axes[first:], axes[:first])


@rule("native_group_norm")
@widened
def group_norm(
    op: Operation, x: ws.Array, weight: Any, bias: Any, batch: int, channels: int, _: int, groups: int, eps: Any
) -> Any:
    grouped = x.reshape(batch, groups, channels // groups, *x.shape[2:])
    weight, bias = _reshaped((groups, channels // groups, *(1,) * (x.ndim - 2)), weight, bias)
    y, mean, variance = _normalised(grouped, tuple(range(2, grouped.ndim)), weight, bias, eps)
    return y, mean, 1 / ws.sqrt(variance + eps)


@rule("native_group_norm_backward")
@widened
def group_norm_backward(
    op: Operation, grad: ws.Array, x: ws.Array, mean: Any, scale: Any, weight: Any, *sizes: Any
) -> Any:
    batch, channels, _, groups, _ = sizes
    shape, ones = (batch, groups, channels // groups, *x.shape[2:]), (1,) * (x.ndim - 2)
    mean, scale = _reshaped((batch, groups, 1, *ones), mean, scale)
    (weight,), space = _reshaped((*shape[1:3], *ones), weight), range(3, len(shape))
    return _gradients(grad.reshape(shape), (x.reshape(shape) - mean) * scale, scale, weight, (2, *space), (0, *space))


def _by_channel(x: ws.Array, *tensors: ws.Array | None) -> list[Any]:
    return _reshaped((x.shape[1], *(1,) * (x.ndim - 2)), *tensors)


@rule("native_batch_norm", "_native_batch_norm_legit.default", writes=("running_mean", "running_var"))
def batch_norm(
    op: Operation, x: ws.Array, weight: Any, bias: Any, running_mean: Any, running_var: Any, *rest: Any
) -> Any:
    is_training, momentum, eps = rest
    weight, bias, old_mean, old_variance = _by_channel(x, weight, bias, running_mean, running_var)
    if not is_training:
        return _affine((wide(x) - old_mean) * (1 / ws.sqrt(old_variance + eps)), weight, bias), 0, 0
    y, mean, variance = _normalised(wide(x), (0, *range(2, x.ndim)), weight, bias, eps)
    count = x.size // x.shape[1]
    unbiased = variance * (count / (count - 1) if count > 1 else math.nan)
    for running, new in ((running_mean, mean), (running_var, unbiased)):
        if running is not None:
            op.write(running, (1 - momentum) * wide(running) + momentum * new.reshape(-1))
    return y, mean, 1 / ws.sqrt(variance + eps)


@rule("native_batch_norm_backward")
@widened
def batch_norm_backward(op: Operation, grad: ws.Array, x: ws.Array, *rest: Any) -> Any:
    *tensors, is_training, eps, _ = rest
    weight, running_mean, running_var, mean, scale = _by_channel(x, *tensors)
    axes = (0, *range(2, x.ndim))
    if is_training:
        return _gradients(grad, (x - mean) * scale, scale, weight, axes, axes)
    scale = 1 / ws.sqrt(running_var + eps)
    return (
        grad * _affine(scale, weight, None),
        (grad * ((x - running_mean) * scale)).sum(axis=axes),
        grad.sum(axis=axes),
    )


@rule("_weight_norm_interface_backward")
@widened
def weight_norm_backward(op: Operation, grad: ws.Array, v: ws.Array, g: ws.Array, norms: ws.Array, dim: int) -> Any:
    direction = v / norms
    by_g = (grad * direction).sum(axis=tuple(axis for axis in range(v.ndim) if axis != dim), keepdims=True)
    return (grad - direction * by_g) * (g / norms), by_g
