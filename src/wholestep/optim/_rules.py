"""The update rules. In the equations g is a gradient, p its parameter, and t counts updates from 1."""

import dataclasses
import functools
from typing import Any, ClassVar

import wholestep as ws
from wholestep._array.conversion import exact
from wholestep._base.errors import ArgumentError
from wholestep._base.observing import unobserved_if_plain
from wholestep._base.options import check_bools
from wholestep.nn._hyperparameters import Real, as_input, is_on, log, real, required
from wholestep.optim._core import Flat, Optimizer
from wholestep.optim._limits import decayed
from wholestep.optim._masks import Mask, as_mask
from wholestep.optim._rate import Descent, Rate


def sgd(learning_rate: Rate, momentum: Real | None = None, nesterov: bool = False) -> Optimizer:
    """Gradient descent, with or without momentum.

    For each parameter p with the gradient g::

        trace = g + momentum * trace
        p -= rate * trace

    Args:
        learning_rate: A number or a schedule.
        momentum: The share of the trace that is kept from step to step. With None, there is no trace.
        nesterov: Whether the step is `rate * (g + momentum * trace)` instead.

    Returns:
        An optimiser, for `ws.TrainState.create` or `optim.chain`.

    Raises:
        ArgumentError: A number is out of range, or `nesterov` is set without momentum.

    Example:
        >>> state = ws.TrainState.create(ws.zeros(()), optim.sgd(1.0, momentum=0.5))
        >>> float(state.apply_gradients(ws.ones(())).apply_gradients(ws.ones(())).model)
        -2.5
    """
    check_bools("sgd", nesterov=nesterov)
    momentum = real("sgd", "momentum", momentum if is_on(momentum) else 0.0, high=1)
    if nesterov and not is_on(momentum):
        raise ArgumentError("sgd needs a momentum for nesterov=True. Try momentum=0.9.")
    return SGD(learning_rate, momentum, nesterov)


@dataclasses.dataclass(frozen=True)
class SGD(Descent):
    name: ClassVar[str] = "sgd"
    momentum: Real
    nesterov: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("trace",) if is_on(self.momentum) else ()

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        if not is_on(self.momentum):
            return grads
        momentum = as_input(self.momentum)
        trace = moments["trace"] = {path: g + momentum * moments["trace"][path] for path, g in grads.items()}
        return {path: g + momentum * trace[path] for path, g in grads.items()} if self.nesterov else trace


def adam(
    learning_rate: Rate,
    b1: Real = 0.9,
    b2: Real = 0.999,
    eps: Real = 1e-8,
    *,
    eps_root: Real = 0.0,
    nesterov: bool = False,
    bias_correction: bool = True,
) -> Optimizer:
    """Adam, which is `optim.adamw` without weight decay.

    Args:
        learning_rate: A number or a schedule.
        b1, b2, eps, eps_root, nesterov, bias_correction: As for `optim.adamw`.

    Returns:
        An optimiser, for `ws.TrainState.create` or `optim.chain`.

    Raises:
        ArgumentError: A number is out of range.

    Example:
        >>> state = ws.TrainState.create(ws.zeros(2), optim.adam(0.5))
        >>> state.apply_gradients(ws.asarray([100.0, -0.01])).model.round(3).tolist()
        [-0.5, 0.5]
    """
    check_bools("adam", nesterov=nesterov, bias_correction=bias_correction)
    b1, b2 = decay_rate("adam", "b1", b1), decay_rate("adam", "b2", b2)
    return Adam(
        learning_rate,
        b1,
        b2,
        real("adam", "eps", eps),
        0.0,
        None,
        bias_correction,
        real("adam", "eps_root", eps_root),
        nesterov,
    )


def adamw(
    learning_rate: Rate,
    b1: Real = 0.9,
    b2: Real = 0.999,
    eps: Real = 1e-8,
    *,
    eps_root: Real = 0.0,
    weight_decay: Real = 1e-4,
    mask: Any = None,
    nesterov: bool = False,
    bias_correction: bool = True,
) -> Optimizer:
    """Adam with decoupled weight decay.

    For each parameter p with the gradient g, at step t::

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        p -= rate * ((mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps) + weight_decay * p)

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the average gradient.
        b2: The decay of the average squared gradient.
        eps: Added to the denominator.
        eps_root: Added under the root. Set it above 0 to differentiate through training, since that keeps the
            derivative of the update finite at a gradient of 0.
        weight_decay: The default is Optax's. PyTorch's is 0.01.
        mask: The parameters to decay, by default all. It is a dotted path with `*` for any text, a list of those, a
            tree of booleans, or a function from the parameters to such a tree.
        nesterov: Whether mu looks one step ahead.
        bias_correction: Whether mu and nu are divided as above.

    Returns:
        An optimiser, for `ws.TrainState.create` or `optim.chain`.

    Raises:
        ArgumentError: A number is out of range.

    Example:
        >>> weights = {"weight": ws.ones(1), "bias": ws.ones(1)}
        >>> state = ws.TrainState.create(weights, optim.adamw(0.5, weight_decay=0.5, mask="weight"))
        >>> decayed = state.apply_gradients(ws.tree.map(ws.zeros_like, weights)).model
        >>> decayed["weight"].tolist(), decayed["bias"].tolist()
        ([0.75], [1.0])
    """
    check_bools("adamw", nesterov=nesterov, bias_correction=bias_correction)
    b1, b2, eps = decay_rate("adamw", "b1", b1), decay_rate("adamw", "b2", b2), real("adamw", "eps", eps)
    weight_decay, eps_root = real("adamw", "weight_decay", weight_decay), real("adamw", "eps_root", eps_root)
    return AdamW(learning_rate, b1, b2, eps, weight_decay, as_mask("adamw", mask), bias_correction, eps_root, nesterov)


@dataclasses.dataclass(frozen=True)
class Adam(Descent):
    name: ClassVar[str] = "adam"
    b1: Real
    b2: Real
    eps: Real
    weight_decay: Real
    mask: Mask
    bias_correction: bool
    eps_root: Real = 0.0
    nesterov: bool = False

    @property
    def moments(self) -> tuple[str, ...]:
        return ("mu", "nu")

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        mu = first_moments(grads, moments, self.b1, count, nesterov=self.nesterov, corrects=self.bias_correction)
        nu = moments["nu"] = _blend(moments["nu"], _squares(grads), self.b2)
        if self.bias_correction:
            nu = _corrected(nu, self.b2, count)
        if is_on(self.eps_root):
            eps_root = as_input(self.eps_root)
            nu = {path: x + eps_root for path, x in nu.items()}
        eps = as_input(self.eps)
        steps = {path: mu[path] / (ws.sqrt(nu[path]) + eps) for path in mu}
        return decayed(self.name, steps, params, self.weight_decay, self.mask)


class AdamW(Adam):
    name = "adamw"


def rmsprop(
    learning_rate: Rate,
    decay: Real = 0.9,
    eps: Real = 1e-8,
    *,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Real | None = None,
) -> Optimizer:
    """RMSprop. PyTorch's has `decay=0.99` and `eps_in_sqrt=False`.

    For each parameter p with the gradient g::

        nu = decay * nu + (1 - decay) * g**2
        trace = g / sqrt(nu + eps) + momentum * trace
        p -= rate * trace

    With `centered`, g is averaged in the same way, and the square of that average is subtracted from nu under the root.
    """
    check_bools("rmsprop", eps_in_sqrt=eps_in_sqrt, centered=centered)
    decay, eps = decay_rate("rmsprop", "decay", decay), real("rmsprop", "eps", eps)
    momentum = real("rmsprop", "momentum", momentum if is_on(momentum) else 0.0, high=1)
    return RMSprop(learning_rate, decay, eps, eps_in_sqrt, centered, momentum)


@dataclasses.dataclass(frozen=True)
class RMSprop(Descent):
    name: ClassVar[str] = "rmsprop"
    decay: Real
    eps: Real
    eps_in_sqrt: bool
    centered: bool
    momentum: Real

    @property
    def moments(self) -> tuple[str, ...]:
        return ("nu", *(["mu"] if self.centered else []), *(["trace"] if is_on(self.momentum) else []))

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        spread = moments["nu"] = _blend(moments["nu"], _squares(grads), self.decay)
        if self.centered:
            mu = moments["mu"] = _blend(moments["mu"], grads, self.decay)
            # Rounding can take the variance of a steady gradient below zero.
            spread = {path: ws.maximum(nu - ws.square(mu[path]), 0) for path, nu in spread.items()}
        eps = as_input(self.eps)
        steps = {path: g / _root(spread[path], eps, self.eps_in_sqrt) for path, g in grads.items()}
        if is_on(self.momentum):
            momentum = as_input(self.momentum)
            steps = moments["trace"] = {path: x + momentum * moments["trace"][path] for path, x in steps.items()}
        return steps


def adagrad(
    learning_rate: Rate, initial_accumulator_value: Real = 0.1, eps: Real = 1e-7, *, eps_in_sqrt: bool = True
) -> Optimizer:
    """Adagrad. PyTorch's has `initial_accumulator_value=0`, `eps=1e-10` and `eps_in_sqrt=False`.

    For each parameter p with the gradient g::

        nu += g**2
        p -= rate * g / sqrt(initial_accumulator_value + nu + eps)

    >>> optimizer = optim.adagrad(1.0, 9.0, 0.0)
    >>> round(float(optimizer.update(4.0, optimizer.init(0.0))[0]), 4)
    -0.8
    """
    check_bools("adagrad", eps_in_sqrt=eps_in_sqrt)
    start = real("adagrad", "initial_accumulator_value", initial_accumulator_value)
    return Adagrad(learning_rate, start, real("adagrad", "eps", eps), eps_in_sqrt)


@dataclasses.dataclass(frozen=True)
class Adagrad(Descent):
    name: ClassVar[str] = "adagrad"
    initial_accumulator_value: Real
    eps: Real
    eps_in_sqrt: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("nu",)

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        nu = moments["nu"] = {path: moments["nu"][path] + x for path, x in _squares(grads).items()}
        start, eps = as_input(self.initial_accumulator_value), as_input(self.eps)
        roots = {path: _root(x + start, eps, self.eps_in_sqrt) for path, x in nu.items()}
        return {path: g / ws.where(roots[path] == 0, 1, roots[path]) for path, g in grads.items()}


def adadelta(
    learning_rate: Rate = 1.0, rho: Real = 0.9, eps: Real = 1e-6, *, weight_decay: Real = 0.0, mask: Any = None
) -> Optimizer:
    """Adadelta, whose steps have the size of its earlier ones. `weight_decay * p` is added to the gradient first.

    For each parameter p with the gradient g::

        nu = rho * nu + (1 - rho) * g**2
        step = g * sqrt(steps + eps) / sqrt(nu + eps)
        steps = rho * steps + (1 - rho) * step**2
        p -= rate * step

    >>> optimizer = optim.adadelta()
    >>> round(float(optimizer.update(4.0, optimizer.init(0.0))[0]), 4)
    -0.0032
    """
    rho, eps = decay_rate("adadelta", "rho", rho), real("adadelta", "eps", eps)
    return Adadelta(learning_rate, rho, eps, real("adadelta", "weight_decay", weight_decay), as_mask("adadelta", mask))


@dataclasses.dataclass(frozen=True)
class Adadelta(Descent):
    name: ClassVar[str] = "adadelta"
    rho: Real
    eps: Real
    weight_decay: Real
    mask: Mask

    @property
    def moments(self) -> tuple[str, ...]:
        return ("nu", "steps")

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        grads = decayed(self.name, grads, params, self.weight_decay, self.mask)
        nu = moments["nu"] = _blend(moments["nu"], _squares(grads), self.rho)
        eps = as_input(self.eps)
        steps = {path: g * ws.sqrt(moments["steps"][path] + eps) / ws.sqrt(nu[path] + eps) for path, g in grads.items()}
        moments["steps"] = _blend(moments["steps"], _squares(steps), self.rho)
        return steps


def lion(
    learning_rate: Rate, b1: Real = 0.9, b2: Real = 0.99, *, weight_decay: Real = 1e-3, mask: Any = None
) -> Optimizer:
    """Lion, which steps by a sign and so wants a rate some ten times lower than Adam's.

    For each parameter p with the gradient g::

        p -= rate * (sign(b1 * mu + (1 - b1) * g) + weight_decay * p)
        mu = b2 * mu + (1 - b2) * g
    """
    b1, b2 = decay_rate("lion", "b1", b1), decay_rate("lion", "b2", b2)
    return Lion(learning_rate, b1, b2, real("lion", "weight_decay", weight_decay), as_mask("lion", mask))


@dataclasses.dataclass(frozen=True)
class Lion(Descent):
    name: ClassVar[str] = "lion"
    b1: Real
    b2: Real
    weight_decay: Real
    mask: Mask

    @property
    def moments(self) -> tuple[str, ...]:
        return ("mu",)

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        signs = {path: ws.sign(x) for path, x in _blend(moments["mu"], grads, self.b1).items()}
        moments["mu"] = _blend(moments["mu"], grads, self.b2)
        return decayed(self.name, signs, params, self.weight_decay, self.mask)


def first_moments(
    grads: Flat, moments: dict[str, Flat], decay: Real, count: ws.Array, *, nesterov: bool, corrects: bool
) -> Flat:
    """Advance the average of the gradients in `moments["mu"]`, and return Adam's estimate from it."""
    mu = moments["mu"] = _blend(moments["mu"], grads, decay)
    if not nesterov:
        return _corrected(mu, decay, count) if corrects else mu
    if corrects:
        mu, grads = _corrected(mu, decay, count + 1), _corrected(grads, decay, count)
    return _blend(mu, grads, decay)


def _root(x: ws.Array, eps: Real, eps_in_sqrt: bool) -> ws.Array:
    return ws.sqrt(x + eps) if eps_in_sqrt else ws.sqrt(x) + eps


@unobserved_if_plain
def _blend(averages: Flat, values: Flat, decay: Real) -> Flat:
    kept, added = as_input(decay), as_input(1 - decay)
    return {path: kept * averages[path] + added * x for path, x in values.items()}


@unobserved_if_plain
def _corrected(averages: Flat, decay: Real, count: ws.Array) -> Flat:
    """Each average divided by `1 - decay**t`, which is computed in a form that does not cancel."""
    if not is_on(decay):
        return averages
    log_decay = as_input(log(decay))
    correction = functools.cache(lambda dtype: -1 / ws.expm1(ws.astype(count + 1, dtype) * log_decay))
    return {path: x * correction(x.dtype) for path, x in averages.items()}


@unobserved_if_plain
def _squares(values: Flat) -> Flat:
    return {path: ws.square(x) for path, x in values.items()}


def decay_rate(operation: str, name: str, value: Real) -> Real:
    decay = real(operation, name, value, high=1)
    message = f"{operation} needs {name} to be less than 1, or its average would never leave zero."
    return required(decay, exact(decay) < 1, message)
