"""Activations as layers, for `Sequential`. They hold no arrays."""

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep.nn import _activations, _arguments
from wholestep.nn._module import Module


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
