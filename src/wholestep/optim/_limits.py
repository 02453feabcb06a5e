"""Links for a chain that keep gradients or parameters small. None of them has state."""

import dataclasses
import math
from typing import Any

import wholestep as ws
from wholestep._array.conversion import exact
from wholestep.nn._arguments import cast, widened
from wholestep.nn._hyperparameters import Real, as_input, is_on, real, required
from wholestep.optim._core import Flat, Optimizer, matching, only, trained
from wholestep.optim._masks import Mask, as_mask, selected
from wholestep.optim._masters import halves, in_float32
from wholestep.optim._norms import scaled_norm
from wholestep.optim._tunable import Tunable


class _Stateless(Tunable):
    def init(self, params: Any) -> tuple[()]:
        return ()

    def update(self, grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        values = self.change({path: widened(x) for path, x in trained(grads).items()}, params)
        return only(grads, values | {path: cast(values[path], x.dtype) for path, x in halves(grads).items()}), state

    def change(self, values: Flat, params: Any) -> Flat:
        raise NotImplementedError


def clip(max_delta: Real) -> Optimizer:
    """Clips each element to the range from `-max_delta` to `max_delta`."""
    return Clip(real("clip", "max_delta", max_delta))


@dataclasses.dataclass(frozen=True)
class Clip(_Stateless):
    max_delta: Real

    def change(self, values: Flat, params: Any) -> Flat:
        low, high = as_input(-self.max_delta), as_input(self.max_delta)
        return {path: ws.clip(x, low, high) for path, x in values.items()}


def clip_by_global_norm(max_norm: Real) -> Optimizer:
    """Scales all gradients by one factor where needed, so that their `global_norm` is at most `max_norm`."""
    max_norm = real("clip_by_global_norm", "max_norm", max_norm)
    message = "clip_by_global_norm needs max_norm to be positive: 0 would erase every gradient."
    return ClipByGlobalNorm(required(max_norm, exact(max_norm) > 0, message))


@dataclasses.dataclass(frozen=True)
class ClipByGlobalNorm(_Stateless):
    max_norm: Real

    def change(self, values: Flat, params: Any) -> Flat:
        if not values:
            return values
        max_norm, negligible = as_input(self.max_norm), 0.0 if isinstance(self.max_norm, ws.Array) else self.max_norm
        root, scale = scaled_norm(list(values.values()), negligible)
        # The two factors stay apart, since their product may be too small for the dtype.
        is_within = root / scale <= max_norm
        first, second = ws.where(is_within, 1, scale), ws.where(is_within, 1, max_norm / root)
        return {path: x * cast(first, x.dtype) * cast(second, x.dtype) for path, x in values.items()}


def add_decayed_weights(weight_decay: Real, mask: Any = None) -> Optimizer:
    """Adds `weight_decay * p` to each gradient. First in a chain, it is PyTorch's `weight_decay` for SGD and Adam."""
    name = "add_decayed_weights"
    return AddDecayedWeights(real(name, "weight_decay", weight_decay), as_mask(name, mask))


@dataclasses.dataclass(frozen=True)
class AddDecayedWeights(_Stateless):
    weight_decay: Real
    mask: Mask

    def change(self, values: Flat, params: Any) -> Flat:
        return decayed("add_decayed_weights", values, params, self.weight_decay, self.mask)


def decayed(operation: str, values: Flat, params: Any, weight_decay: Real, mask: Mask) -> Flat:
    if not is_on(weight_decay):
        return values
    weights, chosen = matching(operation, values, params, is_state=False), selected(operation, mask, params)
    decay = as_input(weight_decay)
    return {path: x + decay * widened(weights[path]) if path in chosen else x for path, x in values.items()}


def clamp_params(low: Real, high: Real, *, mask: Any = None) -> Optimizer:
    """Shortens updates so that the parameters that `mask` picks end from `low` to `high`. It follows the optimiser."""
    low = real("clamp_params", "low", low, low=-math.inf)
    return ClampParams(low, real("clamp_params", "high", high, low=low), as_mask("clamp_params", mask))


@dataclasses.dataclass(frozen=True)
class ClampParams(_Stateless):
    low: Real
    high: Real
    mask: Mask

    def update(self, grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        # Rounded to half precision, an update could overshoot its bound.
        return super().update(in_float32(grads), state, in_float32(params))

    def change(self, values: Flat, params: Any) -> Flat:
        weights = matching("clamp_params", values, params, is_state=False)
        chosen = selected("clamp_params", self.mask, params)
        low, high = as_input(self.low), as_input(self.high)
        return {
            path: self._shortened(x, weights[path], low, high) if path in chosen else x for path, x in values.items()
        }

    @staticmethod
    def _shortened(update: ws.Array, weight: ws.Array, low: Real, high: Real) -> ws.Array:
        moved = weight + ws.astype(update, weight.dtype, copy=False)
        clamped = ws.clip(moved, low, high)
        to_bound = clamped - weight
        # The subtraction rounds, so adding it back may overshoot the bound. One more unit in the last place cannot.
        landed, unit = weight + to_bound, ws.abs(to_bound) * float(ws.finfo(weight.dtype).eps)
        to_bound = ws.where(landed > high, to_bound - unit, ws.where(landed < low, to_bound + unit, to_bound))
        return ws.where(moved == clamped, update, to_bound)
