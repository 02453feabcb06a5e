"""Muon, which steps along the nearest orthogonal matrix to each matrix's momentum."""

import dataclasses
import math
from typing import Any, ClassVar

import wholestep as ws
from wholestep._base.errors import ArgumentError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments
from wholestep.nn._hyperparameters import Real, as_input, real
from wholestep.optim._core import Flat, Optimizer
from wholestep.optim._limits import decayed
from wholestep.optim._masks import Mask, as_mask, selected
from wholestep.optim._norms import scaled_norm
from wholestep.optim._partition import partition
from wholestep.optim._rate import Descent, Rate
from wholestep.optim._rules import adamw, decay_rate, first_moments


def muon(
    learning_rate: Rate,
    *,
    beta: Real = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    ns_coeffs: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: Real = 1e-8,
    weight_decay: Real = 0.0,
    consistent_rms: Real | None = None,
    matrices: Any = None,
    adam_learning_rate: Rate | None = None,
    adam_b1: Real = 0.9,
    adam_b2: Real = 0.999,
    adam_weight_decay: Real = 0.0,
) -> Optimizer:
    """Muon for matrices, and `adamw` with the `adam_` settings for the other parameters. It is a `partition`.

    For each parameter p with the gradient g::

        X = momentum / (norm(momentum) + eps), with the momentum of `adamw`
        X = a * X + (b * A + c * A @ A) @ X, where A = X @ X.T, `ns_steps` times, with `a, b, c = ns_coeffs`
        p -= rate * (scale * X + weight_decay * p)

    The scale is `sqrt(max(1, rows / columns))`, or `consistent_rms * sqrt(max(rows, columns))`, with which 0.2 suits
    Adam's rates. `matrices` is a mask of the parameters for Muon, by default all with two axes. Use it to leave
    embeddings and the last layer to Adam. Those of its parameters that have more axes, such as filters, count as a
    matrix with a row for each output, and those with fewer go to Adam.

    >>> state = ws.TrainState.create(nn.Linear(3, 2), optim.muon(0.02, adam_learning_rate=1e-3))
    >>> int(state.apply_gradients(state.model).step)
    1
    """
    name = "muon"
    check_bools(name, nesterov=nesterov)
    if not (isinstance(ns_coeffs, tuple | list) and len(ns_coeffs) == 3):
        raise ArgumentError(f"{name} needs ns_coeffs to be three numbers, got {ns_coeffs!r}.")
    rule = Muon(
        learning_rate,
        decay_rate(name, "beta", beta),
        nesterov,
        _arguments.count(name, "ns_steps", ns_steps),
        tuple(_arguments.number(name, "each of ns_coeffs", x, low=-math.inf) for x in ns_coeffs),
        real(name, "eps", eps),
        real(name, "weight_decay", weight_decay),
        None if consistent_rms is None else real(name, "consistent_rms", consistent_rms),
    )
    other_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    other = adamw(other_rate, adam_b1, adam_b2, eps, weight_decay=adam_weight_decay, nesterov=nesterov)
    return partition({"muon": rule, "adam": other}, _ByAxes(as_mask(name, matrices)))


@dataclasses.dataclass(frozen=True)
class _ByAxes:
    matrices: Mask

    def __call__(self, params: Any) -> dict[str, str]:
        chosen, most = selected("muon", self.matrices, params), 2 if self.matrices is None else math.inf
        axes = {path: ws.asarray(x).ndim for path, x in ws.tree.leaves_with_path(params)}
        return {path: "muon" if path in chosen and 2 <= count <= most else "adam" for path, count in axes.items()}


@dataclasses.dataclass(frozen=True)
class Muon(Descent):
    name: ClassVar[str] = "muon"
    beta: Real
    nesterov: bool
    ns_steps: int
    ns_coeffs: tuple[float, ...]
    eps: Real
    weight_decay: Real
    consistent_rms: Real | None

    @property
    def moments(self) -> tuple[str, ...]:
        return ("mu",)

    def directions(self, grads: Flat, moments: dict[str, Flat], count: ws.Array, params: Any) -> Flat:
        momenta = first_moments(grads, moments, self.beta, count, nesterov=self.nesterov, corrects=True)
        eps, rms = as_input(self.eps), None if self.consistent_rms is None else as_input(self.consistent_rms)
        steps = {}
        for path, x in momenta.items():
            rows, columns = len(x), math.prod(x.shape[1:])
            scale = math.sqrt(max(1, rows / max(columns, 1))) if rms is None else rms * math.sqrt(max(rows, columns))
            steps[path] = self._orthogonalized(x.reshape(rows, columns), eps).reshape(x.shape) * scale
        return decayed(self.name, steps, params, self.weight_decay, None)

    def _orthogonalized(self, x: ws.Array, eps: Real) -> ws.Array:
        """The Newton-Schulz iteration, which moves every singular value towards 1. Its square matrix is the smaller."""
        is_tall, (a, b, c) = x.shape[0] > x.shape[1], self.ns_coeffs
        root, unit = scaled_norm([x])
        x = (x.T if is_tall else x) * unit / ws.where(root == 0, 1, root + eps * unit)
        for _ in range(self.ns_steps):
            square = x @ x.T
            x = a * x + (b * square + c * (square @ square)) @ x
        return x.T if is_tall else x
