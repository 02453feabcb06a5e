"""From a `loss_fn` to a step: what it may return, and its gradient."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import wholestep as ws
from wholestep import nn
from wholestep._base.errors import DTypeError, ShapeError
from wholestep._graph.batching import dependents
from wholestep._graph.core import tape
from wholestep._transforms.parts import Parts
from wholestep.optim._core import needs_loss
from wholestep.train import _window
from wholestep.train._state import TrainState, averages_loss
from wholestep.train._weighing import Scales, Weighed, current_scales


def step_from_loss(loss_fn: Callable[..., Any]) -> Callable[..., tuple[TrainState, ws.Array]]:
    """The step that threads the key, the model's buffers and the metrics round `loss_fn`."""

    def train_step(state: TrainState, *batch: Any) -> tuple[TrainState, ws.Array]:
        key, state = state.next_rng()

        def objective(model: Any, batch: Sequence[Any]) -> tuple[ws.Array, Any]:
            result, model = nn.apply(model, *batch, train=True, key=key, method=loss_fn)
            loss, predictions, targets = unpack(result, batch, state)
            return loss, (model, predictions, targets)

        def weighed(model: Any) -> tuple[ws.Array, Any]:
            """The loss is read before it is differentiated, which would hide what is inside a `ws.remat`."""
            loss, rest = objective(model, batch)
            if scales is not None:
                scales.weigh(loss, lambda other: objective(model, other)[0])
            return loss, rest

        if (scales := current_scales()) is not None and _window.is_weighted(state):
            state, loss, (model, predictions, targets), grads = _window_gradient(weighed, state, scales)
        else:
            (loss, (model, predictions, targets)), grads = ws.value_and_grad(weighed, has_aux=True)(state.model)
        state = state.replace(model=model).update_metrics(predictions, targets, loss=loss)
        if needs_loss(state.optimizer):
            return state.apply_gradients(grads, value=loss, value_fn=lambda model: objective(model, batch)[0]), loss
        return state.apply_gradients(grads), loss

    return train_step


def _window_gradient(
    objective: Callable[..., tuple[ws.Array, Any]], state: TrainState, scales: Scales
) -> tuple[TrainState, ws.Array, Any, Any]:
    """Terms with different denominators are differentiated apart, since later batches change how much each counts."""

    def terms(model: Any) -> tuple[dict[int, ws.Array], tuple[ws.Array, Any, Weighed | None]]:
        loss, rest = objective(model)
        weighed = scales.weigh(loss, None)
        learned = dependents(tape.nodes or (), Parts.differentiable(model).values)
        apart = {place: value for place, value in enumerate(weighed.values) if value._value in learned}
        if len(weighed.formula.code) > 1 and apart and len(apart.keys() & weighed.varying) <= _window.MAX_TERMS:
            return apart, (loss, rest, weighed)
        return {0: loss}, (loss, rest, None)

    values, pullback, (loss, rest, weighed) = ws.vjp(terms, state.model, has_aux=True)

    def gradient_of(factors: Mapping[int, ws.Array]) -> Any:
        return pullback({place: factors.get(place) for place in values})[0]

    if weighed is None:
        return state, loss, rest, gradient_of({0: ws.ones(())})
    scales.accumulated_by_term = True
    state, grads = _window.accumulate_terms(state, weighed, values, gradient_of)
    return state, loss, rest, grads


def unpack(result: Any, batch: Sequence[Any], state: TrainState) -> tuple[ws.Array, Any, Any]:
    """The loss, predictions and targets in what a loss function returned. The targets default to the last argument."""
    parts = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(parts) <= 3:
        raise ShapeError(
            f"loss_fn returned {len(parts)} values. "
            "Return the loss, (loss, predictions) or (loss, predictions, targets)."
        )
    loss = scalar_loss(parts[0], "loss_fn")
    if len(parts) == 1 and (unfed := [name for name, m in (state.metrics or {}).items() if not averages_loss(m)]):
        raise ShapeError(f"The metric {unfed[0]!r} needs predictions. Return (loss, predictions) from loss_fn.")
    return loss, parts[1] if len(parts) > 1 else None, parts[2] if len(parts) > 2 else batch[-1] if batch else None


def scalar_loss(loss: Any, source: str) -> ws.Array:
    if not isinstance(loss, ws.Array):
        raise DTypeError(f"The loss from {source} must be a scalar array, got a {type(loss).__name__}.")
    if loss.shape != ():
        raise ShapeError(f"The loss from {source} must be a scalar, got shape {loss.shape}. Take its mean.")
    return loss
