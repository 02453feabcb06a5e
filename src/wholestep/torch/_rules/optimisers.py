"""The fused optimisers. They are kept whole so that their rates can change between calls."""

from typing import Any

import wholestep as ws
from wholestep.nn._arguments import widened
from wholestep.torch import _private
from wholestep.torch._rules.operands import cast, is_fixed
from wholestep.torch._rules.pointwise import scaled
from wholestep.torch._rules.registry import Operation, function_rule


class _Step:
    """What the optimisers share: the preparation of gradients, and skipping a step in which one overflowed."""

    def __init__(self, op: Operation, lr: Any, maximize: bool, grad_scale: Any = None, found_inf: Any = None) -> None:
        self._op, self._maximize, self._grad_scale, self._found_inf = op, maximize, grad_scale, found_inf
        self._lr = lr

    def rate(self, like: ws.Array) -> Any:
        is_tensor = isinstance(self._lr, ws.Array) and not self._lr._weak
        return cast(self._lr, like.dtype).reshape(()) if is_tensor else self._lr

    def gradient(self, grad: ws.Array, weight: ws.Array, decay: Any) -> ws.Array:
        g = widened(grad)
        if self._grad_scale is not None:
            g = self.store(grad, g / self._grad_scale.reshape(()))
        g = -g if self._maximize else g
        return g if is_fixed(decay, 0) else g + weight * decay

    def store(self, tensor: ws.Array, value: ws.Array) -> ws.Array:
        kept = value if self._found_inf is None else ws.where(self._found_inf.reshape(()) == 1, tensor, value)
        self._op.write(tensor, kept)
        return value


@function_rule(_private.FUSED_SGD)
def sgd(
    op: Operation,
    params: list[ws.Array],
    grads: list[ws.Array],
    velocities: list[ws.Array],
    *,
    weight_decay: Any,
    momentum: Any,
    dampening: Any,
    nesterov: bool,
    is_first_step: bool,
    **shared: Any,
) -> None:
    step = _Step(op, **shared)
    for i, param in enumerate(params):
        g = step.gradient(grads[i], weight := widened(param), weight_decay)
        if velocities:
            velocity = g if is_first_step else widened(velocities[i]) * momentum + scaled(g, 1 - dampening)
            step.store(velocities[i], velocity)
            g = g + velocity * momentum if nesterov else velocity
        step.store(param, weight - g * step.rate(weight))


@function_rule(_private.FUSED_ADAM, _private.FUSED_ADAMW)
def adam(
    op: Operation,
    *lists: list[ws.Array],
    beta1: Any,
    beta2: Any,
    weight_decay: Any,
    eps: Any,
    amsgrad: bool,
    **shared: Any,
) -> None:
    params, grads, means, squares, peaks, counts = lists
    step, is_decoupled = _Step(op, **shared), op.name.endswith("adamw_")
    for i, param in enumerate(params):
        g = step.gradient(grads[i], weight := widened(param), 0 if is_decoupled else weight_decay)
        rate, count = step.rate(weight), cast(counts[i], weight.dtype).reshape(())
        mean = step.store(means[i], widened(means[i]) * beta1 + g * (1 - beta1))
        square = step.store(squares[i], widened(squares[i]) * beta2 + g * g * (1 - beta2))
        if amsgrad:
            square = step.store(peaks[i], ws.maximum(widened(peaks[i]), square))
        if is_decoupled:
            weight = scaled(weight, 1 - rate * weight_decay)
        # These are 1 - beta**count, in a form that keeps its digits in float32.
        mean_share, square_share = (-ws.expm1(count * ws.log(beta)) for beta in (beta1, beta2))
        step.store(param, weight - mean * (rate / mean_share) / (ws.sqrt(square) * (1 / ws.sqrt(square_share)) + eps))


@function_rule(_private.FUSED_ADAGRAD)
def adagrad(op: Operation, *lists: list[ws.Array], lr_decay: Any, weight_decay: Any, eps: Any, **shared: Any) -> None:
    step = _Step(op, **shared)
    for param, grad, total, count in zip(*lists, strict=True):
        g = step.gradient(grad, weight := widened(param), weight_decay)
        rate = step.rate(weight) / (1 + (cast(count, weight.dtype).reshape(()) - 1) * lr_decay)
        step.store(param, weight - g * rate / (ws.sqrt(step.store(total, widened(total) + g * g)) + eps))
