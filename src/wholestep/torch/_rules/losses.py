"""The common losses and their derivatives. PyTorch builds the others from these and from arithmetic."""

from typing import Any

import torch

import wholestep as ws
from wholestep import nn
from wholestep.nn._labels import class_labels, class_mask
from wholestep.nn._losses import log_loss, log_loss_slope
from wholestep.torch._rules.operands import arithmetic, cast, widened
from wholestep.torch._rules.registry import Operation, function_rule, rule
from wholestep.torch._tensors import Unsupported

_NONE, _MEAN = 0, 1  # PyTorch's codes for reductions; the third is the sum


def _reduced(losses: ws.Array, reduction: int) -> ws.Array:
    return losses if reduction == _NONE else losses.sum() / losses.size if reduction == _MEAN else losses.sum()


def _spread(grad: ws.Array, x: ws.Array, reduction: int) -> ws.Array:
    """The gradient of each element's loss."""
    return grad / x.size if reduction == _MEAN else grad


def _picks(x: ws.Array, target: ws.Array, weight: ws.Array | None, ignore_index: int) -> tuple[ws.Array, ws.Array, int]:
    """A mask that is true at each label, the weight of each label, and the axis of the classes."""
    axis = min(x.ndim - 1, 1)
    labels = class_labels("nll_loss", target.reshape(x.shape[:axis] + x.shape[axis + 1 :]), x.shape[axis], ignore_index)
    mask = class_mask(labels, x.shape[axis], axis)
    if weight is None:
        return mask, cast(labels >= 0, x.dtype), axis
    return mask, ws.where(labels >= 0, weight.reshape(-1)[ws.maximum(labels, 0)], 0), axis


@rule("nll_loss_forward", "nll_loss2d_forward")
@widened
def nll_loss(op: Operation, x: ws.Array, target: ws.Array, weight: Any, reduction: int, ignore_index: int) -> Any:
    mask, shares, axis = _picks(x, target, weight, ignore_index)
    losses = -ws.where(mask, x, 0).sum(axis=axis)
    losses = losses if weight is None else losses * shares
    if reduction == _NONE:
        return losses, 0 if x.ndim > 1 else shares
    return losses.sum() / shares.sum() if reduction == _MEAN else losses.sum(), shares.sum()


@rule("nll_loss_backward", "nll_loss2d_backward")
@widened
def nll_loss_backward(op: Operation, grad: ws.Array, x: ws.Array, target: ws.Array, weight: Any, *rest: Any) -> Any:
    reduction, ignore_index, total_weight = rest
    mask, shares, axis = _picks(x, target, weight, ignore_index)
    slopes = -(grad / total_weight if reduction == _MEAN else grad)
    slopes = slopes if weight is None else slopes * shares
    return ws.where(mask, ws.expand_dims(slopes, axis=axis) if slopes.ndim and x.ndim > 1 else slopes, 0)


@function_rule(torch.nn.functional.one_hot)
def one_hot(op: Operation, tensor: ws.Array, num_classes: int = -1) -> Any:
    """PyTorch would read the least and the greatest label into Python."""
    if num_classes < 0:
        raise Unsupported("calls one_hot without num_classes, so the labels decide its shape. Pass num_classes")
    return nn.one_hot(tensor, num_classes, dtype=op.result.dtype)


@rule("mse_loss")
@arithmetic
def mse_loss(op: Operation, x: ws.Array, target: ws.Array, reduction: int = _MEAN) -> Any:
    return _reduced(ws.square(x - target), reduction)


@rule("mse_loss_backward")
@arithmetic
def mse_loss_backward(op: Operation, grad: ws.Array, x: ws.Array, target: ws.Array, reduction: int) -> Any:
    return (x - target) * (2 * _spread(grad, x, reduction))


@rule("binary_cross_entropy")
@arithmetic
def binary_cross_entropy(
    op: Operation, x: ws.Array, target: ws.Array, weight: Any = None, reduction: int = _MEAN
) -> Any:
    op.require((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))
    losses = log_loss(x, target)
    return _reduced(losses if weight is None else losses * weight, reduction)


@rule("binary_cross_entropy_backward")
@arithmetic
def binary_cross_entropy_backward(
    op: Operation, grad: ws.Array, x: ws.Array, target: ws.Array, weight: Any = None, reduction: int = _MEAN
) -> Any:
    slopes = _spread(grad, x, reduction) * log_loss_slope(x, target)
    return slopes if weight is None else slopes * weight


@function_rule(torch.nn.functional.ctc_loss)
def ctc_loss(
    op: Operation,
    log_probs: ws.Array,
    targets: ws.Array,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """PyTorch's gradient has `exp(log_probs)` added to the true one, which `log_softmax` then takes away again."""
    durations, lengths = (ws.asarray(x).reshape(-1) for x in (input_lengths, target_lengths))
    scores = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    known_lengths = lengths if isinstance(target_lengths, ws.Array) else target_lengths
    losses = nn.ctc_loss(scores, targets, durations, known_lengths, blank, "none")
    is_possible = ~ws.isinf(losses)
    if not zero_infinity:
        op.require(is_possible)  # PyTorch's gradient is then NaN
    is_real = ws.arange(len(scores))[:, None, None] < durations[:, None]
    mass = ws.exp(ws.where(is_real, scores, -ws.inf)).sum(axis=(0, 2))
    losses = ws.where(is_possible, losses + (mass - ws.stop_gradient(mass)), 0)
    if reduction == "none":
        return losses.reshape(op.result.shape)
    return losses.sum() if reduction == "sum" else (losses / cast(ws.maximum(lengths, 1), losses.dtype)).mean()
