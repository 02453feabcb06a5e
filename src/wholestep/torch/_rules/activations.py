"""Activation functions and the softmax family, with their derivatives.

At an infinite input `wholestep.nn` gives a function's limit, where PyTorch often gives NaN. Those functions are written
here in PyTorch's form.
"""

import math
from typing import Any

import wholestep as ws
from wholestep import nn
from wholestep.torch._rules.operands import along, arithmetic, pulled_back, widened
from wholestep.torch._rules.pointwise import scaled
from wholestep.torch._rules.registry import Operation, rule


@rule("relu")
def relu(op: Operation, x: ws.Array) -> Any:
    return nn.relu(x)


@rule("threshold")
@arithmetic
def threshold(op: Operation, x: ws.Array, limit: Any, value: Any) -> Any:
    return ws.where(x <= limit, value, x)


@rule("threshold_backward")
@arithmetic
def threshold_backward(op: Operation, grad: ws.Array, x: ws.Array, limit: Any) -> Any:
    return ws.where(x <= limit, 0, grad)


@rule("hardtanh")
@arithmetic
def hardtanh(op: Operation, x: ws.Array, low: Any = -1, high: Any = 1) -> Any:
    low, high = (limit if isinstance(limit, ws.Array) else ws.astype(limit, x.dtype) for limit in (low, high))
    return ws.minimum(ws.maximum(x, low), high)


@rule("hardtanh_backward")
@arithmetic
def hardtanh_backward(op: Operation, grad: ws.Array, x: ws.Array, low: Any, high: Any) -> Any:
    return ws.where((x <= low) | (x >= high), 0, grad)


@rule("leaky_relu", "_prelu_kernel")
@arithmetic
def leaky_relu(op: Operation, x: ws.Array, slope: Any = 0.01) -> Any:
    return ws.where(x > 0, x, x * slope)


@rule("leaky_relu_backward")
@arithmetic
def leaky_relu_backward(op: Operation, grad: ws.Array, x: ws.Array, slope: Any, is_result: bool) -> Any:
    return ws.where(x > 0, grad, grad * slope)


@rule("hardshrink_backward", "softshrink_backward")
@arithmetic
def shrink_backward(op: Operation, grad: ws.Array, x: ws.Array, limit: Any) -> Any:
    return ws.where(ws.abs(x) <= limit, 0, grad)


@rule("sigmoid")
@arithmetic
def sigmoid(op: Operation, x: ws.Array) -> Any:
    return nn.sigmoid(x)


@rule("sigmoid_backward")
@arithmetic
def sigmoid_backward(op: Operation, grad: ws.Array, y: ws.Array) -> Any:
    return grad * (y * (1 - y))


@rule("tanh_backward")
@arithmetic
def tanh_backward(op: Operation, grad: ws.Array, y: ws.Array) -> Any:
    return grad * (1 - y * y)


@rule("gelu")
@arithmetic
def gelu(op: Operation, x: ws.Array, approximate: str = "none") -> Any:
    return nn.gelu(x, approximate)


@rule("gelu_backward")
@arithmetic
def gelu_backward(op: Operation, grad: ws.Array, x: ws.Array, approximate: str = "none") -> Any:
    return pulled_back(lambda x: nn.gelu(x, approximate), grad, x)


def _enter_gated(name: str, gate: Any) -> None:
    """Enter `x * gate(x)` and its derivative."""
    rule(name)(arithmetic(lambda op, x: x * gate(x)))
    rule(f"{name}_backward")(arithmetic(lambda op, grad, x: pulled_back(lambda x: x * gate(x), grad, x)))


_enter_gated("silu", nn.sigmoid)
_enter_gated("mish", lambda x: ws.tanh(nn.softplus(x)))


@rule("elu")
@arithmetic
def elu(op: Operation, x: ws.Array, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    return scaled(ws.where(x > 0, x, ws.expm1(scaled(x, input_scale)) * alpha), scale)


@rule("softplus")
@arithmetic
def softplus(op: Operation, x: ws.Array, beta: Any = 1, threshold: Any = 20) -> Any:
    return ws.where(scaled(x, beta) > threshold, x, nn.softplus(x, beta))


@rule("softplus_backward")
@arithmetic
def softplus_backward(op: Operation, grad: ws.Array, x: ws.Array, beta: Any, threshold: Any) -> Any:
    return ws.where(scaled(x, beta) > threshold, grad, grad * nn.sigmoid(scaled(x, beta)))


def _shifted(x: ws.Array, dim: int) -> tuple[ws.Array, int]:
    x, axis = along(x, dim)
    return x - x.max(axis=axis, keepdims=True), axis


@rule("_softmax")
@widened
def softmax(op: Operation, x: ws.Array, dim: int, half_to_float: bool = False) -> Any:
    shifted, axis = _shifted(x, dim)
    weights = ws.exp(shifted)
    return weights * (1 / weights.sum(axis=axis, keepdims=True))


@rule("_safe_softmax")
@arithmetic
def safe_softmax(op: Operation, x: ws.Array, dim: int, dtype: Any = None) -> Any:
    """A row of nothing but minus infinity gives zeros."""
    x, axis = along(x, dim)
    return ws.where(x.max(axis=axis, keepdims=True) == -math.inf, 0, softmax(op, x, axis))


@rule("_softmax_backward_data")
@widened
def softmax_backward(op: Operation, grad: ws.Array, y: ws.Array, dim: int, input_dtype: Any) -> Any:
    y, axis = along(y, dim)
    return y * (grad - (y * grad).sum(axis=axis, keepdims=True))


@rule("_log_softmax")
@widened
def log_softmax(op: Operation, x: ws.Array, dim: int, half_to_float: bool) -> Any:
    shifted, axis = _shifted(x, dim)
    return shifted - ws.log(ws.exp(shifted).sum(axis=axis, keepdims=True))


@rule("_log_softmax_backward_data")
@widened
def log_softmax_backward(op: Operation, grad: ws.Array, y: ws.Array, dim: int, input_dtype: Any) -> Any:
    grad, axis = along(grad, dim)
    return grad - ws.exp(y) * grad.sum(axis=axis, keepdims=True)
