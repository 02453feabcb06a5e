"""The update rules. In the equations g is a gradient, p its parameter, and t counts updates from 1."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import wholestep as ws
from wholestep._base.errors import ArgumentError
from wholestep._base.options import check_bools
from wholestep.nn._arguments import number
from wholestep.optim._core import Flat, Optimizer
from wholestep.optim._limits import decayed
from wholestep.optim._masks import Mask, as_mask
from wholestep.optim._rate import Descent, Rate


def sgd(learning_rate: Rate, momentum: float | None = None, nesterov: bool = False) -> Optimizer:
    """Gradient descent.

    trace = g + momentum * trace
    p -= rate * trace, or with `nesterov`, rate * (g + momentum * trace)
    """
    check_bools("sgd", nesterov=nesterov)
    momentum = number("sgd", "momentum", momentum or 0.0, high=1)
    if nesterov and not momentum:
        raise ArgumentError("sgd needs a momentum for nesterov=True. Try momentum=0.9.")
    return SGD(learning_rate, momentum, nesterov)


@dataclasses.dataclass(frozen=True)
class SGD(Descent):
    name: ClassVar[str] = "sgd"
    momentum: float
    nesterov: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("trace",) if self.momentum else ()

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        if not self.momentum:
            return grads
        trace = moments["trace"] = {path: g + self.momentum * moments["trace"][path] for path, g in grads.items()}
        return {path: g + self.momentum * trace[path] for path, g in grads.items()} if self.nesterov else trace


def adam(
    learning_rate: Rate, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8, *, bias_correction: bool = True
) -> Optimizer:
    """`adamw` without weight decay."""
    check_bools("adam", bias_correction=bias_correction)
    b1, b2 = _decay("adam", "b1", b1), _decay("adam", "b2", b2)
    return Adam(learning_rate, b1, b2, number("adam", "eps", eps), 0.0, None, bias_correction)


def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 1e-4,
    mask: Any = None,
    bias_correction: bool = True,
) -> Optimizer:
    """Adam with decoupled weight decay, which applies to the parameters that `mask` picks (all, by default).

    mu = b1 * mu + (1 - b1) * g
    nu = b2 * nu + (1 - b2) * g**2
    p -= rate * ((mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t)) + eps) + weight_decay * p)

    Without `bias_correction`, mu and nu are not divided.
    """
    check_bools("adamw", bias_correction=bias_correction)
    b1, b2, eps = _decay("adamw", "b1", b1), _decay("adamw", "b2", b2), number("adamw", "eps", eps)
    weight_decay = number("adamw", "weight_decay", weight_decay)
    return AdamW(learning_rate, b1, b2, eps, weight_decay, as_mask("adamw", mask), bias_correction)


@dataclasses.dataclass(frozen=True)
class Adam(Descent):
    name: ClassVar[str] = "adam"
    b1: float
    b2: float
    eps: float
    weight_decay: float
    mask: Mask
    bias_correction: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("mu", "nu")

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        @functools.cache
        def correction(decay: float, dtype: Any) -> ws.Array:
            return -1 / ws.expm1(ws.astype(count + 1, dtype) * math.log(decay))  # 1 - decay**t would cancel

        def corrected(moment: ws.Array, decay: float) -> ws.Array:
            return moment * correction(decay, moment.dtype) if self.bias_correction and decay else moment

        mu = moments["mu"] = _blend(moments["mu"], grads, self.b1)
        nu = moments["nu"] = _blend(moments["nu"], _squares(grads), self.b2)
        steps = {path: corrected(mu[path], self.b1) / (ws.sqrt(corrected(nu[path], self.b2)) + self.eps) for path in mu}
        return decayed(self.name, steps, params, self.weight_decay, self.mask)


class AdamW(Adam):
    name = "adamw"


def rmsprop(
    learning_rate: Rate,
    decay: float = 0.9,
    eps: float = 1e-8,
    *,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | None = None,
) -> Optimizer:
    """RMSprop. PyTorch's has `decay=0.99` and `eps_in_sqrt=False`.

    nu = decay * nu + (1 - decay) * g**2
    trace = g / sqrt(nu + eps) + momentum * trace
    p -= rate * trace

    With `centered`, the square of the like average of g is taken from nu under the root.
    """
    check_bools("rmsprop", eps_in_sqrt=eps_in_sqrt, centered=centered)
    decay, eps = _decay("rmsprop", "decay", decay), number("rmsprop", "eps", eps)
    momentum = number("rmsprop", "momentum", momentum or 0.0, high=1)
    return RMSprop(learning_rate, decay, eps, eps_in_sqrt, centered, momentum)


@dataclasses.dataclass(frozen=True)
class RMSprop(Descent):
    name: ClassVar[str] = "rmsprop"
    decay: float
    eps: float
    eps_in_sqrt: bool
    centered: bool
    momentum: float

    @property
    def moments(self) -> tuple[str, ...]:
        return ("nu", *(["mu"] if self.centered else []), *(["trace"] if self.momentum else []))

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        spread = moments["nu"] = _blend(moments["nu"], _squares(grads), self.decay)
        if self.centered:
            mu = moments["mu"] = _blend(moments["mu"], grads, self.decay)
            # Rounding can take the variance of a steady gradient below zero.
            spread = {path: ws.maximum(nu - ws.square(mu[path]), 0) for path, nu in spread.items()}
        steps = {
            path: g / (ws.sqrt(spread[path] + self.eps) if self.eps_in_sqrt else ws.sqrt(spread[path]) + self.eps)
            for path, g in grads.items()
        }
        if self.momentum:
            steps = moments["trace"] = {path: x + self.momentum * moments["trace"][path] for path, x in steps.items()}
        return steps


def lion(
    learning_rate: Rate, b1: float = 0.9, b2: float = 0.99, *, weight_decay: float = 1e-3, mask: Any = None
) -> Optimizer:
    """Lion, which steps by a sign and so wants a rate some ten times lower than Adam's.

    p -= rate * (sign(b1 * mu + (1 - b1) * g) + weight_decay * p)
    mu = b2 * mu + (1 - b2) * g
    """
    b1, b2 = _decay("lion", "b1", b1), _decay("lion", "b2", b2)
    return Lion(learning_rate, b1, b2, number("lion", "weight_decay", weight_decay), as_mask("lion", mask))


@dataclasses.dataclass(frozen=True)
class Lion(Descent):
    name: ClassVar[str] = "lion"
    b1: float
    b2: float
    weight_decay: float
    mask: Mask

    @property
    def moments(self) -> tuple[str, ...]:
        return ("mu",)

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        signs = {path: ws.sign(x) for path, x in _blend(moments["mu"], grads, self.b1).items()}
        moments["mu"] = _blend(moments["mu"], grads, self.b2)
        return decayed(self.name, signs, params, self.weight_decay, self.mask)


def _blend(averages: Flat, values: Flat, decay: float) -> Flat:
    return {path: decay * averages[path] + (1 - decay) * x for path, x in values.items()}


def _squares(values: Flat) -> Flat:
    return {path: ws.square(x) for path, x in values.items()}


def _decay(operation: str, name: str, value: float) -> float:
    if number(operation, name, value, high=1) == 1:
        raise ArgumentError(f"{operation} needs {name} to be less than 1, or its average would never leave zero.")
    return float(value)
