"""Activation functions.

Each keeps NaN, gives its limit at an infinity, and at a kink has the derivative that PyTorch gives. Half precision is
computed in float32 and rounded once.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._graph import build
from wholestep.nn import _arguments
from wholestep.nn._arguments import cast, factor, floating, working
from wholestep.nn._whole import kept_whole

_Operand: TypeAlias = tuple[ws.Array]

# Beyond this size every gate is exactly 0 or 1, even in float64, and no power of the input overflows before it.
_SATURATED = 1000.0


@kept_whole
def relu(input: ArrayLike) -> ws.Array:
    """`max(x, 0)`."""
    return ws.asarray(_relu(ws.asarray(input)))


@ws.custom_jvp
def _relu(x: ws.Array) -> ws.Array:
    return ws.maximum(x, 0)


@_relu.defjvp
def _relu_jvp(primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    y = _relu(*primals)
    return y, ws.where(y > 0, tangents[0], 0)  # on the output, so that the input need not be stored


def hardtanh(input: ArrayLike, min_val: float = -1.0, max_val: float = 1.0) -> ws.Array:
    """`x` clipped to a range, with no gradient at its ends."""
    low = _arguments.number("hardtanh", "min_val", min_val, low=-math.inf)
    x, dtype = working(input)
    return cast(_hardtanh(x, low, _arguments.number("hardtanh", "max_val", max_val, low=low)), dtype)


@functools.partial(ws.custom_jvp, nondiff_argnums=(1, 2))
def _hardtanh(x: ws.Array, low: float, high: float) -> ws.Array:
    return ws.minimum(ws.maximum(x, low), high)


@_hardtanh.defjvp
def _hardtanh_jvp(low: float, high: float, primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    y = _hardtanh(primals[0], low, high)
    return y, ws.where((y > low) & (y < high), tangents[0], 0)


def relu6(input: ArrayLike) -> ws.Array:
    """`x` clipped to the range from 0 to 6."""
    return hardtanh(input, 0.0, 6.0)


def hardsigmoid(input: ArrayLike) -> ws.Array:
    """`relu6(x + 3) / 6`."""
    x, dtype = working(input)
    return cast(relu6(x + 3) / 6, dtype)


def hardswish(input: ArrayLike) -> ws.Array:
    """`x * hardsigmoid(x)`."""
    return _gated(input, hardsigmoid)


def _gated(input: ArrayLike, gate: Callable[[ws.Array], ws.Array]) -> ws.Array:
    """`x * gate(x)`, for a gate that rises from 0 to 1. The plain product would be `inf * 0` in its value or slope."""
    x, dtype = working(input)
    near = _unless_saturated(x)
    return cast(ws.where(x > _SATURATED, x, near * gate(near)), dtype)


def _unless_saturated(x: ws.Array) -> ws.Array:
    return ws.where(ws.abs(x) > _SATURATED, 0, x)


def leaky_relu(input: ArrayLike, negative_slope: float = 0.01) -> ws.Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    (x, dtype), slope = working(input), factor("leaky_relu", "negative_slope", negative_slope)
    leak = x
    if isinstance(slope, ws.Array) or slope == 0:  # keeps `inf * 0` out of the value, and out of the slope's gradient
        leak = ws.where((x > 0) | ((x == -math.inf) & (slope == 0)), 0, x)
    return cast(ws.where(x > 0, x, leak * slope), dtype)


def prelu(input: ArrayLike, weight: ArrayLike) -> ws.Array:
    """`leaky_relu` whose slope is an array: one value, or one for each channel on axis 1.

    >>> nn.prelu([[-1.0, -1.0]], [0.5, 0.25]).tolist()
    [[-0.5, -0.25]]
    """
    weight = floating(weight)
    x = _arguments.as_weights("prelu", input, weight)
    if weight.ndim > 1 or weight.size not in (1, x.shape[1] if x.ndim > 1 else 1):
        raise ShapeError(
            f"prelu needs one slope, or one for each channel on axis 1, got {weight.shape} for input {x.shape}."
        )
    slopes = cast(weight, x.dtype).reshape(() if weight.size == 1 else (weight.size, *(1,) * (x.ndim - 2)))
    return cast(leaky_relu(x, slopes), weight.dtype)  # type: ignore[arg-type]


def elu(input: ArrayLike, alpha: float = 1.0) -> ws.Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x, dtype = working(input)
    positive = x > 0
    # The inner `where` keeps an overflow in the branch that is not taken out of the gradient.
    return cast(ws.where(positive, x, ws.expm1(ws.where(positive, 0, x)) * factor("elu", "alpha", alpha)), dtype)


def selu(input: ArrayLike) -> ws.Array:
    """`elu` with the two constants that keep a mean of 0 and a variance of 1."""
    x, dtype = working(input)
    return cast(1.0507009873554805 * elu(x, 1.6732632423543772), dtype)


def sigmoid(input: ArrayLike) -> ws.Array:
    """`1 / (1 + exp(-x))`, without overflow."""
    x, dtype = working(input)
    return cast(ws.Array(build.apply("logistic", x._value)), dtype)


def tanh(input: ArrayLike) -> ws.Array:
    """The hyperbolic tangent."""
    return ws.tanh(floating(input))


def silu(input: ArrayLike) -> ws.Array:
    """`x * sigmoid(x)`, also known as swish."""
    return _gated(input, sigmoid)


@kept_whole
def gelu(input: ArrayLike, approximate: str = "none") -> ws.Array:
    """`x` times the normal distribution function of `x`; with `approximate="tanh"`, that of GPT-2."""
    _arguments.choice("gelu", "approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return _gated(input, _approximate_cdf)
    x, dtype = working(input)
    return cast(_gelu(x), dtype)


def _approximate_cdf(x: ws.Array) -> ws.Array:
    return sigmoid(x * (math.sqrt(8 / math.pi) * (1 + 0.044715 * x * x)))  # (1 + tanh(u)) / 2 = sigmoid(2u)


def _normal_cdf(x: ws.Array) -> ws.Array:
    return 0.5 + 0.5 * ws.erf(x * math.sqrt(0.5))


@ws.custom_jvp
def _gelu(x: ws.Array) -> ws.Array:
    return ws.where(x < -_SATURATED, 0, x) * _normal_cdf(x)


@_gelu.defjvp
def _gelu_jvp(primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    (x,) = primals
    near = _unless_saturated(x)
    return _gelu(x), tangents[0] * (_normal_cdf(x) + near * ws.exp(-0.5 * near * near) * math.sqrt(0.5 / math.pi))


def softplus(input: ArrayLike, beta: float = 1.0) -> ws.Array:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    (x, dtype), beta = working(input), factor("softplus", "beta", beta)
    if not isinstance(beta, ws.Array) and beta == 1:
        return cast(_softplus(x), dtype)
    # `x * beta` may overflow where the result, which is then `x` or 0, does not.
    is_far = ws.abs(x * beta) > _SATURATED
    far = ws.where(x * beta > 0, x, 0)
    return cast(ws.where(is_far, far, _softplus(ws.where(is_far, 0, x) * beta) / beta), dtype)


@ws.custom_jvp
def _softplus(x: ws.Array) -> ws.Array:
    return ws.maximum(x, 0) + ws.log1p(ws.exp(-ws.abs(x)))


@_softplus.defjvp
def _softplus_jvp(primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    # The formula has two kinks at 0 that cancel, and their derivatives would not.
    return _softplus(*primals), tangents[0] * sigmoid(*primals)


def logsigmoid(input: ArrayLike) -> ws.Array:
    """`log(sigmoid(x))`, without overflow."""
    return -softplus(-floating(input))


def mish(input: ArrayLike) -> ws.Array:
    """`x * tanh(softplus(x))`."""
    return _gated(input, lambda x: ws.tanh(softplus(x)))


def glu(input: ArrayLike, axis: int = -1) -> ws.Array:
    """The first half of an axis times the sigmoid of the second."""
    x, dtype = working(input)
    axis = _arguments.axis_of("glu", axis, x)
    if x.shape[axis] % 2:
        raise ShapeError(f"glu halves axis {axis}, which is of odd size in shape {x.shape}.")
    halves = x.reshape(*x.shape[:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :])
    value, gate = ws.unstack(halves, axis=axis)
    return cast(value * sigmoid(gate), dtype)


@kept_whole
def softmax(input: ArrayLike, axis: int | None = None) -> ws.Array:
    """`exp(x)`, scaled to sum to 1 along an axis. Only for a vector or a matrix is there a default, the last."""
    x, dtype = working(input)
    axis = _softmax_axis("softmax", axis, x)
    return cast(_softmax(x, axis) if x.size else x, dtype)


@functools.partial(ws.custom_jvp, nondiff_argnums=(1,))
def _softmax(x: ws.Array, axis: int) -> ws.Array:
    weights = ws.exp(_below_peak(x, x.max(axis=axis, keepdims=True)))
    return weights * (1 / weights.sum(axis=axis, keepdims=True))


@_softmax.defjvp
def _softmax_jvp(axis: int, primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    y = _softmax(primals[0], axis)
    weighted = y * tangents[0]
    return y, weighted - y * weighted.sum(axis=axis, keepdims=True)  # transposes to y * (g - sum(y * g))


@kept_whole
def log_softmax(input: ArrayLike, axis: int | None = None) -> ws.Array:
    """`log(softmax(x, axis))`, without overflow."""
    x, dtype = working(input)
    axis = _softmax_axis("log_softmax", axis, x)
    shifted = _below_peak(x, ws.stop_gradient(x).max(axis=axis, keepdims=True)) if x.size else x
    return cast(shifted - ws.log(ws.exp(shifted).sum(axis=axis, keepdims=True)), dtype)


@functools.partial(ws.custom_jvp, nondiff_argnums=(1,))
def _below_peak(x: ws.Array, peak: ws.Array) -> ws.Array:
    """`x - peak`, and 0 where both are infinite, so that an infinite score takes the whole probability."""
    return ws.where(x == math.inf, 0, x - peak)


@_below_peak.defjvp
def _below_peak_jvp(peak: ws.Array, primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    return _below_peak(primals[0], peak), tangents[0]


def _softmax_axis(operation: str, axis: int | None, x: ws.Array) -> int:
    if axis is None and x.ndim > 2:
        raise ArgumentError(
            f"{operation} needs an axis for input of shape {x.shape}: libraries differ on the default above two "
            "dimensions. Pass axis=-1 for the last, as in attention and in JAX, or axis=1 for the channels of images."
        )
    return class_axis(operation, axis, x)


def class_axis(operation: str, axis: int | None, x: ws.Array) -> int:
    return _arguments.axis_of(operation, min(1, max(x.ndim - 1, 0)) if axis is None else axis, x)
