"""Activations as layers, for `Sequential`. Only `PReLU` holds an array."""

import math
from typing import Any

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep.nn import _activations, _arguments
from wholestep.nn._module import Module, Shapes
from wholestep.nn._parameters import float_dtype


class ReLU(Module):
    """`relu` as a layer."""

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.relu(input)


class LeakyReLU(Module):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = _arguments.factor("LeakyReLU", "negative_slope", negative_slope)

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.leaky_relu(input, self.negative_slope)


class ELU(Module):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = _arguments.factor("ELU", "alpha", alpha)

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.elu(input, self.alpha)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.gelu(input, self.approximate)


class SiLU(Module):
    """`silu` as a layer."""

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.silu(input)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.sigmoid(input)


class Tanh(Module):
    """`tanh` as a layer."""

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.tanh(input)


class Softplus(Module):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0) -> None:
        self.beta = _arguments.factor("Softplus", "beta", beta)

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.softplus(input, self.beta)


class Softmax(Module):
    """`softmax` as a layer."""

    def __init__(self, axis: int | None = None) -> None:
        self.axis = axis

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.softmax(input, self.axis)


class LogSoftmax(Module):
    """`log_softmax` as a layer."""

    def __init__(self, axis: int | None = None) -> None:
        self.axis = axis

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.log_softmax(input, self.axis)


class ReLU6(Module):
    """`relu6` as a layer.

    >>> round(float(nn.ReLU6()(7.0)), 3)
    6.0
    """

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.relu6(input)


class SELU(Module):
    """`selu` as a layer.

    >>> round(float(nn.SELU()(1.0)), 3)
    1.051
    """

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.selu(input)


class Mish(Module):
    """`mish` as a layer.

    >>> round(float(nn.Mish()(1.0)), 3)
    0.865
    """

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.mish(input)


class LogSigmoid(Module):
    """`logsigmoid` as a layer.

    >>> round(float(nn.LogSigmoid()(0.0)), 3)
    -0.693
    """

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.logsigmoid(input)


class Hardsigmoid(Module):
    """`hardsigmoid` as a layer.

    >>> round(float(nn.Hardsigmoid()(0.0)), 3)
    0.5
    """

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.hardsigmoid(input)


class Hardswish(Module):
    """`hardswish` as a layer.

    >>> round(float(nn.Hardswish()(1.0)), 3)
    0.667
    """

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.hardswish(input)


class Hardtanh(Module):
    """`hardtanh` as a layer.

    >>> nn.Hardtanh(0.0, 20.0)([-1.0, 25.0]).tolist()
    [0.0, 20.0]
    """

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        self.min_val = _arguments.number("Hardtanh", "min_val", min_val, low=-math.inf)
        self.max_val = _arguments.number("Hardtanh", "max_val", max_val, low=self.min_val)

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.hardtanh(input, self.min_val, self.max_val)


class GLU(Module):
    """`glu` as a layer.

    >>> nn.GLU()([4.0, 0.0]).tolist()
    [2.0]
    """

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.glu(input, self.axis)


class PReLU(Module):
    """`prelu` with its own slopes, which start at `init`: one for all the channels, or one for each.

    >>> nn.PReLU()([-4.0, 4.0]).tolist()
    [-1.0, 4.0]
    """

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = None) -> None:
        self.num_parameters = _arguments.count("PReLU", "num_parameters", num_parameters)
        start = _arguments.factor("PReLU", "init", init)
        self.weight = ws.full((num_parameters,), start, dtype=float_dtype("PReLU", dtype))

    def _shapes(self) -> Shapes:
        return {"weight": (self.num_parameters,)}

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _activations.prelu(input, self.weight)
